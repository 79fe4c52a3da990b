"""A `Layout` as Triton compile-time constants, which kernels take as the argument `m`."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from menobit.formats import Codebook
from menobit.formats.layout import BAND_ROWS, CHUNK_COLUMNS, Layout, has_float_codes
from menobit.formats.trellis import HISTORY_MULTIPLIER, STATE_MULTIPLIER, Trellis

DTYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e8m0fnu: tl.uint8,
    torch.int8: tl.int8,
}


def get_byte_dtype(codebook: Codebook) -> torch.dtype | None:
    """Return the one-byte dtype whose values are the codebook's levels, if there is one."""
    if codebook.is_uniform:
        return torch.int8 if codebook.bits == 8 and codebook.levels[0] < 0 else None
    return {3: torch.float8_e4m3fn, 2: torch.float8_e5m2}.get(codebook.mantissa_bits or 0)


class LayoutConstants(NamedTuple):
    rows: int
    columns: int
    padded_rows: int
    padded_columns: int
    index_dtype: Any  # wide enough to index every bit of the matrix
    bits: int
    unit_columns: int  # the fewest columns whose codes fill 32-bit words exactly
    float_dtype: Any  # of the codes, if they are floats
    min_level: int | None  # if the levels are consecutive integers
    tile_rows: int
    group_size: int
    superblock_size: int
    is_banded: bool
    has_offset: bool  # a float offset or a zero point
    scale_dtype: Any
    sub_bits: int
    min_sub_scale: int
    outlier_count: int
    codes: int  # this and the following fields that may be None are byte offsets of sections
    scales: int | None = None
    offsets: int | None = None
    zero_points: int | None = None
    sub_scales: int | None = None
    sub_offsets: int | None = None
    tensor_scale: int | None = None
    outlier_indices: int | None = None
    outliers: int | None = None
    history_length: int = 0  # this and the remaining fields describe a `Trellis`
    index_bits: int = 0
    multiplier: int = 0
    history_multiplier: int = HISTORY_MULTIPLIER
    state_multiplier: int = STATE_MULTIPLIER

    @classmethod
    def from_layout(cls, layout: Layout) -> LayoutConstants:
        format, codebook, sections = layout.format, layout.format.codebook, layout.sections
        tile_rows, group_size = format.get_tile_shape((layout.rows, layout.columns))
        bits, dtype = sections["codes"].bits, get_byte_dtype(codebook) if codebook else format.dtype
        trellis = codebook if isinstance(codebook, Trellis) else None
        return cls(
            rows=layout.rows,
            columns=layout.columns,
            padded_rows=layout.band_count * BAND_ROWS,
            padded_columns=layout.chunk_count * CHUNK_COLUMNS,
            index_dtype=tl.int32 if 8 * layout.nbytes < 2**31 else tl.int64,
            bits=bits,
            unit_columns=CHUNK_COLUMNS if 32 % bits else 32 // bits,
            float_dtype=DTYPES[dtype] if dtype and has_float_codes(format) else None,
            min_level=int(codebook.levels[0]) if codebook and codebook.is_uniform else None,
            tile_rows=tile_rows,
            group_size=group_size if codebook else layout.columns,
            superblock_size=format.superblock_size if format.sub_scales else group_size,
            is_banded=format.tile_rows == 1,
            has_offset=format.offset is not None,
            scale_dtype=DTYPES[format.dtype],
            sub_bits=format.sub_scales.codebook.bits if format.sub_scales else 0,
            min_sub_scale=layout.get_field_minimum("sub_scales"),
            outlier_count=format.outlier_count,
            history_length=trellis.history_length if trellis else 0,
            index_bits=trellis.index_bits if trellis else 0,
            multiplier=trellis.multiplier if trellis else 0,
            **{name: section.start for name, section in sections.items() if name in cls._fields},
        )
