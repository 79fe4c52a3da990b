"""Packs the codes and scales of a quantized matrix into compressed-tensors' layout, losslessly."""

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from torch import Tensor

from menobit.algorithms.rtn import compute_tensor_scale
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.format import Shape
from menobit.sizes import WORD_BITS, ceil_div
from menobit.targets.safetensors_writer import Specs, Tensors, create_spec
from menobit.targets.vllm.schemes import Scheme

# Activations may exceed their calibrated range, and headroom costs a float format little precision.
_HEADROOM = 2.0


def create_specs(scheme: Scheme, shape: Shape) -> Specs:
    """Return the spec of each tensor that `pack_matrix` returns."""
    format, (rows, columns) = scheme.weights, shape
    if format.codebook is None:
        return {"weight": create_spec(format.dtype, *shape)}
    bits, (height, width) = format.codebook.bits, format.get_tile_shape(shape)
    tiles = ceil_div(rows, height), columns // width
    scale_dtype = torch.uint8 if format.dtype == torch.float8_e8m0fnu else format.dtype
    parts = {"weight_scale": create_spec(scale_dtype, *tiles)}
    if scheme.is_packed_integer:
        parts["weight_packed"] = create_spec(torch.int32, rows, ceil_div(columns * bits, WORD_BITS))
        parts["weight_shape"] = create_spec(torch.int64, 2)
    elif bits == 4:
        parts["weight_packed"] = create_spec(torch.uint8, rows, columns // 2)
    else:
        code_dtype = torch.int8 if scheme.is_integer else torch.float8_e4m3fn
        parts["weight"] = create_spec(code_dtype, *shape)
    if format.offset:
        parts["weight_zero_point"] = create_spec(
            torch.int32, ceil_div(rows * bits, WORD_BITS), tiles[1]
        )
    if format.has_tensor_scale:
        parts["weight_global_scale"] = create_spec(torch.float32, 1)
    if scheme.inputs and scheme.inputs.format.has_tensor_scale:
        parts["input_global_scale"] = create_spec(torch.float32, 1)
    if scheme.inputs and scheme.inputs.is_static:
        parts["input_scale"] = create_spec(format.dtype, 1)
    return parts


def pack_matrix(scheme: Scheme, matrix: QuantizedMatrix, input_range: Tensor | None) -> Tensors:
    codebook, scales = matrix.format.codebook, matrix.scales
    if codebook is None or scales is None:
        return {"weight": matrix.codes}

    def to_signed(indices: Tensor) -> Tensor:
        return (indices.short() - 2 ** (codebook.bits - 1)).to(torch.int8)

    if matrix.format.has_tensor_scale:  # pruned groups have -0, but Blackwell's scales are unsigned
        scales = scales.float().abs().to(scales.dtype)
    is_exponent = scales.dtype == torch.float8_e8m0fnu
    parts = {"weight_scale": scales.view(torch.uint8) if is_exponent else scales}
    if scheme.is_packed_integer:
        parts["weight_packed"] = pack_to_int32(to_signed(matrix.codes), codebook.bits)
        parts["weight_shape"] = torch.tensor(matrix.codes.shape)
    elif codebook.bits == 4:
        parts["weight_packed"] = pack_fp4_to_uint8(codebook.decode(matrix.codes))
    elif codebook.is_uniform:
        parts["weight"] = to_signed(matrix.codes)
    else:
        parts["weight"] = codebook.decode(matrix.codes).to(torch.float8_e4m3fn)
    if matrix.zero_points is not None:
        parts["weight_zero_point"] = pack_to_int32(to_signed(matrix.zero_points), codebook.bits, 0)
    if matrix.tensor_scale is not None:
        parts["weight_global_scale"] = 1 / matrix.tensor_scale.view(1)
    if scheme.inputs and input_range is not None:
        format = scheme.inputs.format
        if format.has_tensor_scale:
            absmax = input_range.abs().max().view(1)
            parts["input_global_scale"] = 1 / compute_tensor_scale(absmax, format)
        else:
            parts["input_scale"] = compute_static_scale(input_range, format, scales.dtype)
    return parts


def compute_static_scale(bounds: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """Return the per-tensor scale for activations whose minimum and maximum are `bounds`."""
    codebook = format.codebook
    assert codebook
    headroom = 1 if codebook.is_uniform else _HEADROOM
    scale = bounds.abs().max().view(1) / codebook.levels[-1] * headroom
    return scale.clamp(min=torch.finfo(dtype).tiny).to(dtype)
