"""Running Triton kernels on the simulated device: in the interpreter, or as faster equivalents."""

from dataclasses import is_dataclass
from importlib.util import find_spec
from pkgutil import resolve_name

from torch import Tensor

from menobit.kernels.quantize import trellis
from menobit.kernels.quantize.self_check import CheckedKernel
from menobit.pipeline import estimates
from simulated_cuda.memory import CPU, DEVICE, HOST, get_space, set_space, suspend_simulation

# By `CheckedKernel.name`. Any other kernel runs as its torch reference, which is much slower.
_NUMBA_SELECTORS = {
    "gptq": "select_gptq_kernel",
    "lattice": "select_gptq_kernel",
    "annealing": "select_annealing_kernel",
}


def create_patches(interpret_kernels):
    # The estimate times matmuls of a size that suits a GPU, which take a CPU core many seconds.
    patches = {estimates: {"_measure_macs_per_second": lambda device, dtype: 1e14}}
    if not interpret_kernels:
        patches[CheckedKernel] = {"select_function": _select_equivalent}
    if find_spec("triton"):
        from triton.runtime.interpreter import GridExecutor

        from menobit.nn import triton_matmul

        patches[GridExecutor] = {"__call__": _wrap_kernel(GridExecutor.__call__)}
        patches[triton_matmul] = (
            {"_variants": {}} if interpret_kernels else {"_get_kernel": lambda *_: None}
        )
    return patches


def _select_equivalent(kernel, device, *specialization):
    def run_numba_kernel(spec, *args):
        select = resolve_name(f"menobit.kernels.quantize.backends:{_NUMBA_SELECTORS[kernel.name]}")
        return select(spec, CPU, *specialization[1:])(*args)

    if kernel.name == "trellis":
        return _wrap_kernel(trellis.search_window)
    return _wrap_kernel(run_numba_kernel if kernel.name in _NUMBA_SELECTORS else kernel.reference)


def _wrap_kernel(function):
    """Run `function` as one launch: it takes and returns device memory, and never synchronizes."""

    def launch_kernel(*args, **options):
        if any(get_space(tensor) is HOST for tensor in _iterate_tensors([args, options])):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with suspend_simulation():
            result = function(*args, **options)
        for tensor in _iterate_tensors(result):
            set_space(tensor, DEVICE)
        return result

    return launch_kernel


def _iterate_tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _iterate_tensors(item)
    elif isinstance(value, dict):
        yield from _iterate_tensors([*value.values()])
    elif is_dataclass(value):
        yield from _iterate_tensors(getattr(value, "__dict__", ()))
