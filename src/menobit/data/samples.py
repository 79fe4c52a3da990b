"""The types of a parsed, untokenized sample."""

from typing import NamedTuple

from menobit.data.chats import Chat, count_chat_characters


class TextPair(NamedTuple):
    """Two texts that a model scores together, such as a query and a passage."""

    first: str
    second: str

    def join_texts(self) -> str:
        return f"{self.first}\n\n{self.second}"


type Sample = str | TextPair | Chat


def count_characters(sample: Sample) -> int:
    """Return the length of `sample`, which is 0 if it has only whitespace."""
    if isinstance(sample, Chat):
        return count_chat_characters(sample)
    return len((sample if isinstance(sample, str) else sample.join_texts()).strip())


def flatten_sample(sample: Sample) -> str | TextPair:
    """Convert a chat for a model that has no chat template: its last message follows the others."""
    if not isinstance(sample, Chat):
        return sample
    contents = [message["content"] for message in sample.messages if message["content"].strip()]
    context = "\n\n".join(contents[:-1])
    return TextPair(context, contents[-1]) if context else "".join(contents)
