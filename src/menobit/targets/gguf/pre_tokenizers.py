"""Matches a tokenizer's normalizer and pre-tokenizer to those that llama.cpp has built in."""

import json
from collections.abc import Iterator
from typing import Any

from menobit.models.loading.split_patterns import (
    DIGIT_PATTERN,
    GPT2_PATTERN,
    GPT4O_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    TEKKEN_PATTERN,
    escape_newlines,
)
from menobit.targets.gguf.families import UnsupportedTokenizerError

type Step = dict[str, Any]  # a normalizer or pre-tokenizer, as in tokenizer.json

# By the split patterns, in order, and by `ignore_merges`.
_PRE_TOKENIZER_NAMES = {
    ((GPT2_PATTERN,), False): "gpt-2",
    ((DIGIT_PATTERN, GPT2_PATTERN), False): "smollm",
    ((QWEN2_PATTERN,), False): "qwen2",
    ((LLAMA3_PATTERN,), True): "llama-bpe",
    ((LLAMA3_PATTERN,), False): "dbrx",
    ((TEKKEN_PATTERN,), True): "tekken",
    ((GPT4O_PATTERN,), False): "gpt-4o",
}


def is_byte_level(tokenizer: Step) -> bool:
    return any(step["type"] == "ByteLevel" for step in _flatten_steps(tokenizer["pre_tokenizer"]))


def get_pre_tokenizer_name(tokenizer: Step) -> str:
    """Return the value of `tokenizer.ggml.pre` for a byte-level tokenizer."""
    for step in _flatten_steps(tokenizer["normalizer"]):
        # llama.cpp skips NFC, but nearly all text is in that form already.
        if step["type"] != "NFC":
            raise _create_step_error(step)
    steps = _flatten_steps(tokenizer["pre_tokenizer"])
    patterns = tuple(filter(None, map(_get_split_pattern, steps)))
    ignore_merges = tokenizer["model"].get("ignore_merges", False)
    if (patterns, ignore_merges) not in _PRE_TOKENIZER_NAMES:
        raise UnsupportedTokenizerError(
            f"it has no pre-tokenizer that splits on {' then '.join(patterns) or 'nothing'} "
            f"with ignore_merges={ignore_merges}"
        )
    return _PRE_TOKENIZER_NAMES[patterns, ignore_merges]


def check_sentencepiece_steps(tokenizer: Step) -> None:
    """For SentencePiece, llama.cpp marks the spaces and merges over the whole text."""
    marks_spaces = False
    for step in _flatten_steps(tokenizer["normalizer"], tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "split": False}:
                marks_spaces = True
            case {"type": "Prepend", "prepend": "▁"}:
                pass
            case {"type": "Replace", "pattern": {"Regex": r"\A▁"}, "content": "▁▁"}:
                pass  # The same prefix, for a text that starts with a space.
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # No space is left to split on.
            case _:
                raise _create_step_error(step)
    if not marks_spaces or tokenizer["model"].get("ignore_merges"):
        raise UnsupportedTokenizerError(
            "its tokenizer is neither byte-level BPE nor SentencePiece BPE"
        )


def _get_split_pattern(step: Step) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2_PATTERN if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return DIGIT_PATTERN
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _is_isolating(step, pattern):
            return escape_newlines(pattern)
    raise _create_step_error(step)


def _is_isolating(split: Step, pattern: str) -> bool:
    # Keeping only the matches is equivalent if the pattern matches all text.
    keeps_matches = split["behavior"] == "Removed" and split["invert"]
    return split["behavior"] == "Isolated" or (keeps_matches and pattern.endswith(r"|\s+"))


def _flatten_steps(*steps: Step | None) -> Iterator[Step]:
    for step in filter(None, steps):
        if step["type"] == "Sequence":
            yield from _flatten_steps(*step.get("normalizers") or step.get("pretokenizers") or [])
        else:
            yield step


def _create_step_error(step: Step) -> UnsupportedTokenizerError:
    return UnsupportedTokenizerError(
        f"its tokenizer has a step {json.dumps(step, ensure_ascii=False):.200}"
    )
