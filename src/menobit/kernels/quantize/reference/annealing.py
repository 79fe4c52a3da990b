"""Coordinate descent with threshold accepting: each code may move to a nearby level or point."""

import torch
from torch import Tensor

from menobit.formats.lattice import VECTOR_DIM
from menobit.kernels.quantize.arguments import (
    WINDOW_VECTORS,
    AnnealingState,
    KernelFormat,
    LatticeFormat,
    Spec,
)
from menobit.kernels.quantize.reference.lattice import find_points
from menobit.kernels.quantize.reference.scales import compute_reciprocal


def anneal_block(spec: Spec, state: AnnealingState, gradients: Tensor, start: int) -> None:
    """Sweep the columns from `start` whose e·H is `gradients`, which this overwrites.

    A move is accepted if it lowers the loss with the sweep's curvatures in place of diag(H).
    """
    levels, width = spec.levels, gradients.shape[2]
    block = slice(start, start + width)
    hessian, steps = state.hessian[:, None, block, block], state.steps[..., block]
    initial = state.codes[..., block].long()
    codes, loss_changes = initial.clone(), torch.zeros_like(gradients[..., :1])
    size, window_size = 1, 1
    if isinstance(spec, LatticeFormat):
        size, window_size = VECTOR_DIM, VECTOR_DIM * WINDOW_VECTORS
    for curvature in state.curvatures[:, :, None, block].unbind(1):
        for first in range(0, width, size):
            if not (offset := first % window_size):
                parts = codes, steps, gradients, curvature
                window = (part[..., first : first + window_size] for part in parts)
                proposals = _propose_codes(spec, *window)
            vector, proposal = slice(first, first + size), proposals[..., offset : offset + size]
            deltas = (levels[proposal] - levels[codes[..., vector]]) * steps[..., vector]
            local = hessian[..., vector, vector]
            slopes = (deltas[..., None, :] * local).sum(-1) - 2 * gradients[..., vector]
            tolerances = deltas * (local.diagonal(0, -2, -1) - curvature[..., vector])
            is_accepted = (deltas * (slopes - tolerances)).sum(-1, keepdim=True) < 0
            deltas *= is_accepted
            loss_changes += (deltas * slopes).sum(-1, keepdim=True)
            codes[..., vector] = proposal.where(deltas != 0, codes[..., vector])
            for index in range(size):
                gradients.addcmul_(deltas[..., index, None], hessian[:, :, first + index], value=-1)
    codes = codes.where(loss_changes < 0, initial)
    state.values[..., block] += (levels[codes] - levels[initial]) * steps
    state.codes[..., block] = codes


def _propose_codes(
    spec: Spec,
    codes: Tensor,
    steps: Tensor,
    gradients: Tensor,
    curvature: Tensor,
) -> Tensor:
    """Return the adjacent level downhill, or the best point if the Hessian were diagonal."""
    if isinstance(spec, KernelFormat):
        directions = torch.where((gradients > 0) == (steps > 0), 1, -1)
        return (codes + directions).clamp(0, len(spec.levels) - 1)
    targets = spec.levels[codes] + gradients * compute_reciprocal(steps * curvature)
    targets, metric = (part.unflatten(-1, (-1, VECTOR_DIM)) for part in (targets, curvature))
    levels = torch.zeros_like(targets)
    for start in range(0, VECTOR_DIM, spec.dimension):
        find_points(spec, targets, metric / metric.amax(-1, keepdim=True), levels, start)
    return torch.bucketize(levels.flatten(-2), spec.levels)
