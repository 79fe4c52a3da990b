"""Selecting the CPU kernel for a `PackingConfig`, and preparing its inputs in torch."""

from functools import cache
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.formats import parse_format
from menobit.formats.layout import CHUNK_COLUMNS
from menobit.formats.tiers import TieredLayout
from menobit.kernels.matmul.cpu import dispatch
from menobit.kernels.matmul.cpu.inputs import InputScaling
from menobit.kernels.matmul.cpu.instructions import InstructionSet
from menobit.nn.packed_matrix import PackingConfig, parse_packing, prepare_kernel_inputs


class CpuMatmul:
    def __init__(self, packing: PackingConfig, instructions: InstructionSet | None = None) -> None:
        layout, activations = packing.layout, packing.activation_config
        scaling = _select_input_scaling(packing)
        self._padding = -layout.columns % CHUNK_COLUMNS
        self._threshold = activations.threshold if activations and scaling else None
        has_limits = self._threshold is not None
        fuses_transform = dispatch.supports_input_transform(layout) and not has_limits
        # Describes the input transform and quantization that the kernel leaves to torch, if any.
        self._torch_packing: PackingConfig | None = None
        if activations and not scaling:
            self._torch_packing = packing
        elif layout.has_transform and not fuses_transform:
            self._torch_packing = packing.weight_only
        is_fused = self._torch_packing is None
        self._launch = dispatch.MatmulLauncher(layout, scaling, is_fused, has_limits, instructions)

    def __call__(self, data: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
        values, limits = _to_dense_float32(inputs), None
        if packing := self._torch_packing:
            with torch.autocast("cpu", enabled=False):
                rows = prepare_kernel_inputs(packing, data, values.view(-1, values.shape[-1]))
            values = rows.contiguous().view(values.shape)
        if self._padding:
            values = pad(values, (0, self._padding)).contiguous()  # pad may return channels_last
        if self._threshold is not None and values.numel():
            absmax = values.view(-1, values.shape[-1]).abs().amax(0)
            limits = torch.full_like(absmax, torch.inf).masked_fill_(absmax >= self._threshold, 0)
        bias = None if bias is None else _to_dense_float32(bias)
        outputs = self._launch(data, values, bias, limits)
        return outputs if inputs.dtype is torch.float32 else outputs.to(inputs.dtype)


def _to_dense_float32(values: Tensor) -> Tensor:
    """Kernels read raw memory, so they would ignore strides and torch's lazy negation bit."""
    is_dense = values.dtype is torch.float32 and values.is_contiguous() and not values.is_neg()
    return values if is_dense else values.float().contiguous().resolve_neg()


def _select_input_scaling(packing: PackingConfig) -> InputScaling | None:
    """Return how the kernel quantizes inputs to int8, or None if it takes them as floats."""
    layout, activations = packing.layout, packing.activation_config
    allows_int8 = packing.arithmetic == "int8"
    if not dispatch.supports_int8_inputs(layout, exact_levels=not allows_int8):
        return None
    if activations is None:
        return "step" if allows_int8 else None
    format, get_grid = activations.format, attrgetter("codebook", "group_size", "dtype", "ties")
    is_native = get_grid(format) == get_grid(parse_format("int8-row-f32")) and format.offset is None
    # Outliers multiply unquantized inputs, and a format's own rotation follows the quantization.
    if not is_native or layout.format.outlier_count or layout.format.has_own_rotation:
        return None
    return "static" if activations.is_static else "token" if format.tile_rows == 1 else None


@cache
def get_cpu_matmul(key: str) -> CpuMatmul:
    return CpuMatmul(parse_packing(key))


@cache
def get_cpu_decoder(key: str) -> dispatch.DequantizeLauncher:
    """Return a launcher for the rows as they are coded, without their centre or transform."""
    return dispatch.DequantizeLauncher(parse_packing(key).layout)


@cache
def get_cpu_lookup(key: str) -> dispatch.DequantizeLauncher | None:
    """Return a launcher for an embedding's rows in their original basis, if the kernels can."""
    packing = parse_packing(key)
    layout = packing.layout
    parts = layout.tiers if isinstance(layout, TieredLayout) else [layout]
    # The kernel's rotation differs from torch's in the last bits.
    can_restore = packing.arithmetic != "exact" and all(
        map(dispatch.supports_input_transform, parts)
    )
    if len(layout.shape) > 2 or (any(part.has_transform for part in parts) and not can_restore):
        return None
    return dispatch.DequantizeLauncher(layout, restores_basis=True)
