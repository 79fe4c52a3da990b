"""Lattice vector quantization in Numba, with error feedback between points and a sub-scale search.

One vector holds a tile's rows for `_PASS_CANDIDATES` sub-scales. The nearest-point search is
exhaustive, at about one instruction per point and register.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from menobit.formats.lattice import VECTOR_DIM
from menobit.kernels import simd
from menobit.kernels.caching import cached_njit
from menobit.kernels.quantize.arguments import (
    BLOCK_SIZE,
    HALF_SUBNORMAL,
    LARGEST_GROUP_SUB_SCALE,
    MAX_LATTICE_TARGET,
    WINDOW_VECTORS,
    GptqState,
    LatticeFormat,
)
from menobit.kernels.quantize.gptq import find_level_index, round_to_float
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
from menobit.kernels.simd import FloatArray, Vector, allocate, fill_like, select_less, store

SEARCH_LANES = WINDOW_VECTORS  # with more, the costs of both halves exceed a 32 KB cache
_PASS_CANDIDATES = SEARCH_LANES // TILE_ROWS

load = simd.define_load(SEARCH_LANES)


class Scratch(NamedTuple):
    """Buffers of the point search: `[VECTOR_DIM, SEARCH_LANES]`, or a row of costs per half."""

    targets: FloatArray  # in units of the scale
    metric: FloatArray
    signs: FloatArray
    levels: FloatArray
    first_costs: FloatArray
    second_costs: FloatArray


class _Trial(NamedTuple):
    """One pass's candidates: a row of `SEARCH_LANES`, or one such row per column."""

    scales: FloatArray
    losses: FloatArray
    levels: FloatArray
    errors: FloatArray


@njit(inline="always")
def create_scratch(spec: LatticeFormat) -> Scratch:
    half_count = len(spec.half_offsets) - 1
    vectors = allocate(4, VECTOR_DIM * SEARCH_LANES)
    costs = allocate(2, half_count * SEARCH_LANES)
    v, c = vectors.reshape(4, VECTOR_DIM, SEARCH_LANES), costs.reshape(2, half_count, SEARCH_LANES)
    return Scratch(v[0], v[1], v[2], v[3], c[0], c[1])


@njit(inline="always")
def _choose_signs(spec: LatticeFormat, start: int, scratch: Scratch) -> None:
    """Set `scratch.signs[start:]`. If the parity must be even and is odd, flip the cheapest."""
    parity = fill_like(load(scratch.targets, 0), 1.0)
    min_cost, cheapest = fill_like(parity, np.inf), fill_like(parity, start)
    for index in range(start):
        parity = parity * load(scratch.signs, index)
    for index in range(start, VECTOR_DIM):
        target = load(scratch.targets, index)
        sign = select_less(target, 0.0, -1.0, 1.0)
        cost = simd.fabs(target) * load(scratch.metric, index)
        store(scratch.signs, index, sign)
        parity = parity * sign
        cheapest = select_less(cost, min_cost, index, cheapest)
        min_cost = simd.minimum(cost, min_cost)
    if spec.has_even_signs:
        for index in range(start, VECTOR_DIM):
            flip = select_less(simd.fabs(cheapest - index), 0.5, parity, 1.0)
            store(scratch.signs, index, load(scratch.signs, index) * flip)


