import json
from dataclasses import asdict

import pytest
from samples import read_samples
from tiny import edit_json

import menobit
from menobit import MenobitError
from menobit.data.batching import create_batches
from menobit.data.bundled import iterate_bundled_calibration, read_bundled_held_out
from menobit.data.chats import Chat
from menobit.data.tokenization import TextEncoder
from menobit.models.loading.reader import PretrainedModelReader

CHAT = [
    {"role": "user", "content": "Where is the mill?"},
    {"role": "assistant", "content": "North."},
]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def create_numbered_text(count):
    return " ".join(f"mill {number}" for number in range(count))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_chat_template_bos_is_not_duplicated(tiny_model, family):
    source = PretrainedModelReader(tiny_model(family))
    encoder, tokenizer = TextEncoder.from_source(source), source.tokenizer
    expected = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert list(encoder.pack_sequences([encoder.encode(Chat(CHAT))])) == [expected]
    assert expected.count(tokenizer.bos_token_id) == 1
    [ids] = encoder.pack_sequences([encoder.encode(tokenizer.bos_token * 2 + "mill")])
    assert ids.count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize(
    "template", ["", "{{ raise_exception('no') }}", "{{ 'a' + tools }}", "{{ bos_token }}"]
)
def test_unusable_chat_template_falls_back_to_plain_turns(mutable_model, template):
    (mutable_model / "chat_template.jinja").write_text(template)
    source = PretrainedModelReader(mutable_model)
    text = source.tokenizer.decode(TextEncoder.from_source(source).encode(Chat(CHAT)))
    assert text == "User: Where is the mill?\n\nAssistant: North."
    if template:
        with pytest.raises(MenobitError, match="chat that begins 'Where is"):
            TextEncoder.from_source(source).render_chat(Chat(CHAT), strict=True)


def test_records_are_read_from_array_or_any_suffix(tmp_path):
    records = [{"text": "a"}, {"messages": CHAT}]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    assert read_samples(tmp_path / "a.json") == ["a", Chat(CHAT)]
    assert read_samples(write_lines(tmp_path / "a.txt", records)) == ["a", Chat(CHAT)]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_packing_neither_drops_nor_adds_tokens(tiny_model, family):
    source = PretrainedModelReader(tiny_model(family))
    encoder, bos = TextEncoder.from_source(source), source.tokenizer.bos_token_id
    documents = [[7] * 510, [8] * 3, [9] * 1500, *([[10]] * 700)]
    sequences = list(encoder.pack_sequences(documents))
    special = (bos, source.tokenizer.eos_token_id)
    kept = [token for ids in sequences for token in ids if token not in special]
    assert kept == [token for document in documents for token in document]
    assert {len(ids) for ids in sequences[:-1]} == {512}
    if bos is not None:
        assert all(ids[0] == bos != ids[1] for ids in sequences)
    assert [row for batch in create_batches(sequences, 1024) for row in batch.tolist()] == sequences


def test_sequences_fit_the_context_length(mutable_model):
    edit_json(mutable_model / "config.json", max_position_embeddings=100)
    encoder = TextEncoder.from_source(PretrainedModelReader(mutable_model))
    assert max(map(len, encoder.pack_sequences([[7] * 1000]))) == 100


def test_description_counts_every_sample(tiny_model, tmp_path, output):
    records = [
        {"text": ""},
        {"text": "a"},
        {"messages": []},
        {"messages": CHAT},
        {"text": create_numbered_text(90)},
    ]
    path = write_lines(tmp_path / "a.jsonl", records)
    dataset = menobit.plan(tiny_model(), output, calibration=path).dataset
    assert "5 samples, 2 of them empty" in dataset.description
    assert "100% of its text" in dataset.description


@pytest.mark.parametrize("word_count", [5_000, 200_000])
def test_large_file_is_sampled_evenly_with_held_out_sequences(
    tiny_model, tmp_path, output, word_count
):
    (tmp_path / "a.txt").write_text(create_numbered_text(word_count))
    plan = menobit.plan(tiny_model(), output, effort="fast", calibration=tmp_path / "a.txt")
    sequences, held_out = plan.dataset.sequences, plan.dataset.held_out["your text"]
    numbers = [int(plan.source.tokenizer.decode(ids).split("mill")[2]) for ids in sequences]
    assert min(numbers) < 0.1 * word_count and max(numbers) > 0.7 * word_count
    assert len(held_out) == 4 and not any(ids[:128] in held_out for ids in sequences)
    assert "100%" not in plan.dataset.description


