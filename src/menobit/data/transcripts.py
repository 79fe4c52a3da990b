"""Chats that are stored as one string, with speaker labels or in a chat template's markup."""

import re
from itertools import batched
from typing import Any

from menobit.data.messages import Message

_ROLES = {
    **dict.fromkeys(("Human", "USER"), "user"),
    **dict.fromkeys(("Assistant", "ASSISTANT"), "assistant"),
    "FUNCTION RESPONSE": "tool",
}
_TRANSCRIPT_START = re.compile(r"\s*(Human|USER):")
_SPEAKER_LABEL = re.compile(rf"\n\n({'|'.join(_ROLES)}):")
_TEMPLATE_START = re.compile(
    r"\s*+(<s>|<bos>)?\s*+(<[|\uff5c][\w\u2581]+[|\uff5c]>|\[INST\]|<start_of_turn>)"
)


def parse_transcript(value: Any) -> list[Message]:
    """Split the format of hh-rlhf and Glaive into messages. Any other `value` gives none."""
    if not (isinstance(value, str) and _TRANSCRIPT_START.match(value)):
        return []
    parts = _SPEAKER_LABEL.split("\n\n" + value.lstrip().replace("\r\n", "\n"))[1:]
    messages = [
        {"role": _ROLES[label], "content": content.strip().removesuffix("<|endoftext|>").rstrip()}
        for label, content in batched(parts, 2, strict=True)
    ]
    return messages if len(messages) > 1 else []


def has_template_markup(value: Any) -> bool:
    """Whether `value` starts with a control token, so that a chat template has rendered it."""
    return isinstance(value, str) and bool(_TEMPLATE_START.match(value))
