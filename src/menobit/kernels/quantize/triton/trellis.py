"""The beam search of `kernels.quantize.trellis`, with a warp for each row and a lane for each path.

A path keeps one block of columns in a queue of registers: its targets for the columns ahead, and
then its branches for those behind. A surviving path takes its parent's queue by warp shuffles.
Finished blocks go to `trace`, `[window columns, paths]`, and their error feedback reaches later
blocks in tensor-core products. A branch has three bytes: the parent path, the code, and the level
plus 128. So the branch of a block's first column points to the path's ancestor in the block before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from menobit.kernels.quantize import trellis_arguments as arguments
from menobit.kernels.quantize.trellis_arguments import SearchState, TrellisSpec, Window

_WINDOW_SIZE = tl.constexpr(arguments.WINDOW_SIZE)
_INACTIVE_PATH_COST = tl.constexpr(arguments.INACTIVE_PATH_COST)
_BLOCK_SIZE = tl.constexpr(16)
_MAX_PROGRAMS = 4096  # enough warps to fill a GPU; each has its own `trace`


def search_window(spec: TrellisSpec, state: SearchState, window: Window, updates: Tensor) -> None:
    """Launch the equivalent of `reference.trellis.search_window`."""
    program_count, width = min(len(state.weights), _MAX_PROGRAMS), spec.beam_width
    trace = state.weights.new_empty(program_count, arguments.WINDOW_SIZE, width)
    with torch.cuda.device_of(trace):
        _search_window_kernel[(program_count,)](
            *state, updates.contiguous(), window.importance, window.feedback, trace, *spec[:-1],
            *state.weights.shape, window.start, len(window.importance), updates.shape[1],
            WIDTH=width, WIDTH_BITS=width.bit_length() - 1,
            num_warps=1, num_stages=1, enable_fp_fusion=False,
        )  # fmt: skip


# One binary serves every rate, shape and window.
@triton.jit(do_not_specialize=range(9, 20))
def _search_window_kernel(
    weights, codes, levels, errors, updates, importance, feedback, trace, nearest_levels,
    bits, dither_bits, multiplier, history_multiplier, state_multiplier, history_mask,
    row_count, column_count, start, size, update_count,
    WIDTH: tl.constexpr, WIDTH_BITS: tl.constexpr,
):  # fmt: skip
    paths = tl.arange(0, WIDTH)
    trace += tl.program_id(0) * _WINDOW_SIZE * WIDTH
    for row in range(tl.program_id(0), row_count, tl.num_programs(0)):
        origin = tl.cast(row, tl.int64) * column_count + start
        row_updates = updates + tl.cast(row, tl.int64) * update_count
        hashes = tl.zeros((WIDTH,), tl.int32)
        history = hashes + _load_history(codes + origin, start, history_mask)
        costs = tl.where(paths == 0, 0.0, _INACTIVE_PATH_COST)
        for first in range(0, size, _BLOCK_SIZE):
            columns = first + tl.arange(0, _BLOCK_SIZE)
            targets = tl.load(weights + origin + columns, columns < size, 0.0)
            targets += tl.load(row_updates + columns, columns < update_count, 0.0).to(tl.float32)
            queue = _start_block(targets, weights + origin, feedback, trace, first, WIDTH)
            count = tl.minimum(size - first, _BLOCK_SIZE)
            for column in range(first, first + count):
                weight, shift = tl.load(weights + origin + column), 8 * (column % 4)
                if shift == 0:
                    hashes = (history * history_multiplier >> 24 & 255) * state_multiplier
                    history = (history & history_mask) << 4
                costs, parents, code, level = _select_branches(
                    costs, queue[0], hashes >> shift, tl.load(importance + column),
                    nearest_levels, bits, dither_bits, WIDTH, WIDTH_BITS,
                )  # fmt: skip
                hashes = tl.gather(hashes, parents, 0) + (code * multiplier << shift)
                history = tl.gather(history, parents, 0) + (code << shift)
                error = weight - (level - 128).to(tl.float32)
                branch = (parents | code << 8 | level << 16).to(tl.float32)  # exact in 24 bits
                queue = _advance_queue(queue, parents, error, branch, feedback, first, column)
            for slot in tl.static_range(_BLOCK_SIZE):
                tl.store(
                    trace + (first + (slot + count) % _BLOCK_SIZE) * WIDTH + paths, queue[slot]
                )
            tl.debug_barrier()
        best = tl.argmin(costs, 0)
        _trace_back(weights, codes, levels, errors, origin, trace, best, size, WIDTH)
        tl.debug_barrier()


@triton.jit
def _load_history(codes, start, history_mask):
    """Return the two quads before `codes`, which is at column `start`, combined for the hash."""
    offsets = tl.arange(0, 4)
    previous = tl.load(codes - 4 + offsets, offsets + start >= 4, 0).to(tl.int32)
    second = tl.load(codes - 8 + offsets, offsets + start >= 8, 0).to(tl.int32)
    return tl.sum((previous + ((second & history_mask) << 4)) << 8 * offsets)


@triton.jit
def _start_block(targets, weights, feedback, trace, first, WIDTH: tl.constexpr):
    """Return each path's `targets` from column `first` on, plus feedback from earlier blocks."""
    offsets, paths = tl.arange(0, _BLOCK_SIZE), tl.arange(0, WIDTH)
    tile, ancestors = tl.broadcast_to(targets[None, :], (WIDTH, _BLOCK_SIZE)), paths
    for distance in range(_BLOCK_SIZE, first + 1, _BLOCK_SIZE):
        columns = first - distance + offsets
        branches = tl.load(trace + columns[None, :] * WIDTH + ancestors[:, None]).to(tl.int32)
        errors = tl.load(weights + columns)[None, :] - ((branches >> 16) - 128).to(tl.float32)
        coefficients = tl.load(
            feedback + columns[:, None] * _WINDOW_SIZE + first + offsets[None, :]
        )
        tile = tl.dot(errors, coefficients, tile, input_precision="tf32x3")
        ancestors = tl.load(trace + (first - distance) * WIDTH + ancestors).to(tl.int32) & 255
    # The block's part of `trace` is still free, and converts the product to a lane per path.
    tl.store(trace + (first + offsets[None, :]) * WIDTH + paths[:, None], tile)
    tl.debug_barrier()
    queue = ()
    for slot in tl.static_range(_BLOCK_SIZE):
        queue += (tl.load(trace + (first + slot) * WIDTH + paths),)  # type: ignore[assignment]
    return queue


