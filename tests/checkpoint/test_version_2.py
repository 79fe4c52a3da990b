"""Version 2 files (split experts, tiers, trellises) still load. Never regenerate the fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from spec_decoder import decode_matrix
from torch import nn

import menobit
from menobit import MenobitError

DIRECTORY = Path(__file__).parent / "version-2"
ROWS, WIDTH = 40, 64


class FusedExperts(nn.Module):
    num_experts, act_fn = 2, staticmethod(nn.functional.silu)

    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2, 32, WIDTH) / 8)
        self.down_proj = nn.Parameter(torch.randn(2, WIDTH, 16) / 4)

    def forward(self, inputs, indices, weights):
        gate, up = torch.einsum("tw,tcow->tco", inputs, self.gate_up_proj[indices]).chunk(2, -1)
        return torch.einsum(
            "tci,tcwi,tc->tw", self.act_fn(gate) * up, self.down_proj[indices], weights
        )


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS, bias=False)
        self.head.weight = self.table.weight
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.experts = FusedExperts()

    def forward(self, ids):
        hidden = self.layers(self.table(ids))
        return self.head(self.experts(hidden, ids[:, None] % 2, torch.ones(len(ids), 1)))


def read_config(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("arithmetic", ["exact", "float"])
def test_load_reproduces_the_stored_outputs(arithmetic):
    with torch.device("meta"):
        model = Network()
    actual = menobit.load(DIRECTORY, model, arithmetic=arithmetic)(torch.arange(ROWS))
    expected = load_file(DIRECTORY / "expected.safetensors")["outputs"]
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_save_reproduces_the_stored_files(tmp_path):
    menobit.save(menobit.load(DIRECTORY, Network()), tmp_path)
    assert (
        read_config(tmp_path) == read_config(DIRECTORY) and read_config(DIRECTORY)["version"] == 2
    )
    new, old = (load_file(directory / "model.safetensors") for directory in (tmp_path, DIRECTORY))
    torch.testing.assert_close(new, old, atol=0, rtol=0)


def test_tier_layout_matches_the_specification():
    assert read_config(DIRECTORY)["matrices"][0]["format"] == "int8-row:5+int4-row:11+trellis3-mean"
    data = load_file(DIRECTORY / "model.safetensors")["table.weight"].numpy()
    weights, start = menobit.load(DIRECTORY, Network()).table.weight.numpy(), 64
    for tier, (bits, rows) in enumerate([(8, 5), (4, 11)]):
        end = start + 64 + 16 * WIDTH * bits // 8  # one band's scales, and then its codes
        actual = decode_matrix(
            {"format": f"int{bits}-row", "shape": [rows, WIDTH]}, data[start:end]
        )
        np.testing.assert_allclose(actual, weights[data[:ROWS] == tier], rtol=1e-6)
        start = end


def test_load_rejects_an_empty_last_tier(tmp_path):
    shutil.copytree(DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(
        (DIRECTORY / "config.json").read_text().replace(":11", ":35")
    )
    with pytest.raises(MenobitError, match="invalid matrix"):
        menobit.load(tmp_path, Network())


def test_load_rejects_invalid_tier_indices_with_a_valid_checksum(tmp_path):
    model = menobit.load(DIRECTORY, Network())
    model.state_dict()["table.weight"][0] = 3
    menobit.save(model, tmp_path)
    with pytest.raises(MenobitError, match="tier indices are invalid"):
        menobit.load(tmp_path, Network())
