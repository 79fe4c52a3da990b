"""menobit.quantize_tensor and the other functions on single tensors."""

import gfloat
import numpy as np
import pytest
import torch
from gfloat import formats as oracles

import menobit
from menobit import MenobitError, quantize_tensor
from menobit.algorithms.clipping import compute_aciq_threshold
from menobit.formats import parse_format
from menobit.formats.bitpacking import pack_bits, unpack_bits
from menobit.formats.input_transform import apply_hadamard
from menobit.sizes import ceil_div

MINIFLOAT_ORACLES = {
    "fp8-e4m3": oracles.format_info_ocp_e4m3,
    "fp8-e5m2": oracles.format_info_ocp_e5m2,
    "mxfp4": oracles.format_info_ocp_e2m1,
}
FORMAT_NAMES = [
    *("int2-g32-asym", "int3-g96", "int4", "int4-row", "int4-g64", "int4-g128-offset", "int4-g512"),
    *("int4-b32x48-asym", "int4-row-offset", "int4-g64-keep50", "int4-g64-offset-keep50"),
    *("int8-g32-bf16", "fp8-e4m3", "fp8-e4m3-g128", "fp8-e5m2-row", "fp8-e4m3-b128"),
    *("nvfp4", "mxfp4", "nf4", "q4_0", "q4_k"),
]


def sample_weights_and_inputs(columns=256):
    """Return weights and two samples of correlated inputs with a few outlier channels."""
    mixing = torch.eye(columns) + 0.08 * torch.randn(columns, columns)
    inputs = torch.randn(2, 4096, columns) @ mixing
    inputs[..., ::37] *= 12
    return torch.randn(70, columns) * 0.05, *inputs


def compute_output_error(weights, quantized, inputs, **options):
    reference = inputs @ weights.T
    return float(
        (menobit.linear(inputs, quantized, **options) - reference).norm() / reference.norm()
    )


@pytest.mark.parametrize("name", MINIFLOAT_ORACLES)
@pytest.mark.parametrize("ties", ["even", "away"])
def test_minifloat_levels_and_ties_match_gfloat(name, ties):
    codebook, oracle = parse_format(name).codebook, MINIFLOAT_ORACLES[name]
    points = [gfloat.decode_float(oracle, pattern).fval for pattern in range(2**oracle.k)]
    assert list(codebook.levels) == sorted({point for point in points if np.isfinite(point)})
    middle = len(codebook.levels) // 2
    assert list(codebook.levels[middle:]) == points[: middle + 1]
    levels = torch.tensor(codebook.levels)
    midpoints = (levels[1:] + levels[:-1]) / 2
    neighbours = [midpoints.nextafter(torch.tensor(side)) for side in (-np.inf, np.inf)]
    values = torch.cat([levels, midpoints, *neighbours, levels * 1e3])
    mode = gfloat.RoundMode.TiesToEven if ties == "even" else gfloat.RoundMode.TiesToAway
    expected = [gfloat.round_float(oracle, value, mode, sat=True) for value in values.tolist()]
    assert codebook.decode(codebook.encode(values, ties)).tolist() == expected


def test_mxfp4_matches_gfloat():
    blocks = torch.randn(40, 32) * 10 ** torch.linspace(-9, 9, 40)[:, None]
    oracle = oracles.format_info_mxfp4_e2m1
    expected = [
        gfloat.quantize_block(oracle, b, gfloat.compute_scale_amax) for b in blocks.double().numpy()
    ]
    np.testing.assert_array_equal(quantize_tensor(blocks, "mxfp4").dequantize(), np.array(expected))


def test_nvfp4_has_e4m3_group_scales_and_a_tensor_scale():
    weights = torch.randn(8, 64)
    quantized, tensor_scale = quantize_tensor(weights, "nvfp4"), weights.abs().max() / (6 * 448)
    absmax = weights.view(8, 4, 16).abs().amax(-1)
    assert torch.equal(
        quantized.scales, (absmax / 6 / tensor_scale).to(torch.float8_e4m3fn).float() * tensor_scale
    )
    assert quantized.nbits == 512 * 4 + 32 * 8 + 32


