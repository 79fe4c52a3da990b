"""The options that select how a runtime computes."""

from dataclasses import dataclass
from pathlib import Path

from menobit.paths import expand_path


@dataclass(frozen=True)
class Settings:
    """The runtime options, each named as its command-line flag."""

    activations: str = ""
    kv_cache: str = ""
    tensor_parallel: int = 1
    kernels: str = ""
    arithmetic: str = ""
    reparameterize: bool = False  # accepted by every target


@dataclass(frozen=True)
class LayoutOptions:
    """The user's files from which a GGUF layout is taken, each named as its command-line flag."""

    template: Path | None = None
    llama_cpp: Path | None = None

    @classmethod
    def from_paths(cls, *paths: str | Path | None) -> LayoutOptions:
        return cls(*(None if path is None else expand_path(path) for path in paths))
