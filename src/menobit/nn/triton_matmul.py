"""Launching the Triton kernels. Each variant is checked against the reference on first use."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from menobit.formats.layout import Layout
from menobit.kernels.matmul.triton import tiling
from menobit.kernels.matmul.triton.inputs import quantize_inputs_kernel
from menobit.kernels.matmul.triton.kernel import matmul_kernel
from menobit.kernels.matmul.triton.layout_constants import LayoutConstants
from menobit.kernels.matmul.triton.weights import dequantize_rows_kernel
from menobit.nn.packed_matrix import PackingConfig, multiply_reference, prepare_kernel_inputs
from menobit.sizes import ceil_div

_TOKEN_BUCKETS = (8, 16, 64, 256, 1024)  # each has a variant; the last also takes larger batches
_VERIFIED_ROWS = 128  # dequantizing a full LM head for the reference could exhaust memory

_variants: dict[tuple[Any, ...], Any] = {}  # None for a variant that failed verification


def multiply_packed(
    packing: PackingConfig, data: Tensor, inputs: Tensor, bias: Tensor | None
) -> Tensor:
    """Map `[tokens, columns]` inputs to `[tokens, rows]` outputs in `inputs.dtype`."""
    if not (token_count := inputs.shape[0]):
        return inputs.new_empty(0, packing.layout.rows)
    if inputs.dtype == torch.float64:
        return multiply_packed(packing, data, inputs.float(), bias).double()
    bucket = next((limit for limit in _TOKEN_BUCKETS if token_count <= limit), _TOKEN_BUCKETS[-1])
    options = inputs.dtype, None if bias is None else bias.dtype, bucket
    with torch.cuda.device_of(data):
        if packing.arithmetic != "exact" and (kernel := _get_kernel(packing, data, *options)):
            return kernel(_align_tensor(data), inputs, bias)
        return multiply_reference(packing, data, inputs, bias).to(inputs.dtype)


def decode_packed(layout: Layout, data: Tensor, rows: Tensor) -> Tensor:
    """Return float32 `[len(rows), columns]` in the codes' basis. The device checks the indices."""
    if not len(rows):
        return data.new_empty(0, layout.columns, dtype=torch.float32)
    with torch.cuda.device_of(data):
        if kernel := _get_kernel(layout, data):
            return kernel(_align_tensor(data), rows)
        return layout.read_matrix(data).decode_weights().index_select(0, rows)


