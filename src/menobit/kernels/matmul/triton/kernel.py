"""The Triton matmul, for every format, operand dtype and token count.

Tensor cores multiply the levels, which 16-bit floats can represent, and each group's sums are
scaled in float32. No weight is materialized in a dtype where it could overflow or underflow.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from menobit.kernels.matmul.triton import weights


class Tiling(NamedTuple):
    operand: Any  # the tensor cores' input dtype
    rows: int
    tokens: int
    width: int  # columns in one dot product; they share their scales unless `prescale`
    slices: int  # warps of a program that split its columns (sliced-K)
    split_columns: int  # columns per program (split-K)
    prescale: bool  # scale each weight before the dot product
    input_group_size: int  # columns that share an input scale
    stages: int  # of the load pipeline
    warp_count: int


@triton.jit
def _dot(left, right, sums=None):
    dtype: tl.constexpr = tl.int32 if left.dtype == tl.int8 else tl.float32
    return tl.dot(left, right, sums, "tf32x3", out_dtype=dtype)


@triton.jit
def _permute_columns(tile):
    """Permute the columns, which leaves the sum unchanged, so each word goes to one thread."""
    slices: tl.constexpr = tile.shape[0]
    pairs: tl.constexpr = 2 if tile.shape[2] == 16 else 4
    parts = tile.reshape(slices, tile.shape[1], tile.shape[2] // (8 * pairs), 4, pairs, 2)
    return parts.permute(0, 1, 2, 4, 3, 5).reshape(tile.shape)


@triton.jit
def _load_inputs(inputs, token, column, tokens, m: tl.constexpr):
    mask = (token < tokens) & (column < m.columns)
    return tl.load(inputs + token.to(tl.int64) * m.columns + column, mask, 0.0)


@triton.jit
def _load_input_scales(scales, token, column, tokens, m: tl.constexpr, t: tl.constexpr):
    values = 1.0
    if scales is not None:
        group = tl.minimum(column, m.columns - 1) // t.input_group_size
        values = tl.load(scales + group.to(tl.int64) * tokens + token, token < tokens, 0.0)
    return values


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bias"])
def matmul_kernel(
    data, table, inputs, scales, float_inputs, outlier_columns, bias, shifts, outputs, tokens,
    m: tl.constexpr, t: tl.constexpr,
):  # fmt: skip
    """Compute `outputs[split] = (inputs × scales) @ weights.T` over each split's columns.

    `inputs` is `[tokens, columns]`, and `outputs` is `[splits, tokens, rows]`. Split 0 adds the
    weight outliers, `bias` (`[rows]`) and `shifts` (`[tokens]`). For LLM.int8 (Dettmers et al.,
    2022), `outlier_columns` holds a count and then the columns to read from `float_inputs`.
    """
    # Concurrent programs cover 16 token tiles of the same rows, to share the L2 cache.
    row_tiles: tl.constexpr = (m.rows + t.rows - 1) // t.rows
    token_tiles, program = tl.cdiv(tokens, t.tokens), tl.program_id(0)
    token_tile, row_tile = program // row_tiles, program % row_tiles
    token_tile, row_tile = tl.swizzle2d(token_tile, row_tile, token_tiles, row_tiles, 16)
    first_row, split = row_tile.to(m.index_dtype) * t.rows, tl.program_id(1)
    token = token_tile * t.tokens + tl.arange(0, t.tokens)[None, :]
    row = weights.get_tile_rows(first_row, t.rows, m)
    scale_row = first_row if m.tile_rows % t.rows == 0 or m.tile_rows == m.rows else row

    # Hopper accumulates FP8 in low precision, so its sums also move to float32 at every step.
    is_grouped: tl.constexpr = m.group_size < m.columns or t.input_group_size < m.columns
    scale_in_loop: tl.constexpr = is_grouped or m.has_offset or t.operand.is_fp8()
    dtype: tl.constexpr = tl.int32 if t.operand == tl.int8 and not scale_in_loop else tl.float32
    first, lanes = split.to(m.index_dtype) * t.split_columns, tl.arange(0, t.width)
    sums = tl.full((t.rows, t.tokens), 0, dtype)
    if t.slices > 1:
        first += tl.arange(0, t.slices)[:, None, None] * t.width
        sums = tl.full((t.slices, t.rows, t.tokens), 0, dtype)
    for offset in tl.range(0, t.split_columns, t.slices * t.width, num_stages=t.stages):
        start = first + offset
        values = _load_inputs(inputs, token, start + lanes[:, None], tokens, m).to(t.operand)
        if t.prescale:
            levels = weights.dequantize(data, table, row, start + lanes, m)
        else:
            levels = weights.load_tile(data, table, first_row, start, m, t)
            if t.slices > 1 and t.operand.primitive_bitwidth == 16 and m.float_dtype is None:
                levels = _permute_columns(levels)
                values = _permute_columns(values.trans(0, 2, 1)).trans(0, 2, 1)
        if scale_in_loop:
            scale = _load_input_scales(scales, token, start, tokens, m, t)
            if m.has_offset and not t.prescale:
                totals = _dot(tl.full(levels.shape, 1, t.operand), values)
                sums += totals * (weights.load_offsets(data, scale_row, start, m) * scale)
            if not t.prescale:
                scale *= weights.load_scales(data, scale_row, start, m)
            sums += _dot(levels, values) * scale
        else:
            sums = _dot(levels, values, sums)
    if t.slices > 1:
        sums = tl.sum(sums, 0)
    if not scale_in_loop:
        scale = weights.load_scales(data, scale_row, 0, m)
        sums *= scale * _load_input_scales(scales, token, 0, tokens, m, t)
    sums, row = weights.restore_row_order(sums, m), first_row + tl.arange(0, t.rows)[:, None]

    if split == 0:
        batch = tl.arange(0, 16)
        if m.outlier_count:
            bounds = tl.minimum(first_row + tl.arange(0, 2) * t.rows, m.rows) * m.columns
            begin, end = weights.count_outliers_before(data, bounds, m).split()
            for entry in tl.range(begin, end, 16, num_stages=1):
                index, value = weights.load_outlier(data, entry + batch, m)
                outlier_row, column = index // m.columns, index % m.columns
                valid_row = tl.minimum(outlier_row, m.rows - 1)
                value -= weights.dequantize(data, table, valid_row, column, m)
                factors = _load_inputs(inputs, token, column[:, None], tokens, m).to(tl.float32)
                factors *= _load_input_scales(scales, token, column[:, None], tokens, m, t)
                residuals = tl.where((outlier_row == row) & (entry + batch < end), value, 0.0)
                sums = _dot(residuals, factors, sums)
        if outlier_columns is not None:
            count = tl.load(outlier_columns)
            for entry in tl.range(0, count, 16, num_stages=1):
                pointers = outlier_columns + 1 + entry + batch
                column = tl.load(pointers, entry + batch < count, m.columns).to(m.index_dtype)
                factors = _load_inputs(float_inputs, token, column[:, None], tokens, m)
                dense = weights.dequantize(data, table, row % m.rows, column[None, :], m)
                sums = _dot(dense, factors.to(tl.float32), sums)
        if bias is not None:
            sums += tl.load(bias + row, row < m.rows, 0.0).to(tl.float32)
        if shifts is not None:
            sums += tl.load(shifts + token, token < tokens, 0.0)
    pointers = outputs + (split.to(tl.int64) * tokens + token) * m.rows + row
    tl.store(pointers, sums, (token < tokens) & (row < m.rows))
