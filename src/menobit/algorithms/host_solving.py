"""Copying problems to the host, for a GPU without solver kernels.

An Apple GPU would run the plain-torch reference, which launches several kernels for each column.
Its memory is the host's, so one copy of each matrix and factor costs far less than that.
"""

from collections.abc import Sequence
from dataclasses import replace

from menobit.algorithms.hessian import HessianFactor
from menobit.algorithms.problem import Problem
from menobit.infra.transfers import move_to_host


def move_problems_to_host(problems: Sequence[Problem]) -> list[Problem]:
    """Problems that share a factor still do, so that they can be stacked."""
    factors = {id(problem.factor): problem.factor for problem in problems if problem.factor}
    copies = {key: _move_factor_to_host(factor) for key, factor in factors.items()}
    return [
        replace(Problem(**move_to_host(vars(problem))), factor=copies.get(id(problem.factor)))
        for problem in problems
    ]


def _move_factor_to_host(factor: HessianFactor) -> HessianFactor:
    tensors = factor.permutation, factor.upper, factor.cached_hessian
    permutation, upper, hessian = move_to_host(tensors)
    return replace(factor, permutation=permutation, upper=upper, cached_hessian=hessian)
