"""Quantizing, saving and dequantizing mixture-of-experts modules."""

import copy
import json

import pytest
import torch
from architectures import create_tiny_model
from transformers import AutoModelForCausalLM

import menobit
from menobit import MenobitError

TOKEN_IDS = torch.arange(48).view(2, 24) * 7
EXPERTS = "model.layers.0.mlp.experts"


def compute_logits(model):
    with torch.no_grad():
        return model(TOKEN_IDS).logits


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "model_type", ["mixtral", "gpt_oss", "deepseek_v3", "llama4_text", "jetmoe"]
)
def test_fused_experts_round_trip_through_save_and_dequantize(model_type, output_directory):
    original = create_tiny_model(model_type)
    model = menobit.quantize(copy.deepcopy(original), "int8-g16", arithmetic="exact")
    report = model.quantization_report
    packed_count = sum(layer.tensor.shape.numel() for layer in report.layers.values())
    unquantized_count = sum(model.get_parameter(name).numel() for name in report.unquantized)
    assert (
        packed_count + unquantized_count == original.num_parameters()
        and unquantized_count < 0.03 * packed_count
    )
    assert "part of a router" in report.unquantized.values()
    reference = compute_logits(original)
    errors = (compute_logits(model) - reference).norm(dim=-1) / reference.norm(dim=-1)
    assert 0 < errors.median() < 0.05

    menobit.save(model, output_directory)
    config = json.loads((output_directory / "config.json").read_text())
    assert config["quantization_config"]["version"] == 3
    for loaded in (
        menobit.load(output_directory),
        menobit.load(output_directory, into=create_tiny_model(model_type)),
    ):
        assert torch.equal(compute_logits(loaded), compute_logits(model))
    bfloat16_model = AutoModelForCausalLM.from_pretrained(output_directory, dtype=torch.bfloat16)
    assert bfloat16_model.generate(TOKEN_IDS[:1], max_new_tokens=2, min_new_tokens=2).shape == (
        1,
        26,
    )

    expected = compute_logits(model)
    float_directory = output_directory.with_name("dequantized")
    menobit.dequantize(model).save_pretrained(float_directory)
    assert model.state_dict().keys() == original.state_dict().keys()
    reloaded = AutoModelForCausalLM.from_pretrained(float_directory)
    torch.testing.assert_close(compute_logits(reloaded), expected, atol=1e-3, rtol=0)


def test_unrouted_expert_falls_back_to_scale_search():
    original = create_tiny_model("mixtral", num_hidden_layers=1)
    original.model.embed_tokens.weight[:, 0] = 1.0
    original.model.layers[0].self_attn.o_proj.weight[0] = 0.0
    original.model.layers[0].mlp.gate.weight[3, 0] = -50.0
    batches = [{"input_ids": ids} for ids in torch.randint(64, (9, 2, 64))]
    data_free = menobit.quantize(copy.deepcopy(original), "int3-g32", evaluation=batches[-1:])
    report = menobit.quantize(original, "int3-g32", calibration=batches).quantization_report
    methods = [report.layers[f"{EXPERTS}.{expert}.down_proj.weight"].method for expert in range(4)]
    assert methods == [*["gptq-corrected"] * 3, "search"]
    assert report.output.kl < 0.7 * data_free.quantization_report.output.kl


def test_rejected_budget_leaves_experts_fused():
    model = create_tiny_model("mixtral")
    before = dict(model.named_parameters())
    with pytest.raises(MenobitError, match="too small"):
        menobit.quantize(model, size=100)
    after = dict(model.named_parameters())
    assert after.keys() == before.keys() and all(after[name] is before[name] for name in after)
