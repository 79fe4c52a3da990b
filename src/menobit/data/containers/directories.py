"""Selecting the data files of a directory or an archive, which may be a data set's repository."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

lazy import yaml

from menobit.data.containers.detection import (
    CODE_SUFFIXES,
    PROSE_SUFFIXES,
    TABLE_SUFFIXES,
    get_suffix,
)
from menobit.data.containers.splits import SplitRequest, infer_split, select_split
from menobit.errors import MenobitError

MAX_BYTES = 20_000_000_000  # in the files of one source
_MAX_FILE_COUNT = 100_000
_MAX_CARD_CHARACTERS = 5_000_000
_IGNORED_DIRECTORY = re.compile(r"\..*|__\w+__?|__MACOSX|node_modules|.*menobit-work")
# A repository's documents, what `datasets` stores beside the data, and menobit's own outputs.
_METADATA_FILE = re.compile(
    r"\..*|requirements\.txt|(readme|licen[cs]e|copying|notice|citation|changelog)"
    r"(?![-_].*\.(jsonl|ndjson|[ct]sv|parquet|arrow))([-_.].*)?"
    r"|(dataset_infos?|dataset_dict|state|stats|config|metadata|croissant)\.json"
    r"|cache-.*\.arrow|.*\.(recipe\.json|report\.json|report\.html|gguf|readme\.md)",
    re.IGNORECASE,
)
_logger = logging.getLogger(__name__)

type _Sizes = Mapping[PurePosixPath, int]


def list_directory_files(directory: Path, request: SplitRequest) -> list[Path]:
    """Return the data files of one configuration and split, in the order of their names."""
    name, sizes = str(directory), _read_sizes(directory)
    if configs := _read_configs(directory / "README.md"):
        config, request = _select_config(configs, request, name)
        if splits := _match_data_files(config, sizes):
            sizes = {path: sizes[path] for path in splits[select_split(splits, request, name)]}
            return [directory / path for path in select_files(sizes, name, None)]
        patterns = _as_list(config.get("data_files") or f"{config.get('data_dir', '.')}/**")
        sizes = {path: sizes[path] for path in _match_patterns(patterns, sizes)}
    elif (directory / "dataset_dict.json").is_file():
        split = select_split(sorted({p.parts[0] for p in sizes if p.parent.name}), request, name)
        return list_directory_files(directory / split, SplitRequest())
    elif request.selectors and (subdirectory := directory / request.selectors[0]).is_dir():
        return list_directory_files(subdirectory, request._replace(selectors=request.selectors[1:]))
    if len(request.selectors) > 1:
        raise MenobitError(f'{name} has no configuration "{request.selectors[0]}".')
    return [directory / path for path in select_files(sizes, name, request)]


def select_files(sizes: _Sizes, name: str, request: SplitRequest | None) -> list[PurePosixPath]:
    """Return the files that hold text, and given `request`, only those of one split."""
    paths = [
        path
        for path in sizes
        if not _METADATA_FILE.fullmatch(path.name)
        if not any(map(_IGNORED_DIRECTORY.fullmatch, path.parent.parts))
    ]

    def filter_suffixes(suffixes: Iterable[str]) -> list[PurePosixPath]:
        return [path for path in paths if get_suffix(path.name) in suffixes]

    def count_bytes(selected: Iterable[PurePosixPath]) -> int:
        return sum(sizes[path] for path in selected)

    # A data set has scripts, and source code has JSON files, that are not samples of it.
    tables, code, prose = map(filter_suffixes, (TABLE_SUFFIXES, CODE_SUFFIXES, PROSE_SUFFIXES))
    is_code = count_bytes(code) > count_bytes(tables + filter_suffixes([".txt"]))
    selected = prose + (code if is_code else tables)
    if not selected:
        raise MenobitError(f"{name} has no text, JSON, CSV, Parquet or Arrow files.")
    if skipped := sorted({*paths} - {*selected}):
        _logger.warning("%s: skipped %d files, such as %r", name, len(skipped), str(skipped[0]))
    if request is not None and not is_code:
        splits: dict[str, list[PurePosixPath]] = {}
        for path in sorted(selected):
            if split := infer_split(path):
                splits.setdefault(split, []).append(path)
        is_split = 2 * sum(map(count_bytes, splits.values())) > count_bytes(selected)
        if request.selectors or (is_split and len(splits) > 1):
            selected = splits[select_split(splits, request, name)]
    check_total_bytes(count_bytes(selected), name)
    return sort_paths(selected)


def check_total_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise MenobitError(
            f"{name} has {size:,} bytes of data, and the limit is {MAX_BYTES:,}. Give a part of "
            "it, as with a pattern such as 'data/train-0000*'."
        )


def sort_paths[P: (Path, PurePosixPath)](paths: Iterable[P]) -> list[P]:
    """Sort by name, with numbers in numeric order."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(20), str(path)))


