"""The settings that mlx-lm hard-codes. It ignores other values, mostly with no error.

`benchmarks/mlx_architectures.py --settings` varies the settings of each supported type, and fails
if mlx-lm's logits differ and this module does not report the setting.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from menobit.targets.mlx.translation import (
    FULL_ATTENTION,
    SLIDING_ATTENTION,
    ConfigDict,
    get_full_attention_period,
    get_rope,
)


class Constraint(NamedTuple):
    name: str
    actual: Any
    expected: Any


# Each row has a setting, its value in mlx-lm or a function of the config, and the model types.
_FIXED_SETTINGS: list[tuple[str, Any, str]] = [
    ("add_cross_attention", False, "gpt2 gpt_bigcode"),
    ("attention_bias", False, """afmoe apertus dots1 gemma gemma2 gemma3_text gemma4_text
        gemma4_unified_text laguna mellum muse_glimmer_text nemotron_h qwen3 qwen3_moe
        qwen3_vl_moe_text qwen3_vl_text"""),
    ("attention_bias", True, "gpt_neox gpt_oss phimoe"),
    ("clip_qkv", None, "olmoe"),
    ("decoder_sparse_step", 1, "qwen2_moe"),
    ("final_logit_softcapping", None, "gemma3_text"),
    ("gating", lambda s: "per-head" if s["gating"] == "per-head" else True, "laguna"),
    ("head_dim", lambda s: s["hidden_size"] // s["num_attention_heads"], """apertus cohere cohere2
        exaone gpt_neox granite granitemoe granitemoehybrid helium internlm3 jamba lfm2 lfm2_moe
        mixtral phi phi3 phimoe qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text
        stablelm starcoder2"""),
    ("intermediate_size", lambda s: 4 * s["hidden_size"], "gpt_neox"),
    ("layer_norm_epsilon", 1e-5, "falcon_mamba mamba mamba2"),
    ("lm_head_bias", True, "phimoe"),
    ("mamba_n_groups", 1, "granitemoehybrid"),  # mlx-lm normalizes all groups together
    ("mamba_proj_bias", False, "nemotron_h"),
    ("mlp_bias", False, "deepseek_v2"),
    ("mlp_layer_types", lambda s: sorted(s["mlp_layer_types"]), "glm4_moe_lite"),
    ("mlp_layer_types", lambda s: ["sparse"] * s["num_hidden_layers"], "mellum"),
    ("mlp_only_layers", None, "qwen2_moe"),
    ("multi_query", True, "gpt_bigcode"),
    ("n_groups", 1, "mamba2"),
    ("n_inner", lambda s: s["n_inner"] and 4 * s["n_embd"], "gpt2 gptj"),
    ("norm_topk_prob", False, "qwen2_moe"),
    ("num_experts", 1, "jamba"),  # mlx-lm normalizes the routing weights
    ("num_experts_per_tok", 1, "llama4_text"),
    ("num_experts_per_tok", 2, "phimoe"),
    ("qk_layernorm", False, "phi"),
    ("qkv_bias", True, "qwen2_moe"),
    # One side has 1e-6 in the attention's inner norms, which is negligible up to this limit.
    ("rms_norm_eps", lambda s: min(s["rms_norm_eps"], 1e-5), "glm4_moe_lite llama4_text"),
    ("rope_interleave", True, "deepseek_v3 glm4_moe_lite"),
    ("scale_attn_by_inverse_layer_idx", False, "gpt2"),
    ("scale_attn_weights", True, "gpt2 gpt_bigcode"),
    ("swiglu_alpha", 1.702, "gpt_oss"),
    ("swiglu_limit", 7.0, "gpt_oss"),
    ("tie_word_embeddings", False, """deepseek_v2 deepseek_v3 glm4 glm4_moe glm4_moe_lite gpt_neox
        gpt_oss gptj helium llama4_text longcat_flash nemotron_h phi phimoe qwen2_moe
        qwen3_vl_moe_text solar_open stablelm"""),
    ("tie_word_embeddings", True, "cohere cohere2 gemma gemma2 gpt2 lfm2 lfm2_moe"),
    ("use_bias", False, "nemotron_h"),
    ("use_bias", True, "starcoder2"),
]  # fmt: skip
_ACTIVATION_SETTINGS = (
    "activation_function", "hidden_act", "hidden_activation", "mamba_hidden_act", "mlp_hidden_act",
)  # fmt: skip
# These have full attention in every nth layer, whatever `layer_types` lists.
_PERIODIC_TYPES = "cohere2 exaone4 gemma3_text qwen3_5_moe_text qwen3_5_text qwen3_next"
_LLAMA4_PERIOD = 4
# The types that apply `rope_scaling` with mlx-lm's common code, and the RoPE types that match.
# Its "longrope" uses the long factors at every length, so no type supports that.
_SCALED_ROPE_TYPES = """
    afmoe apertus deepseek_v3 dots1 exaone exaone4 exaone_moe gemma3_text gemma4_text
    gemma4_unified_text glm4_moe_lite gpt_oss granite granitemoe iquestcoder laguna llama
    llama4_text longcat_flash mellum ministral3 mistral olmo2 olmo3 olmoe qwen2 qwen2_5_vl_text
    qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl_text seed_oss smollm3
