"""Detecting whether the commas between digits are decimal marks or separators."""

import re

from menobit.errors import MenobitError
from menobit.report.workbench.pasted.cells import COMMA_DECIMAL, Cell, is_index_sequence

COMMA_MODES = {"auto": "Detect", "decimal": "Decimal marks", "separator": "Separators"}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+)")
# No list of integers contains a negative zero, a leading zero or an exponent.
_NEVER_INTEGERS = re.compile(r"^-0,\d|,0\d|^[-+]?\d+,\d+[eE]")
_FRACTION = re.compile(r"0,\d\d")


def create_comma_error(word: Cell, interpretations: str = "one number or two") -> MenobitError:
    return word.create_error(
        f"could be {interpretations}. Set “Commas between digits”, or use decimal points and no "
        "thousands separators."
    )


def may_be_single_number(word: str) -> bool:
    return "," in word and bool(COMMA_DECIMAL.fullmatch(word) or _THOUSANDS.fullmatch(word))


def is_likely_decimal(word: str) -> bool:
    return bool(_NEVER_INTEGERS.search(word) or _FRACTION.match(word))


def detect_decimal_commas(
    words: list[Cell], *, has_semicolons: bool, has_quoted_commas: bool, has_csv_header: bool
) -> bool:
    """Return whether the commas in `words` are decimal marks, or raise if that is ambiguous.

    `has_csv_header` says that a line of comma-separated names precedes them.
    """
    comma_words = [word for word in words if "," in word.text]
    if not comma_words:
        return False
    is_delimited = has_semicolons or has_quoted_commas
    may_be_grouped = has_quoted_commas or not (has_semicolons or has_csv_header)
    if may_be_grouped and all(_THOUSANDS.fullmatch(word.text) for word in comma_words):
        interpretations = "a number with a thousands separator, a decimal or a list"
        raise create_comma_error(comma_words[0], interpretations)
    decimal = next((word for word in comma_words if is_likely_decimal(word.text)), None)
    if all(COMMA_DECIMAL.fullmatch(word.text) for word in words):
        if is_delimited or any(_NEVER_INTEGERS.search(word.text) for word in comma_words):
            return True
        if has_csv_header:
            return False
        if decimal or _has_decimal_layout(words):
            return True
        raise create_comma_error(comma_words[0])

    single_numbers = [word for word in comma_words if may_be_single_number(word.text)]
    if single_numbers and (
        is_delimited or len(comma_words) < len(words) or single_numbers == comma_words
    ):
        raise _create_mixed_marks_error(words, single_numbers[0])
    if decimal and "." not in decimal.text:
        if single_numbers and any("." in word.text for word in words):
            raise _create_mixed_marks_error(words, single_numbers[0])
        raise create_comma_error(decimal, "decimals or integers")
    return False


def _has_decimal_layout(words: list[Cell]) -> bool:
    """Whether `words` are laid out unlike a CSV file with two columns of integers."""
    if len({word.line_number for word in words}) < len(words):
        return True
    if any("," not in word.text for word in words):
        return True
    if any(word.text.endswith(",0") for word in words):
        return False
    integer_parts = [word.text.partition(",")[0] for word in words]
    return len(words) > 2 and "0" in integer_parts and not is_index_sequence(integer_parts)


def _create_mixed_marks_error(words: list[Cell], comma_word: Cell) -> MenobitError:
    """Name a word with the less frequent decimal mark."""
    point_words = [word for word in words if "." in word.text]
    comma_count = sum("," in word.text and "." not in word.text for word in words)
    if 0 < len(point_words) < comma_count:
        return point_words[0].create_error(
            "has a point, and most cells have a decimal comma. Use one decimal mark, and no "
            "thousands separators."
        )
    return create_comma_error(comma_word)
