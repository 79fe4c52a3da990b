"""Tensors that are kept in RAM up to a budget, and in memory-mapped files beyond it."""

import gc
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from menobit.infra.memory import get_process_rss, trim_heap
from menobit.infra.transfers import move_to_device

_FILE_IDS = count()
_MAX_IDLE_BYTES = 300e6  # extra free heap that is tolerated while the budget has space for it
_TRIM_INTERVAL_BYTES = 32e6  # bytes stored between checks for heap fragmentation
HEAP_SLACK_BYTES = 120e6  # free heap that is always tolerated, so a small model seldom trims


class OffloadStore:
    """Stores tensors, and returns the same values in a contiguous layout from RAM or disk.

    It also bounds the overhead: the process's RSS minus the store's `resident_bytes`.
    """

    def __init__(self, directory: Path = Path(), budget_bytes: float = math.inf) -> None:
        self.directory, self.budget_bytes = directory, budget_bytes
        self.resident_bytes = self.peak_resident_bytes = self._unchecked_bytes = 0
        # The necessary overhead: at the start, between phases, and during a phase.
        self._initial_overhead = self._idle_overhead = self._active_overhead = get_process_rss()

    def create_cache(self, tensors: Iterable[Tensor] = ()) -> ActivationCache:
        cache = ActivationCache(self)
        for tensor in tensors:
            cache.append(tensor)
        return cache

    def release_memory(self) -> None:
        """End a phase, so that its reference cycles and free heap do not add to the next one's."""
        self._active_overhead = self._idle_overhead = self._trim_overhead(self._idle_overhead)

    def store_tensor(self, tensor: Tensor) -> _ResidentTensor | _MappedTensor:
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._unchecked_bytes += tensor.nbytes
        if self._unchecked_bytes > _TRIM_INTERVAL_BYTES:  # each tensor can fragment the heap
            self._unchecked_bytes = 0
            self._active_overhead = self._trim_overhead(self._active_overhead)
        fits = self.resident_bytes + tensor.nbytes <= self.budget_bytes or not tensor.numel()
        return (_ResidentTensor if fits else _MappedTensor)(self, tensor.detach())

    def _trim_overhead(self, baseline: int) -> int:
        """Release memory if the overhead far exceeds `baseline`, and return the new baseline."""
        # The next block will reach the store's earlier peak again. But `baseline` may include
        # tensors that have since been freed, so the budget is counted from the initial overhead.
        expected_rss = baseline + self.peak_resident_bytes + _MAX_IDLE_BYTES
        max_rss = min(expected_rss, self._initial_overhead + self.budget_bytes)
        if self._get_overhead() > max(baseline, max_rss - self.resident_bytes) + HEAP_SLACK_BYTES:
            trim_heap()
            if self._get_overhead() > baseline + HEAP_SLACK_BYTES / 2:  # gc is far slower
                gc.collect()
                trim_heap()
                return self._get_overhead()
        return min(baseline, self._get_overhead())

    def _get_overhead(self) -> int:
        return get_process_rss() - self.resident_bytes


class ActivationCache:
    """A list of tensors in an `OffloadStore`. CPU tensors can be modified in place."""

    def __init__(self, store: OffloadStore) -> None:
        self._store = store
        self._entries: list[_ResidentTensor | _MappedTensor] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Tensor:
        return self._entries[index].get_tensor()

    def __iter__(self) -> Iterator[Tensor]:
        return (entry.get_tensor() for entry in self._entries)

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        del self._entries[index]  # first, to free its share of the budget
        self._entries.insert(index, self._store.store_tensor(tensor))

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def append(self, tensor: Tensor) -> None:
        self._entries.append(self._store.store_tensor(tensor))

    def clear(self) -> None:
        self._entries.clear()


class _ResidentTensor:
    def __init__(self, store: OffloadStore, tensor: Tensor) -> None:
        self._store, self._tensor, self.nbytes = store, tensor, tensor.nbytes
        store.resident_bytes += self.nbytes
        store.peak_resident_bytes = max(store.peak_resident_bytes, store.resident_bytes)

    def __del__(self) -> None:
        self._store.resident_bytes -= self.nbytes

    def get_tensor(self) -> Tensor:
        return self._tensor


class _MappedTensor:
    """A file that is mapped for each use, so that its pages leave the RSS afterwards."""

    def __init__(self, store: OffloadStore, tensor: Tensor) -> None:
        self._path, self.nbytes = store.directory / str(next(_FILE_IDS)), tensor.nbytes
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        self._path.write_bytes(view_as_bytes(tensor))  # unlike mmap, it raises on a full disk

    def get_tensor(self) -> Tensor:
        name: Any = os.fsencode(self._path)  # a path need not be Unicode
        mapped = torch.from_file(name, True, self._shape.numel(), dtype=self._dtype)
        return move_to_device(mapped.view(self._shape), self._device)


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of `tensor`, without a copy if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
