"""A config as the converter expects it.

The converter reads the settings of each family's released config.json. transformers renames some,
derives others, and drops those that its code fixes, so a model that it has saved lacks them.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from transformers import PreTrainedConfig

from menobit.targets.gguf.families import get_head_dim

type Hparams = dict[str, Any]  # a value of `...` removes the setting

_OLDER_ROPE_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_EXPERT_SETTINGS = (
    "num_experts_per_tok", "n_routed_experts", "num_local_experts", "n_group", "topk_group",
)  # fmt: skip
_SIGMOID_ROUTERS = {
    "deepseek_v3", "deepseek_v32", "dots1", "dots3_note_text", "exaone_moe", "flint",
    "glm4_moe_lite", "glm_moe_dsa", "hy_v4", "kimi_linear", "mimo_v2_flash", "minimax_m2",
    "sarvam_mla",
}  # fmt: skip


def get_default_hparams(config: PreTrainedConfig, stored: Hparams) -> Hparams:
    """Return the `stored` config.json, and each nested config's settings under older names."""
    legacy_settings: Hparams = {}
    rope = vars(config).get("rope_parameters") or {}
    for setting, names in _OLDER_ROPE_NAMES.items():
        legacy_settings |= dict.fromkeys(names, rope[setting]) if setting in rope else {}
    for alias, name in config.attribute_map.items():
        if isinstance(value := vars(config).get(name), int | float | str):
            legacy_settings[alias] = value
    nested = {
        name: get_default_hparams(value, stored.get(name) or {})
        for name, value in vars(config).items()
        if isinstance(value, PreTrainedConfig)
    }
    return legacy_settings | stored | nested


def get_hparam_overrides(config: PreTrainedConfig, has_mtp: bool) -> Hparams:
    """Return the settings of the language model that describe what transformers computes."""
    overrides: Hparams = {}
    if not has_mtp and vars(config).get("num_nextn_predict_layers"):
        overrides["num_nextn_predict_layers"] = 0
    if mlp_types := getattr(config, "mlp_layer_types", None):
        overrides["first_k_dense_replace"] = len([*takewhile("dense".__eq__, mlp_types)])
    if config.model_type in _SIGMOID_ROUTERS:
        overrides["scoring_func"] = "sigmoid"
    get_family_overrides = _FAMILY_OVERRIDES.get(config.model_type.removesuffix("_text"))
    return overrides | (get_family_overrides(config) if get_family_overrides else {})


def _get_rotary_fraction(config: PreTrainedConfig) -> float:
    return float(config.rope_parameters.get("partial_rotary_factor", 1.0))


def _count_rotary_channels(config: PreTrainedConfig) -> int:
    return int(get_head_dim(config) * _get_rotary_fraction(config))


def _list_full_attention_blocks(config: PreTrainedConfig) -> list[int]:
    return [index for index, kind in enumerate(config.layer_types) if kind == "full_attention"]


def _get_mrope_overrides(config: PreTrainedConfig) -> Hparams:
    """transformers clips its default sections to the rotary channels, and llama.cpp aborts."""
    pair_count, rope = _count_rotary_channels(config) // 2, config.rope_parameters
    if "mrope_section" in rope or pair_count >= 32:
        return {}
    return {"rope_parameters": rope | {"mrope_section": [(pair_count + i) // 3 for i in (2, 1, 0)]}}


def _get_qwen4_overrides(config: PreTrainedConfig) -> Hparams:
    layer_types = [kind.replace("indexed", "full") for kind in config.layer_types]
    overrides = {"layer_types": layer_types, "partial_rotary_factor": _get_rotary_fraction(config)}
    return _get_mrope_overrides(config) | overrides


def _get_hunyuan_overrides(config: PreTrainedConfig) -> Hparams:
    depth, topk = config.num_hidden_layers, config.moe_topk
    return {
        "moe_intermediate_size": [config.intermediate_size] * depth,
        "moe_topk": topk if isinstance(topk, list) else [topk] * depth,
        "num_shared_expert": [1] * depth,
    }


def _get_kimi_overrides(config: PreTrainedConfig) -> Hparams:
    return {
        "linear_attn_config": {
            "full_attn_layers": [index + 1 for index in _list_full_attention_blocks(config)],
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
            "head_dim": config.linear_head_dim,
        }
    }


def _get_mimo_overrides(config: PreTrainedConfig) -> Hparams:
    rope = config.rope_parameters
    return {
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "topk_method": "noaux_tc",
        "rope_parameters": rope
        | {"partial_rotary_factor": rope["full_attention"]["partial_rotary_factor"]},
    }


def _get_nemotron_overrides(config: PreTrainedConfig) -> Hparams:
    """The converter takes any config with `num_experts_per_tok` for a mixture."""
    symbols = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(symbols[kind] for kind in config.layers_block_type)
    removed = dict.fromkeys(() if "E" in pattern else _EXPERT_SETTINGS, ...)
    return {"hybrid_override_pattern": pattern, **removed}


def _get_granite_overrides(config: PreTrainedConfig) -> Hparams:
    layer_types = ["attention" if t == "full_attention" else "mamba" for t in config.layer_types]
    return {"layer_types": layer_types}


_FAMILY_OVERRIDES: dict[str, Callable[[PreTrainedConfig], Hparams]] = {
    "afmoe": lambda _: {"route_norm": True},
    "bamba": lambda config: {"attn_rotary_emb": _count_rotary_channels(config)},
    "cohere2": lambda _: {"rotary_pct": 1.0},
    "falcon": lambda config: {"num_kv_heads": config.num_key_value_heads},
    "falcon_h1": lambda config: {"head_dim": get_head_dim(config)},
    "flint": lambda config: {"no_rope_layer_indices": _list_full_attention_blocks(config)},
    "glm": lambda config: {"rope_ratio": config.rope_parameters["rope_theta"] / 10_000},
    "granitemoehybrid": _get_granite_overrides,
    "hunyuan_v1_moe": _get_hunyuan_overrides,
    "kimi_linear": _get_kimi_overrides,
    "mimo_v2_flash": _get_mimo_overrides,
    "minimax_m2": lambda config: {"rotary_dim": _count_rotary_channels(config)},
    "modernbert": lambda config: {"layer_norm_eps": config.norm_eps},
    "nemotron_h": _get_nemotron_overrides,
    "qwen3_5": _get_mrope_overrides,
    "qwen3_5_moe": _get_mrope_overrides,
    "qwen4_exp": _get_qwen4_overrides,
    "sarvam_mla": lambda config: {"q_lora_rank": config.q_lora_rank or 0},
    "solar_open": lambda config: {"partial_rotary_factor": _get_rotary_fraction(config)},
}
