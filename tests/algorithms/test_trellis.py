"""Trellis codes: checked against docs/trellis.md, the rate-distortion bound and the decoder."""

from statistics import NormalDist

import pytest
import torch
from matrices import TRELLIS_FORMATS, create_random_packed, create_random_quantized
from simulated_cuda import HAS_GPU, use_cuda
from simulated_cuda.trace import count_by_location
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import menobit
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats
from menobit.algorithms.output_hessian import OutputHessianAccumulator
from menobit.algorithms.trellis import SQUARED_ERRORS, TrellisQuantizer, compute_shared_parameters
from menobit.errors import MenobitError
from menobit.formats import InputTransform, input_transform, parse_format
from menobit.nn.matmul import decode_weight


def sample_correlated(token_count, width):
    """Return samples whose variance lies mostly in a few directions, as in a real layer."""
    mixing = torch.linalg.qr(torch.randn(width, width))[0] / torch.arange(1, width + 1)[:, None]
    return torch.randn(token_count, width) @ mixing


def compute_mse(weights, format, **options):
    actual = menobit.quantize_tensor(weights, format, **options).dequantize()
    return float((actual - weights).square().mean())


@pytest.mark.parametrize("bits", range(2, 7))
def test_levels_match_documented_hash(bits):
    count = min(2 ** (bits + 3), 256)
    quantiles = [NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)]
    if bits >= 4:
        quantiles = [x + x**3 / 50 for x in quantiles]
    table = [round(127 * x / quantiles[-1]) for x in quantiles]
    matrix = create_random_quantized(f"trellis{bits}", (2, 42))
    decoded = matrix.format.codebook.decode(matrix.codes)
    for codes, levels in zip(matrix.codes, decoded, strict=True):
        stream = bytes(8) + bytes(codes.tolist())
        for column, level in enumerate(levels):
            window = stream[column // 4 * 4 :]
            older, previous, quad = (int.from_bytes(window[n : n + 4], "little") for n in (0, 4, 8))
            state = (previous + 16 * older * (bits <= 4)) * 0x42B2AE35 % 2**32 >> 24
            word = quad * (0x1E377900 + 2 ** (8 - bits)) + state * 0x05EBCA6B
            assert level == table[(word >> 8 * (column % 4) & 255) * count // 256]


@pytest.mark.parametrize(
    ("bits", "max_error"), [(2, 0.078), (3, 0.021), (4, 0.0056), (5, 0.0014), (6, 0.00038)]
)
def test_gaussian_error_approaches_rate_distortion_bound(bits, max_error):
    error = compute_mse(torch.randn(256, 1024), f"trellis{bits}")
    assert error <= max_error and error == pytest.approx(SQUARED_ERRORS[bits], rel=0.03)


def test_wider_beam_lowers_error():
    weights, format = torch.randn(64, 512), parse_format("trellis2")
    narrow, wide = (
        (quantize_weight(weights, format, None, n).dequantize() - weights) for n in (32, 128)
    )
    assert wide.square().sum() < 0.99 * narrow.square().sum()


@pytest.mark.parametrize("format", TRELLIS_FORMATS)
@pytest.mark.parametrize("columns", [1, 3, 96, 128, 129, 224, 225, 330])
def test_search_matches_decoder(format, columns):
    weights, inputs = torch.randn(5, columns), sample_correlated(500, columns)
    factor = factor_for_formats([], inputs.T @ inputs / 500, 500)
    shared = compute_shared_parameters(weights, parse_format(format), factor)
    quantizer = TrellisQuantizer(weights, shared, factor, 32)
    searched, _ = quantizer.quantize_rows(torch.arange(5), weights)
    decoded = quantize_weight(weights, parse_format(format), factor, 32).dequantize()
    torch.testing.assert_close(decoded, searched)


@pytest.mark.parametrize("bits", [2, 4])
def test_feedback_approaches_bound_for_correlated_inputs(bits):
    """The bound is 4⁻ᵇⁱᵗˢ times the geometric mean of the Hessian's eigenvalues."""
    weights, inputs = torch.randn(64, 384), sample_correlated(4000, 384)
    factor = factor_for_formats([], inputs.T @ inputs / 4000, 4000)
    bound = 4.0**-bits * 384 * torch.linalg.eigvalsh(factor.hessian).log().mean().exp()

    def compute_loss(feedback_factor):
        quantized = quantize_weight(weights, parse_format(f"trellis{bits}"), feedback_factor, 32)
        return factor.compute_loss(quantized.dequantize() - weights).mean()

    assert compute_loss(factor) < 1.6 * bound and compute_loss(None) > 5 * bound


@pytest.mark.parametrize("outlier_rank", [1, 8, 48])
def test_feedback_is_stable_at_two_bits(outlier_rank):
    """The last columns must compensate all earlier errors in the high-variance directions."""
    weights, inputs = torch.randn(64, 384), torch.randn(40000, 384)
    inputs += 100 * torch.randn(40000, outlier_rank) @ torch.randn(outlier_rank, 384)
    factor = factor_for_formats([], inputs.T @ inputs / 40000, 40000)
    coarse, fine = (
        factor.compute_loss(
            quantize_weight(weights, parse_format(name), factor, 32).dequantize() - weights
        )
        for name in ("trellis2", "trellis4")
    )
    assert coarse.mean() < 1.5 * 16 * fine.mean()


@pytest.mark.parametrize("format", ["trellis3", "trellis5-mean"])
def test_gpu_solve_never_synchronizes_and_matches_cpu_loss(format):
    weights, inputs = torch.randn(24, 160) + 1, sample_correlated(500, 160)
    hessian, format = inputs.T @ inputs / 500, parse_format(format)
    factor = factor_for_formats([], hessian, 500)
    expected = quantize_weight(weights, format, factor, 32).dequantize()
    with use_cuda() as trace:
        arguments = weights.cuda(), format, factor_for_formats([], hessian.cuda(), 500), 32
        if HAS_GPU:
            quantize_weight(*arguments)  # the kernel's check on first use synchronizes
        trace.synchronizations.clear()
        trace.host_copies.clear()
        matrix = quantize_weight(*arguments)
        assert not count_by_location(trace.synchronizations + trace.host_copies)
        assert all(field.is_cuda for field in vars(matrix).values() if torch.is_tensor(field))
        actual = matrix.dequantize().cpu()
    actual_loss, loss = (float(factor.compute_loss(x - weights).sum()) for x in (actual, expected))
    assert actual_loss == pytest.approx(loss, rel=0.1)


def test_row_subset_matches_full_matrix():
    weights, format = torch.randn(20, 64), parse_format("trellis3-mean")
    subset = quantize_weight(weights[8:], format, None, 32, full_weight=weights).dequantize()
    torch.testing.assert_close(subset, quantize_weight(weights, format, None, 32).dequantize()[8:])


def test_row_feedback_lowers_loss():
    weights, gradients = torch.randn(96, 128) + 1, sample_correlated(4000, 96)
    accumulator = OutputHessianAccumulator(weights.norm(dim=1), 96)
    for half in gradients.chunk(2):
        accumulator.add_batch(half)

    def compute_loss(output_factor):
        quantized = quantize_weight(
            weights, parse_format("trellis3-mean"), None, 32, output_factor=output_factor
        )
        return (gradients @ (quantized.dequantize() - weights)).square().sum()

    assert compute_loss(accumulator.compute_factor()) < 0.5 * compute_loss(None)


def test_heavy_tails_outlier_channels_and_mean_row_keep_gaussian_error():
    heavy_tailed = torch.distributions.StudentT(4).sample((256, 576)) / 2**0.5
    assert compute_mse(heavy_tailed, "trellis3") < 0.022
    gaussian, mean = torch.randn(256, 576), 3 * torch.randn(576)
    assert compute_mse(gaussian + mean, "trellis3-mean") < 0.022
    assert compute_mse(gaussian + mean, "trellis3") > 0.1
    gaussian[:, 7] *= 40
    assert compute_mse(gaussian, "trellis3") < 0.03


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e25])
def test_trellis_handles_extreme_magnitudes_and_pruned_rows(size):
    weights = torch.randn(64, 200)
    weights[3] = 0
    actual = menobit.quantize_tensor(weights * size, "trellis4").dequantize() / size
    assert not actual[3].any() and (actual - weights).square().mean() < 0.006
    assert not menobit.quantize_tensor(weights * 0, "trellis4-mean").dequantize().any()


