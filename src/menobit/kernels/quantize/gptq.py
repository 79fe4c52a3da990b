"""GPTQ's intra-block update (Frantar et al., 2022) in Numba, with the scale search inside the loop.

Unlike GPTQ, each candidate scale is scored by the loss after error feedback, not by rounding to
nearest beforehand. One vector holds a tile's rows for `_PASS_CANDIDATES` candidates.
"""

import numpy as np
from numba import njit

from menobit.kernels import simd
from menobit.kernels.caching import cached_njit
from menobit.kernels.quantize.arguments import (
    BLOCK_SIZE,
    HALF_SUBNORMAL,
    FloatLimits,
    GptqState,
    KernelFormat,
)
from menobit.kernels.quantize.row_tiles import (
    TILE_ROWS,
    Tile,
    add_feedback,
    create_tile,
    load_rows,
    locate_tile,
    propagate_errors,
    read_columns,
    write_columns,
)
from menobit.kernels.simd import LANES, FloatArray, Vector, fill_like, load, select_less, store

_PASS_CANDIDATES = LANES // TILE_ROWS
_MIN_RELATIVE_SCALE = 2.0**-24  # of a group's magnitude; replaces a scale of 0 in the search

_load_half = simd.define_load(LANES // 2)

type Pair = tuple[Vector, Vector]


@njit(inline="always")
def round_to_float(value: Vector, limits: FloatLimits) -> Vector:
    spacing = simd.maximum(simd.floor_power_of_two(value) * limits[0], limits[1])
    return simd.clamp(simd.rint(value / spacing) * spacing, -limits[2], limits[2])


@njit(inline="always")
def _find_range(spec: KernelFormat, tile: Tile, start: int, stop: int) -> Pair:
    low = high = load_rows(tile.values, start)
    for column in range(start + 1, stop):
        low = simd.minimum(low, load_rows(tile.values, column))
        high = simd.maximum(high, load_rows(tile.values, column))
    is_active = load_rows(tile.masks, start // spec.group_size)
    return low * is_active, high * is_active


@njit(inline="always")
def _fit_scale(spec: KernelFormat, ends: Pair, low: Vector, high: Vector) -> Pair:
    """Return the unrounded scale and offset that map `[low, high]` to the levels `ends`."""
    zero = fill_like(ends[0], 0.0)
    if spec.level_limits[0]:  # float levels are symmetric, and their scales may be unsigned
        return simd.minimum(low, 0.0 - high) / ends[0], zero
    if spec.has_positive_scales and not spec.has_offset:  # both ends are clipped equally
        mirrored = spec.levels[len(spec.levels) - 1] + spec.levels[0] - ends[0]
        return simd.fabs(simd.maximum(low / ends[0], high / mirrored)), zero
    if not spec.has_offset:
        return select_less(high, simd.fabs(low), low, high) / ends[0], zero
    if spec.max_sub_scale or spec.has_zero_point:
        low = simd.minimum(low, 0.0)  # these offsets cannot be positive
    if spec.has_zero_point:
        high = simd.maximum(high, 0.0)
    scale = (high - low) / (ends[1] - ends[0])
    return scale, low - scale * ends[0]


@simd.inner_loop
def _fit_superblock(spec: KernelFormat, tile: Tile, ends: FloatArray, start: int) -> None:
    """Set the FP16 scale and offset that the sub-scales and sub-offsets multiply."""
    first_ends = load_rows(ends, 0), load_rows(ends, _PASS_CANDIDATES)
    max_scale = min_offset = fill_like(first_ends[0], 0.0)
    for first in range(start, start + spec.superblock_size, spec.group_size):
        low, high = _find_range(spec, tile, first, first + spec.group_size)
        scale, offset = _fit_scale(spec, first_ends, low, high)
        max_scale = select_less(simd.fabs(max_scale), simd.fabs(scale), scale, max_scale)
        min_offset = simd.minimum(min_offset, offset)
    steps, index = spec.min_sub_scale or spec.max_sub_scale, start // spec.superblock_size
    margin = select_less(max_scale / steps, 0.0, -HALF_SUBNORMAL, HALF_SUBNORMAL)
    scale, offset = max_scale / steps + margin, min_offset / steps - HALF_SUBNORMAL
    store(tile.block_scales, index, round_to_float(scale, spec.scale_limits))
    store(tile.block_offsets, index, round_to_float(offset, spec.scale_limits))


@njit(inline="always")
def _round_scale(spec: KernelFormat, value: Vector, unit: Vector) -> Vector:
    """Round a scale or offset to its stored value. `unit` is its superblock's, or its tensor's."""
    if not spec.max_sub_scale:
        return round_to_float(value / unit, spec.scale_limits) * unit
    multiple = simd.rint(value * simd.reciprocal(unit))
    return simd.clamp(multiple, spec.min_sub_scale, spec.max_sub_scale) * unit


@njit(inline="always")
def _round_to_level(spec: KernelFormat, scaled: Vector) -> Vector:
    levels = spec.levels
    if spec.is_uniform:
        return simd.clamp(simd.rint(scaled), levels[0], levels[len(levels) - 1])
    if spec.level_limits[0]:
        return round_to_float(scaled, spec.level_limits)
    level = fill_like(scaled, levels[0])
    for index in range(len(spec.midpoints)):
        level = simd.select_negative(spec.midpoints[index] - scaled, levels[index + 1], level)
    return level


@njit(inline="always")
def find_level_index(levels: FloatArray, level: Vector) -> Vector:
    index = fill_like(level, 0.0)
    for below in range(len(levels) - 1):
        index = index + select_less(levels[below], level, 1.0, 0.0)
    return index


@simd.inner_loop
def _score_candidates(
    spec: KernelFormat,
    values: FloatArray,
    feedback: FloatArray,
    importance: FloatArray,
    start: int,
    stop: int,
    scratch: FloatArray,
) -> None:
    """Run the feedback in units of each candidate's scale, and write Σ importance × error².

    `scratch`'s last three rows are the inverse scale, the scaled offset, and the result.
    """
    for column in range(start, stop):
        target = load(scratch, BLOCK_SIZE + 1)
        target = simd.multiply_add(load_rows(values, column), load(scratch, BLOCK_SIZE), target)
        for index in range(np.uint64(column - start if len(feedback) else 0)):
            weight = feedback[np.uint64(column), np.uint64(start) + index]
            target = simd.multiply_add(load(scratch, index), weight, target)
        store(scratch, column - start, target)
        for half in range(2 * (column - start), 2 * (column - start + 1)):  # all lanes would spill
            scaled = _load_half(scratch, half)
            store(scratch, half, scaled - _round_to_level(spec, scaled))
    loss = simd.splat(0.0)
    for column in range(np.uint64(start), np.uint64(stop)):
        error = load(scratch, column - np.uint64(start))
        loss = simd.multiply_add(error * importance[column], error, loss)
    store(scratch, BLOCK_SIZE + 2, loss)


@simd.inner_loop
def _search_scale(
    spec: KernelFormat,
    tile: Tile,
    feedback: FloatArray,
    importance: FloatArray,
    start: int,
    stop: int,
    ends: FloatArray,
    scratch: FloatArray,
) -> None:
    """Set the scale and offset of the group from `start` to `stop` to its best candidate's."""
    scale_unit = offset_unit = load_rows(tile.tensor_scales, 0)
    if spec.max_sub_scale:
        scale_unit = load_rows(tile.block_scales, start // spec.superblock_size)
        offset_unit = load_rows(tile.block_offsets, start // spec.superblock_size)
    low, high = _find_range(spec, tile, start, stop)
    magnitude = simd.maximum(0.0 - low, high)
    best_scale = best_offset = fill_like(low, 0.0)
    best_loss = fill_like(low, np.inf)
    for index in range(0, len(ends), 2):
        scale, offset = _fit_scale(spec, (load(ends, index), load(ends, index + 1)), low, high)
        scale = _round_scale(spec, scale, scale_unit)
        if spec.has_zero_point:
            zero_point = simd.rint((0.0 - offset) * simd.reciprocal(scale))
            offset = 0.0 - simd.clamp(zero_point, spec.levels[0], spec.levels[-1]) * scale
        elif spec.has_offset:
            offset = _round_scale(spec, offset, offset_unit)
        min_scale = magnitude * _MIN_RELATIVE_SCALE
        inverse = 1.0 / select_less(simd.fabs(scale), min_scale, min_scale, scale)
        store(scratch, BLOCK_SIZE, inverse)
        store(scratch, BLOCK_SIZE + 1, (0.0 - offset) * inverse)
        _score_candidates(spec, tile.values, feedback, importance, start, stop, scratch)
        store(
            scratch,
            0,
            load(scratch, BLOCK_SIZE + 2) / (inverse * magnitude * (inverse * magnitude)),
        )
        store(scratch, 1, scale)
        store(scratch, 2, offset)
        for candidate in range(_PASS_CANDIDATES):
            loss = load_rows(scratch, candidate)
            row_scale = load_rows(scratch, _PASS_CANDIDATES + candidate)
            row_offset = load_rows(scratch, 2 * _PASS_CANDIDATES + candidate)
            best_scale = select_less(loss, best_loss, row_scale, best_scale)
            best_offset = select_less(loss, best_loss, row_offset, best_offset)
            best_loss = simd.minimum(loss, best_loss)
    store(tile.scales, start // spec.group_size, best_scale)
    store(tile.offsets, start // spec.group_size, best_offset)


@simd.inner_loop
def _quantize_group(
    spec: KernelFormat,
    tile: Tile,
    feedback: FloatArray,
    importance: FloatArray,
    start: int,
    stop: int,
) -> None:
    loss = load_rows(tile.losses, 0)
    for column in range(start, stop):
        group = start // spec.group_size if len(spec.candidate_ranges) else column
        scale, offset = load_rows(tile.scales, group), load_rows(tile.offsets, group)
        target, first = load_rows(tile.values, column), start if len(feedback) else column
        target = add_feedback(target, tile.errors, feedback, column, first, column)
        level = _round_to_level(spec, (target - offset) * simd.reciprocal(scale))
        value = simd.multiply_add(level, scale, offset)
        error = target - value
        loss = simd.multiply_add(error * importance[column], error, loss)
        code = level - spec.levels[0] if spec.is_uniform else find_level_index(spec.levels, level)
        store(tile.errors, column, error)
        store(tile.values, column, value)
        store(tile.codes, column, code)
    store(tile.losses, 0, loss)


@simd.inner_loop
def _quantize_tile(
    spec: KernelFormat,
    tile: Tile,
    feedback: FloatArray,
    importance: FloatArray,
    ends: FloatArray,
    scratch: FloatArray,
) -> None:
    """Columns are updated just before their scale is fitted, so `feedback` is read along rows."""
    for first in range(0, len(importance), spec.superblock_size):
        last = min(first + spec.superblock_size, len(importance))
        propagate_errors(tile, feedback, (0 if len(feedback) else first, first), (first, last))
        if spec.max_sub_scale:
            _fit_superblock(spec, tile, ends, first)
        for start in range(first, last, spec.group_size):
            stop = min(start + spec.group_size, last)
            if start > first and len(feedback):
                propagate_errors(tile, feedback, (first, start), (start, stop))
            if len(ends):
                _search_scale(spec, tile, feedback, importance, start, stop, ends, scratch)
            _quantize_group(spec, tile, feedback, importance, start, stop)


@njit(inline="always")
def _spread_candidates(ranges: FloatArray) -> FloatArray:
    """Return `[2 × passes, LANES]`: each pass's low levels, and then its high levels."""
    ends = simd.allocate(2 * ((len(ranges) + _PASS_CANDIDATES - 1) // _PASS_CANDIDATES), LANES)
    for row in range(len(ends)):
        for lane in range(LANES):
            candidate = min(row // 2 * _PASS_CANDIDATES + lane // TILE_ROWS, len(ranges) - 1)
            ends[row, lane] = ranges[candidate, row % 2]
    return ends


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def quantize_tiles(
    begin: int, end: int, spec: KernelFormat, state: GptqState, feedbacks: FloatArray, start: int
) -> None:
    """Run `reference.gptq.quantize_block` on the tiles from `begin` to `end`.

    Empty `feedbacks` stand for the identity.
    """
    tile, ends = create_tile(), _spread_candidates(spec.candidate_ranges)
    scratch = simd.allocate(BLOCK_SIZE + 3, LANES)
    stop = min(start + BLOCK_SIZE, state.values.shape[2])
    size, block_size = spec.group_size if len(ends) else 1, spec.superblock_size
    groups, blocks = (start // size, -(-stop // size)), (start // block_size, stop // block_size)
    for index in range(begin, end):
        position = locate_tile(state, index)
        feedback, importance = feedbacks[position[0]], state.importance[position[0]][start:stop]
        read_columns(state.values, position, (start, stop), tile.values)
        read_columns(state.losses, position, (0, 1), tile.losses)
        if len(ends):
            read_columns(state.masks, position, groups, tile.masks)
            read_columns(state.tensor_scales, position, (0, 1), tile.tensor_scales)
        else:
            read_columns(state.scales, position, groups, tile.scales)
            read_columns(state.offsets, position, groups, tile.offsets)
        _quantize_tile(spec, tile, feedback, importance, ends, scratch)
        write_columns(state.values, position, (start, stop), tile.values)
        write_columns(state.codes, position, (start, stop), tile.codes)
        write_columns(state.losses, position, (0, 1), tile.losses)
        if len(ends):
            write_columns(state.scales, position, groups, tile.scales)
            write_columns(state.offsets, position, groups, tile.offsets)
        if spec.max_sub_scale:
            write_columns(state.block_scales, position, blocks, tile.block_scales)
            write_columns(state.block_offsets, position, blocks, tile.block_offsets)
