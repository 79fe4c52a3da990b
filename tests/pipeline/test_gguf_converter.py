"""Architectures that go through llama.cpp's converter, checked in llama.cpp."""

import subprocess

import pytest
import torch
from gguf_round_trip import compare_with_llama_cpp, create_plan, save_release_like_model
from jobs import edit_weights
from reference_gguf import quantize_file
from round_trip import load_with_transformers
from transformers import AutoTokenizer

import menobit
from menobit.inspection.gguf import GgufFile
from menobit.nn.experts import split_experts
from menobit.targets.gguf.converter.conversion import convert_model

# The converter alone would lose this RoPE base, and llama.cpp would not load a tied head.
_ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
EDITS = {"gpt_neox": {"rope_parameters": _ROPE, "tie_word_embeddings": True}}
COMPARE_OPTIONS = {"windows": 1, "context": 32, "answers": False}


def list_types(path):
    return {name: location.info.type.name for name, location in GgufFile(path).tensors.items()}


def load_decoded(plan):
    """Return transformers' model with the parameters that menobit reads back from the file."""
    split_experts(model := load_with_transformers(plan.source.directory).requires_grad_(False))
    reader, state = plan.target.open_reader(plan.destination.path), model.state_dict()
    for name in plan.source.shapes:
        state[name].copy_(reader.read(name))
    return model


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "model_type",
    [
        "apertus",  # parameters in the metadata
        "cohere2",  # a sliding window pattern
        "falcon",  # fused, regrouped attention
        "gpt_neox",  # biases that are permuted by element
        "gpt_oss",  # interleaved, transposed experts with biases
        "granitemoehybrid",  # Mamba-2 beside fused experts
        "ministral3",  # a converter that delegates, and YaRN
        "nemotron",  # norms with an offset
    ],
)
def test_float_file_has_the_ids_and_logits_of_the_source(tmp_path, output, model_type):
    original = save_release_like_model(tmp_path / "model", model_type, **EDITS.get(model_type, {}))
    menobit.run(plan := create_plan(original, output, overrides={"*": "f32"}))
    assert output.stat().st_size == plan.budget
    has_same_ids, error = compare_with_llama_cpp(plan)
    assert has_same_ids and error < 0.005


def test_permuted_columns_and_mtp_blocks_are_quantized(tmp_path, output):
    settings = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "mtp_num_hidden_layers": 1}
    original = save_release_like_model(tmp_path / "model", "qwen3_5_text", **settings)
    with edit_weights(original) as weights:
        last_block = {
            k.partition("layers.3.")[2]: v for k, v in weights.items() if "layers.3." in k
        }
        weights |= {f"mtp.layers.0.{key}": values.clone() for key, values in last_block.items()}
        weights["mtp.fc.weight"] = torch.randn(64, 128)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{name}.weight"] = torch.randn(64)
    result = menobit.run(plan := create_plan(original, output, format="q5_0"))
    types = list_types(output)
    assert types["blk.0.ssm_out.weight"] == "Q5_0"
    assert types["blk.4.nextn.eh_proj.weight"] == types["blk.4.ffn_down.weight"] == "IQ4_NL"
    assert "F16" not in types.values() and output.stat().st_size == plan.budget
    assert not any("left out" in note for note in result.notes)
    # llama.cpp quantizes the activations too.
    decoded_error = compare_with_llama_cpp(plan, load_decoded(plan)).error
    assert decoded_error < compare_with_llama_cpp(plan).error / 3 < 0.1


def test_transposed_matrices_are_quantized_and_compare_reads_any_tools_file(tmp_path, output):
    settings = {"qk_nope_head_dim": 32, "num_hidden_layers": 1}
    original = save_release_like_model(tmp_path / "model", "deepseek_v3", **settings)
    menobit.run(plan := create_plan(original, output, format="q4_0"))
    assert list_types(output)["blk.0.attn_k_b.weight"] == "Q8_0"
    decoded_error = compare_with_llama_cpp(plan, load_decoded(plan)).error
    assert decoded_error < compare_with_llama_cpp(plan).error / 4 < 0.1

    floats = create_plan(original, output.with_stem("f16"), overrides={"*": "f16"})
    float_path = menobit.run(floats).path
    other_path = quantize_file(float_path, output.with_stem("other"), "Q4_0")
    assert list_types(other_path)["blk.0.attn_k_b.weight"] == "Q4_0"
    size = create_plan(original, output.with_stem("preset"), size="Q4_0").budget
    assert 0.97 * other_path.stat().st_size < size <= other_path.stat().st_size
    exact, other = menobit.compare(original, [float_path, other_path], **COMPARE_OPTIONS)
    assert exact.kl < 1e-5 and 1e-3 < other.kl < 0.2


def test_per_layer_embeddings_follow_the_token_embedding(tmp_path, output, monkeypatch):
    # This test starts a new interpreter, as users do. The others fork one.
    monkeypatch.setattr("menobit.targets.gguf.converter.conversion.subprocess", subprocess)
    original = save_release_like_model(tmp_path / "model", "gemma4_text")
    plan = create_plan(original, output, format="q8_0", overrides={"embed_tokens": "q5_0"})
    menobit.run(plan)
    assert list_types(output)["per_layer_token_embd.weight"] == "Q5_0"
    assert output.stat().st_size == plan.budget


def test_recognized_tokenizer_keeps_its_ids_and_the_chat_template_in_use(tmp_path, output):
    original = save_release_like_model(tmp_path / "model", "gpt_neox", vocab_size=50304)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(original)
    (original / "chat_template.json").write_text('{"chat_template": "stale"}')
    menobit.run(plan := create_plan(original, output, format="q8_0"))
    assert convert_model(plan.source, None).is_tokenizer_recognized
    assert compare_with_llama_cpp(plan).has_same_ids
    metadata = GgufFile(output).metadata
    assert metadata["tokenizer.chat_template"] == "{{ messages }}"
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_reparameterized_output_matches_in_llama_cpp(tmp_path, output):
    original = save_release_like_model(tmp_path / "model", "mamba", tie_word_embeddings=False)
    menobit.run(plan := create_plan(original, output, format="q8_0", reparameterize=True))
    assert compare_with_llama_cpp(plan).error < 0.05


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("olmo2", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, "no_rope_layers"),
        ("cohere", {"rope_parameters": YARN}, "RoPE of type 'yarn'"),
        ("gemma", {"tie_word_embeddings": False}, "leaves out lm_head.weight"),
    ],
)
def test_setting_that_llama_cpp_ignores_is_refused(tmp_path, output, model_type, settings, message):
    original = save_release_like_model(tmp_path / "model", model_type, **settings)
    with pytest.raises(menobit.MenobitError, match=f"'{model_type}'.*{message}"):
        menobit.plan(original, output)
