"""Writing tiny models for MLX without calibration, and running them in stock mlx-lm."""

import copy
import functools
import resource
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
from architectures import CONTEXT_LENGTH, HIDDEN_SIZE, create_tiny_config, save_tiny_architecture
from transformers import Qwen3_5Tokenizer
from vllm_round_trip import choose_formats, write_formats

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.mlx.target import MlxTarget
from menobit.targets.settings import Settings

with mock.patch.object(resource, "setrlimit"):  # the import lowers the limit on open files
    from mlx_lm import convert, load  # noqa: F401
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model  # noqa: F401

mx.disable_compile()  # on a CPU it runs a C++ compiler for each fused operation and dtype

# Longer than the tiny models' sliding windows. No id is a special or multimodal token.
TOKEN_IDS = torch.randint(4, 480, (1, 24), generator=torch.Generator().manual_seed(0))
_DECODED_TOKEN_COUNT = 2
# Both sides run the same weights in float32. A wrong setting gives 1e-2 or more.
MAX_ERROR = 2e-4
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_NO_WINDOW = {"sliding_window": CONTEXT_LENGTH}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# By the language model's type: settings that published models have, and the tiny ones lack.
_SETTINGS_FOR_MLX = {
    **dict.fromkeys(("cohere2", "exaone4", "gemma3_text"), _SLIDING),
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), _HYBRID),
    **dict.fromkeys(("gemma2", "mistral"), _NO_WINDOW),
    "deepseek_v2": {
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "gemma4_text": {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "gemma4_unified_text": {"per_layer_config": {2: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "glm": {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "gpt_neox": {"intermediate_size": 4 * HIDDEN_SIZE},
    "gpt_oss": {"rope_parameters": YARN | {"rope_theta": 1e5, "truncate": True}},
    "hunyuan_v1_dense": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 9.0, "factor": 1.0},
    },
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen3_vl_moe_text": {"tie_word_embeddings": False},
}  # fmt: skip


_create_config = functools.cache(create_tiny_config)


def get_text_settings(model_type):
    """Return the settings of the tiny language model in `model_type`."""
    config = _create_config(model_type).get_text_config()
    return config.to_dict() | _SETTINGS_FOR_MLX.get(config.model_type, {})


def get_overrides(model_type, **text_overrides):
    """Return the arguments of `create_tiny_config` that change its language model."""
    config = _create_config(model_type)
    text_config = config.get_text_config()
    overrides = copy.deepcopy(_SETTINGS_FOR_MLX.get(text_config.model_type, {}) | text_overrides)
    if text_config is config:
        return overrides
    settings = text_config.to_dict() | overrides
    is_tied = bool(settings.get("tie_word_embeddings"))
    return {"text_config": settings, "tie_word_embeddings": is_tied}


def save_original(directory, model_type, **text_overrides):
    overrides = get_overrides(model_type, **text_overrides)
    is_multimodal = "text_config" in overrides
    save_tiny_architecture(directory, model_type, multimodal=is_multimodal, **overrides)
    if model_type == "qwen3_5_text":  # transformers loads this class for the output's type
        Qwen3_5Tokenizer.from_pretrained(directory).save_pretrained(directory)
    return directory


def write_output(original, directory, format_name=None, arithmetic=""):
    """Without `format_name`, the matrices take in turn each format that a budget may choose."""
    target = MlxTarget(PretrainedModelReader(original), Settings(arithmetic=arithmetic))
    formats = choose_formats(target, format_name)
    write_formats(target, directory, formats)
    return target, formats


def compute_mlx_logits(directory, dtype=mx.float32):
    """`dtype=None` keeps the stored dtypes."""
    model, _ = load_model(directory)
    if dtype:
        model.set_dtype(dtype)
    return run_mlx_model(model)


def run_mlx_model(model):
    """Return the logits for a prompt, and then for single tokens that read its cache."""
    cache, ids = make_prompt_cache(model), mx.array(TOKEN_IDS.numpy())
    steps = mx.split(ids, [*range(ids.shape[1] - _DECODED_TOKEN_COUNT, ids.shape[1])], axis=1)
    return mx.concatenate([model(step, cache=cache) for step in steps], axis=1)


@torch.no_grad()
def compute_menobit_logits(source, directory):
    """Return the logits of the model that `quantize` and `compare` score."""
    stored = MlxTarget.open_directory(source, directory)
    with stored.open_module(torch.device("cpu"), lambda read: read) as model:
        return model(TOKEN_IDS, use_cache=False).logits


def measure_error(actual, expected):
    """Return the relative distance of mlx-lm's logits from torch's."""
    actual = torch.from_numpy(np.array(actual.astype(mx.float32)))
    return float(actual.dist(expected) / expected.norm())


def measure_directory_error(source, directory):
    return measure_error(compute_mlx_logits(directory), compute_menobit_logits(source, directory))
