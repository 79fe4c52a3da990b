"""Matmul and dequantization kernels for packed weights."""
