"""Whole jobs on a CUDA device, which is the simulated one unless there is a GPU."""

import copy
import functools
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import shrink_plan
from networks import create_conv_model, create_model_and_batch
from simulated_cuda import use_cuda
from simulated_cuda.trace import count_by_location

import menobit
from menobit.algorithms import output_hessian
from menobit.calibration import fisher
from menobit.calibration.tasks import run_tasks

# The devices round differently, so they select different codes, and few tokens are scored.
MAX_KL_RATIO = 1.5


@dataclass(frozen=True)
class Job:
    runtime: str
    effort: str
    options: dict = field(hash=False)
    expert_count: int = 0  # 0 for a dense model
    width: int = 64
    depth: int = 1

    def __str__(self):
        goal = " ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.runtime} {self.effort} {goal} experts={self.expert_count}"


# With a fixed format, every block of these takes the same path.
MIXTURE_JOBS = [
    Job("vllm", "fast", {"format": "int4-g32"}, expert_count=4),
    Job("llama.cpp", "max", {"format": "q4_0"}, expert_count=4),
]
SUPERBLOCK_JOBS = [
    Job("llama.cpp", "default", {"format": "q4_k", "reparameterize": True}, width=256),
    Job("llama.cpp-hadamard", "fast", {"bits": 3}, width=256),
]
DIRECTORY_JOBS = [
    Job("vllm", "fast", {"format": "nvfp4", "activations": "nvfp4", "kv_cache": "fp8"}),
    Job("torch", "default", {"bits": 5}),  # trellises, in tiers
]
JOBS = [
    *MIXTURE_JOBS,
    *SUPERBLOCK_JOBS,
    *DIRECTORY_JOBS,
    Job("vllm", "default", {"bits": 10}),
    Job("vllm", "max", {"format": "int8-row", "activations": "int8"}),
    Job("torch", "fast", {"format": "trellis3"}, expert_count=4),
]


@pytest.fixture(scope="module")
def run_job(tiny_model, tmp_path_factory):
    """Return a cached function of a job, a device and a repetition, for its result and trace."""

    @functools.cache
    def save_model(expert_count, width, depth):
        if not expert_count:
            return tiny_model(width=width, layers=depth)
        sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_hidden_layers": depth}
        directory = tmp_path_factory.mktemp("mixture")
        routing = {"num_experts": expert_count, "norm_topk_prob": True}
        return save_tiny_architecture(directory, "qwen3_moe", **routing, **sizes)

    def run_plan(job, device, *progress):
        model = save_model(job.expert_count, job.width, job.depth)
        name = "model.gguf" if job.runtime.startswith("llama.cpp") else "model"
        output = tmp_path_factory.mktemp("output") / name
        options = {"runtime": job.runtime, "effort": job.effort, "device": device}
        with pytest.MonkeyPatch.context() as monkeypatch:
            if job.effort != "fast":  # a real run has enough tokens for output Hessians
                monkeypatch.setattr(fisher, "_MIN_OUTPUT_HESSIAN_TOKENS", 0)
                monkeypatch.setattr(output_hessian, "_MIN_AGREEMENT", -1)
            plan = menobit.plan(model, output, **options, **job.options)
            return menobit.run(shrink_plan(plan), *progress)

    @functools.cache
    def run(job, device="cuda", repetition=0):
        if device == "cpu":
            return run_plan(job, device), None
        with use_cuda() as trace:
            return run_plan(job, device, trace.start_stage), trace

    return run


def trace_warm_run(run_job, job):
    """Repeat `job`, since a kernel's self-check and a table's upload synchronize on first use."""
    run_job(job)
    return run_job(job, repetition=1)[1]


def format_counts(counts):
    return "".join(f"\n{count:+6} {location}" for location, count in counts.most_common() if count)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_job_has_kl_of_cpu_run(run_job, job):
    (result, trace), (expected, _) = run_job(job), run_job(job, "cpu")
    assert trace.synchronizations, "The job did not use the device."
    assert 1 / MAX_KL_RATIO < result.score.kl / expected.score.kl < MAX_KL_RATIO


@pytest.mark.sampled(2)
@pytest.mark.parametrize("job", MIXTURE_JOBS + SUPERBLOCK_JOBS + DIRECTORY_JOBS, ids=str)
def test_solving_neither_synchronizes_nor_copies_to_host(run_job, job):
    trace = trace_warm_run(run_job, job)
    records = [r for r in trace.synchronizations + trace.host_copies if r.is_inside(run_tasks)]
    if records:
        pytest.fail(f"Inside run_tasks:{format_counts(count_by_location(records))}", pytrace=False)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("job", MIXTURE_JOBS, ids=str)
def test_synchronizations_per_block_depend_on_neither_width_nor_experts(run_job, job):
    def count_per_block(job):
        shallow, deep = trace_warm_run(run_job, job), run_job(replace(job, depth=2))[1]
        counts = count_by_location(deep.synchronizations)
        counts.subtract(count_by_location(shallow.synchronizations))
        stage_counts = Counter(record.stage for record in deep.synchronizations)
        stage_counts.subtract(record.stage for record in shallow.synchronizations)
        return stage_counts, counts

    expected, expected_by_location = count_per_block(job)
    actual, by_location = count_per_block(replace(job, width=288, expert_count=7))
    by_location.subtract(expected_by_location)
    assert actual == expected, f"A wider block with more experts adds:{format_counts(by_location)}"


def test_compare_matches_cpu(run_job, tiny_model):
    candidates = [run_job(job)[0].path for job in DIRECTORY_JOBS]
    model = tiny_model(width=64, layers=1)
    options = {"windows": 4, "context": 48, "answers": False}
    expected = menobit.compare(model, candidates, device="cpu", **options)
    with use_cuda():
        actual = menobit.compare(model, candidates, device="cuda", **options)
    assert [each.kl for each in actual] == pytest.approx([each.kl for each in expected], rel=0.05)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"bits": 8, "effort": "fast"}),
        ("gpt2", {"format": "int4-g32", "effort": "default", "reparameterize": True}),
        ("convolution", {"format": "int4", "method": "gptq", "activations": "int8-static"}),
    ],
    ids=str,
)
def test_module_is_quantized_on_its_device(family, options):
    if family == "convolution":
        model, batch = create_conv_model().eval(), torch.randn(4, 3, 16, 16)
    else:
        model, batch = create_model_and_batch(family)[0], torch.randint(3, 96, (8, 32))
    expected = menobit.quantize(copy.deepcopy(model), calibration=[batch], **options)
    with use_cuda():
        menobit.quantize(model.cuda(), calibration=[batch.cuda()], **options)
        assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    ratio = model.quantization_report.output.error / expected.quantization_report.output.error
    assert 1 / MAX_KL_RATIO < ratio**2 < MAX_KL_RATIO
