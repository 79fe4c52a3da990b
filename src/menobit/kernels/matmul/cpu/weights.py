"""Code generation for reading a packed matrix, one band of rows or a single row at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import cast

import numpy as np
import torch

from menobit.formats import ALL, Codebook, Format, layout
from menobit.formats.layout import BAND_ROWS, CHUNK_COLUMNS, QUAD_COLUMNS
from menobit.formats.trellis import Trellis
from menobit.kernels.matmul.cpu import ir_builder as ir
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.instructions import InstructionSet, SignMagnitude
from menobit.kernels.matmul.cpu.ir_builder import F32, I8, I16, I32, I64, Pointer, Program, Value

_WORD_BYTES = BAND_ROWS * QUAD_COLUMNS  # one 32-bit word for each row of a band
_CHUNK_QUADS = CHUNK_COLUMNS // QUAD_COLUMNS
_CODE_PREFETCH_BYTES, _SCALE_PREFETCH_BYTES = 8192, 1024
_E4M3_FACTOR = 256.0  # FP16's exponent bias is larger than E4M3's by 8
_INTEGER_TYPES = {1: I8, 2: I16, 4: I32}  # by size in bytes


@dataclass(frozen=True)
class ByteLevels:
    """A codebook's levels as `unit` × (an unsigned byte + `offset`), for integer dot products."""

    table: tuple[int, ...] | None  # from code to byte; None for the identity
    max_byte: int
    offset: int
    unit: float = 1.0
    is_exact: bool = True


@cache
def get_byte_levels(codebook: Codebook) -> ByteLevels:
    if codebook.is_uniform:
        return ByteLevels(None, 2**codebook.bits - 1, int(codebook.levels[0]))
    if isinstance(codebook, Trellis):  # `WeightReader` decodes it to 8-bit uniform codes
        return ByteLevels(None, 255, -128)
    levels = np.array(codebook.levels)
    if (levels == levels.round()).all() or codebook.mantissa_bits:
        unit = codebook.min_positive if codebook.mantissa_bits else 1.0
    else:
        units = abs(levels).max() / np.arange(100, 127, 1 / 16)[:, None]
        unit = units[np.square((levels / units).round() * units - levels).sum(1).argmin()].item()
    integers = (levels / unit).round().astype(int)
    table, is_exact = (integers - integers[0]).tolist(), bool((integers * unit == levels).all())
    padded_table = (*table, *[0] * (16 - len(table)))
    return ByteLevels(padded_table, table[-1], int(integers[0]), unit, is_exact)


def has_slow_lookup(format: Format, instructions: InstructionSet) -> bool:
    """Whether `format` is a trellis whose levels take a tree of byte shuffles and blends."""
    if not isinstance(trellis := format.codebook, Trellis) or instructions.has_vbmi:
        return False
    return bool(instructions.shuffle_intrinsic) and len(trellis.levels) > instructions.table_bytes


def _hash_quads(trellis: Trellis, quads: Iterator[Value], history: list[Value]) -> Iterator[Value]:
    for quad in quads:
        yield trellis.hash_quad(quad, *history)
        history = [quad, *history[:-1]]


