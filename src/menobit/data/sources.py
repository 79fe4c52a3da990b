"""Parsing the text that a user gives, in any form, into sources of rows."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from menobit.data.containers import detection, directories
from menobit.data.containers.files import open_file
from menobit.data.containers.hub import open_hub_dataset
from menobit.data.containers.objects import is_dataset, is_table, open_object, unwrap_rows
from menobit.data.containers.splits import SplitRequest, select_split
from menobit.data.containers.table import Table
from menobit.data.locations import HUB_PREFIX, Location, resembles_location, split_selectors
from menobit.data.messages import has_standard_role
from menobit.errors import MenobitError
from menobit.paths import expand_path

type TextInput = str | os.PathLike[str] | Iterable[Any]
type Columns = str | Sequence[str] | None

_HUB_NAME = re.compile(r"(?a)(\w[\w.-]*)/\w[\w.-]*")
_EXAMINED_ITEM_COUNT = 1000


@dataclass(frozen=True, eq=False)
class TextSource:
    """A file, directory, hub data set or Python object. Nothing is read until it is opened."""

    name: str  # for error messages only, since it may be private
    open_tables: Callable[[], Iterator[Table]]
    columns: tuple[str, ...] = ()  # from --column
    files: Sequence[Path] = ()
    needs_columns: bool = True  # whether each of `columns` must be in one of the option's sources
    subsamples: dict[Any, Any] = field(default_factory=dict)  # a cache, by sampling parameters

    def __str__(self) -> str:
        return self.name


def parse_text_sources(
    value: TextInput | None, option: str, column: Columns = None, is_evaluation: bool = False
) -> list[TextSource]:
    """Return the sources that the `value` of `option` names or holds, or none for None.

    `value` is a location, a collection of rows, or a list of locations and data sets. A list of
    sources is returned unchanged. `is_evaluation` selects a held-out split by default.
    """
    columns = tuple(dict.fromkeys([column] if isinstance(column, str) else column or ()))
    if value is None:
        if columns:
            raise MenobitError(f"--column selects a column of {option}, which was not given.")
        return []
    request = SplitRequest(is_evaluation=is_evaluation)
    sources = [
        _create_source(item, option, columns, request) for item in _list_items(value, option)
    ]
    seen_paths: set[str] = set()
    for source in sources:
        if repeated := [path for path in source.files if os.path.realpath(path) in seen_paths]:
            raise MenobitError(f"{option} names the file {repeated[0]} more than once.")
        seen_paths.update(map(os.path.realpath, source.files))
    return sources


def list_source_files(sources: Iterable[TextSource]) -> list[Path]:
    return [path for source in sources for path in source.files]


def _list_items(value: Any, option: str) -> list[Any]:
    """Return the items of a list of locations and data sets, or else `value` as the one item."""
    if isinstance(value, str | os.PathLike | Mapping | TextSource) or is_table(value):
        return [value]
    if isinstance(value, bytes) or not (
        isinstance(value, Iterable) or hasattr(value, "__getitem__")
    ):
        raise MenobitError(f"{option} must be a path, a data set or a list, not {value!r:.60}.")
    if isinstance(value, Set):  # its order would differ between runs
        value = sorted(value, key=str)
    if isinstance(value, Iterator):
        value, examined = tee(value)
    else:
        examined = value
    first_items = [*islice(examined, _EXAMINED_ITEM_COUNT)]
    if not first_items:
        raise MenobitError(f"{option} is an empty list. Give at least one file or sample, or None.")
    if any(isinstance(x, os.PathLike | Location | TextSource) or is_table(x) for x in first_items):
        return [*value]
    # The columns of data frames and data sets hold only text.
    may_name_files = isinstance(value, list | tuple | Iterator)
    if may_name_files and 2 * sum(map(resembles_location, first_items)) >= len(first_items):
        return [*islice(value, _EXAMINED_ITEM_COUNT)]
    is_one_chat = isinstance(value, list | tuple) and all(map(has_standard_role, first_items))
    return [[value] if is_one_chat else value]


def _create_source(
    item: Any, option: str, columns: tuple[str, ...], request: SplitRequest
) -> TextSource:
    if isinstance(item, TextSource):
        return item
    if isinstance(item, str | os.PathLike):
        return _resolve_location(item, option, columns, request)
    name = f"`{option.strip('-`')}`"
    if is_dataset(item, "DatasetDict", "IterableDatasetDict"):
        item = item[select_split([*map(str, item)], request, name)]
    elif isinstance(item, Mapping):
        item = unwrap_rows(item)
    elif not (isinstance(item, Iterable) or hasattr(item, "__getitem__")):
        raise MenobitError(f"{name} mixes locations with {item!r:.60}.")

    def open_tables() -> Iterator[Table]:
        # A copy of a `tee` replays the rows that were already read.
        return open_object(copy.copy(item) if isinstance(item, Iterator) else item, name)

    if isinstance(item, Iterator):
        [item] = tee(item, 1)
    return TextSource(name, open_tables, columns)


def _resolve_location(
    location: str | os.PathLike[str], option: str, columns: tuple[str, ...], request: SplitRequest
) -> TextSource:
    text = os.fspath(location)
    if not text.strip():
        raise MenobitError(f"{option} is empty.")
    name, selectors = (text, ()) if _exists(text) else split_selectors(text)
    path, selecting_request = expand_path(name), request._replace(selectors=selectors)
    if os.path.isdir(path):  # noqa: PTH112
        files = directories.list_directory_files(path, selecting_request)
    elif _exists(text):
        files = [path]
    elif isinstance(location, str) and _is_hub_name(name):
        name = name.removeprefix(HUB_PREFIX)
        return TextSource(name, lambda: open_hub_dataset(name, selecting_request), columns)
    elif not (files := _match_files(text)):
        raise MenobitError(_describe_missing(location))
    sizes = [file.stat().st_size for file in files if file.is_file()]
    directories.check_total_bytes(sum(sizes), text)

    def open_tables() -> Iterator[Table]:
        return chain.from_iterable(open_file(file, columns, request) for file in files)

    return TextSource(str(expand_path(text)), open_tables, columns, files)


def _exists(text: str) -> bool:
    return os.path.lexists(expand_path(text))


def _is_hub_name(name: str) -> bool:
    """Whether `name` is `OWNER/NAME`, and has no sign of being a mistyped local path."""
    if name.startswith(HUB_PREFIX):
        return bool(_HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX)))
    match = _HUB_NAME.fullmatch(name)
    return match is not None and not _exists(match[1]) and not detection.has_file_suffix(name)


def _match_files(pattern: str) -> list[Path]:
    if not re.search(r"[*?\[]", pattern):
        return []
    matches = map(Path, glob.iglob(str(expand_path(pattern)), recursive=True))  # noqa: PTH207
    return directories.sort_paths(filter(Path.is_file, matches))


def _describe_missing(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    message = f"{text[:300]} cannot be read: No such file or directory."
    if re.match(r"\w+://", text):
        return f"{message} Download it, or name a hub data set as OWNER/NAME."
    if isinstance(location, str) and not detection.has_file_suffix(text):
        message += f" A hub data set is OWNER/NAME, or {HUB_PREFIX}OWNER/NAME."
    if type(location) is str:
        message += ' To pass the text itself, write [{"text": ...}].'
    return message
