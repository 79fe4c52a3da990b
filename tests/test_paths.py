"""Replacing a file keeps its permissions and any symlink to it."""

import os
import stat
from itertools import count
from pathlib import Path

import pytest

from menobit import MenobitError
from menobit.paths import (
    commit_files,
    is_inside,
    is_macos_metadata,
    stage_output,
    write_file_atomically,
)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_write_through_symlink_keeps_link_and_mode(tmp_path, mode):
    path, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to(path.name)
    write_file_atomically(link, b"old")
    path.chmod(mode)
    write_file_atomically(link, b"new")
    assert link.is_symlink()
    assert (path.read_bytes(), get_mode(path)) == (b"new", mode)
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_staging_file_is_private_only_when_replacing(tmp_path):
    (path := tmp_path / "file").touch()
    with stage_output(tmp_path / "replacement", path) as staging_path:
        assert get_mode(staging_path) == 0o600
    with stage_output(tmp_path / "new", tmp_path / "absent") as staging_path:
        assert get_mode(staging_path) == get_mode(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="chown needs root")
@pytest.mark.parametrize("can_chown", [True, False])
def test_write_never_grants_access_to_another_group(tmp_path, monkeypatch, can_chown):
    def deny_chown(*_):
        raise PermissionError

    (path := tmp_path / "file").touch(0o640)
    os.chown(path, 1234, 5678)
    if not can_chown:
        monkeypatch.setattr(os, "chown", deny_chown)
    write_file_atomically(path, b"new")
    expected = (1234, 5678, 0o640) if can_chown else (0, os.getegid(), 0o600)
    assert (path.stat().st_uid, path.stat().st_gid, get_mode(path)) == expected


@pytest.mark.parametrize(
    "blob_name", ["models--a--b/blobs/0123", f"blobs/ab/{'ab' * 32}", f"blobs/sha256-{'ab' * 32}"]
)
def test_write_refuses_symlink_into_model_cache(tmp_path, blob_name):
    (blob := tmp_path / blob_name).parent.mkdir(parents=True)
    blob.write_bytes(b"cached")
    (link := tmp_path / "model.gguf").symlink_to(blob)
    with pytest.raises(MenobitError, match="Hugging Face cache"):
        write_file_atomically(link, b"new")
    assert link.read_bytes() == b"cached"


@pytest.mark.parametrize(("target", "message"), [("link", "loop"), (".", "not a file")])
def test_write_refuses_symlink_to_non_file(tmp_path, target, message):
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(MenobitError, match=message):
        write_file_atomically(link, b"new")
    assert list(tmp_path.iterdir()) == [link]


@pytest.mark.parametrize("interrupted_index", range(4))
def test_commit_files_replaces_all_files_or_none(tmp_path, monkeypatch, interrupted_index):
    def read_files(directory):
        return {path.name: path.read_text() for path in directory.iterdir()}

    def rename_then_interrupt(source, target):
        os.replace(source, target)  # noqa: PTH105
        if next(indices) == interrupted_index:
            raise KeyboardInterrupt

    old, new = dict.fromkeys(["a", "shard", "notes"], "old"), dict.fromkeys("ab", "new")
    for directory_name, files in (("output", old), ("staging", new)):
        (tmp_path / directory_name).mkdir()
        for name, text in files.items():
            (tmp_path / directory_name / name).write_text(text)
    indices = count()
    monkeypatch.setattr(Path, "rename", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        commit_files(tmp_path / "staging", tmp_path / "output", {"a": "a", "shard": "b"})
    expected = new | {"notes": "old"} if interrupted_index == 3 else old
    assert read_files(tmp_path / "output") == expected


def test_is_inside_follows_other_spellings_of_directory(tmp_path):
    (tmp_path / "Out").mkdir()
    (tmp_path / "OUT-alias").symlink_to("Out")  # as another case is on macOS
    assert is_inside(tmp_path / "OUT-alias" / "new" / "work", tmp_path / "Out")
    assert is_inside(tmp_path / "new" / "work", tmp_path / "new")
    assert not is_inside(tmp_path / "Out2", tmp_path / "Out")


def test_model_cache_is_refused_in_any_case(tmp_path):
    with pytest.raises(MenobitError, match="Hugging Face cache"):
        write_file_atomically(tmp_path / "Models--a--b" / "Snapshots" / "model.gguf", b"new")


def test_macos_metadata_excludes_other_hidden_files(tmp_path):
    (tmp_path / "config.json").touch()
    names = [".DS_Store", "._config.json", "._notes", "._", ".env", "config.json"]
    assert [name for name in names if is_macos_metadata(tmp_path / name)] == names[:2]
