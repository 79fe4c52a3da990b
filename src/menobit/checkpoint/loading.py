"""Loading a checkpoint as a packed model, without materializing the float weights."""

import json
import os
from collections import OrderedDict
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
lazy import transformers

from menobit.checkpoint.manifest import QUANT_METHOD, Manifest, find_nonpersistent_buffers
from menobit.checkpoint.meta_model import check_keys_match, pack_meta_model
from menobit.checkpoint.reading import CheckpointReader
from menobit.checkpoint.transformers_models import finish_loading
from menobit.errors import MenobitError
from menobit.infra.devices import parse_device
from menobit.infra.precision import use_default_torch_modes
from menobit.models.loading.files import CONFIG_FILE, ModelFiles
from menobit.nn.experts import split_experts
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.matrices import restore_modules_on_error
from menobit.nn.packed_layers import find_packed_matrices
from menobit.nn.packed_matrix import parse_arithmetic

_FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "subfolder", "token"}


def load(
    directory_or_hub_name: str | os.PathLike[str],
    into: nn.Module | None = None,
    *,
    device: str | torch.device | None = None,
    device_map: Any = None,
    dtype: str | torch.dtype | None = None,
    arithmetic: str | None = None,
    attn_implementation: str | dict[str, str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Return the packed model, in evaluation mode.

    A transformers model is rebuilt from its config. Any other is loaded `into` an instance of the
    float model, which may be on the meta device and supplies the default `device` and `dtype`.
    `device_map`, `attn_implementation` and `options` mean what they do in `from_pretrained`.
    """
    if device is not None and device_map is not None:
        raise MenobitError(f"Give device={device!r} or device_map={device_map!r}, but not both.")
    if "quantization_config" in options:
        raise MenobitError(
            "A checkpoint is already quantized. To quantize a float model while loading it, pass "
            "quantization_config to its from_pretrained."
        )
    dtype = _parse_dtype(options.pop("torch_dtype", None) or dtype)
    options |= {"device_map": device_map, "attn_implementation": attn_implementation}
    options = {name: value for name, value in options.items() if value is not None}
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS & options.keys()}
    if into is not None and options:
        raise MenobitError(f"{min(options)} cannot be used with `into`, which is already built.")
    device = None if device is None else parse_device(device, allow_any_type=True)
    files = _locate_files(
        os.fspath(directory_or_hub_name), revision, trust_remote_code, hub_options
    )
    config = _read_config((directory := files.directory) / CONFIG_FILE)
    record = config["quantization_config"]
    Manifest.from_dict(record)  # validate before downloading any weights
    for group in record["matrices"] if arithmetic is not None else ():
        group["arithmetic"] = parse_arithmetic(str(arithmetic))
    if into is None and not config.get("architectures"):
        raise MenobitError(f"{directory} is not a transformers model: pass a module as `into`.")
    paths = files.fetch_weights()
    with use_default_torch_modes(torch.device("cpu")):
        if into is None:
            model = _load_pretrained(directory, config, dtype, trust_remote_code, options)
            return model if device is None else model.to(device)
        return _load_into(into, CheckpointReader(paths, Manifest.from_dict(record)), device, dtype)


def _locate_files(
    name: str, revision: str | None, with_code: bool, hub_options: dict[str, Any]
) -> ModelFiles:
    if not hub_options:
        return ModelFiles(name, revision, with_code)
    subfolder = hub_options.pop("subfolder", "")
    if not Path(name).expanduser().is_dir():
        suffixes = ("json", "safetensors", *["py"] * with_code)
        patterns = [PurePosixPath(subfolder, f"*.{suffix}").as_posix() for suffix in suffixes]
        try:
            name = snapshot_download(
                name, revision=revision, allow_patterns=patterns, **hub_options
            )
        except (OSError, ValueError) as error:
            raise MenobitError(f"{name} is neither a directory nor on the hub: {error}") from error
        revision = None
    return ModelFiles(str(Path(name, subfolder)), revision, with_code)


def _load_pretrained(
    path: Path, config: dict[str, Any], dtype: Any, is_trusted: bool, options: dict[str, Any]
) -> Any:
    try:
        name, auto_map = config["architectures"][0], config.get("auto_map", {})
        auto_classes = [auto for auto, target in auto_map.items() if target.endswith(f".{name}")]
        if auto_classes and not is_trusted and not hasattr(transformers, name):
            raise MenobitError(
                f"{path} needs to run its own code, and none of it was run. "
                "Read that code, then pass trust_remote_code=True if you trust it."
            )
        class_name = auto_classes[0] if auto_classes and is_trusted else name
        if not hasattr(transformers, class_name):
            raise MenobitError(f"transformers has no class {name}: pass a module as `into`.")
        hf_config, options = transformers.AutoConfig.from_pretrained(
            path, trust_remote_code=is_trusted, return_unused_kwargs=True, **options
        )
        hf_config.quantization_config = config["quantization_config"]
        options.pop("name_or_path", None)
        options.update(dtype=dtype, use_safetensors=True, trust_remote_code=is_trusted)
        return getattr(transformers, class_name).from_pretrained(path, config=hf_config, **options)
    except MenobitError:
        raise
    except Exception as error:  # transformers raises many exception types for a malformed file
        raise MenobitError(f"The model in {path} cannot be rebuilt: {error!s:.300}") from error


def _load_into(
    model: Any, reader: CheckpointReader, device: torch.device | None, dtype: torch.dtype | None
) -> nn.Module:
    if not isinstance(model, nn.Module) or find_packed_matrices(model):
        raise MenobitError("`into` must be a torch.nn.Module that is not quantized.")

    def convert_like(tensor: Tensor, like: Tensor) -> Tensor:
        new_dtype = (dtype or like.dtype) if tensor.is_floating_point() else tensor.dtype
        moved = tensor.to(device or ("cpu" if like.is_meta else like.device), new_dtype)
        is_parameter = isinstance(like, nn.Parameter) and like.shape == tensor.shape
        return nn.Parameter(moved, like.requires_grad) if is_parameter else moved

    with restore_modules_on_error(model):
        if reader.manifest.splits_experts:
            split_experts(model)
        state, buffers = model.state_dict(keep_vars=True), find_nonpersistent_buffers(model)
        meta_buffers = [name for name, buffer in buffers.items() if buffer.is_meta]
        tied, originals = reader.manifest.tied, state | buffers
        stored = reader.specs.keys() | tied.keys()
        check_keys_match(model, {*state, *meta_buffers} - stored, stored - originals.keys())
        state_ties = {alias: name for alias, name in tied.items() if alias in state}
        specs = {name: spec for name, spec in reader.specs.items() if name in state}
        pack_meta_model(model, Manifest(reader.manifest.packings, state_ties), specs)
        tensors = {name: convert_like(t, originals[name]) for name, t in reader.iterate_tensors()}
        tensors |= {alias: tensors[name] for alias, name in tied.items()}
        new_state: Any = OrderedDict((name, tensors[name]) for name in state)
        new_state._metadata = model.state_dict()._metadata  # type: ignore[attr-defined]
        model.load_state_dict(new_state, assign=True)
        for name in meta_buffers:
            setattr(*get_tensor_owner(model, name), tensors[name])
        model.to(device, dtype)
    finish_loading(model, reader)
    return model.eval()


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
        method = (config.get("quantization_config") or {}).get("quant_method")
    except (OSError, ValueError, AttributeError) as error:
        raise MenobitError(f"{path} cannot be read: {error}") from error
    if method != QUANT_METHOD:
        status = f"was quantized by {method}" if method else "is not quantized"
        raise MenobitError(
            f"{path.parent} is not a menobit checkpoint: its model {status}. "
            "Load it with transformers' from_pretrained."
        )
    return config


def _parse_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    if name == "auto":
        return None
    if name is not None and str(name).removeprefix("torch.") not in _FLOAT_DTYPES:
        raise MenobitError(f"dtype must be one of {', '.join(_FLOAT_DTYPES)}, not {name}.")
    return getattr(torch, name.removeprefix("torch.")) if isinstance(name, str) else name
