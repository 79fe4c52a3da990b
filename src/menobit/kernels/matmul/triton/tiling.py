"""Selection of a matmul's operand dtype and tile sizes. The sizes are heuristic, not autotuned."""

import math
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from menobit.formats import Format
from menobit.kernels.matmul.triton.inputs import InputQuantization
from menobit.kernels.matmul.triton.kernel import Tiling
from menobit.kernels.matmul.triton.layout_constants import DTYPES, LayoutConstants, get_byte_dtype

_MIN_DOT_WIDTH = 16  # required by tensor cores
_MIN_SPLIT_COLUMNS = 2048  # a shorter split would not amortize the launch of the reduction


def _get_shared_scale_width(m: LayoutConstants, input_group_size: int) -> int:
    """Return the most columns, up to 128, that share both their weight and input scales."""
    return math.gcd(128, *(size for size in (m.group_size, input_group_size) if size < m.columns))


def can_quantize_inputs(format: Format) -> bool:
    """Return whether `quantize_inputs_kernel` supports the activation format `format`."""
    is_plain = (format.offset, format.ties, format.dtype) == (None, "even", torch.float32)
    has_byte_levels = bool(format.codebook and get_byte_dtype(format.codebook))
    return is_plain and has_byte_levels and format.group_size % 32 == 0


def create_input_quantization(format: Format | None, columns: int) -> InputQuantization:
    """If `format` is None, each token is only scaled into the range of float16."""
    codebook = format.codebook if format else None
    group_size = format.get_tile_shape((1, columns))[1] if format else columns
    if codebook is None:
        limits = 2.0**15, 2.0**-14, 10
    elif (mantissa_bits := codebook.mantissa_bits) is None:
        limits = float(codebook.levels[-1]), 128.0, 7
    else:
        limits = codebook.levels[-1], codebook.min_positive * 2**mantissa_bits, mantissa_bits
    width = min(next_power_of_2(group_size), 2048)
    return InputQuantization(columns, group_size, *limits, 2048 // width, width)


def select_operand_dtype(
    weights: Format, m: LayoutConstants, dtype: torch.dtype, inputs: Format | None, gpu: Any
) -> torch.dtype:
    """Return the narrowest dtype for the levels and the inputs (`dtype`, quantized to `inputs`)."""
    input_group_size = inputs.get_tile_shape((1, m.columns))[1] if inputs else m.columns
    width = _get_shared_scale_width(m, input_group_size)
    if inputs and inputs.codebook and weights.codebook and width >= 2 * _MIN_DOT_WIDTH:
        byte = get_byte_dtype(inputs.codebook)
        # An int32 accumulator holds 2¹⁷ products. FP8 needs compute capability 8.9.
        is_usable = m.columns < 2**17 if byte == torch.int8 else (gpu.major, gpu.minor) >= (8, 9)
        if byte and is_usable and byte == get_byte_dtype(weights.codebook):
            return byte
    half = torch.float16 if inputs else dtype
    holds_weights = weights.codebook or weights.dtype == half
    return half if holds_weights and width >= _MIN_DOT_WIDTH else torch.float32


def select_tiling(
    m: LayoutConstants, operand: torch.dtype, input_group_size: int, tokens: int, gpu: Any
) -> Tiling:
    sm_count, width = gpu.multi_processor_count, _get_shared_scale_width(m, input_group_size)
    prescale, max_width = width < _MIN_DOT_WIDTH, 128 // operand.itemsize
    width = max_width if prescale else min(width, max_width)
    if tokens <= 16:
        # Warps split the columns of a few rows, so that small matrices fill the GPU.
        tile, warps, slices, memory_fraction = tokens, 8, 8, 0.4
        width = min(width, 32 if m.bits > 8 else 64)
        rows = 32 if m.rows >= 30 * sm_count and operand != torch.float32 else 16
    else:
        is_register_bound = operand == torch.float32 or (m.has_offset and gpu.major < 9)
        tile, slices, memory_fraction = min(tokens, 64 if is_register_bound else 128), 1, 0.6
        rows = 64 if is_register_bound or cdiv(m.rows, 128) * (tokens // tile) < sm_count else 128
        warps = rows // 16
    program_count = cdiv(m.rows, rows) * (tokens // tile)
    split_count = max(1, min(sm_count // program_count, m.columns // _MIN_SPLIT_COLUMNS))
    split_columns = cdiv(m.columns, split_count * slices * width) * slices * width
    stage_bytes = slices * width * (rows * m.bits // 8 + tile * operand.itemsize)
    stages = int(memory_fraction * gpu.shared_memory_per_block_optin / stage_bytes) + (slices > 1)
    # With per-weight loads, pipelining would prefetch about one word for every weight.
    stages = 1 if prescale or m.history_length else min(max(stages, 2), 6)
    shape = rows, tile, width, slices, split_columns
    return Tiling(DTYPES[operand], *shape, prescale, input_group_size, stages, warps)
