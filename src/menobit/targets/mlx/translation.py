"""The settings that mlx-lm needs in order to compute what a transformers config describes.

mlx-lm reads each setting under the name that the original checkpoints used, and silently applies a
default of its own to one that is missing. transformers 5 renames many of them, replaces periods
with a list of layer types, and has others only as constants in its model classes.
"""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedConfig

type ConfigDict = dict[str, Any]

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# The types in which mlx-lm ignores `rope_parameters`, by the `rope_theta` that it then assumes.
_DEFAULT_ROPE_THETA = {
    1e4: """afmoe deepseek_v2 deepseek_v3 gemma gemma2 glm hunyuan_v1_dense internlm3 iquestcoder
        llama mistral nemotron olmo2 olmoe phi phi3 phimoe seed_oss smollm3""",
    5e4: "cohere2",
    1e5: "starcoder2",
    1.5e5: "gpt_oss",
    1e6: "gemma3_text glm4_moe_lite mixtral qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text",
    8e6: "cohere",
}


def derive_settings(config: PreTrainedConfig) -> ConfigDict:
    """Return the settings that mlx-lm needs beside those of a language model's `config`."""
    stored = config.to_dict()
    settings = {
        alias: stored[name] for alias, name in config.attribute_map.items() if name in stored
    }
    settings["tie_word_embeddings"] = bool(stored.get("tie_word_embeddings"))
    if rope := get_rope(stored, FULL_ATTENTION):
        settings |= _flatten_rope(rope)
    derive = _DERIVED_SETTINGS.get(config.model_type)
    return settings | (derive(stored | settings) if derive else {})


def find_rope_mismatch(config: PreTrainedConfig, stored: Mapping[str, Any]) -> str | None:
    """Return how the RoPE that mlx-lm reads from `stored` differs from that of `config`, or None.

    `mlx_lm.convert` causes this for a config that transformers 5 saved.
    """
    expected = derive_settings(config)
    defaults = (v for v, types in _DEFAULT_ROPE_THETA.items() if config.model_type in types.split())
    default = next(defaults, None)
    theta, expected_theta = stored.get("rope_theta") or default, expected.get("rope_theta")
    if theta and expected_theta and theta != expected_theta:
        return (
            f"mlx-lm reads rope_theta={theta!r:.30} from it, and the original has {expected_theta}"
        )
    scaling, expected_scaling = (each.get("rope_scaling") or {} for each in (stored, expected))
    if default and expected_scaling and not scaling:
        return "it lacks rope_scaling, so mlx-lm omits the original's RoPE scaling"
    expected_factor = expected_scaling.get("factor", 1.0)
    if (factor := scaling.get("factor")) not in (None, expected_factor):
        return f"its rope_scaling has factor={factor!r:.30}, and the original's {expected_factor}"
    return None


def get_rope(stored: Mapping[str, Any], layer_type: str) -> ConfigDict:
    """Return a layer type's `rope_parameters`, which most models share between all layers."""
    rope = stored.get("rope_parameters") or {}
    return dict(rope if "rope_theta" in rope else rope.get(layer_type) or {})


def get_full_attention_period(stored: Mapping[str, Any]) -> int:
    """Return n if every nth layer has full attention, judging by the first that does."""
    return [*stored["layer_types"], FULL_ATTENTION].index(FULL_ATTENTION) + 1


def get_head_dim(stored: Mapping[str, Any]) -> int:
    return int(stored.get("head_dim") or stored["hidden_size"] // stored["num_attention_heads"])


def _flatten_rope(rope: Mapping[str, Any]) -> ConfigDict:
    rope_type = rope.get("rope_type", "default")
    scaling = {name: value for name, value in rope.items() if value is not None}
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope_type == "default" else scaling | {"type": rope_type},
    } | {name: rope[name] for name in ("partial_rotary_factor",) if name in rope}


def _derive_head_dim(stored: ConfigDict) -> ConfigDict:
    return {"head_dim": get_head_dim(stored)}


def _derive_router(stored: ConfigDict) -> ConfigDict:
    if layer_types := stored.get("mlp_layer_types"):
        return _ROUTER | {"first_k_dense_replace": layer_types.count("dense")}
    return dict(_ROUTER)


