"""`Format`: a codebook, the granularity of the scales, and how the scales are stored."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from menobit.formats.codebook import Codebook, Ties
from menobit.sizes import ceil_div

ALL = 0  # as `group_size` or `tile_rows`: the full dimension

type Shape = tuple[int, int]


@dataclass(frozen=True)
class StorageBreakdown:
    """The exact size of a quantized tensor, itemized."""

    weights: int  # the number of weights
    items: dict[str, tuple[int, int]]  # by name: the element count and the bits per element

    @property
    def bits(self) -> int:
        return sum(count * bits for count, bits in self.items.values())

    @property
    def bytes(self) -> int:
        return ceil_div(self.bits, 8)

    @property
    def bits_per_weight(self) -> float:
        return self.bits / self.weights

    @property
    def ratio(self) -> float:
        """The compression ratio relative to FP16."""
        return 2 * self.weights / self.bytes

    def __str__(self) -> str:
        terms = " + ".join(f"{count:,}×{bits} {item}" for item, (count, bits) in self.items.items())
        return (
            f"{terms} = {self.bits:,} bits = {self.bytes:,} bytes "
            f"({self.bits_per_weight:.4g} bits per weight, {self.ratio:.2f}× smaller than FP16)"
        )


@dataclass(frozen=True)
class SubScales:
    """As in K-quants, a group's scale and offset are integers times floats of its superblock."""

    codebook: Codebook
    superblock_size: int


@dataclass(frozen=True)
class Format:
    """weight = scale × level + offset, with one scale per tile of `[tile_rows, group_size]`.

    `dtype` is the scales' dtype. A format without a codebook stores the weights in `dtype`.
    """

    name: str
    codebook: Codebook | None = None
    group_size: int = 1
    offset: Literal["float", "zero point"] | None = None
    sub_scales: SubScales | None = None
    dtype: torch.dtype = torch.float16
    tile_rows: int = 1
    needs_full_blocks: bool = True  # if False, a row's last group may be short
    has_tensor_scale: bool = False  # one float32 that multiplies every scale
    ties: Ties = "even"
    outlier_count: int = 0  # how many of the largest weights are stored separately, in FP16
    has_own_rotation: bool = False  # each matrix stores the `InputTransform` of its codes
    is_centred: bool = False  # the mean row is subtracted before coding
    has_positive_scales: bool = False  # if False, a negative scale may mirror the levels

    @property
    def superblock_size(self) -> int:
        """The number of weights in a row that share one floating-point scale."""
        return self.sub_scales.superblock_size if self.sub_scales else self.group_size

    @property
    def vector_dim(self) -> int:
        """The number of weights in a row that are coded jointly."""
        return self.codebook.vector_dim if self.codebook else 1

    @property
    def is_scalar(self) -> bool:
        """Whether each weight can be quantized independently."""
        return self.vector_dim == 1 and not self.has_own_rotation

    @property
    def bits_per_weight(self) -> float:
        """The limit for a large matrix, in which per-row and per-tensor overheads vanish."""
        return round(self.itemize_storage((1 << 30, 1 << 30)).bits_per_weight, 6)

    def supports_width(self, columns: int) -> bool:
        has_partial_block = self.needs_full_blocks and columns % self.superblock_size
        return columns % self.vector_dim == 0 and not has_partial_block

    def get_tile_shape(self, shape: Shape) -> Shape:
        return min(self.tile_rows or shape[0], shape[0]), min(self.group_size or shape[1], shape[1])

    def itemize_storage(self, shape: Shape) -> StorageBreakdown:
        weight_count, dtype_bits = math.prod(shape), 8 * self.dtype.itemsize
        if self.codebook is None:
            return StorageBreakdown(weight_count, {"weights": (weight_count, dtype_bits)})
        tiles = math.prod(map(ceil_div, shape, self.get_tile_shape(shape), strict=True))
        scales = tiles * self.group_size // self.superblock_size if self.sub_scales else tiles
        vectors = (weight_count - self.outlier_count) // self.vector_dim
        items = {"codes": (vectors, self.codebook.vector_bits), "scales": (scales, dtype_bits)}
        if self.offset == "float":
            items["offsets"] = scales, dtype_bits
        if self.offset == "zero point":
            items["zero points"] = tiles, self.codebook.bits
        if self.sub_scales:
            items["sub-scales"] = tiles * (2 if self.offset else 1), self.sub_scales.codebook.bits
        if self.has_tensor_scale:
            items["tensor scale"] = 1, 32
        if self.has_own_rotation:
            items |= {"channel scales": (shape[1], 8), "signs": (shape[1], 1)}
        if self.is_centred:
            items["mean row"] = shape[1], 16
        if self.outlier_count:
            items["outliers"] = self.outlier_count, 16 + (weight_count - 1).bit_length()
        return StorageBreakdown(weight_count, items)

    def count_bytes(self, shape: Shape) -> int:
        return self.itemize_storage(shape).bytes

    def can_represent(self, absmax: float) -> bool:
        """Whether a tensor with this `absmax` neither overflows nor underflows."""
        limits = torch.finfo(torch.float32 if self.has_tensor_scale else self.dtype)
        minimum, maximum = limits.tiny * limits.eps, limits.max
        if self.codebook:
            max_level = max(1, self.codebook.levels[-1])
            minimum *= max_level
            maximum *= {None: max_level, "zero point": max_level / 2, "float": 1}[self.offset]
            maximum *= self.sub_scales.codebook.levels[-1] if self.sub_scales else 1
        if self.outlier_count:
            maximum = min(maximum, torch.finfo(torch.float16).max)
        if self.has_own_rotation:  # the rotation sums over each row in float32
            maximum = 1e30
        return absmax == 0 or minimum <= absmax <= maximum
