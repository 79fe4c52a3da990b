import gguf
import pytest
import torch

from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats, factor_hessian
from menobit.formats import FORMATS
from menobit.formats.ggml import pack_blocks

QUANTIZED_FORMATS = {name: format for name, format in FORMATS.items() if format.codebook}
parametrize_formats = pytest.mark.parametrize(
    "format", QUANTIZED_FORMATS.values(), ids=QUANTIZED_FORMATS
)


def sample_inputs(token_count, columns=512):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.eye(columns) + 0.06 * torch.randn(columns, columns, generator=generator)
    scales = torch.rand(columns, generator=generator).add(0.3)
    return torch.randn(token_count, columns) @ mixing * scales


def quantize(weight, format, inputs=None, candidate_count=16):
    """Without `inputs`, the Hessian is the identity, so there is no error feedback."""
    hessian = torch.eye(weight.shape[1]) if inputs is None else inputs.T @ inputs / len(inputs)
    factor = factor_for_formats([format], hessian, len(inputs) if inputs is not None else 10**9)
    return quantize_weight(weight, format, factor, candidate_count)


def compute_error(weight, quantized, inputs):
    return float((inputs @ (weight - quantized.dequantize()).T).square().mean())


@parametrize_formats
def test_feedback_and_scale_search_each_lower_held_out_error(format):
    weight = torch.randn(70, 512) * 0.05
    inputs, held_out = sample_inputs(8192), sample_inputs(999)
    rtn_error, gptq_error, search_error = (
        compute_error(weight, quantize(weight, format, *arguments), held_out)
        for arguments in ((None, 1), (inputs, 1), (inputs, 16))
    )
    assert gptq_error < 0.8 * rtn_error
    assert search_error < 0.92 * gptq_error


@parametrize_formats
def test_gguf_package_decodes_quantized_values(format):
    quantized = quantize(torch.randn(70, 512) * 0.05, format, sample_inputs(999))
    gguf_type = gguf.GGMLQuantizationType[format.name.upper()]
    decoded = gguf.dequantize(pack_blocks(quantized), gguf_type)
    assert torch.equal(torch.from_numpy(decoded), quantized.dequantize())


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_scale_search_beats_gguf_encoder(name):
    weight, gguf_type = torch.randn(64, 256), gguf.GGMLQuantizationType[name.upper()]
    encoded = gguf.quantize(weight.numpy(), gguf_type)
    baseline = torch.from_numpy(gguf.dequantize(encoded, gguf_type))
    actual = quantize(weight, FORMATS[name]).dequantize()
    assert (actual - weight).square().mean() < 0.9 * (baseline - weight).square().mean()


def test_kernel_matches_reference_gptq():
    weight, inputs, format = torch.randn(8, 256), sample_inputs(4096, 256), FORMATS["q4_0"]
    hessian = inputs.T @ inputs / len(inputs)
    factor = factor_hessian(hessian, torch.arange(256), 0.01)
    actual = quantize_weight(weight, format, factor, candidate_count=4)
    damped = factor.upper.double() @ factor.upper.double().T
    upper, target = torch.linalg.cholesky(damped.inverse(), upper=True), weight.double()
    for column in range(256):
        scale = actual.scales[:, column // 32].double()
        value = (target[:, column] / scale).round().clamp(-8, 7) * scale
        assert torch.equal(value.float(), actual.dequantize()[:, column])
        error = (target[:, column] - value) / upper[column, column]
        target -= torch.outer(error, upper[column])


@pytest.mark.parametrize("name", ["q2_k", "iq4_nl", "q5_1"])
@pytest.mark.parametrize("token_count", [1, 16, 200, 4096])
@pytest.mark.parametrize("defect", ["none", "dead", "duplicate"])
def test_gptq_beats_rtn_with_few_or_degenerate_inputs(name, token_count, defect):
    inputs = sample_inputs(token_count + 999)
    if defect == "dead":
        inputs[:, 100:400] = 0
    if defect == "duplicate":
        inputs[:, 256:] = inputs[:, :256]
    weight, format, held_out = torch.randn(64, 512) * 0.05, FORMATS[name], inputs[token_count:]
    rtn_error = compute_error(weight, quantize(weight, format, candidate_count=1), held_out)
    quantized = quantize(weight, format, inputs[:token_count])
    assert compute_error(weight, quantized, held_out) < rtn_error


@pytest.mark.parametrize(
    "name", [name for name, format in QUANTIZED_FORMATS.items() if format.vector_dim == 1]
)
def test_gptq_handles_zero_constant_negative_and_pruned_groups(name):
    weight, format = torch.randn(64, 512) * 0.05, FORMATS[name]
    weight[0], weight[1], weight[2], weight[3] = 0, 0.25, -0.25, -weight[3].abs() - 1
    weight[4:, 32:64] = 0
    weight[5:] *= torch.rand(59, 512) < 0.5
    decoded = quantize(weight, format, sample_inputs(2048)).dequantize()
    assert decoded.isfinite().all()
    assert not decoded[0].any()
    assert not decoded[4:, 32:64].any()
    torch.testing.assert_close(decoded[1:3], weight[1:3], rtol=0.01, atol=0)
    assert (decoded[3] - weight[3]).norm() < 0.1 * weight[3].norm()


@parametrize_formats
@pytest.mark.parametrize("size", [1e-38, 1e-9, 1e-5, 1e4, 1e6, 1e30])
def test_extreme_weights_give_finite_scales_and_match_can_represent(format, size):
    weight = torch.randn(64, 256) * size
    quantized = quantize(weight, format, sample_inputs(999, 256))
    decoded = quantized.dequantize()
    assert quantized.scales.isfinite().all() and decoded.isfinite().all()
    if format.can_represent(float(weight.abs().max())):
        assert (decoded - weight).norm() < 0.5 * weight.norm()
    else:
        assert size != 1e4