class _MatmulKernel:
    def __init__(
        self,
        packing: PackingConfig,
        device: torch.device,
        dtype: torch.dtype,
        bias_dtype: torch.dtype | None,
        token_count: int,
    ) -> None:
        self.packing, self.dtype, self.bias_dtype = packing, dtype, bias_dtype
        layout, gpu = packing.layout, torch.cuda.get_device_properties(device)
        self.constants = constants = LayoutConstants.from_layout(layout)
        quantizer = packing.activation_config
        if quantizer and not (
            tiling.can_quantize_inputs(quantizer.format)
            and (quantizer.is_static or quantizer.format.tile_rows == 1)
            and not (quantizer.threshold is not None and constants.outlier_count)
            and not layout.format.has_own_rotation
        ):
            quantizer = None
        self.fused_quantizer, format = quantizer, quantizer.format if quantizer else None
        self.torch_packing = packing.weight_only if quantizer else packing  # what torch applies
        self.needs_torch = layout.has_transform or self.torch_packing.activations
        self.operand = tiling.select_operand_dtype(layout.format, constants, dtype, format, gpu)
        # torch returns float32 inputs, which need scales because they may overflow float16.
        has_scales = quantizer or (self.needs_torch and self.operand == torch.float16)
        columns = constants.columns
        self.scaling = tiling.create_input_quantization(format, columns) if has_scales else None
        group_size = self.scaling.group_size if self.scaling else columns
        self.tiling = tiling.select_tiling(constants, self.operand, group_size, token_count, gpu)
        self.table = _create_level_table(layout, self.operand, device)

    def __call__(self, data: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
        constants, tile, token_count, shifts = self.constants, self.tiling, inputs.shape[0], None
        if self.needs_torch:
            with torch.autocast(inputs.device.type, enabled=False):
                inputs = prepare_kernel_inputs(self.torch_packing, data, inputs)
                if (centre := self.packing.layout.read_section(data, "centre")) is not None:
                    shifts = (inputs * centre).sum(1)
                inputs = inputs if self.scaling else inputs.to(self.operand)
        operands = self._create_operands(data, _align_tensor(inputs))
        split_k = ceil_div(constants.columns, tile.split_columns)
        split_axis, dtype = ((), self.dtype) if split_k == 1 else ((split_k,), torch.float32)
        outputs = inputs.new_empty(*split_axis, token_count, constants.rows, dtype=dtype)
        bias = None if bias is None else bias.contiguous().resolve_neg()
        grid = ceil_div(constants.rows, tile.rows) * ceil_div(token_count, tile.tokens), split_k
        args = data, self.table, *operands, bias, shifts, outputs, token_count, constants, tile
        matmul_kernel[grid](*args, num_warps=tile.warp_count, enable_fp_fusion=True)
        return outputs if split_k == 1 else outputs.sum(0).to(self.dtype)

    def _create_operands(self, data: Tensor, inputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the input codes and scales and, for LLM.int8(), the inputs and outlier columns."""
        scaling, quantizer, token_count = self.scaling, self.fused_quantizer, inputs.shape[0]
        if scaling is None:
            return inputs, None, None, None
        mask = outlier_columns = None
        if quantizer and quantizer.threshold is not None:
            mask = (inputs.abs().amax(0).float() >= quantizer.threshold).to(torch.int8)
            order = mask.argsort(descending=True, stable=True)
            outlier_columns = torch.cat([mask.sum()[None], order])  # the count, then the indices
        bounds = self.packing.layout.read_section(data, "input_range") if quantizer else None
        group_count = ceil_div(scaling.columns, scaling.group_size)
        codes = torch.empty_like(inputs, dtype=self.operand)
        scales = inputs.new_empty(group_count, token_count, dtype=torch.float32)
        launch = quantize_inputs_kernel[ceil_div(token_count, scaling.tokens) * group_count,]
        launch(inputs, bounds, mask, codes, scales, token_count, scaling, enable_fp_fusion=False)
        return codes, scales, None if mask is None else inputs, outlier_columns

    def matches_reference(self, data: Tensor) -> bool:
        randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
        inputs = randn(self.tiling.tokens - 1, self.constants.columns).to(self.dtype)
        inputs[0, 0] = 8  # an activation outlier for LLM.int8()
        bias = randn(self.constants.rows).to(self.bias_dtype) if self.bias_dtype else None
        actual = self(data, inputs.to(data.device), None if bias is None else bias.to(data.device))
        layout, data = _slice_first_rows(self.packing.layout, data)
        bias = None if bias is None else bias[: layout.rows]
        expected = multiply_reference(replace(self.packing, layout=layout), data, inputs, bias)
        expected, finfo = expected.double(), torch.finfo(self.dtype)
        in_range = expected.abs() < finfo.max / 2
        errors = ((actual[:, : layout.rows].cpu() - expected).abs() - finfo.tiny).clamp(min=0)
        tolerance = 1e-4 if self.dtype == torch.float32 and not self.packing.activations else 2e-2
        return bool(errors[in_range].norm() <= tolerance * expected[in_range].norm())


class _DecodeKernel:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.constants = layout, LayoutConstants.from_layout(layout)
        self.table = _create_level_table(layout, torch.float32, device)
        self.block_size = min(next_power_of_2(layout.columns), 1024)

    def __call__(self, data: Tensor, rows: Tensor) -> Tensor:
        outputs = data.new_empty(len(rows), self.constants.columns, dtype=torch.float32)
        launch = dequantize_rows_kernel[len(rows) * ceil_div(self.layout.columns, self.block_size),]
        args = data, self.table, rows.long().contiguous(), outputs, self.constants, self.block_size
        launch(*args, enable_fp_fusion=False, debug=True, sanitize_overflow=False)  # debug: asserts
        return outputs

    def matches_reference(self, data: Tensor) -> bool:
        layout, sliced_data = _slice_first_rows(self.layout, data)
        rows = torch.arange(layout.rows - 1, -1, -9, device="cpu")
        expected = layout.read_matrix(sliced_data).decode_weights()[rows]
        actual = self(data, rows.to(data.device)).cpu()
        return torch.allclose(actual, expected, 0, 0, equal_nan=True)


def _get_kernel(config: PackingConfig | Layout, data: Tensor, *options: Any) -> Any:
    """Return the matmul kernel for a packing or the decoder for a layout, or None if unverified."""
    key = config.key if isinstance(config, PackingConfig) else config, data.device, options
    if key in _variants:
        return _variants[key]
    if data.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # verification synchronizes, which CUDA graph capture forbids
    kernel_class: Any = _DecodeKernel if isinstance(config, Layout) else _MatmulKernel
    try:
        kernel = kernel_class(config, data.device, *options)
        is_correct = kernel.matches_reference(_align_tensor(data))
        failure = None if is_correct else "disagrees with the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise many exception types
        failure = f"cannot run ({type(error).__name__}: {str(error).strip()[-200:]})"
    _variants[key] = None if failure else kernel
    if failure:
        format = (config if isinstance(config, Layout) else config.layout).format.name
        message = f"A GPU kernel for {format} {failure}. Falling back to slower torch operators."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _variants[key]


def _slice_first_rows(layout: Layout, data: Tensor) -> tuple[Layout, Tensor]:
    """Return the layout and CPU bytes of the first rows, which are a prefix of every section."""
    rows, format = min(layout.rows, _VERIFIED_ROWS), layout.format
    if (indices := layout.read_section(data, "outlier_indices")) is not None:
        outlier_count = int((indices.cpu().long() < rows * layout.columns).sum())
        format = replace(format, outlier_count=outlier_count)
    sliced = replace(layout, format=format, shape=(rows, *layout.shape[1:]))
    ends = [*(section.start for section in sliced.sections.values()), sliced.nbytes][1:]
    prefixes = [
        data[layout.sections[name].start :][: end - section.start]
        for (name, section), end in zip(sliced.sections.items(), ends, strict=True)
    ]
    return sliced, torch.cat(prefixes).cpu()


def _create_level_table(layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Pad the codebook's levels with NaN to `2**bits`, so that no code reads out of bounds."""
    codebook = layout.format.codebook
    if codebook is None or codebook.is_uniform or LayoutConstants.from_layout(layout).float_dtype:
        return None
    padding = [torch.nan] * (2**codebook.bits - len(codebook.levels))
    return torch.tensor([*codebook.levels, *padding], dtype=dtype, device=device)


def _align_tensor(tensor: Tensor) -> Tensor:
    """For unaligned memory, Triton would compile another, unverified variant with narrow loads."""
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)
