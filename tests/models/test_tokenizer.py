"""A source's chat template wherever it is stored, and its tokens without an embedding row."""

import json

import pytest
import torch
from gguf import GGUFReader
from reference_gguf import write_f32_gguf
from tiny import CHAT_TEMPLATE, TURN_START, VOCAB_SIZE, edit_json
from transformers import AutoTokenizer

from menobit.data.chats import Chat
from menobit.data.tokenization import TextEncoder
from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.model_directory import write_model_metadata


def add_token_without_row(directory, token, **attributes):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens([f"<unused{i}>" for i in range(VOCAB_SIZE - len(tokenizer))])
    tokenizer.add_tokens([token], special_tokens=True)
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(directory)


@pytest.mark.parametrize(
    "attributes",
    [
        {"eos_token": "<|user|>"},
        {"chat_template": "{% if tools %}<|user|>{% endif %}"},
        {"chat_template": "{% for m in messages %}{{ '<|' + m['role'] + '|>' }}{% endfor %}"},
        {"chat_template": {"default": CHAT_TEMPLATE, "rag": "<|user|>"}},
        {"bos_token": "<|user|>"},  # the template writes it
    ],
)
def test_embedding_check_rejects_chat_token_without_row(mutable_model, attributes):
    add_token_without_row(mutable_model, "<|user|>", **attributes)
    with pytest.raises(MenobitError, match=r"only 512 rows.*<\|user\|> \(id 512\)"):
        PretrainedModelReader(mutable_model)


def test_embedding_check_rejects_regular_token_without_row(tiny_model):
    with pytest.raises(MenobitError, match=r"only 300 rows.*\(id 300\).* and 187 more"):
        PretrainedModelReader(tiny_model("gpt2", vocab_size=300))


def test_embedding_check_rejects_stop_token_without_row(mutable_model):
    add_token_without_row(mutable_model, "<|stop|>")
    edit_json(mutable_model / "generation_config.json", eos_token_id=[0, VOCAB_SIZE])
    with pytest.raises(MenobitError, match=r"<\|stop\|>"):
        PretrainedModelReader(mutable_model)


@pytest.mark.parametrize(
    ("token", "attributes"),
    [
        ("<image_soft_token>", {"chat_template": "{% if image %}<image_soft_token>{% endif %}"}),
        ("[PAD]", {"pad_token": "[PAD]"}),
    ],
)
def test_embedding_check_notes_other_token_without_row(mutable_model, token, attributes):
    add_token_without_row(mutable_model, token, **attributes)
    [note] = PretrainedModelReader(mutable_model).notes
    assert f"{token} (id 512)" in note


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("chat_template.json", CHAT_TEMPLATE),
        ("processor_config.json", [{"name": "default", "template": CHAT_TEMPLATE}]),
    ],
    ids=["string", "list"],
)
def test_processor_chat_template_is_used_and_written(
    mutable_model, publish, output, name, template
):
    (mutable_model / "chat_template.jinja").unlink()
    (mutable_model / name).write_text(json.dumps({"chat_template": template}))
    source = PretrainedModelReader(model := publish(mutable_model))
    token_ids = TextEncoder.from_source(source).encode(
        Chat([{"role": "user", "content": "river"}], {})
    )
    assert token_ids[0] == source.tokenizer.convert_tokens_to_ids(TURN_START)
    write_model_metadata(source, output.parent, torch.float32, None)
    assert AutoTokenizer.from_pretrained(output.parent).chat_template == CHAT_TEMPLATE
    fields = GGUFReader(write_f32_gguf(model, output)).fields
    assert fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE


def test_tokenizer_chat_template_takes_precedence(mutable_model):
    (mutable_model / "chat_template.json").write_text('{"chat_template": "for images"}')
    assert PretrainedModelReader(mutable_model).tokenizer.chat_template == CHAT_TEMPLATE
