"""The layout of the Numba GPTQ kernels: tiles of `[columns, TILE_ROWS]`, with one row per lane.

A wider vector holds the same rows once for each of several candidate scales.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from menobit.kernels import simd
from menobit.kernels.quantize.arguments import BLOCK_SIZE, Array, GptqState
from menobit.kernels.simd import FloatArray, Vector, allocate, multiply_add, store

TILE_ROWS = 8  # one AVX2 register. A batch of 128 rows then has work for 16 threads.

load_rows = simd.define_load(TILE_ROWS)


class Tile(NamedTuple):
    """One block of `GptqState`'s arrays, and the errors of its columns."""

    values: FloatArray
    codes: FloatArray
    masks: FloatArray
    scales: FloatArray
    offsets: FloatArray
    block_scales: FloatArray
    block_offsets: FloatArray
    tensor_scales: FloatArray
    losses: FloatArray
    errors: FloatArray


@njit(inline="always")
def create_tile() -> Tile:
    m = allocate(10, BLOCK_SIZE * TILE_ROWS).reshape(10, BLOCK_SIZE, TILE_ROWS)
    return Tile(m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7], m[8], m[9])


@njit(inline="always")
def locate_tile(state: GptqState, index: int) -> tuple[int, int]:
    """Return the index of the tile's problem and of its first row."""
    tile_count = (state.values.shape[1] + TILE_ROWS - 1) // TILE_ROWS
    return index // tile_count, index % tile_count * TILE_ROWS


@simd.inner_loop
def read_columns(
    array: Array, position: tuple[int, int], span: tuple[int, int], tile: FloatArray
) -> None:
    """Copy columns of `array`, `[batch, rows, columns]`. The last row fills any extra lanes."""
    for lane in range(TILE_ROWS):
        row = array[position[0], min(position[1] + lane, array.shape[1] - 1)][span[0] : span[1]]
        for column in range(len(row)):
            tile[column, lane] = row[column]


@simd.inner_loop
def write_columns(
    array: Array, position: tuple[int, int], span: tuple[int, int], tile: FloatArray
) -> None:
    for lane in range(min(TILE_ROWS, array.shape[1] - position[1])):
        row = array[position[0], position[1] + lane][span[0] : span[1]]
        for column in range(len(row)):
            row[column] = tile[column, lane]


@njit(inline="always")
def add_feedback(
    target: Vector, errors: FloatArray, feedback: FloatArray, column: int, start: int, stop: int
) -> Vector:
    """Return `target + feedback[column, start:stop] @ errors[start:stop]`, at `target`'s width."""
    for index in range(np.uint64(start), np.uint64(stop)):
        error = simd.load_like(target, errors, index)
        target = multiply_add(error, feedback[np.uint64(column), index], target)
    return target


@simd.inner_loop
def propagate_errors(
    tile: Tile, feedback: FloatArray, sources: tuple[int, int], columns: tuple[int, int]
) -> None:
    """Update a range of `columns` by the errors of a range of earlier ones, eight at a time.

    A range that ends the block may overrun it, up to a multiple of eight.
    """
    values, errors, (start, stop) = tile.values, tile.errors, sources
    if columns[1] - columns[0] < 8:
        for column in range(columns[0], columns[1]):
            target = add_feedback(load_rows(values, column), errors, feedback, column, start, stop)
            store(values, column, target)
        return
    for column in range(columns[0], columns[1], 8):
        targets, rows = simd.load(values, column // 8), feedback[column:]
        for index in range(np.uint64(start), np.uint64(stop)):
            error = load_rows(errors, index)
            weights = simd.spread_column(error, rows, index, 8, BLOCK_SIZE)
            targets = multiply_add(weights, error, targets)
        store(values, column // 8, targets)
