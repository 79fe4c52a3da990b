"""The vLLM target, which writes a compressed-tensors directory."""
