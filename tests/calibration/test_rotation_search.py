"""Residual-stream rotation: when it is selected, what it preserves, and how it lowers KL."""

import json

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import (
    compute_kl,
    edit_weights,
    load_in_transformers,
    load_original,
    read_weight_bytes,
    shrink_plan,
)
from tiny import compute_llama_cpp_logits, save_tiny_model

import menobit

TOKEN_IDS = torch.randint(400, (8, 48), generator=torch.Generator().manual_seed(0))
EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"


def add_weight_outliers(model):
    """Make the weights heavy-tailed, since rotation does not help Gaussian weights."""
    with edit_weights(model) as weights:
        for name in (name for name in weights if name.endswith("proj.weight")):
            weights[name] *= 0.7 + 5 * (torch.rand_like(weights[name]) < 0.02)
    return model


@pytest.fixture
def model(mutable_model):
    return add_weight_outliers(mutable_model)


def run_reparameterized(model, output, **options):
    plan = menobit.plan(model, output, overwrite=True, reparameterize=True, **options)
    return menobit.run(shrink_plan(plan, 16))


def read_stream_setting(result):
    return json.loads(result.recipe_path.read_text())["stream"]


def run_rotation_only(model, output):
    """Write float32 weights, rotated if the model allows it."""
    recipe = output.with_name("floats.json")
    recipe.write_text('{"stream": "rotated", "effort": "fast", "formats": {"*": "f32"}}')
    return run_reparameterized(model, output, recipe=recipe)


def list_unrotated_channels(model, output):
    embeddings = (
        m.state_dict()[EMBEDDING] for m in (load_original(model), load_in_transformers(output))
    )
    return torch.eq(*embeddings).all(0).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("options", "stream"),
    [
        ({"format": "q4_0"}, "rotated"),
        ({"effort": "max"}, "rotated"),
        ({"max_kl": 0.05}, "rotated"),
        ({"format": "int4-g64", "runtime": "vllm"}, "rotated"),
        ({"format": "q4_0", "keep_stream": True}, "original"),
        ({"format": "q4_0", "effort": "fast"}, "original"),
        ({"format": "q8_0"}, "original"),
        ({"runtime": "torch"}, "original"),
        ({"format": "int4-g32", "runtime": "torch"}, "rotated"),
        ({"size": "1GB"}, "original"),
        ({"max_kl": 0.001}, "original"),
        ({"format": "nvfp4", "activations": "nvfp4", "runtime": "vllm"}, "original"),
    ],
)
def test_plan_selects_rotation_only_for_low_bit_weights(
    tiny_model, output, output_directory, options, stream
):
    path = output_directory if "runtime" in options else output
    plan = menobit.plan(tiny_model(), path, reparameterize=True, **options)
    assert plan.recipe.stream == stream


def test_rotated_untied_model_matches_original_in_llama_cpp(model, output):
    with edit_weights(model) as weights:
        weights["model.layers.1.input_layernorm.weight"][9] = 0
    result = run_rotation_only(model, output)
    assert read_stream_setting(result) == "rotated" and "--keep-stream" in " ".join(result.notes)
    expected = load_original(model)(TOKEN_IDS).logits[0]
    assert compute_kl(expected, compute_llama_cpp_logits(output, TOKEN_IDS[0])) < 1e-5
    [comparison] = menobit.compare(model, [output], windows=4, context=32, answers=False)
    assert comparison.kl < 1e-8


def test_outlier_channels_are_not_rotated(tmp_path, output):
    model = add_weight_outliers(save_tiny_model(tmp_path / "wide", width=128))
    with edit_weights(model) as weights:
        weights["model.layers.0.mlp.down_proj.weight"][7] *= 10
        weights["model.layers.1.mlp.down_proj.weight"][20] *= 30  # Only the final norm reads it.
        for name in (name for name in weights if name.endswith("layernorm.weight")):
            weights[name][33] = 10
    run_rotation_only(model, output)
    assert list_unrotated_channels(model, output) == [7, 20, 33]


def test_near_zero_norm_gains_preserve_activation_scale(model, output):
    with edit_weights(model) as weights:
        weights["model.layers.0.input_layernorm.weight"][:40] *= 1e-6
    assert read_stream_setting(run_rotation_only(model, output)) == "rotated"
    assert load_in_transformers(output).model.layers[0].input_layernorm.weight.median() > 0.1


def test_tied_model_rotates_only_channels_with_similar_gains(tmp_path, output):
    model = add_weight_outliers(save_tiny_model(tmp_path / "tied", tied=True, width=128))
    with edit_weights(model) as weights:
        weights[FINAL_NORM].uniform_(0.88, 1.12)[[3, 11]] = torch.tensor([-1.0, 4.0])
        weights[EMBEDDING] *= 0.3
        weights["model.layers.0.mlp.down_proj.weight"] *= 10
    assert read_stream_setting(run_rotation_only(model, output)) == "rotated"
    reloaded = load_in_transformers(output)
    assert reloaded.lm_head.weight is reloaded.model.embed_tokens.weight
    assert compute_kl(load_original(model)(TOKEN_IDS).logits, reloaded(TOKEN_IDS).logits) < 5e-4
    assert list_unrotated_channels(model, output) == [3, 11]


def test_rotation_is_skipped_if_it_changes_tied_model_logits(tmp_path, output):
    model = add_weight_outliers(save_tiny_model(tmp_path / "tied", tied=True))
    with edit_weights(model) as weights:
        weights[FINAL_NORM].uniform_(0.92, 1.08)
        weights[EMBEDDING] *= 4
    result = run_rotation_only(model, output)
    assert read_stream_setting(result) == "original" and "--keep-stream" not in " ".join(
        result.notes
    )
    assert result.score.kl < 1e-9


def test_rotation_is_skipped_for_unsupported_architecture(tiny_model, output):
    result = run_rotation_only(tiny_model("gemma2"), output)
    assert read_stream_setting(result) == "original" and result.score.kl < 1e-9


def test_rotation_is_skipped_for_uniform_weights(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        for name in (name for name in weights if name.endswith("proj.weight")):
            weights[name].uniform_(-0.2, 0.2)
    assert read_stream_setting(run_rotation_only(mutable_model, output)) == "original"


def test_rotation_is_skipped_for_embedded_multimodal_encoder(tmp_path, output_directory):
    model = save_tiny_architecture(tmp_path / "phi", "phi4_multimodal")
    plan = menobit.plan(model, output_directory, format="int4-g32", reparameterize=True)
    assert plan.recipe.stream == "original"


def test_rotation_lowers_kl_for_heavy_tailed_weights(model, output):
    losses = [
        run_reparameterized(model, output, format="q4_0", keep_stream=keep_stream).score.kl
        for keep_stream in (False, True)
    ]
    assert losses[0] < 0.8 * losses[1]


@pytest.mark.parametrize("keep_stream", [False, True])
def test_recipe_replays_rotation_choice(model, output, keep_stream):
    first = run_reparameterized(model, output, format="q4_0", keep_stream=keep_stream)
    replay = menobit.plan(model, output.with_stem("again"), recipe=first.recipe_path)
    replayed = menobit.run(shrink_plan(replay, 16))
    assert (
        read_stream_setting(first)
        == read_stream_setting(replayed)
        == ("original" if keep_stream else "rotated")
    )
    assert read_weight_bytes(replayed.path) == read_weight_bytes(first.path)
