"""Converting between a quantized matrix and MLX's `weight`, `scales` and `biases`, losslessly.

Each row of codes is one little-endian bit stream in uint32 words. A minifloat's code is its bit
pattern, with the sign in the top bit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from menobit.formats import Format, QuantizedMatrix
from menobit.formats.bitpacking import pack_bits
from menobit.formats.format import Shape
from menobit.models.loading.decoders.scaling import unpack_rows
from menobit.sizes import WORD_BITS
from menobit.targets.mlx.formats import create_format
from menobit.targets.mlx.headers import Scheme
from menobit.targets.safetensors_writer import Specs, Tensors, create_spec


def create_specs(format: Format, shape: Shape) -> Specs:
    """Return the spec of each tensor that `pack_matrix` returns."""
    if format.codebook is None:
        return {"weight": create_spec(format.dtype, *shape)}
    row_count, column_count = shape
    weight = create_spec(torch.uint32, row_count, column_count * format.codebook.bits // WORD_BITS)
    scale_dtype = format.dtype if format.offset else torch.uint8
    scales = create_spec(scale_dtype, row_count, column_count // format.group_size)
    return {"weight": weight, "scales": scales} | ({"biases": scales} if format.offset else {})


def pack_matrix(matrix: QuantizedMatrix) -> Tensors:
    codebook, codes, scales = matrix.format.codebook, matrix.codes, matrix.scales
    if codebook is None or scales is None:
        return {"weight": codes}
    if matrix.offsets is not None:
        parts = {"scales": scales, "biases": matrix.offsets}
    else:
        zero_index, sign_bit = len(codebook.levels) // 2, 1 << codebook.bits - 1
        codes = torch.where(codes < zero_index, zero_index - codes + sign_bit, codes - zero_index)
        parts = {"scales": scales.view(torch.uint8)}
        if scales.dtype == torch.float8_e4m3fn:  # a pruned group's scale may be -0
            parts["scales"] = parts["scales"] & 0x7F
    packed = pack_bits(codes.contiguous(), codebook.bits).view(len(codes), -1)
    return {"weight": packed.view(torch.uint32)} | parts


def dequantize_matrix(scheme: Scheme, parts: Mapping[str, Tensor]) -> Tensor:
    """Return float32 weights from the tensors of a module, which may have leading axes."""
    weight = parts["weight"]
    codes = unpack_rows(weight.view(torch.int32).flatten(0, -2), scheme.bits)
    scales = parts["scales"].flatten(0, -2)
    format = create_format(scheme, scales.dtype)
    assert format.codebook
    if format.offset:
        matrix = QuantizedMatrix(format, codes, scales, parts["biases"].flatten(0, -2))
    else:
        zero_index, sign_bit = len(format.codebook.levels) // 2, 1 << scheme.bits - 1
        magnitudes = (codes & sign_bit - 1).clamp_(max=zero_index)
        codes = torch.where(codes < sign_bit, zero_index + magnitudes, zero_index - magnitudes)
        matrix = QuantizedMatrix(format, codes, scales.view(format.dtype))
    values = matrix.dequantize().view(*weight.shape[:-1], -1)
    if "global_scale" in parts:  # an expert's absmax, which the largest level and scale reach
        maximum = format.codebook.levels[-1] * torch.finfo(format.dtype).max
        values *= parts["global_scale"].float()[..., None, None] / maximum
    return values
