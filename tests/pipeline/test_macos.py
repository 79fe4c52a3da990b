"""Whole jobs as on a Mac: without Linux's facilities, and on a simulated MPS device."""

import ctypes
import io
import mmap
import platform
import resource
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from architectures import save_tiny_architecture
from jobs import shrink_plan
from simulated_mps import simulate_mps

import menobit
from menobit import MenobitError
from menobit.algorithms import output_hessian
from menobit.calibration import fisher
from menobit.errors import ResumableError
from menobit.infra import memory, offload
from menobit.infra.devices import parse_device
from menobit.infra.process_group import ProcessGroup
from menobit.infra.progress import ignore_progress
from menobit.infra.serialization import deserialize, serialize
from menobit.kernels.quantize import backends

MAX_KL_RATIO = 1.5  # as for CUDA: the devices select different codes, and few tokens are scored
MACOS_MAX_OPEN_FILES = 256


def run_job(model, output, progress=ignore_progress, **options):
    return menobit.run(shrink_plan(menobit.plan(model, output, **options), length=24), progress)


@pytest.fixture
def libc(monkeypatch):
    """Remove what an Apple processor and macOS lack, and return the mock of its C library."""
    library = Mock(spec=["malloc_zone_pressure_relief"])
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(memory, "ctypes", Mock(wraps=ctypes, CDLL=lambda _: library))
    monkeypatch.setattr(memory, "_CGROUP_LIMIT_PATHS", ("/absent/memory.max",))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for name in ("sched_getaffinity", "posix_fadvise", "posix_fallocate", "fdatasync"):
        monkeypatch.delattr(f"os.{name}", raising=False)
    monkeypatch.delattr(mmap, "MAP_POPULATE", raising=False)
    monkeypatch.delattr(psutil.Process, "memory_maps", raising=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    other_count = psutil.Process().num_fds()  # earlier tests may have left files open
    resource.setrlimit(resource.RLIMIT_NOFILE, (other_count + MACOS_MAX_OPEN_FILES, limits[1]))
    yield library
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_job_needs_no_linux_facility(tiny_model, output, libc, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(offload, "HEAP_SLACK_BYTES", -1e12)  # so that it always trims
    monkeypatch.setattr(offload, "gc", Mock())
    result = run_job(tiny_model(layers=1), output, format="q8_0", effort="fast")
    assert 0 < result.score.kl < 1e-3
    assert libc.malloc_zone_pressure_relief.called


def test_mps_job_has_kl_of_cpu_run(tmp_path, monkeypatch):
    options = {"runtime": "vllm", "format": "int8-row", "activations": "int8", "effort": "default"}
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    routing = {"num_experts": 2, "norm_topk_prob": True}
    model = save_tiny_architecture(tmp_path / "model", "qwen3_moe", **routing, **sizes)
    monkeypatch.setattr(fisher, "_MIN_OUTPUT_HESSIAN_TOKENS", 0)
    monkeypatch.setattr(output_hessian, "_MIN_AGREEMENT", -1)
    monkeypatch.delattr(backends, "_select_checked")  # only the Numba kernels may run
    expected = run_job(model, tmp_path / "cpu", device="cpu", **options)
    with simulate_mps() as trace:
        result = run_job(model, tmp_path / "mps", device="mps", **options)
    assert trace.synchronizations, "The job did not use the device."
    assert 1 / MAX_KL_RATIO < result.score.kl / expected.score.kl < MAX_KL_RATIO


def test_mps_job_that_runs_out_of_memory_is_resumable(tiny_model, output):
    error = RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)")
    options = {"format": "q8_0", "effort": "fast", "device": "mps"}
    with simulate_mps(), pytest.raises(ResumableError, match="mps ran out of memory"):
        run_job(tiny_model(layers=1), output, lambda *_: Mock(side_effect=error), **options)


def test_resumed_tensors_return_to_mps():
    with simulate_mps():
        restored = deserialize(io.BytesIO(serialize(torch.arange(3, device="mps"))))
        assert restored.is_mps and restored.tolist() == [0, 1, 2]


def test_mps_is_used_only_on_request_and_in_one_process(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(MenobitError, match="no device 'mps'"):
        parse_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    assert parse_device(None).type != "mps"
    assert memory.get_available_memory(parse_device("MPS")) == 1000
    with pytest.raises(MenobitError, match="torchrun needs --device cpu or cuda"):
        parse_device("mps", ProcessGroup(0, 2, 0, 2))


@pytest.mark.parametrize(
    "operation",
    [torch.Tensor.double, torch.special.ndtri, lambda t: t.to(torch.float8_e4m3fn).flip(0)],
)
def test_simulated_mps_rejects_what_mps_lacks(operation):
    with simulate_mps(), pytest.raises((TypeError, NotImplementedError), match="MPS"):
        operation(torch.ones(2, device="mps"))
