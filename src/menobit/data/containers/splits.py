"""Selecting a data set's configuration and split."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from menobit.errors import MenobitError

_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
}
_SPLITS = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


class SplitRequest(NamedTuple):
    selectors: tuple[str, ...] = ()  # from NAME[:CONFIG][:SPLIT]
    is_evaluation: bool = False  # whether the default is a held-out split


def select_split(splits: Collection[str], request: SplitRequest, name: str) -> str:
    """Return the split that the last selector names, or the default one."""
    listed = ", ".join(map(str, splits))
    if request.selectors:
        requested = request.selectors[-1]
        for split in filter(splits.__contains__, (requested, _SPLITS.get(requested, ""))):
            return split
        raise MenobitError(f'{name} has no split "{requested}". Its splits are: {listed}.')
    if len(splits) == 1:
        return next(iter(splits))
    for kind in ("test", "validation", "train") if request.is_evaluation else ("train",):
        matches = [kind] if kind in splits else [s for s in splits if _find_keyword(s) == kind]
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    raise MenobitError(f"{name} has the splits {listed}. Name one, as in {name}:{min(splits)}.")


def infer_split(path: PurePosixPath) -> str | None:
    """Return the split that a file's relative path names, as in `data/train-00000-of-00002`."""
    if (shard := _SHARD_NAME.match(path.name)) and _find_keyword(shard[1]):
        return shard[1]
    return next(filter(None, map(_find_keyword, reversed(path.parts))), None)


def _find_keyword(name: str) -> str | None:
    return next((_SPLITS[w] for w in re.findall(r"[a-z]+", name.lower()) if w in _SPLITS), None)
