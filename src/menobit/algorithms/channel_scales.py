"""Per-channel scales s, `[channels]`, such that W·diag(s) quantizes with a lower loss than W.

The inputs are divided by s, as in AWQ (Lin et al., 2023). AWQ searches for an exponent of the mean
input magnitude; here s has a closed form in the Hessian factor and the weights.
"""

import torch
from torch import Tensor

from menobit.algorithms.hessian import HessianFactor
from menobit.infra.transfers import move_to_device

_MAX_SCALE = 8.0  # keeps the scaled activations far from FP16's limits


def compute_column_power(weight: Tensor) -> Tensor:
    """Return each column's mean square, after normalizing every row to unit RMS."""
    squares = weight.square()
    return (squares / squares.mean(1, keepdim=True)).nan_to_num(0).mean(0)


def group_columns(channels: Tensor, device: torch.device) -> Tensor:
    """Return `[channels, columns per channel]`, given each column's channel on the host."""
    return move_to_device(channels.argsort(stable=True).view(int(channels[-1]) + 1, -1), device)


def compute_channel_scales(power: Tensor, factor: HessianFactor, channels: Tensor) -> Tensor:
    """Return one scale per channel. `channels`, `[columns]`, holds each column's channel index.

    A group's squared step grows with Σ power·s², and its loss is step² × Σ importance/s², which is
    minimal at s⁴ = importance/power. But the step follows the group's absmax, not its mean square,
    so a smaller exponent for the importance gives a lower loss.
    """
    importance = move_to_device(factor.unpermuted_importance, power.device)
    columns = group_columns(channels, power.device)
    logs = 0.1 * importance[columns].mean(1).log() - 0.25 * (power[columns].mean(1) + 1e-3).log()
    return (logs - logs.median()).exp().clamp(1 / _MAX_SCALE, _MAX_SCALE)
