"""Large products in the matmul dtype that `infra.precision` selects."""

from typing import Any

import torch
from torch import Tensor

from menobit.infra.precision import get_compute_dtype, get_matmul_dtype
from menobit.kernels.dense.int16 import multiply_int16

# Below these, packing the operands costs more than int16 saves.
_MIN_INT16_SIZE, _MIN_INT16_MULTIPLIES = 96, 1 << 25
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 256, 2048  # of a Gram matrix


def fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`. On AMD CPUs only oneDNN uses AVX-512, which doubles float32's speed."""
    is_supported = weight.is_cpu and weight.dtype == torch.float32 and not inputs.requires_grad
    if is_supported and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)


def compute_int16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` in int16 if the operands are large. Only `inputs` get a gradient."""
    if weight.requires_grad or not _should_use_int16(inputs, weight.T):
        return fast_linear(inputs, weight, bias)
    return force_int16_linear(inputs, weight, bias)


def force_int16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` in int16, whatever the operands' sizes."""
    outputs: Tensor = _Int16Matmul.apply(inputs, weight.T)
    return outputs if bias is None else outputs + bias


def fast_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in the compute dtype, for results that need only 2 or 3 digits."""
    dtype = get_compute_dtype(left.device)
    left, right = left.to(dtype), right.to(dtype)
    if get_matmul_dtype(left.device) == torch.int16 and right.ndim == 2:
        return compute_int16_linear(left, right.T, None)
    return left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `fast_matmul(left, right)` to a float32 matrix."""
    if get_matmul_dtype(left.device) == torch.int16 and _should_use_int16(left, right):
        multiply_int16(left, right, total, should_add=True)
    else:
        total += fast_matmul(left, right)


def add_lower_gram(total: Tensor, rows: Tensor) -> None:
    """Add rowsᵀ·rows to the lower triangle of `total`, for `mirror_lower_triangle` to complete."""
    rows = rows.to(get_compute_dtype(rows.device))
    if get_matmul_dtype(rows.device) == torch.int16 and _should_use_int16(rows.T, rows):
        multiply_int16(rows.T, rows, total, should_add=True, is_lower=True)
        return
    size = _CPU_CHUNK_ROWS if rows.is_cpu else _GPU_CHUNK_ROWS
    for start in range(0, rows.shape[1], size):
        stop = start + size
        total[start:stop, :stop] += rows[:, start:stop].T @ rows[:, :stop]


def mirror_lower_triangle(matrix: Tensor) -> Tensor:
    """Copy the lower triangle of `[..., size, size]` to the upper, in place."""
    size = _CPU_CHUNK_ROWS if matrix.is_cpu else _GPU_CHUNK_ROWS
    for start in range(0, matrix.shape[-1], size):
        chunk = slice(start, start + size)
        matrix[..., :start, chunk] = matrix[..., chunk, :start].mT
        diagonal_block = matrix[..., chunk, chunk]
        diagonal_block.copy_(diagonal_block.tril() + diagonal_block.tril(-1).mT)
    return matrix


def _should_use_int16(left: Tensor, right: Tensor) -> bool:
    multiplies = left.numel() * right.shape[1]
    return (
        multiplies >= _MIN_INT16_MULTIPLIES
        and min(multiplies // right.numel(), *right.shape) >= _MIN_INT16_SIZE
        and left.dtype == right.dtype == torch.float32
    )


class _Int16Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.right = right
        product = left.new_empty(*left.shape[:-1], right.shape[1])
        multiply_int16(left.flatten(0, -2), right, product.flatten(0, -2))
        return product

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return compute_int16_linear(gradient, context.right, None), None
