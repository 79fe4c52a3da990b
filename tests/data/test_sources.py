"""Directories, hub data sets and Python objects, and telling locations from text."""

import json
import socket
import zipfile
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from samples import read_samples

import menobit
from menobit import MenobitError
from menobit.cli.arguments import create_parser
from menobit.data import scanning
from menobit.data.chats import Chat
from menobit.data.containers import directories
from menobit.data.sampling import sample_text

CARD = """---
configs:
- config_name: rivers
  default: true
  data_files:
  - {split: train, path: rivers/a-*}
  - {split: test, path: rivers/b.jsonl}
- config_name: hills
  data_files:
  - {split: train_sft, path: hills/a.jsonl}
  - {split: train_gen, path: hills/b.jsonl}
---
# A data set
"""
REPOSITORY_FILES = [
    *("rivers/a-0.jsonl", "rivers/a-1.jsonl", "rivers/b.jsonl"),
    *("hills/a.jsonl", "hills/b.jsonl"),
]
SELECTIONS = {
    "": REPOSITORY_FILES[:2],
    ":rivers": REPOSITORY_FILES[:2],
    ":test": ["rivers/b.jsonl"],
    ":hills:train_gen": ["hills/b.jsonl"],
}
INVALID_SELECTIONS = {
    ":hills": "splits train_sft, train_gen. Name one",
    ":rivers:tset": 'no split "tset". Its splits are: train, test',
    ":lakes:train": "configurations rivers, hills. Name one",
}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(directory, names):
    """Write files whose only sample is their own name."""
    for name in names:
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}) if ".json" in name else name)
    return Path(directory)


@pytest.fixture
def repository():
    directory = write_files("clone", REPOSITORY_FILES)
    (directory / "README.md").write_text(CARD)
    return directory


@pytest.fixture
def mock_hub(repository, monkeypatch, tmp_path):
    """Make `datasets` resolve acme/rivers to `repository`, and no other name."""

    def redirect(function):
        def call(name, *args, **options):
            if name != "acme/rivers":
                raise datasets.exceptions.DatasetNotFoundError(f"{name} doesn't exist")
            return function(str(repository), *args, **options)

        return call

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("load_dataset", "get_dataset_config_names", "get_dataset_default_config_name"):
        monkeypatch.setattr(datasets, name, redirect(getattr(datasets, name)))


@pytest.mark.usefixtures("mock_hub")
@pytest.mark.parametrize("name", ["clone", "acme/rivers", "hf://datasets/acme/rivers"])
def test_configuration_and_split_are_selected(name):
    for selectors, expected in SELECTIONS.items():
        assert read_samples(name + selectors) == expected
    assert read_samples(name, is_evaluation=True) == ["rivers/b.jsonl"]
    for selectors, message in INVALID_SELECTIONS.items():
        with pytest.raises(MenobitError, match=message):
            read_samples(name + selectors)


@pytest.mark.usefixtures("mock_hub")
def test_hub_stream_stops_at_limit_in_each_shard(repository, monkeypatch):
    monkeypatch.setattr(scanning, "_STREAM_ROWS", 4)
    for shard in "01":
        lines = [json.dumps({"text": f"{shard}-{number}"}) for number in range(500)]
        (repository / f"rivers/a-{shard}.jsonl").write_text("\n".join(lines))
    assert read_samples("acme/rivers") == ["0-0", "0-1", "1-0", "1-1"]
    with pytest.raises(MenobitError, match=r"acme/lakes is not a local path.*doesn't exist"):
        read_samples("acme/lakes")


