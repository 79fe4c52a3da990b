"""Simulated FP8 attention, with FlashAttention-3's incoherent processing (Shah et al., 2024)."""

import math

import torch
from torch import Tensor

from menobit.algorithms.rtn import quantize_nearest, supports_activations
from menobit.errors import MenobitError
from menobit.formats import InputTransform, parse_format
from menobit.formats.input_transform import sample_signs


def fp8_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    rotate: bool = True,
    causal: bool = False,
    format: str = "fp8-e4m3-row",
    seed: int = 0,
) -> Tensor:
    """Return softmax(QKᵀ/√d)·V for `[..., tokens, d]` operands, accumulated in float32.

    `rotate` applies one Hadamard rotation to Q and K, which preserves QKᵀ and spreads outlier
    channels. Each head is quantized separately: Q, K and the probabilities per row, and V per
    channel, since a scale must be constant along the dimension that a matmul reduces.
    """
    parsed_format, head_dim = parse_format(format), query.shape[-1]
    if parsed_format.codebook is None or not supports_activations(parsed_format):
        raise MenobitError(f"Attention cannot be {format}. Use fp8-e4m3-row.")
    if head_dim != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        shapes = f"query {[*query.shape]}, key {[*key.shape]}, value {[*value.shape]}"
        raise MenobitError(f"key must match query in width and value in length: {shapes}.")

    def fake_quantize(values: Tensor) -> Tensor:
        heads = values.detach().float().reshape(-1, *values.shape[-2:])
        quantized = [quantize_nearest(head, parsed_format).dequantize() for head in heads]
        return torch.stack(quantized).view(values.shape)

    rotation = InputTransform(signs=sample_signs(head_dim, seed) if rotate else None)
    queries, keys = (fake_quantize(rotation.transform_inputs(x.float())) for x in (query, key))
    scores = queries @ keys.mT / math.sqrt(head_dim)
    if causal:
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return (fake_quantize(scores.softmax(-1)) @ fake_quantize(value.mT).mT).to(query.dtype)
