"""Normalizing the messages of OpenAI, ShareGPT and Anthropic chats to OpenAI's schema."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from menobit.data.values import (
    canonicalize_json,
    decode_cell,
    format_text,
    is_missing,
    parse_objects,
)

type Message = dict[str, Any]

REASONING_KEY = "reasoning_content"
REASONING_KEYS = (REASONING_KEY, "reasoning", "thinking")
TOOL_ROLES = ("tool", "ipython")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_PARSED_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call"}
_IDENTIFIER_KEYS = ("name", "id", "tool_call_id")
_EXCHANGE_KEYS = (
    *(("user", "assistant"), ("human", "assistant"), ("input", "output")),
    *(("prompt", "response"), ("question", "answer")),
)
_CALL_ROLE = "function_call"  # ShareGPT's role for a turn that holds tool calls as JSON
_ROLES = {
    alias: role
    for role, aliases in {
        "system": (),
        "developer": (),
        "user": ("human", "prompter"),
        "assistant": ("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"),
        "tool": ("observation", "function", "function_response", "tool_response"),
        _CALL_ROLE: ("tool_call",),
    }.items()
    for alias in (role, *aliases)
}


def parse_messages(turns: list[Any]) -> list[Message]:
    """Raise ValueError if any part cannot be represented."""
    messages: list[Message] = []
    for raw in expand_turns(turns):
        for part in _split_tool_parts(raw):
            _append_message(messages, part)
    return messages


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(value.get(key), str) for key in _ROLE_KEYS)


def get_role(message: Message) -> str:
    """Return the role of a raw message, with aliases such as ShareGPT's `gpt` resolved."""
    return _normalize_role(next(r for key in _ROLE_KEYS if isinstance(r := message.get(key), str)))


def has_standard_role(value: Any) -> bool:
    return is_message(value) and get_role(value) in _ROLES


def is_unambiguous_message(message: Message) -> bool:
    """Whether a raw message has content, which another object with a "role" or "from" lacks."""
    if has_standard_role(message):
        return not message.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls"))
    return isinstance(message.get("content" if "role" in message else "value"), str)


def expand_turns(turns: list[Any]) -> Iterator[Message]:
    """Yield a raw message for each turn, or two for an exchange, as in Alpaca's `history`."""
    for turn in map(decode_cell, turns):
        if is_message(turn):
            yield turn
        elif turn is not None:
            prompt, response = _parse_exchange(turn)
            if isinstance(turn, dict) and not is_missing(turn.get("system")):  # as in XTuner
                yield {"role": "system", "content": turn["system"]}
            yield {"role": "user", "content": prompt}
            yield {"role": "assistant", "content": response}


def count_message_characters(message: Message) -> int:
    count = len(message["content"].strip()) + len(message.get(REASONING_KEY, ""))
    for call in message.get("tool_calls", ()):
        count += len(str(call.get("function", call)))  # only some schemas give a call an id
    return count


def wrap_function(value: Any) -> Any:
    """Give a tool's definition or call OpenAI's envelope, which other schemas omit."""
    match value:
        case {"function": dict()}:
            return value | {"type": value.get("type") or "function"}
        case {"name": str()}:
            function = {key: value[key] for key in value if key not in ("id", "type")}
            if schema := function.pop("input_schema", None):  # Anthropic's name
                function["parameters"] = schema
            return {"id": value.get("id"), "type": "function", "function": function}
    return value


@lru_cache(maxsize=256)
def _normalize_role(role: str) -> str:
    name = unicodedata.normalize("NFKC", role).strip(" .:").lower().replace("-", "_")
    return _ROLES.get(name, unicodedata.normalize("NFC", role))


def _parse_exchange(turn: Any) -> tuple[Any, Any]:
    if isinstance(turn, list | tuple) and len(turn) == 2:
        return turn[0], turn[1]
    for prompt_key, response_key in _EXCHANGE_KEYS if isinstance(turn, dict) else ():
        if turn.get(prompt_key) is not None:
            return turn[prompt_key], turn.get(response_key)
    raise ValueError('a message needs a "role" and a "content", or a "from" and a "value"')


