"""Locating a model's files, in a local directory or on the hub, and downloading them on demand."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id
from huggingface_hub.utils.tqdm import tqdm

from menobit.errors import MenobitError
from menobit.models.loading.json_repair import create_repaired_view
from menobit.models.loading.trainer_output import get_consolidation_advice, select_checkpoint
from menobit.models.loading.weight_files import PICKLES, SAFETENSORS, WeightLayout, select_layout
from menobit.paths import expand_path

CONFIG_FILE = "config.json"
WEIGHTS_FILE, INDEX_FILE = SAFETENSORS.single_file, SAFETENSORS.index_file
GENERATION_FILE = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_PICKLE = "adapter_model.bin"
CARD_FILE = "README.md"
RECIPE_FILE = "recipe.json"  # in a directory that `menobit quantize` wrote
MODULES_FILE = "modules.json"  # lists a sentence-transformers model's modules
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json", "chat_template.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# These are redundant beside tokenizer.json, except for other libraries than transformers.
_VOCABULARY_FILES = (
    "*.model",  # SentencePiece's and tiktoken's
    "tokenizer.model.v*",  # Mistral's
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "*.spm",
    "*.tiktoken",
)
TOKENIZER_PATTERNS = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",  # for one release of transformers
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",  # Whisper's
    *_VOCABULARY_FILES,
)
_METADATA_FILES = (
    CONFIG_FILE,
    GENERATION_FILE,
    *TOKENIZER_PATTERNS,
    *TEMPLATE_FILES,
    *PROCESSOR_FILES,
    INDEX_FILE,
    PICKLES.index_file,
    MODULES_FILE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,  # it is small, and may change the model's shapes
)
_CODE_FILES = ("*.py",)
_EDITED_JSON_FILES = ("*config.json", "special_tokens_map.json", "chat_template.json")
# Offline, transformers may have cached the first file of a pair without those that it replaces.
_REPLACED_FILES = {
    "tokenizer.json": _VOCABULARY_FILES,
    WEIGHTS_FILE: (PICKLES.index_file,),
    INDEX_FILE: (PICKLES.index_file,),
}


class _SilentTqdm(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


class ModelFiles:
    """A model's directory. From the hub, metadata is downloaded at once and weights on demand."""

    def __init__(self, name: str, revision: str | None = None, with_code: bool = False) -> None:
        self.name = name
        self._fetched_patterns: list[str] = []
        self.directory = Path(name).expanduser()
        self.is_local = self.directory.is_dir()
        if self.directory.is_file():
            raise MenobitError(f"{name} is a file. Give a model's directory or its hub name.")
        if self.is_local and revision:
            raise MenobitError(f"{name} is a directory, so it has no revision {revision!r}.")
        self._root = self.directory
        if self.is_local:
            self.directory = select_checkpoint(self._root)
        else:  # These files are too small to need a progress bar.
            patterns = _METADATA_FILES + (_CODE_FILES if with_code else ())
            self.directory = _download_files(name, patterns, revision, tqdm_class=_SilentTqdm)
        # A snapshot's directory is named for its commit, so later downloads match this one.
        self.revision = None if self.is_local else self.directory.name
        # A merged model may have kept its adapter's config.
        self.has_adapter = self.has_file(ADAPTER_CONFIG) and (
            bool(self._list_adapter_files()) or not self.has_file(CONFIG_FILE)
        )
        self.is_adapter_only = self.has_adapter and not self._has_full_model()
        if self.is_adapter_only:
            self.get_adapter_path()
        elif not self.has_file(CONFIG_FILE):
            raise MenobitError(f"{name} has no config.json, so it is not a transformers model.")
        elif self.is_local:
            self.fetch_weights()
        else:
            self._check_single_save()

    @property
    def public_name(self) -> str:
        """The hub name or the last path component, which may appear in what is published."""
        return self._root.resolve().name if self.is_local else self.name

    @cached_property
    def metadata_directory(self) -> Path:
        """`directory` or, if an editor left its JSON files invalid, a view with them repaired."""
        paths = (path for path in self.list_local_paths() if path.parent == self.directory)
        names = [path.name for path in paths if any(map(path.match, _EDITED_JSON_FILES))]
        try:
            self._view = create_repaired_view(self.directory, names)  # deleted with this object
        except (ValueError, OSError) as error:
            raise MenobitError(f"{self.name} cannot be used: {error}") from error
        return Path(self._view.name) if self._view else self.directory

    @property
    def layout(self) -> WeightLayout:
        return select_layout(self.list_files())

    @property
    def is_downloaded(self) -> bool:
        return all((self.directory / name).is_file() for name in self.get_weight_names())

    def list_files(self) -> set[str]:
        """Return the relative paths of the files, including those that are only on the hub."""
        paths = [*self.directory.glob("*"), *self.directory.glob("*_Pooling/*")]
        names = {path.relative_to(self.directory).as_posix() for path in paths if path.is_file()}
        return names | (_list_hub_files(self.name, self.revision) if self.revision else set())

    def get_weight_names(self) -> list[str]:
        names = self.list_files()
        return select_layout(names).list_weight_files(self.directory, names)

    def list_notes(self) -> list[str]:
        """Return what a user should know of the choice of files. No note has a local path."""
        notes = []
        if self.is_local and self.directory != self._root:
            notes.append(
                f"{self.public_name} has no final model, so {self.directory.name} is read."
            )
        # On the hub, pickles are the usual copies of the same weights.
        layouts = (SAFETENSORS, PICKLES) if self.is_local else (self.layout,)
        unread = [
            name
            for name in sorted(self.list_files() - {*self.get_weight_names()})
            for layout in layouts
            if name == layout.single_file or layout.shard_pattern.fullmatch(name)
        ]
        duplicates = self._list_adapter_files() if self.is_local and self.has_adapter else []
        if unread or duplicates[1:]:
            name, read = (unread[0], self.get_weight_names()[0]) if unread else duplicates[::-1]
            notes.append(
                f"{self.public_name} also holds {name}, which is not read. The weights are those "
                f"of the save with {read}."
            )
        return notes

    def has_file(self, *patterns: str) -> bool:
        return any(path.is_file() for pattern in patterns for path in self.directory.glob(pattern))

    def has_name(self, name: str) -> bool:
        return name == self.name or Path(name).expanduser().resolve() == self.directory.resolve()

    def get_adapter_path(self) -> Path:
        if (name := [*self._list_adapter_files(), ADAPTER_WEIGHTS][0]) == _ADAPTER_PICKLE:
            self.fetch_files(name)
        return self._get_weight_path(name)

    def fetch_weights(self) -> list[Path]:
        """Return the paths of the weight files, after downloading any that are missing."""
        self._check_single_save()
        names = self.get_weight_names()
        if not self.is_local and not self.is_downloaded:
            _download_files(self.name, names, self.revision)
        return [self._get_weight_path(name) for name in names]

    def fetch_files(self, *patterns: str) -> list[Path]:
        """Return the files that match any glob, such as "1_Pooling/*", after downloading them.

        From then on, `list_local_paths` includes them.
        """
        if not self.is_local:
            _download_files(self.name, patterns, self.revision, tqdm_class=_SilentTqdm)
        self._fetched_patterns += patterns
        found = {path for pattern in patterns for path in self.directory.glob(pattern)}
        return sorted(path for path in found if path.is_file())

    def list_local_paths(self) -> list[Path]:
        """Return the model's files that are on disk, without unrelated files in the directory."""
        patterns = (*_METADATA_FILES, *_CODE_FILES, *self._fetched_patterns)
        found = {path for pattern in patterns for path in self.directory.glob(pattern)}
        found |= {self.directory / name for name in self.get_weight_names()}
        return sorted(path for path in found if path.is_file())

    def _list_adapter_files(self) -> list[str]:
        """Return those that exist, in peft's order of precedence."""
        names = self.list_files()
        return [name for name in (ADAPTER_WEIGHTS, _ADAPTER_PICKLE) if name in names]

    def _has_full_model(self) -> bool:
        """Look for weights too, since some trainers leave only a config beside an adapter."""
        if not self.has_file(CONFIG_FILE):
            return False
        if not self.is_local and not self.layout.is_present(self.list_files()):
            _download_files(self.name, [WEIGHTS_FILE], self.revision)  # if no listing is cached
        return self.layout.is_present(self.list_files())

    def _check_single_save(self) -> None:
        """Reject a single file beside shards: save_pretrained leaves the earlier of the two."""
        layout = select_layout(names := self.list_files())
        if shards := layout.list_clashing_shards(self.directory, names):
            index = (
                f"with {layout.index_file}" if layout.index_file in names else "without an index"
            )
            raise MenobitError(
                f"{self.name} holds two saves: {layout.single_file}, and shards {index}, such as "
                f"{shards[0]}. Either may be stale, and transformers would load the first. "
                "Delete the stale one, in a local copy if the model is on the hub."
            )

    def _get_weight_path(self, name: str) -> Path:
        if (path := self.directory / name).is_file():
            return path
        pickle_names = {WEIGHTS_FILE: PICKLES.single_file, ADAPTER_WEIGHTS: _ADAPTER_PICKLE}
        if name not in pickle_names:
            raise MenobitError(f"{self.name} lacks {name}, which its index lists.")
        advice = get_consolidation_advice(self.directory)
        raise MenobitError(f"{self.name} has no {name}, and no {pickle_names[name]}.{advice}")


