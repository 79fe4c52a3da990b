"""Data parallelism under `torchrun`: every rank runs the same steps on different samples."""

import atexit
import io
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from menobit.errors import ResumableError
from menobit.infra.serialization import deserialize, serialize

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # ranks wait while rank 0 writes and verifies


@dataclass(frozen=True)
class ProcessGroup:
    """Every rank must call the same collectives in the same order. With size=1 they are no-ops."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # on this machine

    @classmethod
    def from_environment(cls) -> ProcessGroup:
        if distributed.is_torchelastic_launched():
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            return cls(*(int(os.environ[name]) for name in names))
        return cls()

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def init_backend(self, device: torch.device) -> None:
        """Initialize once per process: a second group would read the first one's addresses."""
        if self.size == 1 or distributed.is_initialized():
            return
        # GPU tensors use NCCL. Everything else uses gloo, which detects a dead rank at once.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        with self._translate_errors():
            distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
        atexit.register(distributed.destroy_process_group)

    def all_gather_object[T](self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        messages = [b""] * self.size
        with self._translate_errors():
            distributed.all_gather_object(messages, serialize(value))
        return [deserialize(io.BytesIO(message), is_trusted=True) for message in messages]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks in place, and return it."""
        if self.size > 1:
            with self._translate_errors():
                distributed.all_reduce(tensor)
        return tensor

    def select_local_indices(self, costs: Sequence[float]) -> list[int]:
        """Give each task, the costliest first, to the least loaded rank, and return this rank's."""
        loads, indices = [0.0] * self.size, []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            if rank == self.rank:
                indices.append(index)
        return indices

    def distribute_tasks[T](
        self, tasks: Sequence[Callable[[], T]], costs: Sequence[float] = ()
    ) -> list[T]:
        """Run each task on one rank, the costliest on rank 0, and return all results to all."""
        local_indices = self.select_local_indices(costs or [1.0] * len(tasks))
        local_results = {index: tasks[index]() for index in local_indices}
        results = ChainMap(*self.all_gather_object(local_results))
        return [results[index] for index in range(len(tasks))]

    def run_on_rank_zero[T](self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0 only, and return its result on every rank."""
        return self.distribute_tasks([task])[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ResumableError(
                f"Another process of this run has died, or process {self.rank} cannot reach it: "
                + str(error).partition("\n")[0]
            ) from error


SINGLE_PROCESS = ProcessGroup()
