"""Models that mlx-lm would compute differently are refused in the plan."""

import dataclasses
import importlib

import pytest
from architectures import create_tiny_config, save_tiny_architecture
from mlx_round_trip import (
    MAX_ERROR,
    YARN,
    get_overrides,
    measure_directory_error,
    save_original,
    write_output,
)
from tiny import edit_json
from tiny_tasks import save_task_model

import menobit
from menobit import MenobitError
from menobit.targets.mlx import architectures, translation
from menobit.targets.mlx.constraints import find_violation

_LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def set_rope(directory, rope):
    edit_json(directory / "config.json", rope_parameters=rope | {"rope_theta": 100.0})


@pytest.mark.parametrize("rope", [_LLAMA3, YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}])
def test_rope_scaling_matches(mutable_model, output_directory, rope):
    set_rope(mutable_model, rope)
    target, _ = write_output(mutable_model, output_directory, "int8")
    assert measure_directory_error(target.source, output_directory) < MAX_ERROR


@pytest.mark.parametrize(
    ("rope", "name"),
    [
        (YARN | {"truncate": False, "original_max_position_embeddings": 256}, "truncate"),
        (YARN | {"attention_factor": 2.0}, "attention_factor"),
        (YARN | {"mscale": 3.0}, "attention_factor"),
        (_LONGROPE | {"original_max_position_embeddings": 256, "factor": 4.0}, "rope_type"),
    ],
)
def test_refused_rope_would_differ(mutable_model, output_directory, monkeypatch, rope, name):
    set_rope(mutable_model, rope)
    with pytest.raises(MenobitError, match=f"for MLX: its config has {name}="):
        menobit.plan(mutable_model, output_directory, runtime="mlx", bits=5)
    monkeypatch.setattr(architectures, "find_violation", lambda config: None)
    target, _ = write_output(mutable_model, output_directory, "int8")
    assert measure_directory_error(target.source, output_directory) > 10 * MAX_ERROR


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("qwen2", {"head_dim": 32}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}),
    ],
)
def test_hard_coded_setting_is_reported(model_type, settings):
    [(name, value)] = settings.items()
    assert find_violation(create_tiny_config(model_type, **settings))[:2] == (name, value)


def test_unlisted_type_is_refused(tmp_path, output_directory):
    original = save_original(tmp_path / "in", "opt")
    with pytest.raises(MenobitError, match="not known to compute type 'opt'"):
        menobit.plan(original, output_directory, runtime="mlx", bits=5)


def test_tokenizer_that_the_wrapper_would_replace_is_refused(tmp_path, output_directory):
    original = save_tiny_architecture(
        tmp_path / "in", "qwen3_5_text", **get_overrides("qwen3_5_text")
    )
    with pytest.raises(MenobitError, match="encode text differently"):
        menobit.plan(original, output_directory, runtime="mlx", bits=5)


def test_other_task_is_refused(tmp_path, output_directory):
    save_task_model(tmp_path / "in", "BertForSequenceClassification")
    with pytest.raises(MenobitError, match="runs only causal language models"):
        menobit.plan(tmp_path / "in", output_directory, runtime="mlx", bits=5)


def test_ignored_sliding_window_is_noted(tiny_model, output_directory):
    plan = menobit.plan(tiny_model("gemma2"), output_directory, runtime="mlx", bits=5)
    assert any("only for the first 16 tokens" in note for note in plan.notes)


def test_assumed_rope_theta_is_that_of_mlx_lm():
    modules = {"iquestcoder": "llama", "mistral": "llama"}
    modules |= dict.fromkeys(("qwen2_5_vl_text", "qwen2_vl_text"), "qwen2")
    for theta, model_types in translation._DEFAULT_ROPE_THETA.items():
        for name in model_types.split():
            module = importlib.import_module(f"mlx_lm.models.{modules.get(name, name)}")
            defaults = {field.name: field.default for field in dataclasses.fields(module.ModelArgs)}
            assert (defaults["rope_theta"], "rope_parameters" in defaults) == (theta, False), name
