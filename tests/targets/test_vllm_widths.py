"""Integers of 2 to 8 bits for vLLM: what is offered, what it requires, and reading it back."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from jobs import compute_kl, load_original, shrink_plan
from transformers import AutoTokenizer
from vllm_round_trip import choose_formats, write_formats

import menobit
from menobit.cli.summary import format_plan, serialize_plan
from menobit.data.scored_text import select_domain_sequences
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.base import Output
from menobit.targets.format_lists import abbreviate_widths
from menobit.targets.vllm.schemes import create_schemes

DOWN = "model.layers.0.mlp.down_proj.weight"


def create_plan(model, output, **options):
    return shrink_plan(menobit.plan(model, output, runtime="vllm", effort="fast", **options))


def list_offered(plan, name=DOWN):
    return [format.name for format in plan.candidate_formats[name]]


def test_budget_below_four_bits_is_met_and_names_its_kernels(tiny_model, output_directory):
    size = create_plan(tiny_model(), output_directory, kernels="marlin").smallest_bytes - 15_000
    plan = create_plan(tiny_model(), output_directory, size=size)
    assert {int(name[3]) for name in list_offered(plan)[:-1]} == set(range(2, 9))
    assert "May require" in format_plan(plan) and "int{2..8}-g64" in format_plan(plan)
    result = menobit.run(plan)
    assert 0.99 * size < result.bytes <= size
    [requirement] = [note for note in result.notes if "Humming" in note]
    assert "W3A16" in requirement and requirement in (output_directory / "README.md").read_text()
    stored = {tensor.name: tensor.format for tensor in menobit.inspect(output_directory).tensors}
    assert {name: stored[name] for name in result.formats} == {
        name: format.partition("-")[0] for name, format in result.formats.items()
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "int4-g32-asym"}, []),
        ({"kernels": "marlin"}, []),
        ({"format": "int8", "activations": "int8"}, []),
        ({"activations": "fp8"}, []),
        ({"format": "int5"}, ["For W5A16, the server needs vLLM's Humming"]),
        ({"format": "int8-asym"}, ["W8A16 with zero points"]),
        ({"format": "int3", "activations": "int8"}, ["W3A8"]),
        ({"format": "int4", "activations": "int8"}, ["W4A8", "--linear-backend humming"]),
        ({"format": "int4", "activations": "fp8"}, ["Hopper"]),
    ],
    ids=str,
)
def test_plan_lists_requirements(tiny_model, output_directory, options, expected):
    plan = create_plan(tiny_model(width=128, layers=1), output_directory, **options)
    requirements = serialize_plan(plan)["requirements"]
    assert all(part in text for part, text in zip(expected, requirements, strict=True))
    assert format_plan(plan).count("\nRequires ") == len(expected)


def test_w4a8_usage_selects_the_kernel_that_quantizes_inputs(tiny_model, output_directory):
    options = {"activations": "int8", "overwrite": True}
    result = menobit.run(create_plan(tiny_model(), output_directory, format="int4", **options))
    assert result.usage.endswith(flag := " --linear-backend humming")
    assert f"vllm serve {output_directory.name}{flag}" in (result.path / "README.md").read_text()
    assert any("11-bit" in note for note in result.notes)
    plan = create_plan(tiny_model(), output_directory, format="int8", **options)
    formats = [format for [format] in plan.candidate_formats.values()]
    assert flag not in plan.target.get_usage(Output(output_directory, formats))


def test_w4a8_arguments_are_those_of_the_preset():
    actual = create_schemes("int8", torch.bfloat16, False)["int4-g128"].create_config_group([])
    expected, unread = preset_name_to_scheme("W4A8", []), {"observer", "zp_dtype"}
    for part in ("weights", "input_activations"):
        assert getattr(actual, part).model_dump(exclude=unread) == getattr(
            expected, part
        ).model_dump(exclude=unread)


def test_portable_kernels_take_symmetric_int4_in_whole_tiles(tiny_model, output_directory):
    plan = create_plan(tiny_model(), output_directory, kernels="Portable")
    assert set(list_offered(plan)) == {"int4-row", "int4-g128", "int4-g64", "int4-g32", "bf16"}
    assert plan.recipe.kernels == "portable" and not plan.requirements
    model = tiny_model(intermediate_size=80)
    assert "int4-row" in list_offered(create_plan(model, output_directory, kernels="all"))
    assert list_offered(create_plan(model, output_directory, kernels="portable")) == ["bf16"]


def test_shards_of_odd_widths_are_whole_words(tiny_model, output_directory):
    """Each GPU has 16 of the 64 columns."""
    plan = create_plan(tiny_model(), output_directory, tensor_parallel=4)
    offered = list_offered(plan, "model.layers.0.self_attn.o_proj.weight")
    assert {name[:4] for name in offered} == {"int2", "int4", "int6", "int8", "bf16"}


def test_fp8_w4a8_needs_bfloat16_and_whole_tiles(tiny_model, output_directory):
    options = {"format": "int4", "activations": "fp8"}
    plan = create_plan(tiny_model(width=128, layers=1), output_directory, **options)
    assert plan.candidate_formats[DOWN][0].has_positive_scales
    assert {(s.used.name, s.reason) for s in plan.substitutions} == {
        ("fp8-e4m3-row", "128 + 32 + 32 rows do not fill vLLM's tiles")
    }
    plan = create_plan(tiny_model(width=128, dtype="float16"), output_directory, **options)
    assert list_offered(plan) == ["fp8-e4m3-row"] and "bfloat16" in plan.substitutions[0].reason


@torch.no_grad()
def test_directory_of_another_tool_is_read_at_every_width(tiny_model, output_directory):
    """compressed-tensors quantizes and writes it, and its fake quantization is the reference."""
    widths = dict(zip(("q", "k", "v", "o", "gate", "up", "down"), range(2, 9), strict=True))
    groups = {
        kind: {
            "targets": [f"re:.*\\.{kind}_proj"],
            "weights": {"num_bits": bits, "group_size": 32, "symmetric": bits in (2, 5, 8)},
        }
        for kind, bits in widths.items()
    }
    model, original = load_original(tiny_model()), load_original(tiny_model())
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        bounds = layer.weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scales, zero_points = calculate_qparams(*bounds, layer.quantization_scheme.weights)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero_points)
    domains = select_domain_sequences(PretrainedModelReader(tiny_model()), [], 4, 32)
    ids = torch.tensor([ids for [ids] in domains.values()])
    expected = compute_kl(original(ids).logits, model(ids).logits)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(output_directory)
    compressor.update_config(output_directory)
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(output_directory)
    assert json.loads((output_directory / "config.json").read_text())["quantization_config"]

    stored = {tensor.name: tensor.format for tensor in menobit.inspect(output_directory).tensors}
    for name in filter(lambda name: "_proj" in name, stored):
        assert stored[name] == f"int{widths[name.split('.')[-2].removesuffix('_proj')]}"
    options = {"windows": 4, "context": 32, "answers": False}
    [comparison] = menobit.compare(tiny_model(), [output_directory], **options)
    assert comparison.kl == pytest.approx(expected, rel=0.02)
    # As a source, it is decoded by menobit itself.
    decoded = PretrainedModelReader(output_directory)
    original.load_state_dict({name: decoded.read_tensor(name) for name in decoded.shapes})
    actual = compute_kl(load_original(tiny_model())(ids).logits, original(ids).logits)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_only_consecutive_widths_are_abbreviated():
    names = ["int2-row", "int4-g32", "int3-row", "int4-row", "int5-g32", "int8-g32", "bf16"]
    assert abbreviate_widths(names) == ["int{2..4}-row", "int4-g32", "int5-g32", "int8-g32", "bf16"]


def test_settings_under_the_early_key_are_read(tiny_model, output_directory):
    """W8A8 scores a higher KL than its weights alone, so equal scores include the activations."""
    plan = create_plan(tiny_model(), output_directory, format="int8", activations="int8")
    write_formats(plan.target, output_directory, choose_formats(plan.target, "int8"))
    options = {"windows": 1, "context": 32, "answers": False}
    [expected] = menobit.compare(tiny_model(), output_directory, **options)
    config = json.loads((path := output_directory / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    path.write_text(json.dumps(config))
    assert menobit.inspect(output_directory).kind == "compressed-tensors"
    [actual] = menobit.compare(tiny_model(), output_directory, **options)
    assert actual.kl == expected.kl
