"""Fetching llama.cpp's converter, and running it without a model's code or weights."""

import hashlib
import io
import json
import shutil
import tarfile

import pytest
from gguf_round_trip import save_release_like_model
from tiny import edit_json

import menobit
from menobit import MenobitError
from menobit.targets.gguf.converter import checkout


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Replace the pinned archive with a local one, and start with an empty cache."""
    path = tmp_path / "archive.tar.gz"
    with tarfile.open(path, "w:gz") as members:
        for name in ("conversion/base.py", "gguf-py/gguf/__init__.py", "src/llama.cpp"):
            members.addfile(tarfile.TarInfo(f"{checkout._ARCHIVE_ROOT}/{name}"), io.BytesIO())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checkout, "_URL", path.as_uri())
    monkeypatch.setattr(checkout, "_SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    return path


def test_archive_is_fetched_once_and_only_the_converter_is_kept(archive):
    directory = checkout.locate_checkout(None)
    assert checkout.locate_checkout(archive) == directory == checkout.locate_checkout(directory)
    archive.unlink()
    assert checkout.locate_checkout(None) == directory
    assert [*directory.parent.iterdir()] == [directory]
    assert sorted(path.name for path in directory.iterdir()) == ["conversion", "gguf-py"]


def test_altered_archive_is_not_extracted(archive, tmp_path):
    archive.write_bytes(archive.read_bytes() + b"\0")
    for path in (None, archive):
        with pytest.raises(MenobitError, match="SHA-256"):
            checkout.locate_checkout(path)
    assert not (tmp_path / "cache").exists()


def test_offline_error_says_what_to_fetch_and_built_in_families_still_work(
    archive, tiny_model, output
):
    archive.unlink()
    with pytest.raises(MenobitError, match=r"Fetch \S+archive.tar.gz .*--llama-cpp"):
        menobit.plan(tiny_model("granite"), output)
    assert menobit.plan(tiny_model("llama"), output, size="Q4_K_M").budget
    with pytest.raises(MenobitError, match="no directory conversion"):
        menobit.plan(tiny_model("llama"), output, llama_cpp=output.parent)


def test_converter_does_not_run_the_code_of_a_model(tmp_path, output):
    """HunYuan's converter loads the tokenizer with `trust_remote_code=True`."""
    model, marker = save_release_like_model(tmp_path / "model", "hunyuan_v1_moe"), tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')\nfrom transformers import TokenizersBackend as Own\n"
    (model / "own.py").write_text(code)
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert menobit.plan(model, output).target.family == "hunyuan-moe"
    assert not marker.exists()


def test_named_checkout_is_used_and_its_failure_names_the_model_type(tmp_path, tiny_model, output):
    directory = shutil.copytree(checkout.locate_checkout(None), tmp_path / "llama.cpp")
    (directory / "conversion/granite.py").write_text(f"raise KeyError({json.dumps('edited')})")
    with pytest.raises(MenobitError, match=r"type 'granite' .*edited"):
        menobit.plan(tiny_model("granite"), output, llama_cpp=directory)
