"""Experts and unusual layers in compressed-tensors directories."""

import json
import re
from dataclasses import replace

import pytest
import torch
from jobs import compute_kl, edit_weights, load_original, shrink_plan
from round_trip import create_short_plan, load_with_float_scales, run_round_trip
from safetensors.torch import load_file
from tiny import edit_json
from vllm_round_trip import save_original

import menobit
from menobit import MenobitError
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import parse_format
from menobit.targets.vllm.config import create_quantization_config
from menobit.targets.vllm.keys import get_saved_keys
from menobit.targets.vllm.schemes import Scheme


def create_plan(kind, directory, config=None, **options):
    model = save_original(directory.parent.with_name(kind), kind, **config or {})
    return shrink_plan(menobit.plan(model, directory, runtime="vllm", effort="fast", **options))


def is_targeted(targets, module):
    return any(re.match(t[3:], module) if t[:3] == "re:" else t == module for t in targets)


def create_config(plan):
    formats = {name: choices[0] for name, choices in plan.candidate_formats.items()}
    used = {name: Scheme(format) for name, format in formats.items() if format.codebook}
    return create_quantization_config(
        plan.source, get_saved_keys(plan.source), used, has_kv_scales=False
    )


def get_format_names(plan, pattern):
    actual = (
        choices for name, choices in plan.candidate_formats.items() if re.search(pattern, name)
    )
    return {format.name for choices in actual for format in choices}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("mixtral", {}),
        ("mixtral", {"experts.*": "int5-g32"}),
        ("qwen2_moe", {"o_proj": "int4-g32"}),
        ("deepseek_v3", {"o_proj": "int4-g32"}),
    ],
)
def test_experts_keep_published_keys_and_load_in_transformers(kind, overrides, output_directory):
    plan = create_plan(kind, output_directory, format="int8-g32", overrides=overrides)
    result = menobit.run(plan)
    original, written = (
        load_file(path / "model.safetensors") for path in (plan.source.directory, output_directory)
    )
    for key, values in original.items():
        if re.search(r"\.gate\.|_gate\.", key):  # routers
            assert written[key].shape == values.shape and written[key].is_floating_point()
        elif ".experts." in key:
            assert written[f"{key}_shape"].tolist() == list(values.shape)
    assert {re.sub("_(packed|scale|shape)$", "", key) for key in written} == original.keys()
    ids = torch.tensor(plan.dataset.held_out["prose"])
    expected = load_original(plan.source.directory)(ids).logits
    actual = load_with_float_scales(output_directory)(ids).logits
    assert 0.15 > result.score.kl == pytest.approx(compute_kl(expected, actual.detach()), rel=0.03)


def test_plan_does_not_warn_of_experts_that_a_budget_has_yet_to_set(output_directory):
    plan = create_plan("mixtral", output_directory, bits=8, overrides={"o_proj": "int4-g32"})
    assert not any("transformers raises an error" in note for note in plan.notes)


