"""A model's sizes and attention settings, under llama.cpp's keys."""

import numpy as np
from gguf import Keys
from transformers import PreTrainedConfig

from menobit.targets.gguf.families import Family, UnsupportedError, get_head_dim
from menobit.targets.gguf.header import Metadata


def get_hyperparameters(config: PreTrainedConfig, family: Family, notes: list[str]) -> Metadata:
    """Return metadata whose keys still contain `{arch}`, and append any warnings to `notes`."""
    _check_heads(config, family)
    metadata: Metadata = {
        Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        Keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        Keys.Attention.HEAD_COUNT: config.num_attention_heads,
    }
    if family.name == "gpt2":
        return metadata | {
            Keys.LLM.FEED_FORWARD_LENGTH: config.n_inner or 4 * config.hidden_size,
            Keys.Attention.LAYERNORM_EPS: float(config.layer_norm_epsilon),
        }
    metadata |= {
        Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
        Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        Keys.Attention.KEY_LENGTH: get_head_dim(config),
        Keys.Attention.VALUE_LENGTH: get_head_dim(config),
    }
    if family.expert_width_setting:
        metadata |= {
            Keys.LLM.EXPERT_COUNT: config.num_experts,
            Keys.LLM.EXPERT_USED_COUNT: config.num_experts_per_tok,
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: getattr(config, family.expert_width_setting),
        }
    for setting in family.soft_caps:
        if cap := getattr(config, setting):
            metadata[f"{{arch}}.{setting}"] = float(cap)  # GGUF uses transformers' name
        elif family.requires_soft_caps:
            raise UnsupportedError(f"{setting} is disabled, but {family.name} always applies it")
    return metadata | _get_window_metadata(config, family, notes)


def _check_heads(config: PreTrainedConfig, family: Family) -> None:
    head_dim, default_dim = get_head_dim(config), config.hidden_size // config.num_attention_heads
    if family.heads_fill_width and head_dim != default_dim:
        raise UnsupportedError(f"head_dim={head_dim}, but {family.name} needs {default_dim}")
    if family.depth_of_27b:
        assumed = default_dim if config.num_hidden_layers == family.depth_of_27b else head_dim
        if (scalar := config.query_pre_attn_scalar) != assumed:
            raise UnsupportedError(f"query_pre_attn_scalar={scalar}, but it would use {assumed}")


def _get_window_metadata(config: PreTrainedConfig, family: Family, notes: list[str]) -> Metadata:
    # A Llama config may set sliding_window, which the model ignores.
    window = getattr(config, "sliding_window", None) if family.name != "llama" else None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if unknown := set(layer_types) - {"sliding_attention", "full_attention"}:
        raise UnsupportedError(f"layer_types contains {min(unknown)!r}")
    is_sliding = [layer_type == "sliding_attention" for layer_type in layer_types]
    if period := family.window_period:
        if not window:
            raise UnsupportedError(f"sliding_window={window}, but {family.name} needs one")
        metadata: Metadata = {Keys.Attention.SLIDING_WINDOW: window}
        if is_sliding != [(layer + 1) % period > 0 for layer in range(len(is_sliding))]:
            metadata[Keys.Attention.SLIDING_WINDOW_PATTERN] = np.array(is_sliding)
        return metadata
    notes += list_window_notes(config, window, family.name) if any(is_sliding) else []
    # This matches the converter. llama.cpp reads this key for Phi-3, and then disables the window.
    return {Keys.Attention.SLIDING_WINDOW: window} if window and family.name == "phi3" else {}


def list_window_notes(config: PreTrainedConfig, window: int | None, family: str) -> list[str]:
    """Describe a sliding `window` that llama.cpp does not apply, if it is within the context."""
    context_length = getattr(config, "max_position_embeddings", 0)
    if not window or window >= context_length:
        return []
    return [
        f"llama.cpp has no sliding window for {family}. The file declares the model's context of "
        f"{context_length:,} tokens, as llama.cpp's converter does. It agrees with the original up "
        f"to sliding_window={window:,} tokens, and past that attends to every earlier token."
    ]
