"""Packed and fake-quantized modules, and the hooks that menobit attaches to a model."""