def test_nf4_levels_match_qlora():
    levels = parse_format("nf4").codebook.levels
    published = (-1, -0.6961928, -0.0910500, 0, 0.0795803, 0.7229568, 1)
    assert [levels[i] for i in (0, 1, 6, 7, 8, 14, 15)] == pytest.approx(published, abs=2e-7)


def test_aciq_thresholds_match_published_values():
    gaussian, laplace = (
        [compute_aciq_threshold(d, b) for b in range(2, 9)] for d in ("gaussian", "laplace")
    )
    assert gaussian == pytest.approx([1.71, 2.15, 2.55, 2.93, 3.28, 3.61, 3.92], abs=0.011)
    assert laplace == pytest.approx([2.83, 3.89, 5.03, 6.20, 7.41, 8.64, 9.89], abs=0.011)


@pytest.mark.parametrize("name", ["int4", "int4-row", "int3-offset"])
@pytest.mark.parametrize("distribution", ["gaussian", "laplace"])
def test_aciq_error_is_near_clip_search_on_matching_distribution(name, distribution):
    distribution_class = (
        torch.distributions.Normal if distribution == "gaussian" else torch.distributions.Laplace
    )
    weights = distribution_class(3.0 * ("offset" in name), 1.0).sample((40, 4000))
    rtn, closed_form, searched = (
        (quantize_tensor(weights, name, clip=clip).dequantize() - weights).norm()
        for clip in (None, distribution, "search")
    )
    assert 0.999 * searched <= closed_form < min(1.08 * searched, 0.9 * rtn)


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_are_packed_contiguously(bits):
    codes = torch.randint(2**bits, (1003,), dtype=torch.uint8)
    stream = np.unpackbits(codes.numpy()[:, None], axis=1, count=bits, bitorder="little")
    np.testing.assert_array_equal(pack_bits(codes, bits), np.packbits(stream, bitorder="little"))
    assert torch.equal(unpack_bits(pack_bits(codes, bits), bits, 1003), codes)
    assert len(quantize_tensor(codes, f"int{bits}-asym-keep3").packed) == ceil_div(1000 * bits, 8)


def test_ties_round_to_even_or_away_from_zero():
    midpoints = [0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 7]
    assert quantize_tensor(midpoints, "int4").codes.tolist() == [0, 2, 2, 0, -2, 0, 7]
    assert quantize_tensor(midpoints, "int4-away").codes.tolist() == [1, 2, 3, -1, -3, 0, 7]


@pytest.mark.parametrize("suffix", ["", "-asym", "-offset"])
@pytest.mark.parametrize(
    ("tile", "height", "width"), [("g48", 1, 48), ("row", 1, 100), ("b8x32", 8, 32)]
)
def test_tiles_are_quantized_independently_including_partial_tiles(suffix, tile, height, width):
    weights = torch.randn(20, 100) + 2
    quantized = quantize_tensor(weights, f"int3-{tile}{suffix}")
    separate = [
        [quantize_tensor(t, f"int3{suffix}") for t in tile_row.split(width, 1)]
        for tile_row in weights.split(height)
    ]
    expected = torch.cat(
        [torch.cat([tile.dequantize() for tile in tile_row], 1) for tile_row in separate]
    )
    assert torch.equal(quantized.dequantize(), expected)
    assert quantized.nbits == sum(tile.nbits for tile_row in separate for tile in tile_row)


