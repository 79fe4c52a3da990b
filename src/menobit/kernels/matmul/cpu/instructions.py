"""Everything that is processor-specific: dot products, table lookups and register blocking."""

from dataclasses import dataclass, replace
from functools import cache

from numba.core.registry import cpu_target

from menobit.kernels.matmul.cpu import ir_builder as ir
from menobit.kernels.matmul.cpu.ir_builder import F16, F32, I8, I16, I32, Value


class SignMagnitude(Value):
    """Words of bytes 128 ± `magnitudes`, with + where `signs` < 0. No byte of `signs` is 0."""

    def __init__(self, magnitudes: Value, signs: Value) -> None:
        codes = magnitudes.where(signs < 0, magnitudes * -1) ^ 128
        super().__init__(codes.builder, codes.view(I32).ir)
        self.magnitudes, self.signs = magnitudes, signs


class DotAccumulator:
    """Accumulates Σ codes × inputs in int32 for each row of a band. This base class is portable.

    `add` takes a quad of unsigned codes in each lane, and one broadcast quad of signed inputs.
    """

    prefers_sign_magnitude = False  # for codes above 127

    def __init__(self, initial: Value, max_code: int, vector_bytes: int) -> None:
        self._total, self._max_code, self._vector_bytes = initial, max_code, vector_bytes

    @staticmethod
    def get_code_bias(max_code: int) -> int:
        """Return what `add` subtracts from each code, to make it a signed byte."""
        return 0

    def add(self, codes: Value, inputs: Value) -> None:
        weights, factors = codes.view(I16), inputs.view(I16)
        even = (weights & 255) * (factors << 8).shift_arithmetic(8)
        odd = (weights >> 8) * factors.shift_arithmetic(8)
        for products in (even.view(I32), odd.view(I32)):
            self._total += (products << 16).shift_arithmetic(16) + products.shift_arithmetic(16)

    def flush(self) -> Value:
        return self._total

    def _call(self, name: str, dtype: object, *operands: Value) -> Value:
        return _call_per_register(name, dtype, self._vector_bytes, *operands)


class _VnniDot(DotAccumulator):
    def add(self, codes: Value, inputs: Value) -> None:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * self._vector_bytes}"
        self._total = self._call(name, I32, self._total, codes, inputs)


class _ArmDot(DotAccumulator):
    @staticmethod
    def get_code_bias(max_code: int) -> int:
        return 128 * (max_code > 127)

    def add(self, codes: Value, inputs: Value) -> None:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        self._total = self._call(name, I32, self._total, self._to_signed(codes), inputs.view(I8))

    def _to_signed(self, codes: Value) -> Value:
        return codes.view(I8) ^ self.get_code_bias(self._max_code)


class _Avx2Dot(_ArmDot):
    """Sums pairs of products in int16, and widens them to int32 before they can overflow."""

    prefers_sign_magnitude = True
    _pending: tuple[Value, ...] = ()
    _sign = 1  # of the products in `_pending`

    def add(self, codes: Value, inputs: Value) -> None:
        weights, inputs = self._to_signed(codes), inputs.view(I8)
        if isinstance(codes, SignMagnitude):
            weights, self._sign = codes.magnitudes, -1
            inputs = self._call("llvm.x86.avx2.psign.b", I8, inputs, codes.signs)
        elif self.get_code_bias(self._max_code):  # one operand must be unsigned
            weights, inputs = abs(weights), self._call("llvm.x86.avx2.psign.b", I8, inputs, weights)
        pairs = self._call("llvm.x86.avx2.pmadd.ub.sw", I16, weights, inputs)
        self._pending += (self._pin(pairs + self._pending[-1]) if self._pending else pairs,)
        if (len(self._pending) + 1) * 2 * 127 * self._max_code >= 2**15:
            self.flush()

    def flush(self) -> Value:
        if self._pending:
            pairs, self._pending = self._pending[-1], ()
            _, signs = pairs.broadcast_with(self._sign)
            quads = self._call("llvm.x86.avx2.pmadd.wd", I32, pairs, signs)
            self._total = self._pin(self._total + quads)
        return self._total

    def _pin(self, sums: Value) -> Value:
        """Compute `sums` here. LLVM would defer the additions, and spill their operands."""
        return ir.concatenate([part.pin_to_register("x") for part in sums.split(2)])


