"""Quantization algorithms on plain tensors. Start with `hessian` and `gptq`.

A weight W is `[rows, columns]` (outputs × inputs), inputs X are `[tokens, columns]`, and the
Hessian is H = XᵀX / tokens. The terms tile, group and superblock are defined by `Format`.
"""
