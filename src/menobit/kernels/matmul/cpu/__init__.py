"""Matmul and dequantization on a CPU, as generated LLVM IR. The entry point is `dispatch.py`."""