def _permute(table: Value, indices: Value) -> Value:
    """Return `table[indices]`, in the form that LLVM compiles to one instruction per register."""
    parts, lanes = (indices & table.lanes - 1).split(indices.lanes // table.lanes), table.lanes
    return ir.concatenate([ir.stack([table[part[i]] for i in range(lanes)]) for part in parts])


def _fp8_to_half(patterns: Value, mantissa_bits: int | None) -> Value:
    wide = patterns.to(I16, signed=True)
    return wide << 7 & ~0x4000 if mantissa_bits == 3 else wide << 8


def _to_float32(patterns: Value, dtype: torch.dtype, instructions: InstructionSet) -> Value:
    match dtype:
        case torch.float16:
            return instructions.half_to_float(patterns)
        case torch.bfloat16:
            return (patterns.to(I32) << 16).view(F32)
        case torch.float8_e4m3fn:
            return instructions.half_to_float(_fp8_to_half(patterns, 3)) * _E4M3_FACTOR
        case torch.float8_e8m0fnu:  # 2⁻¹²⁷ is subnormal in float32
            return (patterns.to(I32) << 23).maximum(1 << 22).view(F32)
    return patterns.view(F32)


def load_floats(
    pointer: Pointer, dtype: torch.dtype, lanes: int, instructions: InstructionSet
) -> Value:
    return _to_float32(pointer.load(_INTEGER_TYPES[dtype.itemsize], lanes), dtype, instructions)


class WeightReader:
    """Reads `lanes` rows (a band, or one) from `row` on. A weight is level × scale + offset."""

    def __init__(
        self,
        program: Program,
        format: Format,
        instructions: InstructionSet,
        row: Value,
        lanes: int,
        prefetches: bool = False,
    ) -> None:
        self._program, self._format, self._instructions = program, format, instructions
        self.row, self._lanes, self._codebook = row, lanes, format.codebook
        self._bits = format.codebook.bits if format.codebook else 8 * format.dtype.itemsize
        self._is_float = layout.has_float_codes(format)
        self._prefetches = prefetches
        self._is_trellis = isinstance(format.codebook, Trellis)
        band_bytes = program.get_int(Job.PADDED_COLUMNS) * (BAND_ROWS * self._bits // 8)
        lane_bytes = self._bits // 8 if self._is_float else QUAD_COLUMNS
        offset = row // BAND_ROWS * band_bytes + row % BAND_ROWS * lane_bytes
        self._codes = self._get_section(Job.CODES) + offset

    def iterate_quads(self, column: Value, first: int, count: int) -> Iterator[Value]:
        """Yield four codes per lane, from quad `first` of the chunk at `column` on."""
        quads = (self._load_quad(column, index) for index in range(first, first + count))
        if not isinstance(trellis := self._codebook, Trellis):
            return quads
        history = [self._load_quad(column, first - 1 - i) for i in range(trellis.history_length)]
        hashes = _hash_quads(trellis, quads, history)
        if has_slow_lookup(self._format, self._instructions):
            hashes = self._buffer_vectors(hashes, count)  # or the two stages' constants spill
        return map(self._look_up_hashes, hashes)

    def load_row_chunk(self, column: Value) -> Value:
        """Return the codes of a single row's chunk at `column`, one per lane."""
        if self._is_float:
            return ir.concatenate([self.load_codes(column + i) for i in range(CHUNK_COLUMNS)])

        def load_quads(delay: int) -> Value:
            return ir.concatenate([self._load_quad(column, i - delay) for i in range(_CHUNK_QUADS)])

        quads = self._decode_trellis(load_quads) if self._is_trellis else load_quads(0)
        return quads.view(I8).to(I32)

    def iterate_byte_levels(self, column: Value, first: int, count: int) -> Iterator[Value]:
        """As `iterate_quads`, with each code mapped through `ByteLevels.table`."""
        assert self._codebook
        table = get_byte_levels(self._codebook).table
        for index, quad in enumerate(self.iterate_quads(column, first, count), first):
            if index % _CHUNK_QUADS == 0:
                self._prefetch_codes(column + index * QUAD_COLUMNS, CHUNK_COLUMNS)
            yield self._look_up_bytes(table, quad) if table else quad

    def iterate_levels(self, column: Value) -> Iterator[Value]:
        """Yield the float32 levels of each column of the chunk at `column`."""
        if self._is_float:
            for start in range(0, CHUNK_COLUMNS, QUAD_COLUMNS):
                yield from self.load_levels(column + start, QUAD_COLUMNS)
            return
        self._prefetch_codes(column, CHUNK_COLUMNS)
        for quad in self.iterate_quads(column, 0, _CHUNK_QUADS):
            yield from (self.decode_levels(quad >> shift & 255) for shift in range(0, 32, 8))

    def load_levels(self, start: Value, count: int) -> list[Value]:
        self._prefetch_codes(start, count)
        if self._is_float and count % 2 == 0:  # two FP16 columns fill a register
            pairs = [self.load_codes(start + index, 2) for index in range(0, count, 2)]
            return [part for pair in pairs for part in self.decode_levels(pair).split(2)]
        return [self.decode_levels(self.load_codes(start + index)) for index in range(count)]

    def load_codes(self, column: Value, count: int = 1) -> Value:
        """Return one code per lane, or the bit patterns of `count` float columns."""
        if self._is_float:
            size = self._bits // 8
            pointer = self._codes + column * (BAND_ROWS * size)
            return pointer.load(_INTEGER_TYPES[size], self._lanes * count)
        quad, byte_shift = column // QUAD_COLUMNS, (column % QUAD_COLUMNS * 8).to(I32)
        if self._is_trellis:
            codes = self._decode_trellis(lambda delay: self._load_dynamic_quad(quad - delay))
            return codes >> byte_shift & 255
        low, high, shift = self._load_words(quad)
        codes = low >> byte_shift + shift
        if 8 % self._bits:
            codes = ((low >> byte_shift & 255) | high >> byte_shift << 8) >> shift
        return codes & 2**self._bits - 1

    def decode_levels(self, codes: Value) -> Value:
        """Convert codes to float32 levels. For E4M3, `load_scales` supplies `_E4M3_FACTOR`."""
        if (codebook := self._codebook) is None:
            return _to_float32(codes, self._format.dtype, self._instructions)
        if self._is_float:
            return self._instructions.half_to_float(_fp8_to_half(codes, codebook.mantissa_bits))
        if not (levels := get_byte_levels(codebook)).table:
            return (codes + levels.offset).to(F32)
        table = self._program.constant(F32, (*codebook.levels, *[0] * (16 - len(codebook.levels))))
        halves = table.split(1 if self._instructions.vector_bytes >= 64 else 2)
        return _permute(halves[0], codes).where(codes < 8, _permute(halves[-1], codes))

    def load_scales(self, column: Value) -> tuple[Value, Value | None, Value | None]:
        """Return the scale, offset and zero point at `column`."""
        format, count = self._format, self._program.get_int(Job.GROUPS_PER_ROW)
        if format.codebook is None:
            return self._program.constant(F32, 1, self._lanes), None, None
        size = format.group_size
        group = column * 0 if size == ALL else (column // size).minimum(count - 1)

        def load_parameter(floats: Job, multipliers: Job) -> Value:
            if not format.sub_scales:
                return self._load_group_floats(floats, group, count)
            ratio, codebook = format.superblock_size // size, format.sub_scales.codebook
            codes = self._load_fields(multipliers, group, count, codebook.bits)
            units = self._load_group_floats(floats, group // ratio, count // ratio)
            return units * (codes + int(codebook.levels[0])).to(F32)

        scale, offset, zero_point = load_parameter(Job.SCALES, Job.SUB_SCALES), None, None
        if format.has_tensor_scale:
            scale *= self._get_section(Job.TENSOR_SCALE).load(F32)
        if self._is_float and format.codebook.mantissa_bits == 3:
            scale *= _E4M3_FACTOR
        if format.offset == "float":
            offset = load_parameter(Job.OFFSETS, Job.SUB_OFFSETS)
        if format.offset == "zero point":
            zero_point = self._load_fields(Job.ZERO_POINTS, group, count, self._bits).to(F32)
        return scale, offset, zero_point

    def apply_scales(self, levels: Value, column: Value) -> Value:
        """Use the same operations as dequantization in torch, for bit-identical results."""
        parts = self.load_scales(column)
        scale, offset, zero = (part and (part[0] if part.lanes == 1 else part) for part in parts)
        values = (levels - zero if zero else levels) * scale
        return values + offset if offset else values

    def dequantize(self, column: Value) -> Value:
        return self.apply_scales(self.decode_levels(self.load_codes(column)), column)

    def loop_outliers(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yield the lane, column and value of each outlier in these rows, by binary search."""
        program, indices = self._program, self._get_section(Job.OUTLIER_INDICES)
        columns, count = program.get_int(Job.COLUMNS), program.get_int(Job.OUTLIER_COUNT)

        def load_index(entry: Value) -> Value:
            return (indices + 4 * entry).load(I32).to(I64) - self.row * columns

        def is_in_rows(entry: Value) -> Value:
            index = load_index(entry)
            return (entry < count) & (index >= 0) & (index < self._lanes * columns)

        low, high = ir.Variable(count * 0), ir.Variable(count)
        for _ in program.loop_while(lambda: low.value < high.value):
            middle = (low.value + high.value) // 2
            is_before = load_index(middle) < 0
            low.value = (middle + 1).where(is_before, low.value)
            high.value = high.value.where(is_before, middle)
        for _ in program.loop_while(lambda: is_in_rows(low.value)):
            index, half = load_index(low.value), self._get_section(Job.OUTLIERS) + 2 * low.value
            value = self._instructions.half_to_float(half.load(I16))
            yield index // columns, index % columns, value
            low.value += 1

    def _decode_trellis(self, load_quad: Callable[[int], Value]) -> Value:
        """`load_quad(delay)` returns the codes that precede those to decode by `delay` quads."""
        trellis = cast(Trellis, self._codebook)
        quads = map(load_quad, range(trellis.history_length + 1))
        return self._look_up_hashes(trellis.hash_quad(*quads))

    def _look_up_hashes(self, hashed: Value) -> Value:
        """Return a trellis's level plus 128 for each byte of `hashed`."""
        trellis = cast(Trellis, self._codebook)
        levels = [int(level) for level in trellis.levels]
        if not has_slow_lookup(self._format, self._instructions):
            indices = trellis.extract_level_indices(hashed)
            return self._look_up([level + 128 for level in levels], indices).view(I32)
        # The levels are symmetric, so the complement of a hash byte selects the negated level.
        # That halves the table. Negation is the complement plus 1, which an unused low bit absorbs.
        hashes = hashed.view(I8)
        signs = hashes | 1
        folded = abs(signs) if trellis.index_bits < 8 else hashes ^ hashes.shift_arithmetic(7)
        indices = trellis.extract_level_indices(folded.view(I32))
        return SignMagnitude(self._look_up(levels[: len(levels) // 2 - 1 : -1], indices), signs)

    def _look_up_bytes(self, table: Sequence[int], codes: Value) -> Value:
        if max(table) < 128 or not self._instructions.accumulator.prefers_sign_magnitude:
            return self._look_up(table, codes).view(I32)
        magnitudes = self._look_up([abs(byte - 128) for byte in table], codes)
        return SignMagnitude(magnitudes, self._look_up([byte | 1 for byte in table], codes))

    def _buffer_vectors(self, vectors: Iterator[Value], count: int) -> Iterator[Value]:
        """Compute all `count` vectors, and store them in memory, before the first is yielded."""
        scratch = self._program.allocate_scratch(count * _WORD_BYTES)
        slots = [scratch + index * _WORD_BYTES for index in range(count)]
        for slot, vector in zip(slots, vectors, strict=True):
            slot.store(vector)
            self._program.emit_barrier()
        return (slot.load(I32, self._lanes) for slot in slots)

    def _look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self._instructions.look_up(self._program.constant(I8, table), indices.view(I8))

    def _prefetch_codes(self, column: Value, count: int) -> None:
        """Prefetch the codes `_CODE_PREFETCH_BYTES` ahead of `count` columns."""
        column_bytes = BAND_ROWS * self._bits // 8
        ahead = self._codes + column * column_bytes + _CODE_PREFETCH_BYTES
        for offset in range(0, count * column_bytes, _WORD_BYTES) if self._prefetches else ():
            (ahead + offset).prefetch()

    def _load_quad(self, column: Value, index: int) -> Value:
        """Return four codes per lane from the chunk at `column`, or the previous if `index` < 0."""
        if index < 0:
            previous = column.maximum(CHUNK_COLUMNS) - CHUNK_COLUMNS
            quad = self._load_quad(previous, index + _CHUNK_QUADS)
            return quad.where((column > 0).splat(self._lanes), 0)
        # An `index` past this chunk is valid, since chunks are contiguous.
        chunk = self._codes + column // CHUNK_COLUMNS * (self._bits * _WORD_BYTES)
        parts = []
        for field in layout.get_bit_fields(index, self._bits):
            word = (chunk + field.word * _WORD_BYTES).load(I32, self._lanes)
            parts.append((word >> field.shift & field.mask) << field.code_shift)
        return reduce(or_, parts)

    def _load_dynamic_quad(self, index: Value) -> Value:
        """As `_load_quad`, for a run-time `index` in the row. A negative `index` gives zeros."""
        low, high, shift = self._load_words(index.maximum(0))
        codes, mask = low >> shift, layout.BitField(0, 0, 0, self._bits).mask
        if 8 % self._bits:
            low_mask = (self._program.constant(I32, 255) >> shift) * 0x01010101
            codes = codes & low_mask | high << (shift ^ 7) + 1 & ~low_mask
        return (codes & mask).where((index >= 0).splat(self._lanes), 0)

    def _load_words(self, quad: Value) -> tuple[Value, Value, Value]:
        """Return the words with the first and last bits of a quad's codes, and the first shift."""
        first_bit = quad * self._bits
        low, high = (
            (self._codes + bit // 8 * _WORD_BYTES).load(I32, self._lanes)
            for bit in (first_bit, first_bit + self._bits - 1)
        )
        return low, high, (first_bit % 8).to(I32)

    def _get_section(self, section: Job) -> Pointer:
        return self._program.get_pointer(Job.DATA) + self._program.get_int(section)

    def _locate_group(self, group: Value, group_count: Value) -> list[Value]:
        """Return each lane's index in a section; only the first if the rest follow or share it."""
        if (height := self._format.tile_rows) == 1:
            band, lane = self.row // BAND_ROWS, self.row % BAND_ROWS
            return [(band * group_count + group) * BAND_ROWS + lane]
        last_row = self._program.get_int(Job.ROWS) - 1
        lanes = range(self._lanes if height % BAND_ROWS else 1)
        rows = [(self.row + lane).minimum(last_row) for lane in lanes]
        return [group if height == ALL else row // height * group_count + group for row in rows]

    def _load_group_floats(self, section: Job, group: Value, group_count: Value) -> Value:
        size, indices = self._format.dtype.itemsize, self._locate_group(group, group_count)
        pointers = [self._get_section(section) + size * index for index in indices]
        if self._format.tile_rows == 1:
            if self._prefetches:
                (pointers[0] + _SCALE_PREFETCH_BYTES).prefetch()
            patterns = pointers[0].load(_INTEGER_TYPES[size], self._lanes)
        else:
            patterns = self._to_vector([pointer.load(_INTEGER_TYPES[size]) for pointer in pointers])
        return _to_float32(patterns, self._format.dtype, self._instructions)

    def _load_fields(self, section: Job, group: Value, group_count: Value, bits: int) -> Value:
        """Load densely packed unsigned fields of `bits` bits, each of which spans up to 2 bytes."""
        data, lanes = self._get_section(section), range(BAND_ROWS)
        starts = [index * bits for index in self._locate_group(group, group_count)]
        if self._format.tile_rows == 1 and self._lanes == BAND_ROWS:
            order = (min(lane * bits // 8 + i, BAND_ROWS - 1) for lane in lanes for i in range(4))
            words = (data + starts[0] // 8).load(I8, BAND_ROWS).shuffle(order).view(I32)
            shifts = self._program.constant(I32, (lane * bits % 8 for lane in lanes))
            return words >> shifts & 2**bits - 1
        fields = [(data + start // 8).load(I16).to(I32) >> (start % 8).to(I32) for start in starts]
        return self._to_vector(fields) & 2**bits - 1

    def _to_vector(self, scalars: list[Value]) -> Value:
        return ir.stack(scalars) if scalars[1:] else scalars[0].splat(self._lanes)
