"""Mistral's tekken tokenizer, whose tokenizer.json was often published with Llama 3's pattern.

The models were trained with the pattern of tekken.json, which llama.cpp's converter also selects.
"""

import json
from pathlib import Path

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from menobit.models.loading.split_patterns import LLAMA3_PATTERN, TEKKEN_PATTERN, escape_newlines

_CONTROL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
_LLAMA3_BOS_ID = 128_000


def repair_tekken_pattern(tokenizer: PreTrainedTokenizerBase, directory: Path) -> None:
    """Give a tekken vocabulary its own split pattern, in place. Leave any other unchanged."""
    steps = getattr(getattr(tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
    if not isinstance(steps, pre_tokenizers.Sequence):
        return
    match json.loads(steps.__getstate__())["pretokenizers"]:
        case [{"pattern": {"Regex": str(pattern)}}, *_]:
            is_llama3_pattern = escape_newlines(pattern) == LLAMA3_PATTERN
            if is_llama3_pattern and _has_tekken_vocabulary(tokenizer, directory):
                steps[0] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
                tokenizer.backend_tokenizer.fix_mistral_regex = True


def get_repair_state(tokenizer: PreTrainedTokenizerBase) -> bool | None:
    """Return whether the pattern was repaired, here or by transformers' `fix_mistral_regex`.

    It is None unless transformers offers that: for a large vocabulary of a Mistral architecture.
    """
    return getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None)


def _has_tekken_vocabulary(tokenizer: PreTrainedTokenizerBase, directory: Path) -> bool:
    if get_repair_state(tokenizer) is not None and tokenizer.bos_token_id != _LLAMA3_BOS_ID:
        return True
    first_tokens = tokenizer.convert_ids_to_tokens([*range(len(_CONTROL_TOKENS))])
    return first_tokens == _CONTROL_TOKENS or (directory / "tekken.json").is_file()
