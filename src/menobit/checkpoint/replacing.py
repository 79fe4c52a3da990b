"""Deciding which files in an existing directory `save` may replace."""

import filecmp
import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from menobit.checkpoint.manifest import CHECKSUM_KEY
from menobit.checkpoint.reading import SHARD_PATTERN
from menobit.checkpoint.transformers_saving import IMPORT_GUARD_KEY
from menobit.errors import MenobitError
from menobit.infra.checksums import compute_file_checksum
from menobit.models.loading import files
from menobit.models.loading.files import CONFIG_FILE, GENERATION_FILE, INDEX_FILE, WEIGHTS_FILE
from menobit.models.loading.safetensors_header import read_header

_FILE_CHECKSUMS_KEY = "menobit_file_checksums"
# Config keys that describe the weights or the writer, and are not the user's settings.
_DERIVED_KEYS = {"quantization_config", "dtype", "transformers_version", IMPORT_GUARD_KEY}

_checksums_by_model: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def record_checkpoint(model: nn.Module, checksum: str) -> None:
    """Record that `model` was loaded from or saved as this checkpoint, and so may replace it."""
    _checksums_by_model.setdefault(model, set()).add(checksum)


def create_file_metadata(directory: Path) -> dict[str, str]:
    """Return safetensors metadata by which a later save tells whether these files were edited."""
    checksums = {path.name: compute_file_checksum(path) for path in sorted(directory.iterdir())}
    return {_FILE_CHECKSUMS_KEY: json.dumps(checksums)}


def find_replaced_files(
    model: nn.Module, staging_directory: Path, directory: Path, overwrite: bool
) -> dict[str, str]:
    """Map each file in `directory` that would change to the staged file that replaces it."""
    if (directory / files.RECIPE_FILE).exists() and (directory / CONFIG_FILE).exists():
        raise MenobitError(
            f"{directory} holds recipe.json, which describes the weights that `menobit quantize` "
            "wrote there, so they are never replaced. Choose another directory."
        )
    weight_paths = [directory / name for name in files.list_weight_files(directory)]
    weight_paths += [directory / WEIGHTS_FILE, *directory.glob(SHARD_PATTERN)]
    metadata = {path.name: _read_metadata(path) for path in weight_paths if path.exists()}
    file_checksums = json.loads(metadata.get(WEIGHTS_FILE, {}).get(_FILE_CHECKSUMS_KEY, "{}"))
    unverifiable_paths: list[Path] = []

    def get_conflict(path: Path) -> str | None:
        if path.is_symlink() or path.is_dir():
            return "is a symlink or a directory"
        if path.name in metadata:
            return None if CHECKSUM_KEY in metadata[path.name] else "is not a menobit checkpoint"
        if path.name == INDEX_FILE:
            return None if metadata else "is not part of a menobit checkpoint"
        if file_checksums.get(path.name) == compute_file_checksum(path):
            return None
        is_settings_file = bool(metadata) and path.name in (CONFIG_FILE, GENERATION_FILE)
        if is_settings_file and _are_settings_kept(path, staging_directory):
            return None
        if is_settings_file and not file_checksums:  # from save_pretrained, or an older version
            unverifiable_paths.append(path)
            return None
        return "was edited, or was not written by menobit.save"

    names = [*metadata, INDEX_FILE, *(path.name for path in staging_directory.iterdir())]
    replaced_paths = [
        path
        for path in map(directory.joinpath, dict.fromkeys(names))
        if path.exists(follow_symlinks=False) and not _is_unchanged(path, staging_directory)
    ]
    for path in replaced_paths:
        if conflict := get_conflict(path):
            raise MenobitError(
                f"{path} {conflict}, so it is never replaced. Move it, or use another directory."
            )
    own_checksums = {_read_metadata(staging_directory / WEIGHTS_FILE)[CHECKSUM_KEY]}
    own_checksums |= _checksums_by_model.get(model, set())
    if not overwrite and {entry.get(CHECKSUM_KEY) for entry in metadata.values()} - own_checksums:
        raise MenobitError(
            f"{directory} holds a checkpoint that this model was neither loaded from nor saved "
            "as. Pass overwrite=True to replace it."
        )
    if not overwrite and unverifiable_paths:
        raise MenobitError(
            f"{unverifiable_paths[0]} has settings that this model lacks, and the checkpoint does "
            "not record whether they are edits. Pass overwrite=True to replace it."
        )
    return {p.name: WEIGHTS_FILE if p.suffix == ".safetensors" else p.name for p in replaced_paths}


def _read_metadata(path: Path) -> dict[str, str]:
    with suppress(MenobitError):
        return read_header(path)[1]
    return {}


def _is_unchanged(path: Path, staging_directory: Path) -> bool:
    staged_path = staging_directory / path.name
    return path.is_file() and staged_path.exists() and filecmp.cmp(path, staged_path, shallow=False)


def _are_settings_kept(path: Path, staging_directory: Path) -> bool:
    """Whether the staged JSON file has each of the settings in `path`, with the same value."""
    staged: dict[str, Any] = json.loads((staging_directory / path.name).read_bytes())
    with suppress(ValueError, AttributeError):
        settings = json.loads(path.read_bytes())
        return all(staged.get(key) == settings[key] for key in settings.keys() - _DERIVED_KEYS)
    return False
