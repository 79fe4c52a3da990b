"""Detecting structured and binary files by content, so that none is tokenized as plain text."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from menobit.data.containers.text import HEAD_LENGTH
from menobit.data.schemas import KNOWN_COLUMNS, normalize_column

PLAIN_TEXT_HINT = "To read the file as plain text, give it the suffix .md"

_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_MARKUP_SUFFIXES = (".md", ".markdown", ".rst", ".tex")
_BINARY_SUFFIXES = (".parquet", ".arrow", ".feather", ".zip")
TABLE_SUFFIXES = {*_JSON_SUFFIXES, *_DELIMITER_BY_SUFFIX, *_BINARY_SUFFIXES}
PROSE_SUFFIXES = {*_MARKUP_SUFFIXES, ".txt", ".text", ".raw", ""}
CODE_SUFFIXES = {
    *(".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".inc", ".s", ".asm", ".cs", ".go", ".rs", ".java"),
    *(".kt", ".scala", ".swift", ".py", ".pl", ".rb", ".php", ".lua", ".r", ".jl", ".sh", ".sql"),
    *(".js", ".jsx", ".ts", ".tsx", ".css", ".html"),
}
# Arrays of numbers, macros and assembly have a table's regularity. Code and markup quote JSON.
_PLAIN_SUFFIXES = {*CODE_SUFFIXES, *_MARKUP_SUFFIXES}

_EXPORT_HINT = "Export it as UTF-8 text or JSON lines"
_BINARY_SIGNATURES = {
    rb"(?s:.{257})ustar": "a tar archive. Extract it",
    rb"%PDF-": f"a PDF document. {_EXPORT_HINT}",
    rb"GGUF": "a GGUF file, such as a model or an importance matrix. Give the text itself",
}
# These can be valid UTF-8.
_TEXTUAL_SIGNATURES = {
    r"version https://git-lfs\.github\.com/spec/": "a Git LFS pointer. Run `git lfs pull`",
    r"\S*/annex/objects/\S+\s*\Z": "a git-annex pointer. Run `git annex get`",
    r"%PDF-\d\.\d *\n": f"a PDF document. {_EXPORT_HINT}",
    r"\{\\rtf\d": f"an RTF document. {_EXPORT_HINT}",
}
_CONTROL_CHARACTER = re.compile(r"[\x01-\x07\x0e-\x1a\x1c-\x1f]")
_MAX_CONTROL_SHARE = 0.05
_MAX_NUL_SHARE = 0.01  # UTF-16 and tar have many, and a fixed-width export a few

_JSON_START = re.compile(r"""[\s\[]*(\{\s*"[^"\n]*"\s*:|\[\s*"([^"\\\n]|\\.)*+("\s*[,\]]|\\?\Z))""")
_JSON_CONTINUATION = re.compile(r'\s*(\Z|\[?\s*[{"])')
# Single quotes are what printing a Python dict gives.
_RECORD_LINE = re.compile(r"""\[?\{\s*["'][^"']*["']\s*:.*\}\]?,?\s*""")

_DELIMITERS = ",\t;"
# A speaker's name, a list item's number or a bullet, which word processors follow with a tab.
_PARAGRAPH_LABEL = re.compile(r".*:|\(?\w[\d.]*[.)]|[-*•]")
_UNUSED_DELIMITER = "\x1f"  # for a table of one column, whose commas may be unquoted
MAX_TITLE_ROWS = 20
_MIN_TABLE_ROWS = 3
_MIN_REGULAR_SHARE = 0.8


def get_suffix(name: str) -> str:
    """Return the suffix of a file's content, in lower case: `.csv` for `a.CSV.gz`."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in _COMPRESSION_SUFFIXES else path.suffix


def has_file_suffix(name: str) -> bool:
    suffix = PurePath(name.lower()).suffix
    return bool(suffix) and suffix in {*TABLE_SUFFIXES, *PROSE_SUFFIXES, *_COMPRESSION_SUFFIXES}


def describe_binary_file(head: bytes) -> str:
    """Name the format of a file that is not UTF-8 text, and the remedy."""
    matches = (text for pattern, text in _BINARY_SIGNATURES.items() if re.match(pattern, head))
    return next(matches, "not UTF-8 text: it is binary, or in another encoding. Save it as UTF-8")


def describe_non_text(head: str, suffix: str) -> str | None:
    """Name the format of a UTF-8 file that is a pointer or a container, and the remedy."""
    if suffix in _BINARY_SUFFIXES and head and not _find_textual_signature(head):
        return f"text, although its suffix is {suffix}. Download it again, or rename it"
    if suffix in TABLE_SUFFIXES and head.lstrip().startswith("```"):
        return "wrapped in a Markdown code fence. Remove its first and last lines"
    if head.count("\0") > _MAX_NUL_SHARE * len(head) + 1:
        return describe_binary_file(head.encode())
    if len(_CONTROL_CHARACTER.findall(head)) > _MAX_CONTROL_SHARE * len(head):
        return f"binary data, with many control characters. {_EXPORT_HINT}"
    return _find_textual_signature(head)


def _find_textual_signature(head: str) -> str | None:
    matches = (name for pattern, name in _TEXTUAL_SIGNATURES.items() if re.match(pattern, head))
    return next(matches, None)


def is_json(head: str, suffix: str) -> bool:
    """Whether the file is meant as JSON or JSON lines, valid or not."""
    if suffix in _PLAIN_SUFFIXES:
        return False
    lines = [line for line in head.split("\n") if line.strip()]
    record_count = sum(bool(_RECORD_LINE.fullmatch(line)) for line in lines)
    if suffix in _JSON_SUFFIXES or 2 * record_count > len(lines):
        return True
    if not _JSON_START.match(head):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(head.lstrip())
    except ValueError, RecursionError:
        return True
    return bool(_JSON_CONTINUATION.match(head.lstrip(), end))  # prose may open with an example


def find_delimiter(head: str, suffix: str, requested_columns: Sequence[str]) -> str | None:
    """Return the delimiter of a CSV or TSV file, or None if it is not a table."""
    if suffix in _PLAIN_SUFFIXES:
        return None
    names = KNOWN_COLUMNS | {*map(normalize_column, requested_columns)}
    default = _DELIMITER_BY_SUFFIX.get(suffix)
    delimiters = (default, *_DELIMITERS, "|") if default else _DELIMITERS
    tables = {delimiter: _parse_rows(head, delimiter) for delimiter in dict.fromkeys(delimiters)}
    if default:
        # The first row that names a column is the header, even if it has only that column.
        for index in range(MAX_TITLE_ROWS):
            for delimiter, rows in tables.items():
                header = [cell for row in rows[index : index + 1] for cell in row]
                if _has_column(header, names):
                    return delimiter if len(header) > 1 else _UNUSED_DELIMITER
        regular = (d for d in tables if _has_header_width(tables[d], head))
        return next(regular, default)
    for delimiter, rows in tables.items():
        if len(rows) > 1 and _is_header(rows[0], names) and _has_header_width(rows, head):
            return delimiter
    return next((delimiter for delimiter, rows in tables.items() if _is_regular(rows)), None)


def _has_column(row: list[str], names: frozenset[str]) -> bool:
    return any(normalize_column(cell.strip(' "')) in names for cell in row)


def _is_header(row: list[str], names: frozenset[str]) -> bool:
    """Whether `row` has one of `names`, and is not a sentence."""
    is_sentence = any(cell.startswith(" ") for cell in row) and any(
        len(cell.split()) > 1 or cell.endswith(".") for cell in row
    )
    return _has_column(row, names) and not is_sentence


def _has_header_width(rows: list[list[str]], head: str) -> bool:
    """Whether the first row has several cells, and most of the others as many."""
    if not rows or len(rows[0]) < 2:
        return False
    complete = rows[:-1] if len(head) == HEAD_LENGTH else rows
    return sum(len(row) == len(rows[0]) for row in complete) >= _MIN_REGULAR_SHARE * len(complete)


def _parse_rows(head: str, delimiter: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(io.StringIO(head), delimiter=delimiter) if any(row)]
    except csv.Error:
        return []


def _is_regular(rows: list[list[str]]) -> bool:
    """Whether most `rows` have one width, excluding those that are delimited as prose is."""
    # In prose a delimiter ends or indents a line, follows a label or precedes a space.
    widths = Counter(
        len(row)
        for row in rows
        if row[0].strip() and any(row[1:]) and not any(cell.startswith(" ") for cell in row)
        if not _PARAGRAPH_LABEL.fullmatch(row[0])
    )
    regular_count = max(widths.values(), default=0)
    return regular_count >= max(_MIN_TABLE_ROWS, _MIN_REGULAR_SHARE * len(rows))
