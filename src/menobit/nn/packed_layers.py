"""Layers whose weight matrices stay packed in memory.

A layer keeps its identity and hooks, and its class gains `PackedLayer` as a mixin. The packed bytes
are a buffer under the weight's name, so `state_dict` holds them. The attribute is a `WeightView`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from menobit.errors import MenobitError
from menobit.nn import input_quantization
from menobit.nn.attention import list_input_modules, make_attention_hookable
from menobit.nn.convolution import convolve_packed
from menobit.nn.matmul import decode_weight, linear, needs_operator
from menobit.nn.matrices import WeightMatrix, is_transposed_linear
from menobit.nn.packed_matrix import PackedMatrix, PackingConfig
from menobit.nn.weight_view import WeightView, get_weight_view, raise_read_only

# An empty parameter for a model with no other: callers read the first one's device and dtype.
_PLACEHOLDER = "stand_in"


class PackedLayer(nn.Module):
    float_class: type[nn.Module]
    packings: dict[str, PackingConfig]  # by attribute name
    forward_packing: PackingConfig  # weight-only if a hook quantizes the inputs
    weight_dtype: torch.dtype
    _buffers: dict[str, Any]

    def get_packed_matrix(self, attribute: str) -> PackedMatrix:
        return PackedMatrix(self.packings[attribute], self._buffers[attribute])

    def _get_weight_view(self, attribute: str) -> Tensor:
        is_transposed = is_transposed_linear(self)
        if torch.compiler.is_compiling():  # the compiler eliminates the decoding if it is unused
            values = decode_weight(self.packings[attribute], self._buffers[attribute])
            return (values.T if is_transposed else values).to(self.weight_dtype)
        return get_weight_view(self.get_packed_matrix(attribute), self.weight_dtype, is_transposed)

    def _compute_linear(self: Any, inputs: Tensor) -> Tensor:
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(inputs).tangent is not None:
            raise MenobitError("Forward-mode gradients need menobit.dequantize(model) first.")
        outputs = linear(self.forward_packing, self._buffers["weight"], inputs, self.bias)
        if torch._C._is_any_autocast_enabled() and outputs.dtype != torch.float64:
            device = outputs.device.type
            if device != "meta" and torch.is_autocast_enabled(device):
                return outputs.to(torch.get_autocast_dtype(device))
        return outputs

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("packings", ()):
            return super().__setattr__(name, value)
        packing, is_transposed = self.packings[name], is_transposed_linear(self)
        if isinstance(value, WeightView) and value.is_matrix(is_transposed):  # tying
            value = value.matrix.data if value.matrix.packing == packing else None
        if getattr(value, "dtype", None) != torch.uint8 or value.shape != (packing.layout.nbytes,):
            raise_read_only()
        self._buffers[name] = value.data if isinstance(value, nn.Parameter) else value
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the packed bytes to a new device. A new dtype changes only `weight_dtype`."""
        buffers = {name: self._buffers[name] for name in self.packings}
        self._buffers.update(dict.fromkeys(buffers))
        try:
            super()._apply(fn, recurse)
            for name, data in buffers.items():
                probe = fn(torch.empty(0, dtype=self.weight_dtype, device=data.device))
                moved = fn(data) if fn(data[:0]).dtype == torch.uint8 else data.to(probe.device)
                self.weight_dtype = probe.dtype
                if torch._has_compatible_shallow_copy_type(data, moved):
                    data.data = moved  # in place, as for a parameter, which preserves ties
                else:
                    buffers[name] = moved
        finally:
            self._buffers.update(buffers)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + _PLACEHOLDER, None)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["packings"] = self._get_storage_keys()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        # Two formats can take the same number of bytes.
        if (saved := metadata.get("packings", expected := self._get_storage_keys())) != expected:
            raise MenobitError(f"{prefix[:-1]} was saved as {saved}, but is packed as {expected}.")
        if _PLACEHOLDER in self._parameters:
            state[prefix + _PLACEHOLDER] = self._parameters[_PLACEHOLDER]
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _get_storage_keys(self) -> dict[str, str]:
        return {name: replace(p, arithmetic="int8").key for name, p in self.packings.items()}

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        class_args = self.float_class, tuple(self.packings), is_transposed_linear(self)
        return _create_empty_layer, class_args, self.__getstate__()

    def extra_repr(self) -> str:
        formats = (f"{name}={p.layout.format.name}" for name, p in self.packings.items())
        return ", ".join(filter(None, (super().extra_repr(), *formats)))


