"""The kernel that packs each token of a matmul's inputs, as int8 or float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from menobit.formats.layout import CHUNK_COLUMNS
from menobit.kernels.matmul.cpu import ir_builder as ir
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.ir_builder import F32, I16, I32, I64, Pointer, Program, Value

# The source of int8 input scales: each step's peak, each token's peak, or the calibrated range.
InputScaling = Literal["step", "token", "static"]

_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the low mantissa bits
_ROUNDING_BIAS_BITS = 0x4B400000
_MIN_PEAK = 2.0**-118


@dataclass(frozen=True)
class StepLayout:
    """The packed inputs of one step: `columns` columns over which no scale changes.

    The values (int8 or float32) are followed by a footer of four 32-bit fields. The steps of a
    block's tokens are interleaved, so that the matmul reads them sequentially.
    """

    columns: int
    is_integer: bool

    # Byte offsets in the footer: the scale, the sum of the inputs, the sum of their codes times
    # LEVEL_OFFSET, and their dot product with the weights' centre.
    SCALE, SUM, CORRECTION, CENTRE = 0, 4, 8, 12

    @property
    def footer_offset(self) -> int:
        return self.columns * (1 if self.is_integer else 4)

    @property
    def nbytes(self) -> int:
        return self.footer_offset + 16


def get_input_outliers(program: Program, token: Value) -> Pointer:
    """Return a token's outlier list: an int64 count, then (int32 column, float32 value) pairs."""
    start = program.get_pointer(Job.INPUT_OUTLIERS)
    return start + 8 * token * (program.get_int(Job.PADDED_COLUMNS) + 1)


