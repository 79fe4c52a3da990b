"""Applying a checkpoint's weight ties and packed layers to a model, before its tensors are read."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from menobit.checkpoint.manifest import Manifest
from menobit.errors import MenobitError
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.matrices import find_matrices
from menobit.nn.packed_layers import pack_layers
from menobit.nn.packed_matrix import PackedMatrix


def pack_meta_model(model: nn.Module, manifest: Manifest, specs: Mapping[str, Tensor]) -> None:
    """Leave the packed bytes on the meta device. Every name must be in `model.state_dict()`."""
    tensors = model.state_dict(keep_vars=True)
    for alias, name in manifest.tied.items():
        _check_shape(alias, tensors[alias], tensors[name].shape)
        if isinstance(tensors[alias], nn.Parameter) is isinstance(tensors[name], nn.Parameter):
            setattr(*get_tensor_owner(model, alias), tensors[name])
    first_names: dict[Tensor, str] = {}
    for name in specs:
        if (other := first_names.setdefault(tensors[name], name)) != name:
            raise MenobitError(f"The model ties {name} to {other}, but the checkpoint does not.")
        if name not in manifest.packings:
            _check_shape(name, tensors[name], specs[name].shape)
    matrices = {matrix.parameter: matrix for matrix in find_matrices(model).values()}
    packed = {}
    for name, packing in manifest.packings.items():
        if (matrix := matrices.get(tensors[name])) is None:
            raise MenobitError(f"{name} is stored packed, but is not a weight matrix in the model.")
        _check_shape(name, matrix.orient_weight(matrix.parameter), packing.layout.shape)
        data = torch.empty(packing.layout.nbytes, dtype=torch.uint8, device="meta")
        packed[matrix] = PackedMatrix(packing, data)
    pack_layers(model, packed)


def map_checkpoint_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """Map stored names to the model's, adding or removing `base_model_prefix` where needed."""
    keys, prefix, names = model.state_dict().keys(), f"{model.base_model_prefix}.", {}
    for name in stored:
        if matches := [n for n in (name, name.removeprefix(prefix), prefix + name) if n in keys]:
            names[name] = matches[0]
    return names


def check_keys_match(model: nn.Module, missing: Collection[str], unused: Collection[str]) -> None:
    for names, problem in ((missing, "it lacks"), (unused, "it has the unexpected key")):
        if names:
            others = f" and {len(names) - 1} more tensors" * (len(names) > 1)
            raise MenobitError(
                f"The checkpoint does not fit this {type(model).__name__}: "
                f"{problem} {min(names)}{others}."
            )


def _check_shape(name: str, tensor: Tensor, stored_shape: tuple[int, ...]) -> None:
    if (expected := tuple(tensor.shape)) != (stored := tuple(stored_shape)):
        raise MenobitError(f"{name} has shape {stored} in the checkpoint, {expected} in the model.")
