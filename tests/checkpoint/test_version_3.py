"""Version 3 files (with the import guard) still load. Never regenerate the fixtures."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import menobit

DIRECTORY = Path(__file__).parent / "version-3"


@pytest.mark.parametrize("load", [menobit.load, AutoModelForCausalLM.from_pretrained])
def test_load_reproduces_the_stored_logits(load):
    expected = load_file(DIRECTORY / "expected.safetensors")
    logits = load(DIRECTORY)(expected["ids"]).logits
    assert (logits - expected["logits"]).norm() < 1e-5 * expected["logits"].norm()


def test_save_reproduces_the_stored_tensors_and_guard(tmp_path):
    menobit.save(menobit.load(DIRECTORY), tmp_path)
    directories = tmp_path, DIRECTORY
    new, old = (json.loads((directory / "config.json").read_text()) for directory in directories)
    assert old["quantization_config"]["version"] == 3
    for key in ("quantization_config", "transformers_weights"):
        assert new[key] == old[key]
    new, old = (load_file(directory / "model.safetensors") for directory in directories)
    torch.testing.assert_close(new, old, atol=0, rtol=0)
