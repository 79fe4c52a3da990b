"""Reading CSV and TSV as spreadsheets and libraries write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from menobit.data.containers.detection import MAX_TITLE_ROWS, PLAIN_TEXT_HINT
from menobit.data.containers.table import MAX_ROW_BYTES, Table
from menobit.data.containers.text import TextStream
from menobit.data.schemas import KNOWN_COLUMNS, normalize_column
from menobit.errors import MenobitError

_COLUMN_NAME = re.compile(r"(?![\d+-])\S+( \S+){0,2}(?<![.!?])")


def open_csv(text: TextStream, delimiter: str, requested_columns: Sequence[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    first_rows = [*islice(csv.reader(text.head_lines, delimiter=delimiter), MAX_TITLE_ROWS)]
    expected = KNOWN_COLUMNS | {*map(normalize_column, requested_columns)}
    header_index = _find_header(first_rows, expected)
    header = first_rows[header_index] if first_rows else []
    names, skip_count = [name.strip().strip('"') for name in header], header_index + 1
    if expected.isdisjoint(map(normalize_column, names)) and _is_data(
        names, first_rows[skip_count:]
    ):
        names, skip_count = [f"column_{number}" for number in range(1, len(names) + 1)], 0
    for name in (normalized := [*map(normalize_column, names)]):
        if name in KNOWN_COLUMNS and normalized.count(name) > 1:
            raise MenobitError(f'{text.name} has several columns named "{name}". Keep one.')
    options = {
        "delimiter": delimiter,
        "skipinitialspace": len(header) > 1 and all(name[:1] == " " for name in header[1:]),
        "quoting": csv.QUOTE_NONE if _is_unquoted(text, delimiter) else csv.QUOTE_MINIMAL,
    }
    rows = _iterate_rows(text, skip_count, options)
    return Table(text.name, rows, partial(_decode_row, names), unit="line")


def _find_header(rows: list[list[str]], expected: frozenset[str]) -> int:
    """Return the index of the header, which titles and Excel's `sep=` line may precede."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    width = max(widths, default=0)
    first_full = next((i for i, count in enumerate(widths) if count > min(1, width - 1)), 0)
    for index, row in enumerate(rows):
        if expected.isdisjoint(map(normalize_column, row)):
            continue
        # A data row can hold a word such as "user" too, but it follows a row as wide as itself.
        follows_title = all(count < widths[index] for count in widths[:index])
        is_wide = len(row) >= max(map(len, rows[index : index + 2]))
        follows_blank = index > 0 and not widths[index - 1]
        if index == first_full or width == 1 or follows_blank or (follows_title and is_wide):
            return index
    return first_full


def _is_data(names: list[str], other_rows: list[list[str]]) -> bool:
    """Whether a header has a number, a sentence or a label that recurs, and so is a row of data."""
    if names == [*map(str, range(len(names)))]:  # pandas' default names
        return False
    cells = {cell for row in other_rows if row != names for cell in enumerate(row)}
    return any(
        name and (not _COLUMN_NAME.fullmatch(name) or (index, name) in cells)
        for index, name in enumerate(names)
    )


def _is_unquoted(text: TextStream, delimiter: str) -> bool:
    """Whether a TSV file's quotes are part of its text, as in most NLP corpora."""
    if delimiter != "\t":
        return False
    try:
        for _ in csv.reader(text.head_lines, delimiter=delimiter, strict=True):
            pass
    except csv.Error:
        return len({line.count(delimiter) for line in text.head_lines if line.strip()}) == 1
    return False


def _iterate_rows(
    text: TextStream, skip_count: int, options: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(text.iterate_latin1_lines(), strict=True, **options)
    try:
        header = next(islice(reader, skip_count - 1, None), None) if skip_count else None
        for row in reader:
            is_blank = not row or (len(row) == 1 and row[0].isspace())
            if not is_blank and row != header:  # concatenated files repeat their header
                yield reader.line_num, row
    except csv.Error as error:
        raise MenobitError(
            f"{text.name}, line {reader.line_num}: the table is not validly quoted: {error}. "
            f"{PLAIN_TEXT_HINT}."
        ) from None


def _decode_row(names: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(names) and any(map(str.strip, row[len(names) :] or row)):
        raise ValueError(
            f"the row has {len(row)} fields, and the header {len(names)}. Quote each cell that has "
            f"a delimiter or a line break. {PLAIN_TEXT_HINT}"
        )
    cells = (cell.encode("latin-1").decode() for cell in row)
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
