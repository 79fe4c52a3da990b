"""SmoothQuant (Xiao et al., 2022): channel scales for layers whose inputs are also quantized.

The scales, `[channels]`, are s = ‖x‖^α / ‖w‖^(1 − α). The paper uses absmax and a fixed α; this
uses 4-norms and searches α on the sum of the weight and activation losses.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.channel_scales import group_columns
from menobit.algorithms.hessian import HessianFactor
from menobit.algorithms.rtn import quantize_nearest
from menobit.formats import ALL
from menobit.infra.precision import get_widest_dtype
from menobit.infra.transfers import move_to_device

_SAMPLE_ROWS = 256
_ALPHAS = (0.3, 0.45, 0.6, 0.75, 0.9)
_MIN_SCALE, _MAX_SCALE = 1 / 8, 64.0  # only scales below 1 increase the activations


@dataclass(frozen=True)
class QuantizedInputs:
    sample: Tensor  # [tokens, columns], multiplied by the token weights
    quantizer: ActivationQuantizer

    def compute_noise(self, scales: Tensor | float = 1.0) -> Tensor:
        """Return each column's mean squared error if quantized after division by `scales`."""
        scaled = self.sample / scales
        return ((self.quantizer.fake_quantize(scaled) - scaled) * scales).square().mean(0)


def search_smoothing_scales(
    weight: Tensor, inputs: QuantizedInputs, factor: HessianFactor, channels: Tensor, base: Tensor
) -> Tensor:
    """Return the scales with the lowest loss among `base` and SmoothQuant's at each α."""
    rows = weight[:: max(1, len(weight) // _SAMPLE_ROWS)]
    rows = (rows / rows.norm(dim=1, keepdim=True)).nan_to_num(0)
    power, importance = rows.square().mean(0), factor.unpermuted_importance
    columns, channels = group_columns(channels, base.device), move_to_device(channels, base.device)
    input_logs, weight_logs = (_compute_log_norm(x[:, columns]) for x in (inputs.sample, rows))
    candidates = [base]
    for alpha in _ALPHAS:
        logs = alpha * input_logs - (1 - alpha) * weight_logs
        candidates.append((logs - logs.median()).exp().clamp(_MIN_SCALE, _MAX_SCALE))
    # The weight format may not be allocated yet, but it usually resembles the activation format.
    format = inputs.quantizer.format
    format = replace(format, tile_rows=1) if format.tile_rows == ALL else format

    def compute_loss(candidate: Tensor) -> Tensor:
        scales = candidate[channels]
        error = quantize_nearest(rows * scales, format).dequantize() / scales - rows
        return error.square().mean(0) @ importance + power @ inputs.compute_noise(scales)

    losses = torch.stack([*map(compute_loss, candidates)]).nan_to_num(torch.inf)
    return torch.stack(candidates)[losses.argmin(0, keepdim=True)][0]


def _compute_log_norm(values: Tensor) -> Tensor:
    """Reduce `[rows, channels, columns per channel]` to each channel's log 4-norm."""
    # A step size follows the largest value, which a 4-norm tracks better than a 2-norm.
    normalized = values / values.abs().max().clamp(min=1e-30)
    moments = normalized.to(get_widest_dtype(values.device)).pow(4).mean((0, 2))
    return ((moments + 1e-2 * moments.median() + 1e-24).log() / 4).float()
