"""The trellis search for a device: Numba on a CPU, Triton on CUDA, and plain torch elsewhere."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from menobit.formats.trellis import Trellis
from menobit.infra.transfers import move_to_device
from menobit.kernels.quantize import trellis
from menobit.kernels.quantize.reference import trellis as reference
from menobit.kernels.quantize.self_check import CheckedKernel
from menobit.kernels.quantize.trellis_arguments import (
    WINDOW_SIZE,
    SearchState,
    TrellisSpec,
    Window,
    create_trellis_spec,
)

type Search = Callable[[TrellisSpec, SearchState, Window, Tensor], None]


def select_trellis_search(
    codebook: Trellis, beam_width: int, device: torch.device, error_dtype: torch.dtype
) -> Callable[[SearchState, Window, Tensor], None]:
    search: Search = trellis.search_window if device.type == "cpu" else reference.search_window
    if device.type == "cuda":
        search = _TRITON_SEARCH.select_function(device, codebook, beam_width, error_dtype)
    return partial(search, create_trellis_spec(codebook, beam_width, device))


def run_search_trial(
    search: Search,
    device: torch.device,
    codebook: Trellis,
    beam_width: int,
    error_dtype: torch.dtype,
    row_count: int = 8,
    window_sizes: tuple[int, int] = (WINDOW_SIZE, 37),
) -> list[Tensor]:
    """Search two overlapping windows. The inputs have so few bits that their sums are exact."""
    generator = torch.Generator().manual_seed(0)

    def sample_multiples(unit: float, deviation: float, *shape: int) -> Tensor:
        normal = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return move_to_device((normal * deviation / unit).round() * unit, device)

    starts = 0, window_sizes[0] * 3 // 16 * 4
    weights = sample_multiples(1 / 4, 45, row_count, starts[1] + window_sizes[1])
    state = SearchState.allocate(weights, error_dtype)
    for start, size in zip(starts, window_sizes, strict=True):
        feedback = sample_multiples(1 / 16, 0.1, WINDOW_SIZE, WINDOW_SIZE).triu(1)
        window = Window(start, sample_multiples(1, 1, size).exp2(), feedback)
        updates = sample_multiples(1, 4, row_count, size if start else 0).to(error_dtype)
        search(create_trellis_spec(codebook, beam_width, device), state, window, updates)
    return [*state[1:]]


def _load_triton_search() -> Search:
    search: Search = import_module(f"{__package__}.triton.trellis").search_window
    return search


_TRITON_SEARCH = CheckedKernel[Search](
    "trellis", _load_triton_search, reference.search_window, run_search_trial
)
