"""A complete matmul or lookup in one call from Python: scratch memory, panels and threading."""

from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from menobit.kernels.caching import cached_njit
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.compiler import define_task
from menobit.kernels.threads import parallel_for

PANEL_BYTES = 1 << 19  # of packed inputs, which stay in a core's cache while the weights stream
_MIN_INPUTS_PER_THREAD, _MIN_MULTIPLIES_PER_THREAD = 1 << 13, 1 << 17
_MAX_CACHED_WEIGHTS = 1 << 21  # a matrix of this size fits in each core's cache

_FIELD_COUNT = len(Job)
_COUNTER_INDEX = _FIELD_COUNT + 7  # on its own cache line


@cached_njit(nogil=True)
def run_matmul(
    template: NDArray[np.int64],
    thread_count: int,
    token_count: int,
    data: int,
    inputs: int,
    thresholds: int,
    bias: int,
    outputs: int,
) -> int:
    """Return 0, or 1 if out of memory. The arguments from `data` on are addresses."""
    job = template.copy()
    job[Job.DATA], job[Job.INPUTS], job[Job.OUTPUTS] = data, inputs, outputs
    job[Job.TOKENS], job[Job.THRESHOLDS], job[Job.BIAS] = token_count, thresholds, bias
    groups = -(-token_count // job[Job.BLOCK_TOKENS])
    # Threads that split the tokens instead of the rows need no barrier and share no inputs.
    is_balanced = groups % thread_count == 0 or groups > 4 * thread_count
    split_tokens = is_balanced and job[Job.ROWS] * job[Job.COLUMNS] <= _MAX_CACHED_WEIGHTS
    grain_size, address = 1 if split_tokens else groups, np.int64(job.ctypes.data)
    parallel_for(job[Job.PARALLEL_FOR], groups, grain_size, job[Job.RUN_PANELS], address)
    return job[Job.OUT_OF_MEMORY]


@define_task
def run_panels(begin: int, end: int, job_pointer: Any) -> None:
    """Process token groups `begin` to `end`. A nested `parallel_for` runs serially."""
    parent = carray(job_pointer, _FIELD_COUNT, np.int64)
    rows, columns, block = parent[Job.ROWS], parent[Job.PADDED_COLUMNS], parent[Job.BLOCK_TOKENS]
    start, stop = begin * block, min(end * block, parent[Job.TOKENS])
    panel_count = 1 + (stop - start) * parent[Job.TOKEN_BYTES] // PANEL_BYTES
    panel = -(-(end - begin) // panel_count) * block  # tokens
    transformed_size = panel * columns if parent[Job.TRANSFORM] else 0  # sizes are in int64 words
    packed_size, outlier_size = panel * parent[Job.TOKEN_BYTES] // 8 + 1, panel * (columns + 1)
    try:  # the scratch memory follows the job
        job = np.empty(_COUNTER_INDEX + 8 + transformed_size + packed_size + outlier_size, np.int64)
    except Exception:
        parent[Job.OUT_OF_MEMORY] = 1
        return
    for field in range(_FIELD_COUNT):
        job[field] = parent[field]
    address, launcher = np.int64(job.ctypes.data), job[Job.PARALLEL_FOR]
    job[Job.BLOCK_COUNTER] = address + 8 * _COUNTER_INDEX
    job[Job.TRANSFORMED] = job[Job.BLOCK_COUNTER] // 64 * 64 + 64
    job[Job.PACKED] = job[Job.TRANSFORMED] + 8 * transformed_size
    job[Job.INPUT_OUTLIERS] = job[Job.PACKED] + 8 * packed_size
    min_tokens = _MIN_INPUTS_PER_THREAD // columns + 1
    for first in range(start, stop, panel):
        count = job[Job.TOKENS] = min(panel, stop - first)
        job[Job.INPUTS] = parent[Job.INPUTS] + 4 * first * columns
        job[Job.OUTPUTS] = parent[Job.OUTPUTS] + 4 * first * rows
        if job[Job.TRANSFORM]:
            parallel_for(launcher, count, min_tokens, job[Job.TRANSFORM], address)
            job[Job.INPUTS] = job[Job.TRANSFORMED]
        parallel_for(launcher, count + -count % block, min_tokens, job[Job.PACK], address)
        min_blocks = _MIN_MULTIPLIES_PER_THREAD * job[Job.BLOCKS] // (rows * columns * count) + 1
        job[_COUNTER_INDEX] = 0
        parallel_for(launcher, job[Job.BLOCKS], min_blocks, job[Job.MATMUL], address)


@cached_njit(nogil=True)
def run_lookup(template: NDArray[np.int64], data: int, rows: int, count: int, outputs: int) -> bool:
    """Dequantize `count` int64 `rows`, or return False if one is out of range."""
    for row in carray(_to_pointer(rows), count, np.int64):
        if not 0 <= row < template[Job.ROWS]:
            return False
    job = template.copy()
    job[Job.DATA], job[Job.INPUTS], job[Job.OUTPUTS] = data, rows, outputs
    grain_size, address = _MIN_INPUTS_PER_THREAD // job[Job.COLUMNS] + 1, np.int64(job.ctypes.data)
    parallel_for(job[Job.PARALLEL_FOR], count, grain_size, job[Job.DEQUANTIZE], address)
    return job[Job.OUT_OF_MEMORY] == 0  # this read keeps `job` alive during the call


@cached_njit(nogil=True)
def run_tiered_lookup(
    templates: NDArray[np.int64], data: int, rows: int, count: int, outputs: int
) -> bool:
    """As `run_lookup`, given a job per tier, whose DATA is the tier's offset in `data`."""
    indices = carray(_to_pointer(rows), count, np.int64)
    row_tiers = carray(_to_pointer(data), templates.sum(0)[Job.ROWS], np.uint8)
    # For each tier: the index within it of the last row visited, and that row.
    cursors = np.zeros((len(templates), 2), np.int64)
    for index in np.argsort(indices):
        row = indices[index]
        if row < 0 or row >= len(row_tiers) or row_tiers[row] >= len(templates):
            return False
        job, cursor = templates[row_tiers[row]], cursors[row_tiers[row]]
        cursor[0] += _count_equal(row_tiers[cursor[1] : row], row_tiers[row])
        cursor[1], out = row, outputs + 4 * index * job[Job.PADDED_COLUMNS]
        if not run_lookup(job, data + job[Job.DATA], np.int64(cursor.ctypes.data), 1, out):
            return False
    return True


@cached_njit()
def _count_equal(values: NDArray[np.uint8], value: int) -> int:
    total = np.int32(0)  # a wider sum would fill fewer SIMD lanes
    for index in range(len(values)):
        total = np.int32(total + (values[index] == value))
    return int(total)


@intrinsic
def _to_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate
