"""CPU kernels for the steps of scoring that torch computes slowly."""
