"""Locates a model's parameters in another tool's GGUF conversion, by hashing their rows."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from menobit.inspection.gguf import TensorLocation
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.mapping import Mappings, RowSegment, TensorMapping, compact_rows
from menobit.targets.gguf.reader import decode_rows

type Tensors = dict[str, TensorLocation]  # by GGUF name
type _Owner = tuple[str, float]  # a parameter's name, and the offset added to its values

_CHUNK_SIZE = 1 << 20
_VALUE_OFFSETS = (0.0, 1.0)  # some norms multiply by 1 + weight, and llama.cpp's never do
_PADDING = -1


class RowMatcher:
    """Values are compared after rounding to the 16-bit `dtype`."""

    def __init__(self, source: PretrainedModelReader, dtype: torch.dtype) -> None:
        self._source, self._dtype = source, dtype
        self._permutations: dict[bytes, np.ndarray] = {}  # shared, since blocks repeat them

    def find_mappings(self, names: Iterable[str], tensors: Tensors) -> Mappings:
        """Map each parameter to the `tensors` that consist only of rows of these parameters."""
        shapes = {name: self._source.shapes[name] for name in names}
        by_width: dict[int, dict[_Owner, np.ndarray]] = defaultdict(dict)
        for name, shape in shapes.items():
            for offset in _VALUE_OFFSETS if len(shape) == 1 else _VALUE_OFFSETS[:1]:
                if hashes := [self._hash_rows(x + offset) for x in self._read_matchable_rows(name)]:
                    by_width[shape[-1]][name, offset] = np.concatenate(hashes)
        indexes = {width: _RowIndex(entries) for width, entries in by_width.items()}
        segments: dict[_Owner, list[RowSegment]] = defaultdict(list)
        for name, location in tensors.items():
            if index := indexes.get((shape := location.info.shape)[-1]):
                hashes = [self._hash_rows(rows) for rows in read_tensor_rows(location)]
                for owner, start, rows in index.find_segments(np.concatenate(hashes)):
                    segments[owner].append(RowSegment(name, shape, start, self._compact_rows(rows)))
        mappings = {name: TensorMapping(shape, ()) for name, shape in shapes.items()}
        for (name, offset), matched in segments.items():
            mappings[name] = TensorMapping(shapes[name], tuple(matched), offset)
        return mappings

    def hash_values(self, chunks: Iterable[Tensor]) -> np.ndarray:
        """Return a hash that ignores order and zeros, and that is additive over `chunks`."""
        total = np.zeros(1, np.uint64)
        for chunk in chunks:
            patterns = (chunk.to(self._dtype) + 0.0).view(torch.uint16).numpy().ravel()
            counts = np.bincount(patterns, minlength=1 << 16).astype(np.uint64)
            total += _get_hash_coefficients(1 << 16)[1:] @ counts[1:]
        return total

    def read_rows(self, name: str) -> Iterator[Tensor]:
        shape = self._source.shapes[name]
        if len(shape) < 2:
            yield self._source.read_tensor(name).float().view(1, -1)
            return
        step = max(1, _CHUNK_SIZE // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield self._source.read_tensor(name, slice(start, start + step)).float().flatten(0, -2)

    def _read_matchable_rows(self, name: str) -> Iterator[Tensor]:
        shape = self._source.shapes[name]
        for rows in self.read_rows(name) if shape and all(shape) else ():
            if shape[1:] or rows.min() < rows.max():  # a constant vector would be ambiguous
                yield rows

    def _hash_rows(self, rows: Tensor) -> np.ndarray:
        halves = torch.nn.functional.pad(rows.to(self._dtype) + 0.0, (0, rows.shape[1] % 2))
        words = halves.view(torch.uint32).numpy()
        return np.einsum("ij,j->i", words, _get_hash_coefficients(words.shape[1]), dtype=np.uint64)

    def _compact_rows(self, rows: np.ndarray) -> range | np.ndarray:
        if isinstance(compacted := compact_rows(rows), range):
            return compacted
        return self._permutations.setdefault(rows.tobytes(), rows)


def read_tensor_rows(location: TensorLocation) -> Iterator[Tensor]:
    *leading_shape, columns = location.info.shape
    return map(torch.from_numpy, decode_rows(location, columns, 0, math.prod(leading_shape)))


@cache
def _get_hash_coefficients(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


class _RowIndex:
    """A sorted index of the row hashes of parameters of one width, numbered consecutively."""

    def __init__(self, hashes: dict[_Owner, np.ndarray]) -> None:
        self._owners = list(hashes)
        self._starts = np.cumsum([0, *map(len, hashes.values())])
        all_hashes = np.concatenate([*hashes.values()])
        self._order = all_hashes.argsort(kind="stable")
        self._sorted = all_hashes[self._order]

    def find_segments(self, hashes: np.ndarray) -> Iterator[tuple[_Owner, int, np.ndarray]]:
        """Yield each segment's owner, start and owner rows, or nothing if a row is unknown."""
        if (matches := self._locate_rows(hashes)) is None:
            return
        owners = self._get_owners(matches)
        boundaries = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(matches)]
        for start, end in pairwise(boundaries):
            if matches[start] != _PADDING:
                owner = owners[start]
                yield self._owners[owner], start, matches[start:end] - self._starts[owner]

    def _locate_rows(self, hashes: np.ndarray) -> np.ndarray | None:
        low, high = (self._sorted.searchsorted(hashes, side) for side in ("left", "right"))
        is_unique = (high - low == 1) & (hashes != 0)
        if not is_unique.any() or ((high == low) & (hashes != 0)).any():
            return None
        matches = np.full(len(hashes), _PADDING)
        matches[is_unique] = self._order[low[is_unique]]
        unique_rows = np.flatnonzero(is_unique)
        # A duplicated row takes the nearest unused match in the parameter of a neighbouring row.
        unused: dict[int, list[int]] = {}
        for row in np.flatnonzero(~is_unique).tolist():
            if (key := int(hashes[row])) not in unused:
                unused[key] = self._order[low[row] : high[row]].tolist()
            next_index = unique_rows.searchsorted(row)
            for anchor in unique_rows[max(next_index - 1, 0) : next_index + 1]:
                owner = self._get_owners(matches[anchor])
                bounds = self._starts[owner : owner + 2]
                expected = matches[anchor] + row - anchor
                if (nearest := _pop_nearest(unused[key], expected, *bounds)) >= 0:
                    matches[row] = nearest
                    break
            else:
                if key or next_index < len(unique_rows):  # converters pad a vocabulary with zeros
                    return None
        return matches

    def _get_owners(self, rows: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(rows, "right") - 1


def _pop_nearest(rows: list[int], expected: int, start: int, end: int) -> int:
    index = bisect_left(rows, min(max(expected, start), end))
    neighbours = [i for i in (index, index - 1) if 0 <= i < len(rows) and start <= rows[i] < end]
    if not neighbours:
        return _PADDING
    return rows.pop(min(neighbours, key=lambda i: abs(rows[i] - expected)))
