"""The reductions over a vocabulary that a KL divergence needs, with no temporary arrays."""

from typing import Any

import numpy as np
import torch
from numba import njit
from numpy import float32, int32, uint64
from numpy.typing import NDArray
from torch import Tensor

from menobit.kernels.caching import cached_njit
from menobit.kernels.simd import FloatArray
from menobit.kernels.threads import run_parallel

_CHUNK_SIZE = 1024  # logits that are summed in float32
_MIN_EXPONENT = -80.0  # below it the exponential is 0, so that no product is subnormal
# 2^x on [−½, ½] from the highest degree down, interpolated at Chebyshev nodes, within 3e-9.
_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5])
    .convert(kind=np.polynomial.Polynomial)
    .coef[::-1]
    .astype(float32)
)


def reduce_logits(logits: Tensor, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's argmax, log-sum-exp, and mean of `logits` − `others` under its softmax.

    The arguments are float32 `[tokens, vocabulary]`. The last two results are float64.
    """
    results = torch.empty(3, len(logits), dtype=torch.float64)
    arrays = (tensor.detach().contiguous().numpy() for tensor in (logits, others, results))
    run_parallel(_reduce_rows, len(logits), *arrays)
    return results[0].long(), results[1], results[2]


@njit(inline="always")
def _compute_exp(value: Any) -> Any:
    exponent = max(value * float32(np.log2(np.e)), float32(_MIN_EXPONENT))
    integer, power = np.rint(exponent), float32(0)
    for coefficient in _COEFFICIENTS:
        power = power * (exponent - integer) + coefficient
    scale = int32((int32(integer) + 127) << 23).view(float32)
    return float32(0) if exponent == float32(_MIN_EXPONENT) else power * scale


@njit(inline="always")
def _get_sort_key(bits: Any) -> Any:
    """Map a float's bits to an int32 of the same order, whose maximum LLVM vectorizes."""
    return int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _reduce_rows(
    begin: int, end: int, logits: FloatArray, others: FloatArray, results: NDArray[np.float64]
) -> None:
    size, bits = logits.shape[1], logits.view(int32)
    for row in range(begin, end):
        top_key, top = int32(-(2**31)), 0
        for start in range(0, size, _CHUNK_SIZE):
            key = top_key
            for index in range(uint64(start), uint64(min(start + _CHUNK_SIZE, size))):
                key = max(key, _get_sort_key(bits[row, index]))
            if key > top_key:
                top_key, top = key, start
        while _get_sort_key(bits[row, top]) != top_key:
            top += 1
        maximum, total, difference = logits[row, top], 0.0, 0.0
        for start in range(0, size, _CHUNK_SIZE):
            chunk_total, chunk_difference = float32(0), float32(0)
            for index in range(uint64(start), uint64(min(start + _CHUNK_SIZE, size))):
                weight = _compute_exp(logits[row, index] - maximum)
                chunk_total += weight
                chunk_difference += weight * (logits[row, index] - others[row, index])
            total, difference = total + float(chunk_total), difference + float(chunk_difference)
        results[0, row], results[1, row] = top, maximum + np.log(total)
        results[2, row] = difference / total
