"""The residual stream's error, which the last matrix of each branch corrects."""

import pytest
import torch
from jobs import shrink_plan

import menobit
from menobit.algorithms.statistics import ActivationBatch


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_streams_are_in_units_of_branch_output(tiny_model, output_directory, monkeypatch, family):
    """Granite multiplies each branch's output before adding it."""
    calls, from_branch = [], ActivationBatch.from_branch

    def record_call(inputs, error, residual, reference, output):
        calls.append((residual, reference, output))
        return from_branch(inputs, error, residual, reference, output)

    monkeypatch.setattr(ActivationBatch, "from_branch", record_call)
    plan = menobit.plan(tiny_model(family, layers=1), output_directory, format="int8-g32")
    menobit.run(shrink_plan(plan))
    (_, reference, attention), (residual, expected, _) = calls[0], calls[len(calls) // 2]
    torch.testing.assert_close(reference + attention, expected)
    assert 0 < (residual - expected).norm() < 0.05 * expected.norm()
