"""Planning and meeting each kind of goal: sizes, KL limits, formats and recipes."""

import json
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path

import gguf
import pytest
import torch
from jobs import compute_kl, edit_weights, load_original, run_quantization

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.settings import Settings

DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"


def test_larger_budget_is_filled_and_lowers_kl(tiny_model, output):
    kls = []
    for size in (125_000, 150_000):
        result = run_quantization(tiny_model(), output, size=size, overwrite=True)
        assert 0.98 * size < result.bytes == output.stat().st_size <= size
        kls.append(result.score.kl)
    assert kls[1] < 0.5 * kls[0]


def test_bits_goal_counts_whole_file(tiny_model, output):
    assert 6.9 < run_quantization(tiny_model(), output, bits=7).bits_per_weight <= 7


def test_default_size_is_stated_and_met(tiny_model, output):
    plan = menobit.plan(tiny_model(), output, effort="fast")
    assert "no size was given" in plan.goal
    assert plan.smallest_bytes < menobit.run(plan).bytes <= plan.budget


def test_insufficient_budget_is_refused_with_the_minimum(tiny_model, output, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(MenobitError) as error:
        patched.delattr(PretrainedModelReader, "read_tensor")
        menobit.plan(tiny_model(), output, size="10kB")
    smallest = int(re.search(r"possible file is ([\d,]+)", str(error.value))[1].replace(",", ""))
    with pytest.raises(MenobitError, match="too small"):
        menobit.plan(tiny_model(), output, size=smallest - 1)
    assert run_quantization(tiny_model(), output, size=smallest).bytes == smallest


def test_allocation_follows_end_to_end_sensitivity(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.0.self_attn.o_proj.weight"] *= (
            0.01  # so its attention has little effect
        )
    formats = run_quantization(mutable_model, output, bits=7.8).formats
    assert formats["model.layers.0.self_attn.v_proj.weight"] in ("iq4_nl", "q4_0")
    assert formats["model.layers.1.self_attn.v_proj.weight"] in ("q5_1", "q8_0")


def test_gptq_beats_rtn_and_upstream_correction_beats_both(tiny_model, tmp_path, output):
    (tmp_path / "short.txt").write_text("the mill")
    options = {"overrides": {"*": "q4_0"}, "effort": "fast", "overwrite": True}
    short_text_plan, fast_plan = (
        menobit.plan(tiny_model(), output, calibration=text, **options)
        for text in (tmp_path / "short.txt", None)
    )
    original, rtn_model = load_original(tiny_model()), load_original(tiny_model())
    ggml_type = gguf.GGMLQuantizationType.Q4_0
    for name in fast_plan.candidate_formats:
        weight = rtn_model.get_parameter(name)
        weight.copy_(
            torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), ggml_type), ggml_type))
        )
    ids = torch.tensor([*chain.from_iterable(fast_plan.dataset.held_out.values())])
    rtn_kl = compute_kl(original(ids).logits, rtn_model(ids).logits)
    assert "too little alone" in short_text_plan.dataset.description
    assert menobit.run(short_text_plan).score.kl < 0.7 * rtn_kl
    uncorrected = menobit.run(fast_plan)
    corrected = menobit.run(
        replace(fast_plan, config=replace(fast_plan.config, correct_upstream_error=True))
    )
    assert corrected.score.kl < 0.9 * uncorrected.score.kl < 0.7 * rtn_kl
    assert corrected.damping.keys() == fast_plan.candidate_formats.keys()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("limit", [0.01, 0.002])
def test_max_kl_is_met_closely(tiny_model, output, limit):
    assert 0.7 * limit < run_quantization(tiny_model(), output, max_kl=limit).score.kl <= limit
    names = sorted(path.name for path in output.parent.iterdir())
    assert names == ["model.README.md", "model.gguf", "model.recipe.json"]


