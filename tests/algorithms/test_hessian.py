import pytest
import torch

from menobit.algorithms.hessian import HessianAccumulator, factor_hessian, sort_columns


def test_accumulator_computes_mean_outer_product():
    inputs, accumulator = torch.randn(300, 1100), HessianAccumulator(1100, torch.device("cpu"))
    for batch in inputs.split(128):
        accumulator.add_batch(batch)
    expected = inputs.T @ inputs / 300
    torch.testing.assert_close(accumulator.compute_hessian(), expected, atol=0.01, rtol=0)


def test_sort_columns_keeps_groups_and_superblocks_contiguous():
    priority = torch.rand(512)
    permutation = sort_columns(priority, [16, 256])
    assert sorted(permutation.tolist()) == list(range(512))
    for size in (16, 256):
        group_indices = permutation.view(-1, size) // size
        assert (group_indices == group_indices[:, :1]).all()
    assert (priority[permutation].view(-1, 16).diff() <= 0).all()


def test_factor_hessian_increases_damping_until_cholesky_succeeds():
    hessian = torch.ones(64, 64) - 0.05 * torch.eye(64)  # rounding error can make H indefinite
    assert factor_hessian(hessian, torch.arange(64), 0.01).damping == pytest.approx(0.1)
    assert factor_hessian(torch.zeros(64, 64), torch.arange(64), 0.01).upper.isfinite().all()
