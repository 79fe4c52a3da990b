"""Distinguishing a title above the numbers from a first cell with a missing value."""

import re
from itertools import pairwise

from menobit.errors import MenobitError
from menobit.report.workbench.pasted.cells import (
    FIELD_SEPARATOR,
    Cell,
    check_numeric,
    is_numeric,
    split_words,
)

_MONTH = "(jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
# What spreadsheets, data frames and people put in place of a number.
_MISSING_VALUE = re.compile(
    r"[-+<]?(nan|na|inf|infinity)>?|n[./] ?[adv]\.?|k\. ?a\.?|n\.?d\.?|null|none|nil|missing|tbd"
    r"|undefined|unknown|empty|blank|no data|not available|true|false|wahr|falsch"
    r"|(err|error|fehler)(:.*)?|loading\.\.\.|#\S+[!?]|=[a-z].*|o[.,]\d+"
    rf"|\d\d?[-. ]+{_MONTH}|{_MONTH}[-. ]+\d\d",  # a number that was converted to a date
    re.IGNORECASE,
)
_COMMENT = re.compile(r"#+ +\S")
_TEXT = re.compile(r"^[^\W\d_]|(?<![\w.,])[^\W\d_]{3}")
# A bit width or an ordinal, as in "2.5 bit weights" and "1. Layer".
_TITLE_NUMBER = re.compile(r"\d+[.,]\d+ (bits?|bpw)\b|^\d+\. (?=[^\W\d_]{3})", re.IGNORECASE)
_SIGNED_OR_FRACTION = re.compile(r"[-+]|0?[.,]\d")


def is_title(line: str) -> bool:
    """Whether `line` is a comment, or text in which no number looks like a weight."""
    if _COMMENT.match(line.lstrip()):
        return True
    fields = _split_fields(_TITLE_NUMBER.sub(r"\1 ", line))
    if not fields or not _TEXT.search(" ".join(fields)):
        return False
    return not any(_is_missing_value(field) or _contains_weight(field.split()) for field in fields)


def check_no_ambiguous_title(line: Cell) -> None:
    """Reject a first line that has both text and a possible weight, and say how to mark a title."""
    fields = _split_fields(line.text)
    if _TEXT.search(" ".join(fields)) and not any(map(_is_missing_value, fields)):
        try:
            check_numeric(split_words([line]))
        except MenobitError as error:
            raise MenobitError(f"{error} If the line is a title, start it with “# ”.") from None


def is_heading(title: str) -> bool:
    """Whether `title` is a comment or an introduction, and so no cell of a spreadsheet."""
    return bool(_COMMENT.match(title.lstrip())) or title.rstrip().endswith(":")


def _split_fields(line: str) -> list[str]:
    line = re.sub(r"""["'\[\](){}]""", " ", line)
    return [field.strip() for field in FIELD_SEPARATOR.split(line) if field.strip()]


def _is_missing_value(field: str) -> bool:
    words = field.split()
    # Spreadsheets translate their error values, but all are upper case: #DIV/0!, #WERT!, #Н/Д.
    is_error_value = words[0].startswith("#") and words[0] == words[0].upper()
    is_missing = _MISSING_VALUE.fullmatch(field) or all(map(_MISSING_VALUE.fullmatch, words))
    return is_error_value or bool(is_missing)


def _contains_weight(words: list[str]) -> bool:
    """The numbers of "Layer 3 head 2" and "Llama 3.2" are not weights; that of "w = 1.5" is."""
    if is_numeric(words[0]) and not (words[0].isdigit() and words[1:]):
        return True
    return any(
        is_numeric(previous)
        or _SIGNED_OR_FRACTION.match(word)
        or _MISSING_VALUE.fullmatch(previous)
        or re.fullmatch(r"[a-zA-Z=]", previous)
        or (previous.endswith((":", "=")) and not word.isdigit())
        for previous, word in pairwise(words)
        if is_numeric(word)
    )