def test_unreachable_max_kl_is_refused_and_loose_one_gives_smallest_file(tiny_model, output):
    with pytest.raises(MenobitError, match="No file reaches"):
        run_quantization(tiny_model(), output, max_kl=1e-5, overrides={"down_proj": "q4_0"})
    assert not list(output.parent.iterdir())
    smallest = menobit.plan(tiny_model(), output).smallest_bytes
    assert run_quantization(tiny_model(), output, max_kl=5).bytes == smallest


def test_format_applies_to_blocks_and_later_overrides_win(tiny_model, output):
    overrides = [("*.mlp.*", "q5_1"), ("layers.1.mlp.down_proj", "BF16")]
    plan = menobit.plan(tiny_model(), output, format="Q4_0", overrides=overrides)
    names = {name: format.name for name, [format] in plan.candidate_formats.items()}
    assert names["model.embed_tokens.weight"] == names["lm_head.weight"] == "q8_0"
    assert names["model.layers.0.self_attn.q_proj.weight"] == "q4_0"
    assert (names["model.layers.0.mlp.down_proj.weight"], names[DOWN_PROJ]) == ("q5_1", "bf16")


def test_float_format_keeps_exact_weights(tiny_model, output):
    plan = menobit.plan(tiny_model(), output, format="f32", effort="fast", reparameterize=True)
    assert menobit.run(plan).score.kl == 0
    reader = plan.target.open_reader(output)
    assert all(
        torch.equal(reader.read(name), plan.source.read_tensor(name)) for name in plan.source.shapes
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("width", "requested", "used"),
    [(64, "q4_k", "iq4_nl"), (64, "q2_k", "iq4_nl"), (64, "q6_k", "q8_0"), (80, "q4_0", "f16")],
)
def test_width_indivisible_by_block_size_gets_substitute_format(
    tiny_model, output, width, requested, used
):
    plan = menobit.plan(tiny_model(width=width), output, format=requested, effort="fast")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert (name, requested, used) in [
        (s.matrix, s.requested.name, s.used.name) for s in plan.substitutions
    ]
    assert menobit.run(plan).formats[name] == used


def test_recipe_replays_to_same_bytes_and_follows_edits(tiny_model, output):
    first = run_quantization(tiny_model(width=128), output, bits=6, seed=3)
    replayed = menobit.run(
        menobit.plan(tiny_model(width=128), output.with_stem("b"), recipe=first.recipe_path)
    )
    assert replayed.path.read_bytes() == output.read_bytes()
    recipe = json.loads(first.recipe_path.read_text())
    recipe["formats"][DOWN_PROJ] = "f16"
    first.recipe_path.write_text(json.dumps(recipe))
    edited = run_quantization(
        tiny_model(width=128), output.with_stem("c"), recipe=first.recipe_path
    )
    assert edited.formats == first.formats | {DOWN_PROJ: "f16"}


def test_replayed_recipe_is_not_modified(tiny_model, output):
    recipe = output.with_suffix(".recipe.json")
    recipe.write_text('{"formats": {"down_proj": "q8_0"}}')
    result = run_quantization(tiny_model(), output, format="q4_0", recipe=recipe, overwrite=True)
    assert recipe.read_text() == '{"formats": {"down_proj": "q8_0"}}'
    assert json.loads(result.recipe_path.read_text())["formats"][DOWN_PROJ] == "q8_0"


@pytest.mark.parametrize("goal", [{"format": "q8_0"}, {"bits": 2}])
def test_goal_conflicting_with_complete_recipe_is_refused(tiny_model, output, goal):
    with pytest.raises(MenobitError, match=r"recipe.* every"):
        menobit.plan(
            tiny_model(), output, recipe=Path(__file__).with_name("recipe-v1.json"), **goal
        )


