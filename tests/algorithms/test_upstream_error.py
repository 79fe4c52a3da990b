import torch

from menobit.algorithms.statistics import ActivationBatch, StatisticsRequest, collect_statistics
from menobit.algorithms.upstream_error import compute_token_weights
from menobit.formats import FORMATS


def fit_correction(weight, get_input_error, get_residual_error=None, column_scales=1):
    batches = [
        ActivationBatch(x, get_input_error(x), get_residual_error and get_residual_error(x))
        for x in torch.randn(8, 512, weight.shape[1]) * column_scales
    ]
    request = StatisticsRequest("layer", [weight], [FORMATS["q8_0"]], batches)
    return collect_statistics([request])["layer"].corrections[0]


def test_regression_recovers_linear_upstream_error():
    error_map = torch.randn(64, 64) * 0.01
    for weight in (torch.randn(1200, 64), torch.randn(32, 64)):
        residual_map = torch.randn(len(weight), 64) * 0.1
        correction = fit_correction(weight, lambda x: x @ error_map.T)
        assert (correction - weight @ error_map).norm() < 0.25 * (weight @ error_map).norm()
        correction = fit_correction(weight, torch.zeros_like, lambda x, m=residual_map: x @ m.T)
        assert (correction - residual_map).norm() < 0.25 * residual_map.norm()


def test_regression_does_not_fit_noise():
    weight = torch.randn(96, 64)
    least_squares_norm = weight.norm() * (64 / 4096) ** 0.5
    assert fit_correction(weight, torch.randn_like).norm() < 0.25 * least_squares_norm


def test_regression_is_strongly_damped_in_directions_of_low_variance():
    """At a fiftieth of the variance, GPTQ's damping keeps half of the solution, and ours 7%."""
    column_scales, residual_map = torch.ones(64), torch.randn(32, 64)
    column_scales[:4] = 50**-0.5
    correction = fit_correction(
        torch.randn(32, 64), torch.zeros_like, lambda x: x @ residual_map.T, column_scales
    )
    assert correction[:, :4].norm() < 0.2 * residual_map[:, :4].norm()
    assert correction[:, 4:].norm() > 0.9 * residual_map[:, 4:].norm()


def test_token_weights_reduce_only_large_norms():
    states = torch.ones(1, 9, 4)
    states[0, 0] *= 100
    expected = [torch.tensor(0.02).item()] + [1.0] * 8
    assert compute_token_weights(states).flatten().tolist() == expected
