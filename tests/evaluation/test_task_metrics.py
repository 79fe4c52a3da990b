import pytest
import torch
from scipy.stats import entropy, kendalltau

from menobit.evaluation import task_metrics


def test_scores_agree_with_scipy():
    expected = 5 * torch.randn(8, 1, 1)
    actual = expected + 3 * torch.randn(8, 1, 1)
    score = task_metrics.summarize_observations([*task_metrics.compare_scores(expected, actual)])
    first, second = expected.flatten().double(), actual.flatten().double()
    assert 2 * score.rank_agreement - 1 == pytest.approx(kendalltau(first, second).statistic)
    assert score.rank_agreement < 1
    p, q = ([x[[i, j]].softmax(0) for i in range(8) for j in range(i)] for x in (first, second))
    assert score.kl == pytest.approx(entropy(p, q, axis=1).mean())
    assert score.score_error == pytest.approx((first - second).square().mean() ** 0.5 / first.std())


def test_score_kl_does_not_vanish_with_unit():
    expected, actual = torch.randn(2, 16, 1, 1) / 10

    def compute_kl(scale):
        observations = task_metrics.compare_scores(scale * expected, scale * actual)
        return task_metrics.summarize_observations([*observations]).kl

    assert compute_kl(0.01) == pytest.approx(compute_kl(1), rel=1e-4)


def test_embeddings_rank_other_samples():
    expected = torch.tensor([[1.0, 0], [1, 0.2], [1, 1]])[:, None]
    actual = torch.tensor([[2.0, 0], [1, 0.8], [1, 1]])[:, None]  # the second moves to the third
    score = task_metrics.summarize_observations(
        [*task_metrics.compare_embeddings(expected, actual)]
    )
    assert score.top1 == score.rank_agreement == pytest.approx(2 / 3)
    assert score.cosine == pytest.approx((2 + 1.16 / (1.04 * 1.64) ** 0.5) / 3)
