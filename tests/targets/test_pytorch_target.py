"""The PyTorch target writes checkpoints like `menobit.save`, and scores them as they run."""

import copy
import json

import peft
import pytest
import torch
from jobs import compute_kl, load_original, run_quantization, truncate_dataset
from safetensors.torch import load_file

import menobit
from menobit import MenobitError
from menobit.nn.packed_layers import find_packed_matrices

DOWN = "model.layers.0.mlp.down_proj.weight"
POSITIONS = "transformer.wpe.weight"


def measure_loaded_kl(plan, **options):
    ids = torch.tensor(plan.dataset.held_out["prose"])
    with torch.no_grad():
        logits = menobit.load(plan.destination.path, **options)(ids).logits
    return compute_kl(load_original(plan.source.directory)(ids).logits, logits)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_output_matches_save_and_reported_kl(tiny_model, output_directory, family):
    plan = truncate_dataset(
        menobit.plan(tiny_model(family), output_directory, format="int4", effort="fast")
    )
    result = menobit.run(plan)
    assert 0.1 > result.score.kl == pytest.approx(measure_loaded_kl(plan), rel=0.02)
    assert set(result.formats.values()) == {"int4-g64", "int8-g32"}
    menobit.save(menobit.load(output_directory), saved := output_directory.with_name("saved"))
    actual, expected = (load_file(path / "model.safetensors") for path in (output_directory, saved))
    if family == "gpt2":  # positions are stored in 16 bits, and loaded in 32
        assert actual[POSITIONS].dtype == torch.float16
        actual[POSITIONS] = actual[POSITIONS].float()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert {values.dtype for values in actual.values()} == {torch.uint8, torch.float32}
    actual, expected = (
        json.loads((path / "config.json").read_text()) for path in (output_directory, saved)
    )
    assert actual["dtype"] == "float32"
    assert actual["quantization_config"] == expected["quantization_config"]


def test_kl_includes_recorded_arithmetic(tiny_model, output_directory):
    losses = {}
    for arithmetic in ("int8", "exact"):
        options = {"format": "int8", "arithmetic": arithmetic, "overwrite": True}
        plan = truncate_dataset(
            menobit.plan(tiny_model(), output_directory, effort="fast", **options)
        )
        losses[arithmetic] = menobit.run(plan).score.kl
        assert losses[arithmetic] == pytest.approx(measure_loaded_kl(plan), rel=0.05)
    assert losses["int8"] > 1.3 * losses["exact"]
    replay = menobit.plan(
        tiny_model(), output_directory.with_name("b"), recipe=output_directory / "recipe.json"
    )
    assert (replay.recipe.runtime, replay.recipe.arithmetic) == ("torch", "exact")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("activations", ["int8", "fp8", "int8-static", "llm.int8", "nvfp4"])
def test_activations_are_recorded_and_counted(tiny_model, output_directory, activations):
    options = {"format": "int8", "arithmetic": "exact", "effort": "fast"}
    plan = truncate_dataset(
        menobit.plan(tiny_model(), output_directory, activations=activations, **options)
    )
    result = menobit.run(plan)
    assert 0.2 > result.score.kl == pytest.approx(measure_loaded_kl(plan), rel=0.1)
    packed = find_packed_matrices(menobit.load(output_directory))
    assert packed[DOWN].packing.activations.startswith(activations)
    assert packed["lm_head.weight"].packing.activations is None


def test_overrides_can_mix_library_formats(tiny_model, output_directory):
    names = ["int3-g24-offset", "fp8-e5m2-b16", "nf4", "mxfp4", "nvfp4", "int6-row-asym-keep9"]
    names += ["q5_1", "int7-tensor-f32", "f16"]
    matrices = menobit.plan(tiny_model(), output_directory).candidate_formats
    overrides = dict(zip(matrices, 2 * names, strict=False))
    options = {"overrides": overrides, "arithmetic": "exact", "effort": "fast"}
    result = menobit.run(truncate_dataset(menobit.plan(tiny_model(), output_directory, **options)))
    packed = find_packed_matrices(menobit.load(output_directory))
    assert {name: matrix.packing.layout.format.name for name, matrix in packed.items()} == overrides
    assert result.score.kl < 0.25


