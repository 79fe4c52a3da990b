"""MLX directories: stock mlx-lm computes the logits that menobit scores, at the planned size."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from jobs import shrink_plan
from mlx_round_trip import (
    MAX_ERROR,
    compute_mlx_logits,
    load,
    measure_directory_error,
    save_original,
    write_output,
)
from tiny import TURN_END, edit_json
from vllm_round_trip import write_formats

import menobit
from menobit import MenobitError
from menobit.algorithms.rtn import quantize_nearest
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets import safetensors_writer
from menobit.targets.base import Output
from menobit.targets.mlx import packing
from menobit.targets.mlx.formats import SCHEMES, create_format
from menobit.targets.mlx.target import MlxTarget
from menobit.targets.settings import Settings


def convert_to_mlx(tensor):
    if tensor.dtype == torch.bfloat16:
        return mx.array(tensor.float().numpy())
    return mx.array(tensor.numpy())


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def create_target(directory, arithmetic=""):
    return MlxTarget(PretrainedModelReader(directory), Settings(arithmetic=arithmetic))


def run_job(model, output, **options):
    plan = menobit.plan(model, output, runtime="mlx", effort="fast", **options)
    return plan, menobit.run(shrink_plan(plan))


@pytest.mark.parametrize("name", SCHEMES)
def test_mlx_multiplies_by_the_quantized_values(name):
    scheme = SCHEMES[name]
    format = create_format(scheme, torch.bfloat16)
    weight = torch.randn(8, 256) * torch.logspace(-3, 1, 8)[:, None]
    weight[0, :128] = 0
    matrix = quantize_nearest(weight, format)
    parts = packing.pack_matrix(matrix)
    specs = packing.create_specs(format, (8, 256))
    assert {k: (t.dtype, t.shape) for k, t in parts.items()} == {
        k: (t.dtype, t.shape) for k, t in specs.items()
    }
    arrays = map(convert_to_mlx, parts.values())
    product = mx.quantized_matmul(mx.eye(256), *arrays, **scheme._asdict())
    torch.testing.assert_close(torch.from_numpy(np.array(product)).T, matrix.dequantize())
    assert torch.equal(packing.dequantize_matrix(scheme, parts), matrix.dequantize())


def test_every_scheme_loads_in_one_directory(tiny_model, output_directory):
    target = create_target(tiny_model(width=128, layers=4))
    names = [*SCHEMES, "bf16"]
    formats = {n: target.parse_format(names[i % len(names)]) for i, n in enumerate(target.matrices)}
    assert {format.name for format in formats.values()} == set(names)
    write_formats(target, output_directory, formats)
    assert measure_directory_error(target.source, output_directory) < MAX_ERROR
    inspected = {tensor.name: tensor.format for tensor in menobit.inspect(output_directory).tensors}
    assert {name: inspected[name] for name in formats} == {n: f.name for n, f in formats.items()}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("deepseek_v3", {}),  # latent attention, and a router's float32 bias
        ("gemma3", {}),  # multimodal, with a tied head and RoPE by layer type
        ("gpt2", {}),  # transposed matrices
        ("granitemoehybrid", {"num_local_experts": 0, "intermediate_size": 32}),  # split rows
        ("qwen3_5_text", {}),  # shifted norms, in a wrapper that the source lacks
    ],
)
def test_architecture_matches_at_its_exact_size(tmp_path, model_type, overrides):
    original, output = save_original(tmp_path / "in", model_type, **overrides), tmp_path / "out"
    target, formats = write_output(original, output)
    assert measure_directory_error(target.source, output) < MAX_ERROR
    assert compute_mlx_logits(output, None).dtype == mx.bfloat16
    matrix_bytes = sum(target.get_tensor_bytes(name, format) for name, format in formats.items())
    assert (output / "model.safetensors").stat().st_size == target.fixed_bytes + matrix_bytes


def test_shards_of_stacked_experts_sum_to_the_planned_size(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "_MAX_SHARD_PARAMETERS", 100_000)
    original = save_original(tmp_path / "in", "mixtral", num_hidden_layers=2)
    target, formats = write_output(original, tmp_path / "out")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("model*.safetensors")]
    matrix_bytes = sum(target.get_tensor_bytes(name, format) for name, format in formats.items())
    assert len(sizes) > 1 and sum(sizes) == target.fixed_bytes + matrix_bytes
    assert measure_directory_error(target.source, tmp_path / "out") < MAX_ERROR


def test_stack_with_a_missing_slice_is_rejected(tmp_path):
    specs = {"stack": safetensors_writer.create_spec(torch.float32, 2, 3)}
    with (
        pytest.raises(ValueError, match="never written: stack"),
        safetensors_writer.open_shards(tmp_path, specs, 1, dict) as write_tensor,
    ):
        write_tensor("stack", torch.ones(3), 1)
        write_tensor("stack", torch.ones(3), 1)


def test_config_overrides_the_defaults_of_mlx_lm(mutable_model, output_directory):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
    ignored = {"rope_traditional": True, "model_file": "model.py", "quantize_activations": True}
    edit_json(mutable_model / "config.json", rope_parameters=rope, **ignored)
    target, _ = write_output(mutable_model, output_directory, "int8")
    assert measure_directory_error(target.source, output_directory) < MAX_ERROR


def test_stop_token_zero_is_kept(mutable_model, output_directory):
    edit_json(mutable_model / "config.json", eos_token_id=7)
    edit_json(mutable_model / "generation_config.json", eos_token_id=0)
    write_output(mutable_model, output_directory, "int8")
    assert load(output_directory)[1].eos_token_ids == {0}


def test_budget_gives_a_mixture_that_chats_in_mlx_lm(tmp_path, output_directory):
    original = save_original(tmp_path / "in", "qwen3_moe", num_hidden_layers=2)
    edit_json(original / "generation_config.json", eos_token_id=[0, 496])
    plan, result = run_job(original, output_directory, size=110_000)
    assert 0.97 * 110_000 < result.bytes <= 110_000
    assert result.bytes == menobit.inspect(output_directory).bytes
    assert len(set(result.formats.values())) > 1
    assert measure_directory_error(plan.source, output_directory) < MAX_ERROR
    tokenizer, expected = load(output_directory)[1], plan.source.tokenizer
    chat = [{"role": "user", "content": "The river rises."}]
    assert tokenizer.apply_chat_template(chat) == expected.apply_chat_template(chat)["input_ids"]
    assert tokenizer.eos_token_ids == {0, 496}
    assert TURN_END in tokenizer.chat_template
    assert result.usage == f"mlx_lm.chat --model {output_directory}"
    assert 'library_name: "mlx"' in (output_directory / "README.md").read_text()


def test_calibrated_minifloats_match(tiny_model, output_directory):
    overrides = {"*gate_proj*": "nvfp4", "*down_proj*": "mxfp8", "*embed_tokens*": "mxfp8"}
    plan, result = run_job(tiny_model(), output_directory, format="mxfp4", overrides=overrides)
    assert set(result.formats.values()) == {"mxfp4", "nvfp4", "mxfp8", "int8-g64-offset"}
    assert any("no tensor scale" in note for note in plan.notes)
    assert measure_directory_error(plan.source, output_directory) < MAX_ERROR


@pytest.mark.parametrize(
    ("stored", "arithmetic", "expected"),
    [("float16", "", mx.float16), ("float32", "", mx.bfloat16), ("bfloat16", "f32", mx.float32)],
)
def test_scales_set_the_dtype_of_activations(
    mutable_model, output_directory, stored, arithmetic, expected
):
    edit_json(mutable_model / "config.json", dtype=stored)
    write_output(mutable_model, output_directory, arithmetic=arithmetic)
    assert compute_mlx_logits(output_directory, None).dtype == expected
    assert f"mlx.core.{read_config(output_directory)['dtype']}" == str(expected)


def test_format_names(tiny_model):
    target = create_target(tiny_model())
    for name in ("int4", "INT4-g64", "int4-asym", "int4-g64-offset"):
        assert target.parse_format(name).name == "int4-g64-offset"
    assert target.parse_format("f16").name == "bf16"
    for name in ("int7", "int4-g16", "int4-g256", "int4-row", "int4-f32", "q4_k", "fp8", ""):
        with pytest.raises(MenobitError, match=f"MLX has no format '{name}'"):
            target.parse_format(name)
    with pytest.raises(MenobitError, match="f32 needs --arithmetic float32"):
        target.parse_format("f32")
    with pytest.raises(MenobitError, match="no arithmetic 'int8'"):
        create_target(tiny_model(), "int8")


def test_group_must_divide_the_rows(tiny_model, output_directory):
    plan = menobit.plan(tiny_model(), output_directory, runtime="mlx", format="int4-g128")
    names = {name: formats[0].name for name, formats in plan.candidate_formats.items()}
    assert names["model.layers.0.mlp.down_proj.weight"] == "int4-g128-offset"
    assert names["model.layers.0.mlp.up_proj.weight"] == "int4-g64-offset"


def test_usage_without_a_chat_template_is_a_completion(mutable_model):
    (mutable_model / "chat_template.jinja").unlink()
    usage = create_target(mutable_model).get_usage(Output(Path("out"), []))
    assert usage == "mlx_lm.generate --model out --prompt Hello"


@pytest.mark.parametrize(("arithmetic", "itemsize"), [("bfloat16", 2), ("float32", 4)])
def test_fit_reserves_a_cache_in_the_compute_dtype(
    tiny_model, output_directory, arithmetic, itemsize
):
    options = {"fit": 10_000_000, "context": 1024, "arithmetic": arithmetic}
    plan = menobit.plan(tiny_model(), output_directory, runtime="mlx", **options)
    cache_bytes = 1024 * 2 * 2 * 16 * itemsize  # 2 layers, with keys and values of 16 elements
    working_bytes = 4 * 512 * (512 + 2 * 64)
    assert plan.budget == 10_000_000 - cache_bytes - working_bytes


def test_fit_without_attention_is_rejected(tmp_path, output_directory):
    original = save_original(tmp_path / "in", "mamba")
    with pytest.raises(MenobitError, match=r"lacks num_attention_heads\. Use --size"):
        menobit.plan(original, output_directory, runtime="mlx", fit="1GB")
    assert menobit.inspect(original).memory is None


def test_fit_reserves_whole_context_if_mlx_lm_ignores_window(tmp_path, output_directory):
    def get_cache_note(name, window):
        settings = {"sliding_window": window, "max_position_embeddings": 8192}
        original = save_original(tmp_path / name, "gemma2", **settings)
        plan = menobit.plan(original, output_directory, runtime="mlx", fit="1GB", context=8192)
        return next(note for note in plan.notes if "the KV cache takes" in note)

    assert get_cache_note("short", 64) == get_cache_note("whole", 8192)


def test_only_int1_has_a_requirement(tiny_model):
    target = create_target(tiny_model())
    name = next(iter(target.matrices))
    [requirement] = target.list_requirements([(name, target.parse_format("int1"))])
    assert "CUDA backend lacks them" in requirement
    others = [*target.list_formats(name), *map(target.parse_format, ("int2", "mxfp4", "bf16"))]
    assert not target.list_requirements((name, format) for format in others)
