"""A tensor without values, which records the operators applied to it as an `Expression`."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from menobit.targets.gguf.converter.expression import (
    Concatenation,
    Constant,
    Expression,
    LeafReader,
    Operation,
    Selection,
    Shift,
    View,
)

aten = torch.ops.aten
# A cast between float dtypes counts as a copy, so that values are rounded only when stored.
_COPIES = (aten.clone.default, aten._to_copy.default)


@dataclass(frozen=True)
class TracedArray:
    """What `TracedTensor.numpy` returns: as much of an array as a GGUF writer needs."""

    expression: Expression
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.expression.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def astype(self, dtype: type, copy: bool = True) -> TracedArray:
        return replace(self, dtype=np.dtype(dtype))


class TracedTensor(Tensor):
    """A view, with the strides of `meta`, of the contiguous values of `base`."""

    base: Expression
    meta: Tensor
    read_values: ClassVar[LeafReader]  # gives the leaves' values for `item` and `tolist`
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, base: Expression, meta: Tensor) -> TracedTensor:
        layout = meta.shape, meta.stride(), meta.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype)
        tensor.base, tensor.meta = base, meta
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor(shape={tuple(self.shape)})"

    def numpy(self, *, force: bool = False) -> Any:
        return TracedArray(get_expression(self), torch.empty(0, dtype=self.dtype).numpy().dtype)

    def tolist(self) -> Any:
        return get_expression(self).evaluate(type(self).read_values).tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if operator.is_view or operator is aten._unsafe_view.default:
            views = operator(first.meta, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda meta: cls(first.base, meta), views)
        if operator is aten._local_scalar_dense.default:
            return get_expression(first).evaluate(cls.read_values).item()
        if operator is aten.equal.default:  # asked only to omit a copy, as of a tied head
            return get_expression(first) is get_expression(args[1])
        if operator._schema.is_mutable:  # as in the converter's lazy tensors, views do not follow
            name, _, overload = operator.__name__.partition("_.")
            result = getattr(getattr(aten, name), overload)(*args, **kwargs)
            first.base, first.meta = result.base, result.meta
            return first
        return _apply_operator(operator, args, kwargs)


def trace_expression(expression: Expression, dtype: torch.dtype = torch.float32) -> TracedTensor:
    return TracedTensor(expression, torch.empty(expression.shape, dtype=dtype, device="meta"))


def get_expression(tensor: Tensor) -> Expression:
    """Return the expression of a traced tensor, or a constant for any other."""
    if not isinstance(tensor, TracedTensor):
        values = tensor.float() if tensor.is_floating_point() else tensor
        return Constant(tuple(tensor.shape), values.contiguous().numpy())
    base, meta = tensor.base, tensor.meta
    shape, offset = tuple(meta.shape), int(meta.storage_offset())
    if isinstance(base, Concatenation) and base.axis == 0 and meta.numel():
        # A slice of one part, such as an expert, must not depend on the other parts.
        index = int((bounds := base.bounds).searchsorted(offset, "right")) - 1
        span = sum((size - 1) * step for size, step in zip(shape, meta.stride(), strict=True))
        if offset + span < bounds[index + 1]:
            base, offset = base.parts[index], offset - int(bounds[index])
    is_whole = shape == base.shape and not offset and meta.is_contiguous()
    return base if is_whole else View(shape, base, meta.stride(), offset)


def _apply_operator(operator: Any, args: Any, kwargs: Any) -> TracedTensor:
    first = args[0]
    if operator in _COPIES:
        dtype = kwargs.get("dtype") or first.dtype
        if dtype.is_floating_point or not first.is_floating_point():
            return trace_expression(get_expression(first), dtype)
    if operator is aten.stack.default:
        axis = args[1] if args[1:] else 0
        return _concatenate([tensor.unsqueeze(axis) for tensor in first], axis)
    if operator is aten.cat.default:
        return _concatenate(*args)
    if operator is aten.constant_pad_nd.default and min(args[1]) >= 0 and not any(args[2:]):
        return _pad_with_zeros(first, args[1])
    if operator is aten.index_select.default and not isinstance(args[2], TracedTensor):
        return _select_indices(*args)
    if operator is aten.index.Tensor:
        *skipped, index = args[1]
        if all(each is None for each in skipped) and index.ndim == 1 and type(index) is Tensor:
            indices = torch.arange(first.shape[len(skipped)])[index]
            return _select_indices(first, len(skipped), indices)
    if operator is aten.add.Tensor and isinstance(args[1], int | float) and not kwargs:
        base = get_expression(first)
        return trace_expression(Shift(base.shape, base, float(args[1])), first.dtype)
    meta_args, meta_kwargs = tree_map_only(Tensor, _create_meta_tensor, (args, kwargs))
    meta = operator(*meta_args, **meta_kwargs)  # raises if the result depends on values
    args, kwargs = tree_map_only(Tensor, get_expression, (args, kwargs))
    operation = Operation(tuple(meta.shape), operator.__name__, args, kwargs)
    return trace_expression(operation, meta.dtype)


def _create_meta_tensor(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _concatenate(tensors: list[Tensor], axis: int = 0) -> TracedTensor:
    parts = [get_expression(tensor) for tensor in tensors if tensor.numel()]
    shape, axis = [*parts[0].shape], axis % len(parts[0].shape)
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        raise ValueError(f"Shapes {[part.shape for part in parts]} differ beyond axis {axis}.")
    shape[axis] = sum(part.shape[axis] for part in parts)
    return trace_expression(Concatenation(tuple(shape), parts, axis), tensors[0].dtype)


def _pad_with_zeros(tensor: TracedTensor, padding: list[int]) -> TracedTensor:
    for axis, sizes in enumerate(zip(padding[::2], padding[1::2], strict=True), start=1):
        shape, axis = tensor.shape, tensor.ndim - axis
        before, after = (torch.zeros(*shape[:axis], n, *shape[axis + 1 :]) for n in sizes)
        tensor = _concatenate([before, tensor, after], axis) if any(sizes) else tensor
    return tensor


def _select_indices(tensor: TracedTensor, axis: int, indices: Tensor) -> TracedTensor:
    base, axis = get_expression(tensor), axis % tensor.ndim
    shape = (*base.shape[:axis], len(indices), *base.shape[axis + 1 :])
    return trace_expression(Selection(shape, base, axis, indices.long().numpy()), tensor.dtype)
