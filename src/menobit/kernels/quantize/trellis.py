"""Beam search (the M-algorithm) for each row's path through a trellis, one column at a time.

QTIP (Tseng et al., 2024) uses the Viterbi algorithm. Here each path has its own GPTQ error
feedback, which Viterbi does not allow, and there are far more states than it could visit.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy import float32, int32, uint64
from numpy.typing import NDArray
from torch import Tensor

from menobit.kernels.caching import cached_njit
from menobit.kernels.quantize.trellis_arguments import (
    INACTIVE_PATH_COST,
    WINDOW_SIZE,
    SearchState,
    TrellisSpec,
    Window,
)
from menobit.kernels.simd import LANES, FloatArray, load, multiply_add, store
from menobit.kernels.threads import run_parallel

assert WINDOW_SIZE == 2 * LANES

type IntArray = NDArray[np.int32]


class _WindowArrays(NamedTuple):
    weights: FloatArray  # these three are the `SearchState`'s
    codes: NDArray[np.uint8]
    levels: FloatArray
    targets: FloatArray  # `[rows, window columns]`: `weights` plus `updates`
    importance: FloatArray
    feedback: FloatArray
    start: int


def search_window(spec: TrellisSpec, state: SearchState, window: Window, updates: Tensor) -> None:
    weights = state.weights[:, window.columns]
    targets = weights + updates if updates.numel() else weights.contiguous()
    tensors = *state[:3], targets, window.importance, window.feedback
    arrays = _WindowArrays._make([*(tensor.numpy() for tensor in tensors), window.start])
    numba_spec = spec._replace(nearest_levels=spec.nearest_levels.numpy())
    run_parallel(_create_beam_search(spec.beam_width), len(weights), arrays, numba_spec)
    state.errors[:, window.columns] = weights - state.levels[:, window.columns]


class _Beam(NamedTuple):
    """The surviving paths. `window_targets` and `states` are double-buffered by column parity."""

    window_targets: FloatArray  # `[2, width, WINDOW_SIZE]`, flattened
    states: NDArray[np.uint64]
    targets: FloatArray  # for the current column
    costs: FloatArray
    entries: IntArray  # of `TrellisSpec.nearest_levels`
    first_runs: IntArray  # the run of levels that code 0 selects
    branch_costs: FloatArray  # two for each path
    branches: IntArray  # three bytes each: the parent path, the code, and the level plus 128


@intrinsic(prefer_literal=True)
def _partition_keys(_: Any, keys: Any, half: Any) -> Any:
    """Move the `half` smallest of 2 × `half` keys to the front, by a bitonic network."""
    count = 2 * half.literal_value
    runs = [2**power for power in range(1, count.bit_length() - 1)]
    stages = [(run, run >> shift) for run in runs for shift in range(1, run.bit_length())]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, lanes = ir.VectorType(ir.IntType(32), count), range(count)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.bitcast(data, vector.as_pointer())
        values = builder.load(pointer, align=4)  # all stages run in vector registers
        for run, gap in (*stages, (count, count // 2)):
            peers = builder.shuffle_vector(values, values, vector([lane ^ gap for lane in lanes]))
            less = builder.icmp_signed("<", values, peers)
            low, high = builder.select(less, values, peers), builder.select(less, peers, values)
            indices = [lane + count * (bool(lane & gap) != bool(lane & run)) for lane in lanes]
            values = builder.shuffle_vector(low, high, vector(indices))
        builder.store(values, pointer, align=4)

    return types.void(keys, half), generate


@njit(inline="always")
def _create_beam(width: int) -> _Beam:
    memory = np.zeros(2 * width * WINDOW_SIZE + 16, float32)
    return _Beam(
        memory[-np.int64(memory.ctypes.data) % 64 // 4 :],  # aligned to a cache line
        np.empty(2 * width, uint64),
        np.empty(width, float32),
        np.empty(width, float32),
        np.empty(width, int32),
        np.empty(width, int32),
        np.empty(2 * width, float32),
        np.empty(2 * width, int32),
    )


@njit(inline="always")
def _start_quad(state: Any, spec: TrellisSpec) -> Any:
    """A state's upper 32 bits are the quad's partial hash, and its lower 32 the recent codes."""
    history_hash = (state * uint64(spec.history_multiplier)) >> uint64(24) & uint64(255)
    history = (state & uint64(spec.history_mask)) << uint64(4)
    return history_hash * uint64(spec.state_multiplier) << uint64(32) | history


@njit(inline="always")
def _expand_paths(
    beam: _Beam, width: int, column: int, importance: float, spec: TrellisSpec
) -> None:
    """Branch each path to the two levels nearest its target. Separate loops vectorize better."""
    _, states, targets, costs, entries, first_runs, branch_costs, branches = beam
    current, shift, dither_bits = column % 2 * width, 8 * (column % 4), spec.dither_bits
    dither_mask, code_mask = int32(2**dither_bits - 1), int32(2**spec.bits - 1)
    for path in range(width):
        slot = uint64(current + path)
        if shift == 0:
            states[slot] = _start_quad(states[slot], spec)
        index = int32(states[slot] >> uint64(40 + shift - spec.bits - dither_bits))  # of code 0
        target = min(max(targets[path] + float32(128), float32(0)), float32(255))
        entries[path] = (index & dither_mask) << 8 | int32(target) & 255
        first_runs[path] = index >> dither_bits
    for path in range(width):
        entries[path] = spec.nearest_levels[np.uint32(entries[path])]
    for side in range(2):
        for path in range(width):
            level = entries[path] >> 8 + 8 * side & 255
            error = targets[path] - float32(int32(level - 128))
            code = entries[path] + side - first_runs[path] & code_mask
            branch_costs[side * width + path] = costs[path] + importance * error * error
            branches[side * width + path] = path | code << 8 | level << 16


@njit(inline="always")
def _advance_paths(
    beam: _Beam, width: int, column: int, weight: float, feedback: FloatArray, trace: Any, unit: int
) -> None:
    """Extend the paths by this column's branches in `trace`. Code 1 adds `unit` to the hash."""
    targets, states = beam.window_targets, beam.states
    current, following = column % 2 * width, (column + 1) % 2 * width
    low, high = load(feedback, 2 * column), load(feedback, 2 * column + 1)
    increment = uint64(unit << 32 | 1) << uint64(8 * (column % 4))  # of the state, per code
    for path in range(width):
        branch, new = trace[uint64(column * width + path)], following + path
        old = current + (branch & 255 if column else 0)  # all paths start from path 0
        error = weight - float32((branch >> 16) - 128)
        states[uint64(new)] = states[uint64(old)] + uint64(branch >> 8 & 255) * increment
        if column < LANES:
            store(targets, 2 * new, multiply_add(low, error, load(targets, 2 * old)))
        store(targets, 2 * new + 1, multiply_add(high, error, load(targets, 2 * old + 1)))
    for path in range(width):
        beam.targets[path] = targets[uint64((following + path) * WINDOW_SIZE + column + 1)]


