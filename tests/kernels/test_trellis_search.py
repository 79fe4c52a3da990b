"""The trellis search's Numba and Triton kernels against its plain-torch reference."""

import re

import pytest
import torch
from triton_compiler import compile_launches
from triton_interpreter import DEVICE, check_memory_accesses, patch_bfloat16

from menobit.formats import parse_format
from menobit.kernels.quantize import trellis
from menobit.kernels.quantize.reference import trellis as reference
from menobit.kernels.quantize.trellis_backends import run_search_trial


def run_trial(search, device, rate, beam_width, error_dtype=torch.float32, *sizes):
    codebook = parse_format(f"trellis{rate}").codebook
    return run_search_trial(search, torch.device(device), codebook, beam_width, error_dtype, *sizes)


def assert_equal_results(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("rate", "beam_width"), [*((rate, 32) for rate in range(2, 7)), (2, 64)])
def test_numba_search_equals_reference(rate, beam_width):
    expected = codes, levels, _ = run_trial(reference.search_window, "cpu", rate, beam_width)
    assert_equal_results(run_trial(trellis.search_window, "cpu", rate, beam_width), expected)
    assert torch.equal(parse_format(f"trellis{rate}").codebook.decode(codes), levels)


@pytest.mark.parametrize(
    ("rate", "beam_width", "error_dtype", "row_count", "window_sizes"),
    [(3, 32, torch.bfloat16, 1, (48, 19)), (5, 64, torch.float32, 3, (6, 5))],
)
def test_triton_search_equals_reference(
    monkeypatch, rate, beam_width, error_dtype, row_count, window_sizes
):
    kernel = pytest.importorskip("menobit.kernels.quantize.triton.trellis")
    sizes = row_count, window_sizes
    if DEVICE == "cpu":
        patch_bfloat16(monkeypatch)
        check_memory_accesses(monkeypatch)
    else:
        sizes = (64,)  # full windows, which take the interpreter too long
    monkeypatch.setattr(kernel, "_MAX_PROGRAMS", 2)  # so that a program searches several rows
    actual = run_trial(kernel.search_window, DEVICE, rate, beam_width, error_dtype, *sizes)
    expected = run_trial(reference.search_window, "cpu", rate, beam_width, error_dtype, *sizes)
    assert_equal_results(actual, expected)


def launch_triton_search(beam_width):
    from menobit.kernels.quantize.triton.trellis import search_window

    run_trial(search_window, "cpu", 3, beam_width, torch.bfloat16)


def test_triton_search_compiles_without_spills():
    pytest.importorskip("triton")
    for kernels in compile_launches(launch_triton_search, [(80, 64), (90, 32)]):
        [kernel] = kernels.values()
        assert kernel["spills"] == 0
        # A column's step, from the first comparison to the last, exchanges paths only in registers.
        [step] = re.findall(r"FMNMX.*SHFL\.IDX.*?FFMA", kernel["sass"], re.DOTALL)
        assert "IMNMX" in step and not re.search(r"\b(BAR|STS|LDS)", step)
