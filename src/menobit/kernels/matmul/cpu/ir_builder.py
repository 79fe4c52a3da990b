"""A builder for LLVM vector code that uses Python's operators.

A kernel's Python code runs once, at compile time, so its loops and lists unroll into registers.
`Program.loop` and `Program.when` emit run-time control flow.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
_BYTE_POINTER = I8.as_pointer()


def _get_bit_width(dtype: Any) -> int:
    return {F16: 16, F32: 32}.get(dtype) or dtype.width


def _get_type(dtype: Any, lanes: int | None) -> Any:
    return ir.VectorType(dtype, lanes) if lanes else dtype


def _define_arithmetic(integer_op: str, float_op: str = "") -> Callable[[Value, Any], Value]:
    def operate(self: Value, other: Any) -> Value:
        left, right = self.broadcast_with(other)
        instruction = getattr(self.builder, float_op if left.dtype == F32 else integer_op)
        return self.wrap(instruction(left.ir, right.ir))

    return operate


def _define_comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def compare(self: Value, other: Any) -> Value:
        left, right = self.broadcast_with(other)
        instruction = self.builder.fcmp_ordered if left.dtype == F32 else self.builder.icmp_signed
        return self.wrap(instruction(symbol, left.ir, right.ir))

    return compare


class Value:
    """A scalar or a vector. Scalars broadcast over lanes. `>>` and `//` are unsigned."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: Any = value.type.count if is_vector else None
        self.dtype = value.type.element if is_vector else value.type

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__, __truediv__ = _define_arithmetic("sub", "fsub"), _define_arithmetic("", "fdiv")
    __floordiv__, __mod__ = _define_arithmetic("udiv"), _define_arithmetic("urem")
    __and__, __or__, __xor__ = map(_define_arithmetic, ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _define_arithmetic("shl"), _define_arithmetic("lshr")
    shift_arithmetic = _define_arithmetic("ashr")
    __lt__, __gt__, __ge__, equals = map(_define_comparison, ("<", ">", ">=", "=="))

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype != F32:
            name = f"llvm.abs.v{self.lanes}{self.dtype}"
            return call(name, self.ir.type, self, self.wrap(I1(0)))
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def __getitem__(self, lane: Any) -> Value:
        index = lane.ir if isinstance(lane, Value) else I32(lane)
        return self.wrap(self.builder.extract_element(self.ir, index))

    def wrap(self, value: Any) -> Value:
        return Value(self.builder, value)

    def broadcast_with(self, other: Any) -> tuple[Value, Value]:
        other = other if isinstance(other, Value) else self.wrap(self.dtype(other))
        lanes = self.lanes or other.lanes
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int | None) -> Value:
        return self if self.lanes or not lanes else stack([self]).shuffle([0] * lanes)

    def view(self, dtype: Any) -> Value:
        """Reinterpret the bits as lanes of `dtype`."""
        lanes = (self.lanes or 1) * _get_bit_width(self.dtype) // _get_bit_width(dtype)
        lanes = lanes if self.lanes or lanes > 1 else None
        return self.wrap(self.builder.bitcast(self.ir, _get_type(dtype, lanes)))

    def to(self, dtype: Any, signed: bool = False) -> Value:
        """Convert the values to `dtype`. Integers convert to floats as signed."""
        builder = self.builder
        if dtype == self.dtype:
            return self
        if dtype == F32:
            convert = builder.fpext if self.dtype == F16 else builder.sitofp
        elif _get_bit_width(dtype) < _get_bit_width(self.dtype):
            convert = builder.trunc
        else:
            convert = builder.sext if signed else builder.zext
        return self.wrap(convert(self.ir, _get_type(dtype, self.lanes)))

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        order = [I32(lane) for lane in lanes]
        mask = ir.VectorType(I32, len(order))(order)
        return self.wrap(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def split(self, parts: int) -> list[Value]:
        size = self.lanes // parts
        return [self.shuffle(range(start, start + size)) for start in range(0, self.lanes, size)]

    def where(self, condition: Value, otherwise: Any) -> Value:
        chosen, other = self.splat(condition.lanes).broadcast_with(otherwise)
        return self.wrap(self.builder.select(condition.ir, chosen.ir, other.ir))

    def minimum(self, limit: Any) -> Value:
        return self.where(self < limit, limit)

    def maximum(self, limit: Any) -> Value:
        return self.where(self > limit, limit)

    def fma(self, factor: Value, addend: Value) -> Value:
        operands = [value.splat(addend.lanes) for value in (self, factor, addend)]
        return call(f"llvm.fmuladd.v{addend.lanes}f32", addend.ir.type, *operands)

    def pin_to_register(self, constraint: str) -> Value:
        """Pass the value through empty inline assembly, which LLVM cannot reorder or optimize."""
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return self.wrap(self.builder.asm(signature, "", f"={constraint},0", [self.ir], True))

    def reduce(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        return self[0] if self.lanes == 1 else combine(*self.split(2)).reduce(combine)


def stack(scalars: list[Value]) -> Value:
    builder, vector = scalars[0].builder, ir.VectorType(scalars[0].dtype, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar.ir, I32(lane))
    return Value(builder, vector)


def concatenate(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def call(name: str, return_type: Any, *arguments: Value) -> Value:
    builder, values = arguments[0].builder, [argument.ir for argument in arguments]
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return Value(builder, builder.call(function, values))


class Pointer:
    """A byte pointer. Loads and stores may be unaligned."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self._builder, self._pointer = builder, builder.bitcast(pointer, _BYTE_POINTER)

    def __add__(self, offset: Value | int) -> Pointer:
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self._builder, self._builder.gep(self._pointer, [index]))

    def load(self, dtype: Any, lanes: int | None = None) -> Value:
        pointer = self._cast(_get_type(dtype, lanes))
        return pointer.wrap(self._builder.load(pointer.ir, align=1))

    def store(self, value: Value) -> None:
        self._builder.store(value.ir, self._cast(value.ir.type).ir, align=1)

    def load_masked(self, mask: Value) -> Value:
        """Load float32 lanes. Where `mask` is false, return 0 and do not access memory."""
        zeros = mask.wrap(ir.VectorType(F32, mask.lanes)(None))
        name = f"llvm.masked.load.v{mask.lanes}f32.p0"
        return call(name, zeros.ir.type, self._cast(F32), mask.wrap(I32(4)), mask, zeros)

    def store_masked(self, floats: Value, mask: Value) -> None:
        name = f"llvm.masked.store.v{mask.lanes}f32.p0"
        call(name, ir.VoidType(), floats, self._cast(F32), mask.wrap(I32(4)), mask)

    def fetch_and_add(self, count: Value) -> Value:
        previous = self._builder.atomic_rmw("add", self._cast(I64).ir, count.ir, "monotonic")
        return count.wrap(previous)

    def prefetch(self) -> None:
        is_write, locality, is_data = (Value(self._builder, I32(flag)) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", ir.VoidType(), self._cast(I8), is_write, locality, is_data)

    def _cast(self, dtype: Any) -> Value:
        return Value(self._builder, self._builder.bitcast(self._pointer, dtype.as_pointer()))


class Variable:
    """A stack slot, for a value that changes within a `Program.loop`."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(initial.builder, initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._slot)


class Program:
    """The body of `task(begin, end, job)`, where `job` is an array of 64-bit integers."""

    def __init__(self, builder: Any, begin: Any, end: Any, job: Any) -> None:
        self._builder = builder
        self.begin, self.end = Value(builder, begin), Value(builder, end)
        self._job, self._entry_block = Pointer(builder, job), builder.block

    def get_int(self, field: int) -> Value:
        # Load in the entry block, since LLVM cannot prove that stores do not alias the job.
        with self._builder.goto_block(self._entry_block):
            return (self._job + 8 * field).load(I64)

    def get_pointer(self, field: int) -> Pointer:
        return Pointer(self._builder, self._builder.inttoptr(self.get_int(field).ir, _BYTE_POINTER))

    def constant(self, dtype: Any, scalars: Any, lanes: int | None = None) -> Value:
        if isinstance(scalars, Iterable):
            parts = [dtype(scalar) for scalar in scalars]
            return Value(self._builder, ir.Constant(ir.VectorType(dtype, len(parts)), parts))
        return Value(self._builder, dtype(scalars)).splat(lanes)

    def allocate_scratch(self, nbytes: Value | int) -> Pointer:
        """Allocate on the stack. A run-time `nbytes` must be allocated outside any loop."""
        if isinstance(nbytes, Value):
            slot = self._builder.alloca(I8, nbytes.ir)
        else:
            with self._builder.goto_entry_block():  # `alloca_once` zeroes it, and compiles slowly
                slot = self._builder.alloca(ir.ArrayType(I8, nbytes))
        slot.align = 64
        # Escaping the address stops LLVM from promoting the buffer to registers.
        self._builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], True)
        return Pointer(self._builder, slot)

    def emit_barrier(self) -> None:
        """Stop loads from being hoisted past this point, which would spill the accumulators."""
        self._builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    def loop(self, stop: Value, start: Value | None = None) -> Iterator[Value]:
        """Emit a counted loop. The caller's `for` body runs once, to emit the loop body."""
        with cgutils.for_range(self._builder, stop.ir, start and start.ir) as loop:
            yield Value(self._builder, loop.index)

    def loop_slices(self, total: Value, size: Value | int) -> Iterator[tuple[Value, Value]]:
        """Yield the start and length of each slice of `size` in `range(total)`."""
        for index in self.loop((total + size - 1) // size):
            yield index * size, (total - index * size).minimum(size)

    def loop_task_range(self) -> Iterator[Value]:
        return self.loop(self.end, self.begin)

    def loop_dynamic(self, total: Value, counter: Pointer) -> Iterator[Value]:
        """Schedule dynamically: 7/8 of the static range, then small chunks to balance the load."""
        static_size = self.end - self.begin
        size, first = Variable(static_size - static_size // 8), Variable(static_size * 0)
        for _ in self.loop_while(lambda: first.value < total):
            first.value = counter.fetch_and_add(size.value)
            yield from self.loop((first.value + size.value).minimum(total), first.value)
            size.value = static_size // 32 + 1

    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().ir, body, after)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.ir):
            yield
