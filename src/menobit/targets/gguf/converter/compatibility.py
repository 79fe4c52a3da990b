"""Refuses a model that the converter accepts, but that llama.cpp would run wrongly or not load.

llama.cpp fixes in code what no released model of a family varies. These rules come from changing
each setting of each family's tiny model, and comparing llama.cpp's logits with transformers'.
"""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any

from gguf import Keys
from transformers import PreTrainedConfig

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converter.conversion import Conversion
from menobit.targets.gguf.families import UnsupportedError

type _Requirements = dict[str, object]  # by setting, the value that llama.cpp implements

# For a setting and its required value, the model types, without any suffix "_text".
_SHARED_REQUIREMENTS = {
    ("attention_bias", False): """afmoe arcee cohere deepseek_v2 deepseek_v3 deepseek_v32 dots1
        falcon_h1 flint gemma gemma3n gemma4 gemma4_unified glm4_moe_lite glm_moe_dsa
        hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 kimi_linear laguna lfm3 llama4 mellum
        mimo_v2_flash minicpm3 olmo olmo2 olmo3 olmoe qwen3_5 qwen3_5_moe qwen3_next qwen4_exp
        sarvam_mla smollm3 youtu""",
    ("attention_bias", True): "gpt_neox gpt_oss jais2",
    ("mlp_bias", False): "arcee deepseek_v2 hy_v3 minicpm3 seed_oss smollm3",
    ("use_bias", False): "ernie4_5 ernie4_5_moe falcon_mamba mamba mamba2 nemotron_h",
    ("tie_word_embeddings", True): "cohere cohere2",
    ("use_conv_bias", True): "falcon_mamba mamba mamba2 nemotron_h",
    ("mamba_conv_bias", True): "falcon_h1 granitemoehybrid jamba",
    ("mamba_proj_bias", False): "granitemoehybrid jamba",
    ("norm_topk_prob", False): "olmoe qwen2_moe",
    ("norm_topk_prob", True): "lfm2_moe mimo_v2_flash qwen3_next qwen4_exp",
    ("routed_scaling_factor", 1.0): "lfm2_moe mimo_v2_flash",
    ("rope_interleave", True): "deepseek_v3 glm4_moe_lite sarvam_mla youtu",
}
_ACTIVATION_SETTINGS = (
    "hidden_act", "hidden_activation", "activation", "activation_function", "mlp_hidden_act",
    "mamba_hidden_act",
)  # fmt: skip
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
_READS_YARN_BETAS = ("grok", "k2-horizon", "laguna", "mistral3")  # by GGUF architecture
_ROPE_TENSORS = {"llama3": "rope_freqs.weight", "longrope": "rope_factors_long.weight"}


def _repeat_pattern(config: PreTrainedConfig, *pattern: object) -> list[object]:
    return [pattern[index % len(pattern)] for index in range(config.num_hidden_layers)]


def _get_gemma3n_requirements(config: PreTrainedConfig) -> _Requirements:
    depth = config.num_hidden_layers
    return {
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        "altup_num_inputs": 4,
        "altup_correct_scale": True,
        "tie_word_embeddings": True,
        "num_kv_shared_layers": max(0, depth - 20),
        "activation_sparsity_pattern": [0.95 * (index < 10) for index in range(depth)],
    }


def _get_llama4_requirements(config: PreTrainedConfig) -> _Requirements:
    is_chunked = set(config.layer_types) != {"full_attention"}
    chunked = {"attention_chunk_size": 8192, "no_rope_layers": _repeat_pattern(config, 1, 1, 1, 0)}
    return {"use_qk_norm": config.num_local_experts != 128} | (chunked if is_chunked else {})


