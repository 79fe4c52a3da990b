"""Coordinate descent with threshold accepting in Numba: a code moves to a nearby level or point."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros

from menobit.formats.lattice import VECTOR_DIM
from menobit.kernels import simd
from menobit.kernels.caching import cached_njit
from menobit.kernels.quantize.arguments import AnnealingState, Array, KernelFormat, LatticeFormat
from menobit.kernels.quantize.lattice import SEARCH_LANES, Scratch, create_scratch, find_point, load
from menobit.kernels.simd import FloatArray, allocate, store

_WINDOW_SIZE = SEARCH_LANES * VECTOR_DIM


class _Row(NamedTuple):
    """One row's block of columns. The first four are copies, which the sweeps change."""

    codes: Array
    gradient: FloatArray
    curvature: FloatArray
    deltas: FloatArray  # proposed changes of value
    steps: FloatArray
    hessian: FloatArray  # whole, with the block at `start`
    start: int


@njit(inline="always")
def _anneal_rows(
    begin: int,
    end: int,
    spec: Any,
    state: AnnealingState,
    gradients: Array,
    start: int,
    run_sweep: Any,
    scratch: Any,
) -> None:
    width = gradients.shape[2]
    stop, current = start + width, np.empty(width, np.uint8)
    buffers = allocate(4, width + -width % SEARCH_LANES)
    for index in range(begin, end):
        problem, row_index = divmod(index, gradients.shape[1])
        codes = state.codes[problem, row_index][start:stop]
        steps, hessian = state.steps[problem, row_index][start:stop], state.hessian[problem]
        row, loss_change = (
            _Row(current, buffers[0], buffers[1], buffers[2:], steps, hessian, start),
            0.0,
        )
        _copy_values(codes, current)
        _copy_values(gradients[problem, row_index], row.gradient)
        for sweep in range(state.curvatures.shape[1]):
            _copy_values(state.curvatures[problem, sweep][start:stop], row.curvature)
            loss_change += run_sweep(spec, row, sweep, scratch)
        if loss_change < 0:
            values = state.values[problem, row_index][start:stop]
            for column in range(width):
                if current[column] != codes[column]:
                    change = spec.levels[current[column]] - spec.levels[codes[column]]
                    values[column] += change * steps[column]
                    codes[column] = current[column]


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def anneal_scalar_rows(
    begin: int, end: int, spec: KernelFormat, state: AnnealingState, gradients: Array, start: int
) -> None:
    """Run `reference.annealing.anneal_block` on the rows from `begin` to `end` of all problems."""
    _anneal_rows(begin, end, spec, state, gradients, start, _sweep_scalars, None)


@cached_njit(nogil=True, no_cfunc_wrapper=True)
def anneal_lattice_rows(
    begin: int, end: int, spec: LatticeFormat, state: AnnealingState, gradients: Array, start: int
) -> None:
    _anneal_rows(begin, end, spec, state, gradients, start, _sweep_vectors, create_scratch(spec))


