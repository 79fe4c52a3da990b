"""The estimated loss of each format, compared with the measured loss."""

import pytest
import torch
from jobs import edit_weights, run_sensitivity_analysis

import menobit
from menobit.algorithms.hessian import factor_for_formats
from menobit.calibration.trials import measure_format_errors
from menobit.formats import FORMATS


@pytest.mark.parametrize("token_count", [8, 256, 100_000])
def test_estimated_error_is_independent_of_token_count(token_count):
    generator, format = torch.Generator().manual_seed(0), FORMATS["q4_0"]
    weight, inputs = (torch.randn(rows, 256, generator=generator) for rows in (64, token_count))
    factor = factor_for_formats([format], inputs.T @ inputs / token_count, token_count)
    [trial] = measure_format_errors({"": weight}, {"": weight}, factor, {"": [format]}).values()
    # Held-out inputs are white, so the loss is the squared weight error: 0.7% at 16 levels.
    assert trial.errors[format.name] == pytest.approx(0.007, rel=0.2)


def test_estimated_kl_ignores_sensitive_tokens_with_zero_inputs(mutable_model, output):
    matrix = "model.layers.1.mlp.down_proj.weight"
    with edit_weights(mutable_model) as weights:
        for name in weights:
            if name.endswith(("o_proj.weight", "down_proj.weight")) and name != matrix:
                weights[name] *= 0
        # The MLP's input is zero for every third token, whose errors the final norm amplifies.
        embedding = weights["model.embed_tokens.weight"]
        embedding.normal_(generator=torch.Generator().manual_seed(0))
        embedding[::3, :32] *= 0.1
        embedding[::3, 32:] = 0
        weights["model.layers.1.post_attention_layernorm.weight"][:32] = 0
    plan = menobit.plan(
        mutable_model, output, overrides={"*": "f32", matrix: "q4_0"}, effort="fast"
    )
    analysis = run_sensitivity_analysis(plan, plan.dataset.sequences)
    estimated_kl = sum(analysis.losses[matrix].values())
    assert estimated_kl == pytest.approx(menobit.run(plan).score.kl, rel=0.4)
