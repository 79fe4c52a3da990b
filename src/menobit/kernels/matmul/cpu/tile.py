"""A band's weights, decoded once into L1-sized scratch memory for many blocks of tokens."""

from collections.abc import Iterator

from menobit.formats.layout import BAND_ROWS, CHUNK_COLUMNS, QUAD_COLUMNS
from menobit.kernels.matmul.cpu.ir_builder import F32, I8, I32, Pointer, Program, Value
from menobit.kernels.matmul.cpu.weights import WeightReader

_VECTOR_BYTES = 4 * BAND_ROWS


class WeightTile:
    """Decodes `count` columns from `start` on, and reads them back as `reader` would.

    With `code_bias`, it holds byte levels minus that bias, which cancels the accumulator's own
    subtraction. With None it holds float32 levels.
    """

    def __init__(
        self,
        program: Program,
        reader: WeightReader,
        scratch: Pointer,
        start: Value,
        count: Value,
        code_bias: int | None,
    ) -> None:
        self._code_bias, self._origin = code_bias, scratch
        self._column_bytes = _VECTOR_BYTES if code_bias is None else BAND_ROWS
        self._origin += start * -self._column_bytes
        for chunk in program.loop(count // CHUNK_COLUMNS):
            column = start + chunk * CHUNK_COLUMNS
            vectors = reader.iterate_levels(column)
            if code_bias is not None:
                quads = reader.iterate_byte_levels(column, 0, CHUNK_COLUMNS // QUAD_COLUMNS)
                vectors = (quad.view(I8) ^ code_bias for quad in quads)
            for index, vector in enumerate(vectors):
                self._locate_vector(column, index).store(vector)
                program.emit_barrier()

    def iterate_byte_levels(self, column: Value, first: int, count: int) -> Iterator[Value]:
        for index in range(first, first + count):
            quad = self._locate_vector(column, index).load(I8, _VECTOR_BYTES)
            yield (quad ^ self._code_bias).view(I32)

    def load_levels(self, start: Value, count: int) -> list[Value]:
        return [self._locate_vector(start, index).load(F32, BAND_ROWS) for index in range(count)]

    def _locate_vector(self, column: Value, index: int) -> Pointer:
        return self._origin + column * self._column_bytes + index * _VECTOR_BYTES
