"""A mock of the hub's client that serves local directories."""

import fnmatch
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

from menobit.models.loading import files, lazy_tensors


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A dict from (name, revision) to the directory that is served. Snapshots are in `tmp_path`."""
    repositories = {}

    def get_directory(name, revision):
        key = name, (revision or "main").removeprefix("commit-of-")
        if key not in repositories:
            raise LocalEntryNotFoundError(name)
        return repositories[key]

    def list_tree(name, revision):
        directory = get_directory(name, revision)
        paths = [path for path in directory.rglob("*") if path.is_file()]
        return [SimpleNamespace(path=path.relative_to(directory).as_posix()) for path in paths]

    def download(name, revision, allow_patterns, **options):
        snapshot = tmp_path / name / f"commit-of-{(revision or 'main').removeprefix('commit-of-')}"
        for file in list_tree(name, revision):
            if any(fnmatch.fnmatch(file.path, pattern) for pattern in allow_patterns):
                (snapshot / file.path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(get_directory(name, revision) / file.path, snapshot / file.path)
        return str(snapshot)

    def parse_header(name, file_name, revision):
        with safe_open(get_directory(name, revision) / file_name, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            tensors = {
                key: SimpleNamespace(shape=part.get_shape(), dtype=part.get_dtype())
                for key, part in slices.items()
            }
        return SimpleNamespace(tensors=tensors)

    monkeypatch.setattr(files, "snapshot_download", download)
    monkeypatch.setattr(files, "get_cached_repo_tree", list_tree)
    monkeypatch.setattr(lazy_tensors, "parse_safetensors_file_metadata", parse_header)
    return repositories


@pytest.fixture(params=["local", "hub"])
def publish(request, hub):
    """A function from a model's directory to its name, either as a path or on the mock hub."""

    def get_name(directory):
        hub[f"someone/{directory.name}", "main"] = directory
        return f"someone/{directory.name}" if request.param == "hub" else directory

    return get_name
