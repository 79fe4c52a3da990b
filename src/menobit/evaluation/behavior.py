"""Metrics of a causal language model that a mean KL can hide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from menobit.data.batching import TokenIds
from menobit.evaluation.divergence import Divergence
from menobit.evaluation.kl_evaluator import CandidateScores, ScoredSequence
from menobit.evaluation.template_preamble import count_common_prefix

GREEDY_LENGTH = 32
_MIN_CONFIDENCE = 0.9  # of the original's top token
_MIN_STOP_PROBABILITY = 0.5
_FIRST_RANGE_LENGTH, _RANGE_GROWTH = 128, 4  # of the positions that are averaged together


@dataclass(frozen=True)
class SubsetKl:
    name: str
    kl: float
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Behavior:
    positions: list[SubsetKl]  # by range of positions in a sequence
    confident_tokens: int  # where the original's top token has `_MIN_CONFIDENCE`
    confident_flips: int  # those of them where the candidate has another top token
    stop_tokens: int  # where the original more likely stops than not
    original_stop_probability: float | None  # the means over those
    stop_probability: float | None
    greedy_length: int  # the tokens of each answer that are compared; 0 without answers
    greedy_agreement: float | None  # the fraction of answers that are identical over those
    greedy_tokens: float | None  # the mean count before a difference; all for an identical answer
    own_answers: list[SubsetKl]  # teacher-forced on the original's answers, by kind of prompt
    bfloat16_kl: float | None  # of the unquantized model


def list_answer_sequences(scores: CandidateScores) -> dict[str, list[TokenIds]]:
    """Return each prompt with the original's answer, as a domain named by the prompt's text."""
    return {prompt.text: [prompt.ids + original] for prompt, original, _ in scores.answers}


def summarize_behavior(
    scores: CandidateScores,
    answer_length: int,
    answer_scores: CandidateScores | None,
    bfloat16_kl: float | None,
) -> Behavior:
    """`answer_scores` are those of `list_answer_sequences(scores)`, if they were measured."""
    tokens = Divergence.concatenate([sequence.select_scored() for sequence in scores.sequences])
    is_confident = tokens.reference_top_probability >= _MIN_CONFIDENCE
    is_stop = tokens.reference_stop_probability > _MIN_STOP_PROBABILITY
    length = min(answer_length, GREEDY_LENGTH) if scores.answers else 0
    pairs = [(original[:length], candidate[:length]) for _, original, candidate in scores.answers]
    matched = [length if a == b else count_common_prefix(a, b) for a, b in pairs]
    return Behavior(
        positions=_summarize_positions(scores.sequences),
        confident_tokens=int(is_confident.sum()),
        confident_flips=int((tokens.reference_top != tokens.quantized_top)[is_confident].sum()),
        stop_tokens=int(is_stop.sum()),
        original_stop_probability=_compute_mean(tokens.reference_stop_probability[is_stop]),
        stop_probability=_compute_mean(tokens.quantized_stop_probability[is_stop]),
        greedy_length=length,
        greedy_agreement=fmean(a == b for a, b in pairs) if pairs else None,
        greedy_tokens=fmean(matched) if pairs else None,
        own_answers=_summarize_answers(scores, answer_scores) if answer_scores else [],
        bfloat16_kl=bfloat16_kl,
    )


def format_behavior(behavior: Mapping[str, Any]) -> dict[str, str]:
    """Return, by heading, each metric that a serialized `Behavior` has."""
    labels = {"own_answers": "KL on its own", "positions": "KL at positions"}
    cells = {
        f"{label} {subset['name']}": f"{subset['kl']:.4f} on {subset['tokens']:,} tokens"
        for field, label in labels.items()
        for subset in behavior[field]
    }
    if length := behavior["greedy_length"]:
        cells[f"Greedy agreement over {length} tokens"] = (
            f"{behavior['greedy_agreement']:.0%}, {behavior['greedy_tokens']:.1f} tokens on average"
        )
    if count := behavior["confident_tokens"]:
        cells["Flips of confident tokens"] = f"{behavior['confident_flips']:,} of {count:,}"
    if count := behavior["stop_tokens"]:
        before, after = behavior["original_stop_probability"], behavior["stop_probability"]
        cells["Probability of stopping"] = f"{after:.1%}, from {before:.1%}, on {count:,} tokens"
    if (kl := behavior["bfloat16_kl"]) is not None:
        cells["KL of bfloat16 itself"] = f"{kl:.4f}"
    return cells


def _summarize_positions(sequences: Sequence[ScoredSequence]) -> list[SubsetKl]:
    length = max(len(sequence.is_scored) for sequence in sequences)
    subsets, start, end = [], 0, _FIRST_RANGE_LENGTH
    while start < length:
        kls = [each.divergence.kl[start:end][each.is_scored[start:end]] for each in sequences]
        if any(map(len, kls)):
            subsets.append(_summarize_subset(f"{start + 1:,} to {min(end, length):,}", kls))
        start, end = end, end * _RANGE_GROWTH
    return subsets


def _summarize_answers(scores: CandidateScores, answer_scores: CandidateScores) -> list[SubsetKl]:
    """An answer's first token is predicted at its prompt's last, and its stop at its own last."""
    kls: dict[str, list[Tensor]] = {}
    for (prompt, *_), sequence in zip(scores.answers, answer_scores.sequences, strict=True):
        kls.setdefault(prompt.kind, []).append(sequence.divergence.kl[len(prompt.ids) - 1 :])
    return [_summarize_subset(kind, kls[kind]) for kind in kls]


def _summarize_subset(name: str, kls: list[Tensor]) -> SubsetKl:
    values = torch.cat(kls)
    return SubsetKl(name, max(float(values.double().mean()), 0.0), len(values))


def _compute_mean(values: Tensor) -> float | None:
    return float(values.mean()) if len(values) else None
