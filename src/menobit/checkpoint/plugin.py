"""The `HfQuantizer` that handles checkpoints in `from_pretrained` and `save_pretrained`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer

from menobit.checkpoint.config import MenobitConfig
from menobit.checkpoint.manifest import (
    CHECKSUM_KEY,
    Manifest,
    collect_checkpoint,
    get_tensor_identity,
)
from menobit.checkpoint.meta_model import check_keys_match, map_checkpoint_names, pack_meta_model
from menobit.checkpoint.reading import CheckpointReader
from menobit.checkpoint.replacing import record_checkpoint
from menobit.checkpoint.transformers_models import detach_hf_quantizer, finish_loading
from menobit.checkpoint.transformers_saving import remove_import_guard, requested_state_dict
from menobit.errors import MenobitError
from menobit.models.loading.lazy_tensors import strip_wrappers
from menobit.nn.experts import SplitModule, join_experts, split_experts
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.packed_layers import find_packed_matrices, unpack_layers


class BaseHfQuantizer(HfQuantizer):
    """What loading a checkpoint and quantizing float weights have in common."""

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(devices) > 1 or devices & {"disk", "meta"}:
            raise MenobitError(
                "A packed model loads onto one device, and cannot be offloaded, but device_map "
                f"uses {', '.join(sorted(devices))}."
            )

    def update_device_map(self, device_map: Any) -> Any:
        """Fill the first GPU, where "auto" would divide even a small model among all of them."""
        return "sequential" if device_map == "auto" else device_map


class MenobitHfQuantizer(BaseHfQuantizer):
    """transformers memory-maps the packed tensors, and `CheckpointReader` then reads them."""

    requires_calibration = True  # only loads checkpoints that are already quantized

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that sees the config before transformers looks for the weights."""
        remove_import_guard(config)
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise MenobitError("A packed model must be loaded from a directory, not a state_dict.")
        manifest = Manifest.from_dict(self.quantization_config.to_dict())
        self._reader = reader = CheckpointReader(list(map(Path, checkpoint_files)), manifest)
        if manifest.splits_experts:
            split_experts(model)
            for module in model.modules():
                if any(isinstance(child, SplitModule) for child in module.children()):
                    module._is_hf_initialized = True  # its initializer needs the fused parameters
        self._names = names = map_checkpoint_names(model, [*reader.specs, *manifest.tied])
        renamed = manifest.rename_tensors(names)
        packings, tied = renamed.packings, dict(renamed.tied)
        specs = {names[name]: spec for name, spec in reader.specs.items() if name in names}
        # The config may tie a tensor that is not stored, such as a new head, to one that is.
        for alias, name in model.all_tied_weights_keys.items():
            if alias not in specs and tied.get(name, name) in specs:
                tied.setdefault(alias, tied.get(name, name))
        missing = model.state_dict().keys() - specs.keys() - tied.keys()
        if type(model).__name__ in (model.config.architectures or ()):
            check_keys_match(model, missing, {*reader.specs, *manifest.tied} - names.keys())
        else:  # another class has its own head, which is newly initialized
            check_keys_match(model, [n for n in missing if _is_in_base_model(model, n)], ())
        _apply_dtype_plan(model, list(packings))
        pack_meta_model(model, Manifest(packings, tied), specs)
        self._packed, self._tied = set(packings), tied
        parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        model.all_tied_weights_keys = {
            alias: name for alias, name in tied.items() if name in parameters or name in packings
        }

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Return True so that transformers does not compare the bytes with the float shape."""
        return param_name in self._packed

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        return []  # tensors are stored under the model's own names, and bytes cannot be fused

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        state = model.state_dict(keep_vars=True)

        def set_tensor(name: str, values: Tensor) -> None:
            if isinstance(state[name], nn.Parameter):
                state[name].data = values
            else:
                setattr(*get_tensor_owner(model, name), values)
                state[name] = values

        # Release the memory-mapped file first, since some of its pages are resident.
        for name in self._names.values():
            set_tensor(name, torch.empty_like(state[name]))
        for key, tensor in self._reader.iterate_tensors():
            if key in self._names:
                set_tensor(self._names[key], tensor.to(state[self._names[key]]))
        for alias, name in self._tied.items():
            setattr(*get_tensor_owner(model, alias), state[name])
        model.to(state[next(iter(self._names.values()))].device)  # moves unstored tensors
        finish_loading(model, self._reader)  # attaches a new quantizer, which has no reader

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        state_dict = requested_state_dict.get()
        if getattr(model, "_hf_peft_config_loaded", False):
            return state_dict, {}  # only the adapter is saved
        overrides = None if state_dict is None else _validate_state_dict(model, state_dict)
        manifest, tensors, metadata = collect_checkpoint(model, overrides)
        model.config.quantization_config = MenobitConfig.from_dict(manifest.to_dict())
        model._weight_conversions, model._keys_to_ignore_on_save = [], None
        record_checkpoint(model, metadata[CHECKSUM_KEY])
        return tensors, metadata

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Each layer keeps its dtype by default. `config.dtype` may be outdated, or a string."""
        unpack_layers(model)
        join_experts(model)
        detach_hf_quantizer(model)
        return model if dtype is None else model.to(dtype)


