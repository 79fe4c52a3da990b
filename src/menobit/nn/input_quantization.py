"""Fake-quantizing a layer's input activations at run time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from menobit.algorithms.activations import ActivationQuantizer
from menobit.formats import InputTransform
from menobit.nn.packed_matrix import parse_packing


class StraightThrough(torch.autograd.Function):
    """Returns exactly `quantized`. The gradient goes to `values` wherever `mask` is nonzero."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, quantized: Tensor, mask: Tensor | None) -> Tensor:
        ctx.mask = mask
        return quantized.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.mask is None else grad * ctx.mask, None, None


@dataclass(frozen=True)
class InputQuantizer:
    """A forward pre-hook that applies `transform`, fake-quantizes, and inverts `transform`.

    The layer's weight is in the original basis, so its output equals that of the transformed pair.
    """

    activations: ActivationQuantizer
    transform: InputTransform
    channel_axis: int

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *other_args = args
        quantized = self.fake_quantize(inputs.detach())
        if inputs.requires_grad:
            quantized = StraightThrough.apply(inputs, quantized, None)
        return quantized, *other_args

    def fake_quantize(self, inputs: Tensor) -> Tensor:
        transformed = self.transform.transform_inputs(inputs, self.channel_axis)
        # A convolution sums across positions, so a whole image counts as one token.
        rows = transformed.reshape(-1, transformed.shape[self.channel_axis :].numel())
        quantized = self.activations.fake_quantize(rows).view(transformed.shape)
        restored = self.transform.restore_inputs(quantized, self.channel_axis)
        return torch.empty_like(inputs).copy_(restored)  # a model may depend on the strides


def create_input_quantizer(data: Tensor, key: str, channel_axis: int) -> InputQuantizer:
    """Read the input range and transform from `data`, a matrix packed as `parse_packing(key)`."""
    activations = (packing := parse_packing(key)).read_activation_config(data)
    assert activations
    return InputQuantizer(activations, packing.layout.read_transform(data), channel_axis)


@torch.library.custom_op("menobit::round_inputs", mutates_args=())
def fake_quantize_inputs(data: Tensor, inputs: Tensor, key: str, channel_axis: int) -> Tensor:
    """Fake-quantize in one traceable operator, for a matrix whose kernel does not do so."""
    return create_input_quantizer(data, key, channel_axis).fake_quantize(inputs)


fake_quantize_inputs.register_fake(lambda data, inputs, *_: torch.empty_like(inputs))
fake_quantize_inputs.register_autograd(lambda _, gradient: (None, gradient, None, None))


def make_input_positional(layer: nn.Module) -> RemovableHandle:
    """Turn `layer(input=x)` into `layer(x)`, so that other hooks receive the input."""
    return layer.register_forward_pre_hook(_move_keyword_to_args, prepend=True, with_kwargs=True)


def _move_keyword_to_args(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return ((*kwargs.values(),), {}) if not args and len(kwargs) == 1 else None
