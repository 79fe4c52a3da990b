"""Dequantizing codes that share a scale, and maybe a zero point, by tensor, row, group or block."""

from collections.abc import Collection

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.formats.bitpacking import unpack_bits
from menobit.formats.catalog import FOUR_BIT_FLOATS
from menobit.models.loading.lazy_tensors import LazyTensor, RowIndex, Shape
from menobit.sizes import ceil_div

_EXPONENT_BIAS = 127  # of E8M0 scales that are stored as uint8
_CHUNK_ELEMENTS = 1 << 20  # bounds the memory of the expanded scales


def apply_scales(
    codes: LazyTensor,
    scales: LazyTensor,
    block_shapes: Collection[Shape],
    zero_points: LazyTensor | None = None,
    group_indices: LazyTensor | None = None,
) -> LazyTensor:
    """Return `(codes - zero_points) * scales` in float32.

    `block_shapes` are the tiles that the config allows. With act order, `group_indices` holds each
    column's group.
    """
    tile = _infer_tile(codes, scales, block_shapes)
    grid_shape = _get_grid_shape(codes, scales)
    if zero_points and _get_grid_shape(codes, zero_points) != grid_shape:
        zero_points.check_shape(scales.shape)
    if group_indices:
        group_indices.check_shape(codes.shape[-1:])

    # Whole groups of adjacent columns broadcast, which is faster than gathering their scales.
    is_broadcast = len(tile) > 1 and not group_indices and codes.shape[-1] % tile[-1] == 0

    def expand_grid(grid: Tensor, rows: Tensor) -> Tensor:
        """Return the grid's entry for each of these rows' weights, or groups if `is_broadcast`."""
        grid = grid[rows // tile[0]]
        for axis in range(1, len(tile) - is_broadcast):
            indices = torch.arange(codes.shape[axis]) // tile[axis]
            if group_indices and axis == len(tile) - 1:
                indices = _read_group_indices(group_indices, grid_shape[axis])
            grid = grid.index_select(axis, indices)
        return grid[..., None] if is_broadcast else grid

    def read_rows(rows: RowIndex) -> Tensor:
        stored, indices = codes.read_rows(rows), torch.arange(codes.shape[0])[rows]
        values = torch.empty(stored.shape, dtype=torch.float32).copy_(stored)
        groups = values.unflatten(-1, (-1, tile[-1])) if is_broadcast else values
        grid = _read_scales(scales).reshape(grid_shape)
        zero_grid = zero_points.read_rows().float().reshape(grid_shape) if zero_points else None
        chunk_rows = max(1, _CHUNK_ELEMENTS // max(1, values[:1].numel()))
        for chunk, part in zip(groups.split(chunk_rows), indices.split(chunk_rows), strict=True):
            if zero_grid is not None:
                chunk.sub_(expand_grid(zero_grid, part))
            chunk.mul_(expand_grid(grid, part))
        return values

    return LazyTensor(codes.label, codes.shape, torch.float32, read_rows)


def unpack_rows(packed: Tensor, bits: int) -> Tensor:
    """Return the uint8 codes of each last-axis bit stream, least significant bit first."""
    data = packed.contiguous().flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
    data = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits))
    codes = unpack_bits(data.flatten(), bits, data.numel() * 8 // bits)
    return codes.view(*data.shape[:-1], data.shape[-1] * 8 // bits)


def decode_e2m1(packed: Tensor) -> Tensor:
    """Return the FP4 values of bytes that each hold two, the low nibble first."""
    codebook = FOUR_BIT_FLOATS["mxfp4"].codebook
    assert codebook
    magnitudes = torch.tensor([level for level in codebook.levels if level >= 0])
    levels, byte_values = torch.cat([magnitudes, -magnitudes]), torch.arange(256)
    pairs = torch.stack([levels[byte_values & 15], levels[byte_values >> 4]], dim=1)
    return torch.nn.functional.embedding(packed.int(), pairs).flatten(-2)


def _read_scales(scales: LazyTensor) -> Tensor:
    grid = scales.read_rows().float()
    return (grid - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else grid


def _read_group_indices(group_indices: LazyTensor, group_count: int) -> Tensor:
    indices = group_indices.read_rows().long()
    if indices.min() < 0 or indices.max() >= group_count:
        raise MenobitError(f"{group_indices.label} has a group outside 0 to {group_count - 1}.")
    return indices


def _get_grid_shape(codes: LazyTensor, scales: LazyTensor) -> Shape:
    return scales.shape + (1,) * (len(codes.shape) - len(scales.shape))


def _infer_tile(codes: LazyTensor, scales: LazyTensor, block_shapes: Collection[Shape]) -> Shape:
    """Return the shape of the weights that share a scale. Edge tiles may be partial."""
    shape, grid = codes.shape, _get_grid_shape(codes, scales)
    unblocked = tuple(size if n == 1 else 1 for size, n in zip(shape, grid, strict=False))
    is_scale_dtype = scales.dtype.is_floating_point or scales.dtype == torch.uint8
    for tiles in ({unblocked}, {(*unblocked[:-2], *block) for block in block_shapes}):
        same_rank = (tile for tile in tiles if len(shape) == len(tile) > 0)
        matches = [t for t in same_rank if grid == tuple(map(ceil_div, shape, t, strict=True))]
        if len(matches) == 1 and is_scale_dtype:
            return matches[0]
    raise MenobitError(
        f"{scales.label}, {scales.dtype} of shape {scales.shape}, cannot be the scales of "
        f"weights of shape {shape} with the block sizes in config.json."
    )


def parse_block_shapes(blocks: Collection[Collection[int] | None]) -> set[Shape]:
    shapes = {tuple(map(int, block)) for block in blocks if block}
    if any(len(shape) != 2 or min(shape) < 1 for shape in shapes):
        raise ValueError(f"scale block sizes must be positive pairs: {sorted(shapes)}")
    return shapes


def pop_companion(tensors: dict[str, LazyTensor], key: str, codes: LazyTensor) -> LazyTensor:
    """Remove and return a tensor without which `codes` cannot be decoded."""
    if key not in tensors:
        raise MenobitError(f"{codes.label} is quantized, and cannot be decoded without {key}.")
    return tensors.pop(key)
