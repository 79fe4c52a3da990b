"""Text for a model that takes one passage, pair or chat at a time."""

import random
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain, islice

from menobit.data import passages
from menobit.data.chats import Chat
from menobit.data.samples import Sample, TextPair
from menobit.data.subsampling import sample_evenly
from menobit.data.tokenization import TextEncoder
from menobit.models.execution.task_runner import RANKED_SAMPLE_COUNT, Features, TaskRunner
from menobit.models.loading.task_detection import TaskKind

MAX_SAMPLE_COUNT = 4096
_SINGLE_SHARE = 0.4  # of the passages, for a scorer that may rate one text instead of a pair
_PASSAGE_LENGTH, _SHORT_PASSAGE_LENGTH = 2400, 500  # the most characters


class TaskTextEncoder:
    def __init__(self, runner: TaskRunner) -> None:
        self._runner, self._generator = runner, random.Random(0)
        self._is_ranked = runner.kind == TaskKind.SCORING

    def list_user_inputs(self, rows: Sequence[Sample]) -> list[Sample]:
        """Keep the rows that are already the model's inputs, and split the others."""
        inputs = list[Sample]()
        for row in rows:
            if isinstance(row, Chat):
                is_input = self._runner.takes_chats
            elif isinstance(row, TextPair):
                is_input = self._runner.kind in (TaskKind.SCORING, TaskKind.CLASSIFICATION)
            else:
                is_input = not self._runner.needs_pairs and len(row) <= _PASSAGE_LENGTH
            inputs += [row] if is_input else self._split_document(row, _PASSAGE_LENGTH)
        return [*{repr(entry): entry for entry in inputs}.values()]

    def list_bundled_inputs(self, documents: Iterable[Sample], is_held_out: bool) -> list[Sample]:
        """There is little held-out text, so its passages are shorter."""
        length = _SHORT_PASSAGE_LENGTH if is_held_out else _PASSAGE_LENGTH
        return [entry for document in documents for entry in self._split_document(document, length)]

    def encode_calibration(self, inputs: Sequence[Sample], token_count: int) -> list[Features]:
        """Encode a random choice of about `token_count` tokens."""
        groups, samples = self._group_inputs(inputs, 2), []
        self._generator.shuffle(groups)
        for entry in islice(chain.from_iterable(groups), MAX_SAMPLE_COUNT):
            samples.append(self._encode_input(entry))
            if (token_count := token_count - self._runner.count_tokens(samples[-1])) <= 0:
                break
        return samples

    def encode_scored(self, inputs: Sequence[Sample], count: int) -> list[Features]:
        """Encode about `count` evenly spaced samples, in groups if their scores are ranked."""
        groups = self._group_inputs(inputs, RANKED_SAMPLE_COUNT)
        selected = sample_evenly(groups, max(1, count // len(groups[0])))
        return [*map(self._encode_input, chain.from_iterable(selected))]

    def _group_inputs(self, inputs: Sequence[Sample], size: int) -> list[list[Sample]]:
        """A scorer sees each query with passages that it does not match, too."""
        pairs = [entry for entry in inputs if isinstance(entry, TextPair)]
        if not (self._is_ranked and len(pairs) >= size):
            return [[entry] for entry in inputs]
        others = (entry for entry in inputs if not isinstance(entry, TextPair))
        groups = [*passages.add_distractors(pairs, size), *batched(others, size, strict=False)]
        return [[*group] for group in groups if len(group) == size]

    def _split_document(self, document: Sample, max_length: int) -> Iterator[Sample]:
        if self._runner.takes_pairs and isinstance(document, Chat):
            yield from passages.iterate_exchanges(document)
        for text in passages.list_texts(document):
            for passage in passages.split_passages(text, max_length, self._generator):
                if self._should_pair():
                    yield TextPair(passages.create_query(passage, self._generator), passage)
                else:
                    yield passage

    def _should_pair(self) -> bool:
        runner = self._runner
        is_certain = runner.needs_pairs or runner.takes_chats
        return runner.takes_pairs and (is_certain or self._generator.random() >= _SINGLE_SHARE)

    def _encode_input(self, entry: Sample) -> Features:
        if not (self._runner.takes_chats and (self._is_ranked or isinstance(entry, Chat))):
            return self._runner.encode_text(*passages.list_texts(entry))
        is_user_chat = isinstance(entry, Chat)
        if not isinstance(entry, Chat):
            turns = zip(("user", "assistant"), passages.list_texts(entry), strict=False)
            entry = Chat([{"role": role, "content": content} for role, content in turns])
        rendered = self._text_encoder.render_chat(entry, strict=is_user_chat)
        return self._runner.encode_text(rendered.text, is_chat=True)

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder.from_source(self._runner.source)
