"""Dense-and-sparse quantization, as in SqueezeLLM (Kim et al., 2023), for any dense quantizer.

The `outlier_count` weights of largest magnitude are stored in FP16 with their flat indices.
"""

from dataclasses import replace

import torch
from torch import Tensor

from menobit.formats import Format, QuantizedMatrix
from menobit.formats.tiles import TILE_DIMS, expand_tiles, to_tiles


def remove_outliers(matrix: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """Replace each outlier by a value that does not affect its scale. Also return their indices."""
    if not format.outlier_count:
        return matrix, None
    values = matrix.flatten()
    indices = values.abs().topk(format.outlier_count).indices.sort().values
    dense = values.index_fill(0, indices, 0).view_as(matrix)
    if format.offset == "float":  # zero may be outside such a tile's range, but its mean is not
        mask = torch.ones_like(values).index_fill_(0, indices, 0).view_as(matrix)
        sums, counts = (to_tiles(part, format, fill=0).sum(TILE_DIMS) for part in (dense, mask))
        dense += (1 - mask) * expand_tiles(sums / counts.clamp(min=1), format, matrix)
    return dense, indices


def attach_outliers(
    quantized: QuantizedMatrix, matrix: Tensor, dense: Tensor, indices: Tensor, uses_gptq: bool
) -> QuantizedMatrix:
    """`quantized` is `dense`, which `remove_outliers(matrix)` returned with `indices`."""
    outliers = matrix.flatten()[indices]
    if uses_gptq:  # later columns have compensated the placeholder's error, so it must be kept
        outliers = outliers + (quantized.dequantize().to(dense) - dense).flatten()[indices]
    limit = torch.finfo(torch.float16).max
    return replace(
        quantized, outlier_indices=indices, outliers=outliers.clamp(-limit, limit).half()
    )
