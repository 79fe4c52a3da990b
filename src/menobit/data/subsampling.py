"""An evenly spaced subsample of a source, taken in one pass and in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from menobit.data.samples import Sample
from menobit.data.scanning import Scan, ScannedSample

# Its multiples modulo 1 are evenly spread and have no period. A fixed stride would retain only one
# of two kinds of record that alternate.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Segment(NamedTuple):
    key: float  # in [0, 1); the segment is retained while this is below the sampling rate
    sample_index: int
    content: Sample
    source_length: float  # the number of the source's characters that the segment covers
    cost: int  # in the unit of the quota


class Subsample(ABC):
    """Splits samples into segments, and retains a fraction of them.

    That fraction halves whenever the retained segments cost over twice `quota`.
    """

    def __init__(self, scan: Scan, quota: int, is_only_source: bool) -> None:
        self.scan = scan
        self.segments: list[Segment] = []
        self.cost, self.rate = 0, 1.0
        self._sample_count = self._segment_count = 0
        for scanned in scan.iterate_samples(self._get_row_probability, is_only_source):
            self._add_sample(scanned)
            self.shrink_to(quota)

    def shrink_to(self, quota: int) -> None:
        """Halve the sampling rate until the segments cost at most twice `quota`."""
        while self.cost > 2 * quota and len(self.segments) > 1:
            self.rate /= 2
            self.segments = [segment for segment in self.segments if segment.key < self.rate]
            self.cost = sum(segment.cost for segment in self.segments)

    @abstractmethod
    def _split_sample(self, scanned: ScannedSample) -> tuple[int, Callable[[], Sequence[Sample]]]:
        """Return the number of segments, and a function that creates them if any is retained."""

    @abstractmethod
    def _compute_cost(self, content: Sample, length: float) -> int:
        """Return the cost of a segment of `length` characters."""

    def _get_row_probability(self) -> float:
        """Parse enough rows that each contributes about one segment."""
        return self.rate * self._segment_count / self._sample_count

    def _add_sample(self, scanned: ScannedSample) -> None:
        count, create_contents = self._split_sample(scanned)
        indices = range(self._segment_count, self._segment_count + count)
        keys = [index * _GOLDEN_RATIO % 1 * scanned.probability for index in indices]
        self._sample_count += 1
        self._segment_count += count
        if keys and min(keys) < self.rate:
            length = scanned.length / count
            for key, content in zip(keys, create_contents(), strict=False):
                if key < self.rate:
                    cost = self._compute_cost(content, length)
                    self.segments.append(Segment(key, scanned.sample_index, content, length, cost))
                    self.cost += cost


def divide_budget(budget: int, limits: list[int]) -> list[int]:
    """Return max-min fair shares of `budget`, none above its entry in `limits`."""
    shares = [0] * len(limits)
    for rank, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = min(limits[index], budget // (len(limits) - rank))
        budget -= shares[index]
    return shares


def sample_evenly[T](items: list[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced `items`."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
