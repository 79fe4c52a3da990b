"""GPTQ's intra-block update, with the scale search inside the loop.

It uses no matmul, whose precision on a GPU depends on global settings.
"""

import torch
from torch import Tensor

from menobit.formats.lattice import VECTOR_DIM
from menobit.kernels.quantize.arguments import (
    BLOCK_SIZE,
    GptqState,
    KernelFormat,
    LatticeFormat,
    Spec,
)
from menobit.kernels.quantize.reference import lattice, scales
from menobit.kernels.quantize.reference.scales import Pair, compute_reciprocal


def quantize_block(spec: Spec, state: GptqState, feedback: Tensor, start: int) -> None:
    """Quantize `BLOCK_SIZE` columns of `state`, from `start`, each group with its best candidate.

    Column j of the block receives `feedback[:, j, i]` times the error of each earlier column i.
    `feedback` is `[batch, BLOCK_SIZE, BLOCK_SIZE]` and unit lower triangular.
    """
    stop = min(start + BLOCK_SIZE, state.values.shape[2])
    for first in range(start, stop, spec.group_size):
        group, last = first // spec.group_size, min(first + spec.group_size, stop)
        is_fixed = isinstance(spec, KernelFormat) and not len(spec.candidate_ranges)
        stored = slice(first, last) if is_fixed else slice(group, group + 1)
        candidates = state.scales[None, ..., stored], state.offsets[None, ..., stored]
        if not is_fixed:
            candidates = _list_candidates(spec, state, first)
        updates = feedback[:, first - start : stop - start, first - start : last - start]
        levels, errors = _run_feedback(spec, state, updates, slice(first, last), candidates)
        importance = state.importance[:, None, first:last]
        magnitude = state.values[..., first:last].abs().amax(-1, keepdim=True)
        losses = ((errors * compute_reciprocal(magnitude)).square() * importance).sum(-1, True)
        best = losses.argmin(0, keepdim=True)
        level, error, scale, offset = (
            part.take_along_dim(best, 0)[0] for part in (levels, errors, *candidates)
        )
        state.scales[..., stored], state.offsets[..., stored] = scale, offset
        state.values[..., first:last] = level * scale + offset
        state.codes[..., first:last] = torch.bucketize(level, spec.levels)
        state.losses.add_((error.square() * importance).sum(-1, keepdim=True))
        for index, update in enumerate(updates[:, None, last - first :].unbind(-1)):
            state.values[..., last:stop].addcmul_(error[..., index, None], update)


def _list_candidates(spec: Spec, state: GptqState, first: int) -> Pair:
    """Return the scales and offsets of the group at `first`. Fit a superblock that starts there."""
    index, is_later = divmod(first, spec.superblock_size)
    columns = slice(first, first + (spec.group_size if is_later else spec.superblock_size))
    targets, block = state.values[..., columns], slice(index, index + 1)
    masks = state.masks[..., first // spec.group_size : columns.stop // spec.group_size]
    units = state.block_scales[..., block], state.block_offsets[..., block]
    if isinstance(spec, LatticeFormat):
        estimates = lattice.estimate_scales(spec, targets, state.metric[:, None, columns])
        if not is_later:
            units[0].copy_(lattice.fit_superblock(spec, estimates * masks))
        candidates = lattice.list_candidates(spec, estimates[..., :1], units[0])
        return candidates, torch.zeros_like(candidates)
    groups = targets.unflatten(-1, (masks.shape[-1], -1))
    low, high = groups.amin(-1) * masks, groups.amax(-1) * masks
    if not spec.max_sub_scale:
        units = state.tensor_scales, state.tensor_scales
    elif not is_later:
        units[0][:], units[1][:] = scales.fit_superblock(spec, low, high)
    return scales.list_candidates(spec, low[..., :1], high[..., :1], units)


def _run_feedback(
    spec: Spec,
    state: GptqState,
    updates: Tensor,
    columns: slice,
    candidates: Pair,
) -> Pair:
    """Return one group's levels and errors, `[candidates, batch, rows, group size]`."""
    errors = state.values[..., columns].repeat(len(candidates[0]), 1, 1, 1)  # at first, the targets
    scale, offset = (part.expand_as(errors) for part in candidates)
    inverse, levels, size = compute_reciprocal(scale), torch.zeros_like(errors), errors.shape[-1]
    for index in range(size):
        if isinstance(spec, KernelFormat):
            scaled = (errors[..., index] - offset[..., index]) * inverse[..., index]
            levels[..., index] = scales.round_to_level(spec, scaled)
        elif index % spec.dimension == 0:
            point = index % VECTOR_DIM
            vector = slice(index - point, index - point + VECTOR_DIM)
            metric = state.metric[:, None, columns][..., vector]
            targets = errors[..., vector] * inverse[..., vector]
            lattice.find_points(spec, targets, metric, levels[..., vector], point)
        errors[..., index] -= levels[..., index] * scale[..., index] + offset[..., index]
        update = updates[:, None, index + 1 : size, index]
        errors[..., index + 1 :].addcmul_(errors[..., index, None], update)
    return levels, errors
