"""The executor for a causal language model on disk, with one block in memory at a time."""
