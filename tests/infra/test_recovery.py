"""A resumed run has the correct result after damage to any file in the work directory."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from file_damage import flip_bit, truncate_file

from menobit.errors import ResumableError
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.infra.record_files import is_record_intact
from menobit.infra.resume_store import ResumeStore
from menobit.infra.workspace import open_workspace, recover_store

EXPECTED_RESULT = 2 * (1 + 2 + 3) + 100


def run_job(directory, before_step=int):
    """Return the result of two dependent stages, and the steps that had to be computed."""
    computed_steps = []
    with open_workspace(directory, SINGLE_PROCESS, math.inf, keep_directory=True) as workspace:
        outer = workspace.resume_store.create_namespace("outer")
        inner = outer.create_namespace("inner")
        state = workspace.offload_store.create_cache([torch.zeros(50)])

        def compute_outer():
            computed_steps.append("outer")
            outer["factor"], outer["optional"] = torch.tensor(2), 100

        outer.get_or_compute("done", compute_outer)
        for step in inner.iterate_steps("sum", "123", [state], int):
            before_step(step)
            computed_steps.append(step)
            inner[step] = outer["factor"] * int(step)
            state[0] = state[0] + inner[step]
        assert sum(inner[step] for step in "123") == state[0].unique().item()
        return state[0][0] + (outer["optional"] if "optional" in outer else 0), computed_steps


def interrupt_last_step(step):
    if step == "3":
        raise KeyboardInterrupt


@pytest.fixture
def directory(tmp_path):
    """The work directory of an interrupted job."""
    with pytest.raises(KeyboardInterrupt):
        run_job(tmp_path / "work", interrupt_last_step)
    return tmp_path / "work"


@pytest.mark.parametrize("damage_file", [flip_bit, truncate_file, Path.unlink])
def test_damaged_file_recomputes_only_dependent_stages(directory, damage_file):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(paths) == 10
    for index, path in enumerate(paths):
        copy = shutil.copytree(directory, directory.with_name(str(index)))
        damage_file(copy / path.relative_to(directory))
        expected_steps = ["3"] if path.name == "@spare" else ["1", "2", "3"]
        if path.parent.name.startswith("outer"):
            expected_steps.insert(0, "outer")
        assert run_job(copy) == (EXPECTED_RESULT, expected_steps), path


def test_checksum_covers_every_byte_and_the_name(directory):
    path = next(directory.glob("*/outer-*/@index"))
    for index in range(path.stat().st_size):
        flip_bit(path, index)
        assert not is_record_intact(path)
        flip_bit(path, index)
    assert is_record_intact(path)
    assert not is_record_intact(path.rename(path.with_name("other")))


@pytest.mark.parametrize("damage_file", [flip_bit, Path.unlink])
def test_damage_during_run_raises_and_next_run_recovers(directory, damage_file):
    with pytest.raises(ResumableError, match="factor is missing or damaged"):
        run_job(directory, lambda _: damage_file(next(directory.rglob("factor"))))
    assert run_job(directory) == (EXPECTED_RESULT, ["outer", "1", "2", "3"])


def test_hidden_files_cause_no_recomputation(directory):
    for path, _, _ in [*directory.walk()]:
        (path / ".DS_Store").write_text("view settings")
    assert run_job(directory) == (EXPECTED_RESULT, ["3"])
    assert run_job(directory) == (EXPECTED_RESULT, [])


def test_recovery_drops_uncommitted_record(tmp_path):
    store = ResumeStore(tmp_path, SINGLE_PROCESS).create_namespace("stage")
    store.get_or_compute("committed", int)
    store["uncommitted"] = 1
    recover_store(ResumeStore(tmp_path, SINGLE_PROCESS))
    assert "committed" in store and "uncommitted" not in store


def test_rank_recomputes_stage_damaged_on_another_rank(directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            ProcessGroup, "all_gather_object", lambda _, stages: [stages, {("outer", "inner")}]
        )
        recover_store(ResumeStore(directory / "0", ProcessGroup(size=2)))
    assert run_job(directory) == (EXPECTED_RESULT, ["1", "2", "3"])
