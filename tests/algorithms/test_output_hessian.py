import pytest
import torch

from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.output_hessian import OutputHessianAccumulator
from menobit.formats import parse_format

ROWS = 100


def fit_factor(weight, gradients, block_size=64):
    accumulator = OutputHessianAccumulator(weight.norm(dim=1), block_size)
    for batch in gradients.chunk(4):
        accumulator.add_batch(batch)
    return accumulator.compute_factor()


def sample_gradients(token_count):
    """Return gradients whose variance lies mostly in six directions."""
    directions = torch.randn(6, ROWS, generator=torch.Generator().manual_seed(1))
    return torch.randn(token_count, 6) @ directions + torch.randn(token_count, ROWS)


def fake_quantize(weight, name, factor):
    return quantize_weight(weight, parse_format(name), None, 8, output_factor=factor).dequantize()


def compute_loss(weight, name, factor, gradients):
    return float((gradients @ (weight - fake_quantize(weight, name, factor))).square().mean())


@pytest.mark.parametrize("name", ["int4-g64", "q4_k", "nvfp4", "int4-row", "fp8-e4m3-b32"])
def test_row_feedback_lowers_loss_at_least_as_predicted(name):
    weight, held_out = torch.randn(ROWS, 256), sample_gradients(2000)
    factor = fit_factor(weight, sample_gradients(2000))
    baseline = compute_loss(weight, name, None, held_out)
    ratio = compute_loss(weight, name, factor, held_out) / baseline
    assert ratio < float(factor.loss_fractions.mean()) < 0.55


def test_factor_stays_valid_after_row_scaling():
    weight, held_out = torch.randn(ROWS, 256), sample_gradients(2000)
    scales = torch.rand(ROWS) + 0.1
    factor = fit_factor(weight, sample_gradients(2000))
    folded = compute_loss(weight / scales[:, None], "int4-g64", factor, held_out * scales)
    assert folded == pytest.approx(compute_loss(weight, "int4-g64", factor, held_out), rel=0.1)


def test_compute_factor_returns_none_for_uncorrelated_gradients():
    weight = torch.randn(ROWS, 64)
    assert fit_factor(weight, torch.randn(200, ROWS)) is None
    assert fit_factor(weight, torch.zeros(200, ROWS)) is None


@pytest.mark.parametrize("rows", [slice(0, 5), slice(2, None)], ids=["a few", "nearly all"])
def test_rows_with_small_gradients_get_bounded_updates(rows):
    weight, gradients = torch.randn(ROWS, 256), sample_gradients(2000)
    gradients[:, rows] /= 300
    factor = fit_factor(weight, gradients)
    values = fake_quantize(weight, "int4-g64", factor)
    assert ((values - weight).norm(dim=1) / weight.norm(dim=1)).max() < 0.2


def test_pruned_rows_stay_zero_and_cause_no_updates():
    weight = torch.randn(ROWS, 64)
    weight[::7] = 0
    factor = fit_factor(weight, sample_gradients(2000))
    values = fake_quantize(weight, "int8-g64", factor)
    assert not values[::7].any()
    assert (values - weight).abs().max() < 0.1
