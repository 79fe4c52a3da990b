"""Reproducing published figures through the public API."""

import math

import pytest
import reference_figures as figures
import torch
from pytest import approx

import menobit
from menobit import quantize_tensor

WEIGHTS, INPUTS, ACTIVATIONS, OUTLIER_WEIGHTS = figures.sample_tensors()


def approx_two_decimals(*values):
    return approx(values, abs=0.0051)


def test_integer_errors_match_published_values():
    rows = [
        (bits, error, *rest)
        for bits, error, _, *rest in figures.iterate_integer_rows(WEIGHTS, INPUTS)
    ]
    assert rows == [
        approx_two_decimals(8, 1.04, 0.60, 4.00, 0.95),
        approx_two_decimals(6, 4.22, 2.43, 3.28, 3.31),
        approx_two_decimals(4, 18.71, 10.77, 2.47, 11.42),
        approx_two_decimals(3, 43.36, 24.96, 1.95, 21.44),
    ]


def test_fp8_errors_match_published_values():
    gaussian, heavy_tailed = figures.iterate_float_rows(WEIGHTS, OUTLIER_WEIGHTS, INPUTS)
    assert (gaussian[1], heavy_tailed[1]) == approx((4.6, 34.5), abs=0.05)
    assert gaussian[2:] == approx_two_decimals(1.04, 0.60, 2.66, 5.22)
    assert heavy_tailed[2:] == approx_two_decimals(7.83, 1.55, 2.50, 5.25)


@pytest.mark.parametrize(("peak", "best_format"), [(11.3, "int8-f32"), (12.1, "fp8-e4m3")])
def test_int8_beats_e4m3_below_a_peak_of_twelve_sigma(peak, best_format):
    weights = WEIGHTS.clone()
    weights[0, 0] = peak
    errors = {name: menobit.analyze(weights, name).measured for name in ("int8-f32", "fp8-e4m3")}
    assert min(errors, key=errors.get) == best_format


@pytest.mark.parametrize(("name", "mantissa_bits"), [("fp8-e4m3", 3), ("fp8-e5m2", 2)])
def test_fp8_relative_error_follows_mantissa_bits(name, mantissa_bits):
    values = 2 ** (8 * torch.rand(100_000))
    relative = (quantize_tensor(values, name).dequantize() - values) / values
    assert 0.85 < relative.abs().max() / 2 ** -(mantissa_bits + 1) <= 1
    assert relative.square().mean().sqrt() / 2**-mantissa_bits == approx(0.21, abs=0.005)


def test_activation_errors_match_published_values():
    per_tensor, split, llm_int8 = (
        error for _, error in figures.iterate_activation_rows(WEIGHTS, ACTIVATIONS)
    )
    assert (per_tensor, split) == approx_two_decimals(7.28, 0.20)
    assert llm_int8 < split
    peaks = list(menobit.outlier_channels(ACTIVATIONS, threshold=0).items())
    largest = {channel for channel, _ in peaks[:3]}
    assert largest == menobit.outlier_channels(ACTIVATIONS).keys() == {7, 133, 401}
    assert (peaks[0][1], peaks[3][1]) == approx((167.6, 4.7), abs=0.05)


@pytest.mark.parametrize("bits", [8, 6, 4, 3, 2])
def test_noise_model_holds_down_to_three_bits(bits):
    analysis = menobit.analyze(WEIGHTS, f"int{bits}-f32")
    theoretical_error = WEIGHTS.abs().max() / (
        math.sqrt(12) * WEIGHTS.std() * (2 ** (bits - 1) - 1)
    )
    assert analysis.predicted == approx(float(theoretical_error), rel=1e-3)
    assert (analysis.measured == approx(analysis.predicted, rel=0.01)) == (bits > 2)
    assert (analysis.caveat is None) == (bits > 2)


def test_zero_point_matches_affine_formula():
    weights = WEIGHTS + 1
    scale = (weights.max() - weights.min()) / 15
    zero = (-weights.min() / scale).round()
    quantized = quantize_tensor(weights, "int4-asym-f32")
    assert torch.equal(quantized.codes.float(), ((weights / scale).round() + zero).clamp(0, 15))
    assert torch.equal(quantized.dequantize(), (quantized.codes - zero) * scale)


