"""Saving a packed model to a directory atomically."""

import copy
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
lazy from transformers.dynamic_module_utils import custom_object_save

from menobit.checkpoint import replacing
from menobit.checkpoint.manifest import CHECKSUM_KEY, collect_checkpoint, find_nonpersistent_buffers
from menobit.checkpoint.transformers_models import is_pretrained
from menobit.errors import MenobitError
from menobit.models.loading.files import CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE
from menobit.paths import commit_files, expand_path, resolve_output_path


def save(model: nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a quantized model as a checkpoint for `menobit.load`.

    It replaces a checkpoint that `model` was loaded from or saved as, and with `overwrite` any
    other checkpoint. Edited files and other kinds of model are never replaced.
    """
    if not isinstance(model, nn.Module):
        raise MenobitError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if Path(folder).suffix.lower() == ".gguf":
        raise MenobitError(
            f"A checkpoint is a directory, and not a GGUF file: {folder}. To write GGUF, pass "
            "the original model to `menobit quantize` or menobit.plan."
        )
    model = getattr(model, "_orig_mod", model)  # unwrap torch.compile's wrapper
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise MenobitError(
            "A checkpoint cannot hold a PEFT adapter. Save the adapter with save_pretrained, "
            "or dequantize the model, merge, and quantize again."
        )
    # transformers recomputes non-persistent buffers, but a model on the meta device lacks them.
    buffers = None if is_pretrained(model) else find_nonpersistent_buffers(model)
    manifest, tensors, metadata = collect_checkpoint(model, buffers)
    path = resolve_output_path(expand_path(Path(folder)))
    if path.exists() and not path.is_dir():
        raise MenobitError(f"{path} exists, and is not a directory.")
    try:
        (parent := path if path.exists() else path.parent).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", ".menobit-", parent) as temporary_directory:
            (staging := Path(temporary_directory, "new")).mkdir()
            _write_config(model, manifest.to_dict(), staging)
            metadata |= replacing.create_file_metadata(staging)
            save_file(tensors, weights_path := staging / WEIGHTS_FILE, metadata)
            shutil.copymode(staging / CONFIG_FILE, weights_path)  # safetensors ignores the umask
            replaced_files = replacing.find_replaced_files(model, staging, path, overwrite)
            commit_files(staging, path, replaced_files)
        replacing.record_checkpoint(model, metadata[CHECKSUM_KEY])
    except (OSError, SafetensorError) as error:
        raise MenobitError(f"The model could not be saved in {folder}: {error}") from error


def _write_config(model: Any, quantization_config: dict[str, Any], directory: Path) -> None:
    if not is_pretrained(model):
        text = json.dumps({"quantization_config": quantization_config}, indent=2)
        (directory / CONFIG_FILE).write_text(text + "\n")
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = quantization_config
    if model.is_remote_code():
        custom_object_save(model, directory, config)
    config.save_pretrained(directory)
    if model.can_generate():
        # GenerationConfig.save_pretrained rejects settings that it loads and that real models have.
        model.generation_config.to_json_file(directory / GENERATION_FILE)
