"""Stored recipes of every version can be replayed. Never regenerate the fixtures."""

import json
from pathlib import Path

import pytest

import menobit
from menobit.pipeline.recipe import is_recipe_unedited, read_file_checksums, read_recipe

VERSION_4 = Path(__file__).with_name("recipe-v4.json")
VERSION_5 = Path(__file__).with_name("recipe-v5.json")


def test_current_recipe_round_trips():
    assert read_recipe(VERSION_5).to_json() == VERSION_5.read_text()


@pytest.mark.parametrize("path", [VERSION_4, VERSION_5], ids=lambda path: path.stem)
def test_stored_recipe_keeps_its_checksums(path):
    assert is_recipe_unedited(path)
    assert read_file_checksums(path) == read_recipe(path).file_checksums | {"recipe.json": None}


@pytest.mark.parametrize("version", [3, 4, 5])
def test_stored_recipe_replays_its_formats(tiny_model, output, version):
    path = VERSION_4.with_name(f"recipe-v{version}.json")
    stored = json.loads(path.read_text())
    plan = menobit.plan(tiny_model(), output if version == 3 else output.parent, recipe=path)
    assert {name: format.name for name, [format] in plan.candidate_formats.items()} == stored[
        "formats"
    ]
    assert (plan.recipe.runtime, plan.recipe.seed) == (stored["runtime"], 7)
    assert not plan.recipe.files and not plan.recipe.file_checksums
    if version == 4:
        assert plan.recipe.reparameterize
    assert plan.recipe.calibration_length == (256 if version == 5 else 0)


def test_budget_of_a_version_4_recipe_chooses_from_the_same_formats(tiny_model, tmp_path):
    def list_widths(recipe_path, **options):
        stored = json.loads(recipe_path.read_text()) | {"formats": {}}
        (edited := tmp_path / "edited.json").write_text(json.dumps(stored))
        plan = menobit.plan(tiny_model(), tmp_path / "out", recipe=edited, effort="fast", **options)
        formats = plan.candidate_formats["model.layers.0.mlp.down_proj.weight"]
        return {(f.codebook.bits, bool(f.offset)) for f in formats if f.codebook}

    assert list_widths(VERSION_4) == {(4, False), (4, True), (8, False)}
    assert (
        list_widths(VERSION_4, kernels="all") == list_widths(VERSION_5) >= {(3, False), (8, True)}
    )
