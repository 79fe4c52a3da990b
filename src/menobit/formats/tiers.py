"""Mixed precision by row: each row belongs to a tier, and each tier has its own format.

`q6_k:208+q4_k:784+q3_k` has 208 rows in q6_k, 784 in q4_k and the rest in q3_k.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.formats.format import ALL, Format, Shape, StorageBreakdown
from menobit.formats.input_transform import InputTransform
from menobit.formats.layout import CACHE_LINE_BYTES, Layout, Section, allocate_aligned
from menobit.formats.names import parse_format
from menobit.formats.quantized import QuantizedMatrix
from menobit.formats.quantized_tensor import QuantizedTensor
from menobit.infra.transfers import move_to_device

_MAX_TIERS = 16


@dataclass(frozen=True)
class TieredFormat(Format):
    tiers: tuple[Format, ...] = ()
    row_counts: tuple[int, ...] = ()  # for every tier except the last

    @property
    def superblock_size(self) -> int:
        return math.lcm(*(tier.superblock_size for tier in self.tiers if tier.needs_full_blocks))

    def get_row_counts(self, rows: int) -> list[int]:
        return [*self.row_counts, rows - sum(self.row_counts)]

    def assign_tiers(self, ranking: Tensor) -> Tensor:
        """Return each row's tier index, given the row indices by descending importance."""
        row_counts = torch.tensor(self.get_row_counts(len(ranking)), device="cpu")
        tier_by_rank = move_to_device(torch.repeat_interleave(row_counts).byte(), ranking.device)
        return torch.empty_like(tier_by_rank).index_copy_(0, ranking, tier_by_rank)

    def list_tier_rows(self, row_tiers: Tensor) -> tuple[Tensor, ...]:
        """Return each tier's row indices, given the result of `assign_tiers`."""
        return row_tiers.argsort(stable=True).split(self.get_row_counts(len(row_tiers)))

    def supports_width(self, columns: int) -> bool:
        return all(tier.supports_width(columns) for tier in self.tiers)

    def can_represent(self, absmax: float) -> bool:
        return all(tier.can_represent(absmax) for tier in self.tiers)

    def itemize_storage(self, shape: Shape) -> StorageBreakdown:
        items = {"tiers": (shape[0], 8)}
        for index, rows in enumerate(self.get_row_counts(shape[0])):
            tier_items = self.tiers[index].itemize_storage((rows, shape[1])).items
            items |= {f"{name} of tier {index}": size for name, size in tier_items.items()}
        return StorageBreakdown(shape[0] * shape[1], items)


def create_tiered_format(formats: Iterable[Format], row_counts: Iterable[int]) -> Format:
    """Merge adjacent tiers that have equal formats. The last of `row_counts` is ignored."""
    runs = groupby(zip(formats, row_counts, strict=True), key=lambda tier: tier[0])
    *leading, (last, _) = ((format, sum(count for _, count in run)) for format, run in runs)
    if not leading:
        return last
    return TieredFormat(
        "+".join([*(f"{format.name}:{count}" for format, count in leading), last.name]),
        last.codebook,
        tile_rows=ALL,  # so that no caller assumes that all rows have one format
        tiers=(*(format for format, _ in leading), last),
        row_counts=tuple(count for _, count in leading),
    )


def parse_tiered_format(name: str) -> Format:
    """A `name` without "+" gives an ordinary format."""
    *leading, last = name.split("+")
    tiers = [tier.partition(":")[::2] for tier in leading]
    is_valid = (count.isdecimal() and len(count) < 10 and int(count) for _, count in tiers)
    if len(tiers) >= _MAX_TIERS or not all(is_valid):
        example = "q6_k:208+q4_k:784+q3_k"
        raise MenobitError(f"{name!r} must be like {example}, with up to {_MAX_TIERS} tiers.")
    formats = [*(parse_format(format_name) for format_name, _ in tiers), parse_format(last)]
    return create_tiered_format(formats, [*(int(count) for _, count in tiers), 0])


