import ctypes

import gguf
import numpy as np
import pytest
import torch
from llama_cpp import _ggml

import menobit
from menobit import MenobitError
from menobit.algorithms import annealing
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats, factor_hessian, sort_columns
from menobit.formats import FORMATS, QuantizedMatrix
from menobit.formats.ggml import pack_blocks

LATTICE_FORMATS = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
parametrize_lattices = pytest.mark.parametrize("name", LATTICE_FORMATS)


def get_gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def quantize_with_llama_cpp(weight, name, importance):
    """Return the dequantized result of the encoder that llama-quantize uses."""
    out = np.empty((len(weight), FORMATS[name].count_bytes((1, weight.shape[1]))), np.uint8)
    source, imatrix, destination = (
        ctypes.c_void_p(part.ctypes.data) for part in (weight.numpy(), importance.numpy(), out)
    )
    dimensions = map(ctypes.c_int64, (0, *weight.shape))
    _ggml.libggml.ggml_quantize_chunk(
        int(get_gguf_type(name)), source, destination, *dimensions, imatrix
    )
    return torch.from_numpy(gguf.dequantize(out, get_gguf_type(name)))


@pytest.mark.sampled(2)
@parametrize_lattices
def test_lattice_search_beats_llama_cpp_without_feedback(name):
    weight, importance = torch.randn(64, 256) * 0.02, torch.rand(256) + 0.2
    factor = factor_for_formats([FORMATS[name]], importance.diag(), 10**9)
    actual = quantize_weight(weight, FORMATS[name], factor, 32).dequantize()
    baseline = quantize_with_llama_cpp(weight, name, importance)
    loss, baseline_loss = (((x - weight).square() @ importance).sum() for x in (actual, baseline))
    assert 0.5 < loss / baseline_loss < 0.97


@pytest.mark.parametrize("name", ["iq2_s", "iq3_s"])
def test_lattice_search_selects_nearest_gguf_grid_point(name):
    weight, importance, format = torch.randn(8, 256), torch.rand(256) + 0.1, FORMATS[name]
    factor = factor_hessian(importance.diag(), torch.arange(256), 0.0)
    quantized = quantize_weight(weight, format, factor, 8)
    grid = torch.from_numpy(getattr(gguf.quants, name.upper()).grid[0, 0])
    grid = grid * format.codebook.levels[-1] / grid.max()
    steps = quantized.step_sizes.repeat_interleave(format.group_size, 1)
    magnitudes, steps, errors, column_weights = (
        part.reshape(-1, 1, grid.shape[1])
        for part in (weight.abs(), steps, weight - quantized.dequantize(), importance.expand(8, -1))
    )
    optimum = ((magnitudes - steps * grid).square() * column_weights).sum(2).amin(1)
    torch.testing.assert_close(
        (errors.square() * column_weights).sum((1, 2)), optimum, rtol=1e-4, atol=0
    )


def test_sort_columns_keeps_order_within_vectors():
    permutation = sort_columns(torch.rand(512), [16, 256], 8).view(-1, 8)
    assert torch.equal(permutation, permutation[:, :1] // 8 * 8 + torch.arange(8))
    assert not torch.equal(permutation.flatten(), torch.arange(512))


@parametrize_lattices
def test_lattice_keeps_zero_superblocks_and_important_outlier(name):
    weight = torch.randn(64, 512) * 0.05
    weight[0], weight[1, 256:], weight[2, 32:64], weight[3, 7] = 0, 0, 0, -2
    inputs = torch.randn(2000, 512)
    inputs[:, 7] *= 30
    decoded = menobit.quantize_tensor(weight, name, inputs=inputs).dequantize()
    assert not decoded[0].any() and not decoded[1, 256:].any()
    assert decoded[2, 32:64].abs().max() < 0.01
    assert decoded[3, 7] == pytest.approx(-2, rel=0.15)


@parametrize_lattices
def test_lattice_packed_size_matches_storage_breakdown(name):
    weight = torch.randn(3, 2, 256)
    tensor = menobit.quantize_tensor(weight, name, method="search")
    count, bits = tensor.bill.items["codes"]
    assert len(tensor.packed) == count * bits / 8
    expected = quantize_weight(weight.view(6, 256), FORMATS[name], None, 32).dequantize()
    assert torch.equal(tensor.dequantize().view(6, 256), expected)
    assert "together" in menobit.analyze(weight, name).caveat


def test_pack_blocks_rejects_vectors_outside_lattice():
    format = FORMATS["iq2_xxs"]
    scales, sub_scales = torch.ones(1, 1).half(), torch.ones(1, 8, dtype=torch.int8)
    for index in (2, 4):  # odd sign parity, and a magnitude that no point has in isolation
        codes = torch.full((1, 256), 3, dtype=torch.uint8)
        codes[0, 0] = index
        with pytest.raises(ValueError, match="not in the lattice"):
            pack_blocks(QuantizedMatrix(format, codes, scales, sub_scales=sub_scales))


def test_scalar_only_functions_reject_lattice():
    for function in (menobit.quantize, menobit.prepare_qat):
        with pytest.raises(MenobitError, match="iq3_s is only for GGUF"):
            function(torch.nn.Linear(256, 8), "iq3_s")
    with pytest.raises(MenobitError, match="cannot be iq3_s"):
        menobit.quantize_activations(torch.randn(2, 256), "iq3_s")
    with pytest.raises(MenobitError, match="cannot be clipped"):
        menobit.quantize_tensor(torch.randn(2, 256), "iq3_s", clip="search")


@parametrize_lattices
def test_annealing_stays_on_lattice_and_worsens_no_row(name, monkeypatch):
    monkeypatch.setattr(annealing, "MAX_ANNEALING_WIDTH", 200)  # 512 / 3 is not a multiple of 8
    mixing, weight = torch.eye(512) + 0.04 * torch.randn(512, 512), torch.randn(70, 512)
    weight[0], weight[1, :256] = 0, 0
    factor = factor_for_formats([FORMATS[name]], mixing @ mixing.T, 10**6)
    baseline, annealed = (
        quantize_weight(weight, FORMATS[name], factor, 8, sweep_count=n) for n in (0, 16)
    )
    decoded = torch.from_numpy(gguf.dequantize(pack_blocks(annealed), get_gguf_type(name)))
    assert not decoded[0].any() and not decoded[1, :256].any()
    before, after = (
        ((weight - values)[:, factor.permutation] @ factor.upper).square().sum(1)
        for values in (baseline.dequantize(), decoded)
    )
    assert (after <= before).all() and after.sum() < 0.99 * before.sum()
