"""A UTF-8 stream whose head can be examined before it is read, even from a pipe."""

import codecs
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from menobit.data.containers.table import MAX_ROW_BYTES
from menobit.errors import MenobitError

HEAD_LENGTH = 65_536  # the number of leading characters that identify a file's format
_BUFFER_BYTES = 8 * HEAD_LENGTH


class TextStream:
    """One `iterate_*` method reads it. Decoding takes longer than skipping rows, so some do not."""

    def __init__(self, binary: Any, name: str) -> None:
        self.name = name
        self._binary = io.BufferedReader(binary, _BUFFER_BYTES)
        if (head := self._binary.peek()).startswith(codecs.BOM_UTF8):
            self._binary.read(len(codecs.BOM_UTF8))
        self.head = io.TextIOWrapper(io.BytesIO(head), "utf-8-sig").read(HEAD_LENGTH)
        self._has_line_feeds = b"\n" in head or b"\r" not in head

    @property
    def head_lines(self) -> list[str]:
        """The lines that `head` holds in full."""
        lines = io.StringIO(self.head).readlines()
        return lines[:-1] if len(self.head) == HEAD_LENGTH else lines

    def iterate_blocks(self) -> Iterator[str]:
        return iter(partial(io.TextIOWrapper(self._binary, "utf-8").read, HEAD_LENGTH), "")

    def iterate_byte_blocks(self) -> Iterator[bytes]:
        return iter(partial(self._binary.read, HEAD_LENGTH), b"")

    def iterate_latin1_lines(self) -> Iterator[str]:
        """Yield lines with one character for each byte, for a parser whose syntax is ASCII."""
        return self._iterate_lines(io.TextIOWrapper(self._binary, "latin-1").readline)

    def iterate_byte_lines(self) -> Iterator[bytes]:
        if self._has_line_feeds:
            return self._iterate_lines(self._binary.readline)
        return (line.encode("latin-1") for line in self.iterate_latin1_lines())

    def _iterate_lines[T: (str, bytes)](self, read_line: Callable[[int], T]) -> Iterator[T]:
        while line := read_line(MAX_ROW_BYTES + 1):
            if len(line) > MAX_ROW_BYTES:
                raise MenobitError(f"{self.name} has a line of over {MAX_ROW_BYTES:,} bytes.")
            yield line
