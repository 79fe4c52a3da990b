"""Numbers in brackets, as programming languages and array libraries print them."""

import re

from menobit.report.workbench.pasted.cells import (
    PARENTHESIZED,
    Cell,
    check_numeric,
    create_empty_cell_error,
    split_words,
)
from menobit.report.workbench.pasted.commas import (
    create_comma_error,
    is_likely_decimal,
    may_be_single_number,
)

# An assignment, and what NumPy and torch print around the numbers.
_ASSIGNMENT = re.compile(r"^ *\w+ *= *(?=[\[({]|[\w.]+\()")
_CONSTRUCTOR = re.compile(r"\b(?:np\.|numpy\.|torch\.)?(?:array|tensor|(?:float|u?int)\d+)\(")
_ATTRIBUTE = re.compile(
    r"^Parameter containing:|(?:, *)?\b(?:(?:dtype|device|requires_grad)=[\w.:'\"]+|grad_fn=<\w+>"
    r"|(?:shape|size)=\([\d, ]*\))"
)
_BRACKET = re.compile(r"[\[\](){}]")


def strip_array_syntax(line: str) -> str:
    """Reduce each constructor call in `line` to an opening bracket, and delete its keywords."""
    return _ATTRIBUTE.sub("", _CONSTRUCTOR.sub("[", _ASSIGNMENT.sub("", line)))


def is_literal(first_line: str) -> bool:
    text = first_line.lstrip()
    return text.startswith(("[", "(", "{")) and not PARENTHESIZED.match(text)


def parse_literal(lines: list[Cell], comma_mode: str) -> list[Cell]:
    """Return the numbers in `lines`. A comma separates them, unless something else already does."""
    if re.match(r" *\[\d+\] +[-\d]", lines[0].text):  # as R prints a vector
        raise lines[0].create_error("starts with an index. Paste only the weights.")
    rows: list[list[Cell]] = [[]]
    for text, line_number in lines:
        check_numeric([Cell(match[0], line_number) for match in PARENTHESIZED.finditer(text)])
        if gap := re.search(r"[,;\[({][ \t]*[,;]", text):
            raise create_empty_cell_error(line_number, len(re.findall("[,;]", text[: gap.end()])))
        first, *others = (split_words([Cell(part, line_number)]) for part in _BRACKET.split(text))
        rows[-1] += first
        rows += others
    rows = [row for row in rows if row]
    words = [word for row in rows for word in row]
    check_numeric(words)
    if comma_mode == "decimal":
        return words
    if comma_mode == "auto":
        _check_commas_are_separators(rows)
    return [Cell(part, word.line_number) for word in words for part in word.text.split(",")]


def _check_commas_are_separators(rows: list[list[Cell]]) -> None:
    for row in rows:
        for word in row:
            may_be_decimal = len(row) > 1 or (len(rows) == 1 and is_likely_decimal(word.text))
            has_leading_zero = re.search(r",0\d", word.text)
            if has_leading_zero or (may_be_decimal and may_be_single_number(word.text)):
                raise create_comma_error(word)
