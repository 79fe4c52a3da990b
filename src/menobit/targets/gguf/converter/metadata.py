"""The converter's metadata, with menobit's corrections and vocabulary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import Keys
from transformers import PreTrainedConfig

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import MismatchError
from menobit.targets.gguf.converter.conversion import Conversion
from menobit.targets.gguf.converter.tasks import check_any_vocabulary
from menobit.targets.gguf.families import UnsupportedError
from menobit.targets.gguf.header import Entries, Metadata, Value, encode_entries
from menobit.targets.gguf.hyperparameters import list_window_notes
from menobit.targets.gguf.vocabulary import get_vocabulary_metadata


def create_model_entries(
    source: PretrainedModelReader, conversion: Conversion, notes: list[str]
) -> tuple[Entries, Mapping[str, Any]]:
    """Return the entries, and the decoded values of at least the vocabulary's.

    That is the converter's if it recognized the tokenizer, and from menobit's rules if not. For a
    tokenizer that is not byte-level BPE, the converter's rules for the family come first.
    """
    entries, existing = conversion.entries, conversion.header.metadata
    problem = conversion.vocabulary_error or _find_vocabulary_mismatch(source, conversion)
    if problem or not conversion.is_tokenizer_recognized:
        token_count = conversion.expressions["token_embd.weight"].shape[0]
        try:
            vocabulary = get_vocabulary_metadata(source, token_count)
        except UnsupportedError as error:
            if problem:
                model_type = source.config.model_type
                reason = f"{error.feature}, and the converter for {model_type!r} fails ({problem})"
                raise UnsupportedError(reason) from error
        else:
            if problem or Keys.Tokenizer.PRE in vocabulary:
                entries = {k: v for k, v in entries.items() if not k.startswith("tokenizer.")}
                entries, existing = entries | encode_entries(vocabulary), vocabulary
    corrections = _get_size_corrections(source.config, conversion)
    corrections |= _get_window_corrections(source.config, conversion, notes)
    architecture = conversion.header.architecture
    entries |= encode_entries({k.format(arch=architecture): v for k, v in corrections.items()})
    return entries, existing


def _get_size_corrections(config: PreTrainedConfig, conversion: Conversion) -> Metadata:
    """Return the settings for which the converter assumes the values of the family's release."""
    settings, header, corrections = vars(config), conversion.header, dict[str, Value]()
    theta = (settings.get("rope_parameters") or {}).get("rope_theta")
    if theta and header.get_setting(Keys.Rope.FREQ_BASE) is None:
        corrections[Keys.Rope.FREQ_BASE] = float(theta)
    epsilon = settings.get("rms_norm_eps")
    if epsilon and header.get_setting(Keys.Attention.LAYERNORM_RMS_EPS):
        corrections[Keys.Attention.LAYERNORM_RMS_EPS] = float(epsilon)
    if config.model_type == "phi":
        corrections[Keys.LLM.FEED_FORWARD_LENGTH] = config.intermediate_size
        corrections[Keys.Attention.HEAD_COUNT_KV] = config.num_key_value_heads
    if config.model_type == "falcon":
        corrections[Keys.LLM.FEED_FORWARD_LENGTH] = config.ffn_hidden_size
    return corrections


def _get_window_corrections(
    config: PreTrainedConfig, conversion: Conversion, notes: list[str]
) -> Metadata:
    """State which blocks have a sliding window, where llama.cpp would assume the release's."""
    header, layer_types = conversion.header, vars(config).get("layer_types")
    if not header.get_setting(Keys.Attention.SLIDING_WINDOW):
        if not layer_types or "sliding_attention" in layer_types:
            notes += list_window_notes(
                config, vars(config).get("sliding_window"), header.architecture
            )
        return {}
    if layer_types and set(layer_types) == {"full_attention"}:
        return {Keys.Attention.SLIDING_WINDOW: 0}  # llama.cpp aborts on a window that no block has
    is_sliding = [kind == "sliding_attention" for kind in layer_types or ()]
    if not any(is_sliding) or header.get_setting(Keys.Attention.SLIDING_WINDOW_PATTERN):
        return {}
    # Only llama.cpp knows the pattern of multi-token prediction blocks.
    is_complete = len(is_sliding) == header.get_setting(Keys.LLM.BLOCK_COUNT)
    return {Keys.Attention.SLIDING_WINDOW_PATTERN: np.array(is_sliding)} if is_complete else {}


def _find_vocabulary_mismatch(source: PretrainedModelReader, conversion: Conversion) -> str:
    try:
        check_any_vocabulary(conversion.header, source.tokenizer)
    except MismatchError as error:
        return str(error)
    token_count = len(conversion.header.metadata.get(Keys.Tokenizer.LIST, ()))
    row_count = conversion.expressions["token_embd.weight"].shape[0]
    return "" if token_count == row_count else f"{token_count} tokens for {row_count} rows"
