"""A memory limit changes where tensors are stored, and never the result."""

import gc
import math
from dataclasses import replace

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import read_weight_bytes, shrink_plan

import menobit
from menobit import MenobitError
from menobit.infra import offload
from menobit.infra.progress import ignore_progress
from menobit.pipeline.estimates import BlockwiseWorkload


def minimize_memory(plan):
    return replace(plan, memory=plan.estimates.least_memory_bytes)


@pytest.mark.parametrize("name", ["model.gguf", "directory"])
def test_memory_limit_never_changes_result(tiny_model, output, monkeypatch, name):
    offload_calls, initialize = [], offload._MappedTensor.__init__
    monkeypatch.setattr(
        offload._MappedTensor,
        "__init__",
        lambda *args: offload_calls.append(1) or initialize(*args),
    )
    plan = shrink_plan(menobit.plan(tiny_model(), output.with_name(name), bits=6, overwrite=True))
    minimal_plan, outputs, counts = minimize_memory(plan), set(), []
    medium_plan = replace(
        minimal_plan, memory=minimal_plan.memory + offload.HEAP_SLACK_BYTES + 200_000
    )
    for limited_plan in (plan, medium_plan, minimal_plan):
        result = menobit.run(limited_plan)
        outputs.add((read_weight_bytes(result.path), result.score, tuple(result.answers)))
        counts.append(len(offload_calls) - sum(counts))
    assert len(outputs) == 1
    assert counts[0] < counts[1] < counts[2]


def test_insufficient_memory_is_refused_with_the_minimum(tiny_model, output):
    minimum = menobit.plan(tiny_model(), output).estimates.least_memory_bytes
    with pytest.raises(MenobitError, match=f"{minimum:,} bytes"):
        menobit.plan(tiny_model(), output, memory=minimum - 1)
    assert menobit.plan(tiny_model(), output, memory=minimum).estimates.memory_bytes <= minimum


def test_disk_estimate_excludes_output_hessians_of_experts(tmp_path, output_directory, monkeypatch):
    models = [
        save_tiny_architecture(tmp_path / str(n), "mixtral", num_local_experts=n) for n in (4, 16)
    ]

    def estimate_disk_bytes():
        return [
            menobit.plan(model, output_directory, format="int4-g32").estimates.disk_bytes
            for model in models
        ]

    monkeypatch.setattr("menobit.calibration.fisher._MIN_OUTPUT_HESSIAN_TOKENS", 0)
    with_factors = estimate_disk_bytes()
    monkeypatch.setattr("menobit.calibration.fisher._MIN_OUTPUT_HESSIAN_TOKENS", math.inf)
    few_experts, many_experts = (
        larger - smaller
        for larger, smaller in zip(with_factors, estimate_disk_bytes(), strict=True)
    )
    assert few_experts > 1000 and many_experts == pytest.approx(few_experts, abs=2)


def test_estimate_covers_cached_activations_of_experts(tmp_path, output_directory, monkeypatch):
    routing = {"num_local_experts": 8, "num_experts_per_tok": 4}
    model = save_tiny_architecture(tmp_path / "model", "granitemoe", **routing)
    plan = shrink_plan(menobit.plan(model, output_directory, format="int4-g32"))
    plan = replace(plan, config=replace(plan.config, min_tuning_kl=math.inf))
    stages, peaks, store_tensor = [], {}, offload.OffloadStore.store_tensor

    def record_peak(store, tensor):
        stored = store_tensor(store, tensor)
        peaks[stages[-1] if stages else None] = store.peak_resident_bytes
        return stored

    def start_stage(stage, step_count):
        stages.append(stage)
        return ignore_progress(stage, step_count)

    monkeypatch.setattr(offload.OffloadStore, "store_tensor", record_peak)
    menobit.run(plan, start_stage)
    estimate = BlockwiseWorkload(plan)._estimate_footprints(0)[1].offloadable
    assert 0.6 * estimate < peaks["Quantizing"] <= estimate


def test_batch_memory_counts_only_active_experts(tmp_path, output_directory):
    def estimate_added_bytes(expert_count):
        settings = {"num_local_experts": expert_count, "max_position_embeddings": 8192}
        model = save_tiny_architecture(tmp_path / str(expert_count), "mixtral", **settings)
        plans = (menobit.plan(model, output_directory, calibration_length=n) for n in (2048, 4096))
        short, long = (plan.estimates.least_memory_bytes for plan in plans)
        return long - short

    assert estimate_added_bytes(32) == pytest.approx(estimate_added_bytes(4), rel=0.01)


def count_live_bytes():
    gc.collect()  # garbage is bounded separately, by `OffloadStore.release_memory`
    tensors = (obj for obj in gc.get_objects() if type(obj) in (torch.Tensor, torch.nn.Parameter))
    storages = (
        tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and not tensor.is_sparse
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("runtime", "effort", "stage_count"),
    [
        *((runtime, "default", 3) for runtime in ("llama.cpp", "torch", "vllm")),
        ("llama.cpp", "max", 4),  # which also generates calibration text
    ],
)
def test_peak_memory_of_each_stage_is_independent_of_depth(
    tiny_model, output, runtime, effort, stage_count
):
    def measure_peaks(depth):
        model, peak_bytes = tiny_model(layers=depth), {}
        path = output if runtime == "llama.cpp" else output.with_suffix("")
        plan = menobit.plan(model, path, runtime=runtime, effort=effort, overwrite=True)
        gc.collect()
        gc.freeze()  # so that only new objects are searched

        def progress(stage, steps):
            def advance(done):
                peak_bytes[stage] = max(peak_bytes.get(stage, 0), count_live_bytes())

            return advance

        menobit.run(minimize_memory(shrink_plan(plan, length=24)), progress)
        return peak_bytes

    shallow, deep = measure_peaks(3), measure_peaks(9)  # a rotation is tried on three blocks
    block_bytes = 4 * (2 * 64 * 64 + 3 * 64 * 128)
    assert len(deep) >= stage_count
    extra_blocks = {stage: max(0, deep[stage] - shallow[stage]) // block_bytes for stage in deep}
    assert extra_blocks == dict.fromkeys(deep, 0)
