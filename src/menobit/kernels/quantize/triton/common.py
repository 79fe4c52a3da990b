"""Device functions that the solver kernels share.

A group's columns are laid out as `[chunks, 1, width]`, with candidates along the middle axis. The
chunks stay in one thread's registers, so a sum over columns crosses few lanes.
"""

import triton
import triton.language as tl

from menobit.kernels.quantize import arguments

BLOCK_SIZE = tl.constexpr(arguments.BLOCK_SIZE)
HALF_SUBNORMAL = tl.constexpr(arguments.HALF_SUBNORMAL)
MAX_LOSS = tl.constexpr(3e38)
_UPDATE_SIZE = tl.constexpr(2048)  # entries of the feedback matrix that are applied at once


@triton.jit
def round_to_integer(value):
    """Round half to even: float32 has no fraction bits near 1.5 × 2²³."""
    return tl.where(tl.abs(value) < 4194304.0, (value + 12582912.0) - 12582912.0, value)


@triton.jit
def clamp(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def compute_reciprocal(value):
    return tl.where(value == 0, 0.0, 1.0 / tl.where(value == 0, 1.0, value))


@triton.jit
def round_to_float(value, epsilon, min_step, maximum):
    power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    spacing = tl.maximum(power * epsilon, min_step)
    return clamp(round_to_integer(value / spacing) * spacing, -maximum, maximum)


@triton.jit
def find_level_index(level, levels, level_count):
    """Binary search among at most 256 `levels`."""
    index = tl.zeros(level.shape, tl.int32)
    for bit in tl.static_range(8):
        probe = tl.minimum(index + (128 >> bit), level_count - 1)
        index = tl.where(tl.load(levels + probe) <= level, probe, index)
    return index


@triton.jit
def list_group_columns(GROUP_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    chunks = tl.arange(0, GROUP_SIZE // WIDTH)[:, None, None]
    return chunks * WIDTH + tl.arange(0, WIDTH)[None, None, :]


@triton.jit
def sum_columns(tile):
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def find_best_candidate(losses, candidates):
    """Return the lowest of `losses`, `[1, candidates, 1]`, and a mask of its first occurrence."""
    bounded = tl.where(losses < MAX_LOSS, losses, MAX_LOSS)
    lowest = tl.min(bounded)
    return lowest, candidates == tl.min(tl.where(bounded == lowest, candidates, 1 << 30))


@triton.jit
def propagate_errors(values, feedback, errors, start, stop):
    """Update the block's `values` up to `stop` by `errors`, `[group size]`, of those at `start`."""
    SIZE: tl.constexpr = errors.shape[0]
    COUNT: tl.constexpr = _UPDATE_SIZE // SIZE if SIZE > 32 else 64
    for first in range(start + SIZE, stop, COUNT):
        later = first + tl.arange(0, COUNT)
        rows = feedback + tl.minimum(later, BLOCK_SIZE - 1)[:, None] * BLOCK_SIZE + start
        updates = tl.sum(tl.load(rows + tl.arange(0, SIZE)[None, :]) * errors[None, :], 1)
        tl.store(values + later, tl.load(values + later, later < stop) + updates, later < stop)
    tl.debug_barrier()  # other threads read these targets
