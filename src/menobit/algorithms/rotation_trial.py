"""Measures the benefit of a residual rotation: GPTQ on sampled rows, with and without it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from menobit.algorithms.channel_scales import compute_channel_scales, compute_column_power
from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.hessian import HessianAccumulator, compute_activation_order, factor_hessian
from menobit.algorithms.rotation import Rotation
from menobit.formats import parse_format
from menobit.sizes import ceil_div

_FORMAT = parse_format("int4-g64")
_SAMPLE_ROWS, _CANDIDATE_COUNT, _DAMPING = 256, 8, 0.1


class RotationTrial:
    """A trial on the `matrices` that read one norm, whose `gains` are folded into them."""

    def __init__(self, matrices: Sequence[Tensor], gains: Tensor, device: torch.device) -> None:
        stride = ceil_div(sum(map(len, matrices)), _SAMPLE_ROWS)
        rows = torch.cat([matrix[::stride] for matrix in matrices]) * gains
        self._rows = torch.nn.functional.normalize(rows).to(device)
        self._accumulator = HessianAccumulator(len(gains), device)
        self._held_out = torch.empty(0)

    def add_batch(self, inputs: Tensor) -> None:
        """Add normalized hidden states, `[tokens, hidden_size]`. The first batch is held out."""
        if len(self._held_out):
            self._accumulator.add_batch(inputs)
        else:
            self._held_out = inputs

    def compute_loss_ratio(self, rotation: Rotation) -> float:
        """Return the held-out squared output error with `rotation`, divided by that without it."""
        rotate = rotation.rotate_rows
        hessian = rotate(rotate(self._hessian.clone()).T.contiguous())
        loss = _compute_loss(rotate(self._rows.clone()), hessian, rotate(self._held_out.clone()))
        return float(loss / self._baseline_loss)

    @cached_property
    def _hessian(self) -> Tensor:
        return self._accumulator.compute_hessian()

    @cached_property
    def _baseline_loss(self) -> Tensor:
        return _compute_loss(self._rows, self._hessian, self._held_out)


def _compute_loss(rows: Tensor, hessian: Tensor, held_out: Tensor) -> Tensor:
    factor = factor_hessian(hessian, compute_activation_order([_FORMAT], hessian), _DAMPING)
    power, channels = compute_column_power(rows).cpu(), torch.arange(len(hessian))
    scales = compute_channel_scales(power, factor, channels).to(rows.device)
    hessian = hessian / scales.outer(scales)
    factor = factor_hessian(hessian, compute_activation_order([_FORMAT], hessian), _DAMPING)
    quantized = quantize_weight(rows * scales, _FORMAT, factor, _CANDIDATE_COUNT)
    return (held_out @ (rows - quantized.dequantize().to(rows.device) / scales).T).square().sum()
