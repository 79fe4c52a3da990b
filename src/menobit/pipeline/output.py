"""A run's output: checked first, staged while it is written, and committed once it is verified.

A run never replaces a recipe, a card or a directory that the user has edited.
"""

import filecmp
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import ClassVar, Self

from menobit import paths
from menobit.errors import MenobitError
from menobit.infra.checksums import compute_file_checksum
from menobit.infra.workspace import WORK_DIRECTORY_SUFFIX
from menobit.models.loading.files import CARD_FILE, RECIPE_FILE, compute_fingerprint
from menobit.pipeline.recipe import Recipe, is_recipe_unedited, read_file_checksums
from menobit.sizes import format_bytes
from menobit.targets.base import Projector

_NEVER_REPLACED = "so it is never replaced. Move it away, or choose another output."
_CARD_SIGNATURE = b"\n<!-- menobit checksum: "


@dataclass(frozen=True)
class Destination(ABC):
    is_directory: ClassVar[bool] = False
    path: Path
    overwrite: bool
    input_recipe_path: Path | None = None  # the recipe being replayed, which is never replaced
    projector_path: Path | None = None

    def __post_init__(self) -> None:
        for parent in (self.path.parent, self.resolved_path.parent):
            if not parent.is_dir():
                raise MenobitError(f"The directory {parent} does not exist.")
        self.check_output_available()

    @property
    def resolved_path(self) -> Path:
        return paths.resolve_output_path(self.path)

    @property
    @abstractmethod
    def recipe_path(self) -> Path: ...

    @property
    @abstractmethod
    def card_path(self) -> Path: ...

    @abstractmethod
    def check_output_available(self) -> None: ...

    @abstractmethod
    def finalize_staging(self, staging_path: Path, recipe: Recipe, card: str) -> None:
        """Do all the slow I/O: write `recipe` and the model `card`, and flush."""

    @abstractmethod
    def commit_output(self, staging_path: Path) -> None:
        """Rename the staged files. This is fast, so several outputs appear together."""

    @abstractmethod
    def _list_replaced_paths(self) -> list[Path]: ...

    def with_projector(self, output_name: str) -> Self:
        """llama.cpp finds a projector beside a model by the prefix of its name."""
        stem = Path(output_name).stem.strip("-_.").removesuffix("gguf") or "model"
        return replace(self, projector_path=self.path.with_name(f"mmproj-{stem}.gguf"))

    def stage_projector(self, staging_path: Path, projector: Projector) -> None:
        """Only `overwrite` replaces an existing projector with other bytes."""
        path = self.projector_path
        assert path is not None
        projector.write_file(staged_path := _get_staged_sidecar(staging_path, path))
        if path.exists() and not (self.overwrite or filecmp.cmp(path, staged_path, shallow=False)):
            raise MenobitError(f"{path} is another projector. Pass --overwrite to replace it.")

    def get_work_directory(self, parent: Path | None) -> Path:
        """Return the work directory inside `parent` (--work-dir), or else beside the output."""
        if parent is None:
            return paths.get_sibling_path(self.resolved_path, WORK_DIRECTORY_SUFFIX)
        if not (parent if parent.exists() else parent.parent).is_dir():
            raise MenobitError(f"--work-dir needs a directory, or a new name in one: {parent}")
        if paths.is_inside(parent.resolve(), self.resolved_path):
            raise MenobitError(f"--work-dir cannot be inside the output, as {parent} is.")
        return parent / WORK_DIRECTORY_SUFFIX

    def check_no_input_replaced(self, input_paths: Iterable[Path]) -> None:
        existing_paths = list(filter(Path.exists, input_paths))
        for path in filter(Path.exists, self._list_replaced_paths()):
            if any(map(path.samefile, existing_paths)):
                raise MenobitError(f"{path} is one of this run's inputs. Choose another output.")

    def check_disk_space(self, size: int) -> None:
        if size > (free_bytes := paths.get_free_disk_bytes(self.resolved_path.parent)):
            required, free = format_bytes(size), format_bytes(free_bytes)
            raise MenobitError(f"{self.path} needs {required}, and its disk has {free} free.")

    @contextmanager
    def create_staging_path(self, run_id: str) -> Iterator[Path]:
        """Stage the output, replacing any leftover of a killed run with the same `run_id`."""
        staging_path = paths.get_sibling_path(self.resolved_path, f"{run_id}.partial")
        paths.remove_path(staging_path)
        with paths.stage_output(staging_path, self.path, self.is_directory):
            yield staging_path


