import itertools

import pytest
import torch

from menobit.algorithms import annealing
from menobit.algorithms.error_feedback import ErrorFeedback
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats, factor_hessian
from menobit.algorithms.scale_search import create_kernel_format
from menobit.formats import Codebook, Format, parse_format

INTEGER_FORMATS = ["int4-g64", "int3-g64-asym", "int4-row", "q4_k", "q8_0"]
OTHER_FORMATS = ["iq4_xs", "nvfp4", "fp8-e4m3-b128", "iq2_xs", "iq3_xxs", "iq3_s"]


@pytest.mark.parametrize("name", INTEGER_FORMATS + OTHER_FORMATS)
def test_annealing_lowers_held_out_error(name, monkeypatch):
    monkeypatch.setattr(annealing, "MAX_ANNEALING_WIDTH", 300)
    mixing = torch.eye(512) + 0.025 * torch.randn(512, 512)
    weight = torch.randn(70, 512)
    inputs, held_out = (torch.randn(17000, 512) @ mixing).split(16000)
    weight[:, :64] = 0
    format = parse_format(name)
    factor = factor_for_formats([format], inputs.T @ inputs / len(inputs), len(inputs))
    baseline, annealed = (
        quantize_weight(weight, format, factor, 16, sweep_count=n) for n in (0, 16)
    )
    before, after = (
        (held_out @ (weight - q.dequantize()).T).square().sum() for q in (baseline, annealed)
    )
    assert after < 0.98 * before
    assert torch.equal(annealed.scales.float(), baseline.scales.float())
    if format.group_size in range(1, 65) and format.vector_dim == 1:
        assert not annealed.dequantize()[:, :64].any()


def test_annealing_approaches_exhaustive_search_and_worsens_no_row():
    codebook, mixing = Codebook.signed(2), torch.eye(6) + 0.25 * torch.randn(6, 6)
    factor = factor_hessian(mixing @ mixing.T, torch.arange(6), 0.01)
    weight = torch.rand(200, 6) * 3 - 2

    def compute_loss(values):
        return ((weight - values) @ factor.upper).square().sum(-1)

    optimum = compute_loss(
        torch.tensor([*itertools.product(codebook.levels, repeat=6)])[:, None]
    ).amin(0)
    values = weight.round()
    codes, before = (values + 2).to(torch.uint8), compute_loss(values)
    spec = create_kernel_format(Format("int2", codebook), 0, weight.device)
    annealer = annealing.Annealer(spec, ErrorFeedback([factor], 6, weight.device), 100)
    annealer.refine_codes(weight[None], codes[None], torch.ones(1, 200, 6), values[None])
    assert torch.equal(codebook.decode(codes), values)
    assert (compute_loss(values) <= before).all()
    assert (compute_loss(values) - optimum).sum() < 0.3 * (before - optimum).sum()
