"""Correction of upstream quantization error, as in GPTAQ (Li et al., 2025) and Qronos (2025).

With inputs X in the reference model and X̂ in the quantized one, the correction ΔW, `[rows,
columns]`, is the least-squares solution of X̂·ΔWᵀ = (X − X̂)·Wᵀ + R. It is added to W before GPTQ.
Unlike those papers, it includes the residual stream's error R for layers that write to the stream.
X̂ predicts only a few percent of the error, so the regression is strongly damped, and then scaled
by the gain that minimizes a split-half estimate of its error on other tokens.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from menobit.algorithms.hessian import HessianFactor
from menobit.infra.precision import get_compute_dtype
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.kernels.dense.matmul import add_matmul, fast_matmul
from menobit.sizes import ceil_div

DAMPING_RATIO = 15.0  # to GPTQ's damping; the held-out error is nearly flat from 5 to 50
_SAMPLE_ROWS = 512  # enough to estimate the gain


def compute_token_weights(*states: Tensor, max_norm_ratio: float = 2.0) -> Tensor:
    """Return weights, `[tokens, 1]`, for errors that are added to `states`, `[..., width]`.

    Attention sinks have about 100 times the median norm, and the next norm layer divides their
    error by as much, so at full weight they would dominate the fit. The weight is 1 for norms up
    to `max_norm_ratio` times the median, and inversely proportional to the norm above that.
    """
    norms = torch.stack([state.norm(dim=-1).flatten() for state in states]).amax(0)
    if not len(norms):
        return norms[:, None]
    # After a ReLU, most may be zero. Without `dim`, `nanmedian` would synchronize a GPU.
    median = norms.where(norms > 0, torch.nan).nanmedian(dim=0).values
    return (max_norm_ratio * median / norms).nan_to_num(1.0).clamp(max=1.0)[:, None]


def create_sink_weights(inputs: Tensor, weight: float) -> Tensor:
    """Return `[sequences, tokens, 1]`: `weight` for each first token, and 1 for the others."""
    weights = torch.ones_like(inputs[..., :1])
    weights[:, :1] = weight
    return weights


class UpstreamErrorRegression:
    """Regresses a layer group's output error on its inputs, with even and odd batches apart."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._matrices = matrices
        self._halves: list[Tensor] = []
        self._is_deferred = False
        self._batch_count = self._token_count = 0

    @cached_property
    def _weight(self) -> Tensor:
        dtype = get_compute_dtype(self._matrices[0].device)
        return torch.cat([matrix.to(dtype) for matrix in self._matrices])

    def add_batch(self, inputs: Tensor, input_error: Tensor, residual_error: Tensor | None) -> None:
        """Add X̂ and X − X̂, both `[tokens, columns]`, and R, `[tokens, rows]`."""
        # For a tall matrix it is cheaper to defer the multiplication by W to the end.
        self._is_deferred = residual_error is None and len(self._weight) >= self._weight.shape[1]
        error = input_error if self._is_deferred else fast_matmul(input_error, self._weight.T)
        error = error if residual_error is None else error + residual_error
        if self._batch_count < 2:
            self._halves.append(torch.zeros(error.shape[1], inputs.shape[1], device=inputs.device))
        add_matmul(self._halves[self._batch_count % 2], error.T, inputs)
        self._batch_count += 1
        self._token_count += len(inputs)

    @property
    def has_both_halves(self) -> bool:
        return self._batch_count >= 2

    def compute_corrections(
        self, hessian: Tensor, factor: HessianFactor, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Sequence[Tensor]:
        """Return each matrix's ΔW. `factor` is of the strongly damped `hessian`."""
        token_count = max(1, sum(process_group.all_gather_object(self._token_count)))
        even, odd = (
            process_group.all_reduce(self._halves.pop(0)).div_(token_count) for _ in range(2)
        )
        # The halves' noise is independent, so this is the fit's covariance with held-out errors.
        samples = [factor.whiten(self._sample_rows(half)) for half in (even, odd)]
        covariance = 4 * (samples[0] * samples[1]).sum()
        whitened = factor.whiten(even.add_(odd))
        del even, odd
        correction = factor.unwhiten_weights(whitened)
        sample = self._sample_rows(correction)
        variance = ((sample @ hessian) * sample).sum()
        correction *= (covariance / variance).nan_to_num(0, 0, 0).clamp(min=0)
        correction = fast_matmul(self._weight, correction) if self._is_deferred else correction
        return correction.split([*map(len, self._matrices)])

    def _sample_rows(self, values: Tensor) -> Tensor:
        """Return evenly spaced output rows of a covariance or a solution, deferred or not."""
        step = ceil_div(len(self._weight), _SAMPLE_ROWS)
        if self._is_deferred:
            return fast_matmul(self._weight[::step], values).float()
        return values[::step]
