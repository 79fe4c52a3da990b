"""The solver's input and output for one matrix."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from menobit.algorithms.hessian import HessianFactor, has_kernel_scale_search
from menobit.algorithms.output_hessian import OutputHessianFactor
from menobit.algorithms.rtn import Range
from menobit.formats import Format, QuantizedMatrix


@dataclass(frozen=True)
class Problem:
    """Quantize `weight` + `correction`, both `[rows, columns]`.

    All-zero groups of `weight` stay zero, and a float format stores `weight` uncorrected.
    """

    weight: Tensor
    format: Format
    factor: HessianFactor | None = None  # without it, there is no error feedback
    correction: Tensor | None = None
    bounds: Range | None = None  # fix each tile's range, in place of the scale search
    tensor_scale: Tensor | None = None  # fixes the per-tensor scale, if `format` has one
    output_factor: OutputHessianFactor | None = None  # enables feedback between rows
    full_weight: Tensor | None = None  # of which `weight` is some rows; sets a trellis's transform

    @property
    def has_fixed_scales(self) -> bool:
        return bool(self.bounds) or not has_kernel_scale_search(self.format)

    @property
    def stacking_key(self) -> Hashable:
        """Equal for problems that can share kernel calls."""
        modes = bool(self.bounds), bool(self.output_factor)
        return self.format, self.weight.shape[1], self.weight.device, modes

    def compute_target(self) -> Tensor:
        return self.weight if self.correction is None else self.weight + self.correction


class Solution(NamedTuple):
    matrix: QuantizedMatrix
    # `[rows]`: e·H·eᵀ for each row's error e before annealing. None for a float or trellis format.
    losses: Tensor | None = None
