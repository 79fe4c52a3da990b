"""A packed embedding for vLLM, which only `--set` selects."""

import json
from functools import partial

import pytest
import torch
from jobs import load_original, shrink_plan
from vllm_round_trip import save_untied_original

import menobit
from menobit.sizes import format_bytes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def create_plan(model, output, embedding=None, **options):
    overrides = {"embed_tokens": embedding} if embedding else {}
    options |= {"runtime": "vllm", "effort": "fast", "overrides": overrides}
    return shrink_plan(menobit.plan(model, output, **options))


def test_budget_spends_the_saved_bytes_on_the_blocks(tiny_model, tmp_path):
    model = tiny_model(tied=False)
    dense = menobit.run(create_plan(model, tmp_path / "dense", bits=8))
    packed = menobit.run(create_plan(model, tmp_path / "packed", "int8-g32", bits=8))
    assert (dense.formats[EMBEDDING], packed.formats[EMBEDDING]) == ("bf16", "int8-g32")
    assert packed.score.kl < 0.5 * dense.score.kl
    assert packed.bytes == menobit.inspect(packed.path).bytes
    assert "For a packed embedding" in (packed.path / "README.md").read_text()
    assert not any("packed embedding" in note for note in dense.notes)
    assert any("transformers raises an error" in note for note in packed.notes)
    load_original(dense.path)(torch.arange(4)[None])
    with pytest.raises(AttributeError):
        load_original(packed.path)
    [comparison] = menobit.compare(model, packed.path, windows=2, answers=False)
    assert comparison.kl < 0.5 * dense.score.kl


@pytest.mark.parametrize(
    ("model_type", "format", "options", "expected"),
    [
        ("llama", "int3-g32", {}, "2, 4 or 8 bits"),
        ("llama", "int4-g32-asym", {}, "symmetric"),
        ("llama", "int4-g32", {"activations": "int8"}, "unquantized activations"),
        ("llama", "int4-g32", {"kernels": "marlin"}, "--kernels marlin excludes"),
        ("mixtral", "int4-g32", {}, "only as floats"),
    ],
)
def test_unsupported_embedding_stays_unquantized(tmp_path, model_type, format, options, expected):
    original = save_untied_original(tmp_path / "original", model_type)
    plan = create_plan(original, tmp_path / "output", format, **options)
    [substitution] = plan.substitutions
    assert substitution.used.name == "bf16" and expected in substitution.reason


def test_tied_model_is_untied_at_the_same_size_and_its_recipe_replays(tiny_model, tmp_path):
    model = tiny_model(tied=True)
    tied = menobit.run(tied_plan := create_plan(model, tmp_path / "tied", bits=7.5))
    untied = menobit.run(plan := create_plan(model, tmp_path / "untied", "int4-g32", bits=7.5))
    assert plan.budget == tied_plan.budget and untied.parameters == tied.parameters
    assert untied.formats[EMBEDDING] == "int4-g32" and untied.formats[HEAD] != "bf16"
    assert untied.score.kl < tied.score.kl
    assert not json.loads((untied.path / "config.json").read_text())["tie_word_embeddings"]
    comparisons = menobit.compare(model, [tied.path, untied.path], windows=2, answers=False)
    assert comparisons[1].kl < comparisons[0].kl
    replayed = menobit.plan(model, tmp_path / "replayed", recipe=untied.recipe_path)
    assert {n: f.name for n, [f] in replayed.candidate_formats.items()} == untied.formats
    for options in ({"overrides": {"embed_tokens": "bf16"}}, {"runtime": "torch"}):
        retied = menobit.plan(model, tmp_path / "retied", recipe=untied.recipe_path, **options)
        assert retied.candidate_formats.keys() == tied.formats.keys()


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, "int4-g32"), ({HEAD: "int6"}, "int6-g64")]
)
def test_untied_head_follows_the_embedding_under_a_format(
    tiny_model, output_directory, overrides, expected
):
    options = {"runtime": "vllm", "overrides": overrides | {"embed_tokens": "int4-g32"}}
    plan = menobit.plan(tiny_model(tied=True), output_directory, format="int3", **options)
    assert [format.name for format in plan.candidate_formats[HEAD]] == [expected]
    assert torch.equal(plan.source.read_tensor(HEAD), plan.source.read_tensor(EMBEDDING))


@pytest.mark.parametrize(
    ("family", "overrides", "expected"),
    [
        ("llama", {"*": "int4"}, "for it alone"),
        ("llama", {"embed_tokens": "int4", "*": "int2"}, "for it alone"),
        ("llama", {"embed_tokens": "int8"}, "would save nothing"),
        ("gemma2", {"embed_tokens": "int4"}, "only as floats"),
    ],
)
def test_embedding_stays_tied(tiny_model, output_directory, family, overrides, expected):
    model = tiny_model(family, tied=True)
    plan = menobit.plan(model, output_directory, runtime="vllm", overrides=overrides)
    [substitution] = plan.substitutions
    assert substitution.used.name == "bf16" and expected in substitution.reason
    assert HEAD not in plan.candidate_formats


@pytest.mark.parametrize("is_tied", [False, True])
def test_plan_for_a_size_suggests_packing(tiny_model, output_directory, is_tied):
    plan = partial(create_plan, tiny_model(tied=is_tied), output_directory)
    saved = format_bytes(plan(format="int4").budget - plan("int4-g64", format="int4").budget)
    assert any(f"=int4-g64 would free up to {saved} " in note for note in plan(bits=10).notes)
    for other in (
        plan(),
        plan(format="int4"),
        plan("bf16", bits=10),
        plan(bits=10, kernels="marlin"),
    ):
        assert not any("would free" in note for note in other.notes)