@simd.inner_loop
def _sweep_scalars(spec: KernelFormat, row: _Row, sweep: int, _: None) -> float:
    """Return the change in loss. Few moves are accepted, so many columns are tested at once."""
    rises, falls, loss_change = row.deltas[0], row.deltas[1], 0.0
    for column in range(0 if sweep else len(row.codes)):
        _list_moves(spec.levels, row, np.uint64(column))
    for chunk in range(len(rises) // SEARCH_LANES):
        pending = -1  # a bit for each lane
        while True:
            slopes = load(row.gradient, chunk)
            deltas = simd.select_less(0.0, slopes, load(rises, chunk), load(falls, chunk))
            costs = deltas * (deltas * load(row.curvature, chunk) - (slopes + slopes))
            accepted = simd.find_negative_lanes(costs) & pending
            if not accepted:
                break
            lane = trailing_zeros(accepted)
            column, pending = chunk * SEARCH_LANES + lane, -2 << lane
            delta = rises[column] if row.gradient[column] > 0 else falls[column]
            row.codes[column] += 1 if (delta > 0) == (row.steps[column] > 0) else -1
            _list_moves(spec.levels, row, np.uint64(column))
            loss_change += _apply_move(row, column, delta)
    return loss_change


@njit(inline="always")
def _list_moves(levels: FloatArray, row: _Row, column: int) -> None:
    """Set the positive and the negative change to an adjacent level, or 0 where there is none."""
    code, level = np.int64(row.codes[column]), levels[row.codes[column]]
    up = (levels[np.uint64(min(code + 1, len(levels) - 1))] - level) * row.steps[column]
    down = (levels[np.uint64(max(code - 1, 0))] - level) * row.steps[column]
    row.deltas[0, column], row.deltas[1, column] = max(up, down), min(up, down)


@simd.inner_loop
def _sweep_vectors(spec: LatticeFormat, row: _Row, _: int, scratch: Scratch) -> float:
    """Propose points from the Hessian's diagonal, and accept each on its vector's full block."""
    deltas, loss_change = row.deltas[0], 0.0
    for first in range(0, len(row.codes), VECTOR_DIM):
        lane, cost = first % _WINDOW_SIZE // VECTOR_DIM, np.float32(0)
        if lane == 0:
            _propose_points(spec, row, first, scratch)
        for index in range(VECTOR_DIM):
            column = np.uint64(first + index)
            change = scratch.levels[index, lane] - spec.levels[row.codes[column]]
            delta = deltas[index] = change * row.steps[column]
            if delta != 0:
                slope = -row.gradient[column]
                for other in range(index):
                    corner = row.start + first
                    slope += deltas[other] * row.hessian[corner + index, corner + other]
                cost += delta * (delta * row.curvature[column] + slope + slope)
        for index in range(VECTOR_DIM if cost < 0 else 0):
            if deltas[index] != 0:
                row.codes[first + index] = 0
                while spec.levels[row.codes[first + index]] < scratch.levels[index, lane]:
                    row.codes[first + index] += 1
                loss_change += _apply_move(row, first + index, deltas[index])
    return loss_change


@simd.inner_loop
def _propose_points(spec: LatticeFormat, row: _Row, first: int, scratch: Scratch) -> None:
    """Set `scratch.levels` for the window at `first`, as if the Hessian were diagonal."""
    for offset in range(min(_WINDOW_SIZE, len(row.codes) - first)):
        column, cell = np.uint64(first + offset), (offset % VECTOR_DIM, offset // VECTOR_DIM)
        divisor = row.steps[column] * row.curvature[column]
        shift = row.gradient[column] / divisor if divisor != 0 else np.float32(0)
        scratch.targets[cell] = spec.levels[row.codes[column]] + shift
        scratch.metric[cell] = row.curvature[column]
    largest = load(scratch.metric, 0)
    for index in range(1, VECTOR_DIM):
        largest = simd.maximum(load(scratch.metric, index), largest)
    for index in range(VECTOR_DIM):
        store(scratch.metric, index, load(scratch.metric, index) * simd.reciprocal(largest))
    for point in range(0, VECTOR_DIM, spec.dimension):
        find_point(spec, point, scratch)


@simd.inner_loop
def _copy_values(source: Array, destination: Array) -> None:
    for column in range(len(source)):
        destination[column] = source[column]


@simd.inner_loop
def _apply_move(row: _Row, column: int, delta: float) -> float:
    """Update the gradient for a change of one value by `delta`, and return the change in loss."""
    gradient, hessian_row = row.gradient, row.hessian[row.start + column][row.start :]
    loss_change = delta * (delta * hessian_row[column] - gradient[column] - gradient[column])
    for other in range(len(row.codes)):
        gradient[other] -= delta * hessian_row[other]
    return loss_change
