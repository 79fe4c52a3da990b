"""Centring the LM head's rows and scaling its input channels."""

import pytest
import torch
from jobs import compute_kl, edit_weights, load_in_transformers, load_original, run_quantization
from tiny import edit_json, save_tiny_model

from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.head_structure import probe_head_structure


@pytest.mark.parametrize(
    ("family", "tied", "norm", "gain_offset", "is_shift_invariant", "position_embedding"),
    [
        ("llama", False, "model.norm", 0, True, None),
        ("llama", True, "model.norm", 0, True, None),
        ("gemma2", False, "model.norm", 1, False, None),  # Its logits are soft-capped.
        ("gpt2", True, "transformer.ln_f", 0, True, "transformer.wpe.weight"),
    ],
)
def test_probe_finds_head_structure(
    tiny_model, family, tied, norm, gain_offset, is_shift_invariant, position_embedding
):
    structure = probe_head_structure(PretrainedModelReader(tiny_model(family, tied=tied)))
    assert (structure.norm_mapping.producer, structure.norm_mapping.gain_offset) == (
        norm,
        gain_offset,
    )
    assert (structure.is_shift_invariant, structure.position_embedding) == (
        is_shift_invariant,
        position_embedding,
    )


def test_probe_accepts_a_high_pad_token_id(tiny_model):
    source = PretrainedModelReader(tiny_model(pad_token_id=500))
    assert probe_head_structure(source).residual_mapping


def measure_quantized_head_kl(model, output, head):
    edit_json(model / "generation_config.json", repetition_penalty=1.0)
    run_quantization(
        model, output, overrides={"*": "f32", head: "q4_0"}, overwrite=True, reparameterize=True
    )
    ids = torch.randint(400, (8, 64), generator=torch.Generator().manual_seed(0))
    return compute_kl(load_original(model)(ids).logits, load_in_transformers(output)(ids).logits)


def test_tied_head_tolerates_row_offset_and_outlier_channel(tmp_path, output):
    model = save_tiny_model(tmp_path / "model", "gpt2", n_inner=256)
    with edit_weights(model) as weights:
        weights["transformer.wte.weight"][:, 5] *= 0.01
    baseline_kl = measure_quantized_head_kl(model, output, "wte")
    with edit_weights(model) as weights:
        shift = 5 * weights["transformer.wte.weight"].std() * torch.randn(64)
        weights["transformer.wte.weight"] += shift
        weights["transformer.wpe.weight"] -= shift
        weights["transformer.ln_f.weight"][5] *= 100
    assert measure_quantized_head_kl(model, output, "wte") < 1.5 * baseline_kl


def test_untied_head_tolerates_row_offset_and_outlier_channels(mutable_model, output):
    baseline_kl = measure_quantized_head_kl(mutable_model, output, "lm_head")
    with edit_weights(mutable_model) as weights:
        head = weights["lm_head.weight"]
        head += 5 * head.std() * torch.randn(64)
        head[:, ::16] *= 8
        weights["model.norm.weight"][::16] /= 8
    assert measure_quantized_head_kl(mutable_model, output, "lm_head") < 2 * baseline_kl


def test_logit_offset_is_preserved_for_repetition_penalty(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights["lm_head.weight"] += 5 * weights["lm_head.weight"].std() * torch.randn(64)
    run_quantization(
        mutable_model, output, overrides={"*": "f32", "lm_head": "q8_0"}, reparameterize=True
    )
    ids = torch.randint(400, (2, 16))
    expected, actual = (
        load_original(mutable_model)(ids).logits,
        load_in_transformers(output)(ids).logits,
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()
