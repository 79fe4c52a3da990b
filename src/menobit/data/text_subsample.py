"""A subsample as rendered text, for a causal language model."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import override

from menobit.data.chats import Chat
from menobit.data.samples import Sample, TextPair
from menobit.data.scanning import Scan, ScannedSample, check_columns_found
from menobit.data.sources import TextSource
from menobit.data.subsampling import Subsample
from menobit.data.tokenization import ChatTemplateError, TextEncoder
from menobit.errors import MenobitError

SEGMENT_LENGTH = 10_000  # characters
_OVERHEAD = 50  # characters for each text or message, which bounds the number of short ones
_MAX_REJECTED_SHARE = 0.1  # of the chats that are rendered


class TextSubsample(Subsample):
    """Its quota is in characters. Only chats that have a retained segment are rendered."""

    def __init__(
        self,
        scan: Scan,
        encoder: TextEncoder,
        quota: int,
        segment_length: int,
        is_only_source: bool,
    ) -> None:
        self.inlined_fields: set[str] = set()
        self.rejected_count = self._chat_count = 0
        self._first_rejection = ""
        self._encoder, self._segment_length = encoder, segment_length
        super().__init__(scan, quota, is_only_source)

    @property
    def retained_source_length(self) -> float:
        return sum(segment.source_length for segment in self.segments)

    def render_texts(self) -> list[str]:
        """Return whole samples if no segment was dropped, and otherwise the retained segments."""
        self.segments = [s._replace(content=self._render_sample(s.content)) for s in self.segments]
        if self.rejected_count > _MAX_REJECTED_SHARE * self._chat_count:
            raise MenobitError(
                f"{self.scan.source}: {self.rejected_count:,} of {self._chat_count:,} sampled "
                f"chats cannot be rendered. {self._first_rejection}"
            )
        groups = groupby(self.segments, attrgetter("sample_index" if self.rate == 1 else "key"))
        texts = ("".join(str(segment.content) for segment in group) for _, group in groups)
        return [*filter(None, texts)]

    @override
    def _split_sample(self, scanned: ScannedSample) -> tuple[int, Callable[[], Sequence[Sample]]]:
        count = max(1, math.ceil(scanned.length / self._segment_length))

        def create_contents() -> Sequence[Sample]:
            if count == 1:  # it is rendered at the end, if it is still retained
                return [scanned.sample]
            text = self._render_sample(scanned.sample)
            return [
                text[i * len(text) // count : (i + 1) * len(text) // count] for i in range(count)
            ]

        return count, create_contents

    @override
    def _compute_cost(self, content: Sample, length: float) -> int:
        message_count = len(content.messages) if isinstance(content, Chat) else 1
        return math.ceil(length) + message_count * _OVERHEAD

    def _render_sample(self, sample: Sample) -> str:
        """Return "" for a chat that the template rejects."""
        if not isinstance(sample, Chat):
            return sample.join_texts() if isinstance(sample, TextPair) else sample
        self._chat_count += 1
        try:
            text, inlined_fields = self._encoder.render_chat(sample, strict=True)
        except ChatTemplateError as error:
            self.rejected_count += 1
            self._first_rejection = self._first_rejection or str(error)
            return ""
        self.inlined_fields.update(inlined_fields)
        return text


def subsample_sources(
    sources: Sequence[TextSource],
    encoder: TextEncoder,
    quota: int,
    segment_length: int = SEGMENT_LENGTH,
) -> list[TextSubsample]:
    """Subsample each source, unless it was already with these parameters, as for another size."""
    key = (encoder.chat_template, quota, segment_length)
    for source in sources:
        if key not in source.subsamples:
            scan, is_only_source = Scan(source, segment_length), len(sources) == 1
            subsample = TextSubsample(scan, encoder, quota, segment_length, is_only_source)
            source.subsamples[key] = subsample
    subsamples = [source.subsamples[key] for source in sources]
    check_columns_found([subsample.scan for subsample in subsamples])
    return subsamples
