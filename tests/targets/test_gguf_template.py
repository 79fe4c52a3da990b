"""Files laid out after a template."""

import random

import gguf
import pytest
import torch
from templates import Case
from tiny import CHAT_TEMPLATE
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import Qwen3VLTextConfig, TokenizersBackend

from menobit.errors import MenobitError
from menobit.formats import FORMATS
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import MismatchError, check_tokens
from menobit.targets.gguf import GgufTarget, TemplateTarget
from menobit.targets.gguf.generation import get_generation_metadata
from menobit.targets.settings import LayoutOptions

DOWN, UP = "blk.1.ffn_down.weight", "blk.1.ffn_up.weight"


def get_frozen_in_first_block(target):
    return {name.partition(".0.")[2] for name in target.frozen if ".0." in name}


@pytest.mark.parametrize(
    ("model_type", "frozen"),
    [
        ("qwen2_moe", set()),
        ("nemotron", set()),
        ("gpt_neox", {"attention.query_key_value.bias"}),
        ("mamba", {"mixer.A_log", "mixer.x_proj.weight", "mixer.dt_proj.weight"}),
    ],
)
def test_llama_cpp_uses_written_values(tmp_path, model_type, frozen):
    case = Case(tmp_path, model_type)
    target = case.target()
    assert get_frozen_in_first_block(target) == frozen
    assert case.measure_logit_error(target) < 2e-3


@pytest.mark.parametrize("options", [{"kind": "BF16"}, {"kind": "F32"}, {"split_max_tensors": 9}])
def test_stacked_experts_share_format_in_any_template(tmp_path, options):
    case = Case(tmp_path, "qwen2_moe")
    target = case.target(**options)
    assert not target.frozen
    assert (
        tuple(f"model.layers.1.mlp.experts.{i}.up_proj.weight" for i in range(4))
        in target.fused_groups
    )
    assert case.measure_logit_error(target, "q4_0") < 0.1  # llama.cpp quantizes the inputs too
    written = gguf.GGUFReader(case.output)
    assert {t.tensor_type.name for t in written.tensors if "_exps" in t.name} == {"Q4_0"}
    assert written.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert written.fields["qwen2moe.expert_used_count"].contents() == 2


def test_bind_layout_returns_constructor_and_all_shards(tmp_path):
    case = Case(tmp_path)
    expected = case.target(split_max_tensors=9)
    create_target, paths = GgufTarget.bind_layout(LayoutOptions(expected.template.path))
    assert len(paths) > 1 and sorted(paths) == sorted(tmp_path.glob("template*"))
    assert create_target(case.source, None).fixed_bytes == expected.fixed_bytes


def test_duplicate_rows_keep_their_indices(tmp_path):
    def repeat_rows(state):
        experts = state["model.layers.0.mlp.experts.gate_up_proj"]
        experts[:, :3] = experts[:, -3:] = experts[:, 30:34][:, :3] = experts[0, 9].clone()
        experts[:, 40] = state["model.embed_tokens.weight"][-5:] = 0

    case = Case(tmp_path, "qwen2_moe", repeat_rows)
    target = case.target()
    assert not target.frozen
    assert all(isinstance(r.rows, range) for m in target._mappings.values() for r in m.segments)
    assert case.measure_logit_error(target) < 2e-3


def test_identical_norms_are_frozen(tmp_path):
    norms = ["input_layernorm.weight", "post_attention_layernorm.weight"]
    first, second = (f"model.layers.0.{name}" for name in norms)
    case = Case(tmp_path, edit=lambda state: state[first].copy_(state[second]))
    assert case.target().frozen == {first, second}


def test_reordered_columns_are_copied(tmp_path):
    case, order = Case(tmp_path), torch.randperm(128)
    case.tensors[UP], case.tensors[DOWN] = case.tensors[UP][order], case.tensors[DOWN][:, order]
    target, name = case.target(), "model.layers.1.mlp.down_proj.weight"
    assert target.frozen == {name}
    assert target.list_formats(name) == [FORMATS["f16"]]
    assert name in target.notes[0]
    assert case.measure_logit_error(target) < 2e-3
    location = target.open_reader(case.output)._tensors[DOWN]
    with case.output.open("r+b") as file:
        file.seek(location.start)
        file.write(b"fault")
    with pytest.raises(MenobitError, match=f"{DOWN} in .* differs"):
        target.open_reader(case.output)


@pytest.mark.parametrize("kind", ["F16", "F32"])
def test_block_with_derived_matrix_is_frozen(tmp_path, kind):
    case = Case(tmp_path)
    case.tensors["blk.1.derived.weight"] = case.tensors[UP].T
    target = case.target(kind)
    assert target.frozen == {name for name in case.source.shapes if ".1." in name}
    assert FORMATS["q4_0"] in target.list_formats("model.layers.1.mlp.up_proj.weight")


def test_head_shared_with_mtp_blocks_is_frozen(tmp_path):
    case = Case(tmp_path)
    case.metadata["nemotron.nextn_predict_layers"] = 1
    case.tensors["blk.2.nextn.shared_head_norm.weight"] = torch.ones(64)
    target = case.target()
    assert target.frozen == {name for name in case.source.shapes if "layers" not in name}
    assert "256 bytes" in target.notes[0]
    assert FORMATS["q4_0"] in target.list_formats("lm_head.weight")


