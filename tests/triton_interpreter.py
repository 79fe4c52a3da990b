"""Without a GPU, select Triton's interpreter. This must happen before Triton is imported."""

import os
from types import SimpleNamespace

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")


def create_gpu_properties(major, minor, sm_count, shared_kilobytes):
    """Return a stub for the result of `torch.cuda.get_device_properties`."""
    return SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=sm_count,
        shared_memory_per_block_optin=1024 * shared_kilobytes,
    )


GPUS = {
    80: create_gpu_properties(8, 0, 108, 163),
    86: create_gpu_properties(8, 6, 82, 99),
    90: create_gpu_properties(9, 0, 132, 227),
}


def patch_bfloat16(monkeypatch):
    """Fix the interpreter's bfloat16, which truncates and does integer arithmetic on the bits."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widen_handle(value):
        if not isinstance(value, TensorHandle) or value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle((value.data.astype("uint32") << 16).view("float32"), tl.float32)

    def narrow_handle(value):
        bits = torch.tensor(value.data).bfloat16().view(torch.uint16).numpy()
        return TensorHandle(bits, tl.bfloat16)

    def patch_method(name, get_result_dtype):
        original = getattr(InterpreterBuilder, name)

        def call_in_float32(builder, *arguments):
            is_narrow = get_result_dtype(*arguments).scalar == tl.bfloat16
            wide = [
                tl.float32 if is_narrow and isinstance(value, tl.dtype) else value
                for value in arguments
            ]
            result = original(builder, *map(widen_handle, wide))
            return narrow_handle(result) if is_narrow else result

        monkeypatch.setattr(InterpreterBuilder, name, call_in_float32)

    def create_constant(builder, value):
        return narrow_handle(builder.get_fp32(value))

    monkeypatch.setattr(InterpreterBuilder, "get_bf16", create_constant)
    patch_method("cast_impl", lambda value, dtype: dtype)
    patch_method("binary_op", lambda left, *_: left.dtype)
    patch_method("create_dot", lambda left, right, sums, *_: sums.dtype)


def check_memory_accesses(monkeypatch):
    """Assert that every load and store is aligned and inside one of the kernel's tensors."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    tensors, launch = [], GridExecutor.__call__

    def record_launch(executor, *arguments, **options):
        tensors[:] = [value for value in arguments if isinstance(value, torch.Tensor)]
        return launch(executor, *arguments, **options)

    def patch_access(name, mask_index):
        original = getattr(InterpreterBuilder, name)

        def check_access(builder, pointers, *rest):
            if (addresses := pointers.data[rest[mask_index].data.astype(bool)]).size:
                size = pointers.get_element_ty().primitive_bitwidth // 8
                first, end = int(addresses.min()), int(addresses.max()) + size
                assert any(
                    0 <= first - tensor.data_ptr() <= end - tensor.data_ptr() <= tensor.nbytes
                    for tensor in tensors
                )
                assert not (addresses % size).any()
            return original(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, check_access)

    monkeypatch.setattr(GridExecutor, "__call__", record_launch)
    patch_access("create_masked_load", 0)
    patch_access("create_masked_store", 1)
