"""Selecting a table's text columns, by `--column` or its first rows, and parsing its rows."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from menobit.data import schemas
from menobit.data.chats import parse_chat
from menobit.data.messages import has_standard_role
from menobit.data.samples import Sample
from menobit.data.schemas import Record, create_record, decode_messages, normalize_column
from menobit.data.values import decode_cell, format_text

COLUMN_OPTION = "--column (`column` in Python)"
_MAX_LISTED_COLUMNS = 20
_MAX_EXAMINED_DEPTH = 8
_WORD = re.compile(r"[^\W\d_]{2}")
_PROSE = re.compile(r"[^\W\d_]\W*\s\W*[^\W\d_]|[^\W\x00-\u07ff]{4}")  # two words, or unspaced ones


class RowParser:
    """Parses the rows of one table. Raises ValueError for a row that it cannot represent."""

    def __init__(self, first_rows: Sequence[Any], requested_columns: Sequence[str]) -> None:
        rows = [row for row in first_rows if isinstance(row, Mapping)]
        self.column_names = [*dict.fromkeys(str(name) for row in rows for name in row)]
        self._seen_columns = {*map(normalize_column, self.column_names)}
        records = [create_record(dict(row)) for row in rows]
        self.selected_columns = [
            name
            for name in requested_columns
            if normalize_column(name) in self._seen_columns
            or any(_get_cell(record, name)[0] is not None for record in records)
        ]
        self._text_columns = [] if self.selected_columns else self._find_text_columns(records)
        # A row that has only columns that are otherwise beside the text is empty.
        column_sets = ({*map(normalize_column, row)} for row in rows)
        self._metadata = set().union(
            *(s for s in column_sets if not s.isdisjoint(self._text_columns))
        )

    def parse_row(self, row: Any) -> Sample:
        """Return the row's sample, which is "" for a null or empty row."""
        match row:
            case Mapping():
                return self._parse_record(create_record(dict(row)))
            case str():
                return format_text(row)
            case None | []:
                return ""
            case float() if row != row:
                return ""
            case [str(first), str(second)]:
                return schemas.parse_pair(first, second)
            case [*turns] if decode_messages(turns):
                return parse_chat({"messages": turns})
        raise ValueError(f"the row is {row!r:.60}, which is neither text nor a chat")

    def _parse_record(self, record: Record) -> Sample:
        if self.selected_columns:
            return _parse_selected(record, self.selected_columns)
        if match := schemas.match_schema(record):
            return match[0]
        # The table's schema is incomplete in this row, or is one inferred column.
        for column in filter(record.__contains__, self._text_columns):
            if column in schemas.INSTRUCTION_COLUMNS:
                return schemas.parse_exchange(record, column, None)
            is_null = column in schemas.CHAT_COLUMNS and not decode_cell(record[column])
            return "" if is_null else schemas.parse_value(record[column], record)
        if not any(
            isinstance(record[c], str | list | dict) for c in record if c not in self._metadata
        ):
            return ""
        if has_standard_role(record):
            raise ValueError(
                'the row is one message. Group each chat\'s messages under "messages", or read '
                f"them as text with {COLUMN_OPTION}"
            )
        raise ValueError(
            f"it is unclear which of the columns {format_columns([*record])} holds the text. "
            f"Name it with {COLUMN_OPTION}"
        )

    def _find_text_columns(self, records: list[Record]) -> list[str]:
        """Return the columns of the known schemas in `records`, or else their one text column."""
        columns = sorted(schemas.PRIMARY_COLUMNS & self._seen_columns)
        for record in records:
            with suppress(ValueError, RecursionError):  # `parse_row` reports it, with its location
                columns += match[1] if (match := schemas.match_schema(record)) else ()
        if columns or any(map(has_standard_role, records)):
            return [*dict.fromkeys(columns)]
        cells = [(name, value) for record in records for name, value in record.items()]
        candidates = (
            {name for name, value in cells if _is_chat(value)}
            or {name for name, value in cells if _has_prose(value)}
            or {name for name, value in cells if isinstance(value, str) and _WORD.search(value)}
        )
        if candidates & {*schemas.INSTRUCTION_COLUMNS}:
            candidates -= {"input", "context", "system", "system_prompt"}  # they join the prompt
        is_flat = not any(name in candidates and _is_nested(value) for name, value in cells)
        return [*candidates] if len(candidates) == 1 and is_flat else []


def format_columns(names: Sequence[str]) -> str:
    listed = ", ".join(f'"{name[:40]}"' for name in names[:_MAX_LISTED_COLUMNS])
    return listed + ", ..." * (len(names) > _MAX_LISTED_COLUMNS)


def _is_chat(value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return any(map(has_standard_role, decode_messages(value)))
    return False


def _has_prose(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list) and depth < _MAX_EXAMINED_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        return any(_has_prose(item, depth + 1) for item in items)
    return isinstance(value, str) and bool(_PROSE.search(value))


def _is_nested(value: Any) -> bool:
    """Whether `value` is a structure other than a chat or a list of strings."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict | list) for item in items) and not _is_chat(value)


def _get_cell(record: Record, name: str) -> tuple[Any, Record]:
    """Return column `name`, which may be a dotted path, and the record that directly holds it."""
    name = normalize_column(name)
    parent, _, child = name.partition(".")
    if name not in record and isinstance(nested := decode_cell(record.get(parent)), dict):
        return _get_cell(create_record(nested), child)
    return record.get(name), record


def _parse_selected(record: Record, columns: list[str]) -> Sample:
    cells = [cell for name in columns if (cell := _get_cell(record, name))[0] is not None]
    match cells:
        case []:
            return ""
        case [(value, parent)]:
            return schemas.parse_value(value, parent)
        case [(first, parent), (second, _)] if decode_messages(first) or decode_messages(second):
            exchange = parent | {"prompt": first, "completion": second}
            return schemas.parse_exchange(exchange, "prompt", "completion")
        case [(first, _), (second, _)]:
            return schemas.parse_pair(first, second)
    raise ValueError(f"{COLUMN_OPTION} names {len(cells)} of its columns, and a pair has two")
