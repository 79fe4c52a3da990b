"""Convolutions as matmuls of patches, and inference with a packed convolution on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.nn.matmul import decode_weight, linear
from menobit.nn.packed_matrix import PackingConfig

_MAX_STACKED_KERNEL_SIZE = 25
_MIN_ROWS_PER_PATCH = 8  # with fewer, copying patches and outputs costs more than decoding


def extract_patches(layer: Any, images: Tensor) -> Tensor:
    """Convert `[batch, channels, *size]` to `[batch, *output_size, channels × kernel size]`."""
    if any(padding := _get_padding(layer)):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        images = pad(images, padding, mode)
    images, axis_count = images.movedim(1, -1), len(layer.kernel_size)
    strides, dilations = _get_geometry(layer, "stride"), _get_geometry(layer, "dilation")
    geometry = zip(layer.kernel_size, strides, dilations, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, start=1):
        images = images.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    if 1 < math.prod(layer.kernel_size) <= _MAX_STACKED_KERNEL_SIZE:
        windows = [images]  # one copy per kernel element avoids a short innermost loop
        for _ in range(axis_count):
            windows = [part for window in windows for part in window.unbind(axis_count + 2)]
        images = torch.stack(windows, -1)
    return images.flatten(axis_count + 1)


def convolve_packed(layer: Any, packing: PackingConfig, data: Tensor, images: Tensor) -> Tensor:
    """Run `layer` on float32 `images` in float32 arithmetic, without recording gradients."""
    layout = packing.layout
    patch_count = images.numel() / layer.in_channels / math.prod(_get_geometry(layer, "stride"))
    if not (
        0 < patch_count * _MIN_ROWS_PER_PATCH <= layout.rows
        and (images.ndim, images.shape[1:2]) == (len(layout.shape), layout.shape[1:2])
        and layer.groups == 1
        and (layout.channels == layout.columns or not layout.has_transform)
        and packing.arithmetic != "exact"
    ):
        return layer._conv_forward(images, decode_weight(packing, data), layer.bias)
    patches = extract_patches(layer, images)
    outputs = linear(packing.with_float_inputs, data, patches, layer.bias)
    if images.ndim == 4 and images.stride(1) == 1 and not images.is_contiguous():
        return outputs.movedim(-1, 1)  # channels_last, as the input is
    transposed = outputs.view(-1, layout.rows).T.contiguous()  # torch tiles only a 2D transpose
    flattened = transposed.view(layout.rows, len(images), -1).transpose(0, 1).flatten()
    return flattened.view(len(images), layout.rows, *outputs.shape[1:-1])


def _get_padding(layer: Any) -> list[int]:
    """Return the argument of `pad`. Torch reads edited settings only when it pads with zeros."""
    if layer.padding_mode != "zeros":
        return [*layer._reversed_padding_repeated_twice]
    if layer.padding == "valid":
        return []
    if layer.padding == "same":
        pairs = zip(layer.kernel_size, _get_geometry(layer, "dilation"), strict=True)
        totals = [(size - 1) * dilation for size, dilation in pairs]
    else:
        totals = [2 * size for size in _get_geometry(layer, "padding")]
    return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]


def _get_geometry(layer: Any, name: str) -> list[int]:
    """Return a setting for each axis. Code that edits a built layer may assign it one number."""
    sizes = [value] if isinstance(value := getattr(layer, name), int) else [*value]
    return sizes * (len(layer.kernel_size) // len(sizes))
