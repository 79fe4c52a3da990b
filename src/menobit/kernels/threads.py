"""Parallel loops on torch's thread pool, so that no second pool busy-waits against it."""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I64 = ir.IntType(64)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@cache
def load_parallel_for() -> Any:
    """Return `torch_parallel_for(begin, end, grain_size, task, job)` from torch's stable C ABI."""
    directory = Path(torch.__file__).parent / "lib"
    [library] = (path for path in directory.glob("*torch_cpu.*") if path.suffix != ".lib")
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 5
    return function


def get_parallel_for_address() -> int:
    return ctypes.cast(load_parallel_for(), ctypes.c_void_p).value or 0


def run_parallel(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Run `kernel(begin, end, *arguments)`, which must release the GIL, over `range(count)`."""
    kernel(0, 0, *arguments)  # compiles here, where an exception or Ctrl-C can propagate
    completed: list[int] = []
    errors: list[BaseException] = []

    def task(begin: int, end: int, _: object) -> None:
        try:
            kernel(begin, end, *arguments)
            completed.append(end - begin)
        except BaseException as error:  # ctypes would print and discard it
            errors.append(error)

    callback = _Task(task)
    load_parallel_for()(0, count, 1, ctypes.cast(callback, ctypes.c_void_p).value, 0)
    arguments = ()  # ctypes keeps `task` in a reference cycle, which must not retain large arrays
    if errors or sum(completed) != count:  # only Ctrl-C can raise outside the `try`
        raise errors[0] if errors else KeyboardInterrupt


@intrinsic
def parallel_for(_: Any, address: Any, count: Any, grain_size: Any, task: Any, job: Any) -> Any:
    """Call `torch_parallel_for` from Numba. `address` is an argument to keep callers cacheable."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = ir.FunctionType(ir.IntType(32), [_I64] * 5).as_pointer()
        builder.call(builder.inttoptr(arguments[0], pointer_type), [_I64(0), *arguments[1:]])

    return types.void(*[types.int64] * 5), generate
