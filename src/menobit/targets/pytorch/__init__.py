"""The PyTorch target, which writes menobit's own checkpoint format."""
