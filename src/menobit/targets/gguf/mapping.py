"""Maps each parameter to rows of GGUF tensors, in llama.cpp's conventions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from gguf import TensorNameMap

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.families import Family, UnsupportedError, get_head_dim


class RowSegment(NamedTuple):
    """Consecutive rows of a GGUF tensor, viewed as `[rows, last axis]`, from one parameter."""

    tensor: str
    shape: tuple[int, ...]  # the GGUF tensor's shape
    start: int  # the first row in the GGUF tensor
    rows: range | np.ndarray  # the corresponding rows of the parameter

    @property
    def row_index(self) -> slice | np.ndarray:
        is_range = isinstance(self.rows, range)
        return slice(self.rows[0], self.rows[-1] + 1) if is_range else np.asarray(self.rows)


@dataclass(frozen=True)
class TensorMapping:
    """Where one parameter is stored. Rows and whole blocks move, so it applies to packed rows."""

    shape: tuple[int, ...]
    segments: tuple[RowSegment, ...]
    value_offset: float = 0.0  # added to each value when it is written
    width: int = 0  # the length of a row, if that is not the last axis
    column_order: np.ndarray | None = None  # the parameter's column for each stored one

    @property
    def columns(self) -> int:
        return self.width or self.shape[-1]

    def get_row_mask(self) -> np.ndarray:
        """Return whether each of the parameter's rows is stored."""
        mask = np.zeros(math.prod(self.shape) // max(1, self.columns) if self.shape else 1, bool)
        for segment in self.segments:
            mask[segment.row_index] = True
        return mask

    def moves_whole_blocks(self, block_size: int) -> bool:
        """Whether `column_order` keeps each aligned run of `block_size` columns together."""
        if (order := self.column_order) is None:
            return True
        starts = order[::block_size] // block_size * block_size
        return np.array_equal(order, (starts[:, None] + np.arange(block_size)).ravel())


type Mappings = dict[str, TensorMapping]  # by parameter name


def map_parameters(source: PretrainedModelReader, family: Family) -> Mappings:
    names = TensorNameMap(family.architecture, source.config.num_hidden_layers)
    mappings = {}
    for parameter, shape in source.shapes.items():
        key, row_count = parameter, math.prod(shape[:-1])
        stored_shape, start = shape, 0
        if expert := source.expert_parts.get(parameter):
            key = parameter.replace(f"experts.{expert.expert_index}.", "experts.")
            stored_shape, start = (expert.expert_count, *shape), expert.expert_index * row_count
        if not (name := names.get_name(key, try_suffixes=(".weight", ".bias"))):
            raise UnsupportedError(f"{family.name} has no GGUF tensor for {parameter}")
        rows: range | np.ndarray = range(row_count)
        width = 0
        if family.adjacent_rotary_pairs and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = _get_rotary_permutation(shape[0], get_head_dim(source.config))
            width = math.prod(shape[1:])  # a bias is permuted element by element
        offset = family.norm_offset if name.endswith("norm.weight") else 0.0
        segment = RowSegment(name, stored_shape, start, rows)
        mappings[parameter] = TensorMapping(shape, (segment,), offset, width)
    return mappings


def compact_rows(rows: np.ndarray) -> range | np.ndarray:
    return range(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def count_rows(mappings: Mappings) -> dict[str, Counter[str]]:
    """Return, for each GGUF tensor, the number of rows that each parameter has in it."""
    members: dict[str, Counter[str]] = defaultdict(Counter)
    for name, mapping in mappings.items():
        for segment in mapping.segments:
            members[segment.tensor][name] += len(segment.rows)
    return dict(members)


def group_parameters(tensors: Iterable[Iterable[str]]) -> list[tuple[str, ...]]:
    """Return the connected components of parameters, given the members of each GGUF tensor."""
    groups: dict[str, tuple[str, ...]] = {}
    for members in tensors:
        overlapping = {group[0]: group for group in (groups.get(name, (name,)) for name in members)}
        merged = tuple(name for group in overlapping.values() for name in group)
        groups |= dict.fromkeys(merged, merged)
    return list({group[0]: group for group in groups.values()}.values())


@cache
def _get_rotary_permutation(rows: int, head_dim: int) -> np.ndarray:
    """Interleave the two halves of each head, as llama.cpp's RoPE expects."""
    return np.arange(rows).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()
