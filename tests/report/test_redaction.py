"""Published reports hold no local directory path."""

import shlex
from pathlib import Path

import pytest

from menobit.report.redaction import redact_model_name, redact_report


@pytest.fixture(autouse=True)
def client_directory(tmp_path, monkeypatch):
    (tmp_path / "Acme Corp" / "secret project" / "my model").mkdir(parents=True)
    (tmp_path / "runs" / "base").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "Acme Corp"


def create_record(path="out", **fields):
    defaults = {"recipe_path": str(Path(path, "recipe.json")), "usage": "", "notes": []}
    return defaults | {"path": path, "model": "org/name"} | fields


@pytest.mark.parametrize("parent", ["/data/Acme Corp/", "runs/", "../", ""])
@pytest.mark.parametrize("name", ["vllm", "it's out"])
def test_paths_and_usage_are_relative_to_output_parent(parent, name):
    for create_usage in (
        lambda path: f"vllm serve {shlex.quote(path)} --kv-cache-dtype fp8",
        lambda path: f"import menobit; model = menobit.load({path!r})",
    ):
        record = create_record(parent + name, usage=create_usage(parent + name))
        assert redact_report(record) == create_record(name, usage=create_usage(name))


@pytest.mark.parametrize("parent", ["/data/Acme Corp/", "runs/", ""])
def test_projector_in_usage_loses_its_directory(parent):
    usage = shlex.join(["llama-cli", "-m", f"{parent}m.gguf", "--mmproj", f"{parent}mm m.gguf"])
    record = redact_report(create_record(f"{parent}m.gguf", usage=usage))
    assert record["usage"] == "llama-cli -m m.gguf --mmproj 'mm m.gguf'"


def test_output_in_working_directory_gets_its_name(tmp_path):
    record = redact_report(create_record(".", usage="vllm serve ."))
    assert record == create_record(tmp_path.name, usage=f"vllm serve {tmp_path.name}")


def test_name_with_leading_dash_does_not_become_a_flag():
    record = redact_report(create_record("/data/-out", usage="vllm serve /data/-out"))
    assert record["usage"] == "vllm serve ./-out"


@pytest.mark.parametrize(
    "path",
    [
        "{}/secret project/my model",
        "{}/secret project/.out.deleted",
        "Acme Corp/secret project/my model",
        "runs/base",
        "/deleted/base",
        "~/deleted",
        "../deleted",
    ],
)
def test_path_in_note_is_redacted(path, client_directory):
    notes = ["{} holds a whole model.", "The disk of {} has 1 GB free.", "It is in {}. Move it."]
    record = create_record(notes=[note.format(path.format(client_directory)) for note in notes])
    assert redact_report(record)["notes"] == [note.format("[local path]") for note in notes]


def test_other_slashes_in_note_are_kept():
    notes = ["Its base model is org/name.", "Stop at </s> or <|end|>: 1/2 and 3 / 4 of runs."]
    assert redact_report(create_record(notes=notes))["notes"] == notes


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("org/name", "org/name"),
        ("gpt2", "gpt2"),
        ("runs/base", "base"),
        ("runs/base/..", "runs"),
        ("~/models/base/", "base"),
        ("/data/base", "base"),
    ],
)
def test_only_hub_name_keeps_its_prefix(model, expected):
    assert redact_model_name(model) == expected
