"""A hand-edited config.json means what transformers takes it to mean, in every output."""

import codecs
import json

import pytest
import torch
from jobs import load_original
from reference_gguf import write_f32_gguf
from tiny import compute_llama_cpp_logits, edit_json
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf import GgufTarget
from menobit.targets.model_directory import write_model_metadata
from menobit.targets.vllm.config import restore_legacy_settings

IDS = torch.arange(48) * 7
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
BASE = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        ({"rope_scaling": YARN}, ""),
        ({"rope_scaling": YARN, "rope_theta": 500.0, "rope_parameters": BASE}, ""),
        ({"rope_parameters": YARN | {"rope_theta": 500}, "max_position_embeddings": 999}, ""),
        ({"rope_parameters": None, "rope_theta": 500, "rope_scaling": None}, ""),
        ({"rope_parameters": BASE, "rope_theta": 90.0}, "top-level rope_theta is ignored"),
        ({"torch_dtype": "float16", "eos_token_id": [0, 5]}, "overrides torch_dtype=float16"),
    ],
)
def test_edited_config_matches_transformers_in_each_output(mutable_model, output, edits, note):
    edit_json(mutable_model / "config.json", **edits)
    source, expected = PretrainedModelReader(mutable_model), load_original(mutable_model)
    assert [note in text for text in source.notes] == [True] * bool(note)
    logits = compute_llama_cpp_logits(write_f32_gguf(mutable_model, output), IDS)
    torch.testing.assert_close(logits, expected(IDS[None]).logits[0], atol=0.02, rtol=0)

    write_model_metadata(source, output.parent, torch.float32, None)
    written = [AutoConfig.from_pretrained(output.parent)]
    restore_legacy_settings(source.base_directory, output.parent)  # as for vLLM
    for config in (*written, AutoConfig.from_pretrained(output.parent)):
        for key in ("rope_parameters", "max_position_embeddings", "eos_token_id", "dtype"):
            assert getattr(config, key) == getattr(expected.config, key)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"rope_parameters": BASE | YARN}, "type='yarn' and rope_type='default'.* mean$"),
        (
            {"rope_scaling": YARN, "original_max_position_embeddings": 64},
            "64 at the top .* 256.*rope_parameters$",
        ),
        (
            {"rope_scaling": YARN, "rope_parameters": BASE},
            "10000.0 and not 500.0.* rope_parameters$",
        ),
        ({"sliding_window": 16}, "sliding_window=16, which model_type='llama' does not.* has it$"),
        ({"dtype": None, "torch_dtype": "bf16"}, "torch_dtype is 'bf16'"),
        ({"rope_scaling": YARN | {"attn_factor": 0.8}}, "attn_factor=0.8"),
    ],
)
def test_setting_on_which_runtimes_disagree_is_refused(mutable_model, edits, message):
    edit_json(mutable_model / "config.json", **edits)
    with pytest.raises(MenobitError, match=message):
        GgufTarget(PretrainedModelReader(mutable_model))


def test_duplicate_key_is_noted(mutable_model):
    edit_json(path := mutable_model / "config.json", rope_scaling=None)
    path.write_text(path.read_text().replace("{", f'{{"rope_scaling": {json.dumps(YARN)},', 1))
    source = PretrainedModelReader(mutable_model)
    assert source.config.rope_parameters["rope_type"] == "default"
    assert "rope_scaling is given twice, and the last, null, applies" in source.notes[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n}", ",\n}").replace("\n  ]", ",\n  ]").encode(),
    ],
    ids=["bom", "utf-16", "trailing commas"],
)
def test_json_as_editors_save_it_gives_the_same_output(mutable_model, tiny_model, tmp_path, save):
    for path in mutable_model.glob("*config.json"):
        path.write_bytes(save(path.read_text()))
    results = []
    for index, model in enumerate((mutable_model, tiny_model())):
        (directory := tmp_path / str(index)).mkdir()
        write_model_metadata(PretrainedModelReader(model), directory, torch.float32, None)
        files = directory / "config.json", write_f32_gguf(model, directory / "model.gguf")
        tokenizer = AutoTokenizer.from_pretrained(directory)
        settings = GenerationConfig.from_pretrained(directory), tokenizer.special_tokens_map
        results.append([*settings, *(path.read_bytes() for path in files)])
    assert results[0] == results[1]


def test_json_syntax_error_names_file_and_line(mutable_model):
    (mutable_model / "generation_config.json").write_text('{\n"top_k": 1\n"top_p": 1}')
    with pytest.raises(MenobitError, match=r"generation_config\.json is not valid JSON.*line 3"):
        PretrainedModelReader(mutable_model)
