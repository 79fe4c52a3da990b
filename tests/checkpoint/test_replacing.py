"""`menobit.save` into a directory that already holds files loses none of the user's work."""

import json

import pytest
import torch
from jobs import load_original
from tiny import edit_json
from transformers import AutoModelForCausalLM

import menobit
from menobit import MenobitError


@pytest.fixture
def model(tiny_model, output_directory):
    """Return a packed model that has been saved in `output_directory`."""
    model = menobit.quantize(load_original(tiny_model()), method="nearest")
    menobit.save(model, output_directory)
    return model


def edit_norm(model):
    model.model.norm.weight.data += 1
    return model


def assert_rejected(model, directory, message, **options):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(MenobitError, match=message):
        menobit.save(model, directory, **options)
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_other_checkpoint_requires_overwrite(model, output_directory, tiny_model):
    other = menobit.quantize(load_original(tiny_model()), method="nearest")
    menobit.save(other, output_directory)  # the same weights
    assert_rejected(
        menobit.quantize(torch.nn.Linear(4, 4)), output_directory, "config.json|overwrite"
    )
    menobit.save(edit_norm(other), output_directory)
    assert_rejected(model, output_directory, "overwrite=True")
    menobit.save(model, output_directory, overwrite=True)
    assert torch.equal(menobit.load(output_directory).model.norm.weight, model.model.norm.weight)


@pytest.mark.parametrize("load", [menobit.load, AutoModelForCausalLM.from_pretrained])
def test_save_in_place_preserves_edits_and_permissions(model, output_directory, load):
    edit_json(output_directory / "config.json", own_setting=1)
    edit_json(output_directory / "generation_config.json", top_k=3)
    for path in output_directory.iterdir():
        path.chmod(0o600)
    menobit.save(edit_norm(load(output_directory)), output_directory)
    loaded = load(output_directory)
    assert torch.equal(loaded.model.norm.weight, model.model.norm.weight + 1)
    assert (loaded.config.own_setting, loaded.generation_config.top_k) == (1, 3)
    assert {path.stat().st_mode & 0o777 for path in output_directory.iterdir()} == {0o600}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_edited_config_is_never_replaced(model, output_directory, name):
    model.config.own_setting = model.generation_config.own_setting = 1
    menobit.save(model, output_directory)
    assert json.loads((output_directory / name).read_text())["own_setting"] == 1
    edit_json(output_directory / name, own_setting=2)
    assert_rejected(model, output_directory, f"/{name} was edited", overwrite=True)


def test_config_without_checksum_requires_overwrite(model, output_directory):
    model.save_pretrained(output_directory)
    model.config.use_cache = False
    assert_rejected(model, output_directory, "config.json has settings .* overwrite=True")
    menobit.save(model, output_directory, overwrite=True)
    assert menobit.load(output_directory).config.use_cache is False


def test_symlink_is_never_replaced(model, output_directory):
    path = output_directory / "model.safetensors"
    path.symlink_to(path.rename(output_directory.with_name("weights")))
    assert_rejected(edit_norm(model), output_directory, "is a symlink", overwrite=True)


def test_float_model_is_never_replaced(model, mutable_model):
    assert_rejected(model, mutable_model, "is not a menobit checkpoint", overwrite=True)
    (mutable_model / "model.safetensors").rename(mutable_model / "pytorch_model.bin")
    assert_rejected(model, mutable_model, "was not written by menobit.save", overwrite=True)


def test_pipeline_output_is_never_replaced(pipeline_output, output_directory):
    pipeline_output.copy(output_directory)
    model = edit_norm(menobit.load(output_directory))
    assert_rejected(model, output_directory, "recipe.json", overwrite=True)
