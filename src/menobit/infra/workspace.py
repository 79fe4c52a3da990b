"""The work directory, in which a run keeps its resume store and offloaded tensors."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from menobit.errors import MenobitError, ResumableError
from menobit.infra.offload import OffloadStore
from menobit.infra.process_group import ProcessGroup
from menobit.infra.record_files import RESERVED_PREFIX, RecordIndex
from menobit.infra.resume_store import ResumeStore

WORK_DIRECTORY_SUFFIX = "menobit-work"
_MIN_SECONDS_TO_KEEP = 120  # a longer failed run is kept, since another goal may reuse it


@dataclass(frozen=True)
class Workspace:
    resume_store: ResumeStore
    offload_store: OffloadStore

    @property
    def process_group(self) -> ProcessGroup:
        return self.resume_store.process_group

    @property
    def rank_local(self) -> Workspace:
        return replace(self, resume_store=self.resume_store.rank_local)

    def create_namespace(self, name: str, *key_parts: object) -> Workspace:
        return replace(self, resume_store=self.resume_store.create_namespace(name, *key_parts))


@contextmanager
def open_workspace(
    directory: Path, process_group: ProcessGroup, budget_bytes: float, keep_directory: bool = False
) -> Iterator[Workspace]:
    """Lock and open this rank's subdirectory of `directory`, so machines need no shared disk.

    Unless `keep_directory`, it is removed after success. A new one is also removed after a
    `MenobitError` within `_MIN_SECONDS_TO_KEEP`, unless that is a `ResumableError`.
    """
    root, start_time = directory / str(process_group.rank), time.monotonic()
    is_new, should_remove = not root.exists(), False
    root.mkdir(0o700, parents=True, exist_ok=True)  # private, since it holds the calibration text
    try:
        lock = FileLock(root / f"{RESERVED_PREFIX}lock").acquire(timeout=0)
    except Timeout:
        raise MenobitError(f"Another run is working in {directory}.") from None
    with lock:
        try:
            for leftover in [*root.glob("offload"), *root.rglob("old-*")]:
                shutil.rmtree(leftover, ignore_errors=True)  # one may contain another
            recover_store(resume_store := ResumeStore(root, process_group))
            (root / "offload").mkdir()
            yield Workspace(resume_store, OffloadStore(root / "offload", budget_bytes))
            should_remove = True
        except MenobitError as error:
            is_early = time.monotonic() - start_time < _MIN_SECONDS_TO_KEEP
            should_remove = is_new and is_early and not isinstance(error, ResumableError)
            raise
        finally:
            if should_remove and not keep_directory:
                _remove_rank_directory(root, process_group)


def recover_store(store: ResumeStore) -> None:
    """Leave only committed, intact records. Every rank must call this.

    `iterate_steps` keeps only its latest snapshot, so one step cannot be redone alone. A namespace
    with a damaged record is therefore emptied, along with its children, which depend on it.
    """
    root, process_group = store.directory, store.process_group
    directories = [directory for directory, _, _ in root.walk()]
    damaged = [path for path in directories if not RecordIndex(path).are_records_intact()]
    if process_group.size > 1:
        # All ranks redo the same stages. Their digests may differ, so only names are compared.
        local_stages = {_get_stage(path, root) for path in damaged}
        stages = set().union(*process_group.all_gather_object(local_stages))
        damaged = [path for path in directories if _get_stage(path, root) in stages]
    for directory in filter(Path.exists, damaged):
        for child in [*filter(Path.is_dir, directory.iterdir())]:
            ResumeStore(child, process_group).discard()
        RecordIndex(directory).write_names([])
    for directory in filter(Path.exists, directories):
        RecordIndex(directory).remove_uncommitted_records()


def _get_stage(directory: Path, root: Path) -> tuple[str, ...]:
    """Return the namespace names, without digests, on the path from `root` to `directory`."""
    return tuple(part.rpartition("-")[0] for part in directory.relative_to(root).parts)


def _remove_rank_directory(root: Path, process_group: ProcessGroup) -> None:
    directories = [*filter(Path.is_dir, root.iterdir())]
    if process_group.is_rank_zero:  # it also removes those of an earlier, larger process group
        rank_paths = (path for path in root.parent.iterdir() if path.name.isdecimal())
        directories += (path for path in rank_paths if int(path.name) >= process_group.size)
    for directory in directories:
        ResumeStore(directory, process_group).discard()
    shutil.rmtree(root, ignore_errors=True)  # some systems cannot delete a lock file that is held
    with suppress(OSError):  # only the last rank to exit succeeds
        root.parent.rmdir()
