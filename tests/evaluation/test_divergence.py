"""Per-token divergences from the CPU kernel and from torch, against float64."""

import pytest
import torch

from menobit.evaluation import divergence
from menobit.evaluation.divergence import compute_divergence


@pytest.fixture(autouse=True, params=["kernel", "torch"])
def select_implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(divergence, "reduce_logits", divergence._reduce_logits_in_torch)
        monkeypatch.setattr(divergence, "_LOGITS_CHUNK_SIZE", 10_000)


@pytest.mark.parametrize("vocabulary_size", [3, 2049, 50_257])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 3), (-100, 3), (0, 60)])
def test_divergence_matches_float64(vocabulary_size, mean, deviation, three_threads):
    reference = mean + deviation * torch.randn(7, vocabulary_size)
    quantized = reference + 0.1 * torch.randn_like(reference)
    targets = torch.randint(vocabulary_size, (7,))
    log_p, log_q = reference.double().log_softmax(-1), quantized.double().log_softmax(-1)
    actual = compute_divergence(reference, quantized, targets)
    assert (actual.kl - (log_p.exp() * (log_p - log_q)).sum(-1)).abs().max() < 5e-7
    assert torch.equal(actual.reference_top, log_p.argmax(-1))
    assert torch.equal(actual.quantized_top, log_q.argmax(-1))
    torch.testing.assert_close(actual.reference_nll, -log_p[range(7), targets].float())
    torch.testing.assert_close(actual.quantized_nll, -log_q[range(7), targets].float())


def test_identical_logits_have_zero_kl_and_ties_select_the_first_token():
    logits = torch.randn(4, 3000)
    logits[:, [1500, 1501, 2999]] = 9
    actual = compute_divergence(logits, logits.clone(), torch.zeros(4).long())
    assert not actual.kl.any() and (actual.quantized_top == 1500).all()


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_non_finite_logit_makes_only_its_token_non_finite(value):
    reference, quantized = torch.randn(2, 3, 3000)
    quantized[1, 2000] = value
    kl = compute_divergence(reference, quantized, torch.zeros(3).long()).kl
    assert kl.isfinite().tolist() == [True, False, True]


def test_token_masked_only_in_the_reference_adds_no_kl():
    reference, quantized = torch.randn(2, 3, 3000)
    reference[:, 7] = torch.finfo().min
    expected = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x.double()) for x in (reference, quantized))
    )
    actual = compute_divergence(reference, quantized, torch.zeros(3).long()).kl
    torch.testing.assert_close(actual, expected.float())
