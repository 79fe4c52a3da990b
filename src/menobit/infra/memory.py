"""Measuring available memory, and returning freed memory to the operating system."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

# A container's limit, in cgroup v2 and v1. psutil does not see it.
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_available_memory(device: torch.device, process_count: int = 1) -> int:
    """Return the free bytes of `device`, for each of `process_count` processes on this machine."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMIT_PATHS) if path.is_file()]
    limits = [int(text) for text in texts if text.isdigit()]
    if device.type == "mps":  # it shares the host's memory, of which Metal may use only a part
        limits.append(get_gpu_memory(device))
    return min([psutil.virtual_memory().available, *limits]) // process_count


def get_gpu_memory(device: torch.device) -> int:
    """Return the total bytes that a GPU can use."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(torch.cuda.get_device_properties(device).total_memory)


@contextmanager
def translate_out_of_memory(replacement: Exception) -> Iterator[None]:
    """Raise `replacement` if a device's allocator fails. Only its message identifies MPS's."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error):
            raise replacement from error
        raise


def get_process_rss() -> int:
    return psutil.Process().memory_info().rss


def trim_heap() -> None:
    """Return the free pages of a fragmented heap to the operating system."""
    if sys.platform == "darwin":
        ctypes.CDLL(None).malloc_zone_pressure_relief(None, ctypes.c_size_t(0))  # all of all zones
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
