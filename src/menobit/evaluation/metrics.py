"""Summary statistics and examples from per-token divergences."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from menobit.evaluation.behavior import Behavior
from menobit.evaluation.divergence import Divergence
from menobit.evaluation.kl_evaluator import CandidateScores, ScoredSequence
from menobit.models.execution.greedy_generation import ends_in_loop

_BOOTSTRAP_COUNT = 200
_MAX_CHANGE_COUNT, _CHANGE_CONTEXT_LENGTH = 10, 14


@dataclass(frozen=True, kw_only=True)
class Score:
    """Standard errors treat sequences as the samples, and are None if there is only one.

    For a model that does not generate text, each decision counts as a token: see task_metrics.py.
    """

    kl: float  # the mean of KL(original ‖ candidate), in nats per token
    top1: float  # the fraction of tokens at which both models have the same argmax
    tokens: int
    kl_stderr: float | None
    kl_median: float
    kl_median_stderr: float | None
    kl_p99: float
    kl_p99_stderr: float | None
    # Each of these is None for a task that does not have it.
    perplexity: float | None = None
    original_perplexity: float | None = None
    cosine: float | None = None  # the mean similarity of an embedding to the original's
    rank_agreement: float | None = None  # the fraction of pairs that both rank in the same order
    score_error: float | None = None  # the RMS error, in standard deviations of the scores

    def is_within(self, max_kl: float | None) -> bool | None:
        """Whether the mean KL is at most `max_kl`, or None if there is no limit."""
        return None if max_kl is None else bool(self.kl <= max_kl)


@dataclass(frozen=True)
class Change:
    domain: str
    context: str
    original: str  # the argmax token
    candidate: str
    kl: float


@dataclass(frozen=True)
class Answer:
    prompt: str
    original: str
    candidate: str
    original_loops: bool
    loops: bool


@dataclass(frozen=True)
class EvaluationResult:
    score: Score
    domains: dict[str, Score]
    changes: list[Change]
    answers: list[Answer]
    behavior: Behavior | None = None  # only for a causal language model


def summarize_scores(
    scores: CandidateScores,
    behavior: Behavior,
    tokenizer: PreTrainedTokenizerBase,
    private_prefix: str,
) -> EvaluationResult:
    """Summarize `scores`, quoting no text from domains that start with `private_prefix`."""
    sequences, answers = scores.sequences, []
    by_domain = groupby(sequences, lambda sequence: sequence.domain)
    domains = {domain: _compute_score(list(group)) for domain, group in by_domain}
    public = [sequence for sequence in sequences if not sequence.domain.startswith(private_prefix)]
    for prompt, *pair in scores.answers:
        original, candidate = map(tokenizer.decode, pair)
        answers.append(Answer(prompt.text, original, candidate, *map(ends_in_loop, pair)))
    changes = _find_changes(public, tokenizer)
    return EvaluationResult(_compute_score(sequences), domains, changes, answers, behavior)


def summarize_kls(sequence_kls: list[np.ndarray], top1: float) -> Score:
    token_kls = np.concatenate(sequence_kls)
    median, p99 = np.quantile(token_kls, [0.5, 0.99]).clip(min=0).tolist()
    mean_stderr, median_stderr, p99_stderr = _estimate_stderrs(sequence_kls, token_kls.mean())
    return Score(
        kl=max(float(token_kls.mean()), 0.0),
        top1=top1,
        tokens=len(token_kls),
        kl_stderr=mean_stderr,
        kl_median=median,
        kl_median_stderr=median_stderr,
        kl_p99=p99,
        kl_p99_stderr=p99_stderr,
    )


def _compute_score(sequences: list[ScoredSequence]) -> Score:
    divergences = [sequence.select_scored() for sequence in sequences]
    sequence_kls = [divergence.kl.double().numpy() for divergence in divergences]
    return replace(
        summarize_kls(sequence_kls, Divergence.concatenate(divergences).top1_agreement),
        perplexity=_compute_perplexity(sequences, "quantized_nll"),
        original_perplexity=_compute_perplexity(sequences, "reference_nll"),
    )


def _estimate_stderrs(kls: list[np.ndarray], mean: float) -> list[float | None]:
    """Return the standard errors of the mean (a ratio estimator), median and p99 (bootstrapped)."""
    if len(kls) < 2:
        return [None] * 3
    deviation = float(np.std([kl.sum() - len(kl) * mean for kl in kls], ddof=1))
    samples = np.random.default_rng(0).integers(len(kls), size=(_BOOTSTRAP_COUNT, len(kls)))
    quantiles = [np.quantile(np.concatenate([kls[i] for i in row]), [0.5, 0.99]) for row in samples]
    return [deviation * math.sqrt(len(kls)) / sum(map(len, kls)), *np.std(quantiles, 0).tolist()]


def _compute_perplexity(sequences: list[ScoredSequence], field: str) -> float:
    nll = np.concatenate(
        [
            getattr(divergence, field)[: len(ids) - 1][is_scored[: len(ids) - 1]]
            for _, ids, divergence, is_scored in sequences
        ]
    )
    return math.exp(min(700, nll.sum() / max(1, len(nll))))  # exp overflows above 709


def _find_changes(
    sequences: list[ScoredSequence], tokenizer: PreTrainedTokenizerBase
) -> list[Change]:
    """Return each sequence's token of highest KL, among those whose argmax has changed."""
    changes = []
    for domain, ids, divergence, is_scored in sequences:
        is_changed = divergence.reference_top != divergence.quantized_top
        changed_kl = divergence.kl * (is_changed & is_scored)
        if (kl := float(changed_kl[index := int(changed_kl.argmax())])) > 0:
            prefix = ids[max(0, index + 1 - _CHANGE_CONTEXT_LENGTH) : index + 1]
            context = tokenizer.decode(prefix)
            # A token is decoded after its context, since alone it may lose its leading space.
            original, candidate = (
                tokenizer.decode([*prefix, int(top[index])]).removeprefix(context.rstrip("\ufffd"))
                for top in (divergence.reference_top, divergence.quantized_top)
            )
            changes.append(Change(domain, context.lstrip("\ufffd"), original, candidate, kl))
    return sorted(changes, key=lambda change: -change.kl)[:_MAX_CHANGE_COUNT]