# The original forward methods would work through `WeightView`, but these skip its dispatch.
class _Linear(nn.Linear):
    def forward(self: Any, input: Tensor) -> Tensor:
        if self.forward_packing.arithmetic == "exact":
            return super().forward(input)
        return self._compute_linear(input)


class _Conv1D(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        if self.forward_packing.arithmetic == "exact":
            return self.float_class.forward(self, x)
        return self._compute_linear(x)


class _Embedding(nn.Embedding):
    def forward(self: Any, input: Tensor) -> Tensor:
        vectors = decode_weight(self.forward_packing, self._buffers["weight"], input)
        if self.weight_dtype is not torch.float32:  # even a no-op conversion takes a microsecond
            vectors = vectors.to(self.weight_dtype)
        if self.max_norm is not None:
            vectors.view(-1, self.embedding_dim).renorm_(self.norm_type, 0, self.max_norm)
        return vectors


class _Convolution(nn.Module):
    def forward(self: Any, input: Tensor) -> Tensor:
        if (
            needs_operator(input, self.bias)
            or not (input.is_cpu and input.dtype == self.weight_dtype == torch.float32)
            or forward_ad._current_level >= 0
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_any_autocast_enabled()
        ):
            return self.float_class.forward(self, input)
        return convolve_packed(self, self.forward_packing, self._buffers["weight"], input)


@cache
def _create_packed_class(float_class: Any, attributes: tuple[str, ...], is_transposed: bool) -> Any:
    bases = [_Conv1D, float_class] if is_transposed else [float_class]
    if float_class in (nn.Conv1d, nn.Conv2d):  # a subclass may transform the weight
        bases = [_Convolution, float_class]
    for torch_class, mixin in ((nn.Linear, _Linear), (nn.Embedding, _Embedding)):
        if issubclass(float_class, torch_class):
            # A subclass comes first, so that its forward runs and reaches the mixin's by super().
            bases = [mixin] if float_class is torch_class else [float_class, mixin]
    members = {"float_class": float_class, "__module__": __name__}
    members |= {a: property(partial(PackedLayer._get_weight_view, attribute=a)) for a in attributes}
    return type(f"Packed{float_class.__name__}", (PackedLayer, *bases), members)


def _create_empty_layer(*class_args: Any) -> PackedLayer:
    """Construct a layer for `copy` and `pickle`, which cannot import a generated class by name."""
    return object.__new__(_create_packed_class(*class_args))


@dataclass(frozen=True, eq=False)
class _PackedInputQuantizer:
    """A forward pre-hook. It reads `layer` on each call, since `load_state_dict` may change it."""

    layer: PackedLayer
    attribute: str
    channel_axis: int

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        key, data = self.layer.packings[self.attribute].key, self.layer._buffers[self.attribute]
        inputs = input_quantization.fake_quantize_inputs(data, args[0], key, self.channel_axis)
        return inputs, *args[1:]


def pack_layers(model: nn.Module, packed: dict[WeightMatrix, PackedMatrix]) -> None:
    """Replace the parameters, which may be on the meta device, with their packed matrices."""
    if any(stored.packing.activations for stored in packed.values()):
        make_attention_hookable(model)
    # These are listed first, because `list_input_modules` compares classes that packing changes.
    for matrix, modules in [(matrix, list_input_modules(matrix)) for matrix in packed]:
        packing = packed[matrix].packing
        fused = [module for module in modules if _can_fuse_input_quantization(module, packing)]
        for layer, attribute in matrix.owners:
            _install_matrix(layer, attribute, packed[matrix], matrix.parameter.dtype)
            vars(layer)["forward_packing"] = packing if layer in fused else packing.weight_only
        for module in modules:
            if packing.activations and module not in fused:
                hook = _PackedInputQuantizer(matrix.layer, matrix.attribute, matrix.channel_axis)
                _register_input_hook(module, hook)
    if packed and next(model.parameters(), None) is None:
        first = next(iter(packed))
        device = "cpu" if first.parameter.is_meta else first.parameter.device
        empty = torch.empty(0, dtype=first.parameter.dtype, device=device)
        first.layer.register_parameter(_PLACEHOLDER, nn.Parameter(empty, requires_grad=False))


def _can_fuse_input_quantization(layer: nn.Module, packing: PackingConfig) -> bool:
    is_plain_linear = type(layer).forward is nn.Linear.forward or is_transposed_linear(layer)
    return is_plain_linear and "forward" not in vars(layer) and packing.arithmetic != "exact"


def _register_input_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    input_quantization.make_input_positional(module)
    module.register_forward_pre_hook(hook)


def _install_matrix(layer: Any, attribute: str, matrix: PackedMatrix, dtype: torch.dtype) -> None:
    packings = vars(layer).get("packings", {}) | {attribute: matrix.packing}
    base_class: Any = getattr(layer, "float_class", type(layer))
    del layer._parameters[attribute]
    layer._buffers[attribute] = matrix.data
    vars(layer).update(packings=packings, weight_dtype=dtype)
    layer.__class__ = _create_packed_class(base_class, tuple(packings), is_transposed_linear(layer))


def find_packed_matrices(model: nn.Module) -> dict[str, PackedMatrix]:
    """Return the packed matrices by name. A tied matrix appears once, under its first name."""
    matrices: dict[Tensor, tuple[str, PackedMatrix]] = {}
    for prefix, layer in model.named_modules():
        for attribute in layer.packings if isinstance(layer, PackedLayer) else ():
            matrix = layer.get_packed_matrix(attribute)
            matrices.setdefault(matrix.data, (f"{prefix}.{attribute}".removeprefix("."), matrix))
    return dict(matrices.values())


def unpack_layers(model: nn.Module) -> None:
    """Convert packed layers to float layers in place. Hooks continue to quantize activations."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, PackedLayer)]
    parameters = (p for name, p in model.named_parameters() if not name.endswith(_PLACEHOLDER))
    is_trainable = all(parameter.requires_grad for parameter in parameters)
    views = (getattr(layer, name) for layer in layers for name in layer.packings)
    distinct = {view.matrix.data: view for view in views}
    weights = {data: nn.Parameter(v.materialize(), is_trainable) for data, v in distinct.items()}
    for layer in layers:
        if layer.forward_packing.activations:
            _register_input_hook(layer, _PackedInputQuantizer(layer, "weight", -1))
    for module in model.modules():
        for hook_id, hook in module._forward_pre_hooks.items():
            if isinstance(hook, _PackedInputQuantizer):
                matrix = hook.layer.get_packed_matrix(hook.attribute)
                module._forward_pre_hooks[hook_id] = input_quantization.create_input_quantizer(
                    matrix.data, matrix.packing.key, hook.channel_axis
                )
    for layer in layers:
        layer.__class__ = layer.float_class
        matrices = {name: weights[layer._buffers.pop(name)] for name in layer.packings}
        layer._parameters = matrices | layer._parameters
        layer._parameters.pop(_PLACEHOLDER, None)
        del layer.packings, layer.forward_packing, layer.weight_dtype


def patch_peft(peft_utils: Any) -> None:
    """Unpack each of PEFT's `modules_to_save` as it is wrapped, so that its copy can be trained."""
    original_init = peft_utils.ModulesToSaveWrapper.__init__

    @wraps(original_init)
    def __init__(self: Any, module_to_save: nn.Module, *args: Any, **kwargs: Any) -> None:
        unpack_layers(module_to_save)
        original_init(self, module_to_save, *args, **kwargs)

    peft_utils.ModulesToSaveWrapper.__init__ = __init__
