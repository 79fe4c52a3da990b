"""Writes a tiny model of any architecture as GGUF, and compares llama.cpp with transformers."""

from typing import NamedTuple

import torch
from architectures import create_tiny_config, create_tiny_model
from jobs import shrink_plan
from llama_cpp_process import run_llama_cpp
from round_trip import load_with_transformers
from tiny import save_tokenizer
from tokenizers import Tokenizer

import menobit

TEXT = "The river rises in 1848, and they'll say:\n    return total([10, 200])  # über 河流\n"
# The settings with which a tiny model has the proportions and options of its released ones.
_EVERY_FOURTH = ["sliding_attention"] * 3 + ["full_attention"]
_INDEXED = {"index_head_dim": 128, "index_topk": 64}
_LLAMA4 = {"attention_chunk_size": 8192, "num_experts_per_tok": 1}
RELEASE_SETTINGS = {
    "afmoe": {"layer_types": _EVERY_FOURTH, "mup_enabled": True},
    "dots1": {"num_key_value_heads": 4},
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "gemma3n_text": {
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.95] * 4,
    },
    "llama4_text": _LLAMA4,
    "minicpm3": {"dim_model_base": 256},
    "mistral": {"sliding_window": None},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    "olmoe": {"num_key_value_heads": 4},
    "qwen4_exp_text": {"indexer_budget": 64, "output_gate_type": "sigmoid"},
    "mimo_v2_flash": {"head_dim": 48},
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED,
    "hy_v4": _INDEXED,
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
}


class Outcome(NamedTuple):
    has_same_ids: bool
    error: float  # of llama.cpp's centred logits, relative to those of transformers


def save_release_like_model(directory, model_type, **overrides):
    settings = RELEASE_SETTINGS.get(model_type, {}) | overrides
    if text_settings := RELEASE_SETTINGS.get(f"{model_type}_text"):
        settings["text_config"] = create_tiny_config(f"{model_type}_text", **text_settings)
    create_tiny_model(model_type, **settings).save_pretrained(directory)
    # Zaya's converter cannot start without SentencePiece's byte fallback.
    save_tokenizer(directory, "gemma" if model_type == "zaya" else "gpt2")
    return directory


def create_plan(original, output, **options):
    return shrink_plan(menobit.plan(original, output, effort="fast", **options), 4, 32)


def compare_with_llama_cpp(plan, model=None):
    """`model` defaults to the original."""
    # For Qwen, AutoTokenizer would replace the tiny tokenizer's rules with the family's.
    ids = Tokenizer.from_file(str(plan.source.directory / "tokenizer.json")).encode(TEXT).ids
    actual_ids, actual = run_llama_cpp(plan.destination.path, TEXT, ids[:40])
    with torch.no_grad():
        model = model or load_with_transformers(plan.source.directory)
        expected = model(input_ids=torch.tensor([ids[:40]]), use_cache=False).logits[0]
    expected, actual = (
        logits - logits.mean(1, keepdim=True)
        for logits in (expected, torch.tensor(actual)[:, : expected.shape[1]])
    )
    return Outcome(actual_ids == ids, float(actual.dist(expected) / expected.norm()))
