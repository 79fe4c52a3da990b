"""Version 1 files still load, and match docs/checkpoint.md. Never regenerate the fixtures."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from spec_decoder import decode_matrix
from torch import nn

import menobit

DIRECTORY = Path(__file__).parent / "version-1"
CONFIG = json.loads((DIRECTORY / "config.json").read_text())["quantization_config"]
MATRICES = {name: group for group in CONFIG["matrices"] for name in group["names"]}


def create_model():
    layers = {}
    for name, group in MATRICES.items():
        rows, channels, *kernel = group["shape"]
        layer = nn.Conv2d(channels, rows, kernel) if kernel else nn.Linear(channels, rows)
        layers[name.removesuffix(".weight")] = layer
    layers["table"], layers["head"] = nn.Embedding(19, 40), nn.Linear(40, 19, bias=False)
    return nn.ModuleDict(layers)


def test_load_reproduces_the_stored_outputs():
    with torch.device("meta"):
        model = create_model()
    menobit.load(DIRECTORY, model, arithmetic="exact")
    stored = load_file(DIRECTORY / "expected.safetensors")
    assert model.head.weight is model.table.weight
    for name, layer in model.items():
        actual, expected = layer(stored[f"{name}.inputs"]), stored[f"{name}.outputs"]
        assert (actual - expected).norm() < 1e-5 * expected.norm(), name


def test_save_reproduces_the_stored_files(tmp_path):
    menobit.save(menobit.load(DIRECTORY, create_model()), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == CONFIG
    new, old = (load_file(directory / "model.safetensors") for directory in (tmp_path, DIRECTORY))
    torch.testing.assert_close(new, old, atol=0, rtol=0)


def test_checksum_matches_the_specification():
    messages = [f"{alias} = {name}".encode() for alias, name in CONFIG["tied"].items()]
    for name, group in MATRICES.items():
        flags = [int(key in group) for key in ("channel_scales", "rotation")]
        fields = name, group["format"], group["shape"], *flags, group.get("activations", "-")
        messages.append(" ".join(map(str, fields)).encode())
    with safe_open(DIRECTORY / "model.safetensors", "np") as file:
        for name in file.offset_keys():
            values = file.get_tensor(name)
            messages.append(
                f"{name} {values.dtype} {list(values.shape)}".encode() + values.tobytes()
            )
        assert (
            int(file.metadata()["menobit_checksum"], 16) == sum(map(zlib.crc32, messages)) % 2**32
        )


@pytest.mark.parametrize("name", MATRICES)
def test_specification_decoder_matches_menobit(name):
    data = load_file(DIRECTORY / "model.safetensors")[name].numpy()
    expected = menobit.load(DIRECTORY, create_model()).get_parameter(name).numpy()
    actual = decode_matrix(MATRICES[name], data)
    assert np.abs(actual - expected).max() < 2e-6 * np.abs(expected).max()
