"""Matmul and dequantization of a packed matrix, as traceable and differentiable operators.

`data` is the uint8 tensor of a `[rows, columns]` matrix, and `key` is its `PackingConfig.key`.
"""

from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.formats.input_transform import map_rows_in_place
from menobit.formats.tiers import TieredLayout
from menobit.nn.cpu_matmul import get_cpu_decoder, get_cpu_lookup, get_cpu_matmul
from menobit.nn.packed_matrix import PackingConfig, multiply_reference, parse_packing

_INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_GRADIENT_CHUNK_SIZE = 1 << 22  # weights decoded at once, since an LM head is large in float32


def linear(packing: PackingConfig, data: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias` in `inputs.dtype`."""
    if needs_operator(inputs, bias):  # its dispatch takes longer than a small matmul
        return _linear_op(data, inputs, bias, packing.key)
    return _multiply_packed(packing, data, inputs, bias)


def needs_operator(inputs: Tensor, bias: Tensor | None) -> bool:
    """Whether autograd, a tracer or a tensor subclass must see a call as one operator."""
    requires_grad = inputs.requires_grad or (bias is not None and bias.requires_grad)
    return (
        torch.compiler.is_compiling()
        or type(inputs) is not Tensor
        or inputs.is_meta
        or torch.jit.is_tracing()
        or (torch.is_grad_enabled() and requires_grad)
    )


def decode_weight(packing: PackingConfig, data: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return the float32 weight in its original basis, or only `rows` (indices of any shape)."""
    if torch.compiler.is_compiling() or data.is_meta or torch.jit.is_tracing():
        return _decode_op(data, rows, packing.key)
    return _decode_rows(data, rows, packing.key)


def _multiply_packed(
    packing: PackingConfig, data: Tensor, inputs: Tensor, bias: Tensor | None
) -> Tensor:
    layout = packing.layout
    _check_operands(packing, data, inputs)
    if inputs.shape[-1:] != (layout.columns,) or inputs.dtype not in _INPUT_DTYPES:
        raise MenobitError(
            f"inputs must be floating-point with shape [..., {layout.columns}], "
            f"not {inputs.dtype} with shape {tuple(inputs.shape)}."
        )
    if bias is not None and (bias.shape != (layout.rows,) or bias.device != data.device):
        raise MenobitError(f"bias must have shape [{layout.rows}] and be on {data.device}.")
    if isinstance(layout, TieredLayout):
        tiers = zip(_list_tier_packings(packing.key), layout.split_tiers(data), strict=True)
        outputs = torch.cat([_multiply_packed(*tier, inputs, None) for tier in tiers], -1)
        order = data[: layout.rows].argsort(stable=True)  # these bytes are the rows' tier indices
        outputs = torch.empty_like(outputs).scatter_(-1, order.expand_as(outputs), outputs)
        return outputs if bias is None else outputs.add_(bias)
    if data.is_cpu:
        return get_cpu_matmul(packing.key)(data, inputs, bias)
    rows = inputs.reshape(-1, layout.columns)
    if data.is_cuda and (backend := _import_triton_matmul()):
        outputs = backend.multiply_packed(packing, data, rows, bias)
    else:
        outputs = multiply_reference(packing, data, rows, bias)
    return outputs.to(inputs.dtype).view(*inputs.shape[:-1], layout.rows)


def _decode_rows(data: Tensor, rows: Tensor | None, key: str) -> Tensor:
    packing = parse_packing(key)
    layout = packing.layout
    _check_operands(packing, data, data if rows is None else rows)
    if rows is None:
        rows = torch.arange(layout.rows, device=data.device)
    elif rows.dtype not in (torch.int64, torch.int32):
        raise MenobitError(f"Embedding indices must be int64 or int32, not {rows.dtype}.")
    elif data.is_cpu and (lookup := get_cpu_lookup(key)):
        return lookup(data, (rows if rows.dtype is torch.int64 else rows.long()).contiguous())
    indices = rows.flatten().long().contiguous()
    if isinstance(layout, TieredLayout):
        values = _decode_tiers(data, indices, key, static_shapes=not data.is_cpu)
    elif data.is_cpu:
        values = get_cpu_decoder(key)(data, indices)
    elif data.is_cuda and (backend := _import_triton_matmul()):
        values = backend.decode_packed(layout, data, indices)
    else:
        values = layout.read_matrix(data).decode_weights().index_select(0, indices)
    if (centre := layout.read_section(data, "centre")) is not None:
        values += centre
    if layout.has_transform and len(indices):
        restore_basis = partial(layout.read_code_transform(data).restore_weights, axis=1)
        with torch.autocast(data.device.type, enabled=False):
            map_rows_in_place(values.unflatten(1, (layout.channels, -1)), restore_basis)
    return values.view(*rows.shape, *layout.shape[1:])


def _decode_tiers(data: Tensor, rows: Tensor, key: str, static_shapes: bool) -> Tensor:
    """With `static_shapes`, which a CUDA graph requires, every tier decodes `len(rows)` rows."""
    layout: Any = parse_packing(key).layout
    row_tiers = data[: layout.rows]
    requested_tiers = row_tiers.index_select(0, rows)
    values = data.new_empty(len(rows), layout.columns, dtype=torch.float32)
    for tier, tier_data in enumerate(layout.split_tiers(data)):
        mask, tier_key = requested_tiers == tier, _list_tier_packings(key)[tier].key
        if static_shapes or mask.any():
            indices = ((row_tiers == tier).cumsum(0)[rows] - 1).clamp_(min=0)
            decoded = _decode_rows(tier_data, indices if static_shapes else indices[mask], tier_key)
            if static_shapes:
                torch.where(mask[:, None], decoded.flatten(1), values, out=values)
            else:
                values[mask] = decoded.flatten(1)
    return values


@cache
def _list_tier_packings(key: str) -> list[PackingConfig]:
    packing: Any = parse_packing(key)
    return [PackingConfig(layout, None, packing.arithmetic) for layout in packing.layout.tiers]


@cache
def _import_triton_matmul() -> Any:
    """Return None without Triton, which only torch's CUDA builds for Linux include."""
    return find_spec("triton") and import_module("menobit.nn.triton_matmul")


def _check_operands(packing: PackingConfig, data: Tensor, other: Tensor) -> None:
    """The kernels do not check sizes or devices, and would read out of bounds."""
    if data.nbytes != packing.layout.nbytes or not data.is_contiguous():
        raise MenobitError(
            f"data must be {packing.layout.nbytes:,} contiguous bytes for {packing.key}, but has "
            f"{data.nbytes:,} bytes and strides {data.stride()}."
        )
    if not (data.is_cpu and other.is_cpu) and data.device != other.device:
        raise MenobitError(f"The layer is on {data.device}, but its input is on {other.device}.")


@torch.library.custom_op("menobit::linear", mutates_args=())
def _linear_op(data: Tensor, inputs: Tensor, bias: Tensor | None, key: str) -> Tensor:
    return _multiply_packed(parse_packing(key), data, inputs, bias)


_decode_op = torch.library.custom_op("menobit::decode", _decode_rows, mutates_args=())


@torch.library.custom_op("menobit::linear_gradient", mutates_args=())
def _linear_gradient_op(data: Tensor, gradient: Tensor, key: str) -> Tensor:
    """Return `gradient @ weight`. Input quantization is treated as the identity."""
    layout = parse_packing(key).layout
    chunk_rows = max(1, _GRADIENT_CHUNK_SIZE // layout.columns)
    row_chunks = torch.arange(layout.rows, device=data.device).split(chunk_rows)
    dtype = torch.float32 if data.is_cpu else gradient.dtype  # half precision is slow on most CPUs
    total = gradient.new_zeros(*gradient.shape[:-1], layout.columns, dtype=torch.float32)
    for rows, gradient_chunk in zip(row_chunks, gradient.split(chunk_rows, -1), strict=True):
        total += gradient_chunk.to(dtype) @ _decode_rows(data, rows, key).to(dtype)
    return total.to(gradient.dtype)


@_linear_op.register_fake
def _(data: Tensor, inputs: Tensor, bias: Tensor | None, key: str) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], parse_packing(key).layout.rows)


@_decode_op.register_fake
def _(data: Tensor, rows: Tensor | None, key: str) -> Tensor:
    shape = parse_packing(key).layout.shape
    return data.new_empty(shape if rows is None else (*rows.shape, *shape[1:]), dtype=torch.float32)


@_linear_gradient_op.register_fake
def _(data: Tensor, gradient: Tensor, key: str) -> Tensor:
    return gradient.new_empty(*gradient.shape[:-1], parse_packing(key).layout.columns)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, _, bias, ctx.key = inputs
    ctx.save_for_backward(data, bias)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (data, bias), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
    grad_inputs = _linear_gradient_op(data, gradient, ctx.key) if needs_grad[1] else None
    grad_bias = gradient.reshape(-1, len(bias)).sum(0, dtype=bias.dtype) if needs_grad[2] else None
    return None, grad_inputs, grad_bias, None


_linear_op.register_autograd(_compute_gradients, setup_context=_setup_context)
