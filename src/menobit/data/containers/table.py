"""The form in which every container supplies its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_ROW_BYTES = 80_000_000  # each row is held in memory in full


@dataclass(frozen=True)
class Table:
    """Numbered rows. Skipping one is cheap, since only `decode_row` turns it into Python values."""

    name: str  # for error messages
    rows: Iterator[tuple[int, Any]]
    decode_row: Callable[[Any], Any] = lambda row: row
    unit: str = "row"  # what the numbers count
    is_document: bool = False  # if so, the rows are consecutive blocks of one plain text
    # For a stream that may be endless or remote: the fraction of the streaming limit to read.
    stream_share: float | None = None