@pytest.mark.parametrize(
    "goal",
    [
        {"size": "1MB"},
        {"bits": 8},
        {"fit": "1GB"},
        {"format": "q8_0"},
        {"recipe": Path(__file__).with_name("recipe-v1.json")},
    ],
)
def test_max_kl_beside_another_goal_is_only_a_limit(tiny_model, output, goal):
    expected, plan = (
        menobit.plan(tiny_model(), output, reparameterize=True, max_kl=limit, **goal)
        for limit in (None, 0.1)
    )
    assert (plan.budget, plan.recipe) == (expected.budget, expected.recipe)
    assert (plan.max_kl, plan.kl_limit) == (None, 0.1)


def test_float_formats_keep_bfloat16_weights_in_16_bits(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights |= {name: weight.bfloat16() for name, weight in weights.items()}
    result = run_quantization(mutable_model, output, size="1GB")
    assert result.score.kl < 1e-9 and "f32" not in result.formats.values()
    name = "model.layers.0.self_attn.v_proj.weight"
    plan = menobit.plan(
        mutable_model,
        output,
        format="q4_0",
        overrides={name: "bf16"},
        effort="fast",
        overwrite=True,
    )
    menobit.run(plan)
    assert torch.equal(plan.target.open_reader(output).read(name), plan.source.read_tensor(name))


def test_version_1_recipe_loads(tiny_model, output):
    plan = menobit.plan(tiny_model(), output, recipe=Path(__file__).with_name("recipe-v1.json"))
    assert (plan.config.name, plan.recipe.seed) == ("fast", 7)
    assert plan.candidate_formats[DOWN_PROJ][0].name == "q5_1"
    assert all(len(formats) == 1 for formats in plan.candidate_formats.values())


def test_version_2_recipe_loads(tiny_model, output_directory):
    plan = menobit.plan(
        tiny_model(), output_directory, recipe=Path(__file__).with_name("recipe-v2.json")
    )
    assert (plan.target.runtime, plan.target.settings) == (
        "vllm",
        Settings("fp8", "fp8", 2, "marlin"),
    )
    assert all(len(formats) == 1 for formats in plan.candidate_formats.values())


def test_version_3_recipe_loads(tiny_model, output):
    stored = Path(__file__).with_name("recipe-v3.json")
    plan = menobit.plan(tiny_model(), output, recipe=stored, reparameterize=True)
    formats = {name: format.name for name, [format] in plan.candidate_formats.items()}
    recipe = replace(plan.recipe, model="tiny", formats=formats)
    record = json.loads(stored.read_text())
    assert all(
        getattr(recipe, key) == record[key] for key in record.keys() - {"version", "checksum"}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 6}', "version 6"),
        ('{"format": {}}', "unknown key 'format'"),
        ('{"stream": "turned"}', "'stream' must be"),
        ('{"formats": []}', "'formats' must be"),
        ('{"formats": {"down_proj": 4}}', "name of a format"),
        ('{"formats": {"h.0.attn": "q4_0"}}', "matches no matrix"),
        ('{"formats": {},}', "not valid JSON"),
        ("[]", "not a recipe"),
    ],
)
def test_invalid_recipe_is_refused(tiny_model, tmp_path, output, text, message):
    (tmp_path / "recipe.json").write_text(text)
    with pytest.raises(MenobitError, match=message):
        menobit.plan(tiny_model(), output, recipe=tmp_path / "recipe.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1GB", "bits": 4}, "only one of size and bits"),
        ({"bits": float("nan")}, "above zero"),
        ({"max_kl": 0}, "above zero"),
        ({"size": "4,5GB"}, "unclear"),
        ({"size": "4G"}, "unclear"),
        ({"format": "int4"}, "no format 'int4'"),
        ({"overrides": {"nothing": "q4_0"}}, "matches no matrix"),
        ({"effort": "slow"}, "no effort"),
        ({"device": "cuda:99"}, "no device"),
        ({"seed": -1}, "seed"),
        ({"calibration": "absent.txt"}, "absent.txt cannot be read"),
    ],
)
def test_invalid_options_are_refused(tiny_model, output, options, message):
    with pytest.raises(MenobitError, match=message):
        menobit.plan(tiny_model(), output, **options)
