"""Trellis-coded quantization, after QTIP (Tseng et al., 2024) and exllamav3's EXL3.

Channel scales and a Hadamard rotation make each row of W, `[rows, columns]`, nearly Gaussian, and
each row is encoded as one path through the trellis in `formats.trellis`. QTIP runs Viterbi on 16×16
tiles with error feedback only between tiles. Here a beam search runs along the row, and each path
carries its own GPTQ feedback. Only the input side is rotated.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.algorithms.channel_scales import compute_column_power
from menobit.algorithms.hessian import HessianFactor, refactor_hessian
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.input_transform import InputTransform, map_rows_in_place, sample_signs
from menobit.formats.trellis import Trellis
from menobit.infra.precision import get_compute_dtype
from menobit.infra.transfers import move_to_device
from menobit.kernels.dense.matmul import fast_matmul
from menobit.kernels.quantize.trellis_arguments import WINDOW_SIZE, SearchState, Window
from menobit.kernels.quantize.trellis_backends import select_trellis_search
from menobit.sizes import ceil_div

# By bit rate, for unit Gaussian weights: the mean squared error, and the best RMS of the levels.
SQUARED_ERRORS = {2: 0.077, 3: 0.02, 4: 0.0051, 5: 0.00133, 6: 0.00036}
_GAINS = {2: 1.07, 3: 1.15, 4: 1.22, 5: 1.25, 6: 1.35}
_COMMIT_COUNT = 96  # columns per window; the rest is lookahead, and doubling that gains only 1%
_SAMPLE_ROWS = 4096
_MAX_SCALE = 16.0


class TrellisQuantizer:
    """Quantizes rows of `weight` on its device, given the result of `compute_shared_parameters`."""

    def __init__(
        self,
        weight: Tensor,
        metadata: QuantizedMatrix,
        factor: HessianFactor | None,
        candidate_count: int,
    ) -> None:
        codebook = metadata.format.codebook
        assert isinstance(codebook, Trellis)
        self._weight, self._metadata = weight, metadata.to(weight.device)
        self._error_dtype, beam_width = (
            get_compute_dtype(weight.device),
            64 if candidate_count > 32 else 32,
        )
        self._search = select_trellis_search(codebook, beam_width, weight.device, self._error_dtype)
        self._gain = _GAINS[codebook.rate] / float(np.square(codebook.levels).mean()) ** 0.5
        if factor:
            self._gain *= 1 + SQUARED_ERRORS[codebook.rate]  # feedback adds variance to the targets
            factor = _transform_factor(factor, self._metadata.transform)
        self._windows = [*_iterate_windows(weight, factor)]

    def quantize_rows(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the dequantized values and the stored fields of the rows with indices `rows`."""
        rotated = self._metadata.transform.transform_weights(targets)
        if self._metadata.centre is None:
            originals = self._weight[move_to_device(rows, targets.device)]
            rotated *= originals.any(1, keepdim=True)  # pruned rows stay zero
        else:
            rotated -= self._metadata.centre.to(rotated)
        rms = rotated.norm(dim=1, keepdim=True, dtype=torch.float64) / rotated.shape[1] ** 0.5
        scales = (rms * self._gain).to(self._metadata.format.dtype)
        state = SearchState.allocate((rotated / scales).nan_to_num_(0, 0, 0), self._error_dtype)
        for window, inter_window_update in self._windows:
            updates = state.errors[:, :0]
            if inter_window_update is not None:
                updates = fast_matmul(state.errors[:, : window.start], inter_window_update)
            self._search(state, window, updates)
        fields = {"codes": state.codes, "scales": scales}
        return self._metadata.restore_rows(state.levels.mul_(scales)), fields


def compute_shared_parameters(
    weight: Tensor, format: Format, factor: HessianFactor | None
) -> QuantizedMatrix:
    """Return the channel scales, signs and centre that all rows share. The codes are left empty.

    After rotation all channels have one step size, so the scales s equalize them first. The optimum
    is s⁴ = input power / weight power without feedback, and s² = 1 / weight power with perfect
    feedback. The geometric mean of the two gives the lowest measured loss.
    """
    sample, mean = weight[:: ceil_div(len(weight), _SAMPLE_ROWS)], weight.mean(0)
    logs = -(compute_column_power(sample - mean if format.is_centred else sample) + 1e-3).log() / 4
    if factor:
        logs = 1.5 * logs + factor.hessian.diagonal().log() / 8
    scales = (logs - logs.median()).exp().clamp(1 / _MAX_SCALE, _MAX_SCALE)
    scales, signs = scales.to(torch.float8_e4m3fn), sample_signs(len(scales), 0)
    metadata = QuantizedMatrix(format, torch.empty(0), channel_scales=scales, signs=signs)
    metadata = metadata.to(weight.device)
    if not format.is_centred:
        return metadata
    centre = metadata.transform.transform_weights(mean)
    return replace(metadata, centre=centre.bfloat16())


def _transform_factor(factor: HessianFactor, transform: InputTransform) -> HessianFactor:
    hessian = factor.hessian.clone()
    for side in (hessian, hessian.T):
        map_rows_in_place(side, transform.transform_inputs)
    return refactor_hessian(hessian)


def _iterate_windows(
    weight: Tensor, factor: HessianFactor | None
) -> Iterator[tuple[Window, Tensor | None]]:
    """Yield each window, and the `[earlier columns, window]` matrix that maps errors to updates.

    Windows overlap, so that each one searches the previous one's lookahead again.
    """
    column_count = weight.shape[1]
    importance = weight.new_ones(WINDOW_SIZE, dtype=torch.float32)
    feedback = importance.new_zeros(WINDOW_SIZE, WINDOW_SIZE)
    for start in range(0, max(1, column_count - WINDOW_SIZE + _COMMIT_COUNT), _COMMIT_COUNT):
        size, inter_window = min(WINDOW_SIZE, column_count - start), None
        if factor:
            pivots = factor.upper.diagonal()[start : start + size]
            updates = factor.upper[: start + size, start : start + size] / pivots
            inter_window = updates[:start].to(get_compute_dtype(updates.device)) if start else None
            feedback = pad(updates[start:].triu(1), (0, WINDOW_SIZE - size) * 2).contiguous()
            importance = (pivots / pivots.max()).square()
        yield Window(start, importance[:size], feedback), inter_window
