"""GPTQ's loop over blocks of columns (its lazy batches), for a stack of matrices on any device."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.algorithms.hessian import HessianFactor
from menobit.algorithms.stacking import multiply_stacks, stack_tensors
from menobit.infra.precision import get_compute_dtype
from menobit.kernels.dense.matmul import fast_matmul
from menobit.kernels.quantize.arguments import BLOCK_SIZE, GptqState
from menobit.kernels.quantize.backends import BlockKernel


class ErrorFeedback:
    """What GPTQ derives from one factor per matrix of a stack. With none, the Hessian is I."""

    def __init__(
        self, factors: Sequence[HessianFactor], column_count: int, device: torch.device
    ) -> None:
        self.factors = factors
        self.permutation = torch.arange(column_count, device=device)[None]  # [batch, columns]
        importance = torch.ones(1, column_count, device=device)
        self._inter_block: dict[
            int, Tensor
        ] = {}  # by first column: [batch, earlier columns, block]
        self._intra_block: dict[int, Tensor] = {}
        self._no_feedback = importance.new_empty(1, 0, 0)
        if factors:
            self.permutation = stack_tensors([factor.permutation for factor in factors])
            importance = stack_tensors([factor.upper.diagonal() for factor in factors]).square()
            self._invert_blocks(stack_tensors([factor.upper for factor in factors]))
        self.inverse_permutation = self.permutation.argsort()
        self.max_importance = importance.amax(1, keepdim=True)
        self.importance = (importance / self.max_importance).contiguous()

    @cached_property
    def hessian(self) -> Tensor:
        return stack_tensors([factor.hessian for factor in self.factors]).contiguous()

    def compute_metric(self, point_dim: int) -> Tensor:
        """Return `importance` for points of `point_dim` columns, which cannot compensate."""
        if point_dim == 1 or not self.factors:
            return self.importance
        shape = -1, point_dim
        blocks = [
            f.upper.unflatten(1, shape).unflatten(0, shape).diagonal(0, 0, 2) for f in self.factors
        ]
        return (
            stack_tensors(blocks).square().sum(2).mT.flatten(1) / self.max_importance
        ).contiguous()

    def quantize_blocks(self, kernel: BlockKernel, state: GptqState) -> None:
        """Run `kernel` on each block of `state`, after the update by the earlier blocks' errors."""
        values = state.values
        if self._inter_block:
            errors = torch.empty_like(values, dtype=get_compute_dtype(values.device))
        for start in range(0, values.shape[2], BLOCK_SIZE):
            block, stop = values[..., start : start + BLOCK_SIZE], start + BLOCK_SIZE
            weights = block.clone() if stop in self._inter_block else None
            if start in self._inter_block:
                block += multiply_stacks(fast_matmul, errors[..., :start], self._inter_block[start])
            kernel(state, self._intra_block.get(start, self._no_feedback), start)
            if weights is not None:
                torch.sub(weights, block, out=errors[..., start:stop])

    def _invert_blocks(self, upper: Tensor) -> None:
        dtype, identity = (
            get_compute_dtype(upper.device),
            torch.eye(BLOCK_SIZE, device=upper.device),
        )
        for start in range(0, upper.shape[1], BLOCK_SIZE):
            block, size = slice(start, start + BLOCK_SIZE), min(BLOCK_SIZE, upper.shape[1] - start)
            inverse = torch.linalg.solve_triangular(
                upper[:, block, block], identity[None, :size, :size], upper=True, left=False
            )
            if start:
                self._inter_block[start] = (upper[:, :start, block] @ inverse).to(dtype)
            unit = (inverse / inverse.diagonal(0, 1, 2)[..., None]).mT
            padding = (0, BLOCK_SIZE - size) * 2
            self._intra_block[start] = (2 * identity - pad(unit, padding)).contiguous()
