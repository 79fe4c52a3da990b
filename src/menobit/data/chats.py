"""Chat records: validating them, and normalizing them to the schema that chat templates read."""

from dataclasses import dataclass, field
from typing import Any

from menobit.data.messages import Message, count_message_characters, parse_messages, wrap_function
from menobit.data.values import (
    canonicalize_json,
    decode_cell,
    is_missing,
    parse_field,
    parse_objects,
)


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]  # each has a `role` and a `content`, both strings
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`


def create_user_chat(content: str) -> Chat:
    return Chat([{"role": "user", "content": content}])


def parse_chat(record: dict[str, Any]) -> Chat:
    """Parse a record that has `messages`. Raise ValueError if any part cannot be represented."""
    messages = parse_messages(parse_field(record, "messages", list))
    ends_with_response = bool(messages) and messages[-1]["role"] == "assistant"
    if ends_with_response and not count_message_characters(messages[-1]):
        messages.pop()  # CSV cannot tell an empty response from a missing one
    system = record.get("system") or record.get("system_prompt")
    if messages and isinstance(system, str | list) and not is_missing(system):
        [system_message] = parse_messages([{"role": "system", "content": system}])
        contents = (
            message["content"].strip() for message in messages if message["role"] == "system"
        )
        if system_message["content"].strip() not in contents:
            messages = [system_message, *messages]
    variables = parse_field(record, "chat_template_kwargs", dict)
    tool_keys = [key for key in ("tools", "functions") if _is_structure(record.get(key))]
    if tools := [tool for key in tool_keys for tool in parse_objects(record, key)]:
        variables = variables | {"tools": [*map(wrap_function, tools)]}
    match decode_cell(record.get("documents")):
        case [dict(), *_] as documents:  # any other value is an unrelated column of that name
            variables = variables | {"documents": documents}
    return Chat(messages, canonicalize_json(variables) if variables else {})


def count_chat_characters(chat: Chat) -> int:
    """Approximate the chat's length before rendering. It is 0 if the messages are all empty."""
    count = sum(map(count_message_characters, chat.messages))
    return count and count + sum(len(str(value)) for value in chat.variables.values())


def _is_structure(value: Any) -> bool:
    """Whether `value` is meant as JSON, and is not from an unrelated column."""
    return isinstance(value, list | dict) or str(value).lstrip().startswith(("[", "{"))
