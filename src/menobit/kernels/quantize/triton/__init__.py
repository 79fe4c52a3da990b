"""The solver kernels in Triton. Each program handles one matrix row."""
