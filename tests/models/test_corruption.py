"""Corrupt files are rejected with a MenobitError, or else yield identical weights."""

import json
import random
import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
from architectures import save_tiny_architecture
from jobs import edit_weights, load_original
from safetensors.torch import load_file, save_file
from tiny import edit_json
from transformers import AutoConfig

import menobit
from menobit.errors import MenobitError
from menobit.models.loading.config import read_stored_config
from menobit.models.loading.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_FILE,
    INDEX_FILE,
)
from menobit.models.loading.reader import PretrainedModelReader

SHARD = "model-00002-of-00002.safetensors"
INVALID_VALUES = [None, -1, 0, 0.5, 10**12, "text", [], {"a": 1}, float("nan")]


@pytest.fixture(scope="module")
def originals(tiny_model, tmp_path_factory):
    """A model in two shards, and an adapter for it."""
    root = tmp_path_factory.mktemp("originals")
    directory = shutil.copytree(tiny_model(), root / "model")
    model = load_original(tiny_model())
    (directory / "model.safetensors").unlink()
    model.save_pretrained(directory, max_shard_size="300KB")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(root / "adapter")
    return root


def read_weights(directory):
    source = PretrainedModelReader(directory)
    return [source.read_tensor(name) for name in source.shapes]


def iterate_mutations(data, header_bytes, count):
    rng = random.Random(0)
    for _ in range(count):
        offset = rng.randrange(header_bytes)
        yield rng.choice(
            [
                data[: rng.choice([offset, rng.randrange(len(data) - 32)])],
                data[:offset] + data[offset + 1 :],
                data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :],
                data[:offset] + b"\xff" * 8 + data[offset + 8 :],
            ]
        )


@pytest.mark.parametrize(
    "name", [f"model/{SHARD}", f"model/{INDEX_FILE}", f"adapter/{ADAPTER_WEIGHTS}"]
)
def test_reader_never_returns_other_weights_for_corrupt_bytes(originals, tmp_path, name):
    path = shutil.copytree(originals, tmp_path / "copy") / name
    expected, data, rejected = read_weights(path.parent), path.read_bytes(), 0
    header = len(data) if name.endswith(".json") else 8 + int.from_bytes(data[:8], "little")
    for damaged in iterate_mutations(data, header, 30):
        path.write_bytes(damaged)
        try:
            weights = read_weights(path.parent)
        except MenobitError:
            rejected += 1
        else:
            assert all(torch.equal(*pair) for pair in zip(weights, expected, strict=True))
    assert rejected > 15


@pytest.mark.parametrize("name", [f"model/{CONFIG_FILE}", f"adapter/{ADAPTER_CONFIG}"])
def test_plan_accepts_or_rejects_invalid_settings(originals, tmp_path, name):
    path = shutil.copytree(originals, tmp_path / "copy") / name
    settings, rng, rejected = json.loads(path.read_text()), random.Random(0), 0
    texts = [json.dumps(settings | {key: rng.choice(INVALID_VALUES)}) for key in sorted(settings)]
    for text in [*texts, "", "[]", "null", "[" * 10**5, path.read_text()[:-20]]:
        path.write_text(text)
        try:
            if name.endswith(ADAPTER_CONFIG):  # A plan uses none of an adapter's settings.
                PretrainedModelReader(path.parent).fetch_weights()
            else:
                menobit.plan(path.parent, tmp_path / "o.gguf", effort="fast").source.fetch_weights()
        except MenobitError:
            rejected += 1
    assert rejected > len(texts) // 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "has blocks that config.json does not"),
        ({"num_hidden_layers": 10**9}, "1,000,000,000"),
        ({"num_hidden_layers": 0}, "no blocks"),
        ({"intermediate_size": 96}, "config.json implies"),
        ({"num_key_value_heads": 4}, "config.json implies"),
        ({"vocab_size": 600}, "config.json implies"),
        ({"hidden_size": 0}, "empty embedding"),
        ({"rms_norm_eps": float("nan")}, "not a number"),
        ({"head_dim": 10**12}, "head_dim"),
    ],
)
def test_reader_rejects_config_that_mismatches_weights(mutable_model, settings, message):
    edit_json(mutable_model / CONFIG_FILE, **settings)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(mutable_model).fetch_weights()


@pytest.mark.parametrize(
    ("count", "stored", "is_rejected"),
    [
        (1, ["4.enorm"], False),
        (3, ["4.enorm", "5.enorm", "6.enorm"], False),
        (0, ["4.enorm", "4.eh_proj"], False),
        (0, ["4.input_layernorm"], True),
        (1, ["4.input_layernorm", "5.input_layernorm", "6.eh_proj"], True),
    ],
)
def test_reader_allows_only_mtp_blocks_beyond_block_count(tmp_path, count, stored, is_rejected):
    save_tiny_architecture(
        tmp_path, "deepseek_v3", num_hidden_layers=4, num_nextn_predict_layers=count
    )
    extra = {f"model.layers.{name}.weight": torch.ones(64) for name in stored}
    with edit_weights(tmp_path) as weights:
        weights |= extra
    source = PretrainedModelReader(tmp_path)
    with pytest.raises(MenobitError, match="does not count") if is_rejected else nullcontext():
        source.fetch_weights()
        assert set(source.unused_keys) == extra.keys()


def test_config_limits_allow_doge_expert_count(tmp_path):
    AutoConfig.for_model("doge").save_pretrained(tmp_path)
    read_stored_config(tmp_path)
    edit_json(tmp_path / CONFIG_FILE, num_experts=20_001)
    with pytest.raises(ValueError, match="limit is 20,000"):
        read_stored_config(tmp_path)


def test_reader_rejects_duplicate_tensor_with_other_values(originals, tmp_path):
    directory = shutil.copytree(originals / "model", tmp_path / "copy")
    first, second = map(load_file, sorted((originals / "model").glob("*.safetensors")))
    name, values = first.popitem()
    save_file(second | {name: values}, directory / SHARD)
    assert torch.equal(PretrainedModelReader(directory).read_tensor(name), values)
    save_file(second | {name: values + 1}, directory / SHARD)
    with pytest.raises(MenobitError, match="differs from its copy"):
        PretrainedModelReader(directory).fetch_weights()


def test_reader_detects_truncation_while_in_use(mutable_model):
    source = PretrainedModelReader(mutable_model)
    source.fetch_weights()
    (mutable_model / "model.safetensors").write_bytes(b"short")
    with pytest.raises(MenobitError, match="truncated while it was in use"):
        source.read_tensor(source.embedding)
