"""Replacements for the tensor and storage methods and factory functions that involve a device."""

import sys
from functools import wraps

import torch
from torch import Tensor, UntypedStorage
from torch._C import TensorBase

from simulated_cuda.dispatch import check_generator, device_generators
from simulated_cuda.memory import (
    CPU,
    CUDA,
    DEVICE,
    HOST,
    PINNED,
    get_space,
    is_cuda_device,
    is_on_device,
    set_space,
)

_FACTORIES = """empty zeros ones full arange linspace logspace eye rand randn randint randperm
    empty_strided tril_indices triu_indices scalar_tensor from_file empty_like zeros_like ones_like
    full_like rand_like randn_like randint_like"""
_FACTORY_METHODS = "new_empty new_zeros new_ones new_full new_empty_strided"
_HOST_KERNEL_PACKAGE = "menobit.kernels.matmul.cpu"  # passes addresses to Numba, and not arrays


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if is_cuda_device(device):
            device_generators[generator._cdata] = generator
        return generator

    @property
    def device(self):
        return CUDA if self._cdata in device_generators else CPU


class _Transfer(torch.autograd.Function):
    """A copy between devices, whose gradient is copied in the other direction."""

    @staticmethod
    def forward(context, tensor, device, dtype, non_blocking, memory_format):
        context.source = tensor.device, tensor.dtype
        options = {"device": device, "dtype": dtype, "memory_format": memory_format}
        result = torch.empty_like(tensor, **options, pin_memory=non_blocking and device == CPU)
        return result.copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.source), None, None, None, None


def create_patches():
    def patch_query(name, device_value, base=TensorBase):
        get_value = getattr(base, name).__get__
        return property(lambda self: device_value if is_on_device(self) else get_value(self))

    def encode_one_hot(indices, num_classes=-1):
        """Omit the range check, which synchronizes, and which torch runs only on a CPU."""
        if not is_on_device(indices) or num_classes < 0:
            return one_hot(indices, num_classes)
        return indices.new_zeros(*indices.shape, num_classes).scatter_(-1, indices[..., None], 1)

    one_hot = torch.nn.functional.one_hot
    tensor_methods = {
        "device": patch_query("device", CUDA),
        "is_cuda": patch_query("is_cuda", True),
        "is_cpu": patch_query("is_cpu", False),
        "get_device": lambda self: 0 if is_on_device(self) else -1,
        "to": _convert_tensor,
        "cpu": lambda self, **options: self.to(CPU, **options),
        "cuda": lambda self, device=None, **options: self.to(CUDA, **options),
        "type_as": lambda self, other: self.to(other),
        "tolist": lambda self: TensorBase.tolist(self.cpu() if is_on_device(self) else self),
        "numpy": _convert_to_numpy,
        "data_ptr": _get_address,
        "pin_memory": _pin_tensor,
        "is_pinned": lambda self: get_space(self) is PINNED,
        "record_stream": lambda self, stream: None,
        "new_tensor": lambda self, data, **options: torch.tensor(
            data, **{"dtype": self.dtype, "device": self.device} | options
        ),
    }
    return {
        Tensor: tensor_methods
        | {name: _wrap_factory(getattr(Tensor, name)) for name in _FACTORY_METHODS.split()},
        UntypedStorage: {
            "device": patch_query("device", CUDA, torch._C.StorageBase),
            "to": _copy_storage,
            "cuda": lambda self, device=None, non_blocking=False: _copy_storage(self, device=CUDA),
            "clone": lambda self: _copy_storage(self, device=self.device),
        },
        torch: {name: _wrap_factory(getattr(torch, name)) for name in _FACTORIES.split()}
        | {
            name: _wrap_constructor(getattr(torch, name))
            for name in ("tensor", "as_tensor", "asarray")
        }
        | {"Generator": _Generator},
        torch.nn.functional: {"one_hot": encode_one_hot},
    }


def _convert_tensor(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = CUDA, *args[1:]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **options)
    dtype, memory_format = dtype or tensor.dtype, memory_format or torch.preserve_format
    if device == tensor.device or (is_cuda_device(device) and is_on_device(tensor)):
        device = None
    if device is None or device.type == "meta":
        return TensorBase.to(tensor, device, dtype, copy=copy, memory_format=memory_format)
    return _Transfer.apply(tensor, device, dtype, non_blocking, memory_format)


def _convert_to_numpy(tensor, *, force=False):
    if is_on_device(tensor):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        tensor = tensor.cpu()
    with torch._C._DisableTorchDispatch():
        return TensorBase.numpy(tensor, force=force)


def _get_address(tensor):
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if caller.startswith(_HOST_KERNEL_PACKAGE) and is_on_device(tensor):
        raise RuntimeError(f"{caller} passes the address of device memory to a CPU kernel.")
    return TensorBase.data_ptr(tensor)


def _pin_tensor(tensor):
    if is_on_device(tensor):
        raise RuntimeError("cannot pin a cuda:0 tensor: only dense CPU tensors can be pinned")
    return tensor if tensor.is_pinned() else set_space(tensor.clone(), PINNED)


def _copy_storage(storage, *, device, non_blocking=False):
    result = UntypedStorage(storage.nbytes())
    result.memory_space = DEVICE if is_cuda_device(device) else HOST
    return result.copy_(storage, non_blocking)


def _wrap_factory(factory):
    @wraps(factory)
    def create_tensor(*args, pin_memory=False, **options):
        if (device := options.get("device")) is None:
            template = options.get("out", args[0] if args else None)
            is_for_device = isinstance(template, Tensor) and is_on_device(template)
        elif is_for_device := is_cuda_device(device):
            options["device"] = CPU
        if pin_memory and is_for_device:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        check_generator(options.get("generator"), is_for_device)
        with torch._C._DisableTorchDispatch():
            tensor = factory(*args, **options)
        return set_space(tensor, DEVICE if is_for_device else PINNED if pin_memory else HOST)

    return create_tensor


def _wrap_constructor(constructor):
    """Like torch, build the tensor on the host, and then make a blocking copy."""

    def download_scalars(data):
        if type(data) in (list, tuple):
            return [*map(download_scalars, data)]
        return data.cpu() if isinstance(data, Tensor) and is_on_device(data) else data

    @wraps(constructor)
    def create_tensor(data, *args, device=None, pin_memory=False, **options):
        if isinstance(data, Tensor):
            return constructor(data.to(device=device), *args, **options)
        if is_cuda_device(device):
            tensor = constructor(download_scalars(data), *args, device=CPU, **options)
            return tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        if device is not None:
            options["device"] = device
        tensor = constructor(download_scalars(data), *args, **options)
        return tensor.pin_memory() if pin_memory else tensor

    return create_tensor
