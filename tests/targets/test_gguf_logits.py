"""llama.cpp's logits for the written files match transformers' logits for the originals."""

from dataclasses import replace

import pytest
import torch
from architectures import save_tiny_architecture
from gguf import GGUFReader
from tiny import (
    GGUF_FAMILIES,
    SLIDING_WINDOW,
    VOCAB_SIZE,
    compute_llama_cpp_logits,
    save_tiny_model,
)
from transformers import AutoModelForCausalLM

from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget, families, rope

IDS = torch.randint(VOCAB_SIZE, (6 * SLIDING_WINDOW,), generator=torch.Generator().manual_seed(0))
# llama.cpp looks GELU up in an FP16 table.
TOLERANCE = {family: 1e-2 if family.startswith("g") else 2e-4 for family in GGUF_FAMILIES}
MIN_FAULT_ERROR = 0.3

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def create_longrope(original, pairs=4, **settings):
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": original,
        "short_factor": [1.0 + 0.5 * i for i in range(pairs)],
        "long_factor": [2.0 + 3.0 * i for i in range(pairs)],
        **settings,
    }


def create_phi3_longrope(original, **settings):
    return {
        "original_max_position_embeddings": original,
        "rope_parameters": create_longrope(original, **settings),
    }


VARIANTS = {
    "tied": ("llama", {"tied": True}),
    "untied gpt2": ("gpt2", {"tied": False}),
    "untied gemma3": ("gemma3", {"tied": False}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide heads": ("mistral", {"head_dim": 32}),
    "base": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "linear": ("llama", {"rope_parameters": LINEAR}),
    "linear gemma2": ("gemma2", {"rope_parameters": LINEAR}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn with a gain": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
    "longrope llama": ("llama", {"rope_parameters": create_longrope(64, factor=16.0)}),
    "longrope long": ("phi3", create_phi3_longrope(64)),
    "longrope short": ("phi3", create_phi3_longrope(512)),
    "partial rotary": ("phi3", create_phi3_longrope(64, pairs=3, partial_rotary_factor=0.75)),
    "gemma3 as released": (
        "gemma3",
        {
            "layers": 7,
            "layer_types": None,
            "rope_parameters": {
                "full_attention": LINEAR | {"rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "gemma3 soft cap": ("gemma3", {"final_logit_softcapping": 5.0}),
    "full layer first": ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
}


@torch.no_grad()
def compute_logits(directory, ids=IDS, **options):
    model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", **options)
    return model(ids[None]).logits[0]


def get_max_error(directory, path, ids=IDS):
    return (compute_llama_cpp_logits(path, ids) - compute_logits(directory, ids)).abs().max()


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_family_logits_match(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family)
    assert compute_logits(directory).std() > 1
    assert get_max_error(directory, convert(directory)) < TOLERANCE[family]


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mixtral", {}), ("qwen3_moe", {"norm_topk_prob": True})]
)
def test_moe_logits_match(tmp_path, convert, model_type, settings):
    directory = save_tiny_architecture(
        tmp_path / "model", model_type, max_position_embeddings=256, **settings
    )
    assert get_max_error(directory, convert(directory)) < TOLERANCE["llama"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant_logits_match(tmp_path, convert, variant):
    family, settings = VARIANTS[variant]
    directory = save_tiny_model(tmp_path / "model", family, **settings)
    assert get_max_error(directory, convert(directory)) < TOLERANCE[family]


@pytest.mark.parametrize(
    ("family", "model_type", "fault"),
    [
        ("llama", "llama", {"adjacent_rotary_pairs": False}),
        ("qwen2", "qwen2", {"adjacent_rotary_pairs": True}),
        ("gemma2", "gemma2", {"norm_offset": 0.0}),
        ("gemma2", "gemma2", {"soft_caps": ("final_logit_softcapping",)}),
        ("gemma3", "gemma3_text", {"window_period": 2}),
    ],
)
def test_wrong_convention_changes_logits(tmp_path, convert, monkeypatch, family, model_type, fault):
    table = families._BY_MODEL_TYPE
    monkeypatch.setitem(table, model_type, replace(table[model_type], **fault))
    directory = save_tiny_model(tmp_path / "model", family)
    assert get_max_error(directory, convert(directory)) > MIN_FAULT_ERROR


@pytest.mark.parametrize("variant", ["linear", "llama3", "yarn", "longrope short"])
def test_missing_rope_scaling_changes_logits(tmp_path, convert, monkeypatch, variant):
    family, settings = VARIANTS[variant]
    monkeypatch.setattr(rope.RopeSettings, f"_add_{variant.split()[0]}", lambda self: None)
    directory = save_tiny_model(tmp_path / "model", family, **settings)
    assert get_max_error(directory, convert(directory)) > MIN_FAULT_ERROR


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("phi3", {}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_ignored_sliding_window_is_reported(tmp_path, convert, family, settings):
    directory = save_tiny_model(
        tmp_path / "model", family, sliding_window=SLIDING_WINDOW, **settings
    )
    path = convert(directory)
    fields = GGUFReader(path).fields
    assert [f.contents() for k, f in fields.items() if k.endswith(".context_length")] == [1024]
    windows = [f.contents() for k, f in fields.items() if k.endswith(".sliding_window")]
    assert windows == ([SLIDING_WINDOW] if family == "phi3" else [])
    assert (
        f"up to sliding_window={SLIDING_WINDOW} tokens"
        in GgufTarget(PretrainedModelReader(directory)).notes[0]
    )
    assert get_max_error(directory, path, IDS[:SLIDING_WINDOW]) < TOLERANCE[family]
    assert get_max_error(directory, path) > MIN_FAULT_ERROR


# transformers reads only some keys, and takes the rest from each family's defaults.
GEMMA_DEFAULTS = {"head_dim": 256, "query_pre_attn_scalar": 256, "layer_types": None}
DEFAULTS = {
    "qwen3": {"head_dim": 128},
    "gemma2": GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": GEMMA_DEFAULTS,
    "gpt2": {"n_inner": None},
    "phi3": {"vocab_size": 32064, "tied": True},
}


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_transformers_loads_the_file(tmp_path, convert, family):
    directory = save_tiny_model(tmp_path / "model", family, **DEFAULTS.get(family, {}))
    path = convert(directory)
    loaded = compute_logits(path.parent, gguf_file=path.name, dtype=torch.float32)
    assert (loaded - compute_logits(directory)).abs().max() < 1e-4