def _is_in_base_model(model: Any, name: str) -> bool:
    is_inside = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return is_inside and "pooler" not in name.split(".")


def _apply_dtype_plan(model: Any, names: list[str]) -> None:
    """Keep in float32 the layers that overflow in half precision, such as T5's `wo`."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name in names:
            if re.search(pattern.replace("*", ".*"), name):
                get_tensor_owner(model, name)[0].to(dtype)


def _validate_state_dict(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a tensor for each of the model's keys, or raise if the result would not load.

    Tied tensors may be given under any of their names, and a packed matrix as bytes or as floats.
    """
    own_state, given_packings = model.state_dict(), _get_packings(state_dict)
    if state_dict.keys() - own_state.keys():
        state_dict = strip_wrappers(state_dict)
    if unexpected_names := state_dict.keys() - own_state.keys():
        raise MenobitError(f"state_dict has {min(unexpected_names)}, which the model lacks.")
    own_packings = _get_packings(own_state)
    for prefix, packings in given_packings.items():
        if packings != own_packings.get(prefix):  # two formats can have the same size in bytes
            raise MenobitError(f"state_dict packs {prefix[:-1]} differently from the model.")
    tied_names = defaultdict(list)
    for name, tensor in own_state.items():
        tied_names[get_tensor_identity(tensor) if tensor.numel() else name].append(name)
    tensors: dict[str, Tensor] = {}
    for names in tied_names.values():
        tensors |= dict.fromkeys(names, _get_tied_tensor(state_dict, names))
    for name, tensor in tensors.items():
        expected = own_state[name]
        if tensor.is_floating_point() and expected.dtype == torch.uint8:
            expected = getattr(*get_tensor_owner(model, name))  # the float view of a packed matrix
        are_floats = tensor.is_floating_point() and expected.is_floating_point()
        if tensor.shape != expected.shape or not (are_floats or tensor.dtype == expected.dtype):
            raise MenobitError(
                f"state_dict has {name} as {tensor.dtype} {tuple(tensor.shape)}, and the model as "
                f"{expected.dtype} {tuple(expected.shape)}."
            )
    if all(tensors[name].is_floating_point() for name in find_packed_matrices(model)):
        raise MenobitError("state_dict has no packed matrix. Call menobit.dequantize first.")
    return tensors


def _get_packings(state_dict: Mapping[str, Tensor]) -> dict[str, object]:
    """Return the packings that each packed layer recorded in `_metadata`, by key prefix."""
    metadata = getattr(state_dict, "_metadata", {})
    packings = {f"{path}.": entry.get("packings") for path, entry in metadata.items()}
    return strip_wrappers({prefix: value for prefix, value in packings.items() if value})


def _get_tied_tensor(state_dict: Mapping[str, Tensor], names: list[str]) -> Tensor:
    if not (given_names := [name for name in names if name in state_dict]):
        raise MenobitError(f"state_dict lacks {names[0]}, without which it cannot be loaded.")
    tensor = state_dict[first := given_names[0]].detach()
    for name in given_names[1:]:
        if not torch.equal(state_dict[name].to(tensor.device), tensor):
            raise MenobitError(f"The model ties {name} to {first}, but they differ in state_dict.")
    return tensor
