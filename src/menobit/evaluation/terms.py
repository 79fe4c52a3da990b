"""The words for each task's metrics, which the terminal, the card and the reports share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from menobit.models.loading.task_detection import TaskKind

_GENERATION_VERDICTS = (
    "Practically the same as the original. A smaller size is probably sufficient.",
    "Close to the original: few people would notice a difference.",
    "Noticeably changed: good for chat, riskier for code, arithmetic and rare facts.",
    "Degraded: expect worse answers. Allow more bytes, or use a smaller model.",
)
_TASK_VERDICTS = (
    _GENERATION_VERDICTS[0],
    "Close to the original: only its near ties are decided differently.",
    "Noticeably changed: measure its accuracy on your own data before you use it.",
    "Degraded: expect worse results. Allow more bytes, or use a smaller model.",
)
# By field of `Score`, the heading and format of the metrics that only some tasks have.
_OPTIONAL_METRICS = {
    "cosine": ("Cosine", ".5f"),
    "rank_agreement": ("Same order", ".2%"),
    "score_error": ("Score error", ".2%"),
}


@dataclass(frozen=True)
class TaskTerms:
    unit: str  # what `Score.tokens` counts, in the singular
    units: str
    top1_heading: str
    subject: str  # what the KL compares, in the plural
    verdicts: tuple[str, ...] = _TASK_VERDICTS
    glossary: str = ""  # explains the optional metrics

    @property
    def kl_explanation(self) -> str:
        return (
            f"KL is the divergence from the original's {self.subject}, in nats per {self.unit}: 0 "
            f"is identical, and under 0.05 is close. {self.glossary}"
        ).rstrip()

    def format_agreement(self, score: Mapping[str, Any]) -> dict[str, str]:
        """Return, by heading, the top-1 agreement and the task's own metrics of a `Score`."""
        cells = {self.top1_heading: f"{score['top1']:.1%}"}
        for field, (heading, specification) in _OPTIONAL_METRICS.items():
            if (value := score.get(field)) is not None:
                cells[heading] = format(value, specification)
        return cells


_ORDER_GLOSSARY = "Same order is the share of pairs that both models rank alike."
_TERMS: dict[str, TaskTerms] = {
    TaskKind.GENERATION: TaskTerms(
        "token", "tokens", "Same top token", "predictions", _GENERATION_VERDICTS
    ),
    TaskKind.TOKEN_PREDICTION: TaskTerms("token", "tokens", "Same top token", "predictions"),
    TaskKind.CLASSIFICATION: TaskTerms(
        "prediction", "predictions", "Same class", "class probabilities"
    ),
    TaskKind.EMBEDDING: TaskTerms(
        "query",
        "queries",
        "Same nearest",
        "nearest neighbours",
        glossary=f"Cosine compares each embedding with the original's. {_ORDER_GLOSSARY}",
    ),
    TaskKind.SCORING: TaskTerms(
        "pair",
        "pairs",
        "Same best",
        "preferences between samples",
        glossary=f"{_ORDER_GLOSSARY} Score error is relative to the scores' standard deviation.",
    ),
}


def get_task_terms(task: str) -> TaskTerms:
    return _TERMS[task]
