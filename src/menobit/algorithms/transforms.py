"""The input transforms that `transform=` selects, with the formulas of their papers.

SmoothQuant (Xiao et al., 2022) scales each channel by √(max|x| / max|w|), and AWQ (Lin et al.,
2023) by mean|x|^α. The search for α measures the matrices' own output error, where AWQ measures the
enclosing module's. A randomized Hadamard rotation, as in QuIP# (Tseng et al., 2024), may follow.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from menobit.algorithms.method import MethodConfig
from menobit.formats import Format, InputTransform
from menobit.formats.input_transform import sample_signs
from menobit.kernels.dense.matmul import fast_matmul

_SAMPLE_ROWS = 256
_AWQ_ALPHAS = [step / 20 for step in range(20)]
_MAX_SCALE = 1000.0


class InputStatistics:
    """Each column's maximum and mean magnitude, and an evenly strided sample of the tokens."""

    def __init__(self, sample_size: int = 1024) -> None:
        self._sample_size, self._stride, self._token_count = sample_size, 1, 0
        self.sample = self.absmax = self._sums = torch.empty(0)

    def add_batch(self, inputs: Tensor) -> None:
        magnitudes = inputs.abs().float()
        if not self._token_count:
            self.sample, self.absmax = magnitudes[:0], magnitudes[0]
            self._sums = torch.zeros_like(self.absmax)
        self.absmax = self.absmax.maximum(magnitudes.amax(0))
        self._sums = self._sums + magnitudes.sum(0)
        # The offset avoids each batch's first token, which is atypical.
        sampled = inputs[(-self._token_count - 1) % self._stride :: self._stride]
        self.sample = torch.cat([self.sample, sampled])
        self._token_count += len(inputs)
        while len(self.sample) > self._sample_size:
            self.sample, self._stride = self.sample[1::2].clone(), 2 * self._stride

    @property
    def absmean(self) -> Tensor:
        return self._sums / self._token_count


def select_transform(
    method: MethodConfig,
    matrices: Sequence[tuple[Tensor, Format]],
    inputs: InputStatistics | None,
    scale_indices: Tensor,
    seed: int,
) -> InputTransform:
    """Channels with equal `scale_indices`, `[channels]`, get the same scale."""
    channel_count = len(scale_indices)
    signs = sample_signs(channel_count, seed) if "hadamard" in method.transforms else None
    if inputs is None or not method.has_channel_scales:
        return InputTransform(signs=signs)
    scale_indices = scale_indices.to(inputs.absmax.device)

    def pool_columns(values: Tensor, reduction: str) -> Tensor:
        indices = scale_indices.repeat_interleave(len(values) // channel_count)
        pooled = values.new_zeros(channel_count)
        pooled = pooled.scatter_reduce(0, indices, values, reduction, include_self=False)
        return pooled[scale_indices].clamp(min=1e-5 * float(pooled.max()) or 1.0)

    scales = torch.ones(channel_count, device=scale_indices.device)
    if "smoothquant" in method.transforms:
        weight_absmax = torch.stack([matrix.abs().amax(0) for matrix, _ in matrices]).amax(0)
        scales = (pool_columns(inputs.absmax, "amax") / pool_columns(weight_absmax, "amax")).sqrt()
    if "awq" not in method.transforms:
        return InputTransform(_normalize_scales(scales), signs)
    absmean = pool_columns(inputs.absmean, "mean") / scales
    return min(
        (InputTransform(_normalize_scales(scales * absmean**a), signs) for a in _AWQ_ALPHAS),
        key=lambda candidate: sum(_compute_loss(*m, candidate, inputs.sample) for m in matrices),
    )


def _normalize_scales(scales: Tensor) -> Tensor:
    return (scales / scales.median()).clamp(1 / _MAX_SCALE, _MAX_SCALE).half()


def _compute_loss(
    matrix: Tensor, format: Format, transform: InputTransform, inputs: Tensor
) -> float:
    """Estimate the squared output error of RTN under `transform`, from a sample of the rows."""
    assert transform.scales is not None
    stride = max(1, len(matrix) // _SAMPLE_ROWS)
    rows = matrix[::stride].unflatten(1, (len(transform.scales), -1))  # [rows, channels, kernel]
    format = replace(format, outlier_count=format.outlier_count // stride)
    transformed = transform.transform_weights(rows, 1).flatten(1)
    quantized = MethodConfig().quantize_matrix(transformed, format).dequantize().to(rows)
    error = (transform.restore_weights(quantized.view_as(rows), 1) - rows).flatten(1)
    return stride * float(fast_matmul(inputs, error.T).float().square().sum())