def _call_per_register(name: str, dtype: object, vector_bytes: int, *operands: Value) -> Value:
    """Call a native intrinsic on each register of vectors that may span several."""
    count = operands[0].view(I8).lanes // vector_bytes
    parts = zip(*(operand.split(count) for operand in operands), strict=True)
    return ir.concatenate([ir.call(name, part[0].view(dtype).ir.type, *part) for part in parts])


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    vector_bytes: int
    accumulator: type[DotAccumulator]
    shuffle_intrinsic: str | None
    block_shapes: tuple[tuple[int, int], ...]  # (tokens, bands) that fit in registers
    table_bytes: int = 16  # the largest table that one instruction can index

    @property
    def has_vbmi(self) -> bool:
        return "avx512vbmi" in self.features

    def look_up(self, table: Value, indices: Value) -> Value:
        """Return `table[indices]` for a table of 16 to 128 bytes. VBMI and portable allow 256."""
        size, lanes = table.lanes, indices.lanes
        if self.shuffle_intrinsic is None:
            if size > 16:
                return ir.stack([table[indices[lane].to(I32)] for lane in range(lanes)])
            result = indices
            for index in range(16):
                result = table[index].where(indices.equals(index), result)
            return result
        if lanes < self.vector_bytes:
            return self.look_up(table, ir.concatenate([indices, indices])).split(2)[0]
        if size > self.table_bytes:  # x86 ignores the index bit that selects the half
            wrapped = indices & size // 2 - 1 if "dotprod" in self.features else indices
            lower, upper = (self.look_up(part, wrapped) for part in table.split(2))
            return upper.where((indices.view(I16) << 9 - size.bit_length()).view(I8) < 0, lower)

        def repeat_part(start: int, width: int) -> Value:
            return table.shuffle((start + lane % width) % size for lane in range(lanes))

        if size > 16 and self.has_vbmi:
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            operands = [repeat_part(0, 64), indices, repeat_part(64, 64)]
        else:
            name = self.shuffle_intrinsic.format(register_count=size // 16)
            operands = [*(repeat_part(start, 16) for start in range(0, size, 16)), indices]
        return _call_per_register(name, I8, self.vector_bytes, *operands)

    def half_to_float(self, patterns: Value) -> Value:
        if self.features:
            return patterns.view(F16).to(F32)
        # LLVM would call a library routine that Numba does not link.
        wide = patterns.to(I32)
        magnitude = ((wide & 0x7FFF) << 13).view(F32) * 2.0**112
        return (magnitude.view(I32) | (wide & 0x8000) << 16).view(F32)


_AVX2, _AVX2_SHUFFLE = ("avx2", "fma", "f16c"), "llvm.x86.avx2.pshuf.b"
_AVX512, _AVX512_SHUFFLE = ("avx512vnni", "avx512bw"), "llvm.x86.avx512.pshuf.b.512"
_ARM_SHUFFLE = "llvm.aarch64.neon.tbl{register_count}.v16i8"
_AVX512_BLOCKS, _SMALL_BLOCKS = ((1, 1), (2, 2), (4, 2), (8, 2)), ((1, 2), (2, 2), (4, 1))
_VNNI = InstructionSet("AVX-512 VNNI", _AVX512, 64, _VnniDot, _AVX512_SHUFFLE, _AVX512_BLOCKS)

# Ordered from fastest to slowest.
INSTRUCTION_SETS = (
    replace(_VNNI, name="AVX-512 VBMI", features=(*_AVX512, "avx512vbmi"), table_bytes=128),
    _VNNI,
    InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), 32, _VnniDot, _AVX2_SHUFFLE, _SMALL_BLOCKS),
    InstructionSet("AVX2", _AVX2, 32, _Avx2Dot, _AVX2_SHUFFLE, ((1, 4), (2, 1), (4, 1))),
    InstructionSet("Arm dot product", ("dotprod",), 16, _ArmDot, _ARM_SHUFFLE, _SMALL_BLOCKS, 64),
    InstructionSet("portable", (), 16, DotAccumulator, None, ((1, 1), (2, 1))),
)


@cache
def detect_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that Numba's target processor supports, fastest first."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith("arm64-apple"):  # LLVM lists no features there
        enabled.add("dotprod")
    return [entry for entry in INSTRUCTION_SETS if enabled.issuperset(entry.features)]
