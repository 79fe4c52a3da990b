"""Reading JSON files as text editors save them: with a byte-order mark, or a trailing comma."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

_MAX_TRAILING_COMMAS = 100


def repair_json(content: bytes) -> bytes:
    """Return strict UTF-8 JSON. Any other syntax error raises ValueError, with its position."""
    text = content.decode(json.detect_encoding(content))
    for _ in range(_MAX_TRAILING_COMMAS):
        try:
            json.loads(text)
            return text.encode()
        except json.JSONDecodeError as error:
            if not error.msg.startswith("Illegal trailing comma"):
                raise
            text = f"{text[: error.pos]} {text[error.pos + 1 :]}"
    raise ValueError(f"it has over {_MAX_TRAILING_COMMAS} trailing commas")


def create_repaired_view(directory: Path, names: Iterable[str]) -> TemporaryDirectory[str] | None:
    """Return a directory of links in which `names` are repaired, or None if none needs that."""
    repaired = {}
    for name in names:
        content = (directory / name).read_bytes()
        try:
            if (strict := repair_json(content)) != content:
                repaired[name] = strict
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not repaired:
        return None
    view = TemporaryDirectory(prefix="menobit-")
    for path in directory.iterdir():
        if path.name in repaired:
            Path(view.name, path.name).write_bytes(repaired[path.name])
        else:
            Path(view.name, path.name).symlink_to(path.absolute())
    return view
