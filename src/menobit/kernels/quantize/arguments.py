"""The arguments that the Numba, Triton and reference solver kernels share.

Each array is a contiguous tensor on the solver's device, which Numba sees as a NumPy array. The
leading `batch` dimension stacks problems that have different Hessians.
"""

from typing import Any, NamedTuple

BLOCK_SIZE = 256  # columns per GPTQ kernel call: a multiple of every superblock size
MAX_ANNEALING_WIDTH = 2048  # columns per annealing call: their block of H should fit in a cache
WINDOW_VECTORS = 32  # annealing proposes lattice points for this many vectors at once
# Added to an FP16 superblock scale before rounding. Among subnormals, the nearest value can be far
# too small for the group with the largest range.
HALF_SUBNORMAL = 2.0**-25
MAX_LATTICE_TARGET = 1e4  # in units of the scale; keeps every cost finite
LARGEST_GROUP_SUB_SCALE = 26  # a lattice's estimate; below the maximum, so larger ones are tried

type Array = Any
type FloatLimits = tuple[float, float, float]  # a float type's epsilon, minimum step and maximum


class KernelFormat(NamedTuple):
    """A `Format` with a scalar codebook, and its candidate scales."""

    levels: Array
    midpoints: Array  # between adjacent levels
    is_uniform: bool
    level_limits: FloatLimits  # epsilon is 0 unless the levels are a minifloat's
    group_size: int
    superblock_size: int
    has_offset: bool
    has_zero_point: bool  # the offset is an integer multiple of the scale
    has_positive_scales: bool
    scale_limits: FloatLimits
    min_sub_scale: int
    max_sub_scale: int  # 0 if each group has its own float scale
    # `[candidates, 2]`: the levels to which a group's minimum and maximum map. Without an offset,
    # the first is for the weight of largest magnitude. Candidate 0 sets the superblock scale.
    # With no candidates, `GptqState` holds a fixed scale and offset for each column.
    candidate_ranges: Array


class LatticeFormat(NamedTuple):
    """A `Format` with a `Lattice`. Each half of a point is a number in base `len(magnitudes)`."""

    levels: Array
    magnitudes: Array
    points: Array  # `[dimension, points]`: their magnitudes
    dimension: int
    has_even_signs: bool
    # CSR layout: first half h pairs with second_halves[half_offsets[h] : half_offsets[h + 1]].
    half_offsets: Array
    second_halves: Array
    typical_magnitude: float  # the expected fourth-power mean of a group, in units of its scale
    group_size: int
    superblock_size: int
    scale_limits: FloatLimits
    max_sub_scale: int
    candidate_count: int  # sub-scales tried for each group


type Spec = KernelFormat | LatticeFormat


class GptqState(NamedTuple):
    """Whole rows in the order of quantization. A kernel call fills in `BLOCK_SIZE` columns."""

    values: Array  # `[batch, rows, columns]`: the targets, replaced by their dequantized values
    codes: Array  # uint8
    masks: Array  # `[batch, rows, groups]`: 0 to quantize a group to zeros, or else 1
    scales: Array
    offsets: Array
    block_scales: Array  # `[batch, rows, superblocks]`
    block_offsets: Array
    tensor_scales: Array  # `[batch, rows, 1]`
    losses: Array  # `[batch, rows, 1]`: accumulates importance × error², which is minimized
    importance: Array  # `[batch, columns]`
    metric: Array  # the loss per squared error, if the rest of a lattice point cannot compensate


class AnnealingState(NamedTuple):
    """Whole rows. A kernel call reduces e·H·e for each row's error e, within a block of columns."""

    values: Array  # `[batch, rows, columns]`: updated with `codes`, in the rows that improve
    codes: Array
    steps: Array  # each weight's scale
    hessian: Array  # `[batch, columns, columns]`
    # `[batch, sweeps, columns]`: replaces diag(H) in the acceptance test. Lower values accept
    # moves that raise the loss.
    curvatures: Array
