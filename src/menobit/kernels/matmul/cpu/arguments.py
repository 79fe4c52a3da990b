"""The kernels' run-time arguments. They include the shape, so one kernel serves all shapes."""

from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from menobit.formats.layout import CHUNK_COLUMNS, Layout
from menobit.kernels.threads import get_parallel_for_address
from menobit.sizes import ceil_div


class Job(IntEnum):
    """Indices into a job descriptor, an int64 array of counts and addresses."""

    ROWS = 0
    COLUMNS = auto()
    PADDED_COLUMNS = auto()
    BANDS = auto()
    GROUPS_PER_ROW = auto()
    OUTLIER_COUNT = auto()
    # The byte offset of each of the layout's sections.
    INPUT_RANGE = auto()
    CHANNEL_SCALES = auto()
    SIGNS = auto()
    CENTRE = auto()
    OUTLIER_INDICES = auto()
    OUTLIERS = auto()
    TENSOR_SCALE = auto()
    SCALES = auto()
    OFFSETS = auto()
    ZERO_POINTS = auto()
    SUB_SCALES = auto()
    SUB_OFFSETS = auto()
    CODES = auto()
    # Constant across calls with the same token count. The first six are function addresses.
    PARALLEL_FOR = auto()
    RUN_PANELS = auto()
    TRANSFORM = auto()
    PACK = auto()
    MATMUL = auto()
    DEQUANTIZE = auto()
    BLOCK_TOKENS = auto()
    BLOCKS = auto()
    TOKEN_BYTES = auto()
    LEVEL_OFFSET = auto()
    OUTLIER_RATIO = auto()
    ODD_FACTOR = auto()
    ODD_TRANSFORM = auto()
    # Set for each call.
    DATA = auto()
    TOKENS = auto()
    INPUTS = auto()
    THRESHOLDS = auto()
    BIAS = auto()
    OUTPUTS = auto()
    TRANSFORMED = auto()
    PACKED = auto()
    INPUT_OUTLIERS = auto()
    BLOCK_COUNTER = auto()  # the address of an atomic counter
    OUT_OF_MEMORY = auto()


def create_job(layout: Layout) -> NDArray[np.int64]:
    job = np.zeros(len(Job), np.int64)
    job[Job.ROWS], job[Job.COLUMNS] = shape = layout.rows, layout.columns
    job[Job.PADDED_COLUMNS], job[Job.BANDS] = layout.chunk_count * CHUNK_COLUMNS, layout.band_count
    job[Job.GROUPS_PER_ROW] = ceil_div(layout.columns, layout.format.get_tile_shape(shape)[1])
    job[Job.PARALLEL_FOR] = get_parallel_for_address()
    job[Job.OUTLIER_COUNT] = layout.format.outlier_count
    for name, section in layout.sections.items():
        job[Job[name.upper()]] = section.start
    return job
