"""Quantization of matmul inputs to codes and scales, identical to that in torch."""

from typing import NamedTuple

import triton
import triton.language as tl


class InputQuantization(NamedTuple):
    columns: int
    group_size: int  # columns that share a scale
    max_level: float
    min_normal: float  # below it, levels are evenly spaced
    mantissa_bits: int
    tokens: int  # per program
    width: int  # columns per load


@triton.jit
def _load_inputs(inputs, is_outlier, token, column, tokens, end, q: tl.constexpr):
    mask = (token < tokens) & (column < end)
    values = tl.load(inputs + token * q.columns + column, mask, 0.0).to(tl.float32)
    if is_outlier is not None:
        values = tl.where(tl.load(is_outlier + column, column < end, 0) != 0, 0.0, values)
    return values, mask


@triton.jit(do_not_specialize=["tokens"])
def quantize_inputs_kernel(inputs, bounds, is_outlier, codes, scales, tokens, q: tl.constexpr):
    """Quantize `inputs` to `codes`, both `[tokens, columns]`, and `scales`, `[groups, tokens]`.

    The static `bounds` (minimum, maximum) and LLM.int8's `is_outlier`, `[columns]`, may be None.
    """
    groups: tl.constexpr = (q.columns + q.group_size - 1) // q.group_size
    block, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    token = block.to(tl.int64) * q.tokens + tl.arange(0, q.tokens)[:, None]
    column = group * q.group_size + tl.arange(0, q.width)[None, :]
    end = tl.minimum((group + 1) * q.group_size, q.columns)
    peak = tl.full((q.tokens, 1), 0, tl.float32)
    if bounds is None:
        for offset in range(0, q.group_size, q.width):
            values, _ = _load_inputs(inputs, is_outlier, token, column + offset, tokens, end, q)
            values = tl.where(values == values, tl.abs(values), float("inf"))  # propagates NaN
            peak = tl.maximum(peak, tl.max(values, 1, keep_dims=True))
    else:
        low, high = tl.load(bounds), tl.load(bounds + 1)
        peak += tl.maximum(high, -low)
    scale = tl.div_rn(peak, q.max_level)
    tl.store(scales + group.to(tl.int64) * tokens + token, scale, token < tokens)
    for offset in range(0, q.group_size, q.width):
        values, mask = _load_inputs(inputs, is_outlier, token, column + offset, tokens, end, q)
        if bounds is not None:
            values = tl.minimum(tl.maximum(values, low), high)
        levels = tl.div_rn(values, tl.where(scale == 0, float("inf"), scale))
        levels = tl.where(levels == levels, levels, 0.0)
        levels = tl.minimum(tl.maximum(levels, -q.max_level), q.max_level)
        # Adding a number whose ulp is the level spacing rounds to even, without FP8 hardware.
        exponent = tl.maximum(tl.abs(levels), q.min_normal).to(tl.int32, bitcast=True) & 0x7F800000
        bias = (exponent + ((23 - q.mantissa_bits << 23) + (1 << 22))).to(tl.float32, bitcast=True)
        tl.store(codes + token * q.columns + column + offset, levels + bias - bias, mask)
