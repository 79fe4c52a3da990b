"""Tiny models of any architecture, written for vLLM in different schemes without calibration."""

import itertools

import torch
from architectures import HIDDEN_SIZE, create_tiny_config, save_tiny_architecture

from menobit import MenobitError
from menobit.algorithms.rtn import quantize_nearest
from menobit.calibration.candidate_formats import list_fused_groups, resolve_candidate_formats
from menobit.formats import QuantizedMatrix
from menobit.targets.settings import Settings
from menobit.targets.vllm.keys import get_saved_keys
from menobit.targets.vllm.target import VllmTarget

# With no format, the matrices take a spread of the formats that a budget may choose.
SCHEMES = {
    "bf16": ("bf16", Settings()),
    "int4": ("int4-g32", Settings()),
    "mixed": (None, Settings()),
    "embedding": ("int8-g32", Settings()),  # packed too, where vLLM reads that
    "int8": (None, Settings(activations="int8")),
    "fp8": ("fp8-e4m3-row", Settings(activations="fp8")),
    "fp4": (None, Settings(activations="nvfp4")),
    "kv-cache": ("bf16", Settings(kv_cache="fp8")),
}
_ACTIVATION_RANGE = torch.tensor([-1.0, 1.0])  # instead of a calibrated range
_GOLDEN_RATIO = 0.618034  # the fractions of its multiples are evenly spread
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_SIGLIP = create_tiny_config("siglip_vision_model", image_size=128).to_dict()
# By config type: what vLLM's model classes need, and transformers' defaults lack.
_SETTINGS_FOR_VLLM = {
    "afmoe": {"n_group": 1, "topk_group": 1, "route_norm": True, "score_func": "sigmoid"},
    "blip_2_qformer": {"intermediate_size": 3072, "num_hidden_layers": 1},
    "cohere_compass": {"tie_word_embeddings": True},
    "cohere_compass_text": {"tie_word_embeddings": True},
    "deepseek_v3": _ROUTER,
    "deepseek_v32": _ROUTER | {"first_k_dense_replace": 2},
    "falcon": {"ffn_hidden_size": 4 * HIDDEN_SIZE},
    "gemma4": {"vision_config": create_tiny_config("gemma4_vision").to_dict()},
    "gemma4_unified": {
        "vision_config": {"output_proj_dims": HIDDEN_SIZE, "mm_embed_dim": HIDDEN_SIZE},
    },
    "glm4_moe": {"head_dim": 16},
    "glm4_moe_lite": _ROUTER | {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 16, "use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "glm_moe_dsa": _ROUTER | {"first_k_dense_replace": 2},
    "granite4_vision": {"vision_config": _SIGLIP},
    "hy_v3": {
        "expert_hidden_dim": 32, "first_k_dense_replace": 1, "qk_norm": True, "route_norm": True,
    },
    "lfm2": {"block_dim": HIDDEN_SIZE, "conv_dim": HIDDEN_SIZE},
    "longcat_flash": {
        "mla_scale_kv_lora": True, "mla_scale_q_lora": True, "zero_expert_type": "identity",
    },
    "mimo_v2_flash": {
        "layer_types": ["full_attention", *["sliding_attention"] * 2, "full_attention"],
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "hybrid_layer_pattern": [0, 1, 1, 0], "moe_layer_freq": [0, 1, 1, 1],
        "layernorm_epsilon": 1e-5, "sliding_window_size": 8, "add_swa_attention_sink_bias": True,
        "swa_head_dim": 16, "swa_v_head_dim": 16, "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
    },
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_asr_encoder": {"conv_chunksize": 500},
    "qwen4_exp_text": {"output_gate_type": "silu"},
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "qwen4_moe_text": {"output_gate_type": "silu"},
    "qwen4_moe_vision": {"deepstack_visual_indexes": []},
    "siglip2_vision_model": {"vision_use_head": False},
}  # fmt: skip


def save_original(directory, model_type, **overrides):
    config = create_tiny_config(model_type)
    settings = _collect_settings(config)
    multimodal = config.get_text_config() is not config
    return save_tiny_architecture(
        directory, model_type, multimodal=multimodal, **settings | overrides
    )


def save_untied_original(directory, model_type):
    config, settings = create_tiny_config(model_type), {"tie_word_embeddings": False}
    if (text_config := config.get_text_config()) is not config:
        settings["text_config"] = text_config.to_dict() | _collect_settings(text_config) | settings
    return save_original(directory, model_type, **settings)


def _collect_settings(config):
    settings = dict(_SETTINGS_FOR_VLLM.get(config.model_type, {}))
    for name in config.sub_configs:
        part = getattr(config, name)
        if part and name not in settings and (changes := _collect_settings(part)):
            settings[name] = part.to_dict() | changes
    return settings


def check_schemes(loader, source, directory, schemes=tuple(SCHEMES)):
    """Return a report for each accepted scheme. The first must be bf16, as the reference."""
    reports = {}
    for scheme in schemes:
        try:
            target = write_scheme(source, directory / scheme, scheme)
        except MenobitError:
            if not reports:
                raise
            continue
        reference = directory / schemes[0] if reports else None
        reports[scheme] = check_directory(loader, target, directory / scheme, reference)
    return reports


def check_directory(loader, target, directory, reference=None):
    """vLLM skips the parts of a tower that it does not run, such as a pooling head."""
    report = loader.check_directory(directory, reference)
    keys = get_saved_keys(target.source)
    towers = {keys.get(name) for name in target.passthrough.specs}
    report.dropped = [key for key in report.dropped if key not in towers]
    return report


def write_scheme(source, directory, scheme):
    format_name, settings = SCHEMES[scheme]
    overrides = [(source.embedding, "int4-g32")] * (scheme == "embedding")
    target = VllmTarget(source, settings).adapt_to_overrides(overrides)
    write_formats(target, directory, choose_formats(target, format_name, overrides))
    return target


def choose_formats(target, format_name=None, overrides=()):
    choices, _ = resolve_candidate_formats(target, format_name, overrides)
    return {
        name: choices[name][int(index * _GOLDEN_RATIO % 1 * len(choices[name]))]
        for index, group in enumerate(list_fused_groups(target))
        for name in group
    }


def write_formats(target, directory, formats):
    """Use the target's own writer, with round-to-nearest."""
    source = target.source
    directory.mkdir()
    with target.open_writer(directory, formats) as writer:
        for block, kind in itertools.product(source.blocks, ("keys", "values")):
            writer.ranges[f"{block}.{kind}"] = _ACTIVATION_RANGE
        for name in source.shapes:
            value = source.read_tensor(name)
            if format := formats.get(name):
                inputs = target.get_input_quantization(name, format)
                if inputs and (inputs.is_static or inputs.format.has_tensor_scale):
                    writer.ranges[name] = _ACTIVATION_RANGE
                unquantized = QuantizedMatrix(format, value.to(format.dtype))
                value = quantize_nearest(value, format) if format.codebook else unquantized
            writer.write(name, value)
