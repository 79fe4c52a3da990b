"""Deciding whether scoring may multiply in int16, from its measured effect on the original."""

import math

import torch

from menobit.data.batching import TokenIds
from menobit.errors import MenobitError
from menobit.evaluation.kl_evaluator import KlEvaluator
from menobit.infra.precision import get_matmul_dtype
from menobit.infra.progress import Progress
from menobit.kernels.dense.matmul import force_int16_linear
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.execution.linear_patching import patch_linear_layers
from menobit.models.execution.parallel_reader import ParallelReader
from menobit.models.loading.reader import PretrainedModelReader

_SAMPLE_LENGTH = 128
_MAX_RELATIVE_ERROR = 0.005  # of a reported KL, for its bias and for its noise
_TOKENS_PER_SAMPLE = 4  # the cross term is heavy-tailed, and correlated within a sequence
_ESTIMATE_MARGIN = 1.2  # an estimate that is too high by more may cost a second pass


def measure_matmul_kl(
    source: PretrainedModelReader, ids: TokenIds, device: torch.device, progress: Progress
) -> float:
    """Return KL(float32 ‖ the device's matmul dtype) of the original, or infinity on overflow."""
    evaluator = KlEvaluator(source, {"": [ids[:_SAMPLE_LENGTH]]}, device)
    advance = progress("Checking precision", evaluator.count_steps(1))
    model = BlockwiseModel(source, device, dtype := get_matmul_dtype(device))
    model.read_weight = ParallelReader(model, source.read_tensor)
    # The sample's products, above all an expert's, are too small to run in int16 by themselves.
    with patch_linear_layers(model, force_int16_linear, lambda *_: dtype == torch.int16):
        try:
            return max(evaluator.measure_kl(model, advance), 0.0)
        except MenobitError:  # if float32 overflows too, the next stage names the layer
            return math.inf


def select_scoring_dtype(
    device: torch.device, matmul_kl: float, estimate: float, token_count: int
) -> torch.dtype:
    """Return the dtype to try first for a candidate whose KL is about `estimate`.

    bfloat16 would also round the dequantized weights, which `matmul_kl` does not measure.
    """
    is_precise = _is_error_negligible(matmul_kl, estimate / _ESTIMATE_MARGIN, token_count)
    return torch.int16 if is_precise and get_matmul_dtype(device) == torch.int16 else torch.float32


def needs_rescoring(dtype: torch.dtype, matmul_kl: float, kl: float, token_count: int) -> bool:
    """Whether a `kl` that was computed in `dtype` must be computed again in float32."""
    return dtype != torch.float32 and not _is_error_negligible(matmul_kl, max(kl, 0.0), token_count)


def _is_error_negligible(matmul_kl: float, kl: float, token_count: int) -> bool:
    """Each model's rounding error adds `matmul_kl` to `kl`, plus a cross term of mean zero."""
    bias = 2 * matmul_kl
    noise = 2 * math.sqrt(bias * kl * _TOKENS_PER_SAMPLE / token_count) if kl else 0.0
    return max(bias, noise) < _MAX_RELATIVE_ERROR * kl
