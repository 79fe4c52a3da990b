"""Metadata for text generation: special tokens, chat templates and sampling defaults."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys
from transformers import PreTrainedTokenizerBase

from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.tokenizer import get_chat_templates
from menobit.targets.gguf.families import UnsupportedError, UnsupportedTokenizerError
from menobit.targets.gguf.header import Metadata

_SAMPLING = {
    "temperature": (Keys.General.SAMPLING_TEMP, np.float32),
    "top_k": (Keys.General.SAMPLING_TOP_K, np.int32),
    "top_p": (Keys.General.SAMPLING_TOP_P, np.float32),
    "min_p": (Keys.General.SAMPLING_MIN_P, np.float32),
    "repetition_penalty": (Keys.General.SAMPLING_PENALTY_REPEAT, np.float32),
}
_SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"
# Settings that GGUF has no key for, each with the value that turns it off.
_UNSUPPORTED_SETTINGS = {
    "num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "sequence_bias": [], "begin_suppress_tokens": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "top_h": None,
    "exponential_decay_length_penalty": None,
}  # fmt: skip
# llama.cpp always stops at these, so they need none of its stop token keys.
_KNOWN_STOP = re.compile(r"<\|(endoftext|end_of_text|eot_id|eom_id|im_end|end)\|>|<end_of_turn>")
_STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
# llama.cpp stops at these too. Its infill prompts contain the last two.
_FIM_KEYS = (Keys.Tokenizer.FIM_PAD_ID, Keys.Tokenizer.FIM_REP_ID, Keys.Tokenizer.FIM_SEP_ID)
_FIM_PREFIX_TOKENS = {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>"}


def get_generation_metadata(
    source: PretrainedModelReader, notes: list[str], existing: Mapping[str, Any]
) -> Metadata:
    """Return what to add to, or replace in, the `existing` metadata, which has the vocabulary."""
    tokenizer, token_count = source.tokenizer, len(existing[Keys.Tokenizer.LIST])
    metadata = _get_stop_metadata(source, token_count, existing)
    if (eos_id := metadata.get(Keys.Tokenizer.EOS_ID, existing.get(Keys.Tokenizer.EOS_ID))) is None:
        raise UnsupportedError("neither its tokenizer nor its config names an end-of-text token")
    prefix_ids = get_added_ids(tokenizer)[0]
    if prefix_ids[1:] and Keys.Tokenizer.EOS_ID not in existing:
        raise UnsupportedTokenizerError(
            f"its tokenizer prepends {len(prefix_ids)} tokens to each text"
        )
    # A converter may force the BOS token, or leave a longer prefix to its chat template.
    if not prefix_ids[1:] and Keys.Tokenizer.ADD_BOS not in existing:
        # Without a BOS token in the file, llama.cpp would use an ordinary token.
        bos_settings = existing.get(Keys.Tokenizer.BOS_ID), tokenizer.bos_token_id
        config_id = getattr(source.config, "bos_token_id", None)
        bos_ids = _get_token_ids(token_count, prefix_ids, *bos_settings, config_id)
        metadata[Keys.Tokenizer.ADD_BOS] = bool(prefix_ids)
        metadata[Keys.Tokenizer.BOS_ID] = bos_ids[0] if bos_ids else eos_id
    for key, name in ((Keys.Tokenizer.UNK_ID, "unk"), (Keys.Tokenizer.PAD_ID, "pad")):
        ids = _get_token_ids(token_count, getattr(tokenizer, f"{name}_token_id"))
        metadata |= {key: ids[0]} if ids and key not in existing else {}
    if not any(key.startswith(Keys.Tokenizer.CHAT_TEMPLATE) for key in existing):
        metadata |= _get_chat_metadata(tokenizer)
    decoding = _get_decoding_metadata(source, notes)
    if _SUPPRESS_TOKENS in existing:  # the converter adds its own for some families
        decoding.pop(_SUPPRESS_TOKENS, None)
    return metadata | decoding


def _get_token_ids(token_count: int, *settings: int | list[int] | None) -> list[int]:
    """Return the ids below `token_count` in these settings, in order and each once."""
    ids = [i for ids in settings for i in (ids if isinstance(ids, list) else [ids])]
    return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < token_count]


def _split_stop_strings(source: PretrainedModelReader) -> tuple[list[int], list[str]]:
    """Return the ids of the `stop_strings` that are added tokens, and the other strings."""
    strings = source.generation_config.stop_strings or []
    strings = [strings] if isinstance(strings, str) else strings
    added = source.tokenizer.get_added_vocab()
    return [added[s] for s in strings if s in added], [s for s in strings if s not in added]


def _get_stop_metadata(
    source: PretrainedModelReader, token_count: int, existing: Mapping[str, Any]
) -> Metadata:
    """Assign a key to each stop token that the `existing` metadata does not have yet."""
    tokenizer = source.tokenizer
    stop_ids = _get_token_ids(
        token_count,
        tokenizer.eos_token_id,
        source.generation_config.eos_token_id,
        getattr(source.config, "eos_token_id", None),  # Qwen3-VL's text config has none
        _split_stop_strings(source)[0],
    )
    has_infill = not _FIM_PREFIX_TOKENS.isdisjoint(tokenizer.get_added_vocab())
    keys = (*_STOP_KEYS, *_FIM_KEYS[: 1 if has_infill else None])
    free_keys = [key for key in keys if key not in existing]
    needs_eos = Keys.Tokenizer.EOS_ID in free_keys
    unassigned = [
        token_id
        for index, token_id in enumerate(stop_ids)
        if token_id not in (existing.get(key) for key in keys)
        if (needs_eos and index == 0)
        or not _KNOWN_STOP.fullmatch(str(tokenizer.convert_ids_to_tokens(token_id)))
    ]
    if excess := unassigned[len(free_keys) :]:
        tokens = ", ".join(map(str, tokenizer.convert_ids_to_tokens(excess)))
        raise UnsupportedError(
            f"GGUF has {len(keys)} keys for stop tokens, and generation would not stop at "
            f"{tokens}. Shorten eos_token_id in generation_config.json, in a local copy"
        )
    return dict(zip(free_keys, unassigned, strict=False))


def get_added_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the ids added before and after a text, by probing, since settings can be stale."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    text_indices = [i for i, is_added in enumerate(encoded.special_tokens_mask) if not is_added]
    return encoded.input_ids[: text_indices[0]], encoded.input_ids[text_indices[-1] + 1 :]


def _get_chat_metadata(tokenizer: PreTrainedTokenizerBase) -> Metadata:
    templates = get_chat_templates(tokenizer)
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): templates[name] for name in sorted(templates)}
    metadata: Metadata = {}
    if default := named.pop("default", None):
        metadata[Keys.Tokenizer.CHAT_TEMPLATE] = default
    if named:
        metadata[Keys.Tokenizer.CHAT_TEMPLATES] = list(named)
    return metadata | {Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=n): t for n, t in named.items()}


def _get_decoding_metadata(source: PretrainedModelReader, notes: list[str]) -> Metadata:
    config = source.generation_config
    # add_eos_token is for training. llama-completion aborts on it, and it would end each prompt.
    metadata: Metadata = {Keys.Tokenizer.ADD_EOS: False}
    if get_added_ids(source.tokenizer)[1]:
        notes.append(
            "The tokenizer appends a token to each text, as add_eos_token does for training. The "
            "file does not, so that llama.cpp continues a prompt."
        )
    for setting, (key, number_type) in _SAMPLING.items():
        if (value := getattr(config, setting)) is not None:
            metadata[key] = number_type(value)
    if config.do_sample is False:  # transformers then ignores the temperature
        metadata[Keys.General.SAMPLING_TEMP] = np.float32(0)
    bad_words = config.bad_words_ids or []
    single_ids = [ids[0] for ids in bad_words if len(ids) == 1]
    token_count = source.shapes[source.embedding][0]
    suppressed = _get_token_ids(token_count, config.suppress_tokens, single_ids)
    # transformers never bans a stop token through bad_words_ids.
    stop_ids = {*_get_token_ids(token_count, config.eos_token_id)}.intersection(single_ids)
    if suppressed := [i for i in suppressed if i not in stop_ids]:
        metadata[_SUPPRESS_TOKENS] = np.array(suppressed, np.int32)
    unsupported = {
        setting: value
        for setting, disabled in _UNSUPPORTED_SETTINGS.items()
        if (value := getattr(config, setting, None)) not in (None, disabled)
    }
    if sequences := [ids for ids in bad_words if len(ids) > 1]:
        unsupported["bad_words_ids"] = sequences
    if stop_strings := _split_stop_strings(source)[1]:
        unsupported["stop_strings"] = stop_strings
    if unsupported:
        listed = ", ".join(f"{setting}={value!r:.60}" for setting, value in unsupported.items())
        notes.append(f"GGUF has no key for these generation settings of the model: {listed}.")
    return metadata
