"""The arguments of the GPTQ kernels: a format's description and its candidate scales.

For each group, the kernel runs the error feedback once per candidate and keeps the lowest loss.
llama.cpp's K-quant encoders also search scales, but on a diagonally weighted rounding error.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from menobit.formats import Codebook, Format
from menobit.formats.lattice import Lattice
from menobit.infra.transfers import move_to_device
from menobit.kernels.quantize.arguments import FloatLimits, KernelFormat, LatticeFormat
from menobit.sizes import ceil_div

_PLASTIC_RATIO = 1.324717957244746  # generates the R2 low-discrepancy sequence on the unit square
# By `point_dim`: the mean magnitude of the points that rounding selects, over that of all points.
_SELECTED_MAGNITUDE_RATIO = {4: 0.88, 8: 1.0}
_FIXED_GROUP_SIZE = 32  # with fixed scales, the columns that a kernel propagates together
_MIN_NORMAL = torch.finfo(torch.float32).tiny


@cache
def create_kernel_format(
    format: Format, candidate_count: int, device: torch.device
) -> KernelFormat | LatticeFormat:
    """With `candidate_count` = 0, the kernel reads a fixed scale for each weight."""
    codebook = format.codebook
    assert codebook
    if isinstance(codebook, Lattice):
        return _create_lattice_format(format, codebook, candidate_count, device)
    sub_scales = format.sub_scales.codebook.levels if format.sub_scales else (0,)
    epsilon = 0.0 if codebook.mantissa_bits is None else 2.0**-codebook.mantissa_bits
    ranges = _compute_candidate_ranges(codebook, format.offset is not None, candidate_count)
    return KernelFormat(
        levels=_upload_table(codebook.levels, device),
        midpoints=_upload_table(np.convolve(codebook.levels, [0.5, 0.5], "valid"), device),
        is_uniform=codebook.is_uniform,
        level_limits=(
            epsilon,
            codebook.min_positive if epsilon else 0.0,
            float(codebook.levels[-1]),
        ),
        group_size=format.group_size if candidate_count else _FIXED_GROUP_SIZE,
        superblock_size=format.superblock_size if candidate_count else _FIXED_GROUP_SIZE,
        has_offset=format.offset is not None,
        has_zero_point=format.offset == "zero point",
        has_positive_scales=format.has_positive_scales,
        scale_limits=_get_float_limits(format.dtype),
        min_sub_scale=int(sub_scales[0]),
        max_sub_scale=int(sub_scales[-1]),
        candidate_ranges=_upload_table(ranges, device),
    )


def _create_lattice_format(
    format: Format, codebook: Lattice, candidate_count: int, device: torch.device
) -> LatticeFormat:
    """Each sub-scale needs a search over all points, so fewer than `candidate_count` are tried."""
    assert format.sub_scales
    base, dimension = len(codebook.magnitudes), codebook.point_dim
    half_count = base ** (dimension // 2)
    second_halves, first_halves = np.divmod(codebook.points, half_count)
    order = np.argsort(first_halves, stable=True)
    half_offsets = np.searchsorted(first_halves[order], np.arange(half_count + 1))
    digits = np.array(codebook.points) // base ** np.arange(dimension)[:, None] % base
    points = np.array(codebook.magnitudes)[digits]
    return LatticeFormat(
        levels=_upload_table(codebook.levels, device),
        magnitudes=_upload_table(codebook.magnitudes, device),
        points=_upload_table(points, device),
        dimension=dimension,
        has_even_signs=codebook.has_even_signs,
        half_offsets=_upload_table(half_offsets, device, np.int32),
        second_halves=_upload_table(second_halves[order], device, np.int32),
        typical_magnitude=float(np.mean(points**4) ** 0.25) * _SELECTED_MAGNITUDE_RATIO[dimension],
        group_size=format.group_size,
        superblock_size=format.superblock_size,
        scale_limits=_get_float_limits(format.dtype),
        max_sub_scale=int(format.sub_scales.codebook.levels[-1]),
        candidate_count=min(candidate_count, 4 * ceil_div(3 * candidate_count, 32), 16),
    )


def _upload_table(values: ArrayLike, device: torch.device, dtype: type = np.float32) -> Tensor:
    return move_to_device(torch.from_numpy(np.ascontiguousarray(values, dtype)), device)


def _get_float_limits(dtype: torch.dtype) -> FloatLimits:
    limits = torch.finfo(dtype)
    return limits.eps, max(limits.tiny * limits.eps, _MIN_NORMAL), limits.max


def _compute_candidate_ranges(codebook: Codebook, has_offset: bool, count: int) -> np.ndarray:
    """Return `[count, 2]` positions for a group's extremes, in and just outside the level range.

    The margins are in steps. For every GGUF type, the loss is flat around them to within 1%.
    """
    levels, is_float = codebook.levels, codebook.mantissa_bits is not None
    low, high = levels[0], levels[-1]
    step = high - levels[-2] if is_float else (high - low) / (len(levels) - 1)
    indices = np.arange(count - 1)
    if has_offset:
        fractions = (0.5 + indices[:, None] / _PLASTIC_RATIO ** np.array([1, 2])) % 1
        inner_margin, outer_margin = 0.4 + 0.02 * len(levels), 0.9
        ends = np.array([low, high])
    else:
        fractions = ((indices + 0.5) / max(1, len(indices)))[:, None].repeat(2, 1)
        inner_margin, outer_margin = 0.7 + 0.06 * min(len(levels), 80), 1.1
        # A lookup table is asymmetric, so a negative scale gives different levels.
        is_mirrored = (indices % 2 == 1) & (not codebook.is_uniform and not is_float)
        ends = np.where(is_mirrored, high, low)[:, None]
    overshoot = step * (fractions * (inner_margin + outer_margin) - inner_margin)
    direction = np.where(ends == low, -1, 1)
    return np.concatenate([[[low, high]], ends + direction * overshoot])[:count]
