"""Runs llama.cpp's own converter on tensors without values, to learn a model's GGUF layout.

`conversion` starts `driver` in a subprocess, which returns the metadata and an `expression` for
each tensor. `layout` then derives each parameter's rows from those expressions.
"""
