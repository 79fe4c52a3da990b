"""Dequantization of selected rows to float32."""

from dataclasses import dataclass

from menobit.formats import Format
from menobit.formats.layout import CHUNK_COLUMNS
from menobit.kernels.matmul.cpu.arguments import Job
from menobit.kernels.matmul.cpu.instructions import InstructionSet
from menobit.kernels.matmul.cpu.ir_builder import I64, Program
from menobit.kernels.matmul.cpu.transform import TransformKernel
from menobit.kernels.matmul.cpu.weights import WeightReader


@dataclass(frozen=True)
class DequantizeKernel:
    """Write the rows listed in INPUTS (int64) to OUTPUTS, `[row_count, padded_columns]`."""

    format: Format
    instructions: InstructionSet
    step_size: int  # columns of a chunk that share a scale
    transform: TransformKernel | None = None  # to invert, after adding any centre

    def emit(self, program: Program) -> None:
        columns = program.get_int(Job.PADDED_COLUMNS)
        buffer = program.allocate_scratch(4 * columns if self.transform else 0)
        for index in program.loop_task_range():
            row = (program.get_pointer(Job.INPUTS) + 8 * index).load(I64)
            reader = WeightReader(program, self.format, self.instructions, row, 1)
            outputs = program.get_pointer(Job.OUTPUTS) + 4 * index * columns
            for chunk in program.loop(columns // CHUNK_COLUMNS):
                start = chunk * CHUNK_COLUMNS
                levels = reader.decode_levels(reader.load_row_chunk(start))
                for step, part in enumerate(levels.split(CHUNK_COLUMNS // self.step_size)):
                    column = start + step * self.step_size
                    (outputs + 4 * column).store(reader.apply_scales(part, column))
            for _, column, value in reader.loop_outliers() if self.format.outlier_count else ():
                (outputs + 4 * column).store(value)
            if self.transform:
                self.transform.emit_restore(program, outputs, buffer, self.format.is_centred)