def flatten_formats(formats: Iterable[Format]) -> list[Format]:
    """Replace each tiered format by its tiers, and remove duplicates."""
    nested = (format.tiers if isinstance(format, TieredFormat) else [format] for format in formats)
    return list(dict.fromkeys(tier for tiers in nested for tier in tiers))


@dataclass(frozen=True)
class TieredMatrix(QuantizedMatrix):
    """`codes`, `[rows]`, holds each row's tier index. Within a tier, rows keep their order."""

    tiers: tuple[QuantizedMatrix, ...] = ()

    @property
    def has_transform(self) -> bool:
        return any(tier.has_transform for tier in self.tiers)

    def to(self, device: torch.device) -> TieredMatrix:
        tiers = tuple(tier.to(device) for tier in self.tiers)
        return replace(self, codes=move_to_device(self.codes, device), tiers=tiers)

    def dequantize(self) -> Tensor:
        assert isinstance(self.format, TieredFormat)
        shape, tier_rows = (
            (len(self.codes), self.tiers[0].codes.shape[1]),
            self.format.list_tier_rows(self.codes),
        )
        values = self.codes.new_empty(shape, dtype=torch.float32)
        for rows, tier in zip(tier_rows, self.tiers, strict=True):
            values[rows] = tier.dequantize()
        return values


@dataclass(frozen=True, repr=False)
class TieredTensor(QuantizedTensor):
    """`packed` and `codes` hold each row's tier index. Within a tier, rows keep their order."""

    tiers: tuple[QuantizedTensor, ...]

    @property
    def scales(self) -> Tensor:
        raise MenobitError(f"{self.format.name} has no scales of its own: see `tiers`.")

    @property
    def codes(self) -> Tensor:
        return self.packed

    def unpack(self) -> TieredMatrix:
        return TieredMatrix(self.format, self.packed, tiers=tuple(t.unpack() for t in self.tiers))


@dataclass(frozen=True)
class TieredLayout(Layout):
    """One byte per row with its tier index, followed by each tier in its own `Layout`."""

    format: TieredFormat

    @cached_property
    def tiers(self) -> list[Layout]:
        tiers = zip(self.format.tiers, self.format.get_row_counts(self.rows), strict=True)
        return [Layout(format, (rows, *self.shape[1:])) for format, rows in tiers]

    @cached_property
    def sections(self) -> dict[str, Section]:
        return {"tiers": Section(0, (self.rows,), torch.uint8)}

    @cached_property
    def nbytes(self) -> int:
        return self.tier_starts[-1] + self.tiers[-1].nbytes

    def split_tiers(self, data: Tensor) -> list[Tensor]:
        tiers = zip(self.tier_starts, self.tiers, strict=True)
        return [data[start : start + layout.nbytes] for start, layout in tiers]

    def pack(
        self, matrix: QuantizedMatrix, transform: InputTransform, input_range: Tensor | None = None
    ) -> Tensor:
        assert isinstance(matrix, TieredMatrix)
        data = allocate_aligned(self.nbytes).zero_()
        data[: self.rows] = matrix.codes
        for out, layout, tier in zip(self.split_tiers(data), self.tiers, matrix.tiers, strict=True):
            out.copy_(layout.pack(tier, InputTransform()))
        return data

    def read_matrix(self, data: Tensor) -> TieredMatrix:
        tiers = tuple(map(Layout.read_matrix, self.tiers, self.split_tiers(data), strict=True))
        return TieredMatrix(self.format, data[: self.rows], tiers=tiers)

    @cached_property
    def tier_starts(self) -> list[int]:
        sizes = [self.rows, *(layout.nbytes for layout in self.tiers[:-1])]
        return list(accumulate(size + -size % CACHE_LINE_BYTES for size in sizes))


def get_layout_class(format: Format) -> type[Layout]:
    return TieredLayout if isinstance(format, TieredFormat) else Layout
