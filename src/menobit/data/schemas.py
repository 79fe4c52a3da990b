"""The row schemas of common data sets: chats, prompts with responses, text pairs and text."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from menobit.data.chats import Chat, parse_chat
from menobit.data.messages import (
    REASONING_KEYS,
    Message,
    expand_turns,
    get_role,
    has_standard_role,
    is_message,
    is_unambiguous_message,
)
from menobit.data.samples import Sample, TextPair
from menobit.data.transcripts import has_template_markup, parse_transcript
from menobit.data.values import decode_cell, format_text, is_missing

type Record = dict[str, Any]  # a row's values that are not missing, by normalized column name

# Within each tuple, the first column that a record has is used.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION_COLUMNS = ("instruction", "prompt")
_PROMPT_COLUMNS = (*INSTRUCTION_COLUMNS, "question", "query", "problem", "input", "inputs", "user")
_CONTEXT_COLUMNS = ("input", "context", "passage", "choices")
_RESPONSE_COLUMNS = (
    *("output", "completion", "response", "chosen", "solution", "answer"),
    *("outputs", "target", "targets", "assistant"),
)
_QUERY_COLUMNS = ("query", "question", "anchor")
_PASSAGE_COLUMNS = ("positive", "pos", "passage", "document", "context", "sentence")
_PAIR_COLUMNS = (
    ("premise", "hypothesis"),
    *(
        (stem + first, stem + second)
        for stem in ("sentence", "text", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
    *((query, passage) for query in _QUERY_COLUMNS for passage in _PASSAGE_COLUMNS),
)
_TEXT_COLUMNS = ("sentence", "content", "document", "passage")
# A table that has one of these is read from it, even if its first rows are null.
PRIMARY_COLUMNS = frozenset({"text", "messages", "conversations"})
KNOWN_COLUMNS = PRIMARY_COLUMNS.union(
    CHAT_COLUMNS, _PROMPT_COLUMNS, _RESPONSE_COLUMNS, _TEXT_COLUMNS, *_PAIR_COLUMNS
)
_FLAG_VALUES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high")
_MESSAGES_START = re.compile(r"""\s*(\[\s*"?)?\{\s*\\?["']""")


@lru_cache(maxsize=4096)
def normalize_column(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def create_record(row: dict[Any, Any]) -> Record:
    return {normalize_column(name): value for name, value in row.items() if not is_missing(value)}


def match_schema(record: Record) -> tuple[Sample, tuple[str, ...]] | None:
    """Return the sample and the columns that hold it, or None if `record` has no known schema."""
    prompt, response = (_find_column(record, c) for c in (_PROMPT_COLUMNS, _RESPONSE_COLUMNS))
    for column in CHAT_COLUMNS:
        if column in record and (turns := _decode_turns(record, column)):
            return _parse_conversation(record, turns), (column,)
    if prompt and response and _is_exchange(record, prompt, response):
        return parse_exchange(record, prompt, response), (prompt, response)
    if response and (messages := _decode_response(record, response)):
        return parse_chat(record | {"messages": messages}), (response,)
    if "text" in record and "text_pair" in record:
        return parse_pair(record["text"], record["text_pair"]), ("text", "text_pair")
    if "text" in record:
        return parse_value(record["text"], record), ("text",)
    if messages := parse_transcript(record.get("chat")):
        if isinstance(system := record.get("system"), str):
            record = record | {"system": system.removeprefix("SYSTEM:").strip()}
        return parse_chat(record | {"messages": messages}), ("chat",)
    for first, second in _PAIR_COLUMNS:
        if first in record and second in record:
            return parse_pair(record[first], record[second]), (first, second)
    if "chosen" in record and "rejected" in record:
        return format_text(record["chosen"]), ("chosen",)
    columns = [column for column in _TEXT_COLUMNS if column in record]
    if len(columns) == 1 and not has_standard_role(record):
        return parse_value(record[columns[0]], record), (columns[0],)
    return None


def parse_value(value: Any, record: Record) -> Sample:
    """Parse one column as text or as a chat, whose tools and system prompt `record` may hold."""
    if messages := _decode_unambiguous_messages(value):
        return parse_chat(record | {"messages": messages})
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return format_text("\n".join(value))
    if isinstance(value, dict | list):
        raise ValueError(f"a value of type {type(value).__name__} is neither text nor a chat")
    return format_text(value)


def parse_pair(first: Any, second: Any) -> TextPair:
    """Of a list of passages, the pair gets the first."""
    if isinstance(second, str) and second.startswith(('["', "['")):
        second = decode_cell(second)
    passage = second[0] if isinstance(second, list) and second else second
    return TextPair(format_text(first), format_text(passage))


def parse_exchange(record: Record, prompt_column: str, response_column: str | None) -> Sample:
    """Parse a prompt and its response, each text or messages, with Alpaca's other columns."""
    prompt, response = record[prompt_column], record[response_column] if response_column else ""
    if has_template_markup(prompt) and isinstance(response, str):
        return format_text(prompt + response)
    if not (messages := _decode_prompt(prompt)):
        parts = [format_text(record[c]) for c in (prompt_column, *_CONTEXT_COLUMNS) if c in record]
        messages = [{"role": "user", "content": "\n\n".join(dict.fromkeys(parts))}]
    if _is_turn_list(history := decode_cell(record.get("history"))):
        messages = [*expand_turns(history), *messages]
    if response_column:
        messages = _append_response(messages, record, response_column)
    return parse_chat(record | {"messages": messages})


def decode_messages(value: Any) -> list[Message]:
    """Return the raw messages that `value` holds, or none if it is anything else."""
    if isinstance(value, str):
        value = decode_cell(value) if _MESSAGES_START.match(value) else None
    if isinstance(value, list):
        is_chat = bool(value) and is_message(decode_cell(value[0]))
        return [*expand_turns(value)] if is_chat else []
    has_content = isinstance(value, dict) and not value.keys().isdisjoint(("content", "value"))
    return [value] if has_content and has_standard_role(value) else []


def _is_exchange(record: Record, prompt_column: str, response_column: str) -> bool:
    """Whether the columns are a prompt and its response, and not the metadata of a text."""
    if prompt_column == "user" and response_column in ("target", "targets"):
        return False  # an author and a label
    if "text" not in record or prompt_column in INSTRUCTION_COLUMNS:
        return True
    text = format_text(record["text"])  # it may be prebuilt from the two
    return all(format_text(record[c]).strip() in text for c in (prompt_column, response_column))


def _decode_unambiguous_messages(value: Any) -> list[Message]:
    """A text, prompt or response may be any JSON, even objects with a "role" or a "from"."""
    with suppress(ValueError):  # a later item is not a message
        if any(map(is_unambiguous_message, messages := decode_messages(value))):
            return messages
    return []


def _decode_prompt(value: Any) -> list[Message]:
    if (turns := parse_transcript(value)) and turns[-1] == {"role": "assistant", "content": ""}:
        return turns[:-1]
    return _decode_unambiguous_messages(value)


def _decode_response(record: Record, column: str) -> list[Message]:
    turns = parse_transcript(record[column]) if column == "chosen" else []
    return turns or _decode_unambiguous_messages(record[column])


def _find_column(record: Record, columns: tuple[str, ...]) -> str | None:
    return next(filter(record.__contains__, columns), None)


def _decode_turns(record: Record, column: str) -> list[Any] | None:
    """Return a chat column's turns, or None if it is null or an unrelated column of that name."""
    turns = decode_cell(record[column])
    if _is_turn_list(turns):
        return turns
    is_required = column == "messages" and "text" not in record and not is_missing(turns)
    if is_required or (isinstance(turns, str) and _MESSAGES_START.match(turns)):
        raise ValueError(f'"{column}" must be a JSON array of messages')
    return None


def _is_turn_list(value: Any) -> bool:
    items = value if isinstance(value, list) else ()
    return any(isinstance(decode_cell(item), dict | list | tuple) for item in items)


def _parse_conversation(record: Record, turns: list[Any]) -> Chat:
    """A preference data set may store the last response beside the conversation."""
    messages = [*expand_turns(turns)]
    if "chosen" in record and messages and get_role(messages[-1]) != "assistant":
        messages = _append_response(messages, record, "chosen")
    return parse_chat(record | {"messages": messages})


def _append_response(messages: list[Message], record: Record, column: str) -> list[Message]:
    if response := _decode_response(record, column):
        repeats_prompt = get_role(response[0]) in ("system", "user")
        return response if repeats_prompt else [*messages, *response]
    reasoning = {
        key: value
        for key in REASONING_KEYS
        if isinstance(value := record.get(key), str) and value.lower() not in _FLAG_VALUES
    }
    return [*messages, {"role": "assistant", "content": format_text(record[column]), **reasoning}]