@triton.jit
def _select_branches(
    costs, targets, hashes, importance, nearest_levels, bits, dither_bits,
    WIDTH: tl.constexpr, WIDTH_BITS: tl.constexpr,
):  # fmt: skip
    """Branch each path to the two levels nearest its target, and keep the cheaper half."""
    paths, index = tl.arange(0, WIDTH), hashes >> (8 - bits - dither_bits)  # of code 0's level
    target_byte = tl.minimum(tl.maximum(targets + 128, 0.0), 255.0).to(tl.int32) & 255
    entry = tl.load(nearest_levels + ((index & (1 << dither_bits) - 1) << 8 | target_byte))
    # Positive floats sort as their bit patterns, whose low bits can hold the branch index.
    lower = _add_cost(costs, targets, entry >> 8 & 255, importance) & (-2 * WIDTH) | paths
    upper = _add_cost(costs, targets, entry >> 16, importance) & (-2 * WIDTH) | paths + WIDTH
    # A bitonic network sorts `lower` in ascending order, and `upper` in descending order.
    for run_bits in tl.static_range(1, WIDTH_BITS + 1):
        for gap_bits in tl.static_range(run_bits - 1, -1, -1):
            peers = paths ^ (1 << gap_bits)
            takes_larger = ((paths >> gap_bits) ^ (paths >> run_bits)) & 1 != 0
            other = tl.gather(lower, peers, 0)
            lower = tl.where(takes_larger, tl.maximum(lower, other), tl.minimum(lower, other))
            other = tl.gather(upper, peers, 0)
            upper = tl.where(takes_larger, tl.minimum(upper, other), tl.maximum(upper, other))
    keys = tl.minimum(lower, upper)
    parents, side = keys & (WIDTH - 1), keys >> WIDTH_BITS & 1
    entry = tl.gather(entry & ~255 | (entry - (index >> dither_bits)) & 255, parents, 0)
    code, level = (entry + side) & (1 << bits) - 1, entry >> 8 + 8 * side & 255
    return keys.to(tl.float32, bitcast=True), parents, code, level


@triton.jit
def _add_cost(costs, targets, level, importance):
    error = targets - (level - 128).to(tl.float32)
    return (costs + importance * error * error).to(tl.int32, bitcast=True)


@triton.jit
def _advance_queue(queue, parents, error, branch, feedback, first, column):
    """Take each parent's queue without `column`'s target, update it, and append `branch`."""
    diagonal, advanced = feedback + column * (_WINDOW_SIZE + 1), ()
    for slot in tl.static_range(1, _BLOCK_SIZE):
        coefficient = tl.load(diagonal + slot, column - first < _BLOCK_SIZE - slot, 0.0)
        advanced += (tl.fma(error, coefficient, tl.gather(queue[slot], parents, 0)),)
    advanced += (branch,)
    return advanced


@triton.jit
def _trace_back(weights, codes, levels, errors, origin, trace, path, size, WIDTH: tl.constexpr):
    for distance in range(0, size, _BLOCK_SIZE):
        first = (size - 1) // _BLOCK_SIZE * _BLOCK_SIZE - distance
        columns = first + tl.arange(0, _BLOCK_SIZE)
        mask, outputs = columns < size, origin + columns
        branches = tl.load(trace + columns * WIDTH + path, mask, 0.0).to(tl.int32)
        level = ((branches >> 16) - 128).to(tl.float32)
        tl.store(codes + outputs, (branches >> 8).to(tl.uint8), mask)
        tl.store(levels + outputs, level, mask)
        tl.store(errors + outputs, tl.load(weights + outputs, mask, 0.0) - level, mask)
        path = tl.load(trace + first * WIDTH + path).to(tl.int32) & 255
