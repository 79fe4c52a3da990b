"""Simulated annealing of the codes after GPTQ, which fixes each code before the later ones.

With the scales fixed, sweeps over each row move codes to adjacent levels or lattice points to lower
e·H·eᵀ, where e, `[columns]`, is the row's error. This is coordinate descent as in QuantEase (Behdin
et al., 2023), except that early sweeps also accept small increases of the loss.
"""

from functools import lru_cache

import torch
from torch import Tensor

from menobit.algorithms.error_feedback import ErrorFeedback
from menobit.algorithms.stacking import multiply_stacks
from menobit.formats.lattice import VECTOR_DIM
from menobit.infra.transfers import move_to_device
from menobit.kernels.dense.matmul import fast_linear
from menobit.kernels.quantize.arguments import (
    MAX_ANNEALING_WIDTH,
    AnnealingState,
    LatticeFormat,
    Spec,
)
from menobit.kernels.quantize.backends import select_annealing_kernel
from menobit.sizes import ceil_div

_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE = 0.1, 0.018  # relative to the loss of a one-step error
_GREEDY_SWEEP_COUNT = 3  # final sweeps at temperature 0
_MIN_LATTICE_CURVATURE = 0.1  # relative to diag(H); the point search needs a positive metric


class Annealer:
    def __init__(self, spec: Spec, feedback: ErrorFeedback, sweep_count: int) -> None:
        self._hessian = hessian = feedback.hessian
        columns, is_lattice = hessian.shape[1], isinstance(spec, LatticeFormat)
        if is_lattice:  # a lattice sweep takes several times as long
            sweep_count = ceil_div(sweep_count, 2)
        importance = feedback.importance.gather(1, feedback.inverse_permutation)
        thresholds = _sample_thresholds(sweep_count, columns, hessian.device)
        diagonal = hessian.diagonal(0, 1, 2)[:, None].contiguous()
        self._curvatures = diagonal - thresholds * (importance * feedback.max_importance)[:, None]
        if is_lattice:
            self._curvatures.clamp_(min=_MIN_LATTICE_CURVATURE * diagonal)
        size = ceil_div(columns, ceil_div(columns, MAX_ANNEALING_WIDTH))
        self._block_size = size + -size % VECTOR_DIM
        self._kernel = select_annealing_kernel(spec, hessian.device)

    def refine_codes(self, targets: Tensor, codes: Tensor, steps: Tensor, values: Tensor) -> None:
        """Update `codes` and their `values` in place. All are `[batch, rows, columns]`."""
        state = AnnealingState(values, codes, steps, self._hessian, self._curvatures)
        for start in range(0, targets.shape[2], self._block_size):
            hessian = self._hessian[:, start : start + self._block_size].mT
            self._kernel(state, multiply_stacks(_multiply_exact, targets - values, hessian), start)


def _multiply_exact(left: Tensor, right: Tensor) -> Tensor:
    return fast_linear(left, right.T, None)


@lru_cache(8)
def _sample_thresholds(sweep_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return the acceptable loss per squared move, `[sweeps, columns]`, relative to importance."""
    count = max(0, sweep_count - _GREEDY_SWEEP_COUNT)
    temperatures = torch.linspace(_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE, count, device="cpu")
    thresholds = torch.zeros(sweep_count, column_count, device="cpu")
    thresholds[:count].exponential_(generator=torch.Generator().manual_seed(0))
    thresholds[:count] *= temperatures[:, None]
    return move_to_device(thresholds, device)