def _read_sizes(directory: Path) -> _Sizes:
    def report_error(error: OSError) -> None:
        raise MenobitError(f"{error.filename} cannot be read: {error.strerror}.")

    sizes = {}
    for parent, subdirectories, names in directory.walk(on_error=report_error):
        subdirectories[:] = [n for n in subdirectories if not _IGNORED_DIRECTORY.fullmatch(n)]
        for path in filter(Path.is_file, map(parent.joinpath, names)):
            sizes[PurePosixPath(path.relative_to(directory).as_posix())] = path.stat().st_size
        if len(sizes) > _MAX_FILE_COUNT:
            raise MenobitError(f"{directory} has over {_MAX_FILE_COUNT:,} files.")
    return sizes


def _read_configs(card_path: Path) -> dict[str, dict[str, Any]]:
    """Return the `configs` of a data set card's YAML header, by name."""
    if not card_path.is_file():
        return {}
    with card_path.open(encoding="utf-8-sig", errors="replace") as file:
        header = re.match(r"\s*---\n(.*?)\n---", file.read(_MAX_CARD_CHARACTERS), re.DOTALL)
    if not header or "configs:" not in header[1]:
        return {}
    try:
        metadata = yaml.safe_load(header[1])
    except (yaml.YAMLError, RecursionError) as error:
        raise MenobitError(f"{card_path} has an invalid YAML header: {error}") from None
    configs = _as_list(metadata.get("configs")) if isinstance(metadata, dict) else []
    return {str(c.get("config_name", "default")): c for c in configs if isinstance(c, dict)}


def _select_config(
    configs: dict[str, dict[str, Any]], request: SplitRequest, name: str
) -> tuple[dict[str, Any], SplitRequest]:
    """Return the configuration, and the request without its selector."""
    selectors = request.selectors
    if selectors and selectors[0] in configs:
        return configs[selectors[0]], request._replace(selectors=selectors[1:])
    defaults = [c for key, c in configs.items() if key == "default" or c.get("default")]
    if len(selectors) < 2 and (defaults or len(configs) == 1):
        return (defaults or [*configs.values()])[0], request
    raise MenobitError(
        f"{name} has the configurations {', '.join(configs)}. Name one, as in "
        f"{name}:{next(iter(configs))}."
    )


def _match_data_files(config: dict[str, Any], sizes: _Sizes) -> dict[str, list[PurePosixPath]]:
    """Return the files of each split that `config` lists."""
    directory = PurePosixPath(str(config.get("data_dir", "")))
    return {
        str(entry.get("split")): _match_patterns(
            [directory / str(pattern) for pattern in _as_list(entry.get("path"))], sizes
        )
        for entry in _as_list(config.get("data_files"))
        if isinstance(entry, dict)
    }


def _match_patterns(patterns: list[Any], sizes: _Sizes) -> list[PurePosixPath]:
    """Match against the directory's own files, so that a card cannot name any other."""
    return [path for path in sizes if any(path.full_match(str(pattern)) for pattern in patterns)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
