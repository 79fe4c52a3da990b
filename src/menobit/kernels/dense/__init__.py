"""Kernels for the products of unquantized matrices that calibration computes."""
