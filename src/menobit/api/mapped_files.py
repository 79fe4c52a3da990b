"""Releasing the pages of memory-mapped weight files, which count as resident until unmapped."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from menobit.infra.memory import trim_heap

# Listing the mappings takes tens of milliseconds, so pages are released a limited number of times.
_MIN_INTERVAL_BYTES, _MAX_RELEASE_COUNT = 24 << 20, 32


class MappedFiles:
    """The mappings of `paths` that are created after this object. It acts only on Linux."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths, self._unreleased_bytes = {str(path.resolve()) for path in paths}, 0
        total_bytes = sum(Path(path).stat().st_size for path in self._paths)
        self._interval_bytes = max(_MIN_INTERVAL_BYTES, total_bytes / _MAX_RELEASE_COUNT)
        if total_bytes < self._interval_bytes or sys.platform != "linux":
            self._paths.clear()
        self._earlier_addresses = {mapping.addr for mapping in self._list_mappings()}

    def record_read(self, byte_count: int) -> None:
        """Count bytes that were read, and release all pages at intervals. They stay readable."""
        self._unreleased_bytes += byte_count
        if self._unreleased_bytes < self._interval_bytes:
            return
        self._unreleased_bytes = 0
        for mapping in self._list_mappings():
            # `anonymous` counts copy-on-write pages, whose changes MADV_DONTNEED would discard.
            if mapping.addr not in self._earlier_addresses and not mapping.anonymous:
                start, end = (int(address, 16) for address in mapping.addr.split("-"))
                region = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*region, mmap.MADV_DONTNEED)
        trim_heap()

    def _list_mappings(self) -> list[Any]:
        mappings = psutil.Process().memory_maps(grouped=False) if self._paths else []
        return [mapping for mapping in mappings if mapping.path in self._paths]
