"""A workspace that keeps its records in memory, for a run that cannot be resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from menobit.infra.offload import OffloadStore
from menobit.infra.process_group import SINGLE_PROCESS
from menobit.infra.resume_store import ResumeStore
from menobit.infra.workspace import Workspace


@dataclass(frozen=True)
class MemoryStore(ResumeStore):
    records: dict[str, Any] = field(default_factory=dict)

    @property
    def rank_local(self) -> Self:
        return self

    def create_namespace(self, name: str, *key_parts: object) -> MemoryStore:
        return MemoryStore(self.directory, self.process_group)

    def __setitem__(self, name: str, record: Any) -> None:
        self.records[name] = record

    def __getitem__(self, name: str) -> Any:
        return self.records[name]

    def __contains__(self, name: str) -> bool:
        return name in self.records

    def get_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        return compute()

    def iterate_steps(
        self, name: str, steps: Sequence[str], states: object, advance: Callable[[int], None]
    ) -> Iterator[str]:
        for step in steps:
            yield step
            advance(1)


def create_memory_workspace() -> Workspace:
    return Workspace(MemoryStore(Path(), SINGLE_PROCESS), OffloadStore())
