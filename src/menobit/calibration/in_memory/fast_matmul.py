"""Calibrating a float32 module in bfloat16 or int16, if its outputs stay within a tolerance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from menobit.calibration.in_memory.batches import Batch
from menobit.calibration.in_memory.output_change import ReferenceOutputs
from menobit.calibration.in_memory.structure import get_head_module
from menobit.infra.precision import MAX_COMPUTE_KL, get_matmul_dtype, use_matmul_dtype
from menobit.kernels.dense.matmul import fast_matmul
from menobit.nn.hooks import patch_forward

_MAX_RELATIVE_ERROR = 0.03  # of any output


@contextmanager
def use_fastest_matmul(model: nn.Module, batches: list[Batch]) -> Iterator[None]:
    with use_matmul_dtype(select_matmul_dtype(model, batches)), use_fast_matmul(model):
        yield


def select_matmul_dtype(model: nn.Module, batches: list[Batch]) -> torch.dtype:
    """Return the device's fast dtype, unless that changes the first batch's outputs too much."""
    dtype = get_matmul_dtype(next(model.parameters()).device)
    if dtype == torch.float32 or not batches:
        return dtype
    reference = ReferenceOutputs(model, batches[:1], held_out=False)
    with use_fast_matmul(model):
        change = reference.measure_change()
    if change and change.worst_error <= _MAX_RELATIVE_ERROR and (change.kl or 0) <= MAX_COMPUTE_KL:
        return dtype
    return torch.float32


@contextmanager
def use_fast_matmul(model: nn.Module) -> Iterator[None]:
    """Make linear layers multiply in the compute dtype. Unlike autocast, outputs keep theirs."""

    def forward(layer: nn.Linear, input: Tensor) -> Tensor:
        outputs = fast_matmul(input, layer.weight.T).to(input.dtype)
        return outputs if layer.bias is None else outputs.add_(layer.bias)

    head = get_head_module(model)  # its logits stay in float32
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer is not head and "forward" not in vars(layer):
                weight = layer.weight
                if weight.dtype == torch.float32 != get_matmul_dtype(weight.device):
                    stack.enter_context(patch_forward(layer, partial(forward, layer)))
        yield
