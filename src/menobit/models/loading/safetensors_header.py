"""Reading the headers of safetensors files, without importing torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from menobit.errors import MenobitError

_LENGTH_BYTES = 8


class HeaderEntry(NamedTuple):
    path: Path
    dtype: str  # as stored, such as "BF16"
    shape: tuple[int, ...]
    start: int  # the byte offset in the file
    nbytes: int


def read_header(path: Path) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """Return the entries by tensor key, in storage order, and the file's metadata."""
    try:
        # The library validates the header against the file, but does not expose the offsets.
        with safe_open(path, "numpy") as validated, path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header, entries = json.loads(file.read(length)), {}
            for key in validated.offset_keys():
                dtype, shape = header[key]["dtype"], tuple(header[key]["shape"])
                start, end = (_LENGTH_BYTES + length + n for n in header[key]["data_offsets"])
                entries[key] = HeaderEntry(path, dtype, shape, start, end - start)
            return entries, validated.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise MenobitError(f"{path} is missing, truncated or damaged: {error}") from error


def read_headers(paths: Iterable[Path]) -> tuple[dict[str, HeaderEntry], dict[str, str]]:
    """Return the union of several shards' entries, and that of their metadata."""
    entries, metadata = dict[str, HeaderEntry](), dict[str, str]()
    for shard_entries, shard_metadata in map(read_header, paths):
        entries |= shard_entries
        metadata |= shard_metadata
    return entries, metadata
