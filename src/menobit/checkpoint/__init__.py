"""menobit's own checkpoint format, which docs/checkpoint.md specifies."""
