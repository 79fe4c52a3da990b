"""The input Hessian H = mean(x·xᵀ), `[columns, columns]`, of GPTQ (Frantar et al., 2022).

`HessianAccumulator` accumulates H. A `FactorRequest` holds the column permutation
(`compute_activation_order`) and the damping (`compute_damping`), and `factor_hessians` applies
both and computes the Cholesky factor. Unlike GPTQ, it factors H instead of H⁻¹, the damping
depends on the token count and on each column's diagonal, and act order keeps scale groups intact.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.algorithms.overflow import check_finite_activations
from menobit.errors import MenobitError
from menobit.formats import FORMATS, Format
from menobit.formats.rotated import RotatedFormat
from menobit.formats.tiers import flatten_formats
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup
from menobit.infra.transfers import move_to_device, move_to_host
from menobit.kernels.dense.matmul import (
    add_lower_gram,
    fast_linear,
    fast_matmul,
    mirror_lower_triangle,
)
from menobit.kernels.quantize.arguments import BLOCK_SIZE
from menobit.sizes import ceil_div

_DAMPING_GROWTH, _MAX_ATTEMPTS = 10.0, 6  # for retries after Cholesky fails
_ROUNDING_DAMPING, _ROUNDING_ATTEMPTS = 1e-7, 4  # for a Hessian that is already damped
_CHUNK_COUNT, _MAX_UNCHUNKED_SIZE = 64, 2048


class HessianAccumulator:
    """Sums the lower triangle of x·xᵀ over batches of inputs, each `[tokens, columns]`."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._lower = torch.zeros(columns, columns, device=device)
        self.token_count = 0

    def add_batch(self, inputs: Tensor) -> None:
        add_lower_gram(self._lower, inputs)
        self.token_count += len(inputs)

    def compute_hessian(self, process_group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
        """Return the mean over all ranks' tokens. It reuses the sum's memory, so call it once."""
        self.token_count = sum(process_group.all_gather_object(self.token_count))
        mean = process_group.all_reduce(self._lower).div_(max(1, self.token_count))
        del self._lower
        return mirror_lower_triangle(mean)


@dataclass(frozen=True)
class HessianFactor:
    """The damped Hessian as H[permutation][:, permutation] = U·Uᵀ, with U = `upper` triangular.

    U is the inverse of GPTQ's Cholesky factor of H⁻¹. The loss of a permuted weight error E is
    ‖E·U‖², and column j of E·U depends only on columns 0 to j of E.
    """

    permutation: Tensor  # [columns]: the order in which columns are quantized
    upper: Tensor  # [columns, columns]
    damping: float
    cached_hessian: Tensor | None = None

    @property
    def importance(self) -> Tensor:
        """diag(U)², in permuted order: the loss per squared error that remains after feedback."""
        return self.upper.diagonal().square()

    @property
    def unpermuted_importance(self) -> Tensor:
        return self.importance[self.permutation.argsort()]

    @cached_property
    def hessian(self) -> Tensor:
        """The damped H, in the original column order."""
        if self.cached_hessian is not None:
            return self.cached_hessian
        rows = self.upper[self.permutation.argsort()]
        return fast_linear(rows, rows, None)

    def attach_hessian(self, hessian: Tensor) -> HessianFactor:
        """Damp the factored `hessian` in place and cache it, to avoid computing U·Uᵀ."""
        hessian.diagonal()[self.permutation] = torch.linalg.vector_norm(self.upper, dim=1).square()
        return replace(self, cached_hessian=hessian)

    def whiten(self, covariance: Tensor) -> Tensor:
        """Convert a covariance with the inputs, `[rows, columns]`, to one with whitened inputs."""
        permuted = covariance.index_select(1, self.permutation)
        return torch.linalg.solve_triangular(self.upper.T, permuted, upper=False, left=False)

    def unwhiten_weights(self, whitened: Tensor) -> Tensor:
        """Convert weights for the whitened inputs to equivalent weights for the original inputs."""
        permuted = torch.linalg.solve_triangular(self.upper, whitened, upper=True, left=False)
        return permuted.index_select(1, self.permutation.argsort())

    def compute_loss(self, error: Tensor) -> Tensor:
        """Return e·H·eᵀ, the mean squared output error, for each row e of a weight `error`."""
        permuted = error.index_select(1, self.permutation)
        return fast_matmul(permuted, self.upper).float().square().sum(1)

    def rescale_inputs(self, scales: Tensor) -> HessianFactor:
        """Return the factor for inputs divided by `scales`. This overwrites `upper`."""
        permuted = move_to_device(scales, self.upper.device)[self.permutation, None]
        return HessianFactor(self.permutation, self.upper.div_(permuted), self.damping)

    def rotate_inputs(self, format: RotatedFormat) -> HessianFactor:
        """Return the factor in `format`'s basis, with a permutation valid for any GGUF type."""
        if (size := format.rotation_size) not in self._rotated_factors:
            rotate = format.create_transform(len(self.permutation)).transform_inputs
            hessian = rotate(rotate(self.hessian).T).contiguous()
            formats = [entry for entry in FORMATS.values() if entry.supports_width(len(hessian))]
            permutation = compute_activation_order(formats, hessian)
            factor = refactor_hessian(hessian, permutation)
            self._rotated_factors[size] = factor.attach_hessian(hessian)
        return self._rotated_factors[size]

    @cached_property
    def _rotated_factors(self) -> dict[int, HessianFactor]:
        return {}


class FactorRequest(NamedTuple):
    hessian: Tensor
    permutation: Tensor | None
    damping: float
    name: str = "a layer"  # for errors

    @classmethod
    def for_formats(
        cls, formats: Iterable[Format], hessian: Tensor, token_count: int, name: str = "a layer"
    ) -> FactorRequest:
        """Select the damping, and a permutation that is valid for each of `formats`."""
        damping = compute_damping(len(hessian), token_count)
        return cls(hessian, compute_activation_order(formats, hessian), damping, name)


def factor_for_formats(
    formats: Iterable[Format], hessian: Tensor, token_count: int
) -> HessianFactor:
    return factor_hessians([FactorRequest.for_formats(formats, hessian, token_count)])[0]


def compute_damping(columns: int, token_count: int) -> float:
    """Fewer tokens per column give noisier correlations, so the damping is higher."""
    return 0.005 + 2 * columns / token_count


def factor_hessian(hessian: Tensor, permutation: Tensor | None, damping: float) -> HessianFactor:
    return factor_hessians([FactorRequest(hessian, permutation, damping)])[0]


def factor_hessians(requests: Sequence[FactorRequest]) -> list[HessianFactor]:
    """Permute, damp and factor each Hessian, increasing its damping until Cholesky succeeds.

    One synchronization checks all the results.
    """
    factors, pending = dict[int, HessianFactor](), dict(enumerate(requests))
    for attempt in range(_MAX_ATTEMPTS):
        flags = {}
        for index, (hessian, permutation, damping, _) in pending.items():
            damping *= _DAMPING_GROWTH**attempt
            order, upper, flags[index] = _run_cholesky(hessian, permutation, damping)
            factors[index] = HessianFactor(order, upper, damping)
            del upper
        pending = {index: pending[index] for index, flag in move_to_host(flags).items() if not flag}
        if not pending:
            return [factors[index] for index in range(len(requests))]
        for index, request in pending.items():
            check_finite_activations(request.hessian, request.name)
            damping = factors.pop(index).damping
    raise MenobitError(f"The Hessian of {request.name} is indefinite at damping={damping:.3g}.")


def refactor_hessian(hessian: Tensor, permutation: Tensor | None = None) -> HessianFactor:
    """Factor a `hessian` that is already damped, as after a change of basis.

    It is finite and positive definite but for rounding errors, so the last attempt's damping
    always suffices. A GPU makes every attempt, to avoid synchronizing.
    """
    damping = torch.full((), _ROUNDING_DAMPING, device=hessian.device)
    for _ in range(_ROUNDING_ATTEMPTS):
        order, upper, is_valid = _run_cholesky(hessian, permutation, damping)
        if hessian.is_cpu and is_valid:
            break
        damping = damping.where(is_valid, damping * _DAMPING_GROWTH**2)
    return HessianFactor(order, upper, _ROUNDING_DAMPING)


def _run_cholesky(
    hessian: Tensor, permutation: Tensor | None, damping: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the permutation, U, and whether the factorization succeeded."""
    if permutation is None:
        permutation = torch.arange(len(hessian), device=hessian.device)
    # U·Uᵀ is the Cholesky decomposition of the matrix with its rows and columns reversed.
    reverse_order, damped = permutation.flip(0), torch.empty(hessian.shape, device=hessian.device)
    diagonal = hessian.diagonal()[reverse_order]
    median = diagonal.median()
    for fallback in (diagonal.mean(), 1.0):  # if most channels are dead, and if all are
        median = median.where(median != 0, fallback)
    # All steps work in one copy, since a wide model's Hessian is its largest tensor.
    size = ceil_div(len(hessian), _CHUNK_COUNT if len(hessian) > _MAX_UNCHUNKED_SIZE else 1)
    for rows, chunk in zip(reverse_order.split(size), damped.split(size), strict=True):
        torch.index_select(hessian.index_select(0, rows), 1, reverse_order, out=chunk)
    # `median` damps channels that have low variance in calibration but not on other text.
    damped.diagonal().copy_(diagonal + damping * (diagonal + median) / 2)
    triangle, error_code = damped.T, damped.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(triangle, out=(triangle, error_code))
    _reverse_in_place(damped.view(-1), size * len(hessian))
    return permutation, triangle, (error_code == 0) & triangle.diagonal().isfinite().all()


def _reverse_in_place(values: Tensor, chunk_size: int) -> None:
    count = len(values)
    for start in range(0, count // 2, chunk_size):
        stop = min(start + chunk_size, count // 2)
        front, back = values[start:stop], values[count - stop : count - start]
        front[:], back[:] = back.flip(0), front.flip(0)


def compute_activation_order(formats: Iterable[Format], hessian: Tensor) -> Tensor:
    """Return GPTQ's act order: columns by descending diag(H), within the groups of `formats`."""
    formats = flatten_formats(formats)
    searched = filter(has_kernel_scale_search, formats)
    sizes = [size for format in searched for size in (format.group_size, format.superblock_size)]
    vector_dim = max((format.vector_dim for format in formats), default=1)
    return sort_columns(hessian.diagonal(), sizes, vector_dim)


def has_kernel_scale_search(format: Format) -> bool:
    """Whether each tile lies in one row of one GPTQ block, so the kernel can search its scale."""
    size = format.superblock_size
    return format.tile_rows == 1 and size > 0 and BLOCK_SIZE % size == 0


def sort_columns(priority: Tensor, group_sizes: Iterable[int], vector_dim: int = 1) -> Tensor:
    """Sort column indices by descending `priority`, keeping each aligned group contiguous.

    A short last group stays last, and every `vector_dim` columns keep their relative order.
    """
    columns, sizes = len(priority), sorted({max(vector_dim, size) for size in (1, *group_sizes)})
    priority = torch.nn.functional.pad(priority, (0, -columns % sizes[-1]), value=-torch.inf)
    permutation = torch.arange(len(priority), device=priority.device)
    for inner_size, outer_size in pairwise([*sizes, len(priority)]):
        groups = permutation.view(-1, outer_size // inner_size, inner_size)
        ranks = priority[groups].sum(-1).argsort(dim=-1, descending=True, stable=True)
        permutation = groups.take_along_dim(ranks[..., None], dim=1).flatten()
    return permutation[:columns]
