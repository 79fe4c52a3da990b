"""Selecting the dtype that calibration computes in, by measuring the real weights in it."""

import math
from functools import partial

import torch

from menobit.data.bundled import iterate_bundled_calibration
from menobit.evaluation import scoring_dtype
from menobit.infra.precision import MAX_COMPUTE_KL, get_matmul_dtype
from menobit.infra.progress import Progress
from menobit.infra.workspace import Workspace
from menobit.models.tracing.model_trace import trace_model
from menobit.pipeline.plan import BlockwisePlan

# Upstream correction also fits the matmuls' error, which adds most of that KL to the result.
_MAX_SHARE_OF_EXPECTED_KL = 0.1


def load_or_measure_matmul_kl(
    plan: BlockwisePlan, workspace: Workspace, progress: Progress
) -> float:
    """Return KL(float32 ‖ the device's matmul dtype) of the original, or infinity if unusable."""
    source, encoder, device = plan.source, plan.encoder, plan.device
    dtype, supports_bfloat16 = get_matmul_dtype(device), trace_model(source).supports_bfloat16
    if dtype == torch.float32 or (dtype == torch.bfloat16 and not supports_bfloat16):
        return math.inf

    def measure_kl() -> float:
        [ids] = encoder.pack_samples(iterate_bundled_calibration(), 1)
        return scoring_dtype.measure_matmul_kl(source, ids, device, progress)

    task = partial(workspace.process_group.run_on_rank_zero, measure_kl)
    return workspace.resume_store.get_or_compute("matmul KL", task)


def select_matmul_dtype(device: torch.device, matmul_kl: float, expected_kl: float) -> torch.dtype:
    """Return the device's fast dtype if its KL is small, also relative to `expected_kl`."""
    limit = min(MAX_COMPUTE_KL, _MAX_SHARE_OF_EXPECTED_KL * expected_kl)
    return get_matmul_dtype(device) if matmul_kl <= limit else torch.float32
