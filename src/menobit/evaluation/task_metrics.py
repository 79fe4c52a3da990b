"""The losses of embedders, scorers and classifiers. Each has a KL, over the task's own decision."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from menobit.evaluation.metrics import Score, summarize_kls
from menobit.models.execution.task_runner import RANKED_SAMPLE_COUNT

_SIMILARITY_SCALE = 20.0  # of cosines, as in the usual contrastive training loss
_MAX_NEIGHBOUR_COUNT = 256  # that one embedding ranks
# Scores with a smaller spread are scaled up to it, since their unit need not be log odds.
_MIN_SCORE_DEVIATION = 2.0


class Observation(NamedTuple):
    """The measurements of one independent sample, or of one query."""

    kls: Tensor
    is_top_equal: Tensor
    cosine: float | None = None
    rank_agreement: float | None = None
    squared_score_error: float | None = None


def compare_classes(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterator[Observation]:
    """Each sample's logits are `[decisions, classes]`."""
    for first, second in zip(expected, actual, strict=True):
        yield Observation(_compute_kl(first, second), first.argmax(-1) == second.argmax(-1))


def compare_embeddings(
    expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> Iterator[Observation]:
    """Each sample, `[vectors, width]`, retrieves among the others by its mean vector's cosine."""
    first, second = (
        functional.normalize(torch.stack([rows.double().mean(0) for rows in samples]))
        for samples in (expected, actual)
    )
    offsets = torch.arange(1, min(len(first), _MAX_NEIGHBOUR_COUNT))
    for index, pair in enumerate(zip(expected, actual, strict=True)):
        others = (index + offsets) % len(first)
        logits = [
            _SIMILARITY_SCALE * vectors[others] @ vectors[index] for vectors in (first, second)
        ]
        yield Observation(
            _compute_kl(*logits)[None],
            (logits[0].argmax() == logits[1].argmax())[None],
            cosine=float(functional.cosine_similarity(pair[0].double(), pair[1].double()).mean()),
            rank_agreement=_compute_rank_agreement(*logits),
        )


def compare_scores(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterator[Observation]:
    """The KL is that of the preference between two samples of a group (Bradley and Terry, 1952)."""
    all_first, all_second = (
        torch.stack([*samples]).flatten(1).double() for samples in (expected, actual)
    )
    deviation = all_first.std(0).clamp(min=1e-12)
    scale = (_MIN_SCORE_DEVIATION / deviation).clamp(min=1)
    for indices in batched(range(len(all_first)), RANKED_SAMPLE_COUNT, strict=False):
        if indices[1:]:
            first, second = all_first[[*indices]], all_second[[*indices]]
            margins = (_list_margins(scale * scores).flatten() for scores in (first, second))
            yield Observation(
                _compute_kl(*(functional.pad(margin[:, None], (0, 1)) for margin in margins)),
                first.argmax(0) == second.argmax(0),
                rank_agreement=_compute_rank_agreement(first, second),
                squared_score_error=float(((first - second) / deviation).square().mean()),
            )


def summarize_observations(observations: Sequence[Observation]) -> Score:
    def compute_mean(field: str) -> float | None:
        values = [getattr(observation, field) for observation in observations]
        return None if values[0] is None else float(np.mean(values))

    top1 = torch.cat([observation.is_top_equal for observation in observations]).double().mean()
    squared_error = compute_mean("squared_score_error")
    return replace(
        summarize_kls([observation.kls.numpy() for observation in observations], float(top1)),
        cosine=compute_mean("cosine"),
        rank_agreement=compute_mean("rank_agreement"),
        score_error=squared_error and squared_error**0.5,
    )


def _compute_kl(expected: Tensor, actual: Tensor) -> Tensor:
    first, second = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (first.exp() * (first - second)).nansum(-1)  # a class with probability 0 adds 0


def _list_margins(scores: Tensor) -> Tensor:
    """Return the difference of each pair of rows."""
    rows, columns = torch.triu_indices(len(scores), len(scores), 1)
    return scores[rows] - scores[columns]


def _compute_rank_agreement(expected: Tensor, actual: Tensor) -> float:
    """Return the fraction of concordant pairs. One that the original ties cannot be discordant."""
    first, second = _list_margins(expected).sign(), _list_margins(actual).sign()
    return float(((first == second) | (first == 0)).double().mean())
