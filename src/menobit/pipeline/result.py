"""The result of a finished run."""

from dataclasses import asdict, dataclass
from pathlib import Path

from menobit.evaluation.behavior import Behavior, format_behavior
from menobit.evaluation.metrics import Answer, Change, Score
from menobit.evaluation.terms import get_task_terms
from menobit.pipeline.provenance import RunSettings


@dataclass(frozen=True)
class Result:
    path: Path
    recipe_path: Path
    bytes: int
    bits_per_weight: float  # 8 × bytes / the original's parameter count
    score: Score
    domains: dict[str, Score]
    formats: dict[str, str]
    coverage: dict[str, str]  # for every tensor of the original, its format or "unquantized"
    damping: dict[str, float]
    calibration: str
    usage: str
    notes: list[str]
    seconds: float
    model: str
    task: str  # a `TaskKind`
    parameters: int
    changes: list[Change]
    answers: list[Answer]
    behavior: Behavior | None  # only for a causal language model
    # Estimates from the sensitivity analysis, scaled to agree with the measured KL.
    damage: dict[str, float]  # each matrix's share of the KL
    other_sizes: list[tuple[int, float]]  # (bytes, KL) at other budgets
    max_kl: float | None
    meets_max_kl: bool | None  # None without `max_kl`
    sha256: dict[str, str]  # by file name
    revision: str | None  # the commit, for a model from the hub
    settings: RunSettings

    def tabulate_behavior(self) -> list[list[str]]:
        """Return a row for each metric of `behavior`, without headings."""
        cells = format_behavior(asdict(self.behavior)) if self.behavior else {}
        return [*map(list, cells.items())]

    def tabulate_scores(self) -> list[list[str]]:
        """Return a row of headings, a row for each domain, and one for all of them."""
        terms = get_task_terms(self.task)
        rows = [
            {"Held-out data": domain, "KL": f"{score.kl:.4f}"}
            | terms.format_agreement(asdict(score))
            | {terms.units.capitalize(): f"{score.tokens:,}"}
            for domain, score in [*self.domains.items(), ("all", self.score)]
        ]
        return [[*rows[0]], *([*row.values()] for row in rows)]
