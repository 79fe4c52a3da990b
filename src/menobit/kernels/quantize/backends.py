"""Each solver kernel for a device: Numba on a CPU, Triton on CUDA, and plain torch elsewhere."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from menobit.infra.transfers import move_to_host
from menobit.kernels.quantize import annealing, gptq, lattice
from menobit.kernels.quantize.arguments import (
    BLOCK_SIZE,
    AnnealingState,
    GptqState,
    LatticeFormat,
    Spec,
)
from menobit.kernels.quantize.reference.annealing import anneal_block
from menobit.kernels.quantize.reference.gptq import quantize_block
from menobit.kernels.quantize.row_tiles import TILE_ROWS
from menobit.kernels.quantize.self_check import CheckedKernel
from menobit.kernels.quantize.trial_problems import run_annealing_trial, run_gptq_trial
from menobit.kernels.threads import run_parallel
from menobit.sizes import ceil_div

type BlockKernel = Callable[[Any, Tensor, int], None]  # a reference function, with `spec` bound


def select_gptq_kernel(spec: Spec, device: torch.device) -> BlockKernel:
    is_lattice = isinstance(spec, LatticeFormat)
    if device.type == "cpu":
        kernel = (lattice if is_lattice else gptq).quantize_tiles
        return partial(_run_numba, kernel, TILE_ROWS, _view_as_numpy(spec))
    checked = _LATTICE_GPTQ if is_lattice else _SCALAR_GPTQ
    return partial(_fill_feedback, _select_checked(checked, device, spec))


def select_annealing_kernel(spec: Spec, device: torch.device) -> BlockKernel:
    if device.type != "cpu":
        return _select_checked(_ANNEALING, device, spec)
    is_lattice = isinstance(spec, LatticeFormat)
    kernel = annealing.anneal_lattice_rows if is_lattice else annealing.anneal_scalar_rows
    return partial(_run_numba, kernel, 1, _view_as_numpy(spec))


def anneal_on_host(spec: Spec, state: AnnealingState, gradients: Tensor, start: int) -> None:
    """Run the Numba kernel on a copy of one block of a GPU's `state`.

    The reference launches a dozen GPU kernels for each column of each sweep.
    """
    columns = slice(start, start + gradients.shape[2])
    state = state._replace(hessian=state.hessian[:, columns])
    block = AnnealingState(*(tensor[..., columns] for tensor in state))
    copy = AnnealingState(*(tensor.contiguous() for tensor in block))
    spec, copy, gradients = move_to_host((spec, copy, gradients))
    select_annealing_kernel(spec, torch.device("cpu"))(copy, gradients, 0)
    block.values.copy_(copy.values)
    block.codes.copy_(copy.codes)


def _define_kernel(
    module: str, reference: Callable[..., None], run_trial: Any, fallback: Any = None
) -> CheckedKernel:
    def load_kernel() -> Any:
        return getattr(import_module(f"{__package__}.triton.{module}"), reference.__name__)

    return CheckedKernel(module, load_kernel, reference, run_trial, fallback=fallback)


_SCALAR_GPTQ = _define_kernel("gptq", quantize_block, run_gptq_trial)
_LATTICE_GPTQ = _define_kernel("lattice", quantize_block, run_gptq_trial)
_ANNEALING = _define_kernel("annealing", anneal_block, run_annealing_trial, anneal_on_host)


def _select_checked(kernel: CheckedKernel, device: torch.device, spec: Spec) -> BlockKernel:
    """A tensor hashes by identity, so each `spec` must be created once."""
    is_cuda = device.type == "cuda"
    return partial(kernel.select_function(device, spec) if is_cuda else kernel.reference, spec)


def _fill_feedback(kernel: BlockKernel, state: GptqState, feedback: Tensor, start: int) -> None:
    """Only the Numba kernels have a faster path for empty `feedback`."""
    if not feedback.numel():
        feedback = torch.eye(BLOCK_SIZE, device=feedback.device)[None]
    kernel(state, feedback, start)


def _run_numba(
    kernel: Callable[..., None], task_rows: int, spec: Spec, state: Any, block: Tensor, start: int
) -> None:
    batch_size, row_count, _ = state.values.shape
    task_count = batch_size * ceil_div(row_count, task_rows)
    run_parallel(kernel, task_count, spec, _view_as_numpy(state), block.numpy(), start)


def _view_as_numpy(fields: Any) -> Any:
    return fields._make([field.numpy() if isinstance(field, Tensor) else field for field in fields])