def _derive_glm4_moe(stored: ConfigDict) -> ConfigDict:
    factor = stored.get("partial_rotary_factor", 1.0)
    return _ROUTER | _derive_head_dim(stored) | {"partial_rotary_factor": factor}


def _derive_exaone4(stored: ConfigDict) -> ConfigDict:
    pattern = "L" * (get_full_attention_period(stored) - 1) + "G"
    is_hybrid = SLIDING_ATTENTION in stored["layer_types"]
    return _derive_head_dim(stored) | {"sliding_window_pattern": pattern if is_hybrid else None}


def _derive_gemma3(stored: ConfigDict) -> ConfigDict:
    return {
        "rope_local_base_freq": get_rope(stored, SLIDING_ATTENTION).get("rope_theta", 1e4),
        "sliding_window_pattern": get_full_attention_period(stored),
    }


def _derive_gemma4(stored: ConfigDict) -> ConfigDict:
    overrides: ConfigDict = next(iter((stored.get("per_layer_config") or {}).values()), {})
    return {
        "global_head_dim": overrides.get("head_dim", stored["head_dim"]),
        "num_global_key_value_heads": overrides.get("num_key_value_heads"),
        "hidden_size_per_layer_input": stored.get("hidden_size_per_layer_input", 0),
    }


def _derive_granite_hybrid(stored: ConfigDict) -> ConfigDict:
    layer_types = ["attention" if t == FULL_ATTENTION else "mamba" for t in stored["layer_types"]]
    has_rope = stored["position_embedding_type"] == "rope"
    return {"layer_types": layer_types, "position_embedding_type": "rope" if has_rope else "nope"}


def _derive_gated_delta_net(stored: ConfigDict) -> ConfigDict:
    return {
        "full_attention_interval": get_full_attention_period(stored),
        "norm_topk_prob": stored.get("norm_topk_prob", True),
    }


_DERIVED_SETTINGS: dict[str, Callable[[ConfigDict], ConfigDict]] = {
    "apertus": lambda _: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere2": lambda s: {"sliding_window_pattern": get_full_attention_period(s)},
    "deepseek_v3": _derive_router,
    "exaone4": _derive_exaone4,
    "exaone_moe": lambda s: (
        _derive_head_dim(s) | {"is_moe_layer": [t == "sparse" for t in s["mlp_layer_types"]]}
    ),
    "gemma3_text": _derive_gemma3,
    "gemma4_text": _derive_gemma4,
    "gemma4_unified_text": _derive_gemma4,
    "glm4_moe": _derive_glm4_moe,
    "glm4_moe_lite": _derive_router,
    "gpt2": lambda s: {"n_ctx": s["n_positions"]},
    "gpt_bigcode": lambda s: {"n_inner": s["n_inner"] or 4 * s["n_embd"]},
    "gpt_neox": lambda s: {
        "rotary_emb_base": s["rope_theta"],
        "rotary_pct": s["partial_rotary_factor"],
    },
    "granitemoehybrid": _derive_granite_hybrid,
    "lfm2": lambda s: {
        "block_dim": s["hidden_size"],
        "block_ff_dim": s["intermediate_size"],
        "full_attn_idxs": [i for i, t in enumerate(s["layer_types"]) if t == FULL_ATTENTION],
    },
    "longcat_flash": lambda _: {
        "attention_method": "MLA",
        "mla_scale_kv_lora": True,
        "mla_scale_q_lora": True,
        "zero_expert_type": "identity",
    },
    "mamba2": lambda s: {"intermediate_size": s["num_heads"] * s["head_dim"]},
    "minimax_m2": lambda s: {
        "rotary_dim": int(get_head_dim(s) * s.get("partial_rotary_factor", 1.0)),
        "shared_intermediate_size": 0,
    },
    "qwen3_5_moe_text": _derive_gated_delta_net,
    "qwen3_5_text": _derive_gated_delta_net,
    "qwen3_moe": _derive_head_dim,
    "qwen3_next": _derive_gated_delta_net,
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "solar_open": lambda s: (
        _derive_glm4_moe(s)
        | {"first_k_dense_replace": 0, "intermediate_size": s["moe_intermediate_size"]}
    ),
}
