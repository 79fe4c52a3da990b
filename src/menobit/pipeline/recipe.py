"""The recipe, which every run saves with its output and `--recipe` replays."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from menobit.data.containers.files import read_text
from menobit.errors import MenobitError

VERSION = 5
_FIRST_VERSION_WITH_KERNELS = 5
CUSTOM = "custom"
ROTATED, ORIGINAL = "rotated", "original"


@dataclass(frozen=True)
class Recipe:
    model: str = ""
    revision: str = ""  # the commit, for a model from the hub
    runtime: str = ""
    activations: str = ""
    kv_cache: str = ""
    tensor_parallel: int = 1
    kernels: str = ""
    arithmetic: str = ""
    reparameterize: bool = False
    effort: str = "default"
    seed: int = 0
    stream: str = ""  # ROTATED or ORIGINAL; if empty, the budget decides
    calibration: str = ""  # CUSTOM for the user's own text, whose file name may be private
    calibration_length: int = 0  # tokens in each sequence, or 0 for the default
    formats: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # all files of an output directory
    file_checksums: dict[str, str] = field(default_factory=dict)  # of `files`, except the recipe

    def list_formats(self, aliases: Mapping[str, str]) -> list[tuple[str, str]]:
        """Return `formats`, without a head that was stored separately and is now tied."""
        return [pair for pair in self.formats.items() if aliases.get(pair[0]) not in self.formats]

    def to_json(self) -> str:
        record = {"version": VERSION, **asdict(self)}
        return json.dumps(record | {"checksum": _compute_checksum(record)}, indent=2) + "\n"


def read_recipe(path: Path) -> Recipe:
    record = _read_json_object(path)
    record.pop("checksum", None)
    if (version := record.pop("version", VERSION)) not in range(1, VERSION + 1):
        raise MenobitError(
            f"{path} is a version {version} recipe, and this menobit reads up to {VERSION}."
        )
    defaults = asdict(Recipe())
    for key, value in record.items():
        if key not in defaults:
            raise MenobitError(f"{path} has an unknown key {key!r}. Known: {', '.join(defaults)}.")
        if type(value) is not type(defaults[key]):
            raise MenobitError(f"In {path}, {key!r} must be like {json.dumps(defaults[key])}.")
    recipe = Recipe(**record)
    if version < _FIRST_VERSION_WITH_KERNELS and recipe.runtime.strip().lower() == "vllm":
        recipe = replace(recipe, kernels=recipe.kernels or "marlin")  # what a budget chose from
    if recipe.stream not in ("", ROTATED, ORIGINAL):
        raise MenobitError(f'In {path}, \'stream\' must be "{ROTATED}" or "{ORIGINAL}".')
    for name, format in recipe.formats.items():
        if not isinstance(format, str):
            raise MenobitError(f'In {path}, {name!r} needs the name of a format, such as "q4_k".')
    return recipe


def is_recipe_unedited(path: Path) -> bool:
    """Return whether menobit wrote the recipe at `path`, and its checksum still matches."""
    try:
        record = _read_json_object(path)
    except MenobitError:
        return False
    return record.pop("checksum", None) == _compute_checksum(record)


def read_file_checksums(path: Path) -> dict[str, str | None]:
    """Return each file that a run wrote beside this recipe, with its checksum if one is recorded.

    The recipe may have been edited. Those of versions 1 to 3 record no checksums.
    """
    try:
        record = _read_json_object(path)
        checksums = record.get("file_checksums", {})
        return {name: checksums.get(name) for name in record["files"] if "checksum" in record}
    except MenobitError, KeyError, TypeError, AttributeError:
        return {}


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise MenobitError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(record, dict):
        raise MenobitError(f"{path} is not a recipe: it must hold one JSON object.")
    return record


def _compute_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16]
