"""`PretrainedModelReader` on valid and invalid models, compared with transformers."""

import fnmatch
import json
import os
import shutil

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from tiny import GGUF_FAMILIES, edit_json, save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config

from menobit.errors import MenobitError
from menobit.models.loading import files
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget

IDS = torch.arange(40)[None] * 7
NORM = "model.norm.weight"


@pytest.fixture
def directory(tmp_path):
    return save_tiny_model(tmp_path / "model")


def edit_weights(directory, edit):
    path = directory / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(edit(tensors), path, {"format": "pt"})


@torch.no_grad()
def assert_logits_match(source, directory):
    source.fetch_weights()
    model = source.build_model()
    weights = {name: source.read_tensor(name) for name in source.shapes}
    weights |= {name: weights[name].T for name in source.transposed}
    logits = torch.func.functional_call(model, weights, IDS).logits
    original = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    torch.testing.assert_close(logits, original(IDS).logits, atol=1e-4, rtol=0)
    return original


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_reader_reproduces_model(tmp_path, family):
    source = PretrainedModelReader(save_tiny_model(tmp_path, family))
    original = assert_logits_match(source, tmp_path)
    assert source.parameter_count == original.num_parameters()
    assert (source.head == source.embedding) == original.config.tie_word_embeddings
    assert {name: tuple(source.read_tensor(name).shape) for name in source.shapes} == source.shapes
    assert source.unused_keys == []
    meta_model = source.build_model()
    assert not meta_model.training
    assert all(p.is_meta and not p.requires_grad for p in meta_model.parameters())


def test_reader_transposes_gpt2_weights_from_unprefixed_checkpoint(tmp_path):
    directory = save_tiny_model(tmp_path, "gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_weights(directory, lambda t: {k.removeprefix("transformer."): t[k] for k in t} | mask)
    source = PretrainedModelReader(directory)
    assert_logits_match(source, directory)
    assert source.shapes["transformer.h.0.mlp.c_fc.weight"] == (128, 64)
    assert source.read_tensor("transformer.h.0.mlp.c_fc.weight").is_contiguous()
    assert source.unused_keys == []


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_reader_extracts_text_model_of_multimodal_gemma(tmp_path, prefix):
    text = save_tiny_model(tmp_path / "text", "gemma3")
    directory = shutil.copytree(text, tmp_path / "whole")
    Gemma3Config(text_config=AutoConfig.from_pretrained(text).to_dict()).save_pretrained(directory)
    vision = {"vision_tower.weight": torch.ones(2)}
    edit_weights(directory, lambda t: {prefix + k.removeprefix("model."): t[k] for k in t} | vision)
    source = PretrainedModelReader(directory)
    assert_logits_match(source, text)
    assert source.unused_keys == ["vision_tower.weight"]
    assert GgufTarget(source).family == "gemma3"


def test_reader_converts_bfloat16_shards_to_float32(directory):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    (directory / "model.safetensors").unlink()
    model.save_pretrained(directory, max_shard_size="50KB")
    (directory / "earlier.gguf").touch()
    source = PretrainedModelReader(directory)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(source.read_tensor(name), parameter.float(), atol=0, rtol=0)
    assert {p.dtype for p in source.build_model().parameters()} == {torch.float32}
    assert set(source.files) == set(directory.iterdir()) - {directory / "earlier.gguf"}
    next(directory.glob("model-00002*")).unlink()
    with pytest.raises(MenobitError, match="lacks model-00002"):
        PretrainedModelReader(directory)


def test_read_tensor_returns_a_copy(directory):
    source = PretrainedModelReader(directory)
    first = source.read_tensor(NORM)
    source.read_tensor(NORM).zero_()
    assert first.any()
    assert torch.equal(source.read_tensor(NORM), first)


@pytest.mark.parametrize("rows", [slice(3, 9), torch.tensor([[5, 0], [5, 70]])])
def test_read_tensor_selects_rows(tmp_path, rows):
    source = PretrainedModelReader(save_tiny_model(tmp_path, "gpt2"))
    for name in (source.embedding, "transformer.h.0.mlp.c_fc.weight"):
        assert torch.equal(source.read_tensor(name, rows), source.read_tensor(name)[rows])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_fingerprint_detects_rewrite_with_same_size_and_mtime(directory, name):
    source, path = PretrainedModelReader(directory), directory / name
    before, stat = source.get_fingerprint(), path.stat()
    (directory / "output.gguf").touch()
    assert PretrainedModelReader(directory).get_fingerprint() == before
    path.write_bytes(path.read_bytes()[:-1] + b" ")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert source.get_fingerprint() != before


@pytest.mark.parametrize("stored", ["same head", "other head", "head only"])
def test_reader_unties_head_only_if_stored_head_differs(tmp_path, stored):
    directory = save_tiny_model(tmp_path, tied=True)
    embedding = "model.embed_tokens.weight"

    def add_head(tensors):
        head = tensors.pop(embedding) if stored == "head only" else tensors[embedding]
        return tensors | {"lm_head.weight": head * (2 if stored == "other head" else 1)}

    edit_weights(directory, add_head)
    source = PretrainedModelReader(directory)
    original = assert_logits_match(source, directory)
    assert (source.head != source.embedding) == (stored == "other head")
    assert source.parameter_count == original.num_parameters()
    assert source.unused_keys == []


def test_reader_lists_unused_keys(directory):
    extra = {"step_count": torch.ones(2), "model.rotary_emb.inv_freq": torch.ones(4)}
    edit_weights(directory, lambda tensors: tensors | extra)
    source = PretrainedModelReader(directory)
    source.fetch_weights()
    assert source.unused_keys == ["step_count"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_read_tensor_names_non_finite_weight(directory, value):
    edit_weights(directory, lambda t: t | {NORM: t[NORM].index_fill(0, torch.tensor(37), value)})
    with pytest.raises(MenobitError, match=f"{NORM}.*NaN or infinity"):
        PretrainedModelReader(directory).read_tensor(NORM)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {key: t[key] for key in t if key != NORM}, f"lack {NORM}"),
        (lambda t: t | {NORM: torch.ones(3)}, rf"{NORM} in .* has shape \(3,\)"),
        (lambda t: t | {NORM: t[NORM].to(torch.float8_e4m3fn)}, "float8_e4m3fn.*already quantized"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, "int8.*already quantized"),
    ],
)
def test_fetch_weights_rejects_tensors_that_mismatch_config(directory, edit, message):
    edit_weights(directory, edit)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(directory).fetch_weights()