def test_experts_share_format_matched_by_stored_keys(output_directory):
    overrides = {"layers.1.mlp.experts.2.up_proj": "int8-g32"}
    plan = create_plan("mixtral", output_directory, format="int4-g32", overrides=overrides)
    assert [get_format_names(plan, rf"\.{layer}\.mlp\.experts") for layer in (0, 1)] == [
        {"int4-g32"},
        {"int8-g32"},
    ]
    assert any("transformers raises an error" in note for note in plan.notes)
    menobit.run(plan)
    with pytest.raises(RuntimeError):  # transformers knows one format for all, and must not guess
        load_original(output_directory)
    config = json.loads((output_directory / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    for layer, bits in enumerate((4, 8)):
        block = f"model.layers.{layer}.block_sparse_moe"
        assert is_targeted(config["ignore"], f"{block}.gate")
        for module in (f"{block}.experts.0.w{part}" for part in "123"):
            assert [
                g["weights"]["num_bits"] for g in groups if is_targeted(g["targets"], module)
            ] == [bits]


def test_int4_g32_experts_have_positive_scales(output_directory):
    """Every stage of the default effort, since any of them could quantize again."""
    original = save_original(output_directory.with_name("original"), "mixtral", num_hidden_layers=1)
    assert (
        run_round_trip(create_short_plan(original, output_directory, "int4-g32", runtime="vllm")).kl
        < 0.15
    )
    stored = load_file(output_directory / "model.safetensors")
    scales = [values for key, values in stored.items() if re.search("experts.*_scale$", key)]
    assert len(scales) == 12 and all((values > 0).all() for values in scales)


def test_scale_search_supports_positive_scales():
    weight, signed = torch.randn(64, 256), parse_format("int4-g32")
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    positive = replace(signed, has_positive_scales=True)
    searched = quantize_weight(weight, positive, None, 16)
    assert not searched.scales.signbit().any() and not searched.dequantize()[0].any()
    mirrored = quantize_weight(weight, signed, None, 16)
    assert mirrored.scales.signbit().any()
    error, signed_error, fitted_error = (
        (quantized.dequantize() - weight).square().mean()
        for quantized in (searched, mirrored, quantize_nearest(weight, positive))
    )
    # A mirrored code has 8 steps on the side of the larger extreme. This has 7.5 on average.
    assert error < (8 / 7.5) ** 2 * signed_error and error < 0.85 * fitted_error


def test_expert_formats_are_limited_to_moe_kernels(output_directory):
    assert get_format_names(create_plan("olmoe", output_directory), "experts") == {
        *(f"int{bits}-g{size}" for bits in range(2, 9) for size in (32, 64)), "bf16",
    }  # fmt: skip
    plan = create_plan("olmoe", output_directory, activations="int8")
    assert get_format_names(plan, "experts") == {"int8-row", "bf16"}
    assert "int4-g64" in get_format_names(plan, "q_proj")
    plan = create_plan("olmoe", output_directory, format="fp8-e4m3-row")
    assert get_format_names(plan, "experts") == {"int8-g64"}
    assert get_format_names(plan, "q_proj") == {"fp8-e4m3-row"}


def test_latent_attention_is_fused_and_ssm_is_unquantized(output_directory):
    overrides = {"q_a_proj": "int8-g32"}
    plan = create_plan(
        "deepseek_v3", output_directory, {"q_lora_rank": 56}, format="int4-g32", overrides=overrides
    )
    assert get_format_names(plan, "kv_a_proj") == {"int8-g32"}
    plan = create_plan("falcon_h1", output_directory, format="int4-g32")
    assert get_format_names(plan, r"\.mamba\.") == {"bf16"}
    assert get_format_names(plan, "self_attn|feed_forward") == {"int4-g32"}


@pytest.mark.parametrize(
    ("kind", "floats", "experts"),
    [
        ("qwen4_exp_text", r"self_attn\.[qkv]_proj", "mlp"),
    ],
)
def test_layers_fused_with_float_layer_are_unquantized(kind, floats, experts, output_directory):
    plan = create_plan(
        kind, output_directory, format="int4-g32", overrides={"shared_expert*": "int8-g32"}
    )
    assert get_format_names(plan, floats) == {"bf16"}
    groups = create_config(plan)["config_groups"].values()
    module = f"model.layers.1.{experts}.experts.0.gate_proj"
    assert [g["weights"]["num_bits"] for g in groups if is_targeted(g["targets"], module)] == [4]


@pytest.mark.parametrize(
    ("kind", "config", "fused"),
    [
        ("gemma4_text", {"attention_k_eq_v": True}, ["self_attn.qkv_proj"]),
        ("stablelm", {}, ["self_attn.qkv_proj", "mlp.gate_up_proj"]),
    ],
)
def test_config_targets_include_fused_names(kind, config, fused, output_directory):
    plan = create_plan(
        kind, output_directory, config, format="int4-g32", overrides={"o_proj": "int8-g32"}
    )
    groups = create_config(plan)["config_groups"].values()
    for module in (f"model.layers.1.{layer}" for layer in fused):
        assert [g["weights"]["num_bits"] for g in groups if is_targeted(g["targets"], module)] == [
            4
        ]


@pytest.mark.parametrize(
    ("kind", "is_read"), [("mixtral", True), ("qwen3_next", False), ("falcon_h1", False)]
)
def test_head_is_quantized_only_where_supported(kind, is_read, output_directory):
    plan = create_plan(kind, output_directory)
    assert plan.source.head != plan.source.embedding
    assert (get_format_names(plan, "lm_head") != {"bf16"}) == is_read


def test_unnamed_layer_is_unquantized_and_untargeted(output_directory):
    plan = create_plan("minicpm3", output_directory, {"q_lora_rank": 56}, format="int4-g32")
    assert get_format_names(plan, "q_a_proj") == {"bf16"}
    [group] = create_config(plan)["config_groups"].values()
    assert is_targeted(group["targets"], "model.layers.0.self_attn.o_proj")
    assert "Linear" not in group["targets"] and not is_targeted(group["targets"], "")


def test_config_uses_vllm_class_name(output_directory):
    menobit.run(create_plan("phimoe", output_directory, {"num_hidden_layers": 1}, format="int4"))
    config = json.loads((output_directory / "config.json").read_text())
    assert config["architectures"] == ["PhiMoEForCausalLM"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt_oss", {}, "stack the experts"),
        ("mamba", {}, "any of its blocks' layers"),
        ("mixtral", {"activations": "fp8-static"}, "experts take no --activations fp8-static"),
        ("deepseek_v3", {"kv_cache": "fp8"}, "needs standard attention"),
    ],
)
def test_plan_rejects_unsupported_models(kind, options, message, output_directory):
    with pytest.raises(MenobitError, match=message):
        create_plan(kind, output_directory, **options)


def test_mtp_layers_are_copied_and_counted(mutable_model, output_directory):
    edit_json(mutable_model / "config.json", num_nextn_predict_layers=1)
    mtp_tensors = {
        key: torch.randn(64, 128) for key in ("mtp.fc.weight", "model.layers.2.eh_proj.weight")
    }
    with edit_weights(mutable_model) as weights:
        weights |= mtp_tensors | {"unused.weight": torch.ones(3, 5)}
    plan = shrink_plan(
        menobit.plan(mutable_model, output_directory, runtime="vllm", format="int4", effort="fast")
    )
    result = menobit.run(plan)
    assert plan.budget == result.bytes == (output_directory / "model.safetensors").stat().st_size
    stored = load_file(output_directory / "model.safetensors")
    ignored = json.loads((output_directory / "config.json").read_text())["quantization_config"][
        "ignore"
    ]
    for key, values in mtp_tensors.items():
        assert torch.equal(stored[key], values.bfloat16()) and re.match(ignored[-1][3:], key)
    assert result.notes[-1].endswith("left out: unused.weight.")