@njit(inline="always")
def _trace_back(window: _WindowArrays, row: int, path: int, width: int, trace: IntArray) -> None:
    for column in range(len(window.importance) - 1, -1, -1):
        branch = trace[column * width + path]
        path, window.codes[row, window.start + column] = branch & 255, branch >> 8 & 255
        window.levels[row, window.start + column] = (branch >> 16) - 128


@njit(inline="always")
def _load_state(window: _WindowArrays, row: int, spec: TrellisSpec) -> Any:
    """Return the state after the two quads that precede the window."""
    state = uint64(0)
    for column in range(max(0, window.start - 8), window.start):
        state = _start_quad(state, spec) if column % 4 == 0 else state
        state += uint64(window.codes[row, column]) << uint64(8 * (column % 4))
    return state


@cache
def _create_beam_search(width: int) -> Callable[[int, int, _WindowArrays, TrellisSpec], None]:
    """Return a kernel for `run_parallel` over rows. `width` is a power of two, at most 256."""

    @cached_njit(nogil=True, error_model="numpy")
    def search_rows(begin: int, end: int, window: _WindowArrays, spec: TrellisSpec) -> None:
        beam, columns = _create_beam(width), len(window.importance)
        keys, trace = np.empty(2 * width, int32), np.empty(columns * width, int32)
        # Positive floats sort as their bit patterns, whose low bits can hold the branch index.
        branch_cost_bits, cost_bits = beam.branch_costs.view(int32), beam.costs.view(int32)
        for row in range(begin, end):
            for column in range(columns):
                beam.window_targets[column] = window.targets[row, column]
            state = _load_state(window, row, spec)
            for path in range(width):
                beam.targets[path], beam.states[path] = beam.window_targets[0], state
                beam.costs[path] = INACTIVE_PATH_COST if path else 0
            for column in range(columns):
                _expand_paths(beam, width, column, window.importance[column], spec)
                for index in range(2 * width):
                    keys[index] = branch_cost_bits[index] & -2 * width | index
                _partition_keys(keys, width)
                for path in range(width):
                    cost_bits[path] = keys[path]
                    branch = beam.branches[uint64(keys[path] & 2 * width - 1)]
                    trace[uint64(column * width + path)] = branch
                weight, feedback = window.weights[row, window.start + column], window.feedback
                _advance_paths(beam, width, column, weight, feedback, trace, spec.multiplier)
            _trace_back(window, row, int(beam.costs.argmin()), width, trace)

    return search_rows