def _split_tool_parts(raw: Message) -> list[Message]:
    """Convert Anthropic's `tool_use` parts to calls, and its `tool_result` parts to messages."""
    if not isinstance(raw.get("content"), list):
        return [raw]
    results, calls, others = [], [], []
    for part in raw["content"]:
        match part:
            case {"type": "tool_use", "name": str(name)}:
                calls.append({"id": part.get("id"), "name": name, "arguments": part.get("input")})
            case {"type": "tool_result"}:
                result = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
                results.append({"role": "tool", **result})
            case _:
                others.append(part)
    message = raw | {"content": others} | ({"tool_calls": calls} if calls else {})
    return [*results, message] if others or calls or not results else results


def _append_message(messages: list[Message], raw: Message) -> None:
    message = _parse_message(raw)
    if message["role"] == _CALL_ROLE:
        message["role"] = "assistant"
        with suppress(ValueError):  # a call that is not JSON remains the message's text
            calls = [*map(_parse_tool_call, parse_objects(message, "content"))]
            if messages and messages[-1]["role"] == "assistant":
                message = messages.pop()
            else:
                message["content"] = ""
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    messages.append(message)


def _parse_message(raw: Message) -> Message:
    role = get_role(raw)
    content = next((raw[key] for key in _CONTENT_KEYS if raw.get(key) is not None), None)
    if isinstance(content, str) and len(raw) == 2:
        return {"role": role, "content": format_text(content)}
    others = canonicalize_json({key: raw[key] for key in raw if key not in _PARSED_KEYS})
    text, reasoning = _parse_content(raw.get("refusal") if content is None else content, role)
    message = {"role": role, "content": format_text(text), **others}
    if reasoning := next((raw[key] for key in REASONING_KEYS if raw.get(key)), reasoning):
        if not isinstance(reasoning, str):
            raise ValueError("a message's reasoning must be a string")
        message[REASONING_KEY] = format_text(reasoning)
    if calls := parse_objects(raw, "tool_calls") + parse_objects(raw, "function_call"):
        message["tool_calls"] = [*map(_parse_tool_call, calls)]
    unread_keys = [
        key
        for key, value in others.items()
        if key not in _IDENTIFIER_KEYS and isinstance(value, str | list) and value
    ]
    if content is None and unread_keys and not count_message_characters(message):
        raise ValueError(f'a message needs a "content", and its keys are {[*raw]}')
    return message


def _parse_content(content: Any, role: str) -> tuple[str, str]:
    """Return a message's text, and the reasoning that its content parts hold."""
    if isinstance(content, str):
        return content, ""
    if is_missing(content):
        return "", ""
    text, reasoning = [], []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "thinking" | "reasoning", "thinking": str(value)}:
                reasoning.append(value)
            case {"type": "thinking" | "reasoning", "text": str(value)}:
                reasoning.append(value)
            case {"type": "text" | "input_text" | "output_text", "text": str(value)}:
                text.append(value)
            case _ if role in (*TOOL_ROLES, _CALL_ROLE) or not isinstance(part, dict | list | str):
                return format_text(content), ""  # a tool's result may be any JSON value
            case str(value) | {"text": str(value)} | {"type": "refusal", "refusal": str(value)}:
                text.append(value)
            case _:
                part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise ValueError(f"a message has a part of type {part_type!r}, which is not text")
    return "".join(text), "".join(reasoning)


def _parse_tool_call(raw: Any) -> dict[str, Any]:
    """Decode `arguments`: OpenAI's API gives a JSON string, and most templates expect an object."""
    if not isinstance(raw, dict):
        raise ValueError('each of "tool_calls" must be a JSON object')
    call = canonicalize_json(wrap_function(raw))
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            with suppress(ValueError):  # a model may have generated invalid JSON
                function["arguments"] = canonicalize_json(json.loads(arguments or "{}"))
    return call
