"""Traced model structure, checked against transformers' own forward pass."""

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import compute_kl, load_original
from transformers import AutoConfig

from menobit.algorithms.rotation import Rotation, sample_orthogonal_matrix
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.models.execution.attention import CHUNKED_ATTENTION
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.meta_model import MetaModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.block_structure import probe_block_structure, probe_residual_mapping
from menobit.models.tracing.dummy_weights import build_dummy_model
from menobit.models.tracing.generation_support import can_generate
from menobit.models.tracing.head_structure import probe_head_structure
from menobit.models.tracing.model_trace import trace_model
from menobit.models.tracing.residual_rotation import ResidualRotation, find_residual_mappings

IDS = torch.randint(3, 400, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def open_model(tmp_path):
    def open_architecture(model_type, **settings):
        directory = save_tiny_architecture(tmp_path / model_type, model_type, **settings)
        return BlockwiseModel(PretrainedModelReader(directory), torch.device("cpu"), torch.float32)

    return open_architecture


def compute_original_logits(model):
    return load_original(model.source.directory)(IDS, use_cache=False).logits


def compute_logits(model, get_mappings=lambda block: ()):
    """Nothing outside a block is loaded while it runs."""
    with model.load_parameters(model.outer_names, model.read_weight):
        state = model.embed_tokens(IDS)
    for block in model.blocks:
        weights = model.read_block(block)
        for mapping in get_mappings(block):
            mapping.fold_scales(weights, torch.rand(int(mapping.channels[-1]) + 1) * 3 + 0.2)
        with model.load_block(block, weights):
            state = model.run_block(block, state)
    with model.load_parameters(model.outer_names, model.read_weight):
        return model.compute_logits(state)


def list_producers(model, block=0):
    return {
        mapping.producer
        for mapping in probe_block_structure(model, model.blocks[block]).scale_mappings.values()
    }


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "gemma3n_text", "glm_moe_dsa", "jamba", "zaya"]
)
def test_scale_mappings_preserve_logits(open_model, model_type):
    model = open_model(model_type)
    folded = compute_logits(
        model, lambda block: probe_block_structure(model, block).scale_mappings.values()
    )
    assert list_producers(model)
    torch.testing.assert_close(folded, compute_original_logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma", "phi3", "granite", "qwen2_moe", "gpt_oss", "deepseek_v3"]
)
def test_residual_rotation_preserves_logits(open_model, model_type):
    model = open_model(model_type, tie_word_embeddings=False)
    rotation = Rotation(
        torch.arange(3, 64), sample_orthogonal_matrix(61, torch.Generator().manual_seed(0))
    )
    table = (
        ResidualRotation(find_residual_mappings(model), rotation)
        .apply_to(model)
        .read_weight(model.source.embedding)
    )
    assert not torch.allclose(table, model.source.read_tensor(model.source.embedding), atol=0.01)
    torch.testing.assert_close(
        compute_logits(model), compute_original_logits(model), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "model_type", ["gpt2", "olmo", "cohere", "gemma2", "olmo2", "gemma3n_text"]
)
def test_residual_mappings_reject_layer_norm_and_post_norm(open_model, model_type):
    assert find_residual_mappings(open_model(model_type)) is None


def test_residual_probe_detects_layer_norm_in_wide_model(tiny_model):
    source = PretrainedModelReader(tiny_model("starcoder2", width=1024, layers=1))
    model = BlockwiseModel(source, torch.device("cpu"), torch.float32)
    assert (
        probe_residual_mapping(model, model.blocks[0])
        is probe_head_structure(source).residual_mapping
        is None
    )


def test_scale_mapping_before_experts_includes_router(open_model):
    model = open_model("mixtral")
    mappings = probe_block_structure(model, model.blocks[0]).scale_mappings.values()
    [mapping] = [mapping for mapping in mappings if mapping.producer == "post_attention_layernorm"]
    experts = {f"mlp.experts.{i}.{part}_proj.weight" for i in range(4) for part in ("gate", "up")}
    assert set(mapping.matrices) == experts | {"mlp.gate.weight"}
    wrong = ScaleMapping(tuple(experts), mapping.producer, mapping.channels)
    assert (
        compute_kl(compute_original_logits(model), compute_logits(model, lambda _: [wrong])) > 0.01
    )


def test_scale_mappings_exclude_norm_that_feeds_residual(open_model):
    assert "input_layernorm" in list_producers(open_model("bloom"))
    after_norm = open_model("bloom", apply_residual_connection_post_layernorm=True)
    assert not any(
        "norm" in name for name in list_producers(after_norm) | list_producers(open_model("olmo2"))
    )


def test_sparse_attention_indexer_is_unquantized_and_folded_exactly(open_model):
    model = open_model("deepseek_v32", index_topk=16)  # more than any probe's tokens
    assert not any("indexer" in name for name in model.matrices)
    folded = compute_logits(
        model, lambda block: probe_block_structure(model, block).scale_mappings.values()
    )
    torch.testing.assert_close(folded, compute_original_logits(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "gpt_neo", "olmo3"])
def test_sliding_and_full_attention_blocks_get_separate_masks(open_model, model_type):
    model = open_model(model_type)
    expected = compute_original_logits(model)
    torch.testing.assert_close(compute_logits(model), expected, atol=1e-3, rtol=0)
    [span] = {"sliding_window", "attention_chunk_size", "window_size"} & {
        name for name, value in vars(model.source.config).items() if value
    }
    assert compute_kl(expected, compute_logits(open_model(model_type, **{span: 64}))) > 0.01


@pytest.mark.parametrize(
    ("model_type", "uses_chunked"),
    [("qwen3_moe", True), ("gpt_oss", False), ("bloom", False), ("jamba", True)],
)
def test_custom_attention_is_used_only_where_exact(open_model, model_type, uses_chunked):
    source = open_model(model_type).source
    assert (trace_model(source).attention == CHUNKED_ATTENTION) == uses_chunked


def test_can_generate_is_false_where_padding_changes_output(open_model):
    assert can_generate(open_model("gpt_oss").source)
    assert not can_generate(open_model("bart").source)


def test_dummy_model_of_70b_parameters_uses_little_memory():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    config = AutoConfig.for_model("llama", num_hidden_layers=80, num_key_value_heads=8, **sizes)
    parameters = [*build_dummy_model(MetaModel(config)).parameters()]
    assert sum(values.numel() for values in parameters) > 68e9
    assert sum(values.untyped_storage().nbytes() for values in parameters) < 100e6
