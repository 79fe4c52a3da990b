"""A Numba type for a vector of float32 values that stays in registers.

Numba's own loops over short arrays go through memory. LLVM splits this type into the processor's
native registers, so one kernel serves AVX-512, AVX2 and Neon. A result is as wide as the widest
operand: scalars and narrower vectors are repeated.
"""

import operator
from collections.abc import Callable
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

# Four AVX-512 registers: enough independent work to hide a multiply-add's latency.
LANES = 64

FloatArray = NDArray[np.float32]
Vector = Any  # for annotations: the type exists only inside compiled code

# For inner loops. Numba would count references to their arrays, with calls that spill every vector.
# Such a function cannot allocate or return an array, and only compiled code can call it.
inner_loop = njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.width))


def _get_result_type(*argument_types: Any) -> _VectorType:
    widths = (argument.width for argument in argument_types if isinstance(argument, _VectorType))
    return _VectorType(max(widths, default=LANES))


def _create_integers(values: list[int]) -> Any:
    return ir.VectorType(ir.IntType(32), len(values))(values)


def _broadcast(context: Any, builder: Any, value: Any, numba_type: Any, width: int) -> Any:
    if not isinstance(numba_type, _VectorType):
        scalar = context.cast(builder, value, numba_type, types.float32)
        empty = ir.VectorType(ir.FloatType(), 1)(None)
        value = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    if (count := value.type.count) == width:
        return value
    return builder.shuffle_vector(value, value, _create_integers([i % count for i in range(width)]))


def _type_lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return the typing function of an elementwise intrinsic on vectors or scalars."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs, width = zip(arguments, signature.args, strict=True), signature.return_type.width
        return emit(builder, *(_broadcast(context, builder, *pair, width) for pair in pairs))

    return lambda *argument_types: (_get_result_type(*argument_types)(*argument_types), generate)


def _wrap_llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        signature = ir.FunctionType(values[0].type, [value.type for value in values])
        symbol = f"llvm.{name}.v{values[0].type.count}f32"
        function = cgutils.get_or_insert_function(builder.module, signature, symbol)
        return builder.call(function, values)

    return emit


def _emit_select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _define_unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, value: _type_lanewise(emit)(value))


splat = _define_unary(lambda builder, vector: vector)
rint, fabs, sqrt = (_define_unary(_wrap_llvm(name)) for name in ("rint", "fabs", "sqrt"))


@intrinsic
def fill_like(_: Any, like: Any, value: Any) -> Any:
    return _type_lanewise(lambda builder, _, vector: vector)(like, value)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _type_lanewise(_wrap_llvm("fmuladd"))(a, b, c)


@intrinsic
def select_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return _type_lanewise(_emit_select)(a, b, then, otherwise)


@intrinsic
def select_negative(_: Any, value: Any, then: Any, otherwise: Any) -> Any:
    """Select by the sign bit. With AVX2, comparisons compete with blends for execution ports."""

    def emit(builder: Any, vector: Any, *choices: Any) -> Any:
        bits = _mask_bits(builder, vector, -1)
        return builder.select(builder.icmp_signed("<", bits, bits.type(None)), *choices)

    return _type_lanewise(emit)(value, then, otherwise)


@intrinsic
def find_negative_lanes(_: Any, value: Any) -> Any:
    """Return an integer whose bit i is set if lane i is below 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = builder.fcmp_ordered("<", arguments[0], arguments[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(value.width)), ir.IntType(64))

    return types.int64(value), generate


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """Return the minimum, or `b` if either is NaN."""
    return _type_lanewise(lambda builder, x, y: _emit_select(builder, x, y, x, y))(a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the maximum, or `b` if either is NaN."""
    return _type_lanewise(lambda builder, x, y: _emit_select(builder, y, x, x, y))(a, b)


@njit(inline="always")
def clamp(value: Vector, low: Vector, high: Vector) -> Vector:
    return minimum(maximum(value, low), high)


