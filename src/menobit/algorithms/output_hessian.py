"""Error feedback between rows, after YAQA (Tseng et al., 2025): minimize tr(E·H·Eᵀ·G).

E is the weight error, H the input Hessian, and G = mean(g·gᵀ), `[rows, rows]`, the Hessian of the
output gradients g. Unlike YAQA's, G is block-diagonal and comes from one backward pass, its
correlations are shrunk by split-half agreement, and rows are quantized in 32 batches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.algorithms.stacking import multiply_stacks
from menobit.infra.precision import get_compute_dtype
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.infra.transfers import move_to_device
from menobit.kernels.dense.matmul import add_lower_gram, fast_matmul, mirror_lower_triangle
from menobit.sizes import ceil_div

_ROW_BATCH_COUNT = 32
_MIN_DAMPING = 0.15
_MIN_AGREEMENT = 0.2
_DIAGONAL_FLOOR = 0.25  # relative to the mean of diag(G)


@dataclass(frozen=True)
class OutputHessianFactor:
    """The factored G. Each row batch takes some rows from every diagonal block.

    Errors are relative to each row's norm, so the factor stays valid if scales are folded in.
    """

    permutation: Tensor  # [blocks, block_size]; indices past the last row are padding
    batch_updates: list[Tensor]  # [blocks, batch rows, earlier rows]: maps errors to updates
    loss_fractions: Tensor  # [rows]: the fraction of each row's loss that remains after feedback


class RowFeedback:
    """Updates the rows of `target`, `[rows, columns]`, by the errors of earlier row batches."""

    def __init__(self, factor: OutputHessianFactor, target: Tensor) -> None:
        device, self._target = target.device, target
        self._updates = [move_to_device(update, device) for update in factor.batch_updates]
        self._batches = [slice(u.shape[2], u.shape[2] + u.shape[1]) for u in self._updates]
        permutation = move_to_device(factor.permutation, device)
        self._rows = permutation.clamp(max=len(target) - 1)  # padding updates no other row
        self._norms = target.norm(dim=1, keepdim=True)[self._rows]
        self._inverse_norms = self._norms.reciprocal().nan_to_num(0, 0, 0)
        shape = *permutation.shape, target.shape[1]
        self._errors = target.new_empty(shape, dtype=get_compute_dtype(device))
        self.batch_rows = [permutation[:, batch].flatten() for batch in self._batches]

    def compute_targets(self, index: int) -> Tensor:
        """Return the updated rows of batch `index`. Its padding repeats the last row."""
        batch = self._batches[index]
        self._originals = self._target.index_select(0, self._rows[:, batch].flatten())
        if not batch.start:
            return self._originals
        update, errors = self._updates[index].to(self._errors.dtype), self._errors[:, : batch.start]
        updates = multiply_stacks(fast_matmul, update, errors)
        return (
            self._originals.view_as(updates).addcmul(updates, self._norms[:, batch]).flatten(0, 1)
        )

    def record_values(self, index: int, values: Tensor) -> None:
        """Record the dequantized values of the last `compute_targets(index)`."""
        batch = self._batches[index]
        errors = (self._originals - values).unflatten(0, (len(self._rows), -1))
        torch.mul(errors, self._inverse_norms[:, batch], out=self._errors[:, batch])


class OutputHessianAccumulator:
    """Sums the diagonal blocks of g·gᵀ, with even and odd batches apart to estimate the noise."""

    def __init__(self, row_norms: Tensor, max_block_size: int) -> None:
        self._row_norms, block_count = row_norms, ceil_div(len(row_norms), max_block_size)
        block_size = ceil_div(len(row_norms), block_count)
        self._halves = torch.zeros(2, block_count, block_size, block_size, device=row_norms.device)
        self._batch_count = 0

    def add_batch(self, gradients: Tensor) -> None:
        """Add `[tokens, rows]`. Dividing each token by √norm downweights the few very large."""
        _, block_count, block_size, _ = self._halves.shape
        scaled = gradients * self._row_norms
        scaled *= scaled.norm(dim=1, keepdim=True).rsqrt().nan_to_num(0, 0)
        padding = 0, block_count * block_size - len(self._row_norms)
        padded = pad(scaled.to(get_compute_dtype(scaled.device)), padding)
        for index, block in enumerate(padded.split(block_size, 1)):
            add_lower_gram(self._halves[self._batch_count % 2, index], block)
        self._batch_count += 1

    def compute_factor(
        self, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> OutputHessianFactor | None:
        """Damp and factor G. Return None if its correlations are mostly noise."""
        halves = mirror_lower_triangle(process_group.all_reduce(self._halves))
        diagonal = halves.diagonal(0, 2, 3).sum(0)
        # Without a floor, a row with tiny gradients would get updates many times its own norm.
        floor = _DIAGONAL_FLOOR * diagonal.mean()
        std = (diagonal + floor).sqrt()
        halves = self._halves / (std[:, :, None] * std[:, None])
        halves.diagonal(dim1=2, dim2=3).zero_()
        correlation = halves.sum(0)
        agreement = float(4 * (halves[0] * halves[1]).sum() / correlation.square().sum())
        if not agreement > _MIN_AGREEMENT:
            return None
        correlation *= agreement / (1 + _MIN_DAMPING)
        correlation.diagonal(dim1=1, dim2=2).fill_(1)

        order = diagonal.argsort(dim=1, descending=True, stable=True)
        reverse = order.flip(1)
        flipped = correlation.take_along_dim(reverse[:, :, None], 1)
        lower, error_codes = torch.linalg.cholesky_ex(flipped.take_along_dim(reverse[:, None], 2))
        if error_codes.any():
            return None
        upper = lower.flip(1, 2) * std.take_along_dim(order, 1)[:, :, None]
        block_count, block_size = order.shape
        updates, losses, batch_size = [], [], ceil_div(block_size, _ROW_BATCH_COUNT)
        for start in range(0, block_size, batch_size):
            batch = slice(start, start + batch_size)
            diagonal_block, above = upper[:, batch, batch], upper[:, :start, batch]
            update = torch.linalg.solve_triangular(diagonal_block, above, upper=True, left=False)
            updates.append(update.mT.bfloat16())
            losses.append(diagonal_block.square().sum(2) - floor)
        fractions = (torch.cat(losses, 1) / diagonal.take_along_dim(order, 1)).nan_to_num(1)
        starts = block_size * torch.arange(block_count, device=order.device)[:, None]
        permutation = (order + starts).cpu()
        fractions = fractions.clamp(0, 1).cpu().flatten()[permutation.flatten().argsort()]
        # The updates reach the host in one copy.
        parts = torch.cat([u.flatten() for u in updates]).cpu().split([u.numel() for u in updates])
        updates = [part.view(update.shape) for part, update in zip(parts, updates, strict=True)]
        return OutputHessianFactor(permutation, updates, fractions[: len(self._row_norms)])
