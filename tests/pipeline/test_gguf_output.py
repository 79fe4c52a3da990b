"""End-to-end GGUF runs, checked against real llama.cpp and transformers."""

import gguf
import pytest
import torch
from jobs import (
    compute_kl,
    edit_weights,
    load_in_transformers,
    load_original,
    reduce_calibration,
    run_quantization,
    truncate_dataset,
)
from tiny import (
    CHAT_TEMPLATE,
    GGUF_FAMILIES,
    compute_llama_cpp_logits,
    open_in_llama_cpp,
    tokenize_with_llama_cpp,
)

import menobit
from menobit.formats import FORMATS

TEXT = "The river rises in 1848, and they'll say:\n    return total([10, 200])  # über 河流\n" * 2


def load_dequantized(plan):
    """Return the float model with the file's decoded weights."""
    model = load_original(plan.source.directory)
    reader = plan.target.open_reader(plan.destination.path)
    for name, parameter in model.named_parameters():
        weight = reader.read(name)
        parameter.copy_(weight.T if name in plan.source.transposed else weight)
    return model


def check_in_llama_cpp(plan):
    """Check the file's tokens and logits in llama.cpp, and return its KL to the original."""
    path, ids = plan.destination.path, plan.source.tokenizer(TEXT).input_ids
    assert tokenize_with_llama_cpp(path, [TEXT]) == [ids]
    actual = compute_llama_cpp_logits(path, ids)
    expected = load_dequantized(plan)(torch.tensor([ids])).logits[0]
    assert compute_kl(expected, actual) < 2e-3  # llama.cpp rounds activations to 8 bits
    return compute_kl(load_original(plan.source.directory)(torch.tensor([ids])).logits[0], actual)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_each_family_runs_in_llama_cpp(tiny_model, output, family):
    plan = menobit.plan(tiny_model(family), output, format="q5_0", reparameterize=True)
    result = menobit.run(reduce_calibration(plan))
    assert result.score.kl < 0.02
    check_in_llama_cpp(plan)
    sequences = plan.dataset.held_out["prose"]
    actual = torch.stack([compute_llama_cpp_logits(output, ids, 512) for ids in sequences])
    expected = load_original(tiny_model(family))(torch.tensor(sequences)).logits
    # llama.cpp's activation quantization adds to the file's KL.
    activation_kl = compute_kl(load_dequantized(plan)(torch.tensor(sequences)).logits, actual)
    assert activation_kl < result.domains["prose"].kl / 2
    assert compute_kl(expected, actual) == pytest.approx(
        result.domains["prose"].kl + activation_kl, rel=0.1
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_runs_in_llama_cpp(tiny_model, output, name):
    plan = menobit.plan(
        tiny_model(width=256, layers=1), output, overrides={"*": name}, effort="fast"
    )
    menobit.run(truncate_dataset(plan))
    tensor_types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(output).tensors}
    assert tensor_types == {name.upper(), "F32"}
    codebook = FORMATS[name].codebook
    quantization_kl = 25 * 4 ** -(codebook.vector_bits / codebook.vector_dim) if codebook else 0
    assert check_in_llama_cpp(plan) < 2e-3 + quantization_kl


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_reported_kl_matches_written_file(tiny_model, output, family):
    # transformers takes a GGUF GPT-2's MLP to be of the usual width.
    model = tiny_model(family, n_inner=None) if family == "gpt2" else tiny_model(family)
    plan = menobit.plan(model, output, format="q4_0", effort="fast")
    result = menobit.run(plan)
    original, reloaded = load_original(model), load_in_transformers(output)
    assert list(result.domains) == ["prose", "code", "chat", "other languages"]
    for domain, score in result.domains.items():
        ids = torch.tensor(plan.dataset.held_out[domain])
        expected, actual = original(ids).logits, reloaded(ids).logits
        assert score.kl == pytest.approx(compute_kl(expected, actual), rel=1e-3)
        agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
        assert score.top1 == pytest.approx(float(agreement), abs=0.005)


def test_tied_head_is_stored_and_counted_once(tiny_model, output):
    result = run_quantization(tiny_model(tied=True), output)
    original, reloaded = load_original(tiny_model(tied=True)), load_in_transformers(output)
    assert "output.weight" not in [tensor.name for tensor in gguf.GGUFReader(output).tensors]
    assert reloaded.lm_head.weight is reloaded.model.embed_tokens.weight
    assert result.bits_per_weight == 8 * output.stat().st_size / original.num_parameters()


def test_chat_settings_are_copied_and_unused_tensors_are_noted(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights["step_count"] = torch.ones(1)
    [note] = run_quantization(mutable_model, output).notes
    assert "step_count" in note
    with open_in_llama_cpp(output) as model:
        assert model.metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
        assert float(model.metadata["general.sampling.temp"]) == pytest.approx(0.7)
