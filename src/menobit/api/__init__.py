"""The library: every method, on any tensor or PyTorch module."""
