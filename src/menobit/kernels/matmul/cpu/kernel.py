"""The matmul, `[tokens, columns]` × `[rows, columns]`ᵀ, for every format and instruction set.

It computes one register block of bands × tokens at a time. Each SIMD lane holds one row of a band.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from menobit.formats import Format
from menobit.formats.layout import BAND_ROWS, CHUNK_COLUMNS, QUAD_COLUMNS
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.inputs import StepLayout, get_input_outliers
from menobit.kernels.matmul.cpu.instructions import InstructionSet
from menobit.kernels.matmul.cpu.ir_builder import F32, I32, I64, Pointer, Program, Value, Variable
from menobit.kernels.matmul.cpu.tile import WeightTile
from menobit.kernels.matmul.cpu.weights import WeightReader, get_byte_levels, has_slow_lookup

_MAX_MEMORY_BOUND_TOKENS = 4
_MIN_HARDWARE_PREFETCH_STREAMS = 4  # with as many, prefetch instructions lower the bandwidth
_TILE_BYTES, _TILE_TOKENS = 1 << 14, 128  # a tile's size, and the most tokens that share it

type Bands = list[WeightReader]
type Sources = Sequence[WeightReader | WeightTile]  # by band
type Block = tuple[Value, Pointer]  # its first token and its totals
type Slice = tuple[Value, Value]  # the start and the length
type Sums = dict[tuple[int, int], Value]  # by band and token


@dataclass(frozen=True)
class MatmulKernel:
    format: Format
    instructions: InstructionSet
    step: StepLayout
    block_tokens: int
    block_bands: int
    is_tiled: bool = False  # whether blocks of tokens share the decoded weights, in a `WeightTile`

    @property
    def level_offset(self) -> int:
        """The level that a weight byte of 0 represents in the integer dot product."""
        if not (self.format.codebook and self.step.is_integer):
            return 0
        return get_byte_levels(self.format.codebook).offset + self._code_bias

    @property
    def _code_bias(self) -> int:
        assert self.format.codebook
        max_byte = get_byte_levels(self.format.codebook).max_byte
        return self.instructions.accumulator.get_code_bias(max_byte)

    @property
    def _block_indices(self) -> list[tuple[int, int]]:
        return list(product(range(self.block_bands), range(self.block_tokens)))

    def emit(self, program: Program) -> None:
        token_lanes = BAND_ROWS * self.block_bands  # of `totals`
        pass_tokens = _TILE_TOKENS if self.is_tiled else self.block_tokens
        totals = program.allocate_scratch(4 * token_lanes * pass_tokens)
        block_count, counter = program.get_int(Job.BLOCKS), program.get_pointer(Job.BLOCK_COUNTER)
        for block in program.loop_dynamic(block_count, counter):
            bands = [self._open_band(program, block, index) for index in range(self.block_bands)]
            for tokens in program.loop_slices(program.get_int(Job.TOKENS), pass_tokens):
                loop_blocks = partial(self._loop_blocks, program, tokens, totals)
                for _, sums in loop_blocks():
                    sums.store(program.constant(F32, 0, token_lanes * self.block_tokens))
                    program.emit_barrier()  # or the loop becomes a library call
                for sources, columns in self._loop_tiles(program, bands):
                    for token, sums in loop_blocks():
                        self._accumulate(program, bands, sources, columns, token, sums)
                for token, sums in loop_blocks():
                    self._emit_epilogue(program, bands, token, sums)

    def _loop_blocks(self, program: Program, tokens: Slice, totals: Pointer) -> Iterator[Block]:
        first, count = tokens
        if not self.is_tiled:
            yield first, totals
            return
        for token, _ in program.loop_slices(count, self.block_tokens):
            yield first + token, self._locate_total(totals, 0, token)

    def _loop_tiles(self, program: Program, bands: Bands) -> Iterator[tuple[Sources, Slice]]:
        column_count = program.get_int(Job.PADDED_COLUMNS)
        if not self.is_tiled:
            yield bands, (column_count * 0, column_count)
            return
        bias, itemsize = (self._code_bias, 1) if self.step.is_integer else (None, 4)
        band_bytes = _TILE_BYTES // self.block_bands
        buffers = {reader: program.allocate_scratch(band_bytes) for reader in bands}
        for columns in program.loop_slices(column_count, band_bytes // (BAND_ROWS * itemsize)):
            yield [WeightTile(program, *pair, *columns, bias) for pair in buffers.items()], columns

    def _open_band(self, program: Program, block: Value, index: int) -> WeightReader:
        """Bands past the end of the matrix repeat the last one."""
        band = block * self.block_bands + index
        if self.block_tokens <= _MAX_MEMORY_BOUND_TOKENS:  # each reader then streams sequentially
            band = block + program.get_int(Job.BLOCKS) * index
        row = band.minimum(program.get_int(Job.BANDS) - 1) * BAND_ROWS
        prefetches = self.block_bands < _MIN_HARDWARE_PREFETCH_STREAMS
        return WeightReader(program, self.format, self.instructions, row, BAND_ROWS, prefetches)

    def _accumulate(
        self,
        program: Program,
        bands: Bands,
        sources: Sources,
        columns: Slice,
        first: Value,
        totals: Pointer,
    ) -> None:
        """Add `columns` to `totals`, for the block of tokens that starts at token `first`."""
        size, nbytes = self.step.columns, self.step.nbytes
        stride = max(size, CHUNK_COLUMNS) if self.step.is_integer else size  # for constant shifts
        packed = program.get_pointer(Job.PACKED) + first * program.get_int(Job.TOKEN_BYTES)
        begin, count = (value // stride for value in columns)
        for iteration in program.loop(begin + count, begin):
            for offset in range(0, stride, size):
                step, column = iteration * (stride // size) + offset // size, iteration * stride
                start = packed + step * (self.block_tokens * nbytes)
                inputs = [start + token * nbytes for token in range(self.block_tokens)]
                if self.step.is_integer:
                    sums = self._dot_int8(program, sources, column, offset, inputs)
                else:
                    sums = self._dot_float(program, sources, column, inputs)
                self._add_scaled(sums, bands, column + offset, inputs, totals)

    def _add_scaled(
        self, sums: Sums, bands: Bands, column: Value, inputs: list[Pointer], totals: Pointer
    ) -> None:
        step = self.step
        for band, reader in enumerate(bands):
            scale, offset, zero_point = reader.load_scales(column)
            if zero_point:
                offset = zero_point * scale * -1.0
            if step.is_integer and self.format.codebook:
                scale *= get_byte_levels(self.format.codebook).unit
            for token, values in enumerate(inputs):
                slot, footer = self._locate_total(totals, band, token), values + step.footer_offset
                factor = scale * (footer + step.SCALE).load(F32) if step.is_integer else scale
                total = sums[band, token].fma(factor, slot.load(F32, BAND_ROWS))
                if offset:
                    total = offset.fma((footer + step.SUM).load(F32), total)
                if self.format.is_centred:
                    total += (footer + step.CENTRE).load(F32)
                slot.store(total)

    def _dot_int8(
        self, program: Program, sources: Sources, column: Value, start: int, inputs: list[Pointer]
    ) -> Sums:
        """Sum one step, which begins `start` columns into the chunk at `column`."""
        assert self.format.codebook
        accumulator, register_bytes = self.instructions.accumulator, self.instructions.vector_bytes
        max_byte = get_byte_levels(self.format.codebook).max_byte
        zero, correction = program.constant(I32, 0), self.step.footer_offset + self.step.CORRECTION
        initial = [(step + correction).load(I32) if self.level_offset else zero for step in inputs]
        sums = {key: Variable(initial[key[1]].splat(BAND_ROWS)) for key in self._block_indices}
        size = self.step.columns
        if has_slow_lookup(self.format, self.instructions):  # for the micro-op cache
            size = min(size, CHUNK_COLUMNS)
        quad_range = start // QUAD_COLUMNS, size // QUAD_COLUMNS
        for iteration in program.loop(program.constant(I64, self.step.columns // size)):
            base = iteration * size
            dots = {key: accumulator(sums[key].value, max_byte, register_bytes) for key in sums}
            streams = [source.iterate_byte_levels(column + base, *quad_range) for source in sources]
            for index, quads in enumerate(zip(*streams, strict=True)):
                for token, step in enumerate(inputs):
                    factors = (step + base + index * QUAD_COLUMNS).load(I32).splat(BAND_ROWS)
                    for band, quad in enumerate(quads):
                        dots[band, token].add(quad, factors)
                program.emit_barrier()
            for key, dot in dots.items():
                sums[key].value = dot.flush()
        return {key: total.value.to(F32) for key, total in sums.items()}

    def _dot_float(
        self, program: Program, sources: Sources, column: Value, inputs: list[Pointer]
    ) -> Sums:
        sums = {key: Variable(program.constant(F32, 0, BAND_ROWS)) for key in self._block_indices}
        unroll = min(self.step.columns, 2 if self.block_tokens > 2 else 8)
        for iteration in program.loop(program.constant(I64, self.step.columns // unroll)):
            start = iteration * unroll
            levels = [source.load_levels(column + start, unroll) for source in sources]
            for offset, (token, step) in product(range(unroll), enumerate(inputs)):
                factor = (step + 4 * (start + offset)).load(F32)
                for band, columns in enumerate(levels):
                    sums[band, token].value = columns[offset].fma(factor, sums[band, token].value)
            program.emit_barrier()
        return {key: total.value for key, total in sums.items()}

    def _emit_epilogue(self, program: Program, bands: Bands, first: Value, totals: Pointer) -> None:
        """Add the weight outliers, the input outliers and the bias, and store the outputs."""
        token_count = (program.get_int(Job.TOKENS) - first).minimum(self.block_tokens)
        rows, lanes = program.get_int(Job.ROWS), program.constant(I32, range(BAND_ROWS))
        for band, reader in enumerate(bands if self.format.outlier_count else ()):
            for lane, column, value in reader.loop_outliers():
                residual = (value - reader.dequantize(column)).where(lanes.equals(lane.to(I32)), 0)
                for token in program.loop(token_count):
                    index = (first + token) * program.get_int(Job.PADDED_COLUMNS) + column
                    factor = (program.get_pointer(Job.INPUTS) + 4 * index).load(F32)
                    slot = self._locate_total(totals, band, token)
                    slot.store(residual.fma(factor, slot.load(F32, BAND_ROWS)))
        masks = [lanes < (rows - reader.row).minimum(BAND_ROWS).to(I32) for reader in bands]
        bias, has_bias = program.get_pointer(Job.BIAS), ~program.get_int(Job.BIAS).equals(0)
        for token in program.loop(token_count):
            slots = (self._locate_total(totals, band, token) for band in range(self.block_bands))
            sums = [Variable(slot.load(F32, BAND_ROWS)) for slot in slots]
            outliers = get_input_outliers(program, first + token)
            for index in program.loop(outliers.load(I64)) if self.step.is_integer else ():
                entry = outliers + 8 * index + 8
                column, value = entry.load(I32).to(I64), (entry + 4).load(F32)
                for reader, total in zip(bands, sums, strict=True):
                    total.value = reader.dequantize(column).fma(value, total.value)
            outputs = program.get_pointer(Job.OUTPUTS) + 4 * (first + token) * rows
            for reader, total, mask in zip(bands, sums, masks, strict=True):
                with program.when(has_bias):
                    total.value += (bias + 4 * reader.row).load_masked(mask)
                (outputs + 4 * reader.row).store_masked(total.value, mask)

    def _locate_total(self, totals: Pointer, band: int, token: Value | int) -> Pointer:
        return totals + (token * self.block_bands + band) * (4 * BAND_ROWS)
