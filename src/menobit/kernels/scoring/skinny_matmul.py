"""A matmul of a few tokens near memory bandwidth, which BLAS reaches only for one token."""

import torch
from numpy import float32, uint64
from torch import Tensor

from menobit.kernels.caching import cached_njit
from menobit.kernels.simd import FloatArray
from menobit.kernels.threads import run_parallel

_MAX_TOKENS = 6
_MIN_WEIGHTS = 1 << 16  # below this, the call costs more than it saves


def should_use_skinny_linear(inputs: Tensor, weight: Tensor) -> bool:
    return (
        0 < inputs.numel() <= _MAX_TOKENS * weight.shape[1]
        and weight.numel() >= _MIN_WEIGHTS
        and inputs.dtype == weight.dtype == torch.float32
        and weight.is_cpu
        and weight.is_contiguous()
    )


def skinny_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, without gradients, on operands that pass `should_use_skinny_linear`."""
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    tokens = inputs.contiguous().numpy().reshape(-1, weight.shape[1])
    products = outputs.numpy().reshape(-1, len(weight))
    run_parallel(_multiply_rows, len(weight), tokens, weight.numpy(), products)
    return outputs if bias is None else outputs + bias


@cached_njit(nogil=True, fastmath={"reassoc", "contract"})
def _multiply_rows(
    begin: int, end: int, tokens: FloatArray, weight: FloatArray, products: FloatArray
) -> None:
    """Each weight is loaded once, for `_MAX_TOKENS` sums in registers. The last token repeats."""
    last = len(tokens) - 1
    a, b, c = tokens[0], tokens[min(1, last)], tokens[min(2, last)]
    d, e, f = tokens[min(3, last)], tokens[min(4, last)], tokens[last]
    for row in range(uint64(begin), uint64(end)):
        sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = float32(0)
        for index in range(uint64(weight.shape[1])):
            value = weight[row, index]
            sum_a, sum_b = sum_a + value * a[index], sum_b + value * b[index]
            sum_c, sum_d = sum_c + value * c[index], sum_d + value * d[index]
            sum_e, sum_f = sum_e + value * e[index], sum_f + value * f[index]
        sums = sum_a, sum_b, sum_c, sum_d, sum_e, sum_f
        for token in range(len(tokens)):
            products[token, row] = sums[token]
