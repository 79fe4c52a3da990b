"""A directory output has the source's tokenizer files, and they encode as they do there."""

import json
import shutil
from base64 import b64encode

import pytest
import torch
from gguf import GGUFReader
from reference_gguf import write_f32_gguf
from tiny import CORPUS, edit_json, tokenize_with_llama_cpp
from transformers import AutoTokenizer

from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.split_patterns import TEKKEN_PATTERN
from menobit.targets.model_directory import write_model_metadata

EXTRA_FILES = {
    "tekken.json": '{"a":1}',
    "tokenizer.model.v3": "\0",
    "merges.txt": "#version: 0.2\r\n",
    "special_tokens_map.json": "{ }",
    "preprocessor_config.json": "{\t}",
    "chat_template.json": '{"chat_template":"for images"}',
    "additional_chat_templates/tool_use.jinja": "tools\r\n",
}


def write_metadata(model, directory):
    write_model_metadata(source := PretrainedModelReader(model), directory, torch.float32, None)
    return source


def test_tokenizer_files_are_copied_byte_for_byte(tiny_model, tmp_path, publish, output_directory):
    model = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    for name, content in EXTRA_FILES.items():
        (model / name).write_text(content)
    edit_json(model / "tokenizer.json")  # so that saving it again would reformat it
    names = [*EXTRA_FILES, "chat_template.jinja", *(p.name for p in model.glob("tokenizer*"))]
    backup_names = ("tokenizer_config_old.json", "chat_template.jinja.bak", "tokenizer.model.bak")
    for name in ("training_args.bin", "chat_template.py", *backup_names):
        (model / name).touch()
    write_metadata(publish(model), output_directory)
    for name in names:
        assert (output_directory / name).read_bytes() == (model / name).read_bytes(), name
    written = {p.relative_to(output_directory).as_posix() for p in output_directory.rglob("*.*")}
    assert written == {*names, "config.json", "generation_config.json"}


def test_local_paths_are_removed_from_configs(mutable_model, output_directory):
    expected = json.loads((path := mutable_model / "tokenizer_config.json").read_bytes())
    edit_json(path, tokenizer_file="/home/ada/tokenizer.json", name_or_path="C:\\Users\\ada")
    processor = {"image_processor": {"size": 8, "_name_or_path": "./private-run"}}
    (mutable_model / "processor_config.json").write_text(json.dumps(processor))
    write_metadata(mutable_model, output_directory)
    assert json.loads((output_directory / path.name).read_bytes()) == expected
    written = json.loads((output_directory / "processor_config.json").read_bytes())
    assert written == {"image_processor": {"size": 8}}


def test_tokenizer_class_chosen_by_hub_name_is_recorded(mutable_model, hub, output_directory):
    edit_json(mutable_model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    hub["deepseek-ai/deepseek-coder-tiny", "main"] = mutable_model
    source = write_metadata("deepseek-ai/deepseek-coder-tiny", output_directory)
    assert AutoTokenizer.from_pretrained(mutable_model)(CORPUS) != source.tokenizer(CORPUS)
    assert AutoTokenizer.from_pretrained(output_directory)(CORPUS) == source.tokenizer(CORPUS)


@pytest.fixture
def mistral_small(mutable_model):
    """A Mistral that transformers 4 saved, whose tokenizer.json has Llama 3's split pattern."""
    edit_json(mutable_model / "config.json", model_type="mistral", transformers_version="4.50.0")
    return mutable_model


def test_tekken_output_keeps_repair_by_transformers(mistral_small, output_directory):
    """transformers offers it only for a vocabulary of over 100,000 tokens."""
    stored = json.loads((mistral_small / "tokenizer.json").read_bytes())
    vocabulary = stored["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in stored["added_tokens"]}
    vocabulary |= {f"<{index}>": index for index in range(len(vocabulary), 100_001)}
    edit_json(mistral_small / "tokenizer.json", model=stored["model"])
    edit_json(mistral_small / "config.json", vocab_size=len(vocabulary))
    source = write_metadata(mistral_small, output_directory)
    tokenizers = [
        AutoTokenizer.from_pretrained(output_directory, fix_mistral_regex=is_repaired)
        for is_repaired in (False, True)
    ]
    splits = [
        [word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("aB12")]
        for tokenizer in (*tokenizers, source.tokenizer)
    ]
    assert splits == [["aB", "12"], ["a", "B", "1", "2"], ["a", "B", "1", "2"]]


@pytest.mark.parametrize("evidence", ["tekken.json", "[INST]", None])
def test_tekken_vocabulary_gets_its_pre_tokenizer_in_gguf(mistral_small, output, evidence):
    path = mistral_small / "tokenizer.json"
    if evidence == "tekken.json":
        (mistral_small / evidence).write_text("{}")
    elif evidence:  # Rename the first five tokens, and give the three bytes among them new ids.
        stored = json.loads(path.read_bytes())
        vocabulary = stored["model"]["vocab"]
        vocabulary |= {token["content"]: token["id"] for token in stored["added_tokens"]}
        moved = [token for token, index in vocabulary.items() if index < 5]
        vocabulary |= {token: len(vocabulary) + index for index, token in enumerate(moved)}
        vocabulary |= {t: i for i, t in enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])}
        added = [token | {"id": vocabulary[token["content"]]} for token in stored["added_tokens"]]
        edit_json(path, model=stored["model"], added_tokens=added, post_processor=None)
    fields = GGUFReader(write_f32_gguf(mistral_small, output)).fields
    assert fields["tokenizer.ggml.pre"].contents() == ("tekken" if evidence else "llama-bpe")
    expected = PretrainedModelReader(mistral_small).tokenizer(CORPUS).input_ids
    assert tokenize_with_llama_cpp(output, CORPUS) == expected


def test_tekken_file_alone_is_a_tokenizer(mistral_small, output, output_directory):
    """Mistral Small 3.2 has no other."""
    for path in (*mistral_small.glob("tokenizer*"), mistral_small / "chat_template.jinja"):
        path.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"12", b"lC"]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    sizes = {"default_vocab_size": len(pieces) + 5, "default_num_special_tokens": 5}
    tekken = {
        "config": sizes | {"pattern": TEKKEN_PATTERN, "version": "v7"},
        "vocab": [{"rank": i, "token_bytes": b64encode(p).decode()} for i, p in enumerate(pieces)],
        "special_tokens": [{"rank": i, "token_str": token} for i, token in enumerate(controls)],
    }
    (mistral_small / "tekken.json").write_text(json.dumps(tekken))
    expected = write_metadata(mistral_small, output_directory).tokenizer(CORPUS).input_ids
    assert AutoTokenizer.from_pretrained(output_directory)(CORPUS).input_ids == expected
    assert tokenize_with_llama_cpp(write_f32_gguf(mistral_small, output), CORPUS) == expected
