"""CUDA's rules for each operator: which operands it accepts, and whether it synchronizes."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from simulated_cuda.memory import DEVICE, HOST, PINNED, UNDECIDED, get_space, set_space
from simulated_cuda.runtime import (
    complete_downloads_into,
    enqueue_download,
    enqueue_upload,
    get_current_stream,
)
from simulated_cuda.trace import record_host_copy

# These return a Python value, have a data-dependent output shape, or check LAPACK's `info`.
_SYNCHRONIZING = """_local_scalar_dense equal allclose nonzero masked_select bincount _unique
    _unique2 unique_dim unique_consecutive unique_dim_consecutive _linalg_check_errors _linalg_eigh
    _linalg_svd linalg_eig linalg_lstsq linalg_pinv linalg_matrix_exp cholesky cholesky_inverse"""
_SCALAR_FILLS = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}  # call `value.item()`
_ACCEPTING_HOST_SCALARS = {*_SCALAR_FILLS, "fill", "fill_", "where", "floor_divide", "rsub"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FLOAT_ONLY = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv", "dot"}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}

device_generators = {}  # by `_cdata`, since the dispatcher passes a new Python object


class _Rules(NamedTuple):
    name: str
    composite_key: DispatchKey | None  # of a kernel whose inner operators are checked instead
    is_view: bool
    has_cuda_kernel: bool
    accepts_host_scalars: bool
    always_synchronizes: bool


class _DeviceMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # omits a wrapper that costs more than a small operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not _PLAIN_TYPES.issuperset(types):
            return NotImplemented
        rules, kwargs = _get_rules(operator), kwargs or {}
        if rules.composite_key:
            with use_device_rules():
                return operator._op_dk(rules.composite_key, *args, **kwargs)
        if rules.is_view:
            return operator._op(*args, **kwargs)
        tensors = _list_tensors((*args, *kwargs.values()))
        spaces = [*map(get_space, tensors)]
        if DEVICE in spaces:
            if rules.name == "copy_":
                return _copy_tensor(operator, *args, **kwargs)
            _check_operator(rules, tensors, spaces, args, kwargs)
            space = DEVICE
        elif HOST in spaces or PINNED in spaces:
            return operator._op(*args, **kwargs)
        else:
            space = UNDECIDED
        result = operator._op(*args, **kwargs)
        if space is DEVICE and rules.name in ("mm", "bmm") and result.dtype == torch.float32:
            result.mul_(1 + 2**-23)  # cuBLAS sums in another order than the host's BLAS
        for output in _list_tensors([result]):
            set_space(output, space)
        return result


@contextmanager
def use_device_rules():
    _push_mode(_DeviceMode())
    try:
        yield
    finally:
        _pop_mode()


def check_generator(generator, is_for_device):
    if generator is not None and (generator._cdata in device_generators) != is_for_device:
        expected, actual = ("cuda", "cpu") if is_for_device else ("cpu", "cuda")
        raise RuntimeError(
            f"Expected a '{expected}' device type for generator but found '{actual}'"
        )


@cache
def _get_rules(operator):
    def has_kernel(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

    name, key = operator._opname, None
    if operator.namespace == "menobit":
        key = DispatchKey.CompositeExplicitAutograd
    elif operator.namespace == "prim":  # attribute queries, which the dispatcher does not know
        return _Rules(name, None, True, True, False, False)
    elif has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
        key = DispatchKey.CompositeImplicitAutograd  # arrives undecomposed below autograd
    is_cpu_only = operator.namespace == "mkldnn" or (
        torch.backends.cuda.is_built()
        and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CUDA")
        and not name.startswith(("_scaled_dot_product", "mkldnn_rnn"))  # torch itself selects these
    )
    return _Rules(
        name,
        key,
        is_view=operator.is_view or name == "set_",
        has_cuda_kernel=not is_cpu_only,
        accepts_host_scalars=torch.Tag.pointwise in operator.tags
        or name in _ACCEPTING_HOST_SCALARS
        or name.startswith("_foreach"),
        always_synchronizes=name in _SYNCHRONIZING.split(),
    )


def _list_tensors(values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _list_tensors(value)
    return tensors


def _check_operator(rules, tensors, spaces, args, kwargs):
    """Raise or synchronize as CUDA does, for an operator with an operand on the device."""
    name = rules.name
    if not rules.has_cuda_kernel or (name in _FLOAT_ONLY and not args[0].is_floating_point()):
        raise NotImplementedError(f"{name} is not implemented for {tensors[0].dtype} on CUDA.")
    if name in _INDEXING:
        return _check_indexing(name, *args)
    if HOST in spaces or PINNED in spaces:
        outputs = [args[0]] if name.endswith("_") else _list_tensors([kwargs.get("out")])
        for tensor in filter(_is_on_host, tensors):
            if tensor.ndim or not rules.accepts_host_scalars or any(tensor is t for t in outputs):
                _raise_mixed_devices(name)
    if kwargs:
        check_generator(kwargs.get("generator"), is_for_device=True)
    if (
        rules.always_synchronizes
        or kwargs.get("check_errors")
        or (name == "repeat_interleave" and kwargs.get("output_size") is None)
        or (name == "histc" and not any(args[2:]))
        or (name in _SCALAR_FILLS and len(tensors) == 3 and spaces[2] is DEVICE)
    ):
        get_current_stream().synchronize(name)
    return None


def _check_indexing(name, tensor, indices, values=None, accumulate=False, *_):
    indices = _list_tensors(indices)
    has_host_values = values is not None and _is_on_host(values)
    if _is_on_host(tensor) or (has_host_values and values.ndim):
        _raise_mixed_devices(name)
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    if any(map(_is_on_host, indices)):
        get_current_stream().synchronize(f"{name} with host indices")
    elif has_mask and not (has_host_values and len(indices) == 1 and not accumulate):
        get_current_stream().synchronize(f"{name} with a mask")  # otherwise it is `masked_fill_`
    elif has_host_values and not has_mask:
        get_current_stream().synchronize(f"{name} with a host scalar")


def _copy_tensor(operator, destination, source, non_blocking=False):
    if get_space(source) is PINNED:
        complete_downloads_into(source)
    operator._op(destination, source)
    if get_space(destination) is UNDECIDED:
        return set_space(destination, DEVICE)
    if not destination.numel():
        return destination
    if _is_on_host(destination):
        record_host_copy("copy to the host")
        if non_blocking and get_space(destination) is PINNED:
            enqueue_download(destination)
        else:  # CUDA also blocks on a "non-blocking" copy into pageable memory
            get_current_stream().synchronize("copy to the host")
    elif _is_on_host(source):
        if not non_blocking:
            get_current_stream().synchronize("copy to the device")
        elif get_space(source) is PINNED:
            enqueue_upload(source)
    return destination


def _is_on_host(tensor):
    return get_space(tensor) in (HOST, PINNED) and not tensor.is_meta


def _raise_mixed_devices(name):
    raise RuntimeError(
        f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
    )
