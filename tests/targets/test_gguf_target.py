"""Sizes, round trips and refusals."""

import itertools
import resource
import shutil

import pytest
import torch
from gguf import GGUFReader, LlamaFileType
from matrices import create_random_quantized
from tiny import GGUF_FAMILIES, edit_json, save_tiny_model

from menobit.errors import MenobitError
from menobit.formats import FORMATS, QuantizedMatrix
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget

F32 = FORMATS["f32"]
NORM = "model.norm.weight"


@pytest.fixture
def source(tmp_path):
    return PretrainedModelReader(save_tiny_model(tmp_path / "model"))


def open_f32_writer(source, path):
    target = GgufTarget(source)
    return target.open_writer(path, dict.fromkeys(target.matrices, F32))


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_writer_matches_predicted_size_and_round_trips_mixed_formats(tmp_path, family):
    torch.manual_seed(0)
    # With an odd number of rows, the embedding needs padding.
    source = PretrainedModelReader(
        save_tiny_model(tmp_path / "model", family, width=256, vocab_size=501)
    )
    target = GgufTarget(source)
    formats = dict(zip(target.matrices, itertools.cycle(FORMATS.values())))
    values = {name: source.read_tensor(name) + 0.5 for name in source.shapes}
    values |= {
        name: create_random_quantized(formats[name], source.shapes[name]) for name in formats
    }
    path = tmp_path / "model.gguf"
    with target.open_writer(path, formats) as writer:
        for name in reversed(source.shapes):
            writer.write(name, values[name])

    sizes = {name: target.get_tensor_bytes(name, format) for name, format in formats.items()}
    assert path.stat().st_size == target.fixed_bytes + sum(sizes.values())
    assert any(sizes[name] > formats[name].count_bytes(source.shapes[name]) for name in formats)
    last = GGUFReader(path).tensors[-1]
    assert 0 <= path.stat().st_size - last.data_offset - last.n_bytes < 32
    reader = target.open_reader(path)
    for name, value in values.items():
        reader.read(name).zero_()
        if name in formats:
            assert torch.equal(reader.read(name), value.dequantize()), name
        else:
            torch.testing.assert_close(reader.read(name), value, rtol=0, atol=3e-7)


def test_matrices_are_block_weights_embedding_and_head(tmp_path):
    target = GgufTarget(
        PretrainedModelReader(save_tiny_model(tmp_path, "gpt2", layers=1, tied=False))
    )
    assert target.matrices == {
        "transformer.wte.weight": (512, 64),
        "transformer.h.0.attn.c_attn.weight": (192, 64),
        "transformer.h.0.attn.c_proj.weight": (64, 64),
        "transformer.h.0.mlp.c_fc.weight": (128, 64),
        "transformer.h.0.mlp.c_proj.weight": (64, 128),
        "lm_head.weight": (512, 64),
    }


@pytest.mark.parametrize("tied", [True, False])
def test_tied_head_is_stored_once(tmp_path, convert, tied):
    directory = save_tiny_model(tmp_path / "model", tied=tied)
    tensors = GGUFReader(convert(directory)).tensors
    assert ("output.weight" in [tensor.name for tensor in tensors]) != tied
    assert (
        sum(tensor.n_elements for tensor in tensors)
        == PretrainedModelReader(directory).parameter_count
    )


def test_output_is_independent_of_model_path(tmp_path, convert, source):
    copy = shutil.copytree(source.directory, tmp_path / "elsewhere")
    assert convert(source.directory).read_bytes() == convert(copy).read_bytes()


@pytest.mark.parametrize("name", FORMATS)
def test_file_type_is_the_only_format(tmp_path, name):
    source = PretrainedModelReader(save_tiny_model(tmp_path, width=256, layers=1))
    target = GgufTarget(source)
    formats = dict.fromkeys(target.matrices, FORMATS[name]) | {source.head: FORMATS["q8_0"]}
    with (
        pytest.raises(ValueError, match="never written"),
        target.open_writer(tmp_path / "x", formats),
    ):
        pass
    file_type = LlamaFileType(GGUFReader(tmp_path / "x").fields["general.file_type"].contents())
    assert file_type.name.partition("_")[2].removesuffix("_M") == name.upper()


def test_writer_rejects_invalid_writes(tmp_path, source):
    shape = source.shapes[source.head]
    invalid_writes = [
        (source.head, create_random_quantized(FORMATS["q8_0"], shape), "must be F32"),
        (source.head, create_random_quantized(F32, shape[::-1]), "must be F32"),
        (source.head, QuantizedMatrix(F32, torch.zeros(shape).half()), "must be F32"),
        (NORM, source.read_tensor(NORM), "already written"),
        ("model.other", torch.zeros(1), "not a parameter"),
    ]
    with (
        pytest.raises(ValueError, match=r"never written.*lm_head"),
        open_f32_writer(source, tmp_path / "model.gguf") as writer,
    ):
        with pytest.raises(MenobitError, match="NaN"):
            writer.write(NORM, source.read_tensor(NORM) * torch.nan)
        writer.write(NORM, source.read_tensor(NORM))
        for name, value, message in invalid_writes:
            with pytest.raises(ValueError, match=message):
                writer.write(name, value)


def test_writer_propagates_exceptions(tmp_path, source):
    with pytest.raises(KeyboardInterrupt), open_f32_writer(source, tmp_path / "model.gguf"):
        raise KeyboardInterrupt


def test_writer_rejects_incompatible_block_size(tmp_path, source):
    target = GgufTarget(source)
    with pytest.raises(MenobitError, match="blocks of 256"):
        target.open_writer(tmp_path / "model.gguf", dict.fromkeys(target.matrices, FORMATS["q4_k"]))


def test_writer_reserves_disk_space_on_open(tmp_path, source):
    writer = open_f32_writer(source, tmp_path / "model.gguf")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.__enter__()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("byte_count", "message"), [(0, "header"), (2000, "header"), (-64, "truncated")]
)
def test_reader_rejects_truncated_file(convert, source, byte_count, message):
    path = convert(source.directory)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(MenobitError, match=message):
        GgufTarget(source).open_reader(path)


def test_reader_rejects_mismatched_shapes(tmp_path, convert, source):
    path = convert(save_tiny_model(tmp_path / "other", width=32))
    with pytest.raises(MenobitError, match=r"no tensor token_embd\.weight"):
        GgufTarget(source).open_reader(path)


def create_rope_settings(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **settings}}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"model_type": "granite"}, "'granite' needs llama.cpp's converter"),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", create_rope_settings("dynamic"), "'dynamic'"),
        ("llama", create_rope_settings("yarn", beta_fast=16.0), "beta_fast"),
        (
            "llama",
            create_rope_settings("linear", partial_rotary_factor=0.5),
            "partial_rotary_factor",
        ),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_target_rejects_unsupported_settings(tmp_path, family, settings, message):
    edit_json(save_tiny_model(tmp_path, family) / "config.json", **settings)
    source = PretrainedModelReader(tmp_path)
    with pytest.raises(MenobitError, match=message):
        GgufTarget(source)
