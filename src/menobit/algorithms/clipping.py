"""Clipping ranges for each tile, which trade error on its extremes for a smaller step size.

"gaussian" and "laplace" use the analytic thresholds of ACIQ (Banner et al., 2018). "search" is a
grid search as in AWQ's weight clipping (Lin et al., 2023), on a column-weighted squared error.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from menobit.algorithms.rtn import Range, compute_tile_range, quantize_nearest
from menobit.formats import ALL, Format
from menobit.formats.tiles import TILE_DIMS, broadcast_tiles, to_tiles
from menobit.sizes import ceil_div

CLIP_METHODS = ("search", "gaussian", "laplace")
_FRACTION_STEP = 1 / 40
_ABSMAX_FRACTIONS = [1 - step * _FRACTION_STEP for step in range(1, 29)]
# With this many weights in a tile, the error is smooth enough in the radius to be bisected.
_MIN_BISECTED_SIZE = 256
_SIGMA_MULTIPLES = [step / 100 for step in range(100, 501)]
_BIN_COUNT, _HISTOGRAM_CHUNK_SIZE = 1 << 17, 1 << 22


def find_clip_bounds(
    matrix: Tensor, format: Format, clip: str | float, importance: Tensor | None = None
) -> Range:
    """Return each tile's clipped range. `clip` is one of `CLIP_METHODS` or a multiple of σ.

    The range is centred on zero, or on the tile's mean if `format` has an offset. The search
    weights each column's squared error by `importance`, `[columns]` or `[rows, columns]`.
    """
    assert format.codebook
    tiles, mask = (to_tiles(values, format, fill=0) for values in (matrix, torch.ones_like(matrix)))
    minimum, maximum = compute_tile_range(to_tiles(matrix, format))
    count = mask.sum(TILE_DIMS)
    centre = tiles.sum(TILE_DIMS) / count if format.offset else torch.zeros_like(minimum)
    deviations = (tiles - broadcast_tiles(centre)).mul_(mask)
    sigma = (deviations.square().sum(TILE_DIMS) / count).sqrt()

    def clip_range(radius: Tensor) -> Range:
        low, high = centre - radius, centre + radius
        return minimum.clamp(low, high), maximum.clamp(low, high)

    if not isinstance(clip, str):
        return clip_range(sigma * clip)
    if clip != "search":
        spread = deviations.abs().sum(TILE_DIMS) / count if clip == "laplace" else sigma
        return clip_range(spread * compute_aciq_threshold(clip, format.codebook.bits))

    absmax = torch.maximum(maximum - centre, centre - minimum)
    radii = [absmax * fraction for fraction in _ABSMAX_FRACTIONS]
    is_bisected = minimum.numel() > 1 and tiles.numel() >= _MIN_BISECTED_SIZE * minimum.numel()
    weights = mask if importance is None else to_tiles(importance.expand_as(matrix), format, fill=0)
    if minimum.numel() == 1:  # a per-tensor threshold gets a finer grid
        sigma = matrix.std(correction=min(1, matrix.numel() - 1)).view_as(absmax)
        radii = [radius.where((radius < sigma) | (radius > 5 * sigma), absmax) for radius in radii]
        radii += [sigma * multiple for multiple in _SIGMA_MULTIPLES]
        if matrix.numel() > _BIN_COUNT:
            matrix, weights = _compute_histogram(matrix, weights, (minimum, maximum))
            format = replace(format, tile_rows=ALL, group_size=ALL)
    best_radius, best_loss = absmax, torch.full_like(absmax, torch.inf)

    def try_radii(*radii: Tensor) -> None:
        nonlocal best_radius, best_loss
        for radius in radii:
            error = quantize_nearest(matrix, format, clip_range(radius)).dequantize().sub_(matrix)
            loss = to_tiles(error.square_(), format, fill=0).mul_(weights).sum(TILE_DIMS)
            best_radius = radius.where(loss < best_loss, best_radius)
            best_loss = loss.minimum(best_loss)

    try_radii(absmax, *(radii[3::4] if is_bisected else radii))
    for step in (2 * _FRACTION_STEP, _FRACTION_STEP) if is_bisected else ():
        try_radii(best_radius - step * absmax, absmax.minimum(best_radius + step * absmax))
    return clip_range(best_radius)


def _compute_histogram(matrix: Tensor, weights: Tensor, bounds: Range) -> tuple[Tensor, Tensor]:
    """Approximate a large matrix by bin centres, `[1, bins]`, and their weights, as one tile."""
    low, width = bounds[0], (bounds[1] - bounds[0]) / _BIN_COUNT
    # A GPU adds in no fixed order, so only integer sums are reproducible.
    counts, unit = matrix.new_zeros(_BIN_COUNT, dtype=torch.long), weights.max() / 2**32
    chunk_rows = ceil_div(_HISTOGRAM_CHUNK_SIZE, matrix.shape[1])
    chunks = (part.reshape(matrix.shape).split(chunk_rows) for part in (matrix, weights))
    for values, chunk_weights in zip(*chunks, strict=True):
        bins = (values - low).div_(width).nan_to_num_(0).clamp_(max=_BIN_COUNT - 1).long()
        counts.scatter_add_(
            0, bins.flatten(), (chunk_weights / unit).nan_to_num_(0).long().flatten()
        )
    centres = low + width * (torch.arange(_BIN_COUNT, device=matrix.device) + 0.5)
    return centres, (counts * unit).view(1, 1, 1, -1)


@cache
def compute_aciq_threshold(distribution: str, bits: int) -> float:
    """Minimize clipping error plus rounding error. The unit is σ, or mean |x| for "laplace"."""
    alpha = torch.linspace(0.5, 12, 11501, dtype=torch.float64)
    if distribution == "laplace":
        clipping_error = 2 * (-alpha).exp()
    else:
        density = math.sqrt(2 / math.pi) * (-alpha.square() / 2).exp()
        clipping_error = (alpha.square() + 1) * (alpha / math.sqrt(2)).erfc() - alpha * density
    return float(alpha[(clipping_error + alpha.square() / (3 * 4**bits)).argmin()])
