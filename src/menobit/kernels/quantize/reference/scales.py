"""Candidate scales and rounding to a scalar codebook."""

import torch
from torch import Tensor

from menobit.kernels.quantize.arguments import HALF_SUBNORMAL, FloatLimits, KernelFormat

type Pair = tuple[Tensor, Tensor]


def compute_reciprocal(values: Tensor) -> Tensor:
    return values.reciprocal().masked_fill_(values == 0, 0)


def round_to_float(values: Tensor, limits: FloatLimits) -> Tensor:
    epsilon, min_step, maximum = limits
    powers = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = (powers * epsilon).clamp(min=min_step)
    return ((values / spacing).round() * spacing).clamp(-maximum, maximum)


def round_to_level(spec: KernelFormat, scaled: Tensor) -> Tensor:
    levels = spec.levels
    if spec.is_uniform:
        return scaled.round().clamp(levels[0], levels[-1])
    if spec.level_limits[0]:
        return round_to_float(scaled, spec.level_limits)
    return levels.take(torch.bucketize(scaled, spec.midpoints))


def fit_superblock(spec: KernelFormat, low: Tensor, high: Tensor) -> Pair:
    """Return the FP16 scale and offset for groups with these ranges, each `[..., groups]`."""
    scales, offsets = _fit_scales(spec, spec.candidate_ranges[0], low, high)
    steps = spec.min_sub_scale or spec.max_sub_scale
    scale = scales.gather(-1, scales.abs().argmax(-1, keepdim=True)) / steps
    scale += torch.where(scale < 0, -HALF_SUBNORMAL, HALF_SUBNORMAL)
    offset = offsets.amin(-1, keepdim=True).clamp(max=0) / steps - HALF_SUBNORMAL
    return round_to_float(scale, spec.scale_limits), round_to_float(offset, spec.scale_limits)


def list_candidates(spec: KernelFormat, low: Tensor, high: Tensor, units: Pair) -> Pair:
    """Return the scales and offsets as stored, `[candidates, batch, rows, 1]`.

    `units` are the superblock's scale and offset, or else both are the tensor scale.
    """

    def round_scales(values: Tensor, unit: Tensor) -> Tensor:
        if not spec.max_sub_scale:
            return round_to_float(values / unit, spec.scale_limits) * unit
        multiples = (values * compute_reciprocal(unit)).round()
        return multiples.clamp(spec.min_sub_scale, spec.max_sub_scale) * unit

    scales, offsets = _fit_scales(spec, spec.candidate_ranges.T[..., None, None, None], low, high)
    scales = round_scales(scales, units[0])
    if spec.has_zero_point:
        return scales, -round_to_level(spec, -offsets * compute_reciprocal(scales)) * scales
    return scales, round_scales(offsets, units[1])


def _fit_scales(spec: KernelFormat, ends: Tensor, low: Tensor, high: Tensor) -> Pair:
    """Return the unrounded scales and offsets that map `[low, high]` to the levels `ends`."""
    if spec.has_offset:
        if spec.max_sub_scale or spec.has_zero_point:
            low = low.clamp(max=0)  # these offsets cannot be positive
        high = high.clamp(min=0) if spec.has_zero_point else high
        scales = (high - low) / (ends[1] - ends[0])
        return scales, low - scales * ends[0]
    if spec.level_limits[0]:  # float levels are symmetric, and their scales may be unsigned
        scales = low.minimum(-high) / ends[0]
    elif spec.has_positive_scales:  # both ends are clipped equally
        scales = (low / ends[0]).maximum(high / (spec.levels[-1] + spec.levels[0] - ends[0])).abs()
    else:
        scales = low.where(high < low.abs(), high) / ends[0]
    return scales, torch.zeros_like(scales)