def test_unreachable_hub_is_reported_without_retries(monkeypatch, caplog):
    with socket.socket() as closed:  # it is bound, and never listens
        closed.bind(("127.0.0.1", 0))
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{closed.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "dataset_info", api.dataset_info)
        monkeypatch.delattr(datasets, "load_dataset")
        with pytest.raises(MenobitError, match=r"dtaa/corpus is not a local path.*refused"):
            read_samples("dtaa/corpus")
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize(
    "location", ["corpus", "data/a.jsonl", "clone/rivres", "./acme/rivers", Path("acme/rivers")]
)
def test_mistyped_path_is_refused_without_asking_the_hub(repository, monkeypatch, location):
    monkeypatch.delattr(datasets, "load_dataset")
    for value in (location, [location], [repository, location]):
        with pytest.raises(MenobitError, match="cannot be read: No such file"):
            read_samples(value)


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        (["a.txt", "b/part-2.jsonl", "b/part-10.jsonl"], [".git/c.txt", "README.md", "a.png"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl", "load.py"]),
        (["train/a.jsonl"], ["valid/a.jsonl", "dataset_infos.json", "LICENSE"]),
        (["a-long-essay.txt", "another-long-essay.txt", "test.txt", "train.txt"], []),
        (["docs/a.md", "src/the_training_loop.py", "test/the_cases.py"], ["package.json"]),
        (["a.jsonl"], ["a.recipe.json", "a.report.json", "a.README.md", "a.menobit-work/b.json"]),
        (["citation_intent.jsonl", "license-plates.jsonl"], ["CITATION.cff", "LICENSE-MIT.txt"]),
    ],
    ids=["mixed", "shards", "subdirectories", "no-splits", "code", "outputs", "document-prefixes"],
)
def test_directory_or_archive_gives_its_data_files(expected, others):
    directory = write_files("corpus", expected + others)
    with zipfile.ZipFile("corpus.zip", "w") as archive:
        for name in others + expected:
            archive.write(directory / name, name)
    assert read_samples(directory) == read_samples("corpus.zip") == expected


def test_pattern_is_one_source_and_size_is_limited(repository, monkeypatch):
    assert read_samples("clone/**/b.jsonl") == ["hills/b.jsonl", "rivers/b.jsonl"]
    monkeypatch.setattr(directories, "MAX_BYTES", 40)
    for location in ("clone", "clone/**/b.jsonl"):
        with pytest.raises(MenobitError, match="the limit is 40"):
            read_samples(location)


def test_card_cannot_name_files_outside_the_directory(repository):
    write_files(".", ["private.jsonl"])
    (repository / "README.md").write_text(CARD.replace("rivers/a-*", "../private.jsonl"))
    with pytest.raises(MenobitError, match="has no text, JSON"):
        read_samples(repository)


def test_saved_dataset_dict_gives_one_split_without_stale_caches():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "extra")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "mapped"})
    assert any(Path("saved/train").glob("cache-*"))
    assert read_samples("saved") == read_samples(datasets.DatasetDict(splits)) == ["train"]
    assert read_samples("saved:extra") == ["extra"]


def test_strings_are_locations_only_if_most_resemble_them():
    write_files(".", ["a.txt", "my notes"])
    assert sample_text(["a.txt", "my notes"], 9) == ["a.txt", "my notes"]
    Path("a.txt").write_text("The mill.")
    assert sample_text(iter(["a.txt"]), 9) == sample_text(Path().glob("*.txt"), 9) == ["The mill."]
    texts = ["a.txt", "The mill turns.", "河流"]
    assert sample_text(texts, 9) == texts
    assert sample_text([{"text": "a.txt"}], 9) == ["a.txt"]
    with pytest.raises(MenobitError, match=r'The mill turns. cannot be read.*\[\{"text"'):
        sample_text("The mill turns.", 9)
    arguments = ["compare", "a", "b", "--text", "my other notes"]
    with pytest.raises(MenobitError, match="my other notes cannot be read"):
        sample_text(create_parser().parse_args(arguments).text, 9)


def test_messages_by_themselves_are_one_chat():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    Path("chat.json").write_text(json.dumps(messages, indent=1))
    for value in (messages, {"messages": messages}, "chat.json"):
        assert read_samples(value) == [Chat(messages)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, messages)))
    with pytest.raises(MenobitError, match="line 1: the row is one message"):
        read_samples("rows.jsonl")


def test_column_applies_to_the_sources_that_have_it(tiny_model, output):
    write_files(".", ["a.txt"])
    Path("b.csv").write_text("title,body\nOn the river,It is deep.\n")
    assert sample_text(["a.txt", "b.csv"], 9, column="body") == ["a.txt", "It is deep."]
    with pytest.raises(MenobitError, match=r'"bdoy".*"title", "body"'):
        menobit.plan(tiny_model(), output, calibration=["b.csv"], column="bdoy")
    with pytest.raises(MenobitError, match="It is plain text"):
        menobit.compare(tiny_model(), tiny_model(), text="a.txt", column="body")
    with pytest.raises(MenobitError, match="--calibration, which was not given"):
        menobit.plan(tiny_model(), output, column="body")


def test_iterator_serves_every_size(tiny_model, output):
    texts = (f"The mill number {number}." for number in range(50))
    name = output.with_name("{size}.gguf")
    first, second = menobit.plan_sizes(
        tiny_model(), name, ["1MB", "2MB"], calibration=texts, effort="fast"
    )
    assert first.dataset == second.dataset and "50 samples" in first.dataset.description
