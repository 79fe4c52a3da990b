"""Compilation of kernel specifications to machine code, through Numba and its disk cache."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Protocol

from numba import cfunc, types
from numba.extending import intrinsic

from menobit.kernels.caching import compute_digest, prepare_caching
from menobit.kernels.matmul.cpu.ir_builder import Program


class KernelSpec(Hashable, Protocol):
    """A frozen dataclass whose `repr` determines its generated code."""

    def emit(self, program: Program) -> None: ...


_specs: dict[str, KernelSpec] = {}


def compile_kernel(spec: KernelSpec) -> int:
    """Return the address of the compiled task."""
    return int(_compile_task(spec).address)


def define_task(function: Callable[..., Any]) -> Callable[[], Any]:
    """Return a function that lazily compiles `function` as the C `task(begin, end, job)`."""
    signature = types.void(types.int64, types.int64, types.voidptr)
    return cache(
        lambda: cfunc(signature, cache=prepare_caching(function), error_model="numpy")(function)
    )


@cache
def _compile_task(spec: KernelSpec) -> Any:
    name = f"{type(spec).__name__}_{compute_digest(repr(spec).encode())}"
    _specs[name] = spec

    def task(begin: int, end: int, job: Any) -> None:
        _emit_body(name, begin, end, job)

    task.__name__ = name
    return define_task(task)()


@intrinsic(prefer_literal=True)
def _emit_body(_: Any, name: Any, begin: Any, end: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _specs[name.literal_value].emit(Program(builder, *arguments[1:]))

    return types.void(name, begin, end, job), generate
