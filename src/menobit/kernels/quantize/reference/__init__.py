"""The solver kernels in plain torch: their specification, and the fallback on any device."""
