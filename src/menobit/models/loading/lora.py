"""The arithmetic of merging an adapter into lazy tensors.

LoRA (Hu et al., 2021) adds `scale * B @ A` to a weight. DoRA (Liu et al., 2024) then rescales each
output channel to a learned norm.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.models.loading.lazy_tensors import LazyTensor, RowIndex

_CHUNK_ROWS = 1024

type Factors = dict[str, LazyTensor]  # by "A", "B", "B.bias" and "magnitude_vector"


def _wrap_merged(base: LazyTensor, read: Callable[[RowIndex], Tensor]) -> LazyTensor:
    return LazyTensor(f"{base.label}, with its adapter,", base.shape, torch.float32, read)


def merge_lora(base: LazyTensor, factors: Factors, scale: float, transposed: bool) -> LazyTensor:
    lora_a, lora_b, magnitudes = factors["A"], factors["B"], factors.get("magnitude_vector")
    outputs, inputs = base.shape[:: -1 if transposed else 1] if len(base.shape) == 2 else (0, 0)
    lora_a.check_shape((lora_a.shape[0], inputs))
    lora_b.check_shape((outputs, lora_a.shape[0]))

    def read_merged(rows: RowIndex) -> Tensor:
        a, b = lora_a.read_rows(), lora_b.read_rows()
        left, right = (a.T, b.T) if transposed else (b, a)
        values, right = base.read_rows(rows).to(torch.float32, copy=True), scale * right.double()
        # In float64, a row's result does not depend on which other rows are read with it.
        for chunk, part in zip(*(t.split(_CHUNK_ROWS) for t in (values, left[rows])), strict=True):
            chunk.add_(part.double() @ right)
        return values

    if not magnitudes:
        return _wrap_merged(base, read_merged)
    magnitudes.check_shape((outputs,))

    @cache
    def compute_dora_gains() -> Tensor:
        norms = read_merged(slice(None)).norm(dim=0 if transposed else 1)
        return magnitudes.read_rows().float() / norms

    def read_rescaled(rows: RowIndex) -> Tensor:
        gains = compute_dora_gains()
        return read_merged(rows).mul_(gains if transposed else gains[rows, None])

    return _wrap_merged(base, read_rescaled)


def merge_bias(base: LazyTensor, bias: LazyTensor, scale: float) -> LazyTensor:
    bias.check_shape(base.shape)
    return _wrap_merged(
        base, lambda rows: base.read_rows(rows).float() + scale * bias.read_rows(rows).float()
    )


def merge_expert_lora(
    base: LazyTensor, factors: Factors, scale: float, transposed: bool
) -> LazyTensor:
    """Adapt `[experts, outputs, inputs]` weights, or `[experts, inputs, outputs]` if `transposed`.

    peft stores A as `[experts * rank, inputs]`, and B as `[outputs, rank * experts]`.
    """
    lora_a, lora_b, (expert_count, *sizes) = factors["A"], factors["B"], base.shape
    outputs, inputs = sizes[:: -1 if transposed else 1]
    lora_a.check_shape((lora_a.shape[0], inputs))
    lora_b.check_shape((outputs, lora_a.shape[0]))

    def read_merged(rows: RowIndex) -> Tensor:
        a = lora_a.read_rows().unflatten(0, (expert_count, -1))
        b = lora_b.read_rows().unflatten(1, (-1, expert_count))
        values = base.read_rows(rows).to(torch.float32, copy=True)
        for weight, index in zip(values, torch.arange(expert_count)[rows].tolist(), strict=True):
            delta = b[..., index].double() @ (scale * a[index].double())
            weight.add_(delta.T if transposed else delta)
        return values

    return _wrap_merged(base, read_merged)


def replace_rows(base: LazyTensor, indices: Sequence[int], trained: LazyTensor) -> LazyTensor:
    """Return `base` with the `trained` rows at `indices`, as `trainable_token_indices` does."""
    trained.check_shape((len(indices), *base.shape[1:]))
    if outside := [index for index in indices if index not in range(base.shape[0])]:
        raise MenobitError(
            f"{trained.label} trains token {outside[0]}, but {base.label} has {base.shape[0]} "
            "rows. If the model was resized, save the adapter with save_embedding_layers=True."
        )
    positions = torch.full(base.shape[:1], -1)
    positions[[*indices]] = torch.arange(len(indices))

    def read_merged(rows: RowIndex) -> Tensor:
        values, selected = base.read_rows(rows).to(torch.float32, copy=True), positions[rows]
        values[selected >= 0] = trained.read_rows(selected[selected >= 0]).float()
        return values

    return _wrap_merged(base, read_merged)
