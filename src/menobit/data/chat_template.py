"""Rendering a chat with a tokenizer's template, reproducibly and without losing a field."""

import copy
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from menobit.data.chats import Chat, create_user_chat
from menobit.data.messages import REASONING_KEY, TOOL_ROLES, Message

# transformers' own `strftime_now` reads the clock, and its sandbox accepts no callable from the
# caller. This macro shadows it, and substitutes precomputed values for the directives.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% for segment in format.split('%%') %}"
    "{% set result = namespace(text=segment) %}"
    "{% for directive, value in fixed_date_directives.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}{% endfor %}"
    "{{ result.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)
_FIXED_DATE = datetime(2025, 1, 1, tzinfo=UTC)
_FIXED_DATE_DIRECTIVES = {
    f"%{flag}{letter}": _FIXED_DATE.strftime(f"%{flag}{letter}")
    for flag in ("", "-")
    for letter in "aAbBcCdDeFgGhHIjklmMprRSTuUVwWxXyYzZ"
} | {"%f": "000000"}
_RESERVED_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "fixed_date_directives",
} - {"tools", "documents"}
_MARKER = re.compile(r"menobit(\d+)marker")
_CONTEXT_ROLES = ("system", "developer", *TOOL_ROLES)

type _Renderer = Callable[[Chat], str]


class RenderedChat(NamedTuple):
    text: str
    inlined_fields: list[str]  # ignored by the template, so written into the messages' content


def render_chat(
    tokenizer: PreTrainedTokenizerBase, chat: Chat, add_generation_prompt: bool
) -> RenderedChat:
    """Apply the tokenizer's template. It is a program, so this can raise any exception."""
    if reserved := sorted(_RESERVED_VARIABLES & chat.variables.keys()):
        raise ValueError(f'"chat_template_kwargs" cannot set {", ".join(reserved)}')
    render = _create_renderer(tokenizer, str(tokenizer.chat_template), add_generation_prompt)
    if any("tool_calls" in message for message in chat.messages):
        chat = _adapt_tool_calls(render, chat)
    inlined_fields = []
    for key, inline_field in _FIELD_INLINERS.items():
        stripped = _remove_field(chat, key)
        if stripped != chat and _is_rendered_identically(render, chat, stripped):
            chat = inline_field(chat, key)
            inlined_fields.append(key)
    if omitted := _find_omitted_messages(render, chat):
        messages = [*chat.messages]
        for index in omitted:
            if (role := messages[index]["role"]) in _CONTEXT_ROLES:
                messages[index] = messages[index] | {"role": "user"}
                inlined_fields.append(f"{role} messages")
        chat = Chat(messages, chat.variables)
        if omitted := _find_omitted_messages(render, chat):
            role = messages[omitted[0]]["role"]
            raise ValueError(f"it omits message {omitted[0] + 1}, whose role is {role!r}")
    return RenderedChat(render(chat), inlined_fields)


def render_plain_turns(chat: Chat, add_generation_prompt: bool) -> RenderedChat:
    """Render `chat` as "Role: content" turns, for a model that has no usable template."""
    for key, inline_field in _FIELD_INLINERS.items():
        chat = inline_field(chat, key)
    turns = [f"{message['role'].title()}: {message['content']}" for message in chat.messages]
    return RenderedChat("\n\n".join(turns + ["Assistant:"] * add_generation_prompt), [])


@lru_cache(maxsize=4)
def _create_renderer(
    tokenizer: PreTrainedTokenizerBase, template_key: str, add_generation_prompt: bool
) -> _Renderer:
    """Pass `content` as a string, or as a list of typed parts if the template reads only that.

    `template_key` makes the cache miss when the tokenizer's template is replaced.
    """

    def render_text(chat: Chat) -> str:
        template = tokenizer.get_chat_template(tools=chat.variables.get("tools"))
        return tokenizer.apply_chat_template(
            chat.messages,
            chat_template=_STRFTIME_MACRO + template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            fixed_date_directives=_FIXED_DATE_DIRECTIVES,
            **chat.variables,
        )

    def render_parts(chat: Chat) -> str:
        messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]}
            for message in chat.messages
        ]
        return render_text(Chat(messages, chat.variables))

    for render in (render_text, render_parts):
        with suppress(Exception):  # the template rejects this form
            if not _find_omitted_messages(render, create_user_chat("a")):
                return render
    return render_text


