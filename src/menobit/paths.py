"""Path expansion and atomic writes.

An output is written to a staging path on the same file system, flushed, and committed by a rename.
Files are never rewritten in place, so a process that has an old one open or mapped is unaffected.
The `commit_*` functions take a path from `resolve_output_path`, which preserves symlinks.
"""

import hashlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path

from menobit.errors import MenobitError

_MAX_STEM_LENGTH = 56  # characters, of up to 4 bytes each
# Matches the Hugging Face cache's repository directories and shared blobs, and Ollama's blobs.
_MODEL_CACHE_PATTERN = re.compile(
    r"/(models|datasets|spaces|kernels)--[^/]+/(blobs|snapshots)(/|$)"
    r"|/blobs/[0-9a-f]{2}/[0-9a-f]{64}$|/blobs/sha256-[0-9a-f]{64}$",
    re.IGNORECASE,  # as macOS's file systems do
)


def expand_path(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on a name like ~x)


def resolve_output_path(path: Path) -> Path:
    """Return the file or directory that writing to `path` replaces, so a symlink stays a symlink.

    Raises `MenobitError` for a model cache, whose files other programs read unchecked.
    """
    resolved_path = Path(os.path.realpath(path))
    if resolved_path.is_symlink():
        raise MenobitError(f"{path} is a loop of symlinks. Choose another output.")
    if _MODEL_CACHE_PATTERN.search(resolved_path.as_posix()):
        raise MenobitError(
            f"{path} resolves to {resolved_path} in the Hugging Face cache or Ollama's, which is "
            "never modified. Choose another output."
        )
    return resolved_path


def is_inside(path: Path, directory: Path) -> bool:
    """Whether the resolved `path` is `directory` or below it, even if their case differs."""
    ancestors = filter(Path.exists, [path, *path.parents] if directory.exists() else ())
    return path.is_relative_to(directory) or any(map(directory.samefile, ancestors))


def is_macos_metadata(path: Path) -> bool:
    """Finder writes `.DS_Store`, and macOS keeps attributes in `._NAME` on exFAT or SMB."""
    name = path.name.removeprefix("._")
    return name == ".DS_Store" or (name not in (path.name, "") and (path.parent / name).exists())


def get_sibling_path(path: Path, suffix: str) -> Path:
    """Return `{path}.{suffix}`, with a long name shortened to fit the file system's limit."""
    name = path.name
    if len(name) > _MAX_STEM_LENGTH:
        name = name[: _MAX_STEM_LENGTH - 8] + hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
    return path.with_name(f"{name}.{suffix}")


@contextmanager
def stage_output(staging_path: Path, path: Path, is_directory: bool = False) -> Iterator[Path]:
    """Create an empty `staging_path` to replace `path`, and remove it on exit unless committed.

    If `path` exists, only the owner can read `staging_path` until the commit.
    """
    if is_directory:
        staging_path.mkdir(0o700 if path.exists() else 0o777)
    else:
        staging_path.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    try:
        yield staging_path
    finally:
        remove_path(staging_path)


def commit_file(staging_path: Path, path: Path) -> None:
    """Flush `staging_path` and rename it to `path`, keeping the replaced file's permissions."""
    sync_path(staging_path)
    if path.exists():
        if not path.is_file():
            raise MenobitError(f"{path} exists, and is not a file.")
        copy_permissions(path, staging_path)
    staging_path.replace(path)


def commit_directory(staging_directory: Path, directory: Path) -> None:
    """Flush `staging_directory` and swap it for all of `directory`, keeping every permission."""
    for path in [*staging_directory.rglob("*"), staging_directory]:
        if path.is_file():
            sync_path(path)
        if (replaced_path := directory / path.relative_to(staging_directory)).exists():
            copy_permissions(replaced_path, path)
    backup_path = get_sibling_path(directory, f"{secrets.token_hex(4)}.replaced")
    backups = [(directory, backup_path)] if directory.exists() else []
    try:
        _rename_all([*backups, (staging_directory, directory)])
    finally:
        if not staging_directory.exists():
            remove_path(backup_path)


def commit_files(staging_directory: Path, directory: Path, replaced: Mapping[str, str]) -> None:
    """Move all the files of `staging_directory` into `directory`, or none of them.

    `replaced` maps each file to remove from `directory` to the staged file, if any, that inherits
    its permissions. Other existing files are kept. Removed files are moved into the parent of
    `staging_directory`, which must be a temporary directory.
    """
    if not directory.exists():
        return commit_directory(staging_directory, directory)
    renames = []
    for path in filterfalse(is_macos_metadata, staging_directory.iterdir()):
        sync_path(path)
        if path.name in replaced or not (directory / path.name).exists():
            renames.append((path, directory / path.name))
    for name, staged_name in replaced.items():
        if (staging_directory / staged_name).exists():
            copy_permissions(directory / name, staging_directory / staged_name)
    backups = [
        (directory / name, staging_directory.with_name(str(index)))
        for index, name in enumerate(replaced)
    ]
    return _rename_all([*backups, *renames])


def write_file_atomically(path: Path, content: bytes) -> None:
    path = resolve_output_path(path)
    staging_path = get_sibling_path(path, f"{secrets.token_hex(4)}.partial")
    with stage_output(staging_path, path):
        staging_path.write_bytes(content)
        commit_file(staging_path, path)


def copy_permissions(source_path: Path, path: Path) -> None:
    """Give `path` the mode, group and owner of `source_path`, as far as the process may."""
    source_stat = source_path.stat()
    mode, owners = stat.S_IMODE(source_stat.st_mode), (source_stat.st_uid, source_stat.st_gid)
    if owners != (path.stat().st_uid, path.stat().st_gid):
        try:
            os.chown(path, source_stat.st_uid if os.geteuid() == 0 else -1, source_stat.st_gid)
        except OSError:  # the group differs, so it gets no more access than any other user
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if mode != stat.S_IMODE(path.stat().st_mode):  # some file systems do not support chmod
        path.chmod(mode)


def sync_path(path: Path) -> None:
    """Flush a file's content or a directory's entries to disk."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove the file or directory tree at `path`, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def get_free_disk_bytes(path: Path) -> int:
    """Return the free space on the file system of `path`, or of its nearest existing parent."""
    return shutil.disk_usage(next(filter(Path.exists, [path, *path.parents]))).free


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    """Apply each (source, target) rename. An exception before the last completes undoes all."""
    try:
        for source, target in renames:
            source.rename(target)
    except BaseException:
        if os.path.lexists(renames[-1][0]):
            for source, target in reversed(renames):
                if not os.path.lexists(source):
                    target.rename(source)
        raise
