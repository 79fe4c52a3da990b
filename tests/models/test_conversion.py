"""What `PretrainedModelReader` reads, against what `from_pretrained` loads."""

import pytest
import torch
from architectures import create_tiny_model, save_tiny_architecture
from jobs import edit_weights
from tiny import save_tiny_model, save_tokenizer
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Concatenate, WeightConverter

from menobit.errors import MenobitError
from menobit.models.loading import conversion, lazy_tensors
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.experts import split_experts


def assert_tensors_match(source, model):
    split_experts(model)
    loaded = model.state_dict()
    assert source.shapes.keys() | source.aliases.keys() == loaded.keys()
    for name, expected in loaded.items():
        expected = expected.T if name in source.transposed else expected
        name = source.aliases.get(name, name)
        torch.testing.assert_close(source.read_tensor(name), expected, atol=0, rtol=0, msg=name)
        if expected.ndim:
            rows = torch.tensor([len(expected) - 1, 0, len(expected) // 2])
            assert torch.equal(source.read_tensor(name, rows), expected[rows]), name


# These cover renaming, stacking, concatenation, splitting, buffers and experts without an axis.
@pytest.mark.parametrize(
    "model_type", ["gpt_neox", "mixtral", "hrm_text", "deepseek_v3", "dbrx", "gpt_oss", "jetmoe"]
)
def test_conversion_matches_from_pretrained(tmp_path, model_type):
    source = PretrainedModelReader(save_tiny_architecture(tmp_path, model_type))
    assert_tensors_match(source, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert source.unused_keys == []


@pytest.mark.parametrize("are_fused", [False, True])
def test_conversion_reads_one_sharded_expert_at_a_time(tmp_path, monkeypatch, are_fused):
    model = create_tiny_model("qwen3_moe", num_experts=12)  # 10 sorts before 2 as text
    model.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=not are_fused)
    save_tokenizer(tmp_path, "gpt2")
    mapped, sizes = lazy_tensors._map_rows, []

    def map_and_count(*arguments):
        sizes.append((values := mapped(*arguments)).numel())
        return values

    monkeypatch.setattr(lazy_tensors, "_map_rows", map_and_count)
    source = PretrainedModelReader(tmp_path)
    tensor = source.read_tensor("model.layers.1.mlp.experts.10.up_proj.weight")
    assert sum(sizes) == 2 * tensor.numel()  # it is fused with gate_proj
    assert_tensors_match(source, model)


def test_conversion_reads_concatenated_rows_without_concatenating(tmp_path, monkeypatch):
    table = "model.embed_tokens.weight"
    converter = WeightConverter(
        "embed_tokens.*.weight", "embed_tokens.weight", [Concatenate(dim=0)]
    )
    monkeypatch.setattr(conversion, "get_model_conversion_mapping", lambda _: [converter])
    with edit_weights(save_tiny_model(tmp_path)) as weights:
        full = weights.pop(table)
        pieces = {f"model.embed_tokens.{i}.weight": t.clone() for i, t in enumerate(full.split(40))}
        weights |= pieces
    source, rows = PretrainedModelReader(tmp_path), torch.tensor([511, 39, 40, 0, 40])
    assert torch.equal(source.read_tensor(table), full)
    monkeypatch.setattr(torch, "cat", None)
    assert torch.equal(source.read_tensor(table, rows), full[rows])
    assert torch.equal(source.read_tensor(table, slice(30, 130)), full[30:130])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (None, "cannot be converted"),
        (lambda values: values[1:], "cannot be converted"),
        (lambda values: values.to(torch.int8), "already quantized"),
        (lambda values: values * torch.nan, "NaN"),
    ],
)
def test_conversion_rejects_an_invalid_expert(tmp_path, edit, message):
    key = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    with edit_weights(save_tiny_architecture(tmp_path, "mixtral")) as weights:
        values = weights.pop(key)
        weights |= {key: edit(values)} if edit else {}
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(tmp_path).read_tensor("model.layers.1.mlp.experts.2.up_proj.weight")


def test_conversion_initializes_unsaved_buffers(tmp_path):
    with edit_weights(save_tiny_architecture(tmp_path, "deepseek_v3")) as weights:
        *others, last = [key for key in weights if key.endswith("e_score_correction_bias")]
        del weights[last]
    with pytest.raises(MenobitError, match=f"lack {last}"):
        PretrainedModelReader(tmp_path).fetch_weights()
    with edit_weights(tmp_path) as weights:
        for key in others:
            del weights[key]
    assert_tensors_match(
        PretrainedModelReader(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    )
