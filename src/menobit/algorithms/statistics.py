"""From a layer group's activations to GPTQ's inputs: a factored Hessian and weight corrections."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.algorithms.hessian import (
    FactorRequest,
    HessianAccumulator,
    HessianFactor,
    factor_for_formats,
    factor_hessians,
)
from menobit.algorithms.upstream_error import (
    DAMPING_RATIO,
    UpstreamErrorRegression,
    compute_token_weights,
)
from menobit.formats import Format
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup

type _Sums = tuple[FactorRequest, UpstreamErrorRegression]


class ActivationBatch(NamedTuple):
    """An error is the reference model's value minus the quantized model's."""

    inputs: Tensor  # [tokens, columns], in the quantized model
    input_error: Tensor | None = None  # [tokens, columns]
    residual_error: Tensor | None = None  # [tokens, rows], of the stream that the output joins

    @classmethod
    def from_tensors(cls, *parts: Tensor, token_weights: Tensor | None = None) -> ActivationBatch:
        rows = [part.flatten(0, -2) for part in parts]
        if token_weights is None:
            return cls(*rows)
        return cls(*(part * token_weights.to(part.dtype) for part in rows))

    @classmethod
    def from_branch(
        cls, inputs: Tensor, error: Tensor, residual: Tensor, reference: Tensor, output: Tensor
    ) -> ActivationBatch:
        """`reference` and `output` are the residual stream and the branch's output in float.

        Both streams are in the units of `output`.
        """
        residual_error = reference - residual
        weights = compute_token_weights(reference, reference + output)
        # The tokens with the largest errors would otherwise cause most of the regression's noise.
        weights = weights.minimum(compute_token_weights(residual_error, max_norm_ratio=1.0).sqrt())
        return cls.from_tensors(inputs, error, residual_error, token_weights=weights)

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> ActivationBatch:
        error = None if self.input_error is None else function(self.input_error)
        return ActivationBatch(function(self.inputs), error, self.residual_error)


class CalibrationStatistics(NamedTuple):
    factor: HessianFactor
    mean_squares: Tensor  # [columns]: the Hessian's diagonal
    corrections: Sequence[Tensor] | None = None  # to add to each matrix, against the upstream error


class StatisticsRequest(NamedTuple):
    """A layer group's matrices and their inputs."""

    name: str
    matrices: Sequence[Tensor]
    formats: Iterable[Format]
    batches: Iterable[ActivationBatch]
    is_tied: bool = False


def collect_statistics(
    requests: Iterable[StatisticsRequest],
    ridge: float = 0.0,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, CalibrationStatistics]:
    """Accumulate, damp and factor each group's Hessian. A group without a token is left out.

    `ridge` × the median column importance is added to the diagonal. It keeps errors out of
    low-variance directions, which the tokens that matter most do use.
    """
    sums = [found for r in requests if (found := _accumulate_batches(r, process_group))]
    inputs = [factor_request for factor_request, _ in sums]
    # Each step frees its factors, since two of a wide layer would set the run's peak memory.
    corrections = _compute_corrections(sums, process_group)
    del sums
    mean_squares = [request.hessian.diagonal().clone() for request in inputs]
    if ridge:
        inputs = _add_ridge(inputs, ridge)
    return {
        request.name: CalibrationStatistics(
            factor.attach_hessian(request.hessian), squares, corrections.get(request.name)
        )
        for request, factor, squares in zip(
            inputs, factor_hessians(inputs), mean_squares, strict=True
        )
    }


def _compute_corrections(
    sums: Sequence[_Sums], process_group: ProcessGroup
) -> dict[str, Sequence[Tensor]]:
    sums = [(request, regression) for request, regression in sums if regression.has_both_halves]
    damped = [request._replace(damping=DAMPING_RATIO * request.damping) for request, _ in sums]
    return {
        request.name: regression.compute_corrections(request.hessian, factor, process_group)
        for (request, regression), factor in zip(sums, factor_hessians(damped), strict=True)
    }


def _add_ridge(requests: Sequence[FactorRequest], ridge: float) -> list[FactorRequest]:
    """Add to each Hessian in place, and return its request with the damping that factored it."""
    updated = []
    for request, factor in zip(requests, factor_hessians(requests), strict=True):
        request.hessian.diagonal().add_(ridge * factor.importance.median())
        updated.append(request._replace(damping=factor.damping))
    return updated


def _accumulate_batches(request: StatisticsRequest, process_group: ProcessGroup) -> _Sums | None:
    accumulator, matrix = None, request.matrices[0]
    regression = UpstreamErrorRegression(request.matrices)
    for batch in request.batches:
        accumulator = accumulator or HessianAccumulator(matrix.shape[1], matrix.device)
        accumulator.add_batch(batch.inputs)
        if batch.input_error is not None:
            regression.add_batch(batch.inputs, batch.input_error, batch.residual_error)
    if not accumulator:
        return None
    hessian = accumulator.compute_hessian(process_group)
    if not (token_count := accumulator.token_count):
        return None
    if request.is_tied:  # GPTQ must not push errors into directions that only lookups use
        hessian.diagonal().add_(hessian.diagonal().median())
    factor_request = FactorRequest.for_formats(request.formats, hessian, token_count, request.name)
    return factor_request, regression


def create_image_prior(
    weight: Tensor, kernel_size: int, formats: Iterable[Format]
) -> CalibrationStatistics:
    """Assume a convolution's Hessian: neighbouring pixels correlate, and ReLU outputs are positive.

    Errors of one sign then add up, so GPTQ makes them cancel.
    """
    channels = torch.eye(weight.shape[1] // kernel_size, device=weight.device)
    hessian = torch.kron(channels, channels.new_ones(kernel_size, kernel_size)) + 1
    hessian.diagonal().add_(1)
    factor = factor_for_formats(formats, hessian, 1000 * len(hessian))
    return CalibrationStatistics(factor, hessian.diagonal())