def test_fetch_weights_rejects_truncated_file_that_opens(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    source = PretrainedModelReader(directory)
    assert GgufTarget(source).fixed_bytes > 0
    with pytest.raises(MenobitError, match="truncated"):
        source.fetch_weights()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, r"already quantized \(hqq\)"),
        ({"model_type": "nonesuch"}, "nonesuch"),
        ({"model_type": "t5"}, "config .* cannot be used"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_reader_rejects_invalid_config(directory, settings, message):
    edit_json(directory / "config.json", **settings)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(directory)


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "no config.json"), ("tokenizer*", "tokenizer"), ("model.*", "no model")],
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_reader_rejects_missing_files(tmp_path, family, name, message):
    for path in save_tiny_model(tmp_path, family).glob(name):
        path.unlink()
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(tmp_path)


def test_reader_rejects_invalid_model_path(directory):
    with pytest.raises(MenobitError, match="no directory"):
        PretrainedModelReader(directory / "absent")
    with pytest.raises(MenobitError, match="is a file"):
        PretrainedModelReader(directory / "config.json")
    with pytest.raises(MenobitError, match="no revision"):
        PretrainedModelReader(directory, revision="v2")
    (directory / "config.json").write_text("{")
    with pytest.raises(MenobitError, match="config"):
        PretrainedModelReader(directory)


def test_reader_rejects_index_entry_outside_model(directory):
    (directory / "model.safetensors").rename(directory.parent / "other.safetensors")
    index = {"weight_map": {NORM: "../other.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(MenobitError, match="outside"):
        PretrainedModelReader(directory)


def test_reader_runs_remote_code_only_when_trusted(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("asked a question"))
    marker = tmp_path / "ran"
    (directory / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(directory / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(MenobitError, match="--trust-remote-code"):
        PretrainedModelReader(directory)
    assert not marker.exists()
    trusted = PretrainedModelReader(directory, trust_remote_code=True)
    assert marker.exists()
    with pytest.raises(MenobitError, match=r"needs llama\.cpp's converter"):
        GgufTarget(trusted)


def test_reader_downloads_weights_only_on_fetch(directory, tmp_path, monkeypatch):
    snapshot, revisions = tmp_path / "0123abcd", []
    snapshot.mkdir()
    (directory / "pytorch_model.bin").touch()
    (directory / "own.py").touch()

    def download(name, revision, allow_patterns, **options):
        if name != "someone/tiny":
            raise LocalEntryNotFoundError("offline")
        revisions.append(revision)
        for path in directory.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(files, "snapshot_download", download)
    source = PretrainedModelReader("someone/tiny", revision="v2")
    assert {path.suffix for path in snapshot.iterdir()} == {".json", ".jinja"}
    source.fetch_weights()
    source.fetch_weights()
    assert {path.suffix for path in source.files} == {".json", ".jinja", ".safetensors"}
    assert revisions == ["v2", "0123abcd"]
    with pytest.raises(MenobitError, match="someone/else is not a directory"):
        PretrainedModelReader("someone/else")