"""
_COMMON_ROPE = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")
_OTHER_ROPE = {"deepseek_v2": ("yarn",), "internlm3": ("default", "dynamic", "linear")}
_UNSCALED_WINDOW_TYPES = ("gemma3_text", "olmo3")  # their sliding layers have plain RoPE


def find_violation(config: PreTrainedConfig) -> Constraint | None:
    """Return a setting of a language model's `config` that has another value in mlx-lm."""
    stored = config.to_dict()
    constraints = (
        *_iterate_fixed_settings(stored),
        *_iterate_activations(config),
        *_iterate_layer_patterns(stored),
        *_iterate_rope_settings(stored),
    )
    # None, False and an empty list all disable a feature.
    return next((c for c in constraints if (c.actual or None) != (c.expected or None)), None)


def _iterate_fixed_settings(stored: ConfigDict) -> Iterator[Constraint]:
    for name, expected, model_types in _FIXED_SETTINGS:
        if stored["model_type"] in model_types.split() and stored.get(name) is not None:
            yield Constraint(
                name, stored[name], expected(stored) if callable(expected) else expected
            )
    if stored["model_type"] == "granitemoehybrid" and not stored["num_local_experts"]:
        name = "shared_intermediate_size"
        yield Constraint(name, stored[name], stored["intermediate_size"])
    if (value := stored.get("use_bidirectional_attention")) != "vision":
        yield Constraint("use_bidirectional_attention", value, False)


def _iterate_activations(config: PreTrainedConfig) -> Iterator[Constraint]:
    """mlx-lm has each type's default. Approximations of GELU differ by less than its rounding."""
    for name in _ACTIVATION_SETTINGS:
        if default := getattr(type(config), name, None):
            actual = str(getattr(config, name) or default).replace("swish", "silu")
            if not (actual.startswith("gelu") and default.startswith("gelu")):
                yield Constraint(name, actual, default)


def _iterate_layer_patterns(stored: ConfigDict) -> Iterator[Constraint]:
    model_type, layer_types = stored["model_type"], stored.get("layer_types") or []
    numbers = range(1, len(layer_types) + 1)
    if model_type in _PERIODIC_TYPES.split():
        period = min(get_full_attention_period(stored), len(layer_types))
        expected = [layer_types[0] if number % period else FULL_ATTENTION for number in numbers]
        yield Constraint("layer_types", layer_types, expected)
    if model_type == "llama4_text":
        has_rope = [int(number % _LLAMA4_PERIOD > 0) for number in numbers]
        chunked = ["chunked_attention" if flag else FULL_ATTENTION for flag in has_rope]
        sparse = [n - 1 for n in numbers if n % stored["interleave_moe_layer_step"] == 0]
        yield Constraint("no_rope_layers", stored["no_rope_layers"], has_rope)
        yield Constraint("layer_types", layer_types, chunked)
        yield Constraint("moe_layers", sorted(stored["moe_layers"]), sparse)
    if overrides := {int(k): v for k, v in (stored.get("per_layer_config") or {}).items()}:
        names = ("head_dim", *["num_key_value_heads"] * bool(stored.get("attention_k_eq_v")))
        shared = {k: v for k, v in overrides[min(overrides)].items() if k in names}
        indices = (index for index, kind in enumerate(layer_types) if kind == FULL_ATTENTION)
        yield Constraint("per_layer_config", overrides, dict.fromkeys(indices, shared))


def _iterate_rope_settings(stored: ConfigDict) -> Iterator[Constraint]:
    model_type = stored["model_type"]
    full, sliding = (get_rope(stored, kind) for kind in (FULL_ATTENTION, SLIDING_ATTENTION))
    is_scaled = model_type in _SCALED_ROPE_TYPES.split()
    supported = _OTHER_ROPE.get(model_type, _COMMON_ROPE if is_scaled else ("default",))
    for rope in filter(None, (full, sliding)):
        rope_type = rope.get("rope_type", "default")
        has_alpha = model_type == "hunyuan_v1_dense" and rope_type == "dynamic" and "alpha" in rope
        if rope_type not in supported and not has_alpha:
            yield Constraint("rope_type", rope_type, supported[0])
        elif rope_type == "yarn":
            yield from _iterate_yarn_settings(rope)
    if model_type == "glm":
        yield Constraint("partial_rotary_factor", full.get("partial_rotary_factor", 1.0), 1.0)
    if model_type in _UNSCALED_WINDOW_TYPES and sliding:
        yield Constraint("sliding_attention.rope_type", sliding.get("rope_type"), "default")
    if model_type == "olmo3" and full and sliding:
        yield Constraint("sliding_attention.rope_theta", sliding["rope_theta"], full["rope_theta"])


def _iterate_yarn_settings(rope: ConfigDict) -> Iterator[Constraint]:
    """mlx-lm reads neither `truncate` nor `attention_factor`, and reads a lone `mscale`."""

    def compute_magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope.get("factor") or 1, 1))

    yield Constraint("truncate", rope.get("truncate", True), True)
    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    expected = compute_magnitude(1 if mscale is None else mscale) / compute_magnitude(all_dim or 0)
    default = expected if mscale and all_dim else compute_magnitude(1)
    if not math.isclose(actual := rope.get("attention_factor") or default, expected, rel_tol=1e-4):
        yield Constraint("attention_factor", actual, expected)
