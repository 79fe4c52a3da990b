"""Block-by-block and token-by-token runs, against transformers' own forward pass."""

import pytest
import torch
from jobs import compute_kl, load_original
from tiny import GGUF_FAMILIES

from menobit.algorithms.sampling import sample_categorical
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.infra.offload import OffloadStore
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing.block_structure import probe_block_structure

for_each_family = pytest.mark.parametrize("family", GGUF_FAMILIES)
IDS = torch.randint(400, (3, 40), generator=torch.Generator().manual_seed(0))


def open_model(directory, dtype=torch.float32):
    return BlockwiseModel(PretrainedModelReader(directory), torch.device("cpu"), dtype)


def compute_logits(model, change=lambda weights: None):
    with model.load_parameters(model.outer_names, model.source.read_tensor):
        hidden = model.embed_tokens(IDS)
        for block in model.blocks:
            weights = model.read_block(block)
            change(weights)
            with model.load_block(block, weights):
                hidden = model.run_block(block, hidden)
        return model.compute_logits(hidden)


def probe_first_block(model):
    with model.load_parameters(model.outer_names, model.source.read_tensor):
        return probe_block_structure(model, model.blocks[0])


@for_each_family
def test_blockwise_model_matches_original_logits(tiny_model, family):
    model, expected = (
        open_model(tiny_model(family)),
        load_original(tiny_model(family))(IDS).logits,
    )
    torch.testing.assert_close(compute_logits(model), expected, atol=1e-4, rtol=1e-4)
    assert all(parameter.is_meta for parameter in model.model.parameters())


@for_each_family
def test_activation_stream_skipping_branches_preserves_logits(tiny_model, family):
    model = open_model(tiny_model(family))
    groups = probe_first_block(model).layer_groups
    stream = ActivationStream(model, [IDS], OffloadStore())
    stream.embed_batches(model.source.read_tensor)
    with model.load_parameters(model.source.shapes, model.source.read_tensor):
        for block in model.blocks:
            for group in groups[1::2]:
                group = group.with_prefix(block)
                stream.finish_branch(group, stream.get_input(block, group.input_module, 0))
            stream.finish_block(block)
        logits = model.compute_logits(stream.get_residual(0))
    torch.testing.assert_close(logits, compute_logits(model))


@pytest.mark.parametrize(("family", "gain"), [("llama", 1), ("granite", 0.5), ("olmo2", 0)])
def test_finished_branches_sum_to_block_output_with_traced_gain(tiny_model, family, gain):
    model = open_model(tiny_model(family))
    groups = [g.with_prefix(model.blocks[0]) for g in probe_first_block(model).layer_groups[1::2]]
    assert [group.residual_gain for group in groups] == pytest.approx([gain] * 2)
    stream = ActivationStream(model, [IDS], OffloadStore())
    stream.embed_batches(model.source.read_tensor)
    with model.load_parameters(model.source.shapes, model.source.read_tensor):
        expected = model.run_block(model.blocks[0], stream.hidden[0]) if gain else stream.hidden[0]
        for group in groups:
            stream.finish_branch(group, stream.get_input(model.blocks[0], group.input_module, 0))
    torch.testing.assert_close(stream.get_residual(0), expected)


@for_each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scale_mappings_are_found_and_preserve_logits(tiny_model, family, dtype):
    structure, model = (
        probe_first_block(open_model(tiny_model(family), dtype)),
        open_model(tiny_model(family)),
    )
    assert len(structure.layer_groups) == 4
    # GPT-2's MLP has no gate, so nothing linear comes before its last matrix.
    assert len(structure.scale_mappings) == (3 if family == "gpt2" else 4)

    def fold_all_scales(weights):
        for mapping in structure.scale_mappings.values():
            mapping.fold_scales(weights, torch.rand(int(mapping.channels[-1]) + 1) * 3 + 0.2)

    torch.testing.assert_close(
        compute_logits(model, fold_all_scales), compute_logits(model), atol=2e-4, rtol=0
    )


def test_scale_mapping_without_gemma_gain_offset_changes_logits(tiny_model):
    model = open_model(tiny_model("gemma2"))
    correct = next(iter(probe_first_block(model).scale_mappings.values()))
    wrong = ScaleMapping(correct.matrices, correct.producer, correct.channels, gain_offset=0.0)
    changed = compute_logits(
        model, lambda weights: wrong.fold_scales(weights, torch.rand(64) + 0.5)
    )
    assert correct.gain_offset == 1
    assert compute_kl(compute_logits(model), changed) > 0.01


def test_sample_categorical_follows_probabilities():
    probabilities = torch.zeros(600)
    probabilities[[3, 4, 300, 599]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    samples = sample_categorical(probabilities.expand(20_000, -1), torch.rand(20_000, 2))
    torch.testing.assert_close(samples.bincount() / 20_000, probabilities, atol=0.01, rtol=0)