def test_float_offset_suits_positive_groups_and_zero_point_preserves_zero():
    weights = torch.rand(64) + 5
    offset, zero_point = (
        menobit.analyze(weights, f"int4-{suffix}").measured for suffix in ("offset", "asym")
    )
    assert offset < 0.3 * zero_point
    assert quantize_tensor([0.0, -0.37, 1.9], "int3-asym").dequantize()[0] == 0


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("transform", [None, "smoothquant", "awq", "hadamard", ("awq", "hadamard")])
def test_gptq_beats_rtn_for_every_format_and_transform(name, transform):
    weights, calibration, held_out = sample_weights_and_inputs(256 if name.startswith("q") else 300)
    rtn, gptq = (
        quantize_tensor(weights, name, method=method, transform=transform, inputs=calibration)
        for method in ("nearest", "gptq")
    )
    assert (
        compute_output_error(weights, gptq, held_out)
        < 0.92 * compute_output_error(weights, rtn, held_out)
        < 0.6
    )
    torch.testing.assert_close(
        menobit.linear(held_out, gptq), held_out @ gptq.dequantize().T, atol=1e-3, rtol=0
    )
    assert gptq.nbits == rtn.nbits


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_scale_search_beats_rtn_and_preserves_zeros(name):
    weights = torch.randn(70, 512)
    rtn, searched = (
        quantize_tensor(weights, name, method=m).dequantize() for m in ("nearest", "search")
    )
    assert (searched - weights).norm() <= (rtn - weights).norm()
    for method in ("nearest", "search", "gptq"):
        zeros = quantize_tensor(weights * 0, name, method=method, inputs=weights)
        assert not zeros.dequantize().any()


@pytest.mark.parametrize("width", [1, 96, 107, 214, 576, 8192])
def test_hadamard_is_orthogonal_and_incoherent_at_any_width(width):
    basis_vectors = torch.eye(width)[:300]
    rotated = apply_hadamard(basis_vectors)
    torch.testing.assert_close(
        rotated @ rotated.T, basis_vectors @ basis_vectors.T, atol=1e-5, rtol=0
    )
    assert rotated.abs().max() <= 1.001 * (2 / width) ** 0.5
    weights, inputs = torch.randn(5, width), torch.randn(7, width)
    options = {"method": "nearest", "transform": ["smoothquant", "hadamard"], "inputs": inputs}
    lossless = quantize_tensor(weights, "f32", **options)
    assert compute_output_error(weights, lossless, inputs) < 1e-5
    assert lossless.nbits == 32 * weights.numel() + 17 * width


def test_transforms_reduce_error_with_outlier_channels():
    weights, calibration, held_out = sample_weights_and_inputs()

    def measure_error(name, transform=None, **options):
        quantized = quantize_tensor(
            weights, name, method="nearest", transform=transform, inputs=calibration
        )
        return compute_output_error(weights, quantized, held_out, **options)

    assert measure_error("int4-g64", "awq") < 0.7 * measure_error("int4-g64")
    for activations in ("int8", "int8-static"):
        options = {"activations": activations, "calibration": calibration}
        for transform in ("smoothquant", "hadamard"):
            assert measure_error("int8-row", transform, **options) < 0.7 * measure_error(
                "int8-row", **options
            )
    assert measure_error("int8-row", activations="llm.int8") < 0.7 * measure_error(
        "int8-row", activations="int8"
    )


def test_llm_int8_equals_integer_matmul_plus_outlier_columns():
    weights, inputs = quantize_tensor(torch.randn(32, 64), "int8-row-f32"), torch.randn(24, 64)
    inputs[3, 5], inputs[9, 40] = 6.0, -50
    outliers = inputs * torch.isin(torch.arange(64), torch.tensor([5, 40]))
    scales = (inputs - outliers).abs().amax(1, keepdim=True) / 127
    integers = ((inputs - outliers) / scales).round().int() @ weights.codes.T
    expected = integers * scales * weights.scales.T + outliers @ weights.dequantize().T
    torch.testing.assert_close(menobit.linear(inputs, weights, activations="llm.int8"), expected)


