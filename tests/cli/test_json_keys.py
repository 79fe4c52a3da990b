"""The keys of every JSON document that users store or parse. Most come from dataclass fields."""

import json
from pathlib import Path

from menobit.cli.main import main

EXPECTED_KEYS = json.loads(Path(__file__).with_name("json-keys.json").read_text())
# These objects are keyed by tensor, file or domain names.
MAPPINGS = {
    "choices",
    "coverage",
    "damage",
    "damping",
    "domains",
    "file_checksums",
    "formats",
    "sha256",
    "tied",
}


def collect_keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in collect_keys(item, path)}
    if not isinstance(value, dict):
        return {path}
    is_mapping = path.rpartition(".")[2] in MAPPINGS
    return {
        key
        for name, item in value.items()
        for key in collect_keys(item, f"{path}.{'*' if is_mapping else name}".lstrip("."))
    }


def test_json_documents_keep_their_keys(tiny_model, tmp_path, capsys):
    def run_command(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def read_json(name):
        return json.loads((tmp_path / name).read_text())

    model, directory = tiny_model("gpt2"), tmp_path / "model"
    options = ["--format", "int4", "--activations", "int8", "--effort", "fast"]
    documents = {
        "plan": run_command("quantize", model, "-o", directory, *options, "--dry-run"),
        "result": run_command("quantize", model, "-o", directory, *options),
        "report": read_json("model.report.json"),
        "recipe": read_json("model/recipe.json"),
        "manifest": read_json("model/config.json")["quantization_config"],
        "comparison": run_command("compare", model, directory, "--windows", 2),
        "inspection": run_command("inspect", directory),
    }
    keys = {name: sorted(collect_keys(document)) for name, document in documents.items()}
    assert keys == EXPECTED_KEYS
