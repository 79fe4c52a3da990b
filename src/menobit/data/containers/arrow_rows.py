"""Reading Parquet and Arrow with pyarrow, one record batch at a time."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, repeat
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from menobit.data.containers.table import Table
from menobit.errors import MenobitError

_BATCH_BYTES = 4_000_000
_MAX_BATCH_ROWS = 4096
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's whole column


def open_parquet(file: IO[bytes], name: str) -> Table:
    def iterate_batches() -> Iterator[Any]:
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            row_count = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
            batch_size = max(1, min(row_count, _MAX_BATCH_ROWS))
            yield from parquet.iter_batches(batch_size, [index], use_threads=False)

    return open_batches(iterate_batches(), name)


def open_arrow(file: IO[bytes], name: str, is_stream: bool) -> Table:
    """Open the IPC stream format, which `save_to_disk` writes, or the file format (Feather)."""

    def iterate_batches() -> Iterator[Any]:
        if is_stream:
            yield from pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    return open_batches(iterate_batches(), name)


def open_data_frame(frame: Any, name: str) -> Table:
    """Open a table of Polars or pyarrow, through Arrow's stream protocol."""

    def iterate_batches() -> Iterator[Any]:
        yield from pa.RecordBatchReader.from_stream(frame)

    return open_batches(iterate_batches(), name)


def open_batches(batches: Iterable[Any], name: str) -> Table:
    def iterate_references() -> Iterator[Iterator[tuple[Any, int]]]:
        try:
            for batch in batches:
                yield zip(repeat(batch), range(len(batch)))
        except (pa.ArrowException, OSError, EOFError) as error:
            raise MenobitError(f"{name} cannot be read: {error}") from None

    return Table(name, enumerate(chain.from_iterable(iterate_references()), 1), _decode_row)


def _decode_row(reference: tuple[Any, int]) -> dict[str, Any]:
    batch, index = reference
    try:
        [row] = batch.slice(index, 1).to_pylist(maps_as_pydicts="lossy")
    except OverflowError as error:  # a timestamp that Python cannot represent
        raise ValueError(error) from None
    return _decode_json_fields(row, pa.struct(batch.schema))


@lru_cache(maxsize=1024)
def _has_json_fields(data_type: Any) -> bool:
    return "arrow.json" in str(data_type)


def _decode_json_fields(value: Any, data_type: Any) -> Any:
    """Decode Arrow's JSON type, in which `datasets` stores a field whose values differ in type."""
    if value is None or not _has_json_fields(data_type):
        return value
    if isinstance(data_type, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(data_type):
        return {f.name: _decode_json_fields(value[f.name], f.type) for f in data_type}
    if isinstance(value, list):
        return [_decode_json_fields(item, data_type.value_type) for item in value]
    return value
