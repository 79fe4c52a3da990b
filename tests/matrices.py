"""Quantized matrices with random codes and scales, including those no quantizer would select."""

import torch

from menobit.algorithms.activations import ActivationQuantizer
from menobit.formats import InputTransform, QuantizedMatrix, parse_format
from menobit.formats.input_transform import sample_signs
from menobit.nn.packed_matrix import PackedMatrix
from menobit.sizes import ceil_div

# Together these cover every bit width, codebook, scale dtype, offset type and tile shape.
KERNEL_FORMATS = [
    "int1-g32-offset", "int2-g64-asym", "int3-g128", "int4-g64", "int4-g32-asym-bf16",
    "int5-g16-offset-f32", "int6-row-asym", "int7-g48", "int8-g32", "int8-row-keep9",
    "int8-tensor-asym", "int4-g5-keep3", "int3-b7x64-asym", "int4-b32", "nf4", "nvfp4", "mxfp4",
    "fp8-e4m3-row", "fp8-e5m2-b128-keep2", "iq4_xs", "q2_k", "q3_k", "q4_k", "q6_k", "q8_0",
    "f16", "bf16", "f32",
]  # fmt: skip
TRELLIS_FORMATS = ["trellis2", "trellis3-mean", "trellis4", "trellis5-mean", "trellis6"]


def create_random_quantized(format, shape, decades=1):
    """Return a random matrix whose scales span `decades` orders of magnitude below 100."""
    format, (rows, columns) = parse_format(format), shape
    if format.codebook is None:
        return QuantizedMatrix(format, torch.randn(shape).to(format.dtype))
    height, width = format.get_tile_shape(shape)
    tile_grid = ceil_div(rows, height), ceil_div(columns, width)
    scale_shape = (rows, columns // format.superblock_size) if format.sub_scales else tile_grid
    level_count = len(format.codebook.levels)
    parts = {"codes": torch.randint(level_count, shape, dtype=torch.uint8)}
    if format.vector_dim > 1:  # Every bit pattern decodes to a valid vector of levels.
        bits = torch.randint(256, (rows * columns,), dtype=torch.uint8)
        parts["codes"] = format.codebook.unpack(bits, rows * columns).view(shape)
    if format.has_own_rotation:
        parts["codes"] %= 2**format.codebook.bits
        parts["channel_scales"] = (torch.rand(columns) + 0.5).to(torch.float8_e4m3fn)
        parts["signs"] = sample_signs(columns, 1)
    if format.is_centred:
        parts["centre"] = (100 * torch.randn(columns)).bfloat16()
    for kind in ("scales", "offsets") if format.offset == "float" else ("scales",):
        values = torch.randn(scale_shape) * 10.0 ** (1 - torch.randint(decades, scale_shape))
        parts[kind] = (values if format.dtype.is_signed else values.abs()).to(format.dtype)
        if format.sub_scales:
            levels = torch.tensor(format.sub_scales.codebook.levels, dtype=torch.int8)
            parts[f"sub_{kind}"] = levels[torch.randint(len(levels), tile_grid)]
    if format.offset == "zero point":
        parts["zero_points"] = torch.randint(level_count, tile_grid, dtype=torch.uint8)
    if format.has_tensor_scale:
        parts["tensor_scale"] = torch.rand(()) + 0.1
    if format.outlier_count:
        indices = torch.randperm(rows * columns)[: format.outlier_count]
        parts["outlier_indices"] = indices.sort().values
        parts["outliers"] = (3000 * torch.randn(format.outlier_count)).half()
    return QuantizedMatrix(format, **parts)


def create_random_packed(
    format, shape, scaled=False, rotated=False, activations=None, arithmetic="int8"
):
    """Return a random matrix and its packed form. Static activations saturate beyond ±2."""
    matrix, columns = create_random_quantized(format, shape), shape[1]
    transform = InputTransform(
        (torch.rand(columns) + 0.5).half() if scaled else None,
        sample_signs(columns, 0) if rotated else None,
    )
    quantizer = ActivationQuantizer.from_name(activations) if activations else None
    if quantizer and quantizer.is_static:
        quantizer = quantizer.observe_range(torch.tensor([-2.0, 2.0]))
    return matrix, PackedMatrix.pack(matrix, shape, transform, quantizer, arithmetic)


def round_up_columns(format, columns):
    """Return the smallest column count, at least `columns`, that `format` supports."""
    format = parse_format(format)
    return (
        columns if format.supports_width(columns) else columns + -columns % format.superblock_size
    )
