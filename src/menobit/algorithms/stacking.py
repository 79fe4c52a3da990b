"""Operations on stacks, `[batch, rows, columns]`: matrices with different Hessians."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def concatenate_tensors(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """As `torch.cat`, but a single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat([*tensors], dim)


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return concatenate_tensors([tensor[None] for tensor in tensors])


def gather_columns(stack: Tensor, indices: Tensor) -> Tensor:
    """Select each matrix's columns by its row of `indices`, `[batch, columns]`."""
    return stack.gather(2, indices[:, None].expand(-1, stack.shape[1], -1))


def multiply_stacks(
    multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor
) -> Tensor:
    """Return `left @ right`. A CPU calls `multiply`, which is faster, on each pair of matrices."""
    if not left.is_cpu:
        return left @ right
    return stack_tensors([*map(multiply, left.unbind(), right.unbind(), strict=True)])
