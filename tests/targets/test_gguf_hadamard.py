"""Rotated GGUF files, checked in llama.cpp."""

import json
from dataclasses import replace

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import compute_kl, edit_weights, load_original, shrink_plan
from tiny import compute_llama_cpp_logits

import menobit
from menobit import MenobitError
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import factor_for_formats
from menobit.formats import FORMATS
from menobit.formats.rotated import RotatedFormat
from menobit.inspection.gguf import GgufFile
from menobit.targets.gguf.hadamard import read_input_transforms

RUNTIME = "llama.cpp-hadamard"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["tied", "untied", "experts"])
def test_reported_kl_matches_llama_cpp(tiny_model, output, tmp_path_factory, kind):
    if kind == "experts":
        model = save_tiny_architecture(
            tmp_path_factory.mktemp(kind) / "model",
            "qwen3_moe",
            max_position_embeddings=256,
            norm_topk_prob=True,
        )
    elif kind == "tied":
        model = tiny_model(tied=True, width=256, layers=1)
    else:
        model = tiny_model("qwen3", tied=False, layers=1)
    overrides = {"*": "q5_0", "*o_proj*": "f32", "*k_proj*": "f16", "*v_proj*": "iq3_s"}
    plan = menobit.plan(model, output, runtime=RUNTIME, overrides=overrides, effort="fast")
    result = menobit.run(plan)
    assert result.bytes == output.stat().st_size == plan.budget
    assert any("older" in note for note in result.notes)
    assert any("rotated" in note for note in menobit.inspect(output).notes)
    sequences = plan.dataset.held_out["prose"]
    actual = torch.stack(
        [compute_llama_cpp_logits(output, sequence, 512) for sequence in sequences]
    )
    expected = load_original(model)(torch.tensor(sequences)).logits
    assert compute_kl(expected, actual) == pytest.approx(result.domains["prose"].kl, rel=0.25)
    unrotated = menobit.plan(
        model, output.with_name("plain.gguf"), overrides=overrides, effort="fast"
    )
    assert result.score.kl < 1.5 * menobit.run(unrotated).score.kl  # random weights gain nothing


def test_rotated_bfloat16_is_not_treated_as_lossless(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights |= {name: values.bfloat16() for name, values in weights.items()}
    plan = menobit.plan(mutable_model, output, runtime=RUNTIME, bits=19, effort="fast")
    assert "bf16" not in menobit.run(shrink_plan(plan)).formats.values()


def test_tuned_model_with_biases_matches_llama_cpp_and_compare(tiny_model, output):
    model = tiny_model(layers=1, tied=True, attention_bias=True, mlp_bias=True)
    plan = shrink_plan(menobit.plan(model, output, runtime=RUNTIME, format="q4_0"))
    stages = []
    result = menobit.run(
        replace(plan, config=replace(plan.config, min_tuning_kl=0)),
        lambda stage, steps: stages.append(stage) or int,
    )
    assert "Tuning" in stages
    sequences = plan.dataset.held_out["prose"]
    actual = torch.stack([compute_llama_cpp_logits(output, sequence) for sequence in sequences])
    loss = compute_kl(load_original(model)(torch.tensor(sequences)).logits, actual)
    assert loss < 0.05 and result.score.kl == pytest.approx(loss, rel=0.1)
    [compared] = menobit.compare(model, [output])  # on longer sequences
    assert compared.kl == pytest.approx(loss, rel=0.4)


def test_gptq_rotates_hessian_and_correction():
    weight, correction = torch.distributions.StudentT(3).sample((2, 64, 256))
    inputs = torch.randn(4000, 256) @ (torch.randn(256, 256) / torch.arange(1, 257)[:, None])
    hessian_factor = factor_for_formats([FORMATS["q4_0"]], inputs.T @ inputs / 4000, 4000)

    def compute_loss(format):
        quantized = quantize_weight(weight, format, hessian_factor, 16, correction).dequantize()
        return ((quantized - weight - correction) @ inputs.T).square().mean()

    assert compute_loss(RotatedFormat.from_format(FORMATS["q4_0"], 256)) < 0.8 * compute_loss(
        FORMATS["q4_0"]
    )


def test_recipe_replays_rotation_and_corrupt_metadata_is_rejected(tiny_model, output):
    options = {"runtime": RUNTIME, "bits": 7, "effort": "fast"}
    result = menobit.run(menobit.plan(tiny_model(layers=1), output, **options))
    recipe = json.loads(result.recipe_path.read_text())
    assert (recipe["version"], recipe["runtime"]) == (5, "llama.cpp-hadamard")
    replayed = output.with_name("again.gguf")
    menobit.run(menobit.plan(tiny_model(layers=1), replayed, recipe=result.recipe_path))
    assert replayed.read_bytes() == output.read_bytes()
    for key, value in [
        ("version", 3),
        ("block_size", 48),
        ("block_size", -64),
        ("sign_widths", [1]),
        ("sign_values", [0] * (64 + 128)),
        ("sign_mode", "seeded"),
        ("axis", "rows"),
    ]:
        file = GgufFile(output)
        file.metadata[f"prism.hadamard.{key}"] = value
        with pytest.raises(MenobitError, match="Hadamard settings"):
            read_input_transforms(file)


def test_target_rejects_unsupported_families_and_templates(tiny_model, output):
    for family in ("gpt2", "granite"):  # the second would otherwise be asked for a template
        with pytest.raises(MenobitError, match=f"'{family}' cannot be stored rotated"):
            menobit.plan(tiny_model(family), output, runtime=RUNTIME)
    with pytest.raises(MenobitError, match="--template does not apply"):
        menobit.plan(tiny_model(), output, runtime=RUNTIME, template=output.with_name("t.gguf"))
