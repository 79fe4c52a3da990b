"""Tokenizing samples and packing them into unpadded sequences."""

import copy
from collections.abc import Iterable, Iterator
from itertools import batched, chain, dropwhile, islice
from typing import Any

from menobit.data.batching import SEQUENCE_LENGTH
from menobit.data.chat_template import RenderedChat, render_chat, render_plain_turns
from menobit.data.chats import Chat
from menobit.data.samples import Sample, TextPair
from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader

# A tokenizer allocates about 200 bytes for each character of one call, so long text is chunked.
_CHUNK_LENGTH = 50_000
_OVERLAP_LENGTH = 256


class ChatTemplateError(MenobitError):
    """The model's chat template rejects a chat."""


def render_chat_strictly(
    tokenizer: Any, chat: Chat, add_generation_prompt: bool = False
) -> RenderedChat:
    try:
        return render_chat(tokenizer, chat, add_generation_prompt)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ChatTemplateError(
            "The model's chat template rejects the chat that begins "
            f"{chat.messages[0]['content'][:60]!r}: {error}"
        ) from None


class TextEncoder:
    """A model's tokenizer, with its chat template and its BOS and EOS conventions."""

    def __init__(
        self, tokenizer: Any, generation_config: Any, row_count: int, context: int
    ) -> None:
        self._tokenizer, self._row_count = tokenizer, row_count
        self.sequence_length = min(SEQUENCE_LENGTH, context)
        adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        self.bos_ids: list[int] = [tokenizer.bos_token_id] if adds_bos else []
        self._eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._check_embedding_rows(self.bos_ids + self._eos_ids)
        eos = generation_config.eos_token_id
        self.stop_ids = {*self._eos_ids, *(eos if isinstance(eos, list) else [eos])} - {None}

    @classmethod
    def from_source(cls, source: PretrainedModelReader) -> TextEncoder:
        row_count = source.shapes[source.embedding][0]
        return cls(source.tokenizer, source.generation_config, row_count, source.context_length)

    @property
    def chat_template(self) -> str:
        return str(self._tokenizer.chat_template)

    def with_length(self, sequence_length: int) -> TextEncoder:
        encoder = copy.copy(self)
        encoder.sequence_length = sequence_length
        return encoder

    def encode(self, content: Sample, add_generation_prompt: bool = False) -> list[int]:
        """Return the token ids of a text or a chat, without `bos_ids`."""
        if isinstance(content, Chat):
            content = self.render_chat(content, add_generation_prompt).text
        elif isinstance(content, TextPair):
            content = content.join_texts()
        return [*self.iterate_tokens(content)]

    def render_chat(
        self, chat: Chat, add_generation_prompt: bool = False, strict: bool = False
    ) -> RenderedChat:
        """Apply the chat template. If it fails, raise if `strict`, or else render plain turns."""
        if self._tokenizer.chat_template:
            try:
                return render_chat_strictly(self._tokenizer, chat, add_generation_prompt)
            except ChatTemplateError:
                if strict:
                    raise
        return render_plain_turns(chat, add_generation_prompt)

    def iterate_tokens(self, text: str) -> Iterator[int]:
        """Tokenize `text` lazily, in constant memory, without `bos_ids`."""
        return dropwhile(self.bos_ids.__contains__, self._tokenize_chunks(text))

    def pack_sequences(self, documents: Iterable[Iterable[int]]) -> Iterator[list[int]]:
        """Split long `documents` and pack short ones. Only the last sequence may be shorter."""
        capacity = self.sequence_length - len(self.bos_ids)
        buffer: list[int] = []
        for document in documents:
            is_terminated = not self.stop_ids.isdisjoint(buffer[-2:])
            separator = ([] if is_terminated else self._eos_ids) + self.bos_ids if buffer else []
            for tokens in batched(chain(separator, document), capacity, strict=False):
                buffer += tokens
                if len(buffer) >= capacity:
                    yield self._add_bos(buffer[:capacity])
                    buffer = buffer[capacity:]
        if buffer:
            yield self._add_bos(buffer)

    def pack_samples(self, samples: Iterable[Sample], count: int) -> list[list[int]]:
        """Return the first `count` packed sequences, tokenizing only the samples that they need."""
        return list(islice(self.pack_sequences(map(self.encode, samples)), count))

    def repack_sequences(self, sequences: Iterable[list[int]]) -> list[list[int]]:
        """Pack `sequences` that were packed to another length, each as one document."""
        return list(self.pack_sequences(ids[len(self.bos_ids) :] for ids in sequences))

    def _add_bos(self, ids: list[int]) -> list[int]:
        if self.bos_ids and ids[:1] == self.bos_ids:  # an EOS keeps the length the same
            return ids + self._eos_ids
        return self.bos_ids + ids

    def _tokenize_chunks(self, text: str) -> Iterator[int]:
        """Tokenize each chunk with the preceding overlap, to get the ids of a single call."""
        start = 0
        while start < len(text):
            end = self._find_token_boundary(text, start + _CHUNK_LENGTH)
            overlap = text[max(0, start - _OVERLAP_LENGTH) : start]
            overlap_token_count = len(self._tokenize(overlap)) if overlap else 0
            ids = self._tokenize(overlap + text[start:end])[overlap_token_count:]
            self._check_embedding_rows(ids)
            yield from ids
            start = end

    def _find_token_boundary(self, text: str, minimum: int) -> int:
        """Return the first index from `minimum` on that no token spans."""
        limit = min(len(text), minimum + _OVERLAP_LENGTH)
        for index in range(minimum, limit):
            before = self._tokenize(text[index - _OVERLAP_LENGTH : index])
            around = self._tokenize(text[index - _OVERLAP_LENGTH : index + _OVERLAP_LENGTH])
            if around[: len(before)] == before:
                return index
        return limit

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _check_embedding_rows(self, ids: list[int]) -> None:
        if missing := sorted({token for token in ids if token >= self._row_count}):
            get_token = self._tokenizer.convert_ids_to_tokens
            names = ", ".join(f"{get_token(token)!r} (id {token})" for token in missing[:5])
            raise MenobitError(
                f"The tokenizer produces {names}, but the embedding has only "
                f"{self._row_count:,} rows. Resize it with resize_token_embeddings, or use the "
                "tokenizer and chat template that the model was trained with."
            )
