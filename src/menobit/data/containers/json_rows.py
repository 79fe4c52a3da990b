"""Reading JSON lines with the standard library, and streaming any other JSON with ijson."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

lazy import ijson

from menobit.data.containers.detection import PLAIN_TEXT_HINT
from menobit.data.containers.objects import unwrap_rows
from menobit.data.containers.table import MAX_ROW_BYTES, Table
from menobit.data.containers.text import TextStream
from menobit.data.messages import has_standard_role
from menobit.data.schemas import PRIMARY_COLUMNS
from menobit.errors import MenobitError

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "instances", "items", "train")
# Python writes NaN for a missing value. A quote after a letter always closes a string. The
# pattern starts with a literal, which makes the search ten times as fast.
_NON_FINITE_VALUE = re.compile(rb'":(?<=[\w\x80-\xff]":)\s*(NaN|-?Infinity)')
_DECODER = json.JSONDecoder(strict=False)
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_MAX_DEPTH = 200

type _Events = list[tuple[str, Any]]  # ijson's, for one value


class _InvalidJsonError(Exception):
    """It gets the row's number before it is reported."""


def open_json(text: TextStream, suffix: str) -> Table:
    if _is_line_delimited(text, suffix):
        lines = (item for item in enumerate(text.iterate_byte_lines(), 1) if not item[1].isspace())
        return Table(text.name, lines, _decode_line, unit="line")
    start_index, depth = _locate_rows(text.head)
    rows = _iterate_rows(text, start_index, depth)
    first_rows = [*islice(rows, 2)]
    if depth == 0 and len(first_rows) == 1:
        return Table(text.name, enumerate(unwrap_rows(_build_value(first_rows[0])), 1))
    rows = chain(first_rows, rows)
    if depth == 1 and first_rows and has_standard_role(_build_value(first_rows[0])):
        return Table(text.name, enumerate([[*_iterate_messages(rows, text.name)]], 1))
    return Table(text.name, enumerate(rows, 1), _build_value)


def _decode_line(line: bytes) -> Any:
    try:
        return _DECODER.decode(line.decode("utf-8-sig"))  # concatenated files keep their BOMs
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"the line is not valid JSON: {cause}. {PLAIN_TEXT_HINT}") from None


def _is_line_delimited(text: TextStream, suffix: str) -> bool:
    """Whether each line is a row, as opposed to a part of a value or a whole table."""
    lines = [line for line in text.head.split("\n") if line.strip()]
    if not lines or not lines[0].lstrip().startswith(("{", "[")):
        return True
    if len(lines) == 1:
        return suffix in _LINES_SUFFIXES and lines[0].lstrip().startswith("{")
    try:
        match json.loads(lines[0], strict=False):
            case [dict(first), *_]:
                return has_standard_role(first)
        return True
    except ValueError, RecursionError:
        return lines[0].rstrip().endswith("}") and lines[0].lstrip().startswith("{")


def _locate_rows(head: str) -> tuple[int, int]:
    """Return the index of the first row's first event, and the nesting depth of the rows."""
    if head.lstrip().startswith("["):
        return 1, 1
    prefixes = [f"{key}.item" for key in _WRAPPER_KEYS]
    with suppress(ijson.JSONError):  # `head` may end anywhere
        events = ijson.parse(io.BytesIO(_replace_non_finite(head.encode())), buf_size=256)
        for index, (prefix, event, _) in enumerate(islice(events, 1000)):
            if event == "start_map" and prefix in prefixes:
                return index, 2
            if prefix in PRIMARY_COLUMNS:
                break
    return 0, 0


def _iterate_rows(text: TextStream, start_index: int, row_depth: int) -> Iterator[_Events]:
    """Group the events by row, so that a row that is skipped is never built."""
    row: _Events = []
    depth, row_count, row_length = row_depth, 0, 0
    try:
        for events, length in _iterate_events(text):
            start, start_index = start_index, max(0, start_index - len(events))
            row_length += length
            for end, (event, _) in enumerate(events[start:], start + 1):
                if event in _DEPTH_CHANGES:
                    depth += _DEPTH_CHANGES[event]
                    if depth > _MAX_DEPTH:
                        raise _InvalidJsonError(f"the row is nested over {_MAX_DEPTH} levels deep")
                if depth > row_depth:
                    continue
                if depth == row_depth and event != "start_array":
                    yield row + events[start:end]
                    row, row_count, row_length = [], row_count + 1, 0
                elif row_depth > 1:  # the wrapper's other keys follow
                    return
                elif depth == 0 and event != "end_array":
                    raise _InvalidJsonError("a value follows the array")
                start = end
            row += events[start:]
            if row_length > MAX_ROW_BYTES:
                raise _InvalidJsonError(
                    f"the value has over {MAX_ROW_BYTES:,} bytes. Save the rows as JSON "
                    "lines, or as one array"
                )
    except _InvalidJsonError as error:
        raise MenobitError(f"{text.name}, row {row_count + 1}: {error}.") from None


def _iterate_events(text: TextStream) -> Iterator[tuple[_Events, int]]:
    """Yield each block's events and length. An error follows the events that precede it."""
    events = ijson.sendable_list()
    parser, remainder = ijson.basic_parse_coro(events, multiple_values=True), b""
    try:
        for block in text.iterate_byte_blocks():
            # Blocks end at a comma, so that no key is parted from a non-finite value.
            complete, comma, remainder = (remainder + block).rpartition(b",")
            if not comma:
                complete, remainder = remainder, b""
            parser.send(_replace_non_finite(complete + comma))
            yield events, len(block)
            events.clear()
        parser.send(_replace_non_finite(remainder) + b"\n")
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        yield events, 0
        cause = str(error).splitlines()[0].rstrip(".")[:100]
        raise _InvalidJsonError(f"the file is not valid JSON: {cause}. {PLAIN_TEXT_HINT}") from None
    yield events, 0


def _replace_non_finite(block: bytes) -> bytes:
    return _NON_FINITE_VALUE.sub(b'":null', block)


def _build_value(events: _Events) -> Any:
    builder = ijson.ObjectBuilder()
    for event in events:
        builder.event(*event)
    return builder.value


def _iterate_messages(rows: Iterator[_Events], name: str) -> Iterator[Any]:
    """Yield the messages of a file that is one chat, and so one row."""
    length = 0
    for message in map(_build_value, rows):
        if (length := length + len(str(message))) > MAX_ROW_BYTES:
            raise MenobitError(f"{name} is one chat of over {MAX_ROW_BYTES:,} bytes.")
        yield message
