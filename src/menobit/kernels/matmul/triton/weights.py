"""Triton functions that read weights from a `Layout`'s bytes: weight = scale × level + offset.

`row` and `column` are tensors of any shapes that broadcast together; `column` may be out of range.
`m` is a `LayoutConstants` and `t` a `Tiling`.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _get_int_dtype(dtype):
    return tl.dtype(f"int{dtype.primitive_bitwidth}")


@triton.jit
def _get_section(data, start: tl.constexpr, dtype: tl.constexpr):
    return (data + start).to(tl.pointer_type(dtype))


@triton.jit
def _get_band_index(row, column, count: tl.constexpr, band: tl.constexpr = 16):
    return row // band * (band * count) + row % band + column * band


@triton.jit
def _locate_codes(data, dtype: tl.constexpr, row, column, count: tl.constexpr, m: tl.constexpr):
    return _get_section(data, m.codes, dtype) + _get_band_index(row, column, count)


@triton.jit
def _decode_float(pattern, stored: tl.constexpr, dtype: tl.constexpr):
    """Convert bit patterns of `stored`. FP8 uses integer operations, since older GPUs lack it."""
    if stored == tl.uint8:  # E8M0
        values = tl.maximum(pattern << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif stored == dtype or stored.primitive_bitwidth > 8:
        values = pattern.to(_get_int_dtype(stored)).to(stored, bitcast=True).to(dtype)
    else:
        shift: tl.constexpr = dtype.fp_mantissa_width - stored.fp_mantissa_width
        mask: tl.constexpr = (127 << shift) - (1 << dtype.primitive_bitwidth - 1)
        bits = pattern.to(tl.int8).to(_get_int_dtype(dtype)) << shift & mask
        values = bits.to(dtype, bitcast=True)
        values *= 2.0 ** (dtype.exponent_bias - stored.exponent_bias)
    return values


@triton.jit
def _load_field(
    data, start: tl.constexpr, bits: tl.constexpr, row, column, width: tl.constexpr, m: tl.constexpr
):
    """Load a group's entry in a section, as a 32-bit word: Triton prefetches nothing narrower."""
    group_count: tl.constexpr = (m.columns + width - 1) // width
    group = tl.minimum(column // width, group_count - 1)
    if m.is_banded:
        index = _get_band_index(row, group, group_count)
    else:
        index = tl.minimum(row, m.rows - 1) // m.tile_rows * group_count + group
    word = _get_section(data, start, tl.uint32) + index * bits // 32
    shift = (index * bits % 32).to(tl.uint32)
    field = tl.load(word) >> shift
    if 32 % bits != 0:
        field |= tl.load(word + 1) << 1 << 31 - shift
    return (field & (1 << bits) - 1).to(tl.int32)


@triton.jit
def _load_scale(data, start: tl.constexpr, sub_start: tl.constexpr, row, column, m: tl.constexpr):
    bits: tl.constexpr = m.scale_dtype.primitive_bitwidth
    stored = _load_field(data, start, bits, row, column, m.superblock_size, m)
    values = _decode_float(stored, m.scale_dtype, tl.float32)
    if sub_start is not None:
        codes = _load_field(data, sub_start, m.sub_bits, row, column, m.group_size, m)
        values *= codes + m.min_sub_scale
    return values


@triton.jit
def load_scales(data, row, column, m: tl.constexpr):
    values = 1.0
    if m.scales is not None:
        values = _load_scale(data, m.scales, m.sub_scales, row, column, m)
    if m.tensor_scale is not None:
        values *= tl.load(_get_section(data, m.tensor_scale, tl.float32))
    return values


@triton.jit
def load_offsets(data, row, column, m: tl.constexpr):
    if m.zero_points is not None:
        zero_points = _load_field(data, m.zero_points, m.bits, row, column, m.group_size, m)
        values = -zero_points * load_scales(data, row, column, m)
    else:
        values = _load_scale(data, m.offsets, m.sub_offsets, row, column, m)
    return values


@triton.jit
def _load_quads(data, row, unit, quad, m: tl.constexpr):
    """Return four codes per word, from the packing unit `unit`. `quad` adds a last axis."""
    words: tl.constexpr = m.unit_columns * m.bits // 32
    first = _locate_codes(data, tl.uint32, row, unit * words, m.padded_columns * m.bits // 32, m)
    mask = unit * m.unit_columns < m.padded_columns
    word, shift = quad * m.bits // 8, (quad * m.bits % 8).to(tl.uint32)
    low = tl.load(first, mask, 0).expand_dims(-1)
    high = low
    for index in tl.static_range(1, words):
        loaded = tl.load(first + 16 * index, mask, 0).expand_dims(-1)
        low, high = tl.where(word == index, loaded, low), tl.where(word + 1 == index, loaded, high)
    codes = low >> shift
    if words > 1:
        low_mask = (255 >> shift) * 0x01010101
        codes = codes & low_mask | high << 8 - shift & (low_mask ^ 0xFFFFFFFF)
    return codes & ((1 << m.bits) - 1) * 0x01010101


@triton.jit
def _load_quad(data, row, index, m: tl.constexpr):
    """Load one quad of a row, or zeros if `index` is outside the row."""
    bit, mask = index * m.bits, (index >= 0) & (index < m.padded_columns // 4)
    words = _locate_codes(data, tl.uint32, row, 0, m.padded_columns * m.bits // 32, m)
    shift = (bit & 7).to(tl.uint32)
    codes = tl.load(words + (bit >> 3) * 16, mask, 0) >> shift
    if 8 % m.bits != 0:
        high = tl.load(words + (bit + m.bits - 1 >> 3) * 16, mask, 0)
        low_mask = (255 >> shift) * 0x01010101
        codes = codes & low_mask | high << 8 - shift & (low_mask ^ 0xFFFFFFFF)
    return codes & ((1 << m.bits) - 1) * 0x01010101


@triton.jit
def _load_indices(data, row, index, m: tl.constexpr):
    """Return a quad's four level indices, after `Trellis.hash_quad` for a trellis."""
    quad = _load_quad(data, row, index, m)
    if m.history_length:
        history = _load_quad(data, row, index - 1, m)
        if m.history_length == 2:
            history += _load_quad(data, row, index - 2, m) << 4
        hashed = quad * m.multiplier + (history * m.history_multiplier >> 24) * m.state_multiplier
        quad = hashed >> 8 - m.index_bits & ((1 << m.index_bits) - 1) * 0x01010101
    return quad


@triton.jit
def _decode_levels(table, codes, dtype: tl.constexpr, m: tl.constexpr):
    """Integer-to-float conversion is slow, so codes go into the mantissa of a power of two."""
    if m.min_level is None:
        levels = tl.load(table + codes)
    else:
        carrier: tl.constexpr = dtype if m.bits <= dtype.fp_mantissa_width else tl.float32
        mantissa: tl.constexpr = carrier.fp_mantissa_width
        patterns = codes.to(_get_int_dtype(carrier)) | carrier.exponent_bias + mantissa << mantissa
        levels = patterns.to(carrier, bitcast=True) - ((1 << mantissa) - m.min_level)
    return levels.to(dtype)


@triton.jit
def _load_floats(data, row, column, dtype: tl.constexpr, m: tl.constexpr):
    pointers = _locate_codes(data, _get_int_dtype(m.float_dtype), row, column, m.padded_columns, m)
    return _decode_float(tl.load(pointers, column < m.padded_columns, 0), m.float_dtype, dtype)


@triton.jit
def dequantize(data, table, row, column, m: tl.constexpr):
    """Return weights in float32 from their codes, without substituting outliers."""
    if m.float_dtype is not None:
        values = _load_floats(data, row, column, tl.float32, m)
    else:
        codes = _load_indices(data, row, column // 4, m) >> (column % 4 * 8).to(tl.uint32) & 255
        values = _decode_levels(table, codes, tl.float32, m)
    if m.zero_points is not None:
        values -= _load_field(data, m.zero_points, m.bits, row, column, m.group_size, m)
    values *= load_scales(data, row, column, m)
    if m.offsets is not None:
        values += load_offsets(data, row, column, m)
    return values


@triton.jit
def get_tile_rows(first_row, height: tl.constexpr, m: tl.constexpr):
    """Return the rows of `load_tile`. Adjacent FP8 rows go 8 apart, so one thread has both."""
    index = tl.arange(0, height)[:, None]
    if m.float_dtype is not None and m.bits == 8:
        index = index // 16 * 16 + index % 8 * 2 + index // 8 % 2
    return (first_row + index) % m.padded_rows


@triton.jit
def restore_row_order(sums, m: tl.constexpr):
    if m.float_dtype is not None and m.bits == 8:
        halves = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1])
        sums = halves.permute(0, 2, 1, 3).reshape(sums.shape)
    return sums


@triton.jit
def _load_vectorized(pointers, mask):
    """With an extra axis, Triton copies 16 bytes at a time and defers the transpose."""
    return tl.load(pointers.expand_dims(-1), mask.expand_dims(-1), 0).reshape(pointers.shape)


@triton.jit
def load_tile(data, table, first_row, start, m: tl.constexpr, t: tl.constexpr):
    """Return a tile of levels for the tensor cores, loading each word once into registers.

    This needs exactly one broadcast between the load and the dot. Tests check the machine code.
    """
    row = get_tile_rows(first_row, t.rows, m)
    shape: tl.constexpr = (t.slices, t.rows, t.width) if t.slices > 1 else (t.rows, t.width)
    if m.float_dtype is not None and m.bits == 8:
        row_pair = (first_row // 2 + tl.arange(0, t.rows // 2)[:, None]) % (m.padded_rows // 2)
        column = start + tl.arange(0, t.width)
        index = _get_band_index(row_pair, column, m.padded_columns, 8)
        pointers = _get_section(data, m.codes, tl.uint16) + index
        pairs = _load_vectorized(pointers, column < m.padded_columns).expand_dims(-2)
        codes = pairs >> (tl.arange(0, 2)[:, None] * 8).to(tl.uint16)
        codes = codes.reshape(t.slices * t.rows // 16, 8, 2, t.width).permute(0, 2, 1, 3)
        levels = _decode_float(codes.reshape(shape), m.float_dtype, t.operand)
    elif m.float_dtype is not None:
        levels = _load_floats(data, row, start + tl.arange(0, t.width), t.operand, m)
    elif m.history_length:
        quads = _load_indices(data, row, start // 4 + tl.arange(0, t.width // 4), m)
        codes = quads.expand_dims(-1) >> (tl.arange(0, 4) * 8).to(tl.uint32) & 255
        levels = _decode_levels(table, codes.reshape(shape), t.operand, m)
    elif t.operand == tl.int8:
        quad = start // 4 + tl.arange(0, t.width // 4)
        pointers = _locate_codes(data, tl.uint32, row, quad, m.padded_columns // 4, m)
        quads = _load_vectorized(pointers, quad < m.padded_columns // 4)
        quads += (128 + m.min_level) * 0x01010101
        levels = ((quads ^ 0x80808080).expand_dims(-1) >> tl.arange(0, 4) * 8).reshape(shape)
    else:
        size: tl.constexpr = m.unit_columns
        unit = start // size + tl.arange(0, (t.width + size - 1) // size)
        column = tl.arange(0, (size if size < t.width else t.width) // 2) * 2
        if t.width < size:
            column += tl.expand_dims(start % size, -1)
        # Tensor cores take two adjacent columns in the halves of a register.
        quads = _load_quads(data, row, unit, column // 4, m)
        pairs = quads >> (column % 4 * 8).to(tl.uint32) & 0xFFFF
        pairs = (pairs * 0x101 if m.bits < 8 else pairs | pairs << 8) & 0x00FF00FF
        codes = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        levels = _decode_levels(table, codes.reshape(shape), t.operand, m)
    return levels.to(t.operand)


@triton.jit
def load_outlier(data, entry, m: tl.constexpr):
    """Return an outlier's flat index and value. Past the last `entry`, the index is the size."""
    clamped = tl.minimum(entry, m.outlier_count - 1)
    index = tl.load(_get_section(data, m.outlier_indices, tl.uint32) + clamped).to(m.index_dtype)
    value = tl.load(_get_section(data, m.outliers, tl.float16) + clamped).to(tl.float32)
    return tl.where(entry < m.outlier_count, index, m.rows * m.columns), value


@triton.jit
def count_outliers_before(data, index, m: tl.constexpr):
    """Run a binary search for `index` in the sorted outlier indices."""
    count, remaining = tl.zeros_like(index), m.outlier_count
    while remaining > 0:
        half = (remaining + 1) // 2
        count += tl.where(load_outlier(data, count + half - 1, m)[0] < index, half, 0)
        remaining -= half
    return count


@triton.jit(do_not_specialize_on_alignment=["rows"])
def dequantize_rows_kernel(data, table, rows, outputs, m: tl.constexpr, width: tl.constexpr):
    """Dequantize `rows` to `[len(rows), columns]`. Without FMA, it is bit-identical to torch."""
    block_count: tl.constexpr = (m.columns + width - 1) // width
    entry = (tl.program_id(0) // block_count).to(tl.int64)
    column = (tl.program_id(0) % block_count).to(m.index_dtype) * width + tl.arange(0, width)
    row = tl.load(rows + entry)
    mask = (row >= 0) & (row < m.rows)
    tl.device_assert(mask, "row index out of range for the quantized matrix")
    row = tl.where(mask, row, 0).to(m.index_dtype)
    values = dequantize(data, table, row, column, m)
    if m.outlier_count:
        index = row * m.columns + column
        outlier_index, value = load_outlier(data, count_outliers_before(data, index, m), m)
        values = tl.where(outlier_index == index, value, values)
    values = tl.where(mask, values, float("nan"))
    tl.store(outputs + entry * m.columns + column, values, column < m.columns)
