"""One pass over a source's rows, which parses all of a small source and a part of a large one."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain, islice
from typing import Any, NamedTuple, NoReturn

from menobit.data.columns import COLUMN_OPTION, RowParser, format_columns
from menobit.data.containers.table import Table
from menobit.data.containers.text import HEAD_LENGTH
from menobit.data.samples import Sample, count_characters
from menobit.data.sources import TextSource
from menobit.errors import MenobitError

# Within these, every row is parsed. Empty rows do not count, so they do not change the sample.
_EXHAUSTIVE_ROWS, _EXHAUSTIVE_CHARACTERS = 20_000, 20_000_000
_STREAM_ROWS, _STREAM_CHARACTERS = 200_000, 16_000_000  # read from a stream
_MAX_CHARACTERS = 100_000_000_000  # after decompression
_EXAMINED_ROWS, _EXAMINED_CHARACTERS = 100, 2_000_000  # from which columns are inferred
_CAUSES: dict[type[Exception], str] = {
    RecursionError: "the row is nested too deeply",
    UnicodeDecodeError: "the row is not UTF-8. Save the file as UTF-8",
}


class ScannedSample(NamedTuple):
    sample: Sample
    length: int
    sample_index: int  # the blocks of one document share it
    is_document: bool
    probability: float  # with which the row was parsed


class Scan:
    """Iterates over the non-empty samples. Which rows it skips depends only on the samples."""

    def __init__(self, source: TextSource, block_length: int = HEAD_LENGTH) -> None:
        self.source = source
        self.sample_count = 0
        self.empty_count = self.character_count = 0.0  # estimates, unless `is_exhaustive`
        self.is_exhaustive = True
        self.is_truncated = False  # whether a stream was left unfinished
        self.found_columns: set[str] = set()
        self.column_names: dict[str, None] = {}
        self._block_count = math.ceil(block_length / HEAD_LENGTH)
        self._parsed_count = self._skip_count = 0
        self._probability, self._random = 1.0, random.Random(0)

    def iterate_samples(
        self, get_probability: Callable[[], float], is_only_source: bool
    ) -> Iterator[ScannedSample]:
        """`get_probability` returns the fraction of the following rows that the caller needs."""
        for table in self.source.open_tables():
            rows, parser = self._open_rows(table)
            if is_only_source and len(self.source.files) <= 1 and self.column_names:
                check_columns_found([self])
            for sample in self._scan_table(table, rows, parser):
                yield sample
                self._schedule_next_row(get_probability)
        if is_only_source:
            check_columns_found([self])
        if not self._parsed_count:
            columns = f" Its columns are {format_columns([*self.column_names])}."
            raise MenobitError(
                f"{self.source} has no text in it.{columns * bool(self.column_names)}"
            )

    def _open_rows(self, table: Table) -> tuple[Iterator[tuple[int, Any]], RowParser | None]:
        if table.is_document:
            self.sample_count += 1
            groups = batched((block for _, block in table.rows), self._block_count, strict=False)
            return enumerate(map("".join, groups)), None
        examined, decoded, length = [], [], 0
        for number, raw in islice(table.rows, _EXAMINED_ROWS):
            examined.append((number, raw))
            try:
                decoded.append(table.decode_row(raw))
                length += len(str(decoded[-1]))
            except (ValueError, RecursionError) as error:
                _raise_row_error(table, number, error)
            if length > _EXAMINED_CHARACTERS:
                break
        parser = RowParser(decoded, self.source.columns)
        self.found_columns.update(parser.selected_columns)
        self.column_names |= dict.fromkeys(parser.column_names)
        return chain(examined, table.rows), parser

    def _scan_table(
        self, table: Table, rows: Iterator[tuple[int, Any]], parser: RowParser | None
    ) -> Iterator[ScannedSample]:
        row_limit = character_limit = math.inf
        if table.stream_share is not None:
            row_limit = self.sample_count + table.stream_share * _STREAM_ROWS
            character_limit = self.character_count + table.stream_share * _STREAM_CHARACTERS
        is_row, has_text = parser is not None, False
        for number, raw in rows:
            if self.sample_count >= row_limit or self.character_count >= character_limit:
                self.is_truncated = True
                break
            self.sample_count += is_row
            if self._skip_count:
                self._skip_count -= 1
                continue
            try:
                row = table.decode_row(raw)
                sample = parser.parse_row(row) if parser else row
                length = count_characters(sample)
            except (ValueError, RecursionError) as error:
                _raise_row_error(table, number, error)
            has_text = has_text or length > 0
            if length or (has_text and not is_row):
                self._parsed_count += 1
                self.character_count += length / self._probability
                yield ScannedSample(
                    sample, length, self.sample_count, not is_row, self._probability
                )
            elif is_row:
                self.empty_count += 1 / self._probability
                self._skip_count = self._draw_skip_count()
        self.empty_count += not is_row and not has_text and self.is_exhaustive

    def _schedule_next_row(self, get_probability: Callable[[], float]) -> None:
        if self.character_count > _MAX_CHARACTERS:
            raise MenobitError(f"{self.source} has over {_MAX_CHARACTERS:,} characters.")
        if self._parsed_count >= _EXHAUSTIVE_ROWS or self.character_count >= _EXHAUSTIVE_CHARACTERS:
            self._probability = min(1.0, get_probability())
            self._skip_count = self._draw_skip_count()

    def _draw_skip_count(self) -> int:
        """A fixed count would miss one of two kinds of row that alternate."""
        if self._probability == 1:
            return 0
        self.is_exhaustive = False
        mean = 1 / self._probability - 1
        return int(mean * self._random.uniform(0.5, 1.5) + self._random.random())


def check_columns_found(scans: Sequence[Scan]) -> None:
    """Refuse a name of --column that none of the sources has."""
    found = {name for scan in scans for name in scan.found_columns}
    required = [name for scan in scans if scan.source.needs_columns for name in scan.source.columns]
    if missing := [name for name in required if name not in found]:
        names = [*dict.fromkeys(name for scan in scans for name in scan.column_names)]
        detail = f"The columns are {format_columns(names)}" if names else "It is plain text"
        raise MenobitError(
            f'{COLUMN_OPTION} names "{missing[0]}", which is not in '
            f"{' or '.join(str(scan.source) for scan in scans[:3])}. {detail}."
        )


def _raise_row_error(table: Table, number: int, error: Exception) -> NoReturn:
    cause = _CAUSES.get(type(error), error)
    raise MenobitError(f"{table.name}, {table.unit} {number}: {cause}.") from None