_SLIDING, _FULL = "sliding_attention", "full_attention"
_FAMILY_REQUIREMENTS: dict[str, Callable[[Any], _Requirements]] = {
    "afmoe": lambda config: {
        "mup_enabled": True,
        "layer_types": _repeat_pattern(config, *[_SLIDING] * 3, _FULL),
    },
    "bloom": lambda _: {"apply_residual_connection_post_layernorm": False},
    "cohere": lambda config: {"use_qk_norm": config.num_hidden_layers >= 64},
    "deepseek_v32": lambda _: {"index_head_dim": 128},
    "dots1": lambda config: {"num_key_value_heads": config.num_attention_heads},
    "exaone4": lambda config: {} if config.num_hidden_layers == 64 else {"sliding_window": None},
    "falcon": lambda _: {"alibi": False},
    "falcon_h1": lambda config: (
        {"projectors_bias": False}
        | ({"mamba_norm_before_gate": False} if config.mamba_rms_norm else {})
    ),
    "gemma3n": _get_gemma3n_requirements,
    "glm": lambda config: {"head_dim": config.hidden_size // config.num_attention_heads},
    "glm_moe_dsa": lambda _: {"index_head_dim": 128},
    "gpt_bigcode": lambda _: {"multi_query": True, "scale_attn_weights": True},
    "gpt_oss": lambda config: {
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "layer_types": _repeat_pattern(config, _SLIDING, _FULL),
    },
    "granitemoehybrid": lambda config: {
        "position_embedding_type": "rope" if set(config.layer_types) == {_FULL} else None
    },
    "hy_v4": lambda _: {"index_head_dim": 128},
    "jais2": lambda _: {"mlp_bias": True},
    "laguna": lambda _: {"moe_router_logit_softcapping": 0.0},
    "lfm2_moe": lambda _: {"use_expert_bias": True},
    "lfm3": lambda _: {"use_attention_gate": True},
    "llama4": _get_llama4_requirements,
    "minicpm3": lambda _: {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256},
    "olmoe": lambda config: {"num_key_value_heads": config.num_attention_heads, "clip_qkv": None},
    "qwen4_exp": lambda _: {"output_gate_type": "sigmoid"},
    "seed_oss": lambda _: {"attention_out_bias": False},
    "smollm3": lambda config: {"no_rope_layers": _repeat_pattern(config, 1, 1, 1, 0)},
    "starcoder2": lambda _: {"use_bias": True},
}


def check_config(config: PreTrainedConfig, conversion: Conversion) -> None:
    checks = _check_requirements, _check_activations, _check_blocks, _check_rope
    for problem in (problem for check in checks for problem in check(config, conversion)):
        raise UnsupportedError(f"in {config.model_type!r}, {problem}")


def check_parameters(source: PretrainedModelReader, dropped: Collection[str]) -> None:
    """`dropped` are the parameters that nothing in the converter's output depends on."""
    if names := [name for name in dropped if name not in source.buffers]:
        model_type = source.config.model_type
        raise UnsupportedError(f"its converter for {model_type!r} leaves out {min(names)}")


def _check_requirements(config: PreTrainedConfig, _: Conversion) -> Iterator[str]:
    family = config.model_type.removesuffix("_text")
    shared = _SHARED_REQUIREMENTS.items()
    required: _Requirements = dict(pair for pair, names in shared if family in names.split())
    required |= _FAMILY_REQUIREMENTS.get(family, lambda _: {})(config)
    for setting, expected in required.items():
        value = vars(config).get(setting, expected)
        if (None if value == "nope" else value) != expected and (value or expected):
            yield f"{setting}={value!r:.80}, but it implements only {expected!r:.80}"


def _check_activations(config: PreTrainedConfig, conversion: Conversion) -> Iterator[str]:
    """The config's default is the family's function. llama.cpp has one variant of GELU."""

    def normalize_name(name: str) -> str:
        return "gelu" if name.startswith("gelu") else name.replace("swish", "silu")

    if conversion.header.get_setting("{arch}.hidden_activation"):
        return
    for setting in _ACTIVATION_SETTINGS:
        value, default = vars(config).get(setting), getattr(type(config), setting, None)
        is_named = isinstance(value, str) and isinstance(default, str)
        if is_named and normalize_name(str(value)) != normalize_name(str(default)):
            yield f"{setting}={value!r}, but it implements only {default!r}"


def _check_blocks(config: PreTrainedConfig, _: Conversion) -> Iterator[str]:
    mlp_types = vars(config).get("mlp_layer_types") or ()
    if any(first != "dense" == second for first, second in pairwise(mlp_types)):
        yield "a dense block follows a mixture of experts"
    if {"mlp", "moe"} <= {*(vars(config).get("layers_block_type") or ())}:
        yield "layers_block_type has both dense and expert blocks"


def _check_rope(config: PreTrainedConfig, conversion: Conversion) -> Iterator[str]:
    """The metadata must show that the converter understood the settings."""
    header, rope = conversion.header, vars(config).get("rope_parameters") or {}
    rope = rope.get(_FULL) or rope
    rope_type = rope.get("rope_type", "default")
    if header.get_setting(Keys.Rope.DIMENSION_COUNT, 0) % 2:
        yield "RoPE has an odd number of channels"
    if config.model_type == "bamba" and rope.get("partial_rotary_factor", 1) != 1:
        yield "it pairs the wrong channels for a partial RoPE"
    theta, expected = header.get_setting(Keys.Rope.FREQ_BASE), rope.get("rope_theta")
    if (
        theta
        and expected
        and not (rope.get("alpha") or math.isclose(theta, expected, rel_tol=1e-4))
    ):
        yield f"rope_theta={expected}, but the converter writes {theta}"
    is_stored = header.get_setting(Keys.Rope.SCALING_TYPE) == rope_type
    if header.get_setting(Keys.Attention.KEY_LENGTH_MLA):  # it derives the query scale from YaRN's
        is_stored &= bool(rope.get("mscale_all_dim"))
    if rope_type in _ROPE_TENSORS:
        is_stored = _ROPE_TENSORS[rope_type] in conversion.expressions
        is_stored &= (header.architecture, rope_type) != ("smollm3", "llama3")
    # Dynamic scaling starts beyond the trained context, and the converter folds in any `alpha`.
    if rope_type not in ("default", "dynamic", "proportional") and not is_stored:
        yield f"it does not implement this RoPE of type {rope_type!r}"
    for name, default in _YARN_DEFAULTS.items() if rope_type == "yarn" else ():
        if rope.get(name) not in (None, default) and header.architecture not in _READS_YARN_BETAS:
            yield f"YaRN has {name}={rope[name]}, but it would use {default}"
