"""GPTQ's intra-block update for scalar codebooks, with the candidate scales in parallel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from menobit.kernels.quantize.arguments import GptqState, KernelFormat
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

_PASS_CANDIDATES, _MAX_TILE_SIZE = 32, 4096  # a larger tile spills registers
# The rules that fit a scale to a group's range.
_SIGNED, _MINIFLOAT, _POSITIVE, _OFFSET, _NEGATIVE_OFFSET, _ZERO_POINT = map(tl.constexpr, range(6))


def quantize_block(spec: KernelFormat, state: GptqState, feedback: Tensor, start: int) -> None:
    """Launch the equivalent of `reference.gptq.quantize_block`."""
    batch_size, row_count, column_count = state.values.shape
    candidate_count, size = len(spec.candidate_ranges), spec.group_size
    width = size // (4 if size >= 64 else 2 if size >= 16 else 1)  # wider needs more shuffles
    lane_count = min(_PASS_CANDIDATES, _MAX_TILE_SIZE // size) if candidate_count else 1
    is_table = not (spec.is_uniform or spec.level_limits[0])
    scratch = state.values.new_empty(batch_size * row_count, 2, size)
    with torch.cuda.device_of(state.values):
        _quantize_block_kernel[(batch_size * row_count,)](
            *state[:-1], feedback, scratch, spec.levels, spec.midpoints, spec.candidate_ranges,
            *spec.level_limits[:2], *spec.scale_limits, float(spec.min_sub_scale),
            float(spec.max_sub_scale), _select_rule(spec).value, len(spec.levels), candidate_count,
            spec.superblock_size, row_count, column_count, start // BLOCK_SIZE.value,
            GROUP_SIZE=size, WIDTH=width, CANDIDATES=lane_count,
            TABLE_SIZE=len(spec.levels) * is_table,
            num_warps=max(1, width * lane_count // 128), num_stages=1,
        )  # fmt: skip


def _select_rule(spec: KernelFormat) -> tl.constexpr:
    if spec.has_offset:
        return (
            _ZERO_POINT
            if spec.has_zero_point
            else _NEGATIVE_OFFSET
            if spec.max_sub_scale
            else _OFFSET
        )
    return (
        _MINIFLOAT if spec.level_limits[0] else _POSITIVE if spec.has_positive_scales else _SIGNED
    )


@triton.jit
def _fit_scale(rule, level_sum, low_level, high_level, low, high):
    """Return the unrounded scale and offset that map `[low, high]` to a candidate range."""
    if rule >= _OFFSET:
        bottom = tl.where(rule >= _NEGATIVE_OFFSET, tl.minimum(low, 0.0), low)
        top = tl.where(rule == _ZERO_POINT, tl.maximum(high, 0.0), high)
        scale = (top - bottom) / (high_level - low_level)
        offset = bottom - scale * low_level
    else:
        if rule == _MINIFLOAT:
            scale = tl.minimum(low, -high) / low_level
        elif rule == _POSITIVE:
            scale = tl.abs(tl.maximum(low / low_level, high / (level_sum - low_level)))
        else:
            scale = tl.where(high < tl.abs(low), low, high) / low_level
        offset = scale * 0.0
    return scale, offset


@triton.jit
def _find_range(targets, is_valid, mask):
    low = tl.min(tl.where(is_valid, targets, float("inf")))
    return low * mask, tl.max(tl.where(is_valid, targets, float("-inf"))) * mask


@triton.jit
def _round_scale(value, unit, min_sub_scale, max_sub_scale, epsilon, min_step, maximum):
    """Round a scale or offset to its stored value. `unit` is its superblock's, or its tensor's."""
    if max_sub_scale == 0:
        multiple = round_to_float(value / unit, epsilon, min_step, maximum)
    else:
        multiple = round_to_integer(value * compute_reciprocal(unit))
        multiple = clamp(multiple, min_sub_scale, max_sub_scale)
    return multiple * unit


@triton.jit
def _round_to_level(
    scaled, levels, midpoints, min_level, max_level, epsilon, min_step, TABLE_SIZE: tl.constexpr
):
    if TABLE_SIZE:
        level = tl.zeros(scaled.shape, tl.float32) + min_level
        for index in tl.static_range(TABLE_SIZE - 1):
            level = tl.where(
                tl.load(midpoints + index) < scaled, tl.load(levels + index + 1), level
            )
    elif epsilon == 0:
        level = round_to_integer(clamp(scaled, min_level, max_level))
    else:
        level = round_to_float(scaled, epsilon, min_step, max_level)
    return level


@triton.jit(
    do_not_specialize=[
        "rule", "level_count", "candidate_count", "superblock_size", "row_count", "column_count",
        "block",
    ]
)  # fmt: skip
def _quantize_block_kernel(
    values, codes, masks, scales, offsets, block_scales, block_offsets, tensor_scales, losses,
    importance, feedback, scratch, levels, midpoints, candidate_ranges,
    level_epsilon, level_step, scale_epsilon, scale_step, max_scale, min_sub_scale, max_sub_scale,
    rule, level_count, candidate_count, superblock_size, row_count, column_count, block,
    GROUP_SIZE: tl.constexpr, WIDTH: tl.constexpr, CANDIDATES: tl.constexpr,
    TABLE_SIZE: tl.constexpr,
):  # fmt: skip
    """With `CANDIDATES` = 1, `scales` and `offsets` are inputs, with one entry per column.

    `scratch` passes each row's best levels and errors from one thread to all.
    """
    row, start = tl.program_id(0).to(tl.int64), block * BLOCK_SIZE
    stop, first_weight = tl.minimum(column_count - start, BLOCK_SIZE), row * column_count + start
    values += first_weight
    importance += row // row_count * column_count + start
    feedback += row // row_count * (BLOCK_SIZE * BLOCK_SIZE)
    first_group = row * tl.cdiv(column_count, GROUP_SIZE) + start // GROUP_SIZE
    min_level, max_level = tl.load(levels), tl.load(levels + level_count - 1)
    scratch += row * (2 * GROUP_SIZE)
    group_columns = tl.arange(0, GROUP_SIZE)
    lanes = tl.arange(0, CANDIDATES)[None, :, None]
    tile_columns = list_group_columns(GROUP_SIZE, WIDTH) + 0 * lanes
    scale_unit, total_loss = tl.load(tensor_scales + row), tl.load(losses + row)
    offset_unit = scale_unit
    for index in range(tl.cdiv(stop, GROUP_SIZE)):
        first, group = index * GROUP_SIZE, first_group + index
        columns, size = first + group_columns, tl.minimum(stop - first, GROUP_SIZE)
        is_valid = columns < stop
        targets = tl.load(values + columns, is_valid, 0.0)
        normalizer = compute_reciprocal(tl.max(tl.abs(targets)))  # keeps the losses finite
        if CANDIDATES > 1:
            if (max_sub_scale != 0) & (first % superblock_size == 0):
                largest, smallest = 0.0, 0.0
                ends = tl.load(candidate_ranges), tl.load(candidate_ranges + 1)
                for member in range(superblock_size // GROUP_SIZE):
                    weights = tl.load(values + columns + member * GROUP_SIZE)
                    bottom, top = _find_range(weights, is_valid, tl.load(masks + group + member))
                    fitted = _fit_scale(rule, min_level + max_level, ends[0], ends[1], bottom, top)
                    largest = tl.where(tl.abs(largest) < tl.abs(fitted[0]), fitted[0], largest)
                    smallest = tl.minimum(smallest, fitted[1])
                step_count = tl.where(min_sub_scale == 0, max_sub_scale, min_sub_scale)
                largest /= step_count
                largest += tl.where(largest < 0, -HALF_SUBNORMAL, HALF_SUBNORMAL)
                smallest = smallest / step_count - HALF_SUBNORMAL
                scale_unit = round_to_float(largest, scale_epsilon, scale_step, max_scale)
                offset_unit = round_to_float(smallest, scale_epsilon, scale_step, max_scale)
                tl.store(block_scales + (first_weight + first) // superblock_size, scale_unit)
                tl.store(block_offsets + (first_weight + first) // superblock_size, offset_unit)
            low, high = _find_range(targets, is_valid, tl.load(masks + group))
        best_loss, best_scale, best_offset = float("inf"), 0.0, 0.0
        for first_candidate in range(0, tl.maximum(candidate_count, 1), CANDIDATES):
            if CANDIDATES > 1:
                candidates = tl.minimum(first_candidate + lanes, candidate_count - 1)
                pair = candidate_ranges + 2 * candidates
                scale, offset = _fit_scale(
                    rule, min_level + max_level, tl.load(pair), tl.load(pair + 1), low, high
                )
                limits = min_sub_scale, max_sub_scale, scale_epsilon, scale_step, max_scale
                scale = _round_scale(scale, scale_unit, *limits)
                inverse = compute_reciprocal(scale)
                if rule == _ZERO_POINT:
                    offset = (
                        -round_to_integer(clamp(-offset * inverse, min_level, max_level)) * scale
                    )
                else:
                    offset = _round_scale(offset, offset_unit, *limits)
            # `errors` holds the later columns' targets, which the unit diagonal of `feedback` adds.
            errors = tl.broadcast_to(
                tl.reshape(targets, (GROUP_SIZE // WIDTH, 1, WIDTH)), tile_columns.shape
            )
            chosen = tl.zeros(tile_columns.shape, tl.float32)
            loss = tl.zeros(lanes.shape, tl.float32)
            for position in range(size):
                column = first + position
                if CANDIDATES == 1:
                    scale = tl.load(scales + first_weight + column)
                    offset = tl.load(offsets + first_weight + column)
                    inverse = compute_reciprocal(scale)
                updates = tl.load(feedback + column * BLOCK_SIZE + first + tile_columns)
                target = sum_columns(errors * updates)
                level = _round_to_level(
                    (target - offset) * inverse, levels, midpoints, min_level, max_level,
                    level_epsilon, level_step, TABLE_SIZE,
                )  # fmt: skip
                error = target - (level * scale + offset)
                loss += error * normalizer * (error * normalizer) * tl.load(importance + column)
                errors = tl.where(tile_columns == position, error, errors)
                chosen = tl.where(tile_columns == position, level, chosen)
            lowest, is_best = find_best_candidate(loss, lanes)
            if lowest < best_loss:
                best_loss = lowest
                tl.store(scratch + tile_columns, chosen, is_best)
                tl.store(scratch + GROUP_SIZE + tile_columns, errors, is_best)
                if CANDIDATES > 1:
                    best_scale = tl.sum(tl.where(is_best, scale, 0.0))
                    best_offset = tl.sum(tl.where(is_best, offset, 0.0))
            tl.debug_barrier()
        best_levels = tl.load(scratch + group_columns)
        best_errors = tl.load(scratch + GROUP_SIZE + group_columns)
        if CANDIDATES > 1:
            tl.store(scales + group, best_scale)
            tl.store(offsets + group, best_offset)
            quantized = best_levels * best_scale + best_offset
        else:
            quantized = best_levels * tl.load(scales + first_weight + columns, is_valid, 0.0)
            quantized += tl.load(offsets + first_weight + columns, is_valid, 0.0)
        tl.store(values + columns, quantized, is_valid)
        indices = find_level_index(best_levels, levels, level_count)
        tl.store(codes + first_weight + columns, indices.to(tl.uint8), is_valid)
        squares = best_errors * best_errors
        total_loss += tl.sum(squares * tl.load(importance + columns, is_valid, 0.0))
        propagate_errors(values, feedback, best_errors, first, stop)
    tl.store(losses + row, total_loss)
