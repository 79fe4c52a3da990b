"""Turning documents into the passages, queries and pairs that embedders and rerankers take."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from menobit.data.chats import Chat
from menobit.data.samples import Sample, TextPair

_MIN_LENGTH = 24  # characters
_SENTENCE_END = re.compile(r"[.!?;]\s|[。！？\n]")
_WORD = re.compile(r"\w{1,16}")  # a text without spaces is cut into pieces of this length
_QUERY_LENGTHS = range(2, 10)  # words
_QUERY_PREFIXES = (
    "",
    "",
    "",
    "",
    "what is ",
    "how does ",
    "why ",
    "who ",
    "when was ",
    "where is ",
)


def split_passages(text: str, max_length: int, generator: random.Random) -> Iterator[str]:
    """Yield consecutive passages, whose lengths in characters are about log-uniform."""
    start = 0
    while start < len(text):
        length = int(math.exp(generator.uniform(math.log(_MIN_LENGTH), math.log(max_length))))
        boundary = _SENTENCE_END.search(text, start + length, start + length + 200)
        space_index = text.find(" ", start + length, start + length + 20)
        stop = boundary.end() if boundary else max(space_index, start + length)
        if passage := text[start:stop].strip():
            yield passage
        start = stop


def list_texts(sample: Sample) -> list[str]:
    if isinstance(sample, Chat):
        return [text for message in sample.messages if (text := message["content"].strip())]
    return [sample] if isinstance(sample, str) else [*sample]


def create_query(passage: str, generator: random.Random) -> str:
    """Return some consecutive words of `passage`, or some of its keywords."""
    words = _WORD.findall(passage) or [passage[:_MIN_LENGTH]]
    length = min(len(words), generator.choice(_QUERY_LENGTHS))
    start = generator.randrange(len(words) - length + 1)
    selected = words[start : start + length]
    if generator.random() < 0.5:
        selected = generator.sample(words[max(0, start - length) : start + 2 * length], length)
    return generator.choice(_QUERY_PREFIXES) + " ".join(selected)


def iterate_exchanges(chat: Chat) -> Iterator[TextPair]:
    """Yield each user message, with the assistant's reply to it."""
    for question, reply in pairwise(chat.messages):
        if (question["role"], reply["role"]) == ("user", "assistant") and reply["content"].strip():
            yield TextPair(question["content"], reply["content"])


def add_distractors(pairs: Sequence[TextPair], group_size: int) -> Iterable[list[TextPair]]:
    """Pair each query with its own passage and then with the following ones, which are similar."""
    for index, (query, _) in enumerate(pairs):
        others = (pairs[(index + offset) % len(pairs)] for offset in range(group_size))
        yield [TextPair(query, passage) for _, passage in others]
