"""Runs with several processes under torchrun."""

import functools
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torchrun_worker
from file_damage import flip_bit

import menobit
from menobit import MenobitError


def test_two_ranks_match_single_process_kl_and_resume_after_kill(tiny_model, tmp_path, monkeypatch):
    torchrun_worker.force_block_diagonal_factors(monkeypatch.setattr)
    (single_directory := tmp_path / "single").mkdir()

    @functools.cache
    def measure_single_process_kl(name, seed):
        (directory := single_directory / f"{name}-{seed}").mkdir()
        plan = torchrun_worker.create_plan(tiny_model(), directory, name, distributed=False)
        return menobit.run(replace(plan, recipe=replace(plan.recipe, seed=seed))).score.kl

    # These runs come first to fill Numba's cache. Otherwise each rank would compile every kernel.
    names = [*torchrun_worker.PLAN_OPTIONS][:-1]
    for name in names:
        measure_single_process_kl(name, 0)

    # The long monitor interval lets the surviving rank print its error before torchrun kills it.
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, "--monitor-interval=2", torchrun_worker.__file__]
    killed_run = subprocess.run([*command, tiny_model(), tmp_path], capture_output=True, text=True)
    assert killed_run.returncode
    assert "Another process of this run has died" in killed_run.stderr
    assert not (tmp_path / "killed.gguf").exists()
    flip_bit(next(tmp_path.glob("killed*work/1/*/*/quantized-*/quantization.*.states")))
    subprocess.run([*command, tiny_model(), tmp_path], check=True)
    assert (tmp_path / "killed.gguf").read_bytes() == (tmp_path / "uninterrupted.gguf").read_bytes()
    assert not [*tmp_path.glob("*work"), *tmp_path.glob("*partial")]

    kls, rank_one_kls = (json.loads((tmp_path / f"kl-{rank}.json").read_text()) for rank in (0, 1))
    assert kls == rank_one_kls

    # On so small a model, seeds differ by over a tenth.
    for name, kl in zip(names, kls, strict=True):
        seed_kls = []
        for seed in range(3):
            seed_kls.append(measure_single_process_kl(name, seed))
            if 0.9 * min(seed_kls) < kl < 1.1 * max(seed_kls):
                break  # further seeds could only widen the range
        assert 0.9 * min(seed_kls) < kl < 1.1 * max(seed_kls)


def test_process_group_is_opt_in_and_needs_enough_sequences(tiny_model, output, monkeypatch):
    environment = {
        "TORCHELASTIC_RUN_ID": "a",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
    }
    for name, value in (environment | {"WORLD_SIZE": "9"}).items():
        monkeypatch.setenv(name, value)
    assert menobit.plan(tiny_model(), output, effort="fast").process_group.size == 1
    with pytest.raises(MenobitError, match="9 processes need 18 sequences"):
        menobit.plan(tiny_model(), output, effort="fast", distributed=True)
