"""Long text is subsampled evenly and tokenized in chunks, in bounded memory."""

import itertools
import json
import re
import tracemalloc

import pytest
from tiny import CORPUS, TURN_END
from transformers import PreTrainedTokenizerBase

import menobit
from menobit import MenobitError
from menobit.data import scanning, tokenization
from menobit.data.dataset import select_sequences
from menobit.data.sampling import sample_text
from menobit.data.sources import parse_text_sources
from menobit.data.tokenization import TextEncoder
from menobit.models.loading.reader import PretrainedModelReader


def create_sources(value):
    return parse_text_sources(value, "--calibration")


@pytest.fixture
def call_lengths(monkeypatch):
    """The length in characters of each text that a tokenizer is given."""
    lengths, tokenize = [], PreTrainedTokenizerBase.__call__

    def record_call(tokenizer, text, **options):
        lengths.append(len(text))
        return tokenize(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", record_call)
    return lengths


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma3", "gpt2"])
def test_chunked_tokenization_matches_single_call(tiny_model, family, monkeypatch):
    monkeypatch.setattr(tokenization, "_CHUNK_LENGTH", 301)
    source, text = PretrainedModelReader(tiny_model(family)), TURN_END.join(CORPUS * 25)
    expected = source.tokenizer(text, add_special_tokens=False).input_ids
    assert TextEncoder.from_source(source).encode(text) == expected


def test_long_chat_is_sampled_evenly(tiny_model, tmp_path, output, call_lengths):
    content = " ".join(f"mill {number}" for number in range(425_000))
    record = {"messages": [{"role": "user", "content": content}]}
    (path := tmp_path / "chat.jsonl").write_text(json.dumps(record))
    plan = menobit.plan(tiny_model(), output, effort="fast", calibration=path)
    assert len(content) > 4_900_000 and max(call_lengths) < 60_000 and sum(call_lengths) < 300_000
    texts = map(plan.source.tokenizer.decode, plan.dataset.sequences)
    numbers = [int(text.split("mill")[2]) for text in texts]
    assert min(numbers) < 40_000 and max(numbers) > 340_000


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_file_size(tiny_model, tmp_path, name):
    encoder = TextEncoder.from_source(PretrainedModelReader(tiny_model()))
    texts = [f"mill {n} " * 500 for n in range(2000)]
    records = [{"text": text} for text in texts]
    contents = {"a.jsonl": "\n".join(map(json.dumps, records)), "a.json": json.dumps(records)}
    (path := tmp_path / name).write_text(contents.get(name, "\n".join(["text", *texts])))
    tracemalloc.start()
    try:
        selection = select_sequences(
            encoder, create_sources(path), sequence_count=4, held_out_count=1
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(selection.sequences) == 4 and peak_bytes < path.stat().st_size / 4


def test_alternating_records_are_sampled_equally(tiny_model, tmp_path):
    source = PretrainedModelReader(tiny_model())
    (path := tmp_path / "a.json").write_text(json.dumps(["mill " * 20, "hill " * 20] * 5_000))
    selection = select_sequences(
        TextEncoder.from_source(source), create_sources(path), sequence_count=8, held_out_count=0
    )
    text = "".join(map(source.tokenizer.decode, selection.sequences))
    assert text.count("mill") == pytest.approx(text.count("hill"), rel=0.3)


def test_compare_tokenizes_in_chunks(tiny_model, tmp_path, call_lengths):
    (path := tmp_path / "long.txt").write_text(CORPUS[0] * 2_000)
    [result] = menobit.compare(tiny_model(), tiny_model(), text=path, windows=2, answers=False)
    assert max(call_lengths) < 60_000 < sum(call_lengths) and result.tokens == 2 * 511


def test_large_source_is_parsed_in_part_and_sampled_evenly(monkeypatch):
    monkeypatch.setattr(scanning, "_EXHAUSTIVE_ROWS", 500)
    rows = [None if number % 4 == 3 else f"mill {number}" for number in range(200_000)]
    parsed_rows, parse_row = [], scanning.RowParser.parse_row
    monkeypatch.setattr(
        scanning.RowParser,
        "parse_row",
        lambda parser, row: parsed_rows.append(row) or parse_row(parser, row),
    )
    numbers = [int(text.split()[1]) for text in sample_text(rows, 300)]
    assert len(numbers) == 300 and numbers == sorted(numbers) and len(parsed_rows) < 8_000
    assert [sum(n // 50_000 == part for n in numbers) for part in range(4)] == pytest.approx(
        [75] * 4, abs=8
    )
    assert [sum(n % 4 == kind for n in numbers) for kind in range(3)] == pytest.approx(
        [100] * 3, abs=25
    )


def test_empty_rows_of_large_source_are_estimated(tiny_model, monkeypatch):
    monkeypatch.setattr(scanning, "_EXHAUSTIVE_ROWS", 500)
    rows = [None if number % 4 == 3 else f"mill {number}" for number in range(100_000)]
    encoder = TextEncoder.from_source(PretrainedModelReader(tiny_model()))
    description = select_sequences(encoder, create_sources(rows), 4, 0).description
    count = re.search(r"100,000 samples, about ([\d,]+) of them empty", description)[1]
    assert int(count.replace(",", "")) == pytest.approx(25_000, rel=0.15)


def test_endless_iterator_is_read_up_to_limit_and_replayed(monkeypatch):
    monkeypatch.setattr(scanning, "_STREAM_ROWS", 2_000)
    sources = create_sources(f"mill {number}" for number in itertools.count())
    samples = sample_text(sources, 10)
    assert 1_500 < int(samples[-1].split()[1]) < 2_000 and sample_text(sources, 10) == samples


def test_source_over_character_limit_is_refused(monkeypatch):
    monkeypatch.setattr(scanning, "_MAX_CHARACTERS", 100)
    with pytest.raises(MenobitError, match="over 100 characters"):
        sample_text(["the mill"] * 20, 5)


def test_sample_text_splits_plain_text_and_shares_count_among_sources(tmp_path):
    (lines := tmp_path / "a.txt").write_text("".join(f"line {n}\n" for n in range(100)))
    (paragraphs := tmp_path / "b.txt").write_text("The mill\nturns.\n\nIt is old.\n")
    first, second, third, *others = sample_text([lines, paragraphs], 5)
    assert first == "line 0" and others == ["The mill\nturns.", "It is old."]
    assert 20 < int(second.split()[1]) < 45 and 55 < int(third.split()[1]) < 80


def test_few_chats_that_the_template_rejects_are_counted_and_skipped(tiny_model):
    source = PretrainedModelReader(tiny_model())
    check = "{{ raise_exception('order') if messages[0].role != 'user' }}"
    source.tokenizer.chat_template = check + source.tokenizer.chat_template
    encoder = TextEncoder.from_source(source)
    valid, invalid = ([{"from": role, "value": "Hi"}] for role in ("human", "gpt"))
    selection = select_sequences(encoder, create_sources([valid] * 19 + [invalid]), 4, 0)
    assert "20 samples, 1 skipped because the chat template" in selection.description
    with pytest.raises(MenobitError, match=r"3 of 20 sampled chats.*order"):
        select_sequences(encoder, create_sources([valid] * 17 + [invalid] * 3), 4, 0)
