"""A packed layer's `weight` attribute. Models read its dtype and shape, and may multiply by it."""

from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from menobit.errors import MenobitError
from menobit.nn.matmul import decode_weight, linear
from menobit.nn.packed_matrix import PackedMatrix

aten = torch.ops.aten
_DECODING_METHODS = {"numpy", "tolist", "__array__", "__repr__", "__reduce_ex__", "__deepcopy__"}


def raise_read_only() -> NoReturn:
    raise MenobitError(
        "A packed weight cannot be changed or trained. "
        "menobit.dequantize(model) converts packed layers back to float layers."
    )


class WeightView(Tensor):
    """A read-only float tensor without storage. Matmuls call the kernels; other operators decode.

    Its slices and other views are read-only too, so that no write is silently lost.
    """

    matrix: PackedMatrix
    is_transposed: bool  # whether the float parameter was [in_features, out_features]
    _is_hf_initialized = True  # otherwise transformers initializes it randomly

    def __new__(cls, matrix: PackedMatrix, is_transposed: bool, like: Tensor) -> WeightView:
        """`like` supplies the dtype, and the shape, strides and offset in the float parameter."""
        geometry = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):  # the view may outlive inference mode
            view = Tensor._make_wrapper_subclass(
                cls, *geometry, dtype=like.dtype, device=matrix.data.device
            )
        view.matrix, view.is_transposed = matrix, is_transposed
        return view

    def materialize(self) -> Tensor:
        values = decode_weight(self.matrix.packing, self.matrix.data).to(self.dtype)
        # Match the float parameter's memory order, on which a matmul's last bit depends.
        return self._apply_strides((values.T if self.is_transposed else values).contiguous())

    def is_matrix(self, transposed: bool) -> bool:
        """Whether this is the full `[rows, columns]` matrix, or with `transposed` its transpose."""
        layout = self.matrix.packing.layout
        strides = (1, layout.rows) if self.is_transposed else (layout.columns, 1)
        step = -1 if transposed else 1
        return (self.shape, self.stride()) == (layout.shape[::step], strides[::step])

    def to_meta(self) -> Tensor:
        shape = self.matrix.packing.layout.shape
        return self._apply_strides(torch.empty(shape, dtype=self.dtype, device="meta"))

    def _apply_strides(self, full_weight: Tensor) -> Tensor:
        return full_weight.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Defining this method also disables torch's fused encoder, which bypasses the layers.
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DECODING_METHODS:
            return func(args[0].materialize(), *args[1:], **kwargs)
        if name in ("requires_grad_", "__set__") and isinstance(args[0], cls):
            value = [*args[1:], *kwargs.values(), True][0]
            if value is not False and value is not None:  # freezing, or clearing a gradient
                raise_read_only()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                raise_read_only()
        if func.is_view and isinstance(view := args[0], cls) and func is not aten.view.dtype:
            # In inference mode, operators such as `reshape` arrive undecomposed, and may copy.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            meta_views = func(view.to_meta(), *args[1:], **kwargs)
            return tree_map_only(Tensor, partial(cls, view.matrix, view.is_transposed), meta_views)
        if not kwargs and (result := _dispatch_to_kernel(func.overloadpacket, args)) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs))
        return func(*args, **kwargs)


_views: WeakValueDictionary[tuple[object, ...], WeightView] = WeakValueDictionary()


def get_weight_view(matrix: PackedMatrix, dtype: torch.dtype, is_transposed: bool) -> WeightView:
    """Return the same view while any reference to it exists, so that `is` detects tied weights."""
    key = id(matrix.data), matrix.data.device, matrix.packing.key, dtype, is_transposed
    if (view := _views.get(key)) is None:
        shape = matrix.packing.layout.shape[:: -1 if is_transposed else 1]
        like = torch.empty(shape, dtype=dtype, device="meta")
        view = _views[key] = WeightView(matrix, is_transposed, like)
        vars(view)["_is_param"] = True  # for `get_parameter`
    return view


def _dispatch_to_kernel(operator: Any, args: tuple[Any, ...]) -> Tensor | None:
    match operator, args:
        case aten.embedding, [WeightView() as view, rows, *_] if view.is_matrix(False):
            return decode_weight(view.matrix.packing, view.matrix.data, rows).to(view.dtype)
        case aten.linear, [inputs, WeightView() as view, *bias] if view.is_matrix(False):
            return _multiply_view(view, inputs, *bias)
        case ((aten.mm | aten.matmul), [inputs, WeightView() as view]) if view.is_matrix(True):
            return _multiply_view(view, inputs)
        case aten.addmm, [bias, inputs, WeightView() as view] if view.is_matrix(True):
            return _multiply_view(view, inputs, bias)
        # For non-contiguous inputs, torch calls bmm with the matrix broadcast over the batch.
        case aten.bmm, [inputs, WeightView() as view] if len(view) == 1 or not view.stride(0):
            view = WeightView(view.matrix, view.is_transposed, view.to_meta()[:1].squeeze(0))
            return _multiply_view(view, inputs) if view.is_matrix(True) else None
    return None


def _multiply_view(view: WeightView, inputs: Tensor, bias: Tensor | None = None) -> Tensor | None:
    packing = view.matrix.packing.weight_only
    is_broadcast = bias is not None and bias.shape != (packing.layout.rows,)
    if packing.arithmetic == "exact" or is_broadcast or WeightView in (type(inputs), type(bias)):
        return None
    with torch.no_grad():  # autograd has already recorded this matmul
        return linear(packing, view.matrix.data, inputs, bias)
