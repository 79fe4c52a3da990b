"""Numba kernels of the solvers: GPTQ, annealing, lattice and trellis search."""
