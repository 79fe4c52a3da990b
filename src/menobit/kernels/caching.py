"""Numba's disk cache: used only where it can be written, and never stale."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit

from menobit.formats import codebook, format, lattice, layout, trellis
from menobit.kernels import simd, threads


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit(cache=True, **options)`, or without the cache if no directory for it is writable."""
    return lambda function: njit(cache=prepare_caching(function), **options)(function)


def prepare_caching(function: Callable[..., Any]) -> bool:
    """Put a digest of the sources in `function`'s name, and return whether it can be cached.

    Numba keys its cache by function name, and detects changes only in the function's own file.
    """
    sources_digest = _compute_sources_digest(Path(inspect.getfile(function)).parent)
    function.__name__ = function.__qualname__ = f"{function.__name__}_{sources_digest}"
    try:
        njit(cache=True)(function)  # looks for a writable directory, and compiles nothing
    except RuntimeError:
        return False
    return True


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@cache
def _compute_sources_digest(directory: Path) -> str:
    modules = codebook, format, lattice, layout, trellis, simd, threads
    paths = [*sorted(directory.glob("*.py")), *map(Path, map(inspect.getfile, modules))]
    return compute_digest(b"".join(path.read_bytes() for path in paths))
