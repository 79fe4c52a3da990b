"""Parsing pasted text into values, with a description of how it was interpreted."""

import re
from itertools import takewhile
from typing import NamedTuple

from menobit.errors import MenobitError
from menobit.report.workbench.pasted.cells import COMMA_DECIMAL, NUMBER, Cell, quote_text
from menobit.report.workbench.pasted.literals import is_literal, parse_literal, strip_array_syntax
from menobit.report.workbench.pasted.tables import is_blank, parse_table
from menobit.report.workbench.pasted.titles import check_no_ambiguous_title, is_heading, is_title

MAX_WEIGHT_COUNT = 65_536
_MAX_MAGNITUDE = 1e15  # its square, summed over MAX_WEIGHT_COUNT, stays within float32
_CHARACTER_MAP = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\ufe63\uff0d", "-")
    | dict.fromkeys("\ufeff\u200b\u200e\u200f\u2060", "")  # zero-width characters
)
_SPACE_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}[\u00a0\u202f\u2009]\d{3}\b")


class ParsedNumbers(NamedTuple):
    values: list[float]
    description: str  # how the text was read


def read_numbers(text: str, comma_mode: str = "auto") -> ParsedNumbers:
    """Parse `text`. `comma_mode` is a key of `COMMA_MODES`."""
    lines = [
        Cell(strip_array_syntax(line), line_number)
        for line_number, line in enumerate(text.translate(_CHARACTER_MAP).splitlines(), 1)
        if not line.startswith("```")  # a Markdown code fence
    ]
    filled_lines = [line for line in lines if not is_blank(line)]
    if not filled_lines:
        raise MenobitError("There are no numbers yet. Paste some, or pick a preset.")
    titles = [*takewhile(lambda line: is_title(line.text), filled_lines)]
    if titles == filled_lines:
        titles = []
    first_line = filled_lines[len(titles)]
    # A blank line below a column's title may be an empty cell. Below a heading it is spacing.
    has_column_title = titles and not is_heading(titles[-1].text)
    start = lines.index(titles[-1]) + 1 if has_column_title else lines.index(first_line)
    lines = lines[start : lines.index(filled_lines[-1]) + 1]
    for line in lines:
        if grouped := _SPACE_GROUPED.search(line.text):
            raise Cell(grouped[0], line.line_number).create_error(
                "could be one number or two. Delete the thousands separator."
            )

    notes: list[str] = []
    if is_literal(first_line.text):
        cells = parse_literal(lines, comma_mode)
    else:
        check_no_ambiguous_title(first_line)
        cells, notes = parse_table(lines, titles[-1] if titles else None, comma_mode)
    if not cells:
        raise first_line.create_error("has no numbers.")
    if len(cells) > MAX_WEIGHT_COUNT:
        raise MenobitError(f"Got {len(cells):,} numbers; the maximum is {MAX_WEIGHT_COUNT:,}.")

    has_decimal_commas = any("," in cell.text for cell in cells)
    summary = [f"Read {len(cells):,} number{'s' * (len(cells) > 1)}"]
    if has_decimal_commas:
        summary.append("with decimal commas")
    summary += [f"skipping the title {quote_text(title.text)}" for title in titles]
    if first_line.line_number > len(titles) + 1:
        summary.append(f"starting at line {first_line.line_number}")
    values = [_parse_number(cell, has_decimal_commas) for cell in cells]
    return ParsedNumbers(values, ", ".join(summary + notes) + ".")


def _parse_number(cell: Cell, has_decimal_commas: bool) -> float:
    if not (COMMA_DECIMAL if has_decimal_commas else NUMBER).fullmatch(cell.text):
        raise cell.create_error("is not a number with a decimal comma.")
    if abs(value := float(cell.text.replace(",", "."))) > _MAX_MAGNITUDE:
        raise cell.create_error(f"is too large: the limit is {_MAX_MAGNITUDE:g}.")
    return value
