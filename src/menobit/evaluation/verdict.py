"""Grading a candidate by the worst of its metrics. The limits are rules of thumb."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from menobit.evaluation.terms import get_task_terms

type _Record = Mapping[str, Any]

# The values from which a metric gets the second, third and fourth of `TaskTerms.verdicts`.
_KL_LIMITS = (0.01, 0.05, 0.2)
_FLIP_RATE_LIMITS = (0.005, 0.02, 0.05)
_STOP_CHANGE_LIMITS = (0.05, 0.15, 0.3)
_GREEDY_DIVERGENCE_LIMITS = (1 / 8, 1 / 4, 1 / 2)  # 1 / the mean position of the first difference
# With fewer tokens a metric is noisy, so only its lower bound is graded.
_MIN_SUBSET_TOKENS, _MIN_CONFIDENT_TOKENS, _MIN_STOP_TOKENS, _MIN_GREEDY_LENGTH = 100, 200, 5, 16
_MIN_TOTAL_TOKENS = 1000  # of a causal language model, whose KL is heavy-tailed


class Verdict(NamedTuple):
    summary: str
    caveats: list[str]


class _Metric(NamedTuple):
    name: str
    value: float  # a mean over `token_count` tokens
    limits: tuple[float, ...]
    token_count: int
    min_token_count: int

    @property
    def measured_grade(self) -> int:
        return bisect_right(self.limits, self.value)

    @property
    def min_grade(self) -> int:
        """The grade if the tokens that are missing from `min_token_count` had no error."""
        fraction = min(1, self.token_count / self.min_token_count)
        return bisect_right(self.limits, self.value * fraction)


def get_verdict(task: str, score: _Record, behavior: _Record | None) -> Verdict:
    """Grade a serialized `Score` and `Behavior`."""
    terms, kl, stderr = get_task_terms(task), score["kl"], score["kl_stderr"]
    grade, caveats = bisect_right(_KL_LIMITS, kl), []
    metrics = [*_iterate_metrics(behavior)] if behavior else []
    graded = ((metric.min_grade, metric.name) for metric in metrics)
    other_grade, name = max(graded, key=lambda pair: pair[0], default=(0, ""))
    if other_grade > grade:
        grade = other_grade
        caveats.append(f"The mean KL is better than that, but not {name}.")
    if names := [metric.name for metric in metrics if metric.measured_grade > grade]:
        caveats.append(f"Worse than that, but on too few tokens to tell: {', '.join(names)}.")
    extent = f"{score['tokens']:,} {terms.units} are too few to tell"
    if stderr is None or (behavior and score["tokens"] < _MIN_TOTAL_TOKENS):
        caveats.append(f"{extent}.")
    else:
        low, high = (bisect_right(_KL_LIMITS, kl + sign * 2 * stderr) for sign in (-1, 1))
        if max(low, other_grade) < high:
            limit = _KL_LIMITS[max(low, other_grade)]
            caveats.append(f"{extent} whether the KL is under {limit:g}.")
    if behavior and kl <= (behavior["bfloat16_kl"] or -1):
        caveats.append("Running the original in bfloat16 changes it as much.")
    if behavior and not behavior["greedy_length"]:
        caveats.append("No answers were generated. `compare --thorough --answers` scores them.")
    return Verdict(terms.verdicts[grade], caveats)


def _iterate_metrics(behavior: _Record) -> Iterator[_Metric]:
    for field, label in (("own_answers", "on its own"), ("positions", "at positions")):
        for subset in behavior[field]:
            name, count = f"the KL {label} {subset['name']}", subset["tokens"]
            yield _Metric(name, subset["kl"], _KL_LIMITS, count, _MIN_SUBSET_TOKENS)
    if count := behavior["confident_tokens"]:
        name, rate = "the flips of confident tokens", behavior["confident_flips"] / count
        yield _Metric(name, rate, _FLIP_RATE_LIMITS, count, _MIN_CONFIDENT_TOKENS)
    if count := behavior["stop_tokens"]:
        name = "the probability of stopping"
        change = abs(behavior["stop_probability"] - behavior["original_stop_probability"])
        yield _Metric(name, change, _STOP_CHANGE_LIMITS, count, _MIN_STOP_TOKENS)
    if count := behavior["greedy_length"]:
        name, rate = "the greedy agreement", 1 / (1 + behavior["greedy_tokens"])
        yield _Metric(name, rate, _GREEDY_DIVERGENCE_LIMITS, count, _MIN_GREEDY_LENGTH)