@njit(inline="always")
def reciprocal(value: Vector) -> Vector:
    """Return 1 / `value`, or 0 where `value` is 0 or NaN."""
    return select_less(0.0, fabs(value), 1.0 / value, 0.0)


def _mask_bits(builder: Any, vector: Any, mask: int) -> Any:
    masks = _create_integers([mask] * vector.type.count)
    return builder.and_(builder.bitcast(vector, masks.type), masks)


@_define_unary
def floor_power_of_two(builder: Any, vector: Any) -> Any:
    """Return the largest power of two that does not exceed the magnitude."""
    return builder.bitcast(_mask_bits(builder, vector, 0x7F800000), vector.type)


@intrinsic
def set_tag(_: Any, value: Any, tag: Any) -> Any:
    """Store `tag` (0 to 127) in the low mantissa bits, so that a minimum is also an argmin."""

    def emit(builder: Any, vector: Any, tags: Any) -> Any:
        bits = _mask_bits(builder, vector, -128)
        return builder.bitcast(builder.or_(bits, builder.fptosi(tags, bits.type)), vector.type)

    return _type_lanewise(emit)(value, tag)


@_define_unary
def get_tag(builder: Any, vector: Any) -> Any:
    return builder.sitofp(_mask_bits(builder, vector, 127), vector.type)


def _get_pointer(context: Any, builder: Any, kinds: Any, arguments: Any, width: int) -> Any:
    array = context.make_array(kinds[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], kinds[1], types.intp)
    vector = ir.VectorType(context.get_data_type(kinds[0].dtype), width)
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [row])


def define_load(width: int) -> Any:
    """Return `load(array, row)`, which reads a contiguous float32 array as `[rows, width]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _get_pointer(context, builder, signature.args, arguments, width), align=4
        )

    return intrinsic(lambda _, array, row: (_VectorType(width)(array, row), generate))


load = define_load(LANES)


@intrinsic
def load_like(_: Any, like: Any, array: Any, row: Any) -> Any:
    """Load one row of a contiguous float32 array, whose rows are as wide as `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature.args[1:], arguments[1:], like.width)
        return builder.load(pointer, align=4)

    return like(like, array, row), generate


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Store one row of a contiguous float32 array, whose rows are as wide as `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature.args, arguments, value.width)
        builder.store(arguments[2], pointer, align=4)

    return types.void(array, row, value), generate


@intrinsic(prefer_literal=True)
def spread_column(_: Any, like: Any, array: Any, column: Any, count: Any, stride: Any) -> Any:
    """Join `array[:count, column]`, each entry repeated to `like`'s width. Rows have `stride`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _get_pointer(context, builder, signature.args[1:], arguments[1:], 1)
        offsets = (ir.IntType(64)(row * stride.literal_value) for row in range(count.literal_value))
        entries = (builder.load(builder.gep(first, [offset]), align=4) for offset in offsets)
        parts = [_broadcast(context, builder, entry, like, like.width) for entry in entries]
        while len(parts) > 1:
            lanes = _create_integers([*range(2 * parts[0].type.count)])
            pairs = batched(parts, 2, strict=True)
            parts = [builder.shuffle_vector(*pair, lanes) for pair in pairs]
        return parts[0]

    if not isinstance(count, types.IntegerLiteral):
        return None
    return _VectorType(count.literal_value * like.width)(
        like, array, column, count, stride
    ), generate


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def allocate(rows: int, width: int) -> FloatArray:
    """Return aligned zeros, `[rows, width]`. A load across two cache lines takes twice as long."""
    memory = np.zeros(rows * width + LANES, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % LANES
    return memory[start : start + rows * width].reshape(rows, width)


def _define_operator(python_operator: Any, instruction: str) -> None:
    typing = _type_lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))

    @type_callable(python_operator)
    def infer_type(_: Any) -> Any:
        return lambda a, b: _get_result_type(a, b) if _VectorType in (type(a), type(b)) else None

    vector, scalar = _VectorType, types.Number
    for pair in ((vector, vector), (vector, scalar), (scalar, vector)):
        lower_builtin(python_operator, *pair)(typing()[1])


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
