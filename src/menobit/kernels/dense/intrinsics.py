"""The AVX2 inner loops of the int16 matmul. Arguments are addresses, to avoid reference counts.

A word is two int16 from consecutive positions of the summed axis, and a strip is `[words, width]`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LEFT_WIDTH, RIGHT_WIDTH = 4, 16  # the rows and columns of the product that stay in registers
TILE_SIZE = 64  # the row length of `add_strip_product`'s output
WORD_ALIGNMENT = 8

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _Vectors:
    """Emits loads, stores and arithmetic on vectors of `lanes` 32-bit elements."""

    def __init__(self, builder: Any, lanes: int = 8) -> None:
        self._builder, self._lanes = builder, lanes
        self.words, self.floats = ir.VectorType(_I32, lanes), ir.VectorType(ir.FloatType(), lanes)
        self._halves = ir.VectorType(ir.IntType(16), 2 * lanes)

    def advance(self, address: Any, index: Any, stride: int) -> Any:
        """Return the address of element `index` × `stride`."""
        return self._builder.add(address, self._builder.mul(index, _I64(4 * stride)))

    def load(self, address: Any, index: int, dtype: Any) -> Any:
        return self._builder.load(self._get_pointer(address, index, dtype), align=4)

    def store(self, address: Any, index: int, value: Any) -> None:
        self._builder.store(value, self._get_pointer(address, index, value.type), align=4)

    def broadcast(self, address: Any, index: int, dtype: Any) -> Any:
        value = self.load(address, index, dtype.element)
        first = self._builder.insert_element(dtype(None), value, _I32(0))
        return self._builder.shuffle_vector(first, first, self.words(None))

    def add_halves(self, first: Any, second: Any) -> Any:
        return self._builder.add(*self._view_halves(first, second))

    def accumulate_products(self, total: Any, first: Any, second: Any) -> None:
        """Add the dot product of each pair of words to the variable `total`."""
        builder, name = self._builder, f"llvm.x86.{'avx2' if self._lanes == 8 else 'sse2'}.pmadd.wd"
        signature = ir.FunctionType(self.words, [self._halves] * 2)
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        products = builder.call(function, self._view_halves(first, second))
        builder.store(builder.add(builder.load(total), products), total)

    def _view_halves(self, *vectors: Any) -> list[Any]:
        return [self._builder.bitcast(vector, self._halves) for vector in vectors]

    def _get_pointer(self, address: Any, index: int, dtype: Any) -> Any:
        words = self._builder.inttoptr(address, _I32.as_pointer())
        return self._builder.bitcast(self._builder.gep(words, [_I64(index)]), dtype.as_pointer())


@intrinsic(prefer_literal=True)
def transpose_words(_: Any, rows: Any, strip: Any, word_count: Any, width: Any) -> Any:
    """Copy `rows`, `[width, word_count]`, to `strip`."""
    size, lanes = width.literal_value, WORD_ALIGNMENT

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (rows, strip, word_count, _), vectors = arguments, _Vectors(builder)
        with cgutils.for_range(builder, builder.sdiv(word_count, _I64(lanes))) as loop:
            source = vectors.advance(rows, loop.index, lanes)
            addresses = [vectors.advance(source, word_count, row) for row in range(size)]
            parts = [vectors.load(address, 0, vectors.words) for address in addresses]
            while half := len(parts) // 2:
                count = parts[0].type.count
                order = [index // 2 + index % 2 * count for index in range(2 * count)]
                mask = ir.VectorType(_I32, 2 * count)(order)
                parts = [builder.shuffle_vector(*parts[i::half], mask) for i in range(half)]
            vectors.store(vectors.advance(strip, loop.index, lanes * size), 0, parts[0])

    return types.void(types.uint64, types.uint64, types.int64, width), generate


@intrinsic(prefer_literal=True)
def copy_words(_: Any, rows: Any, strip: Any, row_stride: Any, width: Any) -> Any:
    """Copy the first `width` words of `WORD_ALIGNMENT` rows to `strip`."""
    stride, size = row_stride.literal_value, width.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (rows, strip, *_), vectors = arguments, _Vectors(builder, size)
        for row in range(WORD_ALIGNMENT):
            vectors.store(strip, row * size, vectors.load(rows, row * stride, vectors.words))

    return types.void(types.uint64, types.uint64, row_stride, width), generate


@intrinsic(prefer_literal=True)
def store_self_products(_: Any, strip: Any, word_count: Any, width: Any) -> Any:
    """Store Σ x[2k]·x[2k + 1], for each vector's words x, in the row after the strip's last."""
    size = width.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (strip, word_count, _), vectors = arguments, _Vectors(builder, min(size, 8))
        zeros = vectors.words(None)
        totals = {start: cgutils.alloca_once_value(builder, zeros) for start in range(0, size, 8)}
        with cgutils.for_range(builder, builder.sdiv(word_count, _I64(2))) as loop:
            address = vectors.advance(strip, loop.index, 2 * size)
            for start, total in totals.items():
                words = (vectors.load(address, start + row, vectors.words) for row in (0, size))
                vectors.accumulate_products(total, *words)
        for start, total in totals.items():
            vectors.store(vectors.advance(strip, word_count, size), start, builder.load(total))

    return types.void(types.uint64, types.int64, width), generate


@intrinsic
def add_strip_product(_: Any, left: Any, right: Any, word_count: Any, output: Any) -> Any:
    """Add leftᵀ·right to `output`. A strip is followed by its self products and its float scales.

    Winograd's (1968) identity a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁ trades half of the
    multiplications for additions, which run on more ports.
    """
    cells = [(row, column) for row in range(LEFT_WIDTH) for column in range(0, RIGHT_WIDTH, 8)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (left, right, word_count, output), vectors = arguments, _Vectors(builder)

        def load_operands(index: Any, offset: int, cell: tuple[int, int], dtype: Any) -> Any:
            """Return row `index` + `offset` of both strips, at `cell`."""
            first = vectors.advance(left, index, LEFT_WIDTH), offset * LEFT_WIDTH + cell[0]
            second = vectors.advance(right, index, RIGHT_WIDTH), offset * RIGHT_WIDTH + cell[1]
            return vectors.broadcast(*first, dtype), vectors.load(*second, dtype)

        totals = {cell: cgutils.alloca_once_value(builder, vectors.words(None)) for cell in cells}
        with cgutils.for_range_slice(builder, _I64(0), word_count, _I64(2)) as (index, _):
            for cell, total in totals.items():
                (a0, b0), (a1, b1) = (load_operands(index, i, cell, vectors.words) for i in (0, 1))
                sums = vectors.add_halves(a0, b1), vectors.add_halves(a1, b0)
                vectors.accumulate_products(total, *sums)
        for cell, total in totals.items():
            self_products = builder.add(*load_operands(word_count, 0, cell, vectors.words))
            value = builder.sitofp(builder.sub(builder.load(total), self_products), vectors.floats)
            for scales in load_operands(word_count, 1, cell, vectors.floats):
                value = builder.fmul(value, scales)
            index = cell[0] * TILE_SIZE + cell[1]
            value = builder.fadd(value, vectors.load(output, index, vectors.floats))
            vectors.store(output, index, value)

    return types.void(types.uint64, types.uint64, types.int64, types.uint64), generate
