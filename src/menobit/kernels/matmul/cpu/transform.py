"""An `InputTransform` in generated code: on a matmul's inputs, and inverted on decoded rows."""

from dataclasses import dataclass

import torch

from menobit.formats.layout import BAND_ROWS
from menobit.kernels.matmul.cpu import ir_builder as ir
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.instructions import InstructionSet
from menobit.kernels.matmul.cpu.ir_builder import F32, I16, I64, Pointer, Program, Value
from menobit.kernels.matmul.cpu.weights import load_floats

_LANES = BAND_ROWS  # float32 values in a 64-byte vector


@dataclass(frozen=True)
class TransformKernel:
    """Apply channel scales and a randomized Hadamard rotation, from INPUTS to TRANSFORMED.

    Both are `[tokens, columns]`, and `columns` must be a multiple of `CHUNK_COLUMNS`.
    """

    instructions: InstructionSet
    scale_dtype: torch.dtype | None
    is_rotated: bool

    def emit(self, program: Program) -> None:
        columns = program.get_int(Job.COLUMNS)
        for token in program.loop_task_range():
            source = program.get_pointer(Job.INPUTS) + 4 * token * columns
            out = program.get_pointer(Job.TRANSFORMED) + 4 * token * columns
            buffer = out + 4 * program.get_int(Job.TOKENS) * columns if self.is_rotated else out
            for index in program.loop(columns // _LANES):
                values = (source + 64 * index).load(F32, _LANES)
                if scales := self._load_scales(program, index):
                    values /= scales
                if self.is_rotated:
                    values = _rotate_within_vector(program, _apply_signs(program, values, index))
                (buffer + 64 * index).store(values)
            if self.is_rotated:
                _rotate_across_vectors(program, buffer, out, columns // _LANES)

    def emit_restore(
        self, program: Program, row: Pointer, buffer: Pointer, is_centred: bool
    ) -> None:
        """As `QuantizedMatrix.restore_rows`, on one `row` in place. `buffer` has the same size."""
        count = program.get_int(Job.COLUMNS) // _LANES
        if self.is_rotated:
            centre = program.get_pointer(Job.DATA) + program.get_int(Job.CENTRE)
            for index in program.loop(count):
                values = (row + 64 * index).load(F32, _LANES)
                if is_centred:
                    values += load_floats(
                        centre + 32 * index, torch.bfloat16, _LANES, self.instructions
                    )
                (buffer + 64 * index).store(_rotate_within_vector(program, values))
            _rotate_across_vectors(program, buffer, row, count)
        for index in program.loop(count):
            values = (row + 64 * index).load(F32, _LANES)
            if self.is_rotated:
                values = _apply_signs(program, values, index)
            if scales := self._load_scales(program, index):
                values *= program.constant(F32, 1) / scales  # as torch rounds it
            (row + 64 * index).store(values)

    def _load_scales(self, program: Program, index: Value) -> Value | None:
        if (dtype := self.scale_dtype) is None:
            return None
        offset = program.get_int(Job.CHANNEL_SCALES) + dtype.itemsize * _LANES * index
        return load_floats(program.get_pointer(Job.DATA) + offset, dtype, _LANES, self.instructions)


def _apply_signs(program: Program, values: Value, index: Value) -> Value:
    signs = program.get_pointer(Job.DATA) + program.get_int(Job.SIGNS) + 2 * index
    return (values * -1.0).where(signs.load(I16).view(ir.I1), values)


def _rotate_within_vector(program: Program, values: Value) -> Value:
    for stride in (1, 2, 4, 8):
        signs = program.constant(F32, (-1 if lane & stride else 1 for lane in range(_LANES)))
        values = values.fma(signs, values.shuffle(lane ^ stride for lane in range(_LANES)))
    return values


def _rotate_across_vectors(program: Program, buffer: Pointer, out: Pointer, count: Value) -> None:
    odd_factor, stride = program.get_int(Job.ODD_FACTOR), ir.Variable(program.constant(I64, 1))
    even_factor = count // odd_factor
    for _ in program.loop_while(lambda: stride.value < even_factor):
        for pair in program.loop(count // 2):
            first = buffer + 64 * (2 * pair - (pair & stride.value - 1))
            second = first + 64 * stride.value
            left, right = first.load(F32, _LANES), second.load(F32, _LANES)
            first.store(left + right)
            second.store(left - right)
        stride.value *= 2
    # The odd factor is a dense matrix, which also normalizes the rotation.
    for row in program.loop(odd_factor):
        factors = program.get_pointer(Job.ODD_TRANSFORM) + 4 * row * odd_factor
        for pair in program.loop(even_factor // 2):
            total = ir.Variable(program.constant(F32, 0, 2 * _LANES))
            for column in program.loop(odd_factor):
                values = (buffer + 64 * (column * even_factor + 2 * pair)).load(F32, 2 * _LANES)
                total.value = values.fma((factors + 4 * column).load(F32), total.value)
            (out + 64 * (row * even_factor + 2 * pair)).store(total.value)
