"""Removal of local directory paths from the pages and records that people publish."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from menobit.paths import expand_path

type Record = dict[str, Any]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PLACEHOLDER = "[local path]"
_WORD_START = re.compile(r"""(?<![^\s("'])[^\s("']""")
_COMPONENT_END = re.compile(r"""/|[.,:;)"']*(?:\s|$)""")
_REST_OF_WORD = re.compile(r"""\S*?(?=[.,:;)"']*(?:\s|$))""")
_ANCHORED_PATH = re.compile(r"(?:~\w*|\.\.?)?/[^\s/]")


def redact_report(record: Record) -> Record:
    """Return a run's record with its paths relative to the directory that holds the output."""
    path, recipe_path = Path(record["path"]), Path(record["recipe_path"])
    name, is_recipe_inside = get_base_name(path), recipe_path.parent == path
    return record | {
        "path": name,
        "recipe_path": f"{name}/{recipe_path.name}" if is_recipe_inside else recipe_path.name,
        "usage": _redact_usage(record["usage"], str(path), name),
        "notes": [*map(_redact_note, record["notes"])],
        "model": redact_model_name(record["model"]),
    }


def get_base_name(path: str | Path) -> str:
    """Return the last component of `path`, even if that is given as `.` or `..`."""
    return Path(os.path.normpath(expand_path(path).absolute())).name


def redact_model_name(model: str) -> str:
    is_hub_name = _HUB_NAME.fullmatch(model) and not os.path.lexists(model)
    return model if is_hub_name else get_base_name(model)


def _redact_usage(usage: str, path: str, name: str) -> str:
    """Replace `path` with `name` in a Python call or a shell command.

    A file beside `path`, such as a projector, loses its directory too.
    """
    if f"({path!r}" in usage:
        return usage.replace(f"({path!r}", f"({name!r}")

    def redact_word(word: str) -> str:
        is_output = Path(word) == Path(path)
        if not is_output and not ("/" in word and Path(word).parent == Path(path).parent):
            return word
        base_name = name if is_output else Path(word).name
        return f"./{base_name}" if base_name.startswith("-") else base_name

    return shlex.join(map(redact_word, shlex.split(usage)))


def _redact_note(note: str) -> str:
    position = 0
    while word := _WORD_START.search(note, position):
        position = word.end()
        if end := _find_path_end(note, word.start()):
            note = note[: word.start()] + _PLACEHOLDER + note[end:]
            position = word.start() + len(_PLACEHOLDER)
    return note


def _find_path_end(text: str, start: int) -> int | None:
    """Return the end index of the path that starts at `text[start]`, if one does.

    It queries the file system, since a Hub name looks like a path and a path may contain spaces.
    """
    ends = [start] if _ANCHORED_PATH.match(text, start) else []
    for boundary in _COMPONENT_END.finditer(text, start):
        candidate = text[start : boundary.start()]
        if "/" in candidate.rstrip("/") and os.path.lexists(expand_path(candidate)):
            ends.append(boundary.start())
    rest = ends and _REST_OF_WORD.match(text, ends[-1])
    return rest.end() if rest else None
