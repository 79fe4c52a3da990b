"""The prompts from which a model generates its sample answers."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from menobit.data.batching import TokenIds
from menobit.data.chats import create_user_chat
from menobit.data.tokenization import ChatTemplateError, TextEncoder
from menobit.models.loading.reader import PretrainedModelReader

ANSWERS, THINKING, TOOL_CALL = "answers", "thinking", "tool call"

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Granite's template reads the second
_THINKING_QUESTION = "A train covers 120 km in 90 minutes. What is its speed in km/h?"
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that counts the vowels in a string.",
    _THINKING_QUESTION,
    "Donne-moi trois conseils pour mieux dormir.",
)
_PROSE_PREFIX = "The first lighthouse on the island was built"
_CODE_PREFIX = "def binary_search(items, target):"
_TOOL_QUESTION = "Look up the weather in Lisbon for the next 3 days."
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_forecast",
        "description": "Get a weather forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name."},
                "days": {"type": "integer", "description": "How many."},
            },
            "required": ["city", "days"],
        },
    },
}


class Prompt(NamedTuple):
    text: str
    kind: str  # ANSWERS, THINKING or TOOL_CALL
    ids: TokenIds


def encode_prompts(source: PretrainedModelReader, with_tool_call: bool) -> list[Prompt]:
    """Return six prompts, which is the largest batch of the decoding kernel.

    If the chat template has a switch for thinking, that is on for one question only. If it reads
    `tools` and `with_tool_call`, a request for a tool call replaces the prose prefix.
    """
    encoder = TextEncoder.from_source(source)

    def create_prompt(text: str, kind: str, rendered: str) -> Prompt:
        return Prompt(text, kind, encoder.bos_ids + encoder.encode(rendered))

    prompts = []
    for text in _QUESTIONS:
        rendered, kind = _render_question(encoder, text, False), ANSWERS
        if text == _THINKING_QUESTION:
            direct, rendered = rendered, _render_question(encoder, text, True)
            kind = ANSWERS if rendered == direct else THINKING
        prompts.append(create_prompt(text, kind, rendered))
    fifth = create_prompt(_PROSE_PREFIX, ANSWERS, _PROSE_PREFIX)
    if with_tool_call and source.tokenizer.chat_template:
        variables = {"tools": [_TOOL], **dict.fromkeys(_THINKING_SWITCHES, False)}
        chat = replace(create_user_chat(_TOOL_QUESTION), variables=variables)
        with suppress(ChatTemplateError):
            rendered, inlined_fields = encoder.render_chat(chat, True, strict=True)
            fifth = fifth if inlined_fields else create_prompt(_TOOL_QUESTION, TOOL_CALL, rendered)
    return [*prompts, fifth, create_prompt(_CODE_PREFIX, ANSWERS, _CODE_PREFIX)]


def _render_question(encoder: TextEncoder, text: str, enable_thinking: bool) -> str:
    variables = dict.fromkeys(_THINKING_SWITCHES, enable_thinking)
    chat = replace(create_user_chat(text), variables=variables)
    return encoder.render_chat(chat, add_generation_prompt=True).text
