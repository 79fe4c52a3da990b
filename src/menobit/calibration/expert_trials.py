"""Trying every format on only a few of a mixture's experts, whose weights are alike.

The others try one baseline format, and the ratios of the formats' errors carry over.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

from menobit.calibration.interfaces import CandidateFormats
from menobit.calibration.records import FormatTrial
from menobit.formats import Format

_FULL_TRIAL_COUNT = 4
_MIN_BASELINE_BITS = 4


def select_expert_formats(name: str, candidates: CandidateFormats) -> Sequence[Format]:
    """Return the formats to try on an expert's matrix."""
    formats, references = candidates[name], _list_reference_experts(name)
    if name in references or any(candidates.get(reference) != formats for reference in references):
        return formats
    scalar = (f for f in formats if f.codebook and f.is_scalar)
    baseline = next((f for f in scalar if f.bits_per_weight >= _MIN_BASELINE_BITS), None)
    return [baseline, *(f for f in formats if not f.codebook)] if baseline else formats


def extrapolate_errors(trials: Mapping[str, FormatTrial], candidates: CandidateFormats) -> None:
    """Add the errors of the formats that `select_expert_formats` left out."""
    for name, trial in trials.items():
        baseline = select_expert_formats(name, candidates)[0] if trial.is_partial else None
        if not baseline or baseline.name not in trial.errors:
            continue
        references = [trials[n].errors for n in _list_reference_experts(name) if n in trials]
        max_norm = float(trial.squared_row_norms.max().sqrt())
        for format in (f for f in candidates[name] if f.can_represent(max_norm)):
            measured = (e for e in references if format.name in e and e.get(baseline.name))
            ratios = [each[format.name] / each[baseline.name] for each in measured]
            ratio = fmean(ratios or [4 ** (baseline.bits_per_weight - format.bits_per_weight)])
            trial.errors.setdefault(format.name, ratio * trial.errors[baseline.name])


def _list_reference_experts(name: str) -> list[str]:
    """Return the same projection of the experts that try every format."""
    mixture, _, *projection = name.rsplit(".", 3)
    return [".".join([mixture, str(index), *projection]) for index in range(_FULL_TRIAL_COUNT)]
