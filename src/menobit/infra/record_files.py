"""A resume store's files. Each is a CRC-32 of its name and content, followed by the content."""

import json
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from menobit.errors import ResumableError
from menobit.infra.checksums import compute_stream_checksum
from menobit.paths import commit_file, sync_path

RESERVED_PREFIX = "@"  # marks files that are not records; record names URL-quote it
_CHECKSUM_SIZE = 4


class DamagedRecordError(ResumableError):
    """A record is missing or unreadable, or fails its checksum."""


@contextmanager
def write_record(path: Path, staging_name: str = f"{RESERVED_PREFIX}partial") -> Iterator[BinaryIO]:
    """Yield a file for the content, and atomically rename it to `path` once that is on disk."""
    staging_path = path.with_name(staging_name)
    try:
        staging_path.touch()  # an existing file is reused, so that its pages stay allocated
        with staging_path.open("r+b") as file:
            file.seek(_CHECKSUM_SIZE)
            yield file
            file.truncate()
            checksum = _compute_checksum(file, path.name)
            file.seek(0)
            file.write(checksum)
        commit_file(staging_path, path)
    finally:
        staging_path.unlink(missing_ok=True)


@contextmanager
def read_record(path: Path) -> Iterator[BufferedReader]:
    """Yield the file at the start of its content, or raise `DamagedRecordError`."""
    if not is_record_intact(path):
        raise DamagedRecordError(f"{path} is missing or damaged, so its stage will be redone.")
    with path.open("rb") as file:
        file.seek(_CHECKSUM_SIZE)
        yield file


def is_record_intact(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(_CHECKSUM_SIZE) == _compute_checksum(file, path.name)
    except OSError:
        return False


@dataclass(frozen=True)
class RecordIndex:
    """The list of a directory's committed records, by which a missing record is detected."""

    directory: Path

    @property
    def path(self) -> Path:
        return self.directory / f"{RESERVED_PREFIX}index"

    def commit(self, removed_names: Collection[str] = ()) -> None:
        """List every record written so far, except `removed_names`, which may then be deleted."""
        sync_path(self.directory)
        self.write_names((self._read_names() | self._list_files()).difference(removed_names))

    def write_names(self, names: Collection[str]) -> None:
        with write_record(self.path) as file:
            file.write(json.dumps(sorted(names)).encode())
        sync_path(self.directory)

    def are_records_intact(self) -> bool:
        if not self.path.exists():
            return not self._list_files()
        return is_record_intact(self.path) and all(
            is_record_intact(self.directory / name) for name in self._read_names()
        )

    def remove_uncommitted_records(self) -> None:
        for name in self._list_files() - self._read_names():
            (self.directory / name).unlink()

    def _read_names(self) -> set[str]:
        if not self.path.exists():
            return set()
        with read_record(self.path) as file:
            return set(json.load(file))

    def _list_files(self) -> set[str]:
        file_names = next(self.directory.walk())[2]
        # File managers and NFS add hidden files, such as .DS_Store.
        return {name for name in file_names if not name.startswith((RESERVED_PREFIX, "."))}


def _compute_checksum(file: BinaryIO, name: str) -> bytes:
    file.seek(_CHECKSUM_SIZE)
    return compute_stream_checksum(file, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_SIZE)
