"""Fragments of pasted text with their line numbers, and the grammar of a number."""

import re
from typing import NamedTuple

from menobit.errors import MenobitError

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
COMMA_DECIMAL = re.compile(r"[-+]?\d+(,\d+)?(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
# Parentheses around one unsigned number: a negative, in accounting notation.
PARENTHESIZED = re.compile(r"\( *(\.?\d[\d.]*(?:,\d+)?(?:[eE][-+]?\d+)?) *\)")
# An unspaced comma between two numbers is left out, because it may be a decimal mark.
FIELD_SEPARATOR = re.compile(r"(?:;|(?<![\d.]),|,(?![-+]?\.?\d))[ \t]*|\t")
_MAX_QUOTE_LENGTH = 40


class Cell(NamedTuple):
    """A line, a field or a word. `line_number` starts at 1."""

    text: str
    line_number: int

    def create_error(self, cause: str) -> MenobitError:
        return MenobitError(f"Line {self.line_number}: {quote_text(self.text)} {cause}")


def quote_text(text: str) -> str:
    return f"“{text.strip()[:_MAX_QUOTE_LENGTH]}”"


def split_words(lines: list[Cell]) -> list[Cell]:
    """Split at whitespace and separators. An unspaced comma between numbers stays in its word."""
    return [
        Cell(word, line.line_number)
        for line in lines
        for word in FIELD_SEPARATOR.sub(" ", line.text).split()
    ]


def is_numeric(word: str) -> bool:
    """Whether `word` is a number, or several joined by commas."""
    return all(map(NUMBER.fullmatch, word.split(",")))


def check_numeric(words: list[Cell]) -> None:
    for word in words:
        if "..." in word.text or "…" in word.text:
            raise word.create_error("marks a truncated printout. Print it with .tolist().")
    for word in words:
        if PARENTHESIZED.fullmatch(word.text):
            raise word.create_error(
                "could be a negative number or an annotation. Use a minus sign, or delete it."
            )
        if not is_numeric(word.text):
            parts = word.text.split(",") if "." in word.text else [word.text]
            invalid = Cell(next(part for part in parts if not is_numeric(part)), word.line_number)
            raise invalid.create_error("is not a finite number. Correct it or delete it.")


def create_empty_cell_error(line_number: int, cell_number: int | None = None) -> MenobitError:
    position = f"Line {line_number}" + (f", cell {cell_number}" if cell_number else "")
    return MenobitError(
        f"{position}: an empty cell would shift the weights after it. Enter a number or delete it."
    )


def is_index_sequence(labels: list[str]) -> bool:
    """Whether `labels` are two or more consecutive integers from 0 or 1."""
    labels = [label.rstrip(".") for label in labels]
    indices = [*map(str, range(len(labels) + 1))]
    return len(labels) > 1 and labels in (indices[:-1], indices[1:])
