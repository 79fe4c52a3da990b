"""Running a model with one block in memory at a time."""