@njit(inline="always")
def _compute_half_costs(
    spec: LatticeFormat, start: int, scratch: Scratch, costs: FloatArray
) -> None:
    """Fill `costs` for every combination of magnitudes in the half point at `start`."""
    base, count = len(spec.magnitudes), 1
    store(costs, 0, fill_like(load(costs, 0), 0.0))
    for index in range(start, start + spec.dimension // 2):
        target = load(scratch.targets, index) * load(scratch.signs, index)
        target = simd.maximum(simd.minimum(target, MAX_LATTICE_TARGET), -MAX_LATTICE_TARGET)
        for digit in range(base - 1, -1, -1):
            error = target - spec.magnitudes[digit]
            cost = error * error * load(scratch.metric, index)
            for lower in range(count):
                store(costs, digit * count + lower, load(costs, lower) + cost)
        count *= base


@njit(inline="always")
def _decode_half(spec: LatticeFormat, half: Vector, start: int, scratch: Scratch) -> None:
    """Write the signed levels of the half point numbered `half` to `scratch.levels[start:]`."""
    base = len(spec.magnitudes)
    for column in range(start, start + spec.dimension // 2):
        quotient = simd.rint(simd.multiply_add(half, 1 / base, 0.5 / base - 0.5))
        digit, level = half - quotient * base, fill_like(half, spec.magnitudes[0])
        for index in range(1, base):
            level = select_less(index - 0.5, digit, spec.magnitudes[index], level)
        store(scratch.levels, column, level * load(scratch.signs, column))
        half = quotient


@simd.inner_loop
def find_point(spec: LatticeFormat, start: int, scratch: Scratch) -> None:
    """Write the point that minimizes Σ metric × error² to `scratch.levels[start:]`.

    `scratch` must hold the signs of the vector's earlier points, and `targets[start:]`.
    """
    middle, second_costs = start + spec.dimension // 2, scratch.second_costs
    _choose_signs(spec, start, scratch)
    _compute_half_costs(spec, start, scratch, scratch.first_costs)
    _compute_half_costs(spec, middle, scratch, second_costs)
    for half in range(len(second_costs)):
        store(second_costs, half, simd.set_tag(load(second_costs, half), half))
    best = best_second = fill_like(load(second_costs, 0), np.inf)
    for half in range(len(second_costs)):
        second, offsets = fill_like(best, np.inf), spec.half_offsets
        for index in range(np.uint64(offsets[half]), np.uint64(offsets[half + 1])):
            second = simd.minimum(second, load(second_costs, spec.second_halves[index]))
        cost = simd.set_tag(load(scratch.first_costs, half) + second, half)
        best_second, best = select_less(cost, best, second, best_second), simd.minimum(cost, best)
    _decode_half(spec, simd.get_tag(best), start, scratch)
    _decode_half(spec, simd.get_tag(best_second), middle, scratch)


@njit(inline="always")
def _compute_l4_mean(tile: Tile, metric: FloatArray, start: int, stop: int) -> Vector:
    """The optimal scale depends on the peak more than an RMS does, hence the fourth power."""
    total, weight = fill_like(load_rows(tile.values, 0), 0.0), np.float32(0)
    for column in range(start, stop):
        square = load_rows(tile.values, column) * load_rows(tile.values, column)
        total = simd.multiply_add(square * metric[column], square, total)
        weight += metric[column]
    return simd.sqrt(simd.sqrt(total / weight))


@simd.inner_loop
def _score_candidates(
    spec: LatticeFormat,
    tile: Tile,
    feedback: FloatArray,
    weights: tuple[FloatArray, FloatArray],
    columns: tuple[int, int],
    trial: _Trial,
    scratch: Scratch,
) -> None:
    """Fill in `trial` for its scales. `weights` are the importance and the metric."""
    (importance, metric), (start, stop), errors = weights, columns, trial.errors
    scale, source = load(trial.scales, 0), start if len(feedback) else stop
    inverse_scale, loss = simd.reciprocal(scale), fill_like(scale, 0.0)
    for point in range(start, stop, spec.dimension):
        vector = point - point % VECTOR_DIM
        for column in range(point, vector + VECTOR_DIM):
            target = fill_like(scale, load_rows(tile.values, column))
            target = add_feedback(target, errors, feedback, column, source, point)
            store(errors, column, target)
            store(scratch.targets, column - vector, target * inverse_scale)
            store(scratch.metric, column - vector, fill_like(scale, metric[column]))
        find_point(spec, point - vector, scratch)
        for column in range(point, point + spec.dimension):
            level, target = load(scratch.levels, column - vector), load(errors, column)
            target = add_feedback(target, errors, feedback, column, max(source, point), column)
            error = target - level * scale
            store(trial.levels, column, level)
            store(errors, column, error)
            loss = simd.multiply_add(error * importance[column], error, loss)
    # The bound lets a candidate be selected even if every loss overflows.
    store(trial.losses, 0, simd.minimum(loss, 3e38))


@simd.inner_loop
def _quantize_superblock(
    spec: LatticeFormat,
    tile: Tile,
    feedback: FloatArray,
    weights: tuple[FloatArray, FloatArray],
    trial: _Trial,
    scratch: Scratch,
) -> None:
    size, count, metric = spec.group_size, spec.candidate_count, weights[1]
    peak = fill_like(load_rows(tile.values, 0), 0.0)
    for start in range(0, BLOCK_SIZE, size):
        magnitude = _compute_l4_mean(tile, metric, start, start + size)
        peak = simd.maximum(magnitude * load_rows(tile.masks, start // size), peak)
    unit = peak / (spec.typical_magnitude * LARGEST_GROUP_SUB_SCALE)
    padded = simd.minimum(unit + HALF_SUBNORMAL, spec.scale_limits[2])
    unit = round_to_float(select_less(0.0, unit, padded, 0.0), spec.scale_limits)
    store(tile.block_scales, 0, unit)
    for start in range(0, BLOCK_SIZE, size):
        stop = start + size
        propagate_errors(tile, feedback, (0 if len(feedback) else start, start), (start, stop))
        # Sub-scales are odd integers. The candidates are the `count` nearest to the estimate.
        magnitude = _compute_l4_mean(tile, metric, start, stop)
        estimate = magnitude * simd.reciprocal(unit * spec.typical_magnitude)
        lowest = simd.rint((estimate - count) * 0.5) * 2 + 1
        lowest = simd.maximum(simd.minimum(lowest, spec.max_sub_scale + 2 - 2 * count), 1.0)
        best_loss, best_scale = fill_like(unit, np.inf), unit
        for offset in range(0, count, _PASS_CANDIDATES):
            for index in range(_PASS_CANDIDATES):
                store(trial.scales, index, (lowest + 2 * min(offset + index, count - 1)) * unit)
            _score_candidates(spec, tile, feedback, weights, (start, stop), trial, scratch)
            for index in range(_PASS_CANDIDATES):
                loss = load_rows(trial.losses, index)
                for column in range(start, stop):
                    row = column * _PASS_CANDIDATES + index
                    levels = load_rows(trial.levels, row), load_rows(tile.codes, column)
                    errors = load_rows(trial.errors, row), load_rows(tile.errors, column)
                    store(tile.codes, column, select_less(loss, best_loss, levels[0], levels[1]))
                    store(tile.errors, column, select_less(loss, best_loss, errors[0], errors[1]))
                best_scale = select_less(
                    loss, best_loss, load_rows(trial.scales, index), best_scale
                )
                best_loss = simd.minimum(loss, best_loss)
        store(tile.scales, start // size, best_scale)
        store(tile.losses, 0, load_rows(tile.losses, 0) + best_loss)
        for column in range(start, stop):
            level = load_rows(tile.codes, column)
            store(tile.values, column, level * best_scale)
            store(tile.codes, column, find_level_index(spec.levels, level))


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def quantize_tiles(
    begin: int, end: int, spec: LatticeFormat, state: GptqState, feedbacks: FloatArray, start: int
) -> None:
    """As `gptq.quantize_tiles`, for one superblock. Only a whole superblock can be zero."""
    columns, block = (start, start + BLOCK_SIZE), start // BLOCK_SIZE
    groups = columns[0] // spec.group_size, columns[1] // spec.group_size
    tile, scratch, rows = (
        create_tile(),
        create_scratch(spec),
        allocate(4, BLOCK_SIZE * SEARCH_LANES),
    )
    trial = _Trial(rows[0], rows[1], rows[2], rows[3])
    for index in range(begin, end):
        position = problem, _ = locate_tile(state, index)
        read_columns(state.values, position, columns, tile.values)
        read_columns(state.masks, position, groups, tile.masks)
        read_columns(state.losses, position, (0, 1), tile.losses)
        weights = state.importance[problem][start:], state.metric[problem][start:]
        _quantize_superblock(spec, tile, feedbacks[problem], weights, trial, scratch)
        write_columns(state.values, position, columns, tile.values)
        write_columns(state.codes, position, columns, tile.codes)
        write_columns(state.losses, position, (0, 1), tile.losses)
        write_columns(state.scales, position, groups, tile.scales)
        write_columns(state.block_scales, position, (block, block + 1), tile.block_scales)
