"""Undoing what containers do to a row's values, so that all of them give the same samples."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any

_NULL_CELLS = ("null", "none", "nan", "na", "n/a", "<na>")
# The order of OpenAI's tool definitions and calls. Other keys follow in alphabetical order.
_LEADING_KEYS = ("id", "type", "function", "name", "description", "parameters", "properties")
_KEY_RANKS = {key: rank for rank, key in enumerate(_LEADING_KEYS)}
_MAX_LITERAL_LENGTH = 1_000_000  # Python's parser needs about 100 bytes for each character
# pandas writes a nested cell as a NumPy array's repr, which has no commas at the top level.
_REPR_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<gap>(?<=[})])\s+(?=[{a]))"""
    r"|array(?=\()|,\s*dtype=\w+"
)


def is_missing(value: Any) -> bool:
    """Whether `value` is null, NaN, blank or an empty collection."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def decode_cell(value: Any) -> Any:
    """Decode a structure that is stored as a string of JSON or Python. Return others unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text.startswith(("[", "{")):
        return None if not text or text[:5].lower() in _NULL_CELLS else value
    with suppress(ValueError):
        return json.loads(text, strict=False)
    if len(text) <= _MAX_LITERAL_LENGTH:
        literal = _REPR_TOKEN.sub(lambda match: match["string"] or "," * bool(match["gap"]), text)
        errors = ValueError, SyntaxError, TypeError, MemoryError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
    return value


def canonicalize_json(value: Any) -> Any:
    """Return `value` as JSON types, with no null fields and with its keys in a fixed order.

    Arrow gives all of a column's objects the same fields in the same order, and all of a field's
    numbers one type. It also infers timestamps from strings.
    """
    match value:
        case str():
            return normalize_text(value)
        case None | int():
            return value
        case Mapping():
            keys = sorted(value, key=lambda key: (_KEY_RANKS.get(key, len(_KEY_RANKS)), str(key)))
            return {key: canonicalize_json(value[key]) for key in keys if value[key] is not None}
        case list() | tuple():
            return [*map(canonicalize_json, value)]
        case float() | Decimal():
            return int(number) if (number := float(value)).is_integer() else number
        case datetime():
            return (value.date() if value.time() == time() else value).isoformat()
    return str(value)


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with Unix line endings, and with "?" for each lone surrogate."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def format_text(value: Any) -> str:
    """Return a cell as text, without padding on both sides. Other types become JSON."""
    if isinstance(value, bytes):  # some Parquet writers do not mark strings as such
        value = value.decode()
    if not isinstance(value, str):
        value = canonicalize_json(value)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return normalize_text(value.strip(" ") if value[:1] == value[-1:] == " " else value)


def parse_field[T](record: dict[str, Any], key: str, expected_type: type[T]) -> T:
    """Read `key`, which a table stores as a JSON string, or as null if it is absent."""
    value = decode_cell(record.get(key))
    if is_missing(value):
        return expected_type()
    if not isinstance(value, expected_type):
        raise ValueError(f'"{key}" must be a JSON {"array" if expected_type is list else "object"}')
    return value


def parse_objects(record: dict[str, Any], key: str) -> list[Any]:
    """Read a list of JSON objects, or one object by itself."""
    if not (value := decode_cell(record.get(key))):
        return []
    if isinstance(value, dict):
        return [value]
    return [*map(decode_cell, parse_field({key: value}, key, list))]
