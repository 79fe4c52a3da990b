"""The byte layout of a quantized matrix, which checkpoints, packed layers and kernels all share.

docs/checkpoint.md specifies it. Any change breaks stored files.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.formats.bitpacking import pack_bits, unpack_bits
from menobit.formats.format import Format
from menobit.formats.input_transform import InputTransform
from menobit.formats.quantized import QuantizedMatrix
from menobit.sizes import ceil_div

BAND_ROWS = 16  # interleaved rows: each SIMD lane is one row, so no horizontal sum is needed
QUAD_COLUMNS = 4  # columns in a 32-bit lane, which one dot-product instruction multiplies
CHUNK_COLUMNS = 32  # columns whose codes fill complete 32-bit words at any bit width
CACHE_LINE_BYTES = 64

_CHUNK_QUADS = CHUNK_COLUMNS // QUAD_COLUMNS
_PER_TILE_SECTIONS = ("scales", "offsets", "zero_points", "sub_scales", "sub_offsets")


class Section(NamedTuple):
    start: int  # in bytes
    shape: tuple[int, ...]  # without padding
    dtype_or_bits: torch.dtype | int  # an int is the width of an unsigned bit field

    @property
    def bits(self) -> int:
        element = self.dtype_or_bits
        return element if isinstance(element, int) else 8 * element.itemsize


@dataclass(frozen=True)
class Layout:
    format: Format
    shape: tuple[int, ...]  # [outputs, input channels, *kernel size]
    has_channel_scales: bool = False
    has_signs: bool = False
    has_input_range: bool = False  # for static activation quantization

    @property
    def rows(self) -> int:
        return self.shape[0]

    @cached_property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def band_count(self) -> int:
        return ceil_div(self.rows, BAND_ROWS)

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.columns, CHUNK_COLUMNS)

    @property
    def has_transform(self) -> bool:
        """Whether the codes are under an `InputTransform`, either the layer's or the format's."""
        return self.has_channel_scales or self.has_signs or self.format.has_own_rotation

    @property
    def channels(self) -> int:
        """The transform's size. A format's own rotation also spans a convolution's kernel."""
        return self.columns if self.format.has_own_rotation else self.shape[1]

    @property
    def channel_scale_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.format.has_own_rotation else torch.float16

    @cached_property
    def nbytes(self) -> int:
        code_count = self.band_count * BAND_ROWS * self.chunk_count * CHUNK_COLUMNS
        return self.sections["codes"].start + code_count * self.sections["codes"].bits // 8

    @cached_property
    def sections(self) -> dict[str, Section]:
        """Codes come last, so that a wide load at the end of another section stays in bounds."""
        format, sub_scales = self.format, self.format.sub_scales
        matrix_shape, channels = (self.rows, self.columns), (self.channels,)
        tiles = tuple(map(ceil_div, matrix_shape, format.get_tile_shape(matrix_shape), strict=True))
        scales = (self.rows, self.columns // format.superblock_size) if sub_scales else tiles
        code_bits = format.codebook.bits if format.codebook else 0
        sub_scale_bits = sub_scales.codebook.bits if sub_scales else 0
        assert not (format.has_own_rotation and (self.has_channel_scales or self.has_signs))
        has_scales = self.has_channel_scales or format.has_own_rotation
        candidates: dict[str, tuple[object, tuple[int, ...], torch.dtype | int]] = {
            "input_range": (self.has_input_range, (2,), torch.float32),
            "channel_scales": (has_scales, channels, self.channel_scale_dtype),
            "signs": (self.has_signs or format.has_own_rotation, channels, 1),
            "centre": (format.is_centred, channels, torch.bfloat16),
            "outlier_indices": (format.outlier_count, (format.outlier_count,), torch.uint32),
            "outliers": (format.outlier_count, (format.outlier_count,), torch.float16),
            "tensor_scale": (format.has_tensor_scale, (), torch.float32),
            "scales": (format.codebook, scales, format.dtype),
            "offsets": (format.offset == "float", scales, format.dtype),
            "zero_points": (format.offset == "zero point", tiles, code_bits),
            "sub_scales": (sub_scales, tiles, sub_scale_bits),
            "sub_offsets": (sub_scales and format.offset, tiles, sub_scale_bits),
            "codes": (True, matrix_shape, code_bits or format.dtype),
        }
        sections, end = {}, 0
        for name, (is_present, shape, element) in candidates.items():
            if is_present:
                start = end + -end % (CACHE_LINE_BYTES if name == "codes" else 4)
                sections[name] = Section(start, shape, element)
                end = start + ceil_div(self._count_elements(name, shape) * sections[name].bits, 8)
        return sections

    def pack(
        self, matrix: QuantizedMatrix, transform: InputTransform, input_range: Tensor | None = None
    ) -> Tensor:
        transform = matrix.transform if self.format.has_own_rotation else transform
        signs = None if transform.signs is None else transform.signs < 0
        tensors: dict[str, Any] = vars(matrix) | {"input_range": input_range}
        tensors.update(channel_scales=transform.scales, signs=signs)
        data = allocate_aligned(self.nbytes).zero_()
        for name, (start, _, element) in self.sections.items():
            values = tensors[name].cpu()
            if name == "codes":
                values = _pack_codes(values, self.format)
            else:
                values = _to_bands(values) if self._is_banded(name) else values.flatten()
                if isinstance(element, int):
                    unsigned = values.int() - self.get_field_minimum(name)
                    values = pack_bits(unsigned.to(torch.uint8), element)
                else:
                    values = values.to(element).contiguous().view(torch.uint8)
            data[start : start + len(values)] = values
        return data

    def read_section(self, data: Tensor, name: str) -> Tensor | None:
        """Return a section with the shape and dtype of its `QuantizedMatrix` field."""
        if name not in self.sections:
            return None
        section = start, shape, element = self.sections[name]
        if name == "codes":
            return _unpack_codes(data[start:], self.format, self.band_count)[: shape[0], : shape[1]]
        count = self._count_elements(name, shape)
        raw = data[start : start + ceil_div(count * section.bits, 8)]
        values = unpack_bits(raw, element, count) if isinstance(element, int) else raw.view(element)
        if name in ("sub_scales", "sub_offsets"):
            values = (values.int() + self.get_field_minimum(name)).to(torch.int8)
        if self._is_banded(name):
            return _from_bands(values, self.band_count)[: shape[0]]
        return values.view(shape)

    def read_matrix(self, data: Tensor) -> QuantizedMatrix:
        names = self.sections.keys() - {"channel_scales", "signs", "input_range"}
        fields: dict[str, Any] = {name: self.read_section(data, name) for name in names}
        if "outlier_indices" in fields:
            fields["outlier_indices"] = fields["outlier_indices"].long()
        if self.format.has_own_rotation:
            transform = self.read_code_transform(data)
            fields.update(channel_scales=transform.scales, signs=transform.signs)
        return QuantizedMatrix(self.format, **fields)

    def read_transform(self, data: Tensor) -> InputTransform:
        """Return the layer's transform, which still applies after `read_matrix().dequantize()`."""
        return InputTransform() if self.format.has_own_rotation else self.read_code_transform(data)

    def read_code_transform(self, data: Tensor) -> InputTransform:
        """Return the transform that the codes are under, either the layer's or the format's."""
        is_negative = self.read_section(data, "signs")
        signs = None if is_negative is None else 1 - 2 * is_negative.to(torch.int8)
        return InputTransform(self.read_section(data, "channel_scales"), signs)

    def get_field_minimum(self, name: str) -> int:
        """Return the integer that an all-zero bit field of section `name` represents."""
        sub_scales = self.format.sub_scales
        return int(sub_scales.codebook.levels[0]) if sub_scales and name.startswith("sub_") else 0

    def _is_banded(self, name: str) -> bool:
        return name in _PER_TILE_SECTIONS and self.format.tile_rows == 1

    def _count_elements(self, name: str, shape: tuple[int, ...]) -> int:
        return self.band_count * BAND_ROWS * shape[1] if self._is_banded(name) else math.prod(shape)


def allocate_aligned(nbytes: int) -> Tensor:
    """Allocate on a cache line, since split loads are slow. NumPy also requests huge pages."""
    memory = np.empty(nbytes + CACHE_LINE_BYTES, np.uint8)
    with torch.inference_mode(False):
        return torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:nbytes])


