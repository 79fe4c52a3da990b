"""Attention-sink weights and output Hessians, which are estimated from gradients."""

import pytest
import torch
from jobs import edit_weights, run_sensitivity_analysis

import menobit


def test_attention_sink_weight_follows_attention_to_first_token(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.1.self_attn.q_proj.weight"] *= 0  # Uniform attention: 1/t at token t.
    plan, length = menobit.plan(mutable_model, output), 64
    analysis = run_sensitivity_analysis(plan, torch.randint(400, (64, length)).tolist())
    squared_attention = (1 / torch.arange(length, 0, -1) ** 2).cumsum(0)
    block = "model.layers.1"
    attention = analysis.get_sink_weight(
        block, [f"{block}.self_attn.{p}_proj.weight" for p in "qkv"]
    )
    mlp = analysis.get_sink_weight(block, [f"{block}.mlp.{p}_proj.weight" for p in ("gate", "up")])
    assert attention == pytest.approx(
        float(squared_attention[-1] / squared_attention[:-1].mean()) ** 0.5, rel=0.4
    )
    assert mlp < 1.5


def test_output_hessian_lowers_kl_for_a_low_rank_head(mutable_model, output, monkeypatch):
    with edit_weights(mutable_model) as weights:
        weights["lm_head.weight"] = torch.randn(512, 4) @ torch.randn(4, 64) / 16
    overrides = {"*": "f16", "layers.1.mlp.down_proj": "q4_0"}
    plan = menobit.plan(mutable_model, output, overrides=overrides, effort="fast", overwrite=True)
    baseline_kl = menobit.run(plan).score.kl
    monkeypatch.setattr("menobit.calibration.fisher._MIN_OUTPUT_HESSIAN_TOKENS", 0)
    assert menobit.run(plan).score.kl < 0.6 * baseline_kl


def test_residual_writers_keep_largest_blocks_under_memory_limit(tiny_model, output, monkeypatch):
    plan = menobit.plan(tiny_model(), output, format="q4_0", effort="fast")
    row_count = sum(plan.source.shapes[name][0] for name in plan.source.matrices)
    monkeypatch.setattr("menobit.calibration.fisher._OUTPUT_FACTOR_BYTES", 16 * row_count)
    records = run_sensitivity_analysis(plan, plan.dataset.sequences).records.output_factors
    factors = {p: records.get(f"model.layers.0.self_attn.{p}_proj.weight") for p in "qo"}
    block_sizes = {name: factor.permutation.shape[1] for name, factor in factors.items()}
    assert block_sizes == {"q": 16, "o": 64}
