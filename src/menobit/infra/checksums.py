"""CRC-32s of files, which detect accidental damage and edits, and SHA-256s to publish."""

import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_CHUNK_SIZE = 2**20


def compute_stream_checksum(file: BinaryIO, checksum: int = 0) -> int:
    """Update `checksum` with the rest of `file`, in constant memory."""
    while chunk := file.read(_CHUNK_SIZE):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"{compute_stream_checksum(file):08x}"


def compute_sha256_digests(paths: Iterable[Path], directory: Path) -> dict[str, str]:
    """Return each file's digest by its path from `directory`."""
    digests = {}
    for path in sorted(paths):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        digests[path.relative_to(directory).as_posix()] = digest
    return digests