def _adapt_tool_calls(render: _Renderer, chat: Chat) -> Chat:
    """Number the calls if the template rejects their ids: Mistral's needs nine characters."""
    try:
        adapted = _adapt_tool_arguments(render, chat)
        render(adapted)
    except Exception:  # if the cause is another, rendering raises it again
        return _adapt_tool_arguments(render, _number_tool_calls(chat))
    return adapted


def _number_tool_calls(chat: Chat) -> Chat:
    """Give each call an id, and the same to its result, which follows in the same order."""
    numbered, call_numbers, result_numbers = copy.deepcopy(chat), count(), count()
    for message in numbered.messages:
        for call in message.get("tool_calls", ()):
            call["id"] = f"call{next(call_numbers):05}"
        if message["role"] in TOOL_ROLES:
            message["tool_call_id"] = f"call{next(result_numbers):05}"
    return numbered


def _adapt_tool_arguments(render: _Renderer, chat: Chat) -> Chat:
    """Serialize calls' `arguments` for a template that concatenates or prints them as a string."""
    serialized = copy.deepcopy(chat)
    python_reprs = []
    for message in serialized.messages:
        for call in message.get("tool_calls", ()):
            match call.get("function", call):
                case {"arguments": dict(arguments)} as function:
                    function["arguments"] = json.dumps(arguments, ensure_ascii=False)
                    python_reprs.append(repr(arguments))
    if not python_reprs:
        return chat
    try:
        text = render(chat)
    except TypeError:
        return serialized
    return serialized if any(item in text for item in python_reprs if item != "{}") else chat


def _is_rendered_identically(render: _Renderer, chat: Chat, variant: Chat) -> bool:
    text = render(chat)
    try:
        return render(variant) == text
    except Exception:  # the template depends on the difference
        return False


def _find_omitted_messages(render: _Renderer, chat: Chat) -> list[int]:
    """Return the indices of the messages whose content does not reach the rendered text.

    Messages with tool calls are exempt: some formats have no content beside a call.
    """
    marked = {
        index: message | {"content": f"{message['content']} menobit{index}marker"}
        for index, message in enumerate(chat.messages)
        if message["content"].strip() and "tool_calls" not in message
    }
    messages = [marked.get(index, message) for index, message in enumerate(chat.messages)]
    rendered_indices = map(int, _MARKER.findall(render(Chat(messages, chat.variables))))
    return sorted(marked.keys() - rendered_indices)


def _remove_field(chat: Chat, key: str) -> Chat:
    messages = [_remove_key(message, key) for message in chat.messages]
    return Chat(messages, _remove_key(chat.variables, key))


def _remove_key(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def _prepend_reasoning(message: Message) -> str:
    return f"<think>\n{message[REASONING_KEY]}\n</think>\n{message['content']}"


def _append_tool_calls(message: Message) -> str:
    calls = [call.get("function", call) for call in message["tool_calls"]]
    blocks = [_format_block("tool_call", [call]) for call in calls]
    return "\n".join(filter(None, [message["content"], *blocks]))


def _inline_message_field(chat: Chat, key: str, format_content: Callable[[Message], str]) -> Chat:
    messages = [
        message | {"content": format_content(message)} if key in message else message
        for message in chat.messages
    ]
    return _remove_field(Chat(messages, chat.variables), key)


def _inline_variable(chat: Chat, key: str) -> Chat:
    """Prepend variable `key` to the first message: some templates reject a system message."""
    if not chat.variables.get(key):
        return chat
    first, *others = chat.messages
    content = f"{_format_block(key, chat.variables[key])}\n\n{first['content']}"
    return Chat([first | {"content": content}, *others], _remove_key(chat.variables, key))


def _format_block(tag: str, values: list[Any]) -> str:
    lines = [json.dumps(value, ensure_ascii=False) for value in values]
    return "\n".join([f"<{tag}>", *lines, f"</{tag}>"])


_FIELD_INLINERS: dict[str, Callable[[Chat, str], Chat]] = {
    "documents": _inline_variable,
    "tools": _inline_variable,
    "tool_calls": partial(_inline_message_field, format_content=_append_tool_calls),
    REASONING_KEY: partial(_inline_message_field, format_content=_prepend_reasoning),
}
