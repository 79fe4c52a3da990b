"""An interrupted run resumes from its last finished step, and ends with the same bytes."""

import errno
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from file_damage import flip_bit, truncate_file
from jobs import edit_weights, read_weight_bytes, shrink_plan

import menobit
from menobit import MenobitError
from menobit.models.execution.blockwise_model import BlockwiseModel

TARGETS = {
    "llama.cpp": {"bits": 6},
    "torch": {"format": "int8", "activations": "int8-static"},
    "vllm": {"format": "int4-g32", "kv_cache": "fp8"},
}


def create_plan(model, output, **options):
    return shrink_plan(menobit.plan(model, output, **(options or {"bits": 6})))


def create_interrupting_progress(stage_prefix, after=1):
    """Return a progress callback that raises `KeyboardInterrupt` at step `after` of a stage."""

    def progress(stage, steps):
        calls = count(1)

        def advance(done):
            if stage.startswith(stage_prefix) and next(calls) == after:
                raise KeyboardInterrupt

        return advance

    return progress


def run_until_interrupt(plan, stage="Quantizing", after=2):
    with pytest.raises(KeyboardInterrupt):
        menobit.run(plan, create_interrupting_progress(stage, after))


def run_until_disk_full(plan, failing_stage):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(stage, step_count):
        if stage.startswith(failing_stage):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        return int

    try:
        with pytest.raises(OSError) as failure:
            menobit.run(plan, limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def block_runs(monkeypatch):
    """Count how often each block is run on a batch of sequences."""
    runs, run_block = Counter(), BlockwiseModel.run_block

    def count_and_run(self, block, hidden):
        runs[block] += hidden.shape[1] > 16  # not a probe
        return run_block(self, block, hidden)

    monkeypatch.setattr(BlockwiseModel, "run_block", count_and_run)
    return runs


@pytest.mark.parametrize("runtime", TARGETS)
def test_interrupt_in_any_stage_repeats_no_finished_block(tiny_model, output, block_runs, runtime):
    output = output if runtime == "llama.cpp" else output.with_suffix("")
    options = TARGETS[runtime] | {"runtime": runtime}
    baseline = menobit.run(create_plan(tiny_model(), output.with_stem("clean"), **options))
    expected, plan = Counter(block_runs), create_plan(tiny_model(), output, **options)
    block_runs.clear()
    for stage in ("Collecting", "Computing", "Quantizing", "Verifying"):
        for after in (1, 2, 2):
            run_until_interrupt(plan, stage, after)
            assert not output.exists()
    result = menobit.run(plan)
    assert block_runs == expected
    assert read_weight_bytes(output) == read_weight_bytes(baseline.path)
    assert (result.score, result.answers) == (baseline.score, baseline.answers)
    assert result.damping == baseline.damping
    assert not [name for name in list_names(output.parent) if "partial" in name or "work" in name]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_random_kills_leave_output_identical(mutable_model, output):
    before, tests_directory = read_weight_bytes(mutable_model), Path(__file__).parents[1]
    command = [sys.executable, tests_directory / "kill_and_resume.py", mutable_model, output, "20"]
    subprocess.run(command, check=True)
    assert output.read_bytes() == output.with_stem("clean").read_bytes()
    assert read_weight_bytes(mutable_model) == before
    assert {Path(name).suffix for name in list_names(output.parent)} == {".gguf", ".json", ".md"}


def test_full_disk_in_any_stage_keeps_previous_file(tiny_model, output):
    baseline = menobit.run(create_plan(tiny_model(), output.with_stem("clean")))
    output.write_bytes(b"old")
    plan = create_plan(tiny_model(), output, bits=6, overwrite=True)
    for failing_stage in ("Collecting", "Computing", "Quantizing", "Verifying"):
        run_until_disk_full(plan, failing_stage)
        assert output.read_bytes() == b"old"
        assert not [*output.parent.glob("*.partial")]
    assert read_weight_bytes(menobit.run(plan).path) == read_weight_bytes(baseline.path)


@pytest.mark.parametrize("change", ["weights", "text", "seed", "formats", "effort"])
def test_changed_model_text_or_options_reuse_no_stale_records(mutable_model, output, change):
    text = mutable_model.parent / "text.txt"
    text.write_text("The mill stood by the river, and its wheel turned all day. " * 400)
    options = {"bits": 6, "calibration": text}
    run_until_interrupt(create_plan(mutable_model, output, **options), after=3)
    if change == "weights":
        times = (mutable_model / "model.safetensors").stat()
        with edit_weights(mutable_model) as weights:
            weights["model.layers.0.mlp.up_proj.weight"] *= -1
        os.utime(mutable_model / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "text":
        text.write_text("def wheel(turns): return [turn * 2 for turn in turns]\n" * 400)
    options |= {
        "seed": {"seed": 1},
        "formats": {"overrides": {"layers.0.*": "q8_0"}, "bits": 7},
        "effort": {"effort": "fast"},
    }.get(change, {})
    resumed, baseline = (
        menobit.run(create_plan(mutable_model, path, **options))
        for path in (output, output.with_stem("b"))
    )
    assert read_weight_bytes(resumed.path) == read_weight_bytes(baseline.path)


def test_refusal_keeps_work_directory_of_earlier_run(tiny_model, mutable_model, output):
    run_until_interrupt(create_plan(tiny_model(), output))
    with edit_weights(mutable_model) as weights:
        weights["model.norm.weight"][0] = float("nan")
    with pytest.raises(MenobitError, match="NaN"):
        menobit.run(create_plan(mutable_model, output))
    stages = []
    menobit.run(create_plan(tiny_model(), output), lambda stage, _: stages.append(stage) or int)
    assert stages[0] == "Quantizing"


def test_sizes_share_sensitivity_analysis_and_match_separate_runs(tiny_model, output):
    minimum = menobit.plan(tiny_model(), output).smallest_bytes
    sizes, stages = [minimum + 10_000, f"{minimum // 1000 + 30} kB"], Counter()
    plans = menobit.plan_sizes(tiny_model(), output.with_stem("m-{size}"), sizes)
    results = menobit.run_all(
        [*map(shrink_plan, plans)], lambda stage, _: stages.update([stage]) or int
    )
    assert (stages["Collecting Hessians"], stages["Quantizing"]) == (1, 2)
    assert [r.path.name for r in results] == [f"m-{str(s).replace(' ', '')}.gguf" for s in sizes]
    assert results[0].bytes < results[1].bytes == results[1].path.stat().st_size
    separate = menobit.run(create_plan(tiny_model(), output, size=sizes[1]))
    assert read_weight_bytes(separate.path) == read_weight_bytes(results[1].path)
    with pytest.raises(MenobitError, match=r"needs \{size\}"):
        menobit.plan_sizes(tiny_model(), output.with_stem("m"), sizes)


def test_no_size_is_committed_until_all_are_staged(tiny_model, output, monkeypatch):
    plans = menobit.plan_sizes(tiny_model(), output.with_stem("m-{size}"), ["140kB", "150kB"])
    syncs = count()  # two for each output

    def fail_last_sync(path):
        if path.suffix == ".partial" and next(syncs) == 3:
            raise OSError(errno.EIO, "injected")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
        patch.setattr("menobit.paths.sync_path", fail_last_sync)
        menobit.run_all([*map(shrink_plan, plans)])
    assert list_names(output.parent) == ["m-140kB.gguf.menobit-work"]


DAMAGED_RECORDS = {
    "quantization.*.states": (flip_bit, "Quantizing"),
    "model.layers.0.mlp.up_proj.weight": (flip_bit, "Quantizing"),
    "summary*": (Path.unlink, "Quantizing"),  # read only if it exists
    "losses": (truncate_file, "Collecting"),
    "head*inputs*": (flip_bit, "Collecting"),  # left by a finished stage for a later one
}


def test_damaged_stage_is_recomputed_to_same_bytes(tiny_model, output_directory):
    baseline = menobit.run(
        create_plan(tiny_model(), output_directory.with_name("clean"), **TARGETS["torch"])
    )
    plan = create_plan(tiny_model(), output_directory, **TARGETS["torch"])
    run_until_interrupt(plan)
    work_copy = shutil.copytree(plan.work_dir, output_directory.with_name("copy"))
    stages = []
    for pattern, (damage_file, expected_stage) in DAMAGED_RECORDS.items():
        shutil.copytree(work_copy, plan.work_dir, dirs_exist_ok=True)
        damage_file(next(plan.work_dir.rglob(pattern)))
        stages.clear()
        menobit.run(plan, lambda stage, _: stages.append(stage) or int)
        assert stages[0].startswith(expected_stage), pattern
        assert read_weight_bytes(output_directory) == read_weight_bytes(baseline.path), pattern
        shutil.rmtree(output_directory)


def test_explicit_work_dir_keeps_sensitivity_analysis_and_user_files(tiny_model, output, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (scratch / "notes.txt").write_text("mine")
    menobit.run(create_plan(tiny_model(), output, bits=8, work_dir=scratch))
    stages, second_plan = (
        [],
        create_plan(tiny_model(), output.with_stem("b"), bits=7, work_dir=scratch),
    )
    menobit.run(second_plan, lambda stage, _: stages.append(stage) or int)
    assert stages[0] == "Quantizing"
    assert list_names(scratch) == ["menobit-work", "notes.txt"]
    assert not [*scratch.rglob("quantized-*")]
    assert (scratch / "menobit-work" / "0").stat().st_mode & 0o077 == 0


def test_max_kl_search_resumes_without_repeating_attempts(tiny_model, output, block_runs):
    baseline = menobit.run(create_plan(tiny_model(), output.with_stem("clean"), max_kl=0.01))
    expected, plan = Counter(block_runs), create_plan(tiny_model(), output, max_kl=0.01)
    block_runs.clear()
    attempts = count()

    def interrupt_second_attempt(stage, step_count):
        is_retry = stage == "Quantizing" and next(attempts)
        return create_interrupting_progress(stage)(stage, step_count) if is_retry else int

    with suppress(KeyboardInterrupt):
        menobit.run(plan, interrupt_second_attempt)
    assert not output.exists()
    assert read_weight_bytes(menobit.run(plan).path) == read_weight_bytes(baseline.path)
    assert block_runs == expected


def test_concurrent_runs_cannot_share_work_directory(tiny_model, output):
    plan = create_plan(tiny_model(), output)

    def start_concurrent_run(stage, steps):
        with pytest.raises(MenobitError, match="Another run is working in"):
            menobit.run(plan)
        return int

    assert menobit.run(plan, start_concurrent_run).path.exists()


def test_work_directory_survives_output_created_during_run(tiny_model, output, block_runs):
    plan = create_plan(tiny_model(), output)
    with pytest.raises(MenobitError, match="exists"):
        menobit.run(plan, lambda stage, steps: output.write_bytes(b"new") and int)
    output.unlink()
    block_runs.clear()
    menobit.run(plan)
    assert not block_runs.total()
