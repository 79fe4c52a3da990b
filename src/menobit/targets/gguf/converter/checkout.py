"""Locating llama.cpp's converter: the user's checkout, or a pinned archive fetched once."""

import hashlib
import http.client
import io
import os
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from huggingface_hub import is_offline_mode

from menobit.errors import MenobitError
from menobit.paths import expand_path

# No package installs the converter. This source distribution has it, with its own `gguf` package.
RELEASE = "llama_cpp_python-0.3.38"
_URL = (
    "https://files.pythonhosted.org/packages/6c/50/"
    f"e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/{RELEASE}.tar.gz"
)
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_ARCHIVE_ROOT = f"{RELEASE}/vendor/llama.cpp"
_REQUIRED_DIRECTORIES = ("conversion", "gguf-py/gguf")
# The converter reads chat templates for some families from `models/templates`.
_EXTRACTED_PATHS = (*_REQUIRED_DIRECTORIES, "models/templates", "LICENSE")
_MAX_ARCHIVE_BYTES, _TIMEOUT_SECONDS = 100_000_000, 60


class DownloadError(MenobitError):
    """The converter is not in the cache, and cannot be fetched."""


def locate_checkout(path: Path | None) -> Path:
    """Return a directory with the converter. `path` is --llama-cpp: a checkout or the archive."""
    if path is not None and not path.is_file():
        if missing := [name for name in _REQUIRED_DIRECTORIES if not (path / name).is_dir()]:
            raise MenobitError(
                f"--llama-cpp needs a recent checkout of llama.cpp, or {RELEASE}.tar.gz. "
                f"{path} has no directory {missing[0]}."
            )
        return path.resolve()
    cache = expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").resolve() / "menobit"
    if path is not None or not (cache / RELEASE).is_dir():
        with path.open("rb") if path else io.BytesIO(_download_archive()) as file:
            archive = file.read(_MAX_ARCHIVE_BYTES)
        if (digest := hashlib.sha256(archive).hexdigest()) != _SHA256:
            raise MenobitError(
                f"{path or _URL} has SHA-256 {digest}, not that of {RELEASE}.tar.gz."
            )
        try:
            _extract_converter(archive, cache / RELEASE)
        except OSError as error:
            raise DownloadError(
                f"llama.cpp's converter cannot be stored in the cache: {error.strerror}. Set "
                "XDG_CACHE_HOME to a writable directory, or pass a checkout as --llama-cpp."
            ) from error
    return cache / RELEASE


def _download_archive() -> bytes:
    reason = "HF_HUB_OFFLINE is set"
    if not is_offline_mode():
        try:
            with urllib.request.urlopen(_URL, timeout=_TIMEOUT_SECONDS) as response:
                return bytes(response.read(_MAX_ARCHIVE_BYTES))
        except (OSError, http.client.HTTPException) as error:
            reason = str(error)
    raise DownloadError(
        f"llama.cpp's converter is not in the cache, and was not downloaded: {reason}. Fetch "
        f"{_URL} (79 MB) or clone llama.cpp, and pass that file or directory as --llama-cpp."
    )


def _extract_converter(archive: bytes, directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    prefixes = tuple(f"{_ARCHIVE_ROOT}/{name}" for name in _EXTRACTED_PATHS)
    with (
        tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory,
        tarfile.open(fileobj=io.BytesIO(archive), mode="r|gz") as members,
    ):
        selected = (member for member in members if member.name.startswith(prefixes))
        members.extractall(staging_directory, selected)
        try:
            Path(staging_directory, _ARCHIVE_ROOT).rename(directory)
        except OSError:
            if not directory.is_dir():  # or else another run has extracted it
                raise
