"""Scoring in int16, which must not move a reported KL."""

import shutil

import pytest
import torch
from jobs import edit_weights, shrink_plan

import menobit
from menobit.evaluation import scoring_dtype
from menobit.evaluation.kl_evaluator import KlEvaluator
from menobit.infra.precision import use_matmul_dtype
from menobit.infra.progress import ignore_progress
from menobit.kernels.dense import matmul
from menobit.models.loading.reader import PretrainedModelReader

CPU = torch.device("cpu")
OPTIONS = {"windows": 8, "context": 128, "answers": False}
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="requires AVX2"
)


@pytest.fixture
def scored_dtypes(monkeypatch):
    """Make int16 the device's dtype for products of any size, and record each scoring's dtype."""
    dtypes, score_outputs = [], KlEvaluator.score_outputs

    def record_dtype(evaluator, *arguments):
        dtypes.append(evaluator.dtype)
        return score_outputs(evaluator, *arguments)

    monkeypatch.setattr(KlEvaluator, "score_outputs", record_dtype)
    monkeypatch.setattr(matmul, "_MIN_INT16_SIZE", 1)
    monkeypatch.setattr(matmul, "_MIN_INT16_MULTIPLIES", 1)
    with use_matmul_dtype(torch.int16):
        yield dtypes


def test_error_is_measured_in_products_too_small_for_int16(tiny_model):
    source = PretrainedModelReader(tiny_model())
    with use_matmul_dtype(torch.int16):
        kl = scoring_dtype.measure_matmul_kl(source, [*range(100)], CPU, ignore_progress)
    assert 0 < kl < 1e-5


@pytest.mark.parametrize(
    ("device_dtype", "matmul_kl", "estimate", "token_count", "expected"),
    [
        (torch.int16, 1e-5, 0.04, 2048, torch.int16),
        (torch.int16, 1e-5, 0.04, 128, torch.float32),
        (torch.int16, 1e-5, 0.004, 10**9, torch.float32),
        (torch.int16, 0.0, 0.0, 2048, torch.float32),
        (torch.int16, torch.inf, 0.04, 2048, torch.float32),
        (torch.bfloat16, 1e-5, 0.04, 2048, torch.float32),
    ],
)
def test_int16_needs_a_negligible_error(device_dtype, matmul_kl, estimate, token_count, expected):
    with use_matmul_dtype(device_dtype):
        assert scoring_dtype.select_scoring_dtype(CPU, matmul_kl, estimate, token_count) == expected


def test_compare_rescores_only_the_exact_copy_in_float32(
    tiny_model, mutable_model, tmp_path, scored_dtypes, monkeypatch
):
    exact_copy = shutil.copytree(tiny_model(), tmp_path / "copy")
    with edit_weights(mutable_model) as weights:
        weights["lm_head.weight"] *= 1 + 0.3 * torch.randn_like(weights["lm_head.weight"])
    [expected] = menobit.compare(tiny_model(), mutable_model, **OPTIONS)
    monkeypatch.setattr("menobit.api.causal_comparison._KL_RATIO_PER_BIT", 1)
    monkeypatch.setattr("menobit.api.causal_comparison._MIN_INT16_TOKENS", 0)
    exact, noisy = menobit.compare(tiny_model(), [exact_copy, mutable_model], **OPTIONS)
    assert scored_dtypes == [torch.float32, torch.float32, torch.int16, torch.float32]
    assert (exact.kl, exact.perplexity) == (0, expected.original_perplexity)
    assert 0 < abs(noisy.kl / expected.kl - 1) < 0.005


@pytest.mark.parametrize(("runtime", "format"), [("llama.cpp", "q4_0"), ("vllm", "int4-g32")])
def test_verification_is_repeated_in_float32_if_the_kl_is_too_low_for_int16(
    tiny_model, output, scored_dtypes, monkeypatch, runtime, format
):
    output = output if runtime == "llama.cpp" else output.with_suffix("")
    options = {"runtime": runtime, "format": format, "effort": "fast", "overwrite": True}
    plan = shrink_plan(menobit.plan(tiny_model(), output, **options))
    in_int16 = menobit.run(plan).score.kl
    monkeypatch.setattr(scoring_dtype, "_MAX_RELATIVE_ERROR", 1e-5)
    monkeypatch.setattr(scoring_dtype, "_ESTIMATE_MARGIN", 1e-9)
    in_float32 = menobit.run(plan).score.kl
    measured_then_scored = [torch.float32, torch.int16]
    assert scored_dtypes == [*measured_then_scored, *measured_then_scored, torch.float32]
    assert 0 < abs(in_int16 / in_float32 - 1) < 0.005
