"""Tuning norms and biases after quantization."""

import json
import math
from dataclasses import replace

import pytest
import torch
from jobs import compute_kl, load_in_transformers, load_original, shrink_plan

import menobit
from menobit.algorithms.norm_tuning import compute_kl_and_gradient
from menobit.calibration.blockwise import quantization


def quantize_with_tuning(model, output, min_tuning_kl=0):
    """Return the bytes of the output. `min_tuning_kl=math.inf` disables tuning."""
    plan = menobit.plan(model, output, format="q4_0", overwrite=True, reparameterize=True)
    plan = shrink_plan(plan, sequence_count=38)
    config = replace(plan.config, min_tuning_kl=min_tuning_kl, correct_upstream_error=False)
    menobit.run(replace(plan, config=config))
    return output.read_bytes()


@pytest.fixture
def model(tiny_model):
    return tiny_model("gpt2", n_inner=256)


@pytest.fixture
def untuned_bytes(model, output):
    return quantize_with_tuning(model, output, min_tuning_kl=math.inf)


def test_kl_gradient_matches_autograd(monkeypatch):
    monkeypatch.setattr("menobit.algorithms.norm_tuning._LOGIT_CHUNK_SIZE", 100)
    reference, quantized = torch.randn(1, 7, 30), torch.randn(1, 7, 30, requires_grad=True)
    expected = torch.nn.functional.kl_div(
        quantized.log_softmax(-1), reference.softmax(-1), reduction="sum"
    )
    actual, gradient = compute_kl_and_gradient(reference, quantized.detach())
    assert actual == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, quantized)[0])


def test_tuning_lowers_held_out_kl_deterministically(model, output, untuned_bytes):
    ids = torch.randint(400, (32, 48))
    expected = load_original(model)(ids).logits
    before = compute_kl(expected, load_in_transformers(output)(ids).logits)
    tuned_bytes = quantize_with_tuning(model, output)
    assert compute_kl(expected, load_in_transformers(output)(ids).logits) < 0.98 * before
    assert quantize_with_tuning(model, output) == tuned_bytes


def test_tuning_lowers_kl_of_rotated_model(mutable_model, output, monkeypatch):
    monkeypatch.setattr("menobit.calibration.blockwise.rotation_search._MAX_LOSS_RATIO", math.inf)
    # Norm weights stored 20% too large give tuning an error to correct.
    monkeypatch.setattr(quantization, "_round_to_dtype", lambda target, name, values: 1.2 * values)
    ids, losses = torch.randint(400, (32, 48)), []
    original = load_original(mutable_model)
    for min_kl in (math.inf, 0):
        quantize_with_tuning(mutable_model, output, min_tuning_kl=min_kl)
        reloaded = load_in_transformers(output)
        losses.append(compute_kl(original(ids).logits, reloaded(ids).logits))
    assert json.loads(output.with_suffix(".recipe.json").read_text())["stream"] == "rotated"
    assert losses[1] < 0.98 * losses[0]


def test_tuning_is_discarded_if_kl_increases(model, output, untuned_bytes, monkeypatch):
    monkeypatch.setattr("menobit.algorithms.norm_tuning._LEARNING_RATE", -0.05)
    assert quantize_with_tuning(model, output) == untuned_bytes
