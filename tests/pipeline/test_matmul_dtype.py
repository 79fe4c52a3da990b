"""Calibration on simulated hardware with bfloat16 support."""

import copy
from dataclasses import replace

import pytest
import torch
from jobs import edit_weights, load_original, read_weight_bytes, shrink_plan
from torch import nn

import menobit
from menobit.calibration.sequential import SequentialQuantizer
from menobit.infra.precision import get_matmul_dtype
from menobit.models.execution.activation_stream import list_output_parameters
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.reader import PretrainedModelReader


@pytest.fixture
def set_bfloat16_support(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")  # no int16

    def set_support(is_supported):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_supported)

    return set_support


@pytest.fixture
def sensitive_model(tiny_model, tmp_path):
    """Large key biases, as Pythia has: softmax ignores them, but bfloat16 loses the keys."""
    model = load_original(tiny_model("gpt2"))
    for block in model.transformer.h:
        block.attn.c_attn.bias[64:128] += 200
    model.save_pretrained(tmp_path / "sensitive")
    PretrainedModelReader(tiny_model("gpt2")).tokenizer.save_pretrained(tmp_path / "sensitive")
    return tmp_path / "sensitive"


def quantize_with_and_without_bfloat16(model, output, set_bfloat16_support, **options):
    results = []
    for is_supported in (False, True):
        set_bfloat16_support(is_supported)
        plan = menobit.plan(model, output.with_stem(str(is_supported)), device="cpu", **options)
        short_plan = shrink_plan(plan, 16)
        dataset = replace(short_plan.dataset, held_out={"prose": plan.dataset.held_out["prose"]})
        results.append(menobit.run(replace(short_plan, dataset=dataset)))
    return results


def test_bfloat16_sensitive_model_calibrates_in_float32(
    sensitive_model, output, set_bfloat16_support
):
    results = quantize_with_and_without_bfloat16(
        sensitive_model, output, set_bfloat16_support, format="q4_0"
    )
    assert read_weight_bytes(results[0].path) == read_weight_bytes(results[1].path)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("family", "format", "expected_dtype"),
    [
        *((family, "q4_0", torch.bfloat16) for family in ("llama", "gemma2", "gpt2")),
        ("llama", "q8_0", torch.float32),
    ],
)
def test_quantization_uses_bfloat16_when_its_kl_is_small(
    tiny_model, output, set_bfloat16_support, monkeypatch, family, format, expected_dtype
):
    dtypes, run = [], SequentialQuantizer.run

    def record_dtype(quantizer, *arguments):
        dtypes.append(get_matmul_dtype(torch.device("cpu")))
        run(quantizer, *arguments)

    monkeypatch.setattr(SequentialQuantizer, "run", record_dtype)
    with_float32, with_bfloat16 = quantize_with_and_without_bfloat16(
        tiny_model(family), output, set_bfloat16_support, format=format
    )
    assert dtypes == [torch.float32, expected_dtype]
    # Two quantizations of so small a model differ by up to a tenth.
    assert with_bfloat16.score.kl == pytest.approx(with_float32.score.kl, rel=0.25)


@pytest.mark.parametrize("input_mean", [0, 300])
def test_module_api_also_measures_bfloat16_error(set_bfloat16_support, input_mean):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).requires_grad_(False)
    model[0].weight -= model[0].weight.mean(1, keepdim=True)  # cancels the inputs' mean
    batches, packed = [*torch.randn(4, 128, 64) + input_mean], []
    for is_supported in (False, True):
        set_bfloat16_support(is_supported)
        quantized = menobit.quantize(copy.deepcopy(model), "int4-g32", calibration=batches)
        packed.append(quantized.state_dict()["2.weight"])
    assert torch.equal(*packed) == bool(input_mean)


def test_logits_are_computed_in_float32(mutable_model):
    with edit_weights(mutable_model) as weights:
        weights["lm_head.weight"] += 20
    source, hidden, logits = PretrainedModelReader(mutable_model), torch.randn(1, 8, 64), []
    for dtype in (torch.float32, torch.bfloat16):
        model = BlockwiseModel(source, torch.device("cpu"), dtype)
        with (
            model.load_parameters(list_output_parameters(model), source.read_tensor),
            model.autocast(),
        ):
            logits.append(model.compute_logits(hidden))
    assert torch.equal(*logits)
