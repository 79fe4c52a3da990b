"""GPTQ's intra-block update for lattice codebooks, with the candidate sub-scales in parallel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from menobit.formats import lattice
from menobit.kernels.quantize import arguments
from menobit.kernels.quantize.arguments import GptqState, LatticeFormat
from menobit.kernels.quantize.triton.common import (
    BLOCK_SIZE,
    HALF_SUBNORMAL,
    clamp,
    compute_reciprocal,
    find_best_candidate,
    find_level_index,
    list_group_columns,
    propagate_errors,
    round_to_float,
    round_to_integer,
    sum_columns,
)

VECTOR_DIM = tl.constexpr(lattice.VECTOR_DIM)
_MAX_TARGET = tl.constexpr(arguments.MAX_LATTICE_TARGET)
_LARGEST_GROUP_SUB_SCALE = tl.constexpr(arguments.LARGEST_GROUP_SUB_SCALE)
_CANDIDATES = tl.constexpr(16)  # there are only as many sub-scales
_POINT_CHUNK_SIZE = tl.constexpr(128)  # divides every lattice's number of points


def quantize_block(spec: LatticeFormat, state: GptqState, feedback: Tensor, start: int) -> None:
    """Launch the equivalent of `reference.gptq.quantize_block`."""
    batch_size, row_count, column_count = state.values.shape
    with torch.cuda.device_of(state.values):
        _quantize_superblock_kernel[(batch_size * row_count,)](
            state.values, state.codes, state.masks, state.scales, state.block_scales, state.losses,
            state.importance, state.metric, feedback, spec.levels, spec.points,
            spec.typical_magnitude, *spec.scale_limits, float(spec.max_sub_scale),
            *list_lattice_sizes(spec), spec.candidate_count, row_count, column_count,
            start // arguments.BLOCK_SIZE, GROUP_SIZE=spec.group_size, num_warps=4, num_stages=1,
        )  # fmt: skip


def list_lattice_sizes(spec: LatticeFormat) -> tuple[int, ...]:
    """Return the kernel arguments that `LATTICE_SIZES` names."""
    return len(spec.levels), spec.points.shape[1], spec.dimension, int(spec.has_even_signs)


LATTICE_SIZES = ["level_count", "point_count", "dimension", "has_even_signs"]


@triton.jit
def find_points(targets, metric, levels, start, points, point_count, dimension, has_even_signs):
    """Return `levels`, `[vectors, VECTOR_DIM]`, with the best point for `targets` at `start`."""
    indices = tl.arange(0, VECTOR_DIM)[None, :]
    is_negative = tl.where(indices < start, levels, targets) < 0
    if has_even_signs != 0:  # flip the cheapest sign, unless that is for a later point to do
        flip_costs = tl.where(indices < start, float("inf"), tl.abs(targets) * metric)
        is_odd = tl.sum(is_negative.to(tl.int32), 1) % 2 == 1
        is_negative ^= is_odd[:, None] & (indices == tl.argmin(flip_costs, 1)[:, None])
    signs, is_in_point = (
        tl.where(is_negative, -1.0, 1.0),
        (indices >= start) & (indices < start + dimension),
    )
    magnitudes = clamp(targets * signs, -_MAX_TARGET, _MAX_TARGET)
    # Up to a constant, Σ m·(t − p)² is the product of (−2·m·t, m) with (p, p²): a matmul.
    weights = tl.broadcast_to(tl.where(is_in_point, metric, 0.0), targets.shape)
    left = tl.reshape(
        tl.join(-2 * weights * magnitudes, weights), (targets.shape[0], 2 * VECTOR_DIM)
    )
    terms, chunk = tl.arange(0, 2 * VECTOR_DIM)[:, None], tl.arange(0, _POINT_CHUNK_SIZE)[None, :]
    best_costs = tl.full((targets.shape[0], _POINT_CHUNK_SIZE), float("inf"), tl.float32)
    best_points = tl.zeros(best_costs.shape, tl.int32)
    for first in range(0, point_count, _POINT_CHUNK_SIZE):
        coordinates = tl.load(points + terms // 2 % dimension * point_count + first + chunk)
        right = tl.where(terms % 2 == 1, coordinates * coordinates, coordinates)
        costs = tl.dot(left, right, input_precision="tf32x3")
        is_better = costs < best_costs
        best_points = tl.where(is_better, first + chunk, best_points)
        best_costs = tl.where(is_better, costs, best_costs)
    is_best = best_costs == tl.min(best_costs, 1)[:, None]
    nearest = tl.min(tl.where(is_best, best_points, point_count - 1), 1)[:, None]
    found = tl.load(points + indices % dimension * point_count + nearest)
    return tl.where(is_in_point, found * signs, levels)


@triton.jit
def _compute_l4_mean(targets, metric):
    return tl.sqrt(
        tl.sqrt(tl.sum(targets * targets * metric * (targets * targets)) / tl.sum(metric))
    )


@triton.jit(
    do_not_specialize=[*LATTICE_SIZES, "candidate_count", "row_count", "column_count", "block"]
)
def _quantize_superblock_kernel(
    values, codes, masks, scales, block_scales, losses, importance, metric, feedback, levels,
    points, typical_magnitude, scale_epsilon, scale_step, max_scale, max_sub_scale,
    level_count, point_count, dimension, has_even_signs, candidate_count, row_count, column_count,
    block, GROUP_SIZE: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64), block * BLOCK_SIZE
    first_weight, first_column = row * column_count + start, row // row_count * column_count + start
    values += first_weight
    importance += first_column
    metric += first_column
    feedback += row // row_count * (BLOCK_SIZE * BLOCK_SIZE)
    group_columns, indices = list_group_columns(GROUP_SIZE, VECTOR_DIM), tl.arange(0, VECTOR_DIM)
    lanes = tl.arange(0, _CANDIDATES)[None, :, None]
    peak, total_loss = 0.0, tl.load(losses + row)
    for member in range(0, BLOCK_SIZE, GROUP_SIZE):
        span = member + tl.arange(0, GROUP_SIZE)
        mean = _compute_l4_mean(tl.load(values + span), tl.load(metric + span))
        peak = tl.maximum(mean * tl.load(masks + (first_weight + member) // GROUP_SIZE), peak)
    unit = peak / (typical_magnitude * _LARGEST_GROUP_SUB_SCALE)
    unit = tl.where(unit > 0, tl.minimum(unit + HALF_SUBNORMAL, max_scale), 0.0)
    unit = round_to_float(unit, scale_epsilon, scale_step, max_scale)
    tl.store(block_scales + first_weight // BLOCK_SIZE, unit)
    for first in range(0, BLOCK_SIZE, GROUP_SIZE):
        columns = first + group_columns
        targets = tl.load(values + columns)
        # Sub-scales are odd integers. The candidates are those nearest to the estimate.
        estimate = _compute_l4_mean(targets, tl.load(metric + columns))
        estimate *= compute_reciprocal(unit * typical_magnitude)
        lowest = round_to_integer((estimate - candidate_count) * 0.5) * 2 + 1
        lowest = tl.maximum(tl.minimum(lowest, max_sub_scale + 2 - 2 * candidate_count), 1.0)
        scale = (lowest + 2 * tl.minimum(lanes, candidate_count - 1)) * unit
        inverse = compute_reciprocal(scale)
        errors = tl.broadcast_to(targets, (GROUP_SIZE // VECTOR_DIM, _CANDIDATES, VECTOR_DIM))
        chosen = tl.zeros(errors.shape, tl.float32)
        for point in range(first, first + GROUP_SIZE, dimension):
            vector = point // VECTOR_DIM * VECTOR_DIM
            is_in_vector = columns // VECTOR_DIM == point // VECTOR_DIM
            found = find_points(
                tl.sum(tl.where(is_in_vector, errors * inverse, 0.0), 0),
                tl.load(metric + vector + indices)[None, :],
                tl.sum(tl.where(is_in_vector, chosen, 0.0), 0),
                point - vector, points, point_count, dimension, has_even_signs,
            )  # fmt: skip
            chosen = tl.where(is_in_vector, found[None, :, :], chosen)
            is_in_point = (columns >= point) & (columns < point + dimension)
            errors -= tl.where(is_in_point, chosen * scale, 0.0)
            for column in range(point, point + dimension):
                error = sum_columns(tl.where(columns == column, errors, 0.0))
                updates = tl.load(feedback + columns * BLOCK_SIZE + column)
                errors += tl.where(columns > column, updates, 0.0) * error
        loss, is_best = find_best_candidate(
            sum_columns(errors * errors * tl.load(importance + columns)), lanes
        )
        total_loss += loss
        best_scale, members = (
            tl.sum(tl.where(is_best, scale, 0.0)),
            first + tl.arange(0, GROUP_SIZE),
        )
        best_levels = tl.reshape(tl.sum(tl.where(is_best, chosen, 0.0), 1), (GROUP_SIZE,))
        best_errors = tl.reshape(tl.sum(tl.where(is_best, errors, 0.0), 1), (GROUP_SIZE,))
        best_codes = find_level_index(best_levels, levels, level_count)
        tl.store(scales + (first_weight + first) // GROUP_SIZE, best_scale)
        tl.store(values + members, best_levels * best_scale)
        tl.store(codes + first_weight + members, best_codes.to(tl.uint8))
        propagate_errors(values, feedback, best_errors, first, BLOCK_SIZE)
    tl.store(losses + row, total_loss)
