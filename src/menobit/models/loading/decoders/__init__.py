"""Decoders that present an already quantized checkpoint as lazy float tensors."""
