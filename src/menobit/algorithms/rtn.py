"""Round-to-nearest (RTN) quantization, with each tile's scale from its absmax or min-max range."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from menobit.formats import Format, QuantizedMatrix
from menobit.formats.tiles import broadcast_tiles, from_tiles, to_tiles

_WEIGHT_CHUNK_SIZE = 1 << 18  # a chunk of this size stays in the CPU cache between passes

type Range = tuple[Tensor, Tensor]  # each tile's minimum and maximum, [row tiles, column tiles]


def supports_activations(format: Format) -> bool:
    """Whether RTN can quantize a tensor of any shape to `format`, with no state but its scales."""
    return not (format.needs_full_blocks or format.outlier_count or format.has_own_rotation)


def compute_tile_range(tiles: Tensor) -> Range:
    return tiles.amin(3).amin(1), tiles.amax(3).amax(1)


def compute_tensor_scale(absmax: Tensor, format: Format) -> Tensor:
    """Return the float32 scale that maps the largest tile scale to `format.dtype`'s maximum."""
    assert format.codebook
    scale = absmax / (format.codebook.levels[-1] * torch.finfo(format.dtype).max)
    return scale.clamp(min=torch.finfo(torch.float32).tiny)


def round_up_to_power_of_two(values: Tensor) -> Tensor:
    return values.log2().ceil().exp2()


def fit_scales(minimum: Tensor, maximum: Tensor, format: Format) -> QuantizedMatrix:
    """Return the scales and offsets that cover each tile's range. The codes are left empty."""
    assert format.codebook
    max_level, fitted = format.codebook.levels[-1], QuantizedMatrix(format, minimum.new_empty(0))
    if format.offset == "zero point":
        minimum, maximum = minimum.clamp(max=0), maximum.clamp(min=0)
    extent = maximum - minimum if format.offset else torch.maximum(maximum, -minimum)
    scales = extent / max_level if max_level else torch.zeros_like(extent)
    if format.dtype == torch.float8_e8m0fnu:
        # OCP MX aligns the exponents of the absmax and `max_level`, so the absmax may saturate.
        exponents = extent.frexp().exponent - math.frexp(max_level)[1]
        scales = 2.0 ** exponents.clamp(min=-126)
    if format.has_tensor_scale:
        tensor_scale = compute_tensor_scale(extent.max(), format)
        fitted, scales = replace(fitted, tensor_scale=tensor_scale), scales / tensor_scale
    scales = scales.clamp(max=torch.finfo(format.dtype).max).to(format.dtype)
    if format.offset == "zero point":
        zero_points = (-minimum / scales).nan_to_num(0).round().clamp(0, max_level)
        fitted = replace(fitted, zero_points=zero_points.to(torch.uint8))
    if format.offset == "float":
        fitted = replace(fitted, offsets=minimum.to(format.dtype))
    return replace(fitted, scales=scales)


def quantize_nearest(
    matrix: Tensor, format: Format, bounds: Range | None = None
) -> QuantizedMatrix:
    """Quantize `matrix`, `[rows, columns]`, after clipping each tile to `bounds`, if given."""
    assert format.codebook and not format.sub_scales
    tiles = to_tiles(matrix, format)
    fitted = fit_scales(*(bounds or compute_tile_range(tiles)), format)
    steps = fitted.step_sizes
    per_tile = [steps.masked_fill(steps == 0, torch.inf), fitted.offsets, fitted.zero_points]
    per_tile += bounds or (None, None)
    codes = torch.empty(tiles.shape, dtype=torch.uint8, device=tiles.device)
    rows = max(1, _WEIGHT_CHUNK_SIZE // matrix.shape[1]) if matrix.is_cpu else len(matrix)
    chunk_size = max(1, rows // tiles.shape[1])  # in row tiles
    for start in range(0, len(tiles), chunk_size):
        chunk = slice(start, start + chunk_size)
        step, offset, zero_point, minimum, maximum = (
            None if part is None else broadcast_tiles(part[chunk]).float() for part in per_tile
        )
        pairs = zip(tiles[chunk].split(rows, 1), codes[chunk].split(rows, 1), strict=True)
        for values, output in pairs:
            values = values.float() if minimum is None else values.float().clamp(minimum, maximum)
            scaled = (values if offset is None else values - offset).div(step)
            output.copy_(format.codebook.encode(scaled, format.ties, zero_point))
    return replace(fitted, codes=from_tiles(codes, matrix))