def test_every_calibration_file_is_used_and_none_is_named(tiny_model, tmp_path, output):
    contents = {
        "acme-a": create_numbered_text(60_000),
        "acme-b": "river " * 20,
        "acme-c": "hills, " * 9_000,
    }
    paths = [tmp_path / f"{name}.txt" for name in contents]
    for path, content in zip(paths, contents.values(), strict=True):
        path.write_text(content)
    plan = menobit.plan(tiny_model(), output, effort="fast", calibration=paths)
    texts = [plan.source.tokenizer.decode(ids) for ids in plan.dataset.sequences]
    counts = [sum(word * 2 in text for text in texts) for word in ("river ", "hills, ")]
    assert counts[0] == 1 and counts[1] in (7, 8)
    assert sum(text.count("mill") > 20 for text in texts) == 15 - counts[1]
    assert "3 files" in plan.dataset.description
    assert "acme" not in repr((plan.dataset, plan.notes, plan.recipe))


def test_invalid_file_list_is_rejected(tiny_model, tmp_path, output):
    paths = [tmp_path / f"{index}.txt" for index in range(17)]
    for path in paths:
        path.write_text("mill")
    for calibration, message in [
        ([], "empty list"),
        ([paths[0], str(paths[0])], "more than once"),
        (paths, "17 calibration files cannot share 16 sequences"),
    ]:
        with pytest.raises(MenobitError, match=message):
            menobit.plan(tiny_model(), output, effort="fast", calibration=calibration)


def test_bom_and_crlf_are_accepted(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a\u2028b"}]}]
    lines = [
        json.dumps(record, ensure_ascii=False) for record in ({"text": "é"}, {"messages": parts})
    ]
    (tmp_path / "a.JSONL").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "a.txt").write_bytes("é\r\nb".encode("utf-8-sig"))
    assert read_samples(tmp_path / "a.JSONL") == [
        "é",
        Chat([{"role": "user", "content": "a\u2028b"}]),
    ]
    assert read_samples(tmp_path / "a.txt") == ["é\nb"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "mill".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2.*"body"'),
        ("a.jsonl", b'{"text": "a"', "line 1"),
        ("a.jsonl", b'{"messages": [{"by": "human"}]}', '"role"'),
        ("a.jsonl", b"[" * 100_000, "row 1"),
    ],
    ids=range(7),
)
def test_invalid_file_is_rejected_with_the_cause(
    tiny_model, tmp_path, output, name, content, message
):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MenobitError, match=message):
        menobit.plan(tiny_model(), output, calibration=tmp_path / name)


def test_held_out_text_is_disjoint_from_calibration_text():
    calibration = json.dumps([*iterate_bundled_calibration()], default=asdict)
    held_out = [
        json.dumps(sample, default=asdict)
        for samples in read_bundled_held_out().values()
        for sample in samples
    ]
    passages = [text[i : i + 120] for text in held_out for i in range(0, len(text) - 120, 120)]
    assert len(passages) > 100
    assert sum(passage in calibration for passage in passages) < 0.02 * len(passages)


def test_bundled_text_prefix_mixes_domains():
    text = json.dumps([*iterate_bundled_calibration()], default=asdict, ensure_ascii=False)
    for marker in (" the ", "self.", "static int", '"role": "assistant"', "¿", "ال"):
        assert marker in text[:30_000]  # about 8,000 tokens


def test_bundled_thinking_and_tool_calls_reach_default_calibration(tiny_model, output):
    plan = menobit.plan(tiny_model(), output)
    text = "".join(map(plan.source.tokenizer.decode, plan.dataset.sequences))
    chats = [sample for sample in iterate_bundled_calibration() if not isinstance(sample, str)]
    messages = [message for chat in chats for message in chat.messages]
    thinking = next(m["reasoning_content"] for m in messages if "reasoning_content" in m)
    [call] = next(message["tool_calls"] for message in messages if "tool_calls" in message)
    assert thinking[:30] in text and call["function"]["name"] in text