def test_hessian_and_embedding_are_rotated_in_chunks(monkeypatch):
    weights, inputs = torch.randn(40, 96), sample_correlated(400, 96)
    matrix, packed = create_random_packed("trellis3-mean", (50, 96))

    def compute_loss():
        actual = menobit.quantize_tensor(weights, "trellis3", inputs=inputs).dequantize()
        return float(((actual - weights) @ inputs.T).norm())

    def record_rotation(rows):
        row_counts.append(len(rows))
        return apply_hadamard(rows)

    expected_loss, expected = compute_loss(), matrix.dequantize()
    row_counts, apply_hadamard = [], input_transform.apply_hadamard
    monkeypatch.setattr(input_transform, "_ELEMENT_CHUNK_SIZE", 1000)
    monkeypatch.setattr(input_transform, "apply_hadamard", record_rotation)
    assert compute_loss() == pytest.approx(expected_loss, rel=0.05)
    assert (decode_weight(packed.packing, packed.data) - expected).norm() < 1e-6 * expected.norm()
    assert max(row_counts) == len(weights)


def test_channel_scales_need_no_float8_operations():
    class WithoutFloat8(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            assert func.is_view or getattr(args[0], "dtype", None) != torch.float8_e4m3fn
            return func(*args, **kwargs or {})

    patterns = [pattern for pattern in range(256) if pattern % 128 != 127]  # all but NaN
    scales = torch.tensor(patterns, dtype=torch.uint8).view(torch.float8_e4m3fn)
    with WithoutFloat8():
        actual = InputTransform(scales).transform_weights(torch.ones(len(scales)))
    assert torch.equal(actual, scales.float())


def test_dequantize_ignores_autocast():
    quantized = menobit.quantize_tensor(torch.randn(8, 64), "trellis6")
    with torch.autocast("cpu"):
        actual = quantized.dequantize()
    assert torch.equal(actual, quantized.dequantize())


def test_nbits_counts_all_stored_fields():
    quantized = menobit.quantize_tensor(torch.randn(32, 64), "trellis3-mean")
    assert quantized.nbits == 32 * 64 * 3 + 32 * 16 + 64 * (8 + 1 + 16)


@pytest.mark.parametrize("arithmetic", ["int8", "float", "exact"])
def test_trellis_module_survives_save_and_load(tmp_path, arithmetic):
    def create_network():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Embedding(50, 96), nn.Linear(96, 96), nn.Conv1d(7, 9, 3), nn.Linear(94, 5)
        )

    ids, model = torch.randint(50, (40, 7)), create_network()
    overrides = {"0.weight": "trellis5-mean"}
    menobit.quantize(
        model, "trellis5-mean", calibration=[ids], overrides=overrides, arithmetic=arithmetic
    )
    expected = create_network()(ids)
    error = (model(ids) - expected).norm() / expected.norm()
    assert 0.005 < error < 0.08
    menobit.save(model, tmp_path / "saved")
    assert torch.equal(menobit.load(tmp_path / "saved", create_network())(ids), model(ids))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: menobit.quantize_tensor(x, "trellis7"), "trellis2 to trellis6"),
        (lambda x: menobit.quantize_tensor(x, "trellis3-g64"), "no format"),
        (lambda x: menobit.quantize_tensor(x, "trellis3", clip="search"), "cannot be clipped"),
        (lambda x: menobit.quantize_tensor(x, "trellis3", transform="hadamard"), "no transform"),
        (lambda x: menobit.quantize_tensor(x * 1e37, "trellis3"), "cannot hold"),
        (lambda x: menobit.quantize_activations(x, "trellis3"), "Activations cannot be"),
        (lambda x: menobit.prepare_qat(nn.Linear(8, 8), "trellis3"), "cannot be trained"),
    ],
)
def test_invalid_trellis_arguments_raise(call, message):
    with pytest.raises(MenobitError, match=message):
        call(torch.randn(8, 8))
