"""Annealing sweeps that test many columns in parallel, and jump to the first accepted move.

No gradient changes between accepted moves, so this equals the sequential sweep.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from menobit.kernels.quantize import arguments
from menobit.kernels.quantize.arguments import AnnealingState, LatticeFormat, Spec
from menobit.kernels.quantize.triton.common import compute_reciprocal, find_level_index
from menobit.kernels.quantize.triton.lattice import (
    LATTICE_SIZES,
    VECTOR_DIM,
    find_points,
    list_lattice_sizes,
)

_SIZES = ["sweep_count", "row_count", "column_count", "start", "width"]
_WINDOW_VECTORS = tl.constexpr(arguments.WINDOW_VECTORS)
_UPDATE_SIZE = tl.constexpr(256)  # columns of the gradient that are updated at once
_MAX_WIDTH = tl.constexpr(arguments.MAX_ANNEALING_WIDTH)


def anneal_block(spec: Spec, state: AnnealingState, gradients: Tensor, start: int) -> None:
    """Launch the equivalent of `reference.annealing.anneal_block`."""
    batch_size, row_count, width = gradients.shape
    grid = (batch_size * row_count,)
    sizes = state.curvatures.shape[1], row_count, state.values.shape[2], start, width
    with torch.cuda.device_of(gradients):
        if isinstance(spec, LatticeFormat):
            new_codes = state.codes[..., start : start + width].clone(
                memory_format=torch.contiguous_format
            )
            _anneal_vectors_kernel[grid](
                *state, gradients, new_codes, spec.levels, spec.points, *list_lattice_sizes(spec),
                *sizes, num_warps=4, num_stages=1,
            )  # fmt: skip
        else:
            _anneal_scalars_kernel[grid](
                *state, gradients, spec.levels, len(spec.levels), *sizes,
                num_warps=16, num_stages=1, maxnreg=128,
            )  # fmt: skip


@triton.jit
def _commit_codes(values, codes, steps, levels, new_codes, is_valid):
    old_codes = tl.load(codes, is_valid, 0).to(tl.int32)
    change = tl.load(levels + new_codes) - tl.load(levels + old_codes)
    tl.store(values, tl.load(values, is_valid) + change * tl.load(steps, is_valid), is_valid)
    tl.store(codes, new_codes.to(tl.uint8), is_valid)


@triton.jit(do_not_specialize=["level_count", *_SIZES])
def _anneal_scalars_kernel(
    values, codes, steps, hessian, curvatures, gradients, levels, level_count,
    sweep_count, row_count, column_count, start, width,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, _MAX_WIDTH)
    problem, first, is_valid = row // row_count, row * column_count + start, columns < width
    hessian += (problem * column_count + start) * column_count + start
    curvatures += problem * sweep_count * column_count + start
    current = tl.load(codes + first + columns, is_valid, 0).to(tl.int32)
    step = tl.load(steps + first + columns, is_valid, 0.0)
    gradient = tl.load(gradients + row * width + columns, is_valid, 0.0)
    loss_changes = tl.zeros((_MAX_WIDTH,), tl.float32)
    for sweep in range(sweep_count):
        curvature = tl.load(curvatures + sweep * column_count + columns, is_valid, 0.0)
        column = tl.full((), -1, tl.int32)
        while column < width:
            proposals = current + tl.where((gradient > 0) == (step > 0), 1, -1)
            proposals = tl.minimum(tl.maximum(proposals, 0), level_count - 1)
            deltas = (tl.load(levels + proposals) - tl.load(levels + current)) * step
            is_accepted = (deltas * (deltas * curvature - 2 * gradient) < 0) & (columns > column)
            # One reduction gives the first column, in the high word, and its move.
            keys = tl.where(is_accepted, columns, width).to(tl.int64) << 32
            key = tl.min(keys | deltas.to(tl.uint32, bitcast=True).to(tl.int64))
            column = (key >> 32).to(tl.int32)
            if column < width:
                delta = key.to(tl.int32).to(tl.float32, bitcast=True)
                hessian_row = hessian + column.to(tl.int64) * column_count
                updates = delta * tl.load(hessian_row + columns, is_valid, 0.0)
                loss_changes += tl.where(columns == column, delta * (updates - 2 * gradient), 0.0)
                current = tl.where(columns == column, proposals, current)
                gradient -= updates
    if tl.sum(loss_changes) < 0:
        offsets = first + columns
        _commit_codes(values + offsets, codes + offsets, steps + offsets, levels, current, is_valid)


@triton.jit(do_not_specialize=[*LATTICE_SIZES, *_SIZES])
def _anneal_vectors_kernel(
    values, codes, steps, hessian, curvatures, gradients, new_codes, levels, points,
    level_count, point_count, dimension, has_even_signs,
    sweep_count, row_count, column_count, start, width,
):  # fmt: skip
    """`gradients` and `new_codes` stay in memory, so barriers separate their reads and writes."""
    row, loss_change = tl.program_id(0).to(tl.int64), 0.0
    problem, first, stride = row // row_count, row * column_count + start, column_count.to(tl.int64)
    hessian += (problem * stride + start) * stride + start
    curvatures += problem * sweep_count * stride + start
    gradients += row * width
    new_codes += row * width
    lanes, indices = tl.arange(0, _WINDOW_VECTORS), tl.arange(0, VECTOR_DIM)
    for sweep in range(sweep_count):
        for window in range(0, width, _WINDOW_VECTORS * VECTOR_DIM):
            vectors = window + lanes[:, None] * VECTOR_DIM
            columns = vectors + indices[None, :]
            is_valid = columns < width
            step = tl.load(steps + first + columns, is_valid, 0.0)
            curvature = tl.load(curvatures + sweep * stride + columns, is_valid, 1.0)
            current = tl.load(levels + tl.load(new_codes + columns, is_valid, 0).to(tl.int32))
            gradient = tl.load(gradients + columns, is_valid, 0.0)
            targets = current + gradient * compute_reciprocal(step * curvature)
            metric, proposals = curvature / tl.max(curvature, 1)[:, None], current
            for point in range(0, VECTOR_DIM, dimension):
                proposals = find_points(
                    targets,
                    metric,
                    proposals,
                    point,
                    points,
                    point_count,
                    dimension,
                    has_even_signs,
                )
            deltas = (proposals - current) * step
            proposed_codes = find_level_index(proposals, levels, level_count).to(tl.uint8)
            cells = (columns * stride + vectors)[:, :, None] + indices[None, None, :]
            local = tl.load(hessian + cells, is_valid[:, :, None], 0.0)
            couplings = tl.sum(local * deltas[:, None, :], 2)
            diagonal = tl.load(hessian + columns * (stride + 1), is_valid, 0.0)
            tolerances = tl.sum(deltas * deltas * (diagonal - curvature), 1)
            lane = tl.full((), -1, tl.int32)
            while lane < _WINDOW_VECTORS:
                gradient = tl.load(gradients + columns, is_valid, 0.0)
                changes = tl.sum(deltas * (couplings - 2 * gradient), 1)
                is_accepted = (changes < tolerances) & (lanes > lane)
                lane = tl.min(tl.where(is_accepted, lanes, _WINDOW_VECTORS))
                if lane < _WINDOW_VECTORS:
                    tl.debug_barrier()
                    loss_change += tl.sum(tl.where(lanes == lane, changes, 0.0))
                    is_moved = (lanes == lane)[:, None] & (deltas != 0)
                    tl.store(new_codes + columns, proposed_codes, is_moved)
                    moves = tl.sum(tl.where(is_moved, deltas, 0.0), 0)[:, None]
                    rows = hessian + (window + lane * VECTOR_DIM + indices[:, None]) * stride
                    for chunk in range(0, width, _UPDATE_SIZE):
                        others = chunk + tl.arange(0, _UPDATE_SIZE)
                        is_needed = (others < width)[None, :] & (moves != 0)
                        updates = tl.sum(moves * tl.load(rows + others[None, :], is_needed, 0.0), 0)
                        updated = tl.load(gradients + others, others < width) - updates
                        tl.store(gradients + others, updated, others < width)
                    tl.debug_barrier()
    if loss_change < 0:
        for part in range(0, width, _UPDATE_SIZE):
            members = part + tl.arange(0, _UPDATE_SIZE)
            offsets, is_member = first + members, members < width
            final = tl.load(new_codes + members, is_member, 0).to(tl.int32)
            _commit_codes(
                values + offsets, codes + offsets, steps + offsets, levels, final, is_member
            )
