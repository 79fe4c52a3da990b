"""Each format's error, measured on sampled rows, since relative error is similar across rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.algorithms.gptq import solve_problems
from menobit.algorithms.hessian import HessianFactor
from menobit.algorithms.problem import Problem, Solution
from menobit.algorithms.trellis import SQUARED_ERRORS
from menobit.calibration.interfaces import CandidateFormats
from menobit.calibration.records import FormatTrial
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.rotated import RotatedFormat
from menobit.formats.trellis import Trellis, create_trellis_format
from menobit.infra.transfers import move_to_device

_SCALE_CANDIDATE_COUNT = 8
_SAMPLE_ROWS = 64
_LATTICE_ROW_STRIDE = 2  # a lattice is several times slower, and is tried on fewer of the rows
_TRIED_RATE = 3  # a trellis rotates its rows to Gaussian, so one rate's error predicts the others'
_MIN_PREDICTOR_BITS = 4  # from here on, an integer grid's error is proportional to its step²


class TrialGroup(NamedTuple):
    """The `weights` of one layer group, which may be `originals` with scaled channels."""

    weights: Mapping[str, Tensor]
    originals: Mapping[str, Tensor]
    factor: HessianFactor | None  # without it, the error is that of the weights themselves


def measure_format_errors(
    weights: Mapping[str, Tensor],
    originals: Mapping[str, Tensor],
    factor: HessianFactor | None,
    candidates: CandidateFormats,
    uses_gptq: bool = True,
) -> dict[str, FormatTrial]:
    return measure_group_errors([TrialGroup(weights, originals, factor)], candidates, uses_gptq)


def measure_group_errors(
    groups: Sequence[TrialGroup], candidates: CandidateFormats, uses_gptq: bool = True
) -> dict[str, FormatTrial]:
    """Try all matrices in stacks, and return the results on the CPU, with two synchronizations."""
    weights = {name: weight for group in groups for name, weight in group.weights.items()}
    summaries = [(w.norm(dim=1).square(), torch.stack(w.aminmax())) for w in weights.values()]
    trials, samples, predictors = {}, {}, {}
    downloaded = _download_vectors([part for summary in summaries for part in summary])
    for group_weights, originals, factor in groups:
        diagonal = factor.upper.norm(dim=1).square()[factor.permutation.argsort()] if factor else 1
        for name, weight in group_weights.items():
            norms, extremes = islice(downloaded, 2)
            formats = _list_representable(name, candidates[name], float(extremes.abs().max()))
            trials[name] = FormatTrial(norms.clone(), {})
            nonzero = norms.nonzero()[:, 0] if norms.any() else torch.arange(len(norms))
            rows = nonzero[:: max(1, len(nonzero) // _SAMPLE_ROWS)][:_SAMPLE_ROWS]
            device = factor.upper.device if factor else weight.device
            sample, original = (
                move_to_device(matrix[move_to_device(rows, matrix.device)], device)
                for matrix in (weight, originals[name])
            )
            samples[name] = _Sample(sample, original, norms[rows], factor, diagonal)
            predictors[name] = _select_predictors(tuple(formats))
    tried = [(n, f) for n in trials for f in dict.fromkeys(f for f, _ in predictors[n].values())]
    losses = _compute_row_losses([(samples[name], format) for name, format in tried], uses_gptq)
    errors = {}
    for (name, format), loss in zip(tried, _download_vectors(losses), strict=True):
        norms, factor = samples[name].squared_norms, samples[name].factor
        relative = loss.sum() / norms[:: _get_row_stride(format)].sum()
        # Damping enlarges the Hessian, most of all that of a wide or rarely used group.
        errors[name, format] = float(relative.nan_to_num(0)) / (1 + factor.damping if factor else 1)
    for name, trial in trials.items():
        for format, (predictor, ratio) in predictors[name].items():
            trial.errors[format.name] = errors[name, predictor] * ratio
    return trials


class _Sample(NamedTuple):
    rows: Tensor
    original_rows: Tensor
    squared_norms: Tensor  # on the CPU
    factor: HessianFactor | None
    hessian_diagonal: Tensor | float


def _download_vectors(vectors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Copy `vectors` to the host in one transfer."""
    return iter(torch.cat([*vectors]).cpu().split([*map(len, vectors)]) if vectors else ())


def _list_representable(name: str, candidates: Sequence[Format], absmax: float) -> list[Format]:
    if formats := [format for format in candidates if format.can_represent(absmax)]:
        return formats
    raise MenobitError(
        f"{name} has weights up to {absmax:.3g}, which {candidates[-1].name} cannot "
        "hold. Give it bf16 with --set."
    )


@cache
def _select_predictors(formats: tuple[Format, ...]) -> dict[Format, tuple[Format, float]]:
    """Return the format to try in place of each of `formats`, and the ratio of their errors."""
    predictors, coarsest = {}, dict[Format, tuple[Format, float]]()
    for format in sorted(formats, key=lambda format: format.bits_per_weight):
        codebook, predictors[format] = format.codebook, (format, 1.0)
        if isinstance(codebook, Trellis):
            ratio = SQUARED_ERRORS[codebook.rate] / SQUARED_ERRORS[_TRIED_RATE]
            predictors[format] = create_trellis_format(_TRIED_RATE, format.is_centred), ratio
        elif codebook and codebook.is_uniform and codebook.bits >= _MIN_PREDICTOR_BITS:
            # Without an offset, the search clips the extremes by a fraction of a step.
            step_count = len(codebook.levels) - (1 if format.offset else 0.5)
            family = replace(format, name="", codebook=None)
            predictor, predictor_step_count = coarsest.setdefault(family, (format, step_count))
            predictors[format] = predictor, (predictor_step_count / step_count) ** 2
    return {format: predictors[format] for format in formats}


def _get_row_stride(format: Format) -> int:
    return _LATTICE_ROW_STRIDE if format.vector_dim > 1 else 1


def _compute_row_losses(trials: Sequence[tuple[_Sample, Format]], uses_gptq: bool) -> list[Tensor]:
    """Return each sampled row's squared output error."""
    problems = {
        index: Problem(
            sample.rows[:: _get_row_stride(format)], format, sample.factor if uses_gptq else None
        )
        for index, (sample, format) in enumerate(trials)
        if format.codebook or isinstance(format, RotatedFormat)
    }
    solutions = solve_problems([*problems.values()], _SCALE_CANDIDATE_COUNT)
    losses = {
        index: _compute_solution_losses(problem, solution, trials[index][0].factor)
        for (index, problem), solution in zip(problems.items(), solutions, strict=True)
    }
    return [
        losses[i] if i in losses else _compute_float_losses(*trial)
        for i, trial in enumerate(trials)
    ]


def _compute_solution_losses(
    problem: Problem, solution: Solution, factor: HessianFactor | None
) -> Tensor:
    if solution.losses is not None and problem.factor is factor:
        return solution.losses
    error = problem.weight - solution.matrix.dequantize()
    return factor.compute_loss(error) if factor else error.square().sum(1)


def _compute_float_losses(sample: _Sample, format: Format) -> Tensor:
    """Rounding errors are uncorrelated, so only the Hessian's diagonal counts."""
    rows, originals = sample.rows, sample.original_rows
    losses = (rows - rows.to(format.dtype)).square_().mul_(sample.hessian_diagonal).sum(1)
    # A float format stores the unscaled weights, which is exact in their own dtype.
    return losses * (originals.to(format.dtype) != originals).any()
