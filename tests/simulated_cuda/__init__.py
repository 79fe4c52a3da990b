"""A simulated CUDA device, for machines without one.

A device tensor is a CPU tensor whose storage has a tag (`memory.py`). A dispatch mode propagates
the tags and applies CUDA's rules (`dispatch.py`). The parts of torch's Python API that name a
device are patched (`tensor_api.py`, `runtime.py`).

Not simulated: CUDA graphs, a second GPU, races between kernels on different streams, a CUDA default
device, and CUDA's numerics. Autocast follows the CPU's operator lists.
"""

import threading
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # binds torch's functions on import, so it must not see the patches

from simulated_cuda import kernels, runtime, tensor_api
from simulated_cuda.dispatch import use_device_rules
from simulated_cuda.trace import record_trace, report_real_synchronizations

HAS_GPU = torch.cuda.is_available()


@contextmanager
def simulate_cuda(interpret_kernels=False):
    """Provide `cuda:0` to this thread and those that it starts, and yield a `Trace`.

    Without `interpret_kernels`, faster equivalents replace menobit's Triton kernels.
    """
    start_thread = threading.Thread.start

    def start_with_device_rules(thread):
        thread.run = use_device_rules()(thread.run)
        start_thread(thread)

    torch.utils._device._device_constructors()  # caches the unpatched factory functions
    patches = {
        threading.Thread: {"start": start_with_device_rules},
        **kernels.create_patches(interpret_kernels),
    }
    with ExitStack() as stack:
        for group in (patches, tensor_api.create_patches(), runtime.create_patches()):
            for owner, attributes in group.items():
                stack.enter_context(patch.multiple(owner, **attributes))
        stack.callback(runtime.complete_all_copies)
        stack.enter_context(use_device_rules())
        yield stack.enter_context(record_trace())


@contextmanager
def use_cuda():
    """Yield a `Trace` of the real GPU if there is one, and otherwise of the simulated one."""
    if HAS_GPU:
        with report_real_synchronizations(), record_trace() as trace:
            yield trace
    else:
        with simulate_cuda() as trace:
            yield trace
