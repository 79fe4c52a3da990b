"""The dtype of large matmuls."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

# KL(float32 ‖ matmul dtype) of the original, in nats per token, above which float32 is used.
MAX_COMPUTE_KL = 0.003

_matmul_dtype = ContextVar[torch.dtype | None]("matmul_dtype", default=None)


def use_matmul_dtype(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Make `get_matmul_dtype` return `dtype` inside a `with` statement."""
    return _matmul_dtype.set(dtype)


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that `device` multiplies fastest: bfloat16, int16 or float32."""
    if selected_dtype := _matmul_dtype.get():
        return selected_dtype
    if device.type != "cpu":
        is_native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if is_native else torch.float32
    if torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.int16 if torch.backends.cpu.get_cpu_capability() == "AVX2" else torch.float32


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of a matmul's operands and result. int16 exists only inside its kernel."""
    return torch.bfloat16 if get_matmul_dtype(device) == torch.bfloat16 else torch.float32


def get_widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@contextmanager
def use_default_torch_modes(device: torch.device) -> Iterator[None]:
    """Override the caller's default dtype, TF32, inference mode, gradient mode and autocast."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        if (precision := backend.matmul.fp32_precision) in ("tf32", "bf16"):
            stack.callback(setattr, backend.matmul, "fp32_precision", precision)
            backend.matmul.fp32_precision = "ieee"
        no_autocast = torch.autocast(device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), no_autocast:
            yield
