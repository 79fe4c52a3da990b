import copy
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from file_damage import flip_bit
from jobs import load_original
from networks import AttentionModel, create_conv_model, create_model_and_batch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import edit_json
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import menobit
from menobit import MenobitError
from menobit.checkpoint.manifest import collect_checkpoint, compute_tensor_checksum
from menobit.nn.packed_layers import find_packed_matrices

IDS = torch.arange(3, 27).view(2, 12)
LOADERS = [menobit.load, AutoModelForCausalLM.from_pretrained]


@pytest.fixture(scope="module")
def model(tiny_model):
    """Return a packed model that tests share, and so must not modify."""
    original = AutoModelForCausalLM.from_pretrained(tiny_model(tied=True))
    return menobit.quantize(original, "int4-g32-keep2", method="nearest")


@pytest.fixture
def directory(model, tmp_path):
    menobit.save(model, tmp_path / "saved")
    return tmp_path / "saved"


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("load", LOADERS)
def test_load_restores_outputs_and_ties_without_mapping_files(model, directory, load):
    names = {path.name for path in directory.iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors"}
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1
    assert "lm_head.weight" not in load_file(directory / "model.safetensors")
    loaded = load(directory)
    with (directory / "model.safetensors").open("r+b") as file:
        file.write(bytes((directory / "model.safetensors").stat().st_size))
    assert type(loaded) is type(model) and not loaded.training
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.top_k == 20
    assert copy.deepcopy(loaded).half()(IDS).logits.dtype == torch.float16


@pytest.mark.parametrize("family", ["t5", "whisper", "bert", "marian", "mixtral", "gpt2", "olmo"])
def test_architectures_round_trip_through_both_save_methods(family, tmp_path):
    model, batch = create_model_and_batch(family)
    options = {"transform": "hadamard", "activations": "int8", "method": "nearest"}
    expected = menobit.quantize(model, "int4-g16", **options)(**batch).logits
    model.save_pretrained(tmp_path / "shards", max_shard_size="10kB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    loaded = menobit.load(tmp_path / "shards")
    menobit.save(loaded, tmp_path / "single")
    resaved = type(model).from_pretrained(tmp_path / "single")
    resaved.save_pretrained(tmp_path / "third")
    for reloaded in (loaded, resaved, menobit.load(tmp_path / "third")):
        assert find_packed_matrices(reloaded).keys() == find_packed_matrices(model).keys()
        assert torch.equal(reloaded(**batch).logits, expected)


def test_load_keeps_float32_layers_in_float32(tmp_path):
    menobit.save(menobit.quantize(create_model_and_batch("t5")[0], method="nearest"), tmp_path)
    layer = menobit.load(tmp_path, dtype="float16").encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_other_task_class_initializes_its_own_head(model, directory, tmp_path):
    base_model = AutoModel.from_pretrained(directory)
    assert torch.equal(base_model(IDS).last_hidden_state, model.model(IDS).last_hidden_state)
    classifier = AutoModelForSequenceClassification.from_pretrained(directory, num_labels=3)
    assert classifier(IDS[:1]).logits.shape == (1, 3) and classifier.score.weight.requires_grad
    base_model.save_pretrained(tmp_path / "base_model")
    causal_model = AutoModelForCausalLM.from_pretrained(tmp_path / "base_model")
    assert torch.equal(causal_model(IDS).logits, model(IDS).logits)


def test_load_applies_and_validates_dtype_and_arithmetic(directory):
    with torch.inference_mode():
        loaded = menobit.load(directory, dtype=torch.bfloat16, arithmetic="exact", device="cpu")
    actual = loaded(IDS).logits
    assert actual.dtype == torch.bfloat16 and actual.requires_grad
    assert torch.equal(actual, menobit.dequantize(loaded)(IDS).logits)
    for options in ({"dtype": torch.int8}, {"arithmetic": "fast"}, {"device": "abacus"}):
        with pytest.raises(MenobitError, match=r"int8|fast|abacus"):
            menobit.load(directory, **options)


def test_dequantized_model_saves_as_float(directory, tmp_path):
    loaded = menobit.load(directory).dequantize()
    loaded.save_pretrained(tmp_path / "float")
    assert "menobit" not in (tmp_path / "float" / "config.json").read_text()
    actual = AutoModelForCausalLM.from_pretrained(tmp_path / "float")(IDS).logits
    assert torch.equal(actual, loaded(IDS).logits)


class AliasedModel(nn.Module):
    """Ties, a repeated layer, overlapping tensors, and a non-persistent buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.recurrent = nn.Linear(8, 8), nn.Linear(8, 8), nn.GRU(8, 8)
        self.second.weight, self.second.bias = self.first.weight, self.first.bias
        self.repeated = self.first
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)
        self.register_buffer("grid", torch.rand(8, 8))
        self.register_buffer("column", self.grid[:, 0])
        self.register_buffer("empty", torch.empty(0))

    def forward(self, x):
        return (
            self.recurrent(self.repeated(self.second(self.first(x))))[0] + self.ramp * self.column
        )


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize(
    ("create_model", "shape"),
    [(AttentionModel, (2, 32, 64)), (create_conv_model, (2, 3, 24, 24)), (AliasedModel, (9, 8))],
)
def test_load_into_restores_any_module(create_model, shape, device, tmp_path):
    inputs, options = torch.randn(shape), {"activations": "int8-static", "transform": "smoothquant"}
    model = menobit.quantize(
        create_model().eval(), "int5", calibration=inputs, method="nearest", **options
    )
    menobit.save(torch.compile(model), tmp_path)
    with torch.device(device):
        instance = create_model()
    assert menobit.load(tmp_path, instance) is instance
    assert torch.equal(instance(inputs), model(inputs))
    assert find_packed_matrices(instance).keys() == find_packed_matrices(model).keys()
    assert dict(instance.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert (
        menobit.load(tmp_path, create_model(), dtype="float64")(inputs.double()).dtype
        == torch.float64
    )
    with pytest.raises(MenobitError, match="pass a module"):
        menobit.load(tmp_path)


def create_tied_layers():
    pair = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    pair[1].weight = pair[0].weight
    return pair


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 8)), "unexpected key 1.bias"),
        (lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), "lacks 2.bias"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(7, 8)), r"1.weight has shape \(8, 8\)"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), "not a weight matrix"),
        (create_tied_layers, "ties"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "checksum"),
    ],
)
def test_failed_load_leaves_the_module_unchanged(create_model, message, tmp_path):
    menobit.save(menobit.quantize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))), tmp_path)
    flip_bit(tmp_path / "model.safetensors", -1)
    instance = create_model()
    before = repr(instance), copy.deepcopy(instance.state_dict())
    with pytest.raises(MenobitError, match=message):
        menobit.load(tmp_path, instance)
    assert repr(instance) == before[0]
    torch.testing.assert_close(instance.state_dict(), before[1], atol=0, rtol=0)


def edit_tensors(directory, change, keep_metadata=True):
    path = directory / "model.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata() if keep_metadata else None
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata)


def swap_matrices(tensors):
    first, second = (f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]


def edit_config(old, new):
    def corrupt(directory):
        text = json.dumps(json.loads((directory / "config.json").read_text()))
        (directory / "config.json").write_text(text.replace(old, new))

    return corrupt


CORRUPTIONS = {
    "truncated": (lambda f: os.truncate(f / "model.safetensors", 30000), "truncated"),
    "emptied": (lambda f: os.truncate(f / "model.safetensors", 0), "truncated"),
    "flipped bit": (lambda f: flip_bit(f / "model.safetensors", -9), "checksum"),
    "negated norm": (
        lambda f: edit_tensors(f, lambda t: t["model.norm.weight"].neg_()),
        "checksum",
    ),
    "swapped": (lambda f: edit_tensors(f, swap_matrices), "checksum"),
    "no checksum": (lambda f: edit_tensors(f, len, keep_metadata=False), "no checksum"),
    "no norm": (
        lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")),
        "lacks model.norm",
    ),
    "no matrix": (lambda f: edit_tensors(f, lambda t: t.pop("model.embed_tokens.weight")), "lacks"),
    "newer": (edit_config('"version": 3', '"version": 4'), "version 4.*Upgrade"),
    "no version": (edit_config('"version": 3', '"version": "one"'), "damaged"),
    "no matrices key": (edit_config('"matrices"', '"things"'), "lacks 'matrices'"),
    "new format": (edit_config("int4-g32", "trellis2"), "newer menobit.*trellis2"),
    "new setting": (edit_config('"format"', '"spin": 1, "format"'), "newer menobit.*spin"),
    "no shape": (edit_config("[128, 64]", "[128, -64]"), "invalid matrix"),
    "other size": (edit_config("int4-g32", "int3-g32"), "specifies .* packed bytes"),
    "same size": (edit_config("int4-g32", "int4-g32-bf16"), "checksum"),
    "more layers": (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "lacks"),
    "fewer layers": (lambda f: edit_json(f / "config.json", num_hidden_layers=1), "unexpected key"),
    "wider": (lambda f: edit_json(f / "config.json", intermediate_size=256), "has shape"),
}


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_load_reports_each_kind_of_corruption(directory, load, name):
    corrupt, message = CORRUPTIONS[name]
    corrupt(directory)
    with pytest.raises(MenobitError, match=message):
        load(directory)


def test_load_rejects_invalid_outlier_indices_with_a_valid_checksum(model, directory):
    manifest, tensors, _ = collect_checkpoint(copy.deepcopy(model))
    tensors["model.layers.0.mlp.up_proj.weight"][4:8] = 255
    metadata = manifest.create_metadata(compute_tensor_checksum(*item) for item in tensors.items())
    save_file(tensors, directory / "model.safetensors", metadata)
    with pytest.raises(MenobitError, match="outlier indices"):
        menobit.load(directory)


def test_invalid_sources_are_rejected(model, directory, tiny_model, tmp_path):
    with pytest.raises(MenobitError, match="is not quantized"):
        menobit.load(tiny_model())
    with pytest.raises(MenobitError, match="no packed layers"):
        menobit.save(load_original(tiny_model()), tmp_path / "float")
    with pytest.raises(MenobitError, match="offloaded"):
        AutoModelForCausalLM.from_pretrained(directory, device_map={"": "disk"})
    (directory / "model.safetensors").unlink()
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    for load in LOADERS:
        with pytest.raises(MenobitError, match=r"no file named model\.safetensors|damaged"):
            load(directory)
    model.save_pretrained(directory, max_shard_size="30kB")
    next(directory.glob("model-00002-*")).unlink()
    for load in LOADERS:
        with pytest.raises(MenobitError, match="model-00002"):
            load(directory)


def test_remote_code_is_saved_and_runs_only_if_trusted(mutable_model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    (mutable_model / "own.py").write_text(code)
    edit_json(mutable_model / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    model = AutoModelForCausalLM.from_pretrained(mutable_model, trust_remote_code=True)
    menobit.quantize(model, method="nearest")
    for _ in range(2):
        menobit.save(model, tmp_path / "saved")
    with pytest.raises(MenobitError, match="its own code"):
        menobit.load(tmp_path / "saved")
    loaded = menobit.load(tmp_path / "saved", trust_remote_code=True)
    assert type(loaded).__name__ == "Own" and torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_save_replaces_only_a_checkpoint(model, mutable_model, tmp_path):
    before = read_files(mutable_model)
    for path, message in (
        (mutable_model, "never replaced"),
        (mutable_model / "config.json", "directory"),
    ):
        with pytest.raises(MenobitError, match=message):
            menobit.save(model, path)
    assert read_files(mutable_model) == before

    model.save_pretrained(directory := tmp_path / "saved", max_shard_size="30kB")
    (directory / "notes.txt").write_text("mine")
    mapped = load_file(next(directory.glob("model-00001-*")))
    expected = copy.deepcopy(mapped)
    menobit.save(model, directory)
    torch.testing.assert_close(mapped, expected, atol=0, rtol=0)
    assert [path.name for path in directory.glob("model*")] == ["model.safetensors"]
    assert (directory / "notes.txt").read_text() == "mine"
    assert torch.equal(menobit.load(directory)(IDS).logits, model(IDS).logits)


def test_save_rejects_a_model_with_an_adapter(directory):
    before, base = read_files(directory), menobit.load(directory)
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    for module in (adapted, base):
        with pytest.raises(MenobitError, match="save_pretrained"):
            menobit.save(module, directory)
    assert read_files(directory) == before
    menobit.save(adapted.unload(), directory)


def test_load_rejects_a_stale_single_file_beside_shards(model, directory):
    for save_single_file in (menobit.save, type(model).save_pretrained):
        model.save_pretrained(directory, max_shard_size="30kB")
        for load in LOADERS:
            with pytest.raises(MenobitError, match="two saves"):
                load(directory)
        save_single_file(model, directory)
        assert torch.equal(menobit.load(directory)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("step", range(4))
def test_interrupted_save_is_rolled_back_unless_complete(directory, monkeypatch, step):
    before, rename, steps = read_files(directory), Path.rename, iter(range(99))

    def rename_and_interrupt(source, target):
        rename(source, target)
        if next(steps) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        menobit.save(menobit.quantize(nn.Linear(4, 4)), directory, overwrite=True)
    if step < 3:
        assert read_files(directory) == before
    else:  # the fourth rename completes the commit
        assert read_files(directory).keys() == before.keys()
        assert find_packed_matrices(menobit.load(directory, nn.Linear(4, 4)))
