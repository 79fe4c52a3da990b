"""A simulated MPS device: that of `simulated_cuda` under another name, with MPS's restrictions.

It fails on mixed devices, on a dtype or operator that MPS lacks, and on use by a second thread,
since torch shares one Metal command buffer. It cannot show Metal's numerics, speed or memory.
"""

import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import torch
import yaml
from simulated_cuda import dispatch, tensor_api
from simulated_cuda.memory import DEVICE, is_on_device, set_space
from simulated_cuda.trace import record_trace

from menobit.pipeline import estimates

MPS = torch.device("mps", 0)
_TOTAL_BYTES = 16 * 10**9
_MISSING_DTYPES = {torch.float64, torch.complex128, torch.float8_e5m2}
_FLOAT8_DTYPES = {torch.float8_e4m3fn, torch.float8_e8m0fnu}
_FLOAT8_OPERATORS = {"_to_copy", "copy_", "clone", "cat", "gather", "constant_pad_nd", "eq", "ne"}
# torch selects these inside a composite operator, and only for the tensors' real device.
_CPU_VARIANTS = ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn")
_check_cuda_operator, _start_thread = dispatch._check_operator, threading.Thread.start


@contextmanager
def simulate_mps():
    """Provide `mps:0`, and yield a `Trace`."""

    def start_with_device_rules(thread):
        thread.run = dispatch.use_device_rules()(thread.run)
        _start_thread(thread)

    torch.utils._device._device_constructors()  # caches the unpatched factory functions
    with ExitStack() as stack:
        renamed = {"CUDA": MPS, "is_cuda_device": _is_mps_device, "set_space": _check_and_set_space}
        stack.enter_context(patch.multiple(tensor_api, **renamed))
        patches = tensor_api.create_patches()
        patches[torch.Tensor]["is_mps"] = patches[torch.Tensor].pop("is_cuda")
        patches[torch.UntypedStorage]["mps"] = patches[torch.UntypedStorage].pop("cuda")
        patches |= {
            dispatch: {"_check_operator": _check_operator, "set_space": _check_and_set_space},
            estimates: {"_measure_macs_per_second": lambda device, dtype: 1e12},
            threading.Thread: {"start": start_with_device_rules},
            torch.backends.mps: {"is_available": lambda: True},
            torch.mps: {"recommended_max_memory": lambda: _TOTAL_BYTES},
        }
        for owner, attributes in patches.items():
            stack.enter_context(patch.multiple(owner, **attributes))
        stack.enter_context(dispatch.use_device_rules())
        yield stack.enter_context(record_trace())


def _is_mps_device(device):
    return device is not None and torch.device(device).type == "mps"


def _check_and_set_space(tensor, space):
    if space is DEVICE:
        if tensor.dtype in _MISSING_DTYPES:
            raise TypeError(f"MPS does not support {tensor.dtype}.")
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("A second thread uses MPS.")
    return set_space(tensor, space)


def _check_operator(rules, tensors, *arguments):
    has_float8 = any(is_on_device(t) and t.dtype in _FLOAT8_DTYPES for t in tensors)
    if rules.name in _list_missing_operators() or (
        has_float8 and rules.name not in _FLOAT8_OPERATORS
    ):
        raise NotImplementedError(f"{rules.name} is not implemented for {tensors[0].dtype} on MPS.")
    _check_cuda_operator(rules, tensors, *arguments)


@cache
def _list_missing_operators():
    """Return those of which torch's own table has a CPU kernel, and none for MPS."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    keys = {}
    for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader):
        name = entry["func"].partition("(")[0].partition(".")[0]
        keys.setdefault(name, set()).update(", ".join(entry.get("dispatch", ())).split(", "))
    return {
        name
        for name, found in keys.items()
        if "CPU" in found and not name.startswith(_CPU_VARIANTS)
        if not any(key.startswith(("MPS", "Composite")) for key in found)
    }