def has_float_codes(format: Format) -> bool:
    """Whether the codes are floats of 8 to 32 bits, stored by column instead of in quads."""
    return format.codebook is None or (format.codebook.bits == 8 and not format.codebook.is_uniform)


def _to_bands(values: Tensor) -> Tensor:
    """Convert `[rows, n]` to a flattened `[bands, n, BAND_ROWS]`."""
    padding = values.new_zeros(-len(values) % BAND_ROWS, values.shape[1], dtype=torch.int32)
    padded = torch.cat([values, padding.to(values.dtype)]) if len(padding) else values
    return padded.unflatten(0, (-1, BAND_ROWS)).transpose(1, 2).flatten()


def _from_bands(values: Tensor, band_count: int) -> Tensor:
    return values.view(band_count, -1, BAND_ROWS).transpose(1, 2).flatten(0, 1)


def _pack_codes(codes: Tensor, format: Format) -> Tensor:
    codebook, padding = format.codebook, (0, -codes.shape[1] % CHUNK_COLUMNS)
    if codebook is None:
        return _to_bands(pad(codes, padding)).view(torch.uint8)
    if has_float_codes(format):
        patterns = torch.arange(len(codebook.levels)) - len(codebook.levels) // 2
        patterns = (patterns.abs() + 128 * (patterns < 0)).to(torch.uint8)
        floats = patterns.index_select(0, codes.flatten().int()).view_as(codes)
        return _to_bands(pad(floats, padding))
    # One int32 operation shifts four codes, since each code stays within its byte.
    quads = pad(codes, padding).contiguous().view(torch.int32).unflatten(1, (-1, _CHUNK_QUADS))
    words = quads.new_zeros(*quads.shape[:2], codebook.bits)
    for quad in range(_CHUNK_QUADS):
        for field in get_bit_fields(quad, codebook.bits):
            bits = quads[..., quad] >> field.code_shift & field.mask
            words[..., field.word] |= bits << field.shift
    return _to_bands(words.flatten(1)).view(torch.uint8)