def test_correlated_vectors_are_accepted(tmp_path):
    def correlate_vectors(state):
        mixer = "backbone.layers.0.mixer"
        state[f"{mixer}.D"].copy_(state[f"{mixer}.A_log"].normal_()[:, 0] + 0.1 * torch.randn(128))

    # As in Mamba-2: A_log has a number for each head, and the converter reshapes D to a column.
    case = Case(tmp_path, "mamba", correlate_vectors, state_size=1)
    case.tensors["blk.0.ssm_d"] = case.tensors["blk.0.ssm_d"][:, None]
    assert {"mixer.A_log", "mixer.D"} <= get_frozen_in_first_block(case.target())


def test_check_tokens_accepts_byte_token_for_tab():
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(BPE({"a": 0, "\t": 1}, [])))
    check_tokens(["a", "<0x09>"], tokenizer)
    with pytest.raises(MismatchError, match="at 1"):
        check_tokens(["a", "<0x0A>"], tokenizer)


def perturb_last_value(values):
    values.view(-1)[-1] += 0.01
    return values


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (DOWN, perturb_last_value, "values of model.layers.1.mlp.down_proj"),
        (DOWN, None, "values of model.layers.1.mlp.down_proj"),
        (UP, lambda values: values[:-1], "values of model.layers.1.mlp.up_proj"),
        ("token_embd.weight", perturb_last_value, "output.weight|values of model.embed_tokens"),
        ("blk.0.attn_norm.weight", perturb_last_value, "attn_norm.weight differs"),
        ("blk.0.attn_norm.weight", lambda values: 2 * values, "attn_norm.weight differs"),
        ("blk.2.attn_norm.weight", lambda _: torch.ones(64), "3 blocks, not 2"),
    ],
)
def test_template_of_another_model_is_rejected(tmp_path, name, change, message):
    case = Case(tmp_path)
    values = case.tensors.pop(name, None)
    case.tensors |= {name: change(values)} if change else {}
    with pytest.raises(MenobitError, match=message):
        case.target()


def test_duplicated_tied_head_must_equal_embedding(tmp_path):
    case = Case(tmp_path, tie_word_embeddings=True)
    case.tensors["output.weight"] = case.tensors["token_embd.weight"].clone()
    assert case.measure_logit_error(case.target()) < 2e-3
    perturb_last_value(case.tensors["output.weight"])
    with pytest.raises(MenobitError, match="not the model's head"):
        case.target()


def test_invalid_header_is_rejected_before_fetching_weights(tmp_path, monkeypatch):
    case = Case(tmp_path)
    monkeypatch.setattr(PretrainedModelReader, "fetch_weights", None)
    with pytest.raises(MenobitError, match=r"already quantized.*Q8_0"):
        case.target("Q8_0")
    case.metadata[gguf.Keys.Tokenizer.LIST][300] = "other"
    with pytest.raises(MenobitError, match="'other' at 300"):
        case.target()
    case.template.write_bytes(case.template.read_bytes()[:-100])
    with pytest.raises(MenobitError, match="truncated"):
        TemplateTarget(case.source, None, case.template)


def test_corrupt_header_is_rejected_or_keeps_layout(tmp_path):
    case = Case(tmp_path)
    expected_target, data = case.target(), case.template.read_bytes()
    end = min(location.start for location in expected_target.template.tensors.values())
    rng, refusal_count = random.Random(0), 0
    for _ in range(200):
        offset = rng.choice([rng.randrange(600), end - rng.randrange(1, 1200)])
        replacement = rng.choice([b"", bytes([data[offset] ^ 1 << rng.randrange(8)]), b"\xff"])
        case.template.write_bytes(data[:offset] + replacement + data[offset + 1 :])
        try:
            target = TemplateTarget(case.source, None, case.template)
        except MenobitError:
            refusal_count += 1
        else:
            assert target.matrices == expected_target.matrices
            assert target.frozen == expected_target.frozen
    assert refusal_count > 100


def test_writer_rejects_template_modified_after_planning(tmp_path):
    case = Case(tmp_path, "mamba")
    target = case.target()
    case.template.write_bytes(case.template.read_bytes()[::-1])
    with pytest.raises(MenobitError, match="has changed"):
        case.measure_logit_error(target)


def test_eos_token_id_falls_back_to_tokenizer(tmp_path):
    case = Case(tmp_path)
    case.source.config = Qwen3VLTextConfig()
    assert not hasattr(case.source.config, "eos_token_id")
    metadata = get_generation_metadata(case.source, [], case.metadata)
    assert metadata["tokenizer.ggml.eos_token_id"] == case.source.tokenizer.eos_token_id


def test_template_metadata_is_corrected_and_local_paths_removed(tmp_path):
    case = Case(tmp_path)
    case.source.generation_config.update(eos_token_id=[0, 300], top_k=7)
    case.metadata |= {
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_eos_token": True,
        "general.name": "/Home/Alice/Tuned",
        "general.tags": ["base_model:adapter:/home/alice/base"],
        "general.base_model.count": 1,
        "general.base_model.0.name": "Home/Alice/Base",
        "general.base_model.0.repo_url": "https://huggingface.co//home/alice/base",
        "general.license.link": "https://example.org/license",
    }
    assert case.measure_logit_error(case.target()) < 2e-3
    metadata = {key: field.contents() for key, field in gguf.GGUFReader(case.output).fields.items()}
    expected = {
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 300,
        "tokenizer.ggml.add_eos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
        "general.sampling.top_k": 7,
        "general.name": "Tuned",
        "general.license.link": "https://example.org/license",
    }
    assert metadata.items() >= expected.items()
    assert "alice" not in str(metadata).lower() and "general.base_model.count" not in metadata
