"""A float32 matmul in 16-bit fixed point, which AVX2 multiplies faster than float32.

Each operand is cut into segments along the summed axis, and each segment is scaled to a norm of
2¹⁴. By the Cauchy-Schwarz inequality no int32 sum can then overflow. The error is about 6e-4 of a
typical product, against 3e-3 in bfloat16.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from numpy import float32, int32, uint64
from numpy.typing import NDArray
from torch import Tensor

from menobit.kernels.caching import cached_njit
from menobit.kernels.dense import intrinsics
from menobit.kernels.dense.intrinsics import LEFT_WIDTH, RIGHT_WIDTH, TILE_SIZE, WORD_ALIGNMENT
from menobit.kernels.simd import FloatArray
from menobit.kernels.threads import run_parallel
from menobit.sizes import ceil_div

_MAX_SEGMENT_WORDS = 320  # a right strip of this length stays in the L1 cache
_TASK_COLUMNS = 256
_NORM = 16300.0  # leaves a margin for rounding errors
_MIN_SQUARED_NORM = 1e-35  # exceeds what is lost to underflow
_MAX_PACKED_ELEMENTS = 1 << 23  # of the right operand, at a time

# `[segments, strips, words + 2, width]`. The last two rows are the self products and the scales.
type Packed = NDArray[np.int32]


class _Matrix(NamedTuple):
    """A float32 matrix with contiguous rows."""

    memory: FloatArray
    row_count: int
    column_count: int
    row_stride: int


def multiply_int16(
    left: Tensor, right: Tensor, out: Tensor, should_add: bool = False, is_lower: bool = False
) -> None:
    """Store or add `left` @ `right` in `out`. `is_lower` skips the tiles above the diagonal."""
    packed_left = _pack_vectors(left, LEFT_WIDTH)
    chunk_size = TILE_SIZE * ceil_div(_MAX_PACKED_ELEMENTS, TILE_SIZE * len(right))
    for start in range(0, right.shape[1], chunk_size):
        chunk = out[:, start : start + chunk_size]
        packed_right = _pack_vectors(right[:, start : start + chunk_size].T, RIGHT_WIDTH)
        tiles = TILE_SIZE * np.indices([ceil_div(size, TILE_SIZE) for size in chunk.shape])
        # The inner loop runs over the smaller operand, which is the one that a cache may hold.
        tiles = tiles.T if chunk.shape[0] < chunk.shape[1] else tiles.transpose(1, 2, 0)
        tiles = tiles[tiles[..., 0] >= (start + tiles[..., 1] if is_lower else 0)]
        arguments = tiles, packed_left, packed_right, _view_matrix(chunk), should_add
        run_parallel(_multiply_tiles, len(tiles), *arguments)


def _pack_vectors(vectors: Tensor, width: int) -> Packed:
    """Pack `[count, depth]`, where `depth` is the summed axis."""
    count, depth = vectors.shape
    segment_count = ceil_div(depth, 2 * _MAX_SEGMENT_WORDS)
    word_count = WORD_ALIGNMENT * ceil_div(depth, 2 * WORD_ALIGNMENT * segment_count)
    shape = segment_count, ceil_div(count, width), word_count + 2, width
    packed = torch.empty(shape, dtype=torch.int32).numpy()  # unlike NumPy, torch aligns it
    pack_rows, pack_columns = _create_packers(width)
    if vectors.stride(0) == 1 < vectors.stride(1):
        task_count = segment_count * ceil_div(count, _TASK_COLUMNS)
        run_parallel(pack_columns, task_count, _view_matrix(vectors.T), packed)
    else:
        rows = vectors if vectors.stride(1) == 1 else vectors.contiguous()
        run_parallel(pack_rows, shape[1], _view_matrix(rows), packed)
    return packed


def _view_matrix(matrix: Tensor) -> _Matrix:
    (rows, columns), stride = matrix.shape, matrix.stride(0)
    memory = matrix.detach().as_strided(((rows - 1) * stride + columns,), (1,))
    return _Matrix(memory.numpy(), rows, columns, stride)


@njit(inline="always")
def _get_address(packed: Packed, segment: int, strip: int) -> Any:
    return uint64(packed.ctypes.data + segment * packed.strides[0] + strip * packed.strides[1])


@njit(inline="always")
def _round_to_int(value: float) -> Any:
    return int32(np.rint(value))


@cache
def _create_packers(width: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return kernels that pack a matrix's rows, and its columns, in strips of `width`."""

    @cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    def pack_rows(begin: int, end: int, matrix: _Matrix, packed: Packed) -> None:
        memory, word_count, scales = matrix.memory, packed.shape[2] - 2, packed.view(float32)
        halves = np.empty((width, 2 * word_count), np.int16)
        for strip in range(begin, end):
            for segment in range(len(packed)):
                first = segment * 2 * word_count
                length = uint64(max(0, min(2 * word_count, matrix.column_count - first)))
                for lane in range(width):
                    row = min(strip * width + lane, matrix.row_count - 1)
                    start, total = uint64(row * matrix.row_stride + first), float32(0)
                    for index in range(length):
                        total += memory[start + index] * memory[start + index]
                    scale = np.sqrt(total + float32(_MIN_SQUARED_NORM)) / float32(_NORM)
                    scales[segment, strip, word_count + 1, lane], inverse = (
                        scale,
                        float32(1) / scale,
                    )
                    for index in range(length):
                        halves[lane, index] = _round_to_int(memory[start + index] * inverse)
                    for index in range(length, uint64(2 * word_count)):
                        halves[lane, index] = 0
                address = _get_address(packed, segment, strip)
                intrinsics.transpose_words(halves.ctypes.data, address, word_count, width)
                intrinsics.store_self_products(address, word_count, width)

    @cached_njit(nogil=True, error_model="numpy")
    def pack_columns(begin: int, end: int, matrix: _Matrix, packed: Packed) -> None:
        memory, word_count, scales = matrix.memory, packed.shape[2] - 2, packed.view(float32)
        stride, words = matrix.row_stride, np.zeros((WORD_ALIGNMENT, _TASK_COLUMNS), int32)
        for task in range(begin, end):
            segment, first_column = task % len(packed), task // len(packed) * _TASK_COLUMNS
            length = min(_TASK_COLUMNS, matrix.column_count - first_column)
            first_row, first_strip = segment * 2 * word_count, first_column // width
            totals = np.full(_TASK_COLUMNS, _MIN_SQUARED_NORM, float32)
            for row in range(first_row, min(first_row + 2 * word_count, matrix.row_count)):
                start = uint64(row * stride + first_column)
                for index in range(uint64(length)):
                    totals[index] += memory[start + index] * memory[start + index]
            inverses = float32(_NORM) / np.sqrt(totals)
            for first_word in range(0, word_count, WORD_ALIGNMENT):
                for word in range(WORD_ALIGNMENT):
                    row, last_row = first_row + 2 * (first_word + word), matrix.row_count - 1
                    even = uint64(min(row, last_row) * stride + first_column)
                    odd = uint64(min(row + 1, last_row) * stride + first_column)
                    mask = int32(0 if row > last_row else 0xFFFF if row == last_row else -1)
                    for index in range(uint64(length)):
                        low = _round_to_int(memory[even + index] * inverses[index])
                        high = _round_to_int(memory[odd + index] * inverses[index])
                        words[word, index] = (low & 0xFFFF | high << 16) & mask
                for strip in range(-(-length // width)):
                    source = uint64(words.ctypes.data + 4 * width * strip)
                    target = _get_address(packed, segment, first_strip + strip)
                    target += uint64(4 * width * first_word)
                    intrinsics.copy_words(source, target, _TASK_COLUMNS, width)
            for column in range(length):
                strip, lane = first_strip + column // width, column % width
                scales[segment, strip, word_count + 1, lane] = float32(1) / inverses[column]
                if lane == 0:
                    address = _get_address(packed, segment, strip)
                    intrinsics.store_self_products(address, word_count, width)

    return pack_rows, pack_columns


@cached_njit(nogil=True)
def _multiply_tiles(
    begin: int,
    end: int,
    tiles: NDArray[np.int64],
    left: Packed,
    right: Packed,
    out: _Matrix,
    should_add: bool,
) -> None:
    memory, word_count = out.memory, left.shape[2] - 2
    sums = np.zeros((TILE_SIZE, TILE_SIZE), float32)
    for tile in range(begin, end):
        top, first_column = tiles[tile, 0], tiles[tile, 1]
        height = min(TILE_SIZE, out.row_count - top)
        width = min(TILE_SIZE, out.column_count - first_column)
        sums.fill(0)
        for segment in range(len(left)):
            for column in range(0, width, RIGHT_WIDTH):
                right_strip = _get_address(right, segment, (first_column + column) // RIGHT_WIDTH)
                for row in range(0, height, LEFT_WIDTH):
                    left_strip = _get_address(left, segment, (top + row) // LEFT_WIDTH)
                    corner = uint64(sums.ctypes.data + 4 * (row * TILE_SIZE + column))
                    intrinsics.add_strip_product(left_strip, right_strip, word_count, corner)
        for row in range(height):
            start = uint64((top + row) * out.row_stride + first_column)
            for index in range(uint64(width)):
                previous = memory[start + index] if should_add else float32(0)
                memory[start + index] = previous + sums[row, index]
