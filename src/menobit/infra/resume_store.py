"""An on-disk store of finished steps, from which an interrupted run resumes."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from menobit.infra.offload import ActivationCache, view_as_bytes
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.infra.record_files import (
    RESERVED_PREFIX,
    DamagedRecordError,
    RecordIndex,
    read_record,
    write_record,
)
from menobit.infra.serialization import deserialize, serialize

_SPARE_NAME = f"{RESERVED_PREFIX}spare"
_MAX_SAVE_BYTES_PER_SECOND = 20e6  # on average; more would slow a run


def compute_digest(*key_parts: object) -> str:
    return hashlib.sha256(ascii(key_parts).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class ResumeStore:
    """Records hold only tensors, numbers, strings and containers, so reading one runs no code.

    They survive a restart once `get_or_compute` or `iterate_steps` has committed them.
    """

    directory: Path
    process_group: ProcessGroup

    @property
    def rank_local(self) -> ResumeStore:
        """The same store without collectives, for a task that only this rank runs."""
        return ResumeStore(self.directory, SINGLE_PROCESS)

    def create_namespace(self, name: str, *key_parts: object) -> ResumeStore:
        """Return a child store, keyed by `key_parts` in addition to this store's own key."""
        directory = self.directory / f"{name}-{compute_digest(*key_parts)}"
        if not directory.exists():
            directory.mkdir()
            RecordIndex(directory).commit()
        return ResumeStore(directory, self.process_group)

    def __setitem__(self, name: str, record: Any) -> None:
        with write_record(self._get_path(name)) as file:
            file.write(serialize(record))

    def __getitem__(self, name: str) -> Any:
        with self._open_record(name) as file:
            return deserialize(file)

    def __delitem__(self, name: str) -> None:
        self._commit(name)
        self._get_path(name).unlink(missing_ok=True)

    def __contains__(self, name: str) -> bool:
        return self._get_path(name).exists()

    def get_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        if not all(self.process_group.all_gather_object(name in self)):
            self[name] = compute()
            self._commit()
        record: T = self[name]
        return record

    def iterate_steps(
        self,
        name: str,
        steps: Sequence[str],
        states: Sequence[ActivationCache],
        advance: Callable[[int], None],
    ) -> Iterator[str]:
        """Yield each unfinished step. Only `states` and records carry over from step to step.

        `states` are saved in a snapshot after a step, unless they are large and it was quick. Ranks
        may stop one snapshot apart, so each keeps its previous one until all have saved the next.
        """
        all_gather = self.process_group.all_gather_object
        keys = [f"{name}.{count}" for count in range(len(steps) + 1)]
        local_counts = {count for count, key in enumerate(keys) if key in self}
        saved_count = max(set.intersection(*all_gather(local_counts)), default=0)
        for count in local_counts - {saved_count}:
            self._delete_snapshot(keys[count])
        if saved_count:
            self._restore_snapshot(keys[saved_count], states)
            advance(saved_count)
        save_time = time.monotonic()
        for count, step in enumerate(steps[saved_count:], saved_count + 1):
            yield step
            max_bytes = _MAX_SAVE_BYTES_PER_SECOND * (1 + time.monotonic() - save_time)
            should_save = count == len(steps) or sum(cache.nbytes for cache in states) <= max_bytes
            if all(all_gather(should_save)):
                self._save_snapshot(keys[count], states)
                all_gather(None)  # a barrier
                self._delete_snapshot(keys[saved_count])
                saved_count, save_time = count, time.monotonic()
            advance(1)
        (self.directory / _SPARE_NAME).unlink(missing_ok=True)

    def discard(self) -> None:
        # It is renamed first, since a partly deleted store could be mistaken for a complete one.
        shutil.rmtree(self.directory.rename(self.directory.with_name(f"old-{os.urandom(8).hex()}")))

    def _delete_snapshot(self, key: str) -> None:
        """Keep the file for the next snapshot to overwrite, which avoids allocating new pages."""
        self._commit(key, f"{key}.states")
        with suppress(FileNotFoundError):
            self._get_path(key).unlink()
            self._get_path(f"{key}.states").replace(self.directory / _SPARE_NAME)

    def _commit(self, *removed_names: str) -> None:
        RecordIndex(self.directory).commit([self._get_path(name).name for name in removed_names])

    def _save_snapshot(self, key: str, states: Sequence[ActivationCache]) -> None:
        specs: list[list[Any]] = [[] for _ in states]
        with write_record(self._get_path(f"{key}.states"), _SPARE_NAME) as file:
            for cache, cache_specs in zip(states, specs, strict=True):
                for tensor in cache:
                    file.write(view_as_bytes(tensor))
                    cache_specs.append((tensor.shape, tensor.dtype, tensor.device.type))
        self[key] = specs
        self._commit()

    def _restore_snapshot(self, key: str, states: Sequence[ActivationCache]) -> None:
        with self._open_record(f"{key}.states") as file:
            for cache, specs in zip(states, self[key], strict=True):
                cache.clear()
                for shape, dtype, device in specs:
                    tensor = torch.empty(shape, dtype=dtype)
                    file.readinto(view_as_bytes(tensor))
                    cache.append(tensor.to(device))

    def _get_path(self, name: str) -> Path:
        return self.directory / quote(name, safe="")

    @contextmanager
    def _open_record(self, name: str) -> Iterator[BufferedReader]:
        try:
            with read_record(self._get_path(name)) as file:
                yield file
        except DamagedRecordError:
            # The index may not list this record. Without an index, the next run recomputes it all.
            RecordIndex(self.directory).path.unlink(missing_ok=True)
            raise
