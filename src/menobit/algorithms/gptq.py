"""GPTQ (Frantar et al., 2022): quantize W, `[rows, columns]`, to minimize tr((W − Ŵ)·H·(W − Ŵ)ᵀ).

Columns are quantized in order, and each column's error updates the later ones, in lazy batches of
columns (`error_feedback`). `hessian` accumulates, damps and factors H. Unlike the paper, the scale
search runs inside the error feedback, on scales already rounded to their stored dtype, and covers
K-quants and lattices. Feedback between rows (`output_hessian`) and `annealing` are optional.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from menobit.algorithms.error_feedback import ErrorFeedback
from menobit.algorithms.hessian import HessianFactor
from menobit.algorithms.host_solving import move_problems_to_host
from menobit.algorithms.problem import Problem, Solution
from menobit.algorithms.row_batches import Fields, quantize_row_batches
from menobit.algorithms.rtn import compute_tensor_scale, round_up_to_power_of_two
from menobit.algorithms.stack_quantizer import StackQuantizer
from menobit.algorithms.trellis import TrellisQuantizer, compute_shared_parameters
from menobit.formats import Format, InputTransform, QuantizedMatrix
from menobit.formats.rotated import RotatedFormat
from menobit.infra.transfers import move_to_device

# The most weights and Hessian entries that are copied into one stack.
_MAX_CPU_STACK_SIZE, _MAX_GPU_STACK_SIZE = 1 << 22, 1 << 29

type _Stack = list[list[int]]  # for each factor, the problems whose rows are concatenated


def quantize_weight(
    weight: Tensor,
    format: Format,
    factor: HessianFactor | None,
    candidate_count: int,
    correction: Tensor | None = None,
    sweep_count: int = 0,
    **options: Any,
) -> QuantizedMatrix:
    """Call `solve_problems` for one matrix. `options` are further fields of `Problem`."""
    problem = Problem(weight, format, factor, correction, **options)
    return solve_problems([problem], candidate_count, sweep_count)[0].matrix


def solve_problems(
    problems: Sequence[Problem], candidate_count: int, sweep_count: int = 0
) -> list[Solution]:
    """Quantize matrices on their device, without waiting for it, and stack those that allow it.

    Each group gets the best of `candidate_count` scales, and `sweep_count` annealing sweeps follow.
    The host solves those of an MPS device.
    """
    if problems and (device := problems[0].weight.device).type == "mps":
        solved = solve_problems(move_problems_to_host(problems), candidate_count, sweep_count)
        return [Solution(m.to(device), t if t is None else t.to(device)) for m, t in solved]
    rotated, solutions = [*map(_rotate_problem, problems)], dict[int, Solution]()
    for index, problem in enumerate(rotated):
        if problem.format.codebook is None:
            values = problem.weight.to(problem.format.dtype, copy=True)
            solutions[index] = Solution(QuantizedMatrix(problem.format, values))
        elif problem.format.has_own_rotation:
            solutions[index] = Solution(_quantize_trellis(problem, candidate_count))
    for stacks in _list_stacks({i: p for i, p in enumerate(rotated) if i not in solutions}):
        first_problems = [rotated[entry[0]] for entry in stacks[0]]
        factors = [problem.factor for problem in first_problems if problem.factor]
        weight = first_problems[0].weight
        feedback = ErrorFeedback(factors, weight.shape[1], weight.device)
        for indices in ([index for entry in stack for index in entry] for stack in stacks):
            members = [rotated[index] for index in indices]
            results = StackQuantizer(members, feedback, candidate_count, sweep_count).run()
            solutions.update(zip(indices, results, strict=True))
        del feedback
    for index, problem in enumerate(problems):
        if isinstance(format := problem.format, RotatedFormat):
            signs = _create_rotation(format, problem.weight).signs
            matrix = replace(solutions[index].matrix, format=format, signs=signs)
            solutions[index] = solutions[index]._replace(matrix=matrix)
    return [solutions[index] for index in range(len(problems))]


def compute_shared_tensor_scale(
    weights: Sequence[Tensor], formats: Sequence[Format]
) -> Tensor | None:
    """Return one scale for matrices that a runtime may fuse: a power of two, exact in any dtype."""
    pairs = zip(weights, formats, strict=True)
    scales = [compute_tensor_scale(w.abs().max(), f) for w, f in pairs if f.has_tensor_scale]
    return round_up_to_power_of_two(torch.stack(scales).max()) if scales else None


def _list_stacks(problems: Mapping[int, Problem]) -> list[list[_Stack]]:
    """Group the problems into stacks, and the stacks by their factors."""
    entries = defaultdict[Hashable, list[int]](list)
    for index, problem in problems.items():
        entries[id(problem.factor), problem.stacking_key].append(index)
    batches = defaultdict[Hashable, _Stack](list)
    for entry in entries.values():
        first, row_count = problems[entry[0]], sum(len(problems[index].weight) for index in entry)
        is_unbatched = first.output_factor or not first.factor
        batches[entry[0] if is_unbatched else (first.stacking_key, row_count)].append(entry)
    stacks = defaultdict[Hashable, list[_Stack]](list)
    for batch in batches.values():
        weights = [problems[index].weight for index in batch[0]]
        column_count = weights[0].shape[1]
        size = column_count * (column_count + sum(map(len, weights)))
        max_size = _MAX_CPU_STACK_SIZE if weights[0].is_cpu else _MAX_GPU_STACK_SIZE
        for stack in batched(batch, max(1, max_size // size), strict=False):
            factor_ids = (id(problems[entry[0]].factor) for entry in stack)
            stacks[column_count, weights[0].device, *factor_ids].append([*stack])
    return [*stacks.values()]


def _create_rotation(format: RotatedFormat, weight: Tensor) -> InputTransform:
    transform = format.create_transform(weight.shape[1])
    assert transform.signs is not None
    return replace(transform, signs=move_to_device(transform.signs, weight.device))


def _rotate_problem(problem: Problem) -> Problem:
    """Return the equivalent problem in the basis of the codes, if the runtime rotates inputs."""
    if not isinstance(format := problem.format, RotatedFormat):
        return problem
    rotate, correction = (
        _create_rotation(format, problem.weight).transform_weights,
        problem.correction,
    )
    return Problem(
        rotate(problem.weight),
        format.base_format,
        problem.factor.rotate_inputs(format) if problem.factor and format.codebook else None,
        None if correction is None else rotate(correction.float()),
        output_factor=problem.output_factor,
    )


def _quantize_trellis(problem: Problem, candidate_count: int) -> QuantizedMatrix:
    weight, factor = problem.weight, problem.factor
    full_weight = weight if problem.full_weight is None else problem.full_weight
    metadata = compute_shared_parameters(full_weight, problem.format, factor)
    trellis = TrellisQuantizer(weight, metadata, factor, candidate_count)

    def quantize_rows(rows: Tensor, targets: Tensor) -> tuple[Tensor, Fields]:
        values, fields = trellis.quantize_rows(rows, targets[0])
        return values[None], {name: field[None] for name, field in fields.items()}

    fields = quantize_row_batches([problem], problem.compute_target()[None], quantize_rows)
    stored: dict[str, Any] = {name: field[0] for name, field in fields.items()}
    return replace(metadata, **stored).to(weight.device)
