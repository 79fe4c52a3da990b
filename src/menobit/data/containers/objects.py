"""Reading rows from Python objects: collections, iterators, data frames and `datasets` types."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from menobit.data.containers.table import Table
from menobit.data.schemas import KNOWN_COLUMNS, decode_messages, normalize_column
lazy from menobit.data.containers import arrow_rows

_BATCH_ROWS = 256
_MAX_STREAM_COUNT = 8


def is_dataset(value: Any, *class_names: str) -> bool:
    """Whether `value` is of one of these classes of `datasets`, without importing that."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(
        value, (*(getattr(datasets, n) for n in class_names),)
    )


def is_table(value: Any) -> bool:
    return _is_data_frame(value) or is_dataset(value, "Dataset", "IterableDataset")


def open_object(rows: Iterable[Any], name: str) -> Iterator[Table]:
    dataset: Any = rows
    if is_dataset(rows, "Dataset") and dataset.format["type"] != "custom":
        yield arrow_rows.open_batches(dataset.with_format("arrow").iter(_BATCH_ROWS), name)
    elif is_dataset(rows, "IterableDataset"):
        # Shards are often sorted by topic or date, so the limit is spread over several.
        count = min(dataset.num_shards, _MAX_STREAM_COUNT)
        dataset = dataset.with_format(None)
        dataset = dataset.decode(False) if dataset.features else dataset  # for images and audio
        for index in range(count):
            shard = dataset.shard(count, index, contiguous=True) if count > 1 else dataset
            yield Table(name, enumerate(shard, 1), _convert_arrays, stream_share=1 / count)
    elif _is_data_frame(rows) and not hasattr(rows, "iloc"):
        yield arrow_rows.open_data_frame(rows, name)
    else:
        stream_share = None if isinstance(rows, Sized) else 1
        rows = _iterate_pandas_rows(rows) if _is_data_frame(rows) else rows
        yield Table(name, enumerate(rows, 1), _convert_arrays, stream_share=stream_share)


def _iterate_pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """Arrow cannot convert a pandas column whose values differ in type."""
    for start in range(0, len(frame), _BATCH_ROWS):
        yield from frame.iloc[start : start + _BATCH_ROWS].to_dict("records")


def _convert_arrays(value: Any) -> Any:
    """Replace NumPy's and Arrow's values, which pandas and `datasets` put in rows, by Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "as_py"):
        value = value.as_py()
    if isinstance(value, Mapping):
        return {key: _convert_arrays(item) for key, item in value.items()}
    return [*map(_convert_arrays, value)] if isinstance(value, list | tuple) else value


def unwrap_rows(value: Mapping[str, Any]) -> list[Any]:
    """Return the rows of a mapping that holds a whole table, or else the mapping as one row."""
    values = [*value.values()]
    match value:
        case {"columns": list(columns), "data": [list(), *_] as rows}:  # pandas' "split"
            return [dict(zip(columns, row, strict=False)) for row in rows]
    if values and all(isinstance(item, dict) for item in values):
        if not all(key.isdigit() for item in values for key in map(str, islice(item, 1))):
            return values  # rows by id
        return [{name: value[name].get(key) for name in value} for key in values[0]]  # pandas
    lists = [item for item in values if isinstance(item, list) and item]
    if any(map(decode_messages, lists)):
        return [value]
    is_known = not KNOWN_COLUMNS.isdisjoint(map(normalize_column, value))
    if len(lists) == 1 and isinstance(lists[0][0], dict) and not (is_known and len(values) > 1):
        return lists[0]
    if values and len(lists) == len(values) and len({*map(len, lists)}) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    return [value]


def _is_data_frame(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") and hasattr(value, "columns")