class FileDestination(Destination):
    """A single file, with its recipe, its card and any projector beside it."""

    @property
    def recipe_path(self) -> Path:
        path = self.path.with_suffix(".recipe.json")
        if self.input_recipe_path and path.exists() and path.samefile(self.input_recipe_path):
            return self.path.with_suffix(".replayed.recipe.json")
        return path

    @property
    def card_path(self) -> Path:
        return self.path.with_suffix(f".{CARD_FILE}")

    def check_output_available(self) -> None:
        path = self.path
        for existing_path in filter(Path.exists, self._list_replaced_paths()):
            if not existing_path.is_file():
                raise MenobitError(f"{existing_path} exists, and is not a file.")
        if path.exists() and not self.overwrite:
            raise MenobitError(f"{path} exists. Pass --overwrite to replace it.")
        checks = {self.recipe_path: is_recipe_unedited, self.card_path: _is_card_unedited}
        for sidecar, is_unedited in checks.items():
            if paths.resolve_output_path(sidecar).exists() and not is_unedited(sidecar):
                reason = "was edited or not written by menobit"
                raise MenobitError(f"{sidecar} exists, and {reason}, {_NEVER_REPLACED}")

    @contextmanager
    def create_staging_path(self, run_id: str) -> Iterator[Path]:
        with super().create_staging_path(run_id) as staging_path, ExitStack() as stack:
            for sidecar in self._list_sidecars():
                paths.remove_path(staged_path := _get_staged_sidecar(staging_path, sidecar))
                stack.enter_context(paths.stage_output(staged_path, sidecar))
            yield staging_path

    def finalize_staging(self, staging_path: Path, recipe: Recipe, card: str) -> None:
        _get_staged_sidecar(staging_path, self.recipe_path).write_text(recipe.to_json())
        _get_staged_sidecar(staging_path, self.card_path).write_bytes(_sign_card(card.encode()))
        for sidecar in self._list_sidecars():
            paths.sync_path(_get_staged_sidecar(staging_path, sidecar))
        paths.sync_path(staging_path)

    def commit_output(self, staging_path: Path) -> None:
        self.check_output_available()
        # The model goes last: after a kill before that, the same command can replace the others.
        for sidecar in self._list_sidecars():
            staged_path = _get_staged_sidecar(staging_path, sidecar)
            paths.commit_file(staged_path, paths.resolve_output_path(sidecar))
        paths.commit_file(staging_path, self.resolved_path)

    def _list_sidecars(self) -> list[Path]:
        return [self.recipe_path, self.card_path, *filter(None, [self.projector_path])]

    def _list_replaced_paths(self) -> list[Path]:
        return [self.path, *self._list_sidecars()]


class DirectoryDestination(Destination):
    """A directory, whose recipe lists the files that the run wrote and their checksums."""

    is_directory = True

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            str(path := self.resolved_path).encode()
        except UnicodeEncodeError:
            raise MenobitError(f"transformers needs a path in UTF-8, not {path}.") from None

    @property
    def recipe_path(self) -> Path:
        return self.path / RECIPE_FILE

    @property
    def card_path(self) -> Path:
        return self.path / CARD_FILE

    def check_output_available(self) -> None:
        path, resolved_path = self.path, self.resolved_path
        if not os.path.lexists(resolved_path):
            return
        if not resolved_path.is_dir():
            raise MenobitError(f"{path} exists, and is not a directory.")
        if resolved_path.is_mount() or paths.is_inside(Path.cwd(), resolved_path):
            raise MenobitError(
                f"{path} is a mount point or contains the current directory, so it cannot be "
                "replaced. Name a new directory inside it."
            )
        names, checksums = _list_entries(resolved_path), read_file_checksums(path / RECIPE_FILE)
        if name := next((name for name in names if name not in checksums), None):
            raise MenobitError(
                f"{path} holds {name}, which menobit did not write, {_NEVER_REPLACED}"
            )
        if names and not self.overwrite:
            raise MenobitError(f"{path} exists. Pass --overwrite to replace it.")
        for name in names:
            if not _is_file_unedited(path / name, checksums[name]):
                raise MenobitError(
                    f"{path / name} was edited after it was written, {_NEVER_REPLACED}"
                )

    def finalize_staging(self, staging_path: Path, recipe: Recipe, card: str) -> None:
        (staging_path / CARD_FILE).write_text(card)
        names = _list_entries(staging_path)
        checksums = {name: compute_file_checksum(staging_path / name) for name in names}
        recipe = replace(recipe, files=sorted([*names, RECIPE_FILE]), file_checksums=checksums)
        (staging_path / RECIPE_FILE).write_text(recipe.to_json())
        for name in recipe.files:
            paths.sync_path(staging_path / name)

    def commit_output(self, staging_path: Path) -> None:
        self.check_output_available()
        paths.commit_directory(staging_path, self.resolved_path)

    def _list_replaced_paths(self) -> list[Path]:
        return [self.path / name for name in _list_entries(self.resolved_path)]


def _get_staged_sidecar(staging_path: Path, path: Path) -> Path:
    name = f"{staging_path.stem}{path.suffix.lower()}.partial"
    return paths.resolve_output_path(path).with_name(name)


def _sign_card(card: bytes) -> bytes:
    """Append a checksum as a comment, by which a later run knows that the card is unedited."""
    return card + _CARD_SIGNATURE + f"{hashlib.sha256(card).hexdigest():.16} -->\n".encode()


def _is_card_unedited(path: Path) -> bool:
    content = path.read_bytes()
    return content == _sign_card(content.rpartition(_CARD_SIGNATURE)[0])


def _list_entries(directory: Path) -> list[str]:
    """Return the relative paths of all files, symlinks and empty directories in `directory`."""
    return sorted(
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_symlink() or not (path.is_dir() and any(path.iterdir()))
        if not paths.is_macos_metadata(path)
    )


def _is_file_unedited(path: Path, checksum: str | None) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name == RECIPE_FILE:
        return is_recipe_unedited(path)
    if checksum is None:
        raise MenobitError(
            f"{path} may have been edited: its recipe records no checksum for it, so it is never "
            "replaced. Delete the directory, or choose another output."
        )
    return _compute_cached_checksum(path, compute_fingerprint([path])) == checksum


@cache
def _compute_cached_checksum(path: Path, fingerprint: str) -> str:
    """Cache by `fingerprint`, since a run checks its output several times and weights are large."""
    return compute_file_checksum(path)
