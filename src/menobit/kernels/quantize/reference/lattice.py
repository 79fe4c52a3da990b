"""Candidate sub-scales and the nearest-point search for a lattice codebook."""

import torch
from torch import Tensor

from menobit.formats.lattice import VECTOR_DIM
from menobit.kernels.quantize.arguments import (
    HALF_SUBNORMAL,
    LARGEST_GROUP_SUB_SCALE,
    MAX_LATTICE_TARGET,
    LatticeFormat,
)
from menobit.kernels.quantize.reference.scales import compute_reciprocal, round_to_float

_SEARCH_CHUNK_SIZE = 1 << 15  # vectors, each of which has a cost for every point


def estimate_scales(spec: LatticeFormat, targets: Tensor, metric: Tensor) -> Tensor:
    """Return `[..., groups]`. The best scale depends on the peak more than an RMS does."""
    targets, metric = (part.unflatten(-1, (-1, spec.group_size)) for part in (targets, metric))
    return ((targets**4 * metric).sum(-1) / metric.sum(-1)) ** 0.25 / spec.typical_magnitude


def fit_superblock(spec: LatticeFormat, estimates: Tensor) -> Tensor:
    unit = estimates.amax(-1, keepdim=True) / LARGEST_GROUP_SUB_SCALE
    padded = (unit + HALF_SUBNORMAL).clamp(max=spec.scale_limits[2])
    return round_to_float(padded.where(unit > 0, 0), spec.scale_limits)


def list_candidates(spec: LatticeFormat, estimates: Tensor, unit: Tensor) -> Tensor:
    """Return `[candidates, batch, rows, 1]`: the odd multiples of `unit` nearest to `estimates`."""
    count = spec.candidate_count
    lowest = ((estimates * compute_reciprocal(unit) - count) / 2).round() * 2 + 1
    lowest = lowest.clamp(max=spec.max_sub_scale + 2 - 2 * count).clamp(min=1)
    return (lowest + 2 * torch.arange(count, device=unit.device).view(-1, 1, 1, 1)) * unit


def find_points(
    spec: LatticeFormat, targets: Tensor, metric: Tensor, levels: Tensor, start: int
) -> None:
    """Set the point at `levels[..., start:]` to the one that minimizes Σ metric × error².

    All are `[..., VECTOR_DIM]`, and `levels[..., :start]` holds the vector's earlier points.
    """
    indices = torch.arange(VECTOR_DIM, device=targets.device)
    signs = torch.where(levels.where(indices < start, targets) < 0, -1.0, 1.0)
    if spec.has_even_signs:  # flip the cheapest sign, unless that is for a later point to do
        flip_costs = (targets.abs() * metric).masked_fill(indices < start, torch.inf)
        is_cheapest = indices == flip_costs.argmin(-1, keepdim=True)
        signs *= signs.prod(-1, keepdim=True).where(is_cheapest, 1)
    point = slice(start, start + spec.dimension)
    magnitudes = (targets * signs).clamp(-MAX_LATTICE_TARGET, MAX_LATTICE_TARGET)
    parts = (part[..., point].flatten(0, -2) for part in (magnitudes, metric.expand_as(targets)))
    nearest = []
    for chunk, weights in zip(*(part.split(_SEARCH_CHUNK_SIZE) for part in parts), strict=True):
        costs = chunk.new_zeros(len(chunk), spec.points.shape[1])
        for index, coordinates in enumerate(spec.points):
            costs.addcmul_((chunk[:, index, None] - coordinates).square(), weights[:, index, None])
        nearest.append(spec.points.T[costs.argmin(1)])
    levels[..., point] = torch.cat(nearest).view_as(signs[..., point]) * signs[..., point]