def test_bill_matches_published_sizes():
    _, bits, sizes, ratios = zip(*figures.iterate_storage_rows(), strict=True)
    assert bits == (20, 12, 8, 6, 5, 4.5, 4.25)
    assert sizes == (160, 96, 64, 48, 40, 36, 34)
    assert ratios == approx_two_decimals(0.80, 1.33, 2.00, 2.67, 3.20, 3.56, 3.76)
    vector = WEIGHTS[0, :64]
    symmetric, kept, offset = (
        quantize_tensor(vector, f"int4-g16{s}") for s in ("", "-keep1", "-offset")
    )
    assert (symmetric.nbits, kept.nbits, kept.nbytes, offset.nbytes) == (320, 338, 43, 48)
    assert str(kept.bill).startswith("63×4 codes + 4×16 scales + 1×22 outliers = 338 bits")
    assert kept.bill.ratio == approx(2.98, abs=0.005)


def test_group_sizes_respect_ceiling():
    vector = WEIGHTS[0, :64]
    expected = {2: 8, 3: 8, 4: 16, 5: "none", 6: "none", 8: "none"}
    assert dict(figures.iterate_smallest_groups(vector, 5)) == expected
    assert menobit.best_group_size(vector, "int4", 4.25).group == 64
    assert menobit.best_group_size(vector, "int4", 4.24) is None


def test_best_group_size_uses_measured_error():
    vector = torch.tensor([7.0, 1, 2, 3, 6, 5, 4, 3])
    errors = {
        choice.group: choice.mean_squared for choice in menobit.group_sizes(vector, "int4", 8)
    }
    assert errors[4] > errors[8] == 0
    assert menobit.best_group_size(vector, "int4", 8).group == 8


def test_int1_needs_an_offset():
    assert not quantize_tensor(WEIGHTS, "int1-g64").dequantize().any()
    assert quantize_tensor(WEIGHTS, "int1-g64-offset").codes.unique().tolist() == [0, 1]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("suffix", ["", "-offset"])
def test_scale_error_and_outlier_invariants_hold(bits, suffix):
    vectors = torch.randn(50, 64) * torch.randn(50, 64).exp()
    coarse, fine = (quantize_tensor(vectors, f"int{bits}-g{g}-f32{suffix}") for g in (16, 8))
    assert (fine.scales <= coarse.scales.repeat_interleave(2, 1)).all()
    error = (coarse.dequantize() - vectors).abs()
    assert (error <= 0.5001 * coarse.scales.repeat_interleave(16, 1)).all()
    with_outlier = vectors.clone()
    with_outlier[0, 0] = 1000
    kept = quantize_tensor(with_outlier, f"int{bits}-g16-f32{suffix}-keep1").dequantize().flatten()
    assert kept[0] == 1000 and torch.equal(kept[16:], coarse.dequantize().flatten()[16:])
    rest = quantize_tensor(vectors[0, 1:16], f"int{bits}-f32{suffix}").dequantize()
    assert torch.equal(kept[1:16], rest)


def test_example_group_matches_published_codes():
    quantized = quantize_tensor(figures.GROUP, "int4-g16-away")
    assert quantized.codes.tolist() == [3, 6, -7, -3, 3, -4, 3, 7, -6, -2, 3, -5, 2, 7, -5, -1]
    assert float(quantized.scales) == approx(0.743 / 7, rel=5e-4)
    analysis = menobit.analyze(figures.GROUP, "int4-g16-away")
    assert (round(analysis.mean_squared, 6), round(analysis.largest, 3)) == (0.000716, 0.051)


def test_rotation_reduces_attention_error_with_outliers():
    *_, (_, fp8, rotated_fp8, int8, rotated_int8) = figures.iterate_attention_rows()
    assert rotated_fp8 < 0.8 * fp8 and rotated_int8 < 0.6 * int8


def test_example_prints_remaining_figures(capsys):
    figures.main()
    printed = capsys.readouterr().out
    assert all(figure in printed for figure in ("11.9%", "4.56σ", "2.63σ", "18.71", "338 bits"))
