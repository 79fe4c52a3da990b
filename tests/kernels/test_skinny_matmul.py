"""The matmul of a few tokens, against torch in float64."""

import pytest
import torch

from menobit.kernels.scoring.skinny_matmul import should_use_skinny_linear, skinny_linear


@pytest.mark.parametrize("token_count", range(1, 7))
def test_skinny_linear_matches_float64(token_count, three_threads):
    weight, bias = torch.randn(331, 203), torch.randn(331)
    inputs = torch.randn(token_count, 3, 203)[:, -1:]  # as a model slices the last position
    assert should_use_skinny_linear(inputs, weight)
    expected = torch.nn.functional.linear(inputs.double(), weight.double(), bias.double())
    actual = skinny_linear(inputs, weight, bias).double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)


def test_unsupported_operands_are_rejected():
    weight = torch.randn(256, 256)
    assert not should_use_skinny_linear(torch.randn(7, 256), weight)
    assert not should_use_skinny_linear(torch.randn(0, 256), weight)
    assert not should_use_skinny_linear(torch.randn(2, 256), weight.T)
    assert not should_use_skinny_linear(torch.randn(2, 256).bfloat16(), weight.bfloat16())
