"""Batches of experts, which share their kernel launches and host synchronizations."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby

import torch

from menobit.calibration.interfaces import Executor
from menobit.infra.memory import get_gpu_memory
from menobit.models.layer_group import LayerGroup

_CPU_BATCH_BYTES, _GPU_MEMORY_FRACTION = 200e6, 1 / 4
_BYTES_PER_HESSIAN_ENTRY, _BYTES_PER_WEIGHT = 14, 24


def get_batch_bytes(device: torch.device) -> float:
    """Return a batch's memory. It ignores `--memory`, on which results must not depend."""
    if device.type != "cuda":
        return _CPU_BATCH_BYTES
    return _GPU_MEMORY_FRACTION * get_gpu_memory(device)


def count_working_bytes(shapes: Sequence[Sequence[int]]) -> int:
    """Return the memory that quantizing a layer group with these matrix shapes takes."""
    rows, columns = sum(shape[0] for shape in shapes), shapes[0][1]
    return columns * (_BYTES_PER_HESSIAN_ENTRY * columns + _BYTES_PER_WEIGHT * rows)


def iterate_group_batches(
    executor: Executor, groups: Sequence[LayerGroup]
) -> Iterator[list[LayerGroup]]:
    """Yield each dense group alone, and the groups of as many experts as fit in a batch."""
    shapes, process_group = executor.target.matrices, executor.workspace.process_group
    for mixture, run in groupby(groups, lambda g: g.expert is not None and g.input_module):
        if not mixture:
            yield from ([group] for group in run)
            continue
        experts = [[*members] for _, members in groupby(run, lambda group: group.expert)]
        size = max(count_working_bytes([shapes[n] for n in group.matrices]) for group in experts[0])
        budget = min(process_group.all_gather_object(get_batch_bytes(executor.device)))
        for batch in batched(experts, max(1, int(budget / size)), strict=False):
            yield [group for expert_groups in batch for group in expert_groups]