@dataclass(frozen=True)
class PackKernel:
    """Pack INPUTS into PACKED: as int8 plus INPUT_OUTLIERS, or without `scaling` as float32."""

    step: StepLayout
    scaling: InputScaling | None
    has_thresholds: bool = False  # THRESHOLDS gives each column's minimum outlier magnitude
    is_centred: bool = False

    def emit(self, program: Program) -> None:
        step, columns = self.step, program.get_int(Job.PADDED_COLUMNS)
        block_tokens = program.get_int(Job.BLOCK_TOKENS)
        for token in program.loop_task_range():
            # The last block is padded with copies of the last token.
            source_token = token.minimum(program.get_int(Job.TOKENS) - 1)
            source = program.get_pointer(Job.INPUTS) + 4 * source_token * columns
            packed = program.get_pointer(Job.PACKED) + token % block_tokens * step.nbytes
            packed += token // block_tokens * block_tokens * program.get_int(Job.TOKEN_BYTES)
            quantizer = self.scaling and _TokenQuantizer(program, self, source, token)
            for index in program.loop(columns // step.columns):
                column, out = index * step.columns, packed + index * block_tokens * step.nbytes
                values = (source + 4 * column).load(F32, step.columns)
                footer = out + step.footer_offset
                if self.is_centred:
                    (footer + step.CENTRE).store(_multiply_centre(program, values, column))
                if quantizer:
                    quantizer.quantize_step(values, column, out)
                else:
                    out.store(values)
                    (footer + step.SUM).store(values.reduce())


def _multiply_centre(program: Program, values: Value, column: Value) -> Value:
    """Zero inputs are masked, since the next section's bytes, read as padding, could be NaN."""
    pointer = program.get_pointer(Job.DATA) + program.get_int(Job.CENTRE) + 2 * column
    centre = (pointer.load(I16, values.lanes).to(I32) << 16).view(F32)
    return (values * centre).where(~values.equals(0), 0).reduce()


class _TokenQuantizer:
    """Quantizes one token to int8. NaN and infinity are outliers, so they reach the outputs."""

    def __init__(self, program: Program, kernel: PackKernel, source: Pointer, token: Value) -> None:
        self._program, self._kernel, self._source = program, kernel, source
        self._threshold, self._scale = program.constant(F32, math.inf), program.constant(F32, 0)
        self._outliers = get_input_outliers(program, token)
        self._outliers.store(program.constant(I64, 0))
        if kernel.scaling == "step":
            self._threshold, peak = self._compute_threshold_and_peak()
            threshold = ir.Variable(self._threshold)
            with program.when(peak >= self._threshold):  # large outliers mask smaller ones
                threshold.value = self._compute_threshold_and_peak()[0]
            self._threshold = threshold.value
        elif kernel.scaling == "token":
            peaks = ir.Variable(program.constant(F32, 0, CHUNK_COLUMNS))
            for magnitudes in self._loop_inlier_magnitudes():
                peaks.value = magnitudes.maximum(peaks.value)
            self._scale = peaks.value.reduce(Value.maximum) / 127
        else:
            pointer = program.get_pointer(Job.DATA) + program.get_int(Job.INPUT_RANGE)
            self._range = pointer.load(F32, 2)
            self._scale = abs(self._range).reduce(Value.maximum) / 127

    def quantize_step(self, values: Value, column: Value, out: Pointer) -> None:
        step, scale, magnitudes = self._kernel.step, self._scale, abs(values)
        is_inlier = self._is_inlier(magnitudes, column)
        inliers = values.where(is_inlier, 0)
        if self._kernel.scaling == "step":
            peak = magnitudes.where(is_inlier, 0).reduce(Value.maximum)
            scale = peak.maximum(_MIN_PEAK) * (1 / 127)
            scaled = inliers * (self._program.constant(F32, 1) / scale)
        else:  # the same operations as round-to-nearest in torch, for identical codes
            if self._kernel.scaling == "static":
                inliers = inliers.maximum(self._range[0]).minimum(self._range[1])
            scaled = (inliers / scale.where(scale > 0, math.inf)).minimum(127).maximum(-127)
        codes, footer = (scaled + _ROUNDING_BIAS).view(I32), out + step.footer_offset
        total = (codes - _ROUNDING_BIAS_BITS).reduce()
        out.store(codes.to(ir.I8))
        (footer + step.SCALE).store(scale)
        (footer + step.SUM).store(total.to(F32) * scale)
        (footer + step.CORRECTION).store(total * self._program.get_int(Job.LEVEL_OFFSET).to(I32))
        self._append_outliers(~is_inlier, column)

    def _append_outliers(self, is_outlier: Value, start: Value) -> None:
        program, dtype = self._program, type(I64)(is_outlier.lanes)
        mask = ir.Variable(is_outlier.view(dtype)[0])
        for _ in program.loop_while(lambda: ~mask.value.equals(0)):
            lane = ir.call(f"llvm.cttz.{dtype}", dtype, mask.value, program.constant(ir.I1, 1))
            column, count = start + lane.to(I64), self._outliers.load(I64) + 1
            self._outliers.store(count)
            (self._outliers + 8 * count).store(column.to(I32))
            (self._outliers + 8 * count + 4).store((self._source + 4 * column).load(F32))
            mask.value &= mask.value - 1

    def _is_inlier(self, magnitudes: Value, column: Value) -> Value:
        if not self._kernel.has_thresholds:
            return magnitudes < self._threshold
        thresholds = self._program.get_pointer(Job.THRESHOLDS) + 4 * column
        return magnitudes < thresholds.load(F32, magnitudes.lanes)

    def _loop_inlier_magnitudes(self) -> Iterator[Value]:
        """Yield the magnitudes of each chunk, with 0 for outliers."""
        for chunk in self._program.loop(self._program.get_int(Job.PADDED_COLUMNS) // CHUNK_COLUMNS):
            magnitudes = abs((self._source + 4 * CHUNK_COLUMNS * chunk).load(F32, CHUNK_COLUMNS))
            yield magnitudes.where(self._is_inlier(magnitudes, chunk * CHUNK_COLUMNS), 0)

    def _compute_threshold_and_peak(self) -> tuple[Value, Value]:
        """Return OUTLIER_RATIO × the mean magnitude of the nonzero inliers, and their maximum."""
        zeros = self._program.constant(F32, 0, CHUNK_COLUMNS)
        totals, counts, peaks = (ir.Variable(zeros) for _ in range(3))
        for magnitudes in self._loop_inlier_magnitudes():
            totals.value, peaks.value = totals.value + magnitudes, magnitudes.maximum(peaks.value)
            counts.value = (counts.value + 1).where(magnitudes > 0, counts.value)
        mean = totals.value.reduce() / counts.value.reduce()
        threshold = mean * self._program.get_int(Job.OUTLIER_RATIO).to(F32)
        return threshold.minimum(math.inf), peaks.value.reduce(Value.maximum)
