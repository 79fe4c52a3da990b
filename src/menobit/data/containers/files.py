"""Opening one file, under any name and compression, as tables."""

import bz2
import gzip
import io
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from menobit.data.containers import detection
from menobit.data.containers.csv_rows import open_csv
from menobit.data.containers.directories import MAX_BYTES, select_files
from menobit.data.containers.json_rows import open_json
from menobit.data.containers.splits import SplitRequest
from menobit.data.containers.table import Table
from menobit.data.containers.text import TextStream
from menobit.data.values import normalize_text
from menobit.errors import MenobitError
lazy from menobit.data.containers import arrow_rows

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,  # or a skippable frame
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
}
_READ_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(zipfile.BadZipFile, NotImplementedError),
)
_MAX_NESTING = 2  # as for a gzip file in a zip archive
_BUFFER_BYTES = 1 << 18
_MAX_TEXT_CHARACTERS = 500_000_000


def open_file(path: Path, columns: Sequence[str], request: SplitRequest) -> Iterator[Table]:
    """Yield the tables of `path`, each valid until the next. Only a zip archive has several."""
    with _report_errors(str(path)), path.open("rb") as file:
        yield from _FileOpener(columns, request).open_stream(file, str(path), 0)


def read_text(path: Path) -> str:
    with _report_errors(str(path)), path.open(encoding="utf-8-sig") as file:
        if len(text := file.read(_MAX_TEXT_CHARACTERS + 1)) > _MAX_TEXT_CHARACTERS:
            raise MenobitError(f"{path} has over {_MAX_TEXT_CHARACTERS:,} characters.")
    return text


class _FileOpener:
    def __init__(self, columns: Sequence[str], request: SplitRequest) -> None:
        self._columns, self._request = columns, request

    def open_stream(self, file: Any, name: str, depth: int) -> Iterator[Table]:
        if depth > _MAX_NESTING:
            raise MenobitError(f"{name} has over {_MAX_NESTING} layers of compression. Extract it.")
        signature = file.peek(512)[:512]
        for pattern, decompress in _DECOMPRESSORS.items():
            if re.match(pattern, signature):
                with io.BufferedReader(decompress(file), _BUFFER_BYTES) as decompressed:
                    yield from self.open_stream(decompressed, name, depth + 1)
                return
        if signature.startswith(b"PK\x03\x04"):
            with _open_seekable(file, name, depth) as archive:
                yield from self._open_archive(archive, name, depth)
        elif signature.startswith(b"PAR1\x15"):
            with _open_seekable(file, name, depth) as seekable:
                yield arrow_rows.open_parquet(seekable, name)
        elif signature.startswith(b"ARROW1\0\0"):
            with _open_seekable(file, name, depth) as seekable:
                yield arrow_rows.open_arrow(seekable, name, is_stream=False)
        elif signature.startswith(b"\xff\xff\xff\xff"):
            yield arrow_rows.open_arrow(file, name, is_stream=True)
        else:
            with _report_errors(name, signature):
                table = self._open_text(TextStream(file, name))
            yield replace(table, rows=_iterate_reporting_errors(table))

    def _open_archive(self, file: IO[bytes], name: str, depth: int) -> Iterator[Table]:
        with zipfile.ZipFile(file) as archive:
            members = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
            if {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}:
                raise MenobitError(f"{name} is an office document. Export it as CSV or UTF-8 text.")
            if any(member.flag_bits & 1 for member in members.values()):
                raise MenobitError(f"{name} is encrypted. Extract it.")
            sizes = {path: member.file_size for path, member in members.items()}
            for path in select_files(sizes, name, self._request):
                member: Any = archive.open(members[path])
                with io.BufferedReader(member, _BUFFER_BYTES) as buffered:
                    yield from self.open_stream(buffered, f"{name}/{path}", depth + 1)

    def _open_text(self, text: TextStream) -> Table:
        suffix = detection.get_suffix(text.name)
        if description := detection.describe_non_text(text.head, suffix):
            raise MenobitError(f"{text.name} is {description}.")
        if detection.is_json(text.head, suffix):
            return open_json(text, suffix)
        if delimiter := detection.find_delimiter(text.head, suffix, self._columns):
            return open_csv(text, delimiter, self._columns)
        blocks = enumerate(text.iterate_blocks(), 1)
        return Table(text.name, blocks, normalize_text, is_document=True)


@contextmanager
def _open_seekable(file: IO[bytes], name: str, depth: int) -> Iterator[IO[bytes]]:
    """Copy a decompressed stream or a pipe to a temporary file, for formats with a footer."""
    if not depth and file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        while block := file.read(_BUFFER_BYTES):
            if copy.write(block) and copy.tell() > MAX_BYTES:
                raise MenobitError(f"{name} decompresses to over {MAX_BYTES:,} bytes.")
        copy.seek(0)
        yield copy


def _iterate_reporting_errors(table: Table) -> Iterator[tuple[int, Any]]:
    with _report_errors(table.name):
        yield from table.rows


@contextmanager
def _report_errors(name: str, signature: bytes = b"") -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise MenobitError(f"{name} is {detection.describe_binary_file(signature)}.") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise MenobitError(f"{name} cannot be read: {cause}.") from None
