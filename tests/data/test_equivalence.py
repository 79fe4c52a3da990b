"""One set of chats gives the same output in every schema and container."""

import bz2
import csv
import gzip
import json
import lzma
import zipfile
from compression import zstd

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pytest
import torch
from samples import read_samples
from tiny import CORPUS
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit.api.calibration_data import load_calibration_data
from menobit.calibration.config import get_preset
from menobit.cli.main import main
from menobit.data.chats import Chat
from menobit.data.samples import TextPair

EXCHANGES = [(f'Où est "{n}", s\'il\tvous plaît?', f"{CORPUS[n % 3]}\n{n}") for n in range(12)]


def create_messages(prompt, response):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def create_turns(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SCHEMAS = {
    "openai": lambda q, a: {"messages": create_messages(q, a)},
    "parts": lambda q, a: {
        "messages": create_messages(*([{"type": "text", "text": t}] for t in (q, a)))
    },
    "sharegpt": lambda q, a: {"conversations": create_turns(("human", q), ("gpt", a))},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "preference": lambda q, a: {"prompt": q, "chosen": create_messages(q, a), "rejected": "No."},
}


def write_json_lines(rows, path, open_file=open):
    with open_file(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_csv(rows, path, delimiter=","):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, sorted({k for row in rows for k in row}), delimiter=delimiter)
        writer.writeheader()
        for row in rows:
            writer.writerow({k: json.dumps(v) if type(v) is list else v for k, v in row.items()})
    return path


def iterate_containers(rows, directory):
    """Yield `rows` in every container, as the usual libraries write them."""
    yield (lines := write_json_lines(rows, directory / "a.jsonl"))
    for module, suffix in ((gzip, "gz"), (bz2, "bz2"), (lzma, "xz"), (zstd, "zst")):
        yield write_json_lines(rows, directory / f"a.jsonl.{suffix}", module.open)
    (directory / "a.json").write_text(json.dumps(rows, indent=1, sort_keys=True))
    yield directory / "a.json"
    yield write_csv(rows, directory / "a.csv")
    yield write_csv(rows, directory / "a.tsv", "\t")
    table = pa.json.read_json(lines)
    pa.parquet.write_table(table, parquet := directory / "a.parquet", row_group_size=5)
    pa.feather.write_feather(table, directory / "a.arrow")
    (directory / "a.parquet.gz").write_bytes(gzip.compress(parquet.read_bytes()))
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(parquet, "a.parquet")
    (directory / "shards").mkdir()
    for index, shard in enumerate((rows[:3], rows[3:])):
        write_json_lines(shard, directory / "shards" / f"{index}.jsonl")
    dataset = datasets.Dataset.from_list(pa.array(rows).to_pylist())
    dataset.save_to_disk(directory / "saved", num_shards=2)
    dataset.to_csv(directory / "repr.csv")
    for name in ("a.parquet", "a.arrow", "a.parquet.gz", "a.zip", "shards", "saved", "repr.csv"):
        yield directory / name
    yield from (rows, iter(rows), dataset, dataset.to_iterable_dataset(2), dataset[:])
    yield from (dataset.to_pandas(), dataset.to_pandas().to_dict("records"))
    yield from (table, dataset.with_format("torch"))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_schema_and_container_gives_the_same_chats(tmp_path, schema):
    rows = [SCHEMAS[schema](*pair) | {"id": index} for index, pair in enumerate(EXCHANGES)]
    rows.insert(4, {"id": -1})
    expected = [Chat(create_messages(*pair)) for pair in EXCHANGES]
    for container in iterate_containers(rows, tmp_path):
        assert read_samples(container) == expected, container


def create_tool_rows(properties, arguments):
    """Return a chat with a tool call, in OpenAI's schema and in ShareGPT's."""
    function = {"name": "get", "parameters": {"type": "object", "properties": properties}}
    call = {"name": "get", "arguments": json.dumps(arguments)}
    messages = [
        {"role": "user", "content": "How deep?"},
        {"role": "assistant", "thinking": "Look.", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "3"},
    ]
    turns = create_turns(
        ("human", "How deep?"), ("function_call", json.dumps(call)), ("observation", "3")
    )
    turns[1]["reasoning_content"] = "Look."
    return (
        {"messages": messages, "tools": [{"type": "function", "function": function}]},
        {"conversations": turns, "tools": json.dumps([function])},
    )


@pytest.mark.parametrize("schema_index", [0, 1], ids=["openai", "sharegpt"])
def test_null_fields_key_order_and_number_types_do_not_change_tool_chats(tmp_path, schema_index):
    river, depth = {"type": "string"}, {"type": "number", "default": 1}
    pairs = [
        create_tool_rows({"river": river, "depth": depth}, {"river": "Aare", "depth": 2}),
        create_tool_rows({"depth": depth | {"default": 0.5}, "day": river}, {"day": "2025-01-02"}),
    ] * 2
    expected = repr(read_samples([openai for openai, _ in pairs]))  # with the order of keys
    assert "None" not in expected and "'default': 1}" in expected
    for container in iterate_containers([pair[schema_index] for pair in pairs], tmp_path):
        assert repr(read_samples(container)) == expected, container


def test_json_features_of_datasets_are_decoded(tmp_path):
    rows = [SCHEMAS[schema](*EXCHANGES[0]) for schema in ("openai", "parts")]
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    for feature in (message, datasets.Json()):
        dataset = datasets.Dataset.from_list(
            rows, datasets.Features(messages=datasets.List(feature))
        )
        dataset.to_parquet(tmp_path / "a.parquet")
        for container in (dataset, tmp_path / "a.parquet"):
            assert read_samples(container) == [Chat(create_messages(*EXCHANGES[0]))] * 2


def test_subsample_and_output_are_byte_identical(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # keep pytest's SIGTERM handler
    exchanges = [(f"Mill {n}?", f"{CORPUS[n % 3]} {n} " * 22 + "End.") for n in range(200)]
    openai, alpaca = ([SCHEMAS[s](*pair) for pair in exchanges] for s in ("openai", "alpaca"))
    pa.parquet.write_table(pa.Table.from_pylist([*alpaca[:7], {}, *alpaca[7:]]), tmp_path / "a")
    first, second = (tmp_path / name / "model.gguf" for name in ("first", "second"))
    for path in (first, second):
        path.parent.mkdir()
    flags = ["--effort", "fast", "--format", "q4_0", "--calibration", str(tmp_path / "a")]
    assert main(["quantize", str(tiny_model()), "-o", str(first), *flags]) == 0
    plan = menobit.plan(tiny_model(), second, effort="fast", format="q4_0", calibration=openai)
    assert sum(len(response) for _, response in exchanges) > 300_000  # so it is subsampled
    assert menobit.run(plan).path.read_bytes() == first.read_bytes()


def test_quantize_selects_the_sequences_that_plan_does(tiny_model, output):
    rows = [{"title": "On mills", "body": f"{CORPUS[0]} {n}"} for n in range(40)]
    plan = menobit.plan(tiny_model(), output, effort="fast", calibration=rows, column="body")
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    dataset = datasets.Dataset.from_list(rows)
    for value in (iter(rows), dataset, dataset.to_iterable_dataset()):
        data = load_calibration_data(model, value, CORPUS, None, get_preset("fast"), True, "body")
        sequences = [ids for batch in data.batches for ids in batch.kwargs["input_ids"].tolist()]
        assert sequences == plan.dataset.sequences


def test_tensors_remain_batches_and_pairs_are_tokenized_as_pairs(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model()).model
    tokenizer, pair = AutoTokenizer.from_pretrained(tiny_model()), TextPair(*CORPUS[:2])
    ids = torch.tensor([tokenizer(*pair).input_ids])
    tokenized = datasets.Dataset.from_dict({"input_ids": [ids.tolist()]}).with_format("torch")
    for value in (iter([ids]), tokenized, [{"query": pair.first, "passage": pair.second}]):
        [batch] = load_calibration_data(
            model, value, None, tokenizer, get_preset("fast"), True
        ).batches
        assert [*batch.args, *batch.kwargs.values()][0].tolist() == ids.tolist()
