"""The memory space of a storage, which is kept as an attribute of the storage."""

import threading
from contextlib import contextmanager

import torch

HOST, PINNED, DEVICE = "host", "pinned", "device"
# C++ allocates temporaries on an operand's real device, which is always the CPU. Such a temporary
# is compatible with both devices, until an in-place operator gives it its operands' memory space.
UNDECIDED = "undecided"
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

_get_storage = torch._C.TensorBase.untyped_storage


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()


def get_space(value):
    """Return the memory space of a tensor or an untyped storage."""
    try:
        storage = value if type(value) is torch.UntypedStorage else _get_storage(value)
    except RuntimeError:  # sparse and oneDNN tensors have no storage
        return UNDECIDED
    return getattr(storage, "memory_space", HOST)


def set_space(tensor, space):
    if tensor.layout is torch.strided and not tensor.is_meta:
        _get_storage(tensor).memory_space = space
    return tensor


def is_on_device(value):
    return get_space(value) is DEVICE and not _thread_state.is_suspended


def is_cuda_device(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


@contextmanager
def suspend_simulation():
    """Make device tensors plain CPU tensors in this thread, as a kernel's implementation needs."""
    was_suspended, _thread_state.is_suspended = _thread_state.is_suspended, True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        _thread_state.is_suspended = was_suspended
