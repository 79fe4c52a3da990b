"""The solver's Numba and Triton kernels against their plain-torch reference."""

import dataclasses
import functools

import pytest
import torch
from triton_compiler import compile_launches
from triton_interpreter import DEVICE, check_memory_accesses

from menobit.algorithms.scale_search import create_kernel_format
from menobit.formats import FORMATS, parse_format
from menobit.kernels.quantize import backends
from menobit.kernels.quantize.arguments import LatticeFormat
from menobit.kernels.quantize.reference.annealing import anneal_block
from menobit.kernels.quantize.reference.gptq import quantize_block
from menobit.kernels.quantize.trial_problems import run_annealing_trial, run_gptq_trial

CPU = torch.device("cpu")
GGUF_FORMATS = [name for name, format in FORMATS.items() if format.codebook]
OTHER_FORMATS = ["int3-g4-asym", "int4-g128-positive", "int2-g64-offset", "nvfp4", "mxfp4", "nf4"]
# A format and its candidate count, which is 0 for fixed scales.
FIXED_SCALES = [("int4-row", 0), ("fp8-e4m3-row", 0), ("nf4-row", 0)]


def create_spec(name, candidate_count, device=CPU):
    format = parse_format(name.removesuffix("-positive"))
    format = dataclasses.replace(format, has_positive_scales=name.endswith("-positive"))
    return create_kernel_format(format, candidate_count, torch.device(device))


def load_triton_gptq(spec):
    pytest.importorskip("triton")
    from menobit.kernels.quantize.triton import gptq, lattice

    return (lattice if isinstance(spec, LatticeFormat) else gptq).quantize_block


def load_triton_annealing():
    return pytest.importorskip("menobit.kernels.quantize.triton.annealing").anneal_block


def compute_matching_fraction(actual, expected):
    """A rounding difference can change a row's later codes, so the tests count equal rows."""
    pairs = zip(actual, expected, strict=True)
    matches = [torch.isclose(a.float(), b.float(), 1e-4, 1e-6).all(1) for a, b in pairs]
    return torch.stack(matches).all(0).float().mean()


@pytest.mark.parametrize(
    ("name", "candidate_count"),
    [(name, 12) for name in GGUF_FORMATS + OTHER_FORMATS] + FIXED_SCALES,
)
def test_numba_gptq_equals_reference(name, candidate_count):
    spec = create_spec(name, candidate_count)
    run_trial = functools.partial(run_gptq_trial, device=CPU, spec=spec, row_count=11)
    actual = run_trial(lambda _, *arguments: backends.select_gptq_kernel(spec, CPU)(*arguments))
    assert compute_matching_fraction(actual, run_trial(quantize_block)) > 0.9


@pytest.mark.parametrize("name", ["q4_0", "iq4_xs", "fp8-e4m3-g32", "iq2_xs", "iq2_s", "iq3_xxs"])
def test_numba_annealing_equals_reference(name):
    spec = create_spec(name, 1)
    kernel = backends.select_annealing_kernel(spec, CPU)
    run_trial = functools.partial(run_annealing_trial, device=CPU, spec=spec)
    expected = run_trial(anneal_block)
    assert compute_matching_fraction(run_trial(lambda _, *rest: kernel(*rest)), expected) > 0.9
    assert compute_matching_fraction(run_trial(lambda *_: None), expected) < 0.2


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "candidate_count"),
    [
        ("int3-g4-asym", 40),
        *((name, 12) for name in ("q4_0", "q2_k", "q3_k", "iq3_xxs", "int4-g8-positive", "nvfp4")),
        *((name, 12) for name in ("int2-g8-offset", "mxfp4", "nf4-g8")),
        *FIXED_SCALES,
    ],
)
def test_triton_gptq_equals_reference(name, candidate_count, monkeypatch):
    spec = create_spec(name, candidate_count, DEVICE)
    if spec.max_sub_scale and not isinstance(spec, LatticeFormat):  # the interpreter is slow
        spec = spec._replace(superblock_size=2 * spec.group_size)
    kernel = load_triton_gptq(spec)
    check_memory_accesses(monkeypatch)
    run_trial = functools.partial(run_gptq_trial, device=DEVICE, spec=spec, row_count=1)
    assert compute_matching_fraction(run_trial(kernel), run_trial(quantize_block)) == 1


@pytest.mark.parametrize(
    ("name", "width"), [("q4_0", 75), ("iq4_nl", 75), ("iq2_xs", 272), ("iq3_xxs", 40)]
)
def test_triton_annealing_equals_reference(name, width, monkeypatch):
    spec, kernel = create_spec(name, 1, DEVICE), load_triton_annealing()
    check_memory_accesses(monkeypatch)
    run_trial = functools.partial(
        run_annealing_trial, device=DEVICE, spec=spec, width=width, row_count=1
    )
    assert compute_matching_fraction(run_trial(kernel), run_trial(anneal_block)) == 1


@pytest.mark.parametrize("name", ["q4_0", "iq3_xxs"])
def test_failed_annealing_kernel_falls_back_to_the_host(name):
    spec = create_spec(name, 1, DEVICE)
    broken = dataclasses.replace(backends._ANNEALING, load_kernel=lambda: lambda *_: None)
    fallback = broken.select_function(torch.device(DEVICE), spec)
    assert fallback is backends.anneal_on_host
    run_trial = functools.partial(run_annealing_trial, device=DEVICE, spec=spec)
    assert compute_matching_fraction(run_trial(fallback), run_trial(anneal_block)) > 0.9


def launch_kernel(name, candidate_count, annealing_width):
    spec = create_spec(name, candidate_count)
    if annealing_width:
        run_annealing_trial(load_triton_annealing(), CPU, spec, annealing_width)
    else:
        run_gptq_trial(load_triton_gptq(spec), CPU, spec)


def test_triton_kernels_compile_without_spills():
    pytest.importorskip("triton")
    launches = [("q4_k", 32, 0), ("int4-g128", 32, 0), ("iq4_nl", 32, 0), ("int8-row", 0, 0)]
    launches += [("iq3_s", 32, 0), ("q4_k", 32, 256), ("iq3_s", 32, 256)]
    cases = [(capability, *launch) for capability in (80, 90) for launch in launches]
    for case, kernels in zip(cases, compile_launches(launch_kernel, cases), strict=True):
        [kernel] = kernels.values()
        assert not kernel["spills"], case
