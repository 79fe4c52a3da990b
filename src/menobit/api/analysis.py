"""Storage cost of a format, and its measured and predicted quantization error."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.activations import OUTLIER_THRESHOLD
from menobit.algorithms.method import MethodConfig, check_finite
from menobit.api.tensors import flatten_to_rows, quantize_tensor, to_float_tensor
from menobit.errors import MenobitError
from menobit.formats import Format, StorageBreakdown, parse_format
from menobit.formats.tiles import TILE_DIMS, expand_tiles, to_tiles

_FLOAT_NOISE = 0.21  # RMS relative rounding error of a float dtype, in units of its epsilon
_MAX_STEP_SIGMAS = 2.0  # The noise model fails for steps above this many standard deviations.


@dataclass(frozen=True)
class ErrorAnalysis:
    """`measured` and `predicted` are ‖ΔW‖/‖W‖, the relative output error on uncorrelated inputs."""

    measured: float
    predicted: float
    caveat: str | None  # why the prediction does not apply
    mean_squared: float
    largest: float
    bill: StorageBreakdown

    def __str__(self) -> str:
        caveat = f", which does not apply: {self.caveat}" if self.caveat else ""
        return f"Error {self.measured:.2%}; predicted {self.predicted:.2%}{caveat}.\n{self.bill}"


@dataclass(frozen=True)
class GroupChoice:
    group: int
    bill: StorageBreakdown
    mean_squared: float


def bill(shape: int | tuple[int, ...], format: str | Format) -> StorageBreakdown:
    """Itemize the bits that a tensor of `shape` occupies in `format`."""
    dims, format = (shape,) if isinstance(shape, int) else tuple(shape), parse_format(format)
    if not dims or min(dims) < 1:
        raise MenobitError(f"A tensor of shape {shape} has no weights.")
    matrix_shape = math.prod(dims[:-1]), dims[-1]
    MethodConfig().check_format(format, matrix_shape, "The tensor")
    return format.itemize_storage(matrix_shape)


def analyze(weights: Any, format: str | Format) -> ErrorAnalysis:
    """Measure the round-to-nearest error, and predict it as uniform noise of variance step²/12."""
    quantized = quantize_tensor(weights, format)
    matrix, format = flatten_to_rows(to_float_tensor(weights, "weights")).double(), quantized.format
    error, norm = flatten_to_rows(quantized.dequantize()) - matrix, float(matrix.norm()) or 1.0
    if (codebook := format.codebook) is None:
        predicted = _FLOAT_NOISE * torch.finfo(format.dtype).eps
        caveat = None if error.any() else f"the weights are exactly representable in {format.name}"
    else:
        inlier_mask = matrix.new_ones(matrix.shape)  # contiguous, even if `weights` is transposed
        if format.outlier_count:
            inlier_mask.view(-1)[quantized.parts.outlier_indices] = 0
        scales = expand_tiles(quantized.scales.double(), format, matrix)
        steps = scales.abs() * inlier_mask
        if not codebook.is_uniform:  # A weight's step is the gap between its neighbouring levels.
            levels = torch.tensor(codebook.levels, dtype=torch.float64, device=matrix.device)
            steps *= levels.diff()[torch.bucketize((matrix / scales).nan_to_num(0), levels[1:-1])]
        predicted = float(steps.norm()) / math.sqrt(12) / norm
        caveat = _get_caveat(matrix * inlier_mask, steps, format)
    measured, mean_squared = float(error.norm()) / norm, float(error.square().mean())
    max_error = float(error.abs().max())
    return ErrorAnalysis(measured, predicted, caveat, mean_squared, max_error, quantized.bill)


def _get_caveat(matrix: Tensor, steps: Tensor, format: Format) -> str | None:
    """Return why the noise model fails, if so. It needs large tiles that span several steps."""
    if not format.is_scalar:
        return "the format quantizes vectors of weights together, not each to its nearest level"
    if not steps.any():
        return "every scale is zero"
    if math.prod(format.get_tile_shape((len(matrix), matrix.shape[1]))) < 8:
        return "in so small a group, the weights that set the scale are exact"
    if format.dtype == torch.float8_e8m0fnu:
        return "a power-of-two scale clips the largest weights"
    zero_count = (matrix == 0).sum() - format.outlier_count
    if zero_count > 0.1 * matrix.numel() and format.offset != "float":
        return "many weights are zero, and zeros are exact"
    tiles = to_tiles(matrix, format).transpose(1, 2).flatten(2)  # [tile rows, tile columns, size]
    # Estimate σ from the median absolute deviation, which outliers do not inflate.
    sigma = 1.48 * (tiles - tiles.median(2, keepdim=True).values).abs().median(2).values
    noise = to_tiles(steps, format).square().mean(TILE_DIMS)
    if noise[noise.sqrt() > _MAX_STEP_SIGMAS * sigma].sum() > 0.5 * noise.sum():
        return "the step is over twice the weights' σ, so most of them round to one level"
    return None


def outlier_channels(activations: Any, threshold: float = OUTLIER_THRESHOLD) -> dict[int, float]:
    """Return `{channel: absmax}` for last-axis channels that reach `threshold`, largest first."""
    rows = flatten_to_rows(to_float_tensor(activations, "activations"))
    check_finite(rows, "`activations`")
    peaks, channels = rows.abs().amax(0).sort(descending=True, stable=True)
    return {c: p for c, p in zip(channels.tolist(), peaks.tolist(), strict=True) if p >= threshold}


def group_sizes(weights: Any, format: str, ceiling: float = math.inf) -> list[GroupChoice]:
    """Measure each power-of-two group size, and the full row, within `ceiling` bits per weight."""
    values, base_format = to_float_tensor(weights, "weights"), parse_format(format)
    if base_format.group_size or base_format.tile_rows:
        raise MenobitError(f"format={format!r} already has a group size. Use one such as 'int4'.")
    columns, choices = values.shape[-1], []
    for group_size in sorted({*(2**power for power in range(columns.bit_length())), columns}):
        grouped = parse_format(f"{base_format.name.replace('-tensor', '')}-g{group_size}")
        if (storage := bill(tuple(values.shape), grouped)).bits_per_weight <= ceiling:
            error = quantize_tensor(values, grouped).dequantize() - values
            choices.append(GroupChoice(group_size, storage, float(error.square().mean())))
    return choices


def best_group_size(weights: Any, format: str, ceiling: float) -> GroupChoice | None:
    """Return the entry of `group_sizes` with the least error, not always the smallest group."""
    choices = group_sizes(weights, format, ceiling)
    return min(reversed(choices), key=lambda choice: choice.mean_squared, default=None)