def _unpack_codes(data: Tensor, format: Format, band_count: int) -> Tensor:
    if (codebook := format.codebook) is None:
        return _from_bands(data.view(format.dtype), band_count)
    if has_float_codes(format):
        patterns, zero_index = _from_bands(data, band_count), len(codebook.levels) // 2
        return torch.where(patterns < 128, zero_index + patterns, zero_index + 128 - patterns)
    words = _from_bands(data.view(torch.int32), band_count).unflatten(1, (-1, codebook.bits))
    quads = words.new_zeros(*words.shape[:2], _CHUNK_QUADS)
    for quad in range(_CHUNK_QUADS):
        for field in get_bit_fields(quad, codebook.bits):
            bits = words[..., field.word] >> field.shift & field.mask
            quads[..., quad] |= bits << field.code_shift
    return quads.flatten(1).view(torch.uint8)


class BitField(NamedTuple):
    """`bits` bits of a quad's codes: at `shift` in each byte of `word`, `code_shift` in a code."""

    word: int
    shift: int
    code_shift: int
    bits: int

    @property
    def mask(self) -> int:
        return ((0x01010101 * (2**self.bits - 1) + 2**31) % 2**32) - 2**31


def get_bit_fields(quad: int, bits: int) -> list[BitField]:
    """Locate a chunk's quad number `quad`. Quads are contiguous, so some straddle two words."""
    word, shift = divmod(quad * bits, 8)
    low_bits = min(bits, 8 - shift)
    high_fields = [BitField(word + 1, 0, low_bits, bits - low_bits)] if low_bits < bits else []
    return [BitField(word, shift, 0, low_bits), *high_fields]
