"""Sampling a user's text without a tokenizer, for models that take one sample per row."""

import math
import re
from collections.abc import Callable, Sequence
from typing import override

from menobit.data.samples import Sample, TextPair
from menobit.data.scanning import Scan, ScannedSample, check_columns_found
from menobit.data.sources import Columns, TextInput, parse_text_sources
from menobit.data.subsampling import Subsample, divide_budget, sample_evenly

_MAX_TEXT_LENGTH = 10_000  # characters; about 2,000 tokens
_BLANK_LINE = re.compile(r"\n\s*\n")


def sample_text(
    value: TextInput, count: int, option: str = "--calibration", column: Columns = None
) -> list[Sample]:
    """Return at most `count` non-empty samples, evenly spread and in their original order.

    `value` is whatever `parse_text_sources` takes or returns, and its sources get equal shares.
    Each sample is a string, a `TextPair` or a `Chat`, which `flatten_sample` converts for a model
    without a chat template. Plain text gives its paragraphs, or its lines if it has no blank line.
    Texts are cut to 10,000 characters. Raises `MenobitError` for a source that has no text.
    """
    sources = parse_text_sources(value, option, column)
    quota = count + count // 8 + 4  # halving leaves about the quota, and `count` must remain
    subsamples = [_RowSubsample(Scan(source), quota, len(sources) == 1) for source in sources]
    check_columns_found([subsample.scan for subsample in subsamples])
    pools = [[segment.content for segment in subsample.segments] for subsample in subsamples]
    shares = divide_budget(count, [*map(len, pools)])
    return [sample for pool in map(sample_evenly, pools, shares, strict=True) for sample in pool]


class _RowSubsample(Subsample):
    """Its quota is in samples. A long chat counts as several, which bounds the memory."""

    @override
    def _split_sample(self, scanned: ScannedSample) -> tuple[int, Callable[[], Sequence[Sample]]]:
        samples = [scanned.sample]
        if scanned.is_document:
            text = str(scanned.sample).strip()
            parts = _BLANK_LINE.split(text) if _BLANK_LINE.search(text) else text.split("\n")
            samples = [
                part[start : start + _MAX_TEXT_LENGTH]
                for part in map(str.strip, parts)
                for start in range(0, len(part), _MAX_TEXT_LENGTH)
            ]
        return len(samples), lambda: [*map(_truncate_sample, samples)]

    @override
    def _compute_cost(self, content: Sample, length: float) -> int:
        return 1 if isinstance(content, str | TextPair) else math.ceil(length / _MAX_TEXT_LENGTH)


def _truncate_sample(sample: Sample) -> Sample:
    if isinstance(sample, TextPair):
        return TextPair(*(text[:_MAX_TEXT_LENGTH] for text in sample))
    return sample[:_MAX_TEXT_LENGTH] if isinstance(sample, str) else sample
