"""Numbers in rows and columns, as spreadsheets and CSV files hold them."""

import re
from itertools import pairwise

from menobit.errors import MenobitError
from menobit.report.workbench.pasted.cells import (
    FIELD_SEPARATOR,
    PARENTHESIZED,
    Cell,
    check_numeric,
    create_empty_cell_error,
    is_index_sequence,
    is_numeric,
    split_words,
)
from menobit.report.workbench.pasted.commas import create_comma_error, detect_decimal_commas

_ANY_SEPARATOR = re.compile(r"[;,][ \t]*|\t")
_QUOTED = re.compile(r'"([^"]*)"')
_ACCOUNTING_CELL = re.compile(rf"(^|[\t;,]) *{PARENTHESIZED.pattern}(?= *(?:$|[\t;,]))")
_MIN_DOUBLE_SPACED_ROWS = 4


def is_blank(line: Cell) -> bool:
    return not re.search(r'[^\s;,"]', line.text)


def parse_table(
    lines: list[Cell], header: Cell | None, comma_mode: str
) -> tuple[list[Cell], list[str]]:
    """Return the numbers in `lines` row by row, and notes on the assumptions made.

    `header` is the title directly above `lines`, the last of which is not blank.
    """
    quoted_commas = [
        Cell(text, line.line_number)
        for line in lines
        for text in _QUOTED.findall(line.text)
        if "," in text
    ]
    lines = [Cell(_unquote_line(text), line_number) for text, line_number in lines]
    lines, negative_count = _convert_accounting_negatives(lines)
    words = split_words(lines)
    check_numeric(words)

    has_decimal_commas = comma_mode == "decimal"
    if comma_mode == "auto":
        has_decimal_commas = detect_decimal_commas(
            words,
            has_semicolons=any(";" in line.text for line in lines),
            has_quoted_commas=bool(quoted_commas),
            has_csv_header=bool(header and re.fullmatch(r"[^,]*,\S.*", header.text)),
        )
    if quoted_commas and not has_decimal_commas:
        raise quoted_commas[0].create_error("is one cell, so its comma cannot be a separator.")
    if has_decimal_commas:
        _check_no_digit_grouping(lines)

    separator = FIELD_SEPARATOR if has_decimal_commas else _ANY_SEPARATOR
    filled_lines = [line for line in lines if not is_blank(line)]
    fields = [[field.strip() for field in separator.split(line.text)] for line in filled_lines]
    _check_no_empty_fields(filled_lines, fields)
    rows = [
        [Cell(word, line.line_number) for field in row for word in field.split()]
        for line, row in zip(filled_lines, fields, strict=True)
    ]
    blank_lines = [line for line in lines if is_blank(line)]
    _check_no_empty_rows(blank_lines, rows)
    _check_no_labels(rows, header)
    notes = [f"taking {negative_count:,} in parentheses as negative"] if negative_count else []
    if any(line.line_number > filled_lines[0].line_number for line in blank_lines):
        notes.append("skipping the blank lines between rows")
    return [cell for row in rows for cell in row], notes


def _unquote_line(line: str) -> str:
    """Delete quotes. In a CSV line that has them, each unquoted comma becomes a semicolon."""
    parts = _QUOTED.split(line)
    if re.search(r'" *,|, *"', line):
        parts[::2] = [part.replace(",", ";") for part in parts[::2]]
    return "".join(parts)


def _convert_accounting_negatives(lines: list[Cell]) -> tuple[list[Cell], int]:
    """Give a minus sign to each number in parentheses that fills a cell, and count them."""
    words = split_words(lines)
    if all(PARENTHESIZED.fullmatch(word.text) and "," in word.text for word in words):
        raise words[0].create_error("could be a negative number or a pair. Use a minus sign.")
    converted = [_ACCOUNTING_CELL.subn(r"\1-\2", line.text) for line in lines]
    lines = [Cell(text, line.line_number) for (text, _), line in zip(converted, lines, strict=True)]
    return lines, sum(count for _, count in converted)


def _check_no_digit_grouping(lines: list[Cell]) -> None:
    for text, line_number in lines:
        if grouped := re.search(r"(?<![\d,])\d{1,3} \d{3},\d+", text):
            raise create_comma_error(Cell(grouped[0], line_number))


def _check_no_empty_fields(lines: list[Cell], rows: list[list[str]]) -> None:
    """Allow only empty columns at a table's edges, indentation, and a terminating separator."""
    first_filled = [next(index for index, field in enumerate(row) if field) for row in rows]
    last_filled = [max(index for index, field in enumerate(row) if field) for row in rows]
    is_single_row = len(rows) == 1 and first_filled != last_filled
    start = 0 if is_single_row else min(first_filled)
    is_rectangular = len({len(row) for row in rows}) == 1
    stop = max(last_filled) + 1
    is_tab_separated = any("\t" in line.text.strip() for line in lines)
    for line, row in zip(lines, rows, strict=True):
        if is_tab_separated and line != lines[-1]:  # an editor may have trimmed its trailing tabs
            row = row + [""] * (stop - len(row))
        is_continued = not is_rectangular and line.text.rstrip(" ").endswith((",", ";"))
        checked = (row[:-1] if is_continued else row)[start:stop]
        if "" in checked:
            raise create_empty_cell_error(line.line_number, start + checked.index("") + 1)


def _check_no_empty_rows(blank_lines: list[Cell], rows: list[list[Cell]]) -> None:
    """In a single column a blank line is an empty cell, unless the whole text is double-spaced."""
    spacings = {second[0].line_number - first[0].line_number for first, second in pairwise(rows)}
    is_double_spaced = spacings == {2} and len(rows) >= _MIN_DOUBLE_SPACED_ROWS
    is_spacing = is_double_spaced or all(len(row) > 1 for row in rows[:-1])
    first_line_number = rows[0][0].line_number
    for line in blank_lines:
        if line.line_number < first_line_number:  # below the title
            is_empty_cell = len(rows[0]) == 1 and not is_double_spaced
        else:
            is_empty_cell = not is_spacing or bool(line.text.strip(" "))
        if is_empty_cell:
            raise create_empty_cell_error(line.line_number)


def _check_no_labels(rows: list[list[Cell]], header: Cell | None) -> None:
    """Reject a table in which some of the numbers may not be weights."""
    column_count = len(rows[0])
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return
    if header and 1 < column_count == _count_column_names(header.text):
        raise header.create_error("names several columns. Paste only the weights.")
    if is_index_sequence([row[0].text for row in rows]):
        raise _create_index_error(rows[0][0], "column could be row")
    has_fractions = any(re.search("[.,]", cell.text) for row in rows[1:] for cell in row)
    if has_fractions and column_count > 2 and is_index_sequence([cell.text for cell in rows[0]]):
        raise _create_index_error(rows[0][0], "row could be column")


def _count_column_names(header: str) -> int:
    fields = _ANY_SEPARATOR.split(_QUOTED.sub("name", header).rstrip(" \t;,"))
    if len(fields) > 1:
        return len(fields)
    words = fields[0].lstrip("#").split()
    return 1 if any(map(is_numeric, words)) else len(words)


def _create_index_error(cell: Cell, cause: str) -> MenobitError:
    return cell.create_error(
        f"and the rest of the first {cause} numbers. Delete them or, if they are weights, put all "
        "the numbers on one line."
    )