def test_budget_includes_embedding_and_is_exact(tiny_model, output_directory):
    options = {"arithmetic": "exact", "overwrite": True}
    smallest = menobit.plan(tiny_model(), output_directory).smallest_bytes
    smallest_result = run_quantization(tiny_model(), output_directory, size=smallest, **options)
    assert (
        smallest_result.bytes == (output_directory / "model.safetensors").stat().st_size == smallest
    )
    assert smallest_result.formats["model.embed_tokens.weight"] == "trellis2-mean"
    larger_result = run_quantization(tiny_model(), output_directory, bits=5.5, **options)
    assert (
        5.4 < larger_result.bits_per_weight <= 5.5
        and larger_result.score.kl < 0.05 * smallest_result.score.kl
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int9"}, "no format 'int9'"),
        ({"format": "int4-away"}, "tie rule"),
        ({"arithmetic": "int4"}, "no arithmetic"),
        ({"activations": "q4_0"}, "Activations cannot be"),
        ({"kv_cache": "fp8"}, "does not apply to a model for torch"),
        ({"runtime": "onnx"}, "no runtime 'onnx'"),
        ({"runtime": "llama.cpp"}, r"ends in \.gguf"),
    ],
)
def test_plan_rejects_invalid_options(tiny_model, output_directory, options, message):
    with pytest.raises(MenobitError, match=message):
        menobit.plan(tiny_model(), output_directory, **options)


@pytest.mark.parametrize("tied", [True, False])
def test_tiers_favour_frequent_tokens_and_replay(tiny_model, output_directory, tied):
    model, fixed = tiny_model(tied=tied, vocab_size=4096), {"layers.*": "int8-g32"}
    plan = truncate_dataset(
        menobit.plan(model, output_directory, bits=5.0, overrides=fixed, effort="fast")
    )
    result = menobit.run(plan)
    assert result.bytes == (output_directory / "model.safetensors").stat().st_size <= plan.budget
    assert result.score.kl == pytest.approx(measure_loaded_kl(plan), rel=0.02)
    assert (
        json.loads((output_directory / "config.json").read_text())["quantization_config"]["version"]
        == 3
    )
    assert (
        min(min(tensor.parts.values()) for tensor in menobit.inspect(output_directory).tensors) > 0
    )

    written, original = (
        m.get_input_embeddings().weight
        for m in (menobit.load(output_directory), load_original(model))
    )
    errors = (written - original).norm(dim=1) / original.norm(dim=1)
    common = torch.tensor(plan.dataset.sequences).flatten().bincount().topk(8).indices
    assert errors[common].mean() < 0.4 * errors[2048:].mean() and errors.max() < 0.8

    copied = truncate_dataset(
        menobit.plan(model, output_directory.with_name("b"), recipe=result.recipe_path)
    )
    weights = [run.path / "model.safetensors" for run in (result, menobit.run(copied))]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_trellis_and_tiered_model_supports_save_compile_and_lora(tiny_model, output_directory):
    tiers = {"embed_tokens": "trellis5-mean:32+trellis3-mean"}
    plan = menobit.plan(
        tiny_model(tied=True), output_directory, format="trellis4", overrides=tiers, effort="fast"
    )
    menobit.run(truncate_dataset(plan))
    model, ids = menobit.load(output_directory, arithmetic="float"), torch.arange(20, 52)[None]
    floats = menobit.dequantize(copy.deepcopy(model))
    menobit.save(model, copied := output_directory.with_name("again"))
    with torch.no_grad():
        expected = floats(ids).logits
        for variant, error in (
            (menobit.load(copied), 1e-4),
            (menobit.load(output_directory, arithmetic="exact"), 1e-4),
            (torch.compile(model, fullgraph=True, backend="aot_eager"), 1e-4),
            (copy.deepcopy(model).half(), 0.02),
        ):
            assert (variant(ids).logits - expected).norm() < error * expected.norm()

    def compute_gradient(base):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
        adapted(ids, labels=ids).loss.backward()
        return torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad])

    expected_gradient = compute_gradient(floats)
    assert (compute_gradient(model) - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_tiers_apply_only_to_embedding_and_head(tiny_model, output_directory):
    overrides = {"lm_head": "int8:16+int4", "embed_tokens": "int8:512+int4", DOWN: "int8:16+int4"}
    plan = menobit.plan(tiny_model(), output_directory, overrides=overrides)
    assert plan.candidate_formats["lm_head.weight"][0].name == "int8-g32:16+int4-g64"
    assert {s.matrix for s in plan.substitutions} == {"model.embed_tokens.weight", DOWN}