def locate_files(name: str, revision: str | None, file_names: Sequence[str]) -> Path | None:
    """Return a model's directory, with those of `file_names` that it has, or None on failure."""
    if (path := expand_path(name)).is_dir():
        return path
    with suppress(MenobitError, HFValidationError):
        validate_repo_id(name)
        return _download_files(name, file_names, revision, tqdm_class=_SilentTqdm)
    return None


def _download_files(name: str, patterns: Sequence[str], revision: str | None, **kw: Any) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns], **kw))
    except HFValidationError:
        raise MenobitError(f"There is no directory {name}, and hub names are OWNER/NAME.") from None
    except (HfHubHTTPError, LocalEntryNotFoundError, IncompleteSnapshotError) as error:
        if snapshot := _find_cached_snapshot(name, patterns, revision):
            return snapshot
        raise MenobitError(
            f"{name} is not a directory, and the hub did not provide it. Check the name and "
            f"revision, and run `hf auth login` if the model is private or gated.\n{error}"
        ) from error


def _find_cached_snapshot(name: str, patterns: Sequence[str], revision: str | None) -> Path | None:
    """Return a snapshot that lacks only files that are redundant, or that a glob excludes.

    The hub's `*` also matches subdirectories, as in Llama 3's original/tokenizer.model.
    """
    with suppress(HfHubHTTPError, LocalEntryNotFoundError, IncompleteSnapshotError):
        options: dict[str, Any] = {"allow_patterns": [], "local_files_only": True}
        snapshot = Path(snapshot_download(name, revision=revision, **options))
        cached_names = (name for name in _REPLACED_FILES if (snapshot / name).is_file())
        redundant = [pattern for name in cached_names for pattern in _REPLACED_FILES[name]]
        required = [pattern for pattern in patterns if pattern not in redundant]
        paths = map(PurePosixPath, _list_hub_files(name, snapshot.name))
        if all(
            (snapshot / path).is_file() for path in paths if any(map(path.full_match, required))
        ):
            return snapshot
    return None


def _list_hub_files(name: str, commit: str) -> set[str]:
    """Return the repository's listing, which `snapshot_download` caches."""
    with suppress(CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=commit)}
    return set()


def compute_fingerprint(paths: Sequence[Path]) -> str:
    stats = [(path.name, path.stat()) for path in paths]
    # Unlike the mtime, the ctime cannot be set back.
    records = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return hashlib.sha256(repr(records).encode()).hexdigest()


def list_weight_files(directory: Path) -> list[str]:
    """Return the names of a directory's safetensors files."""
    return SAFETENSORS.list_weight_files(directory, {path.name for path in directory.glob("*")})