def test_block_fp8_matches_torch_cast_with_float32_accumulation():
    weights, inputs, expected = torch.randn(128, 384), torch.randn(5, 384), 0

    def cast_to_fp8(values, absmax):
        return (values / (absmax / 448)).to(torch.float8_e4m3fn).float(), absmax / 448

    for w, x in zip(weights.split(128, 1), inputs.split(128, 1), strict=True):
        (w, w_scale), (x, x_scales) = (
            cast_to_fp8(w, w.abs().max()),
            cast_to_fp8(x, x.abs().amax(1, True)),
        )
        expected += x @ w.T * w_scale * x_scales
    actual = menobit.linear(
        inputs, quantize_tensor(weights, "fp8-e4m3-b128"), activations="fp8-e4m3-g128"
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_static_activation_scale_saturates():
    rounded = menobit.quantize_activations(
        [0.4, 500, -500], "int8-static", calibration=[-127.0, 0, 127]
    )
    assert rounded.tolist() == [0, 127, -127]


def test_fp8_attention_approximates_float_attention():
    query, key, value = torch.randn(3, 2, 40, 96)
    reference = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    actual = menobit.fp8_attention(query, key, value, causal=True)
    assert 0.005 < (actual - reference).norm() / reference.norm() < 0.07


@pytest.mark.parametrize(
    "name", ["int4-g64-asym", "int5-row", "fp8-e4m3", "nf4", "q4_k", "bf16", "int4-keep9"]
)
def test_analyze_prediction_is_near_measured_error(name):
    analysis = menobit.analyze(torch.randn(64, 256), name)
    assert analysis.caveat is None
    assert analysis.predicted == pytest.approx(analysis.measured, rel=0.12)


@pytest.mark.parametrize(
    ("modify", "name", "expected_phrase"),
    [
        (lambda w: w * (w > 0), "int4", "zero"),
        (lambda w: w.index_fill(0, torch.tensor(0), 500), "int4", "twice"),
        (lambda w: w, "int4-g2", "small a group"),
        (lambda w: w, "int1", "every scale"),
    ],
)
def test_analyze_reports_caveat_when_noise_model_does_not_apply(modify, name, expected_phrase):
    assert expected_phrase in menobit.analyze(modify(torch.randn(4096)), name).caveat


def test_quantize_tensor_accepts_any_container_without_modifying_it():
    weights = torch.randn(3, 4, 10, dtype=torch.bfloat16).transpose(0, 1).requires_grad_()
    before = weights.detach().float()
    expected = quantize_tensor(before.reshape(12, 10), "INT4-G4").dequantize().view(4, 3, 10)
    for container in (weights, before.numpy(), before.tolist(), before):
        assert torch.equal(quantize_tensor(container, "int4-g4").dequantize(), expected)
    assert torch.equal(weights, before)


@pytest.mark.parametrize(
    ("weights", "name", "options", "message"),
    [
        ([1.0, float("nan")], "int4", {}, "NaN"),
        ([1e-9], "int4", {}, "cannot hold"),
        ([1e7], "int4", {}, "cannot hold"),
        ([], "int4", {}, "empty"),
        (["a"], "int4", {}, "numbers"),
        ([1.0], "int9", {}, "no format"),
        ([1.0], "int4-g0", {}, "unknown part"),
        ([1.0], "int4-row-g8", {}, "contradicts"),
        ([1.0], "fp8-e4m3-asym", {}, "only integers"),
        ([1.0], "nvfp4-g32", {}, "fixes its own"),
        ([1.0], "q4_k", {}, "whole blocks"),
        ([1.0], "int4-keep1", {}, "no weight to round"),
        ([1.0], "nf4", {"clip": "gaussian"}, "ACIQ"),
        ([1.0], "int4", {"clip": -1}, "clip must"),
        ([1.0], "int4-away", {"method": "search"}, "tie rule"),
        ([1.0], "int4", {"method": "gptq"}, "calibration inputs"),
        ([1.0], "int4", {"transform": "awq"}, "calibration inputs"),
        ([1.0], "int4", {"inputs": [[1.0, 2.0]]}, "must be 1 long"),
    ],
)
def test_quantize_tensor_rejects_invalid_arguments(weights, name, options, message):
    with pytest.raises(MenobitError, match=message):
        quantize_tensor(weights, name, **options)


def test_analyze_accepts_a_transposed_tensor_with_outliers():
    weight, name = torch.randn(64, 32).T, "int4-g16-keep3"
    assert menobit.analyze(weight, name) == menobit.analyze(weight.contiguous(), name)
