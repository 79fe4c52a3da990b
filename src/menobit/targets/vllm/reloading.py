"""Reads a directory into the modules of transformers and compressed-tensors."""

import io
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import decompress_module
from compressed_tensors.offload import as_single_threaded
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.quantizers.auto import AutoHfQuantizer

from menobit.errors import MenobitError
from menobit.kernels.dense.matmul import compute_int16_linear, fast_linear
from menobit.models.execution.directory_loader import DirectoryLoader
from menobit.models.loading.files import ModelFiles
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.hooks import get_tensor_owner
from menobit.targets.vllm.keys import get_saved_keys

_STDERR_LOCK = threading.Lock()  # all threads share sys.stderr


class _FastLinearMode(TorchFunctionMode):
    """Intercepts `linear`, since compressed-tensors calls the `forward` of each layer's class."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._linear = compute_int16_linear if dtype == torch.int16 else fast_linear

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = func is nn.functional.linear and args[0].numel()
        return (self._linear if is_matmul else func)(*args, **kwargs or {})


def _run_fast_forward(
    forward: Callable[[Tensor], Tensor], dtype: torch.dtype, inputs: Tensor
) -> Tensor:
    with _FastLinearMode(dtype):
        return forward(inputs)


class CompressedTensorsLoader(DirectoryLoader):
    """Experts stay split, so that their inputs are quantized as in vLLM."""

    def __init__(
        self,
        source: PretrainedModelReader,
        path: Path,
        quantization_config: Any,
        device: torch.device,
        dtype: torch.dtype,
        model: Any,
    ) -> None:
        super().__init__(source, model, device)
        self._directory = path
        if quantization_config:
            packed_config = quantization_config | {"dequantize": False}
            quantizer = AutoHfQuantizer.from_config(packed_config, pre_quantized=True)
            # compressed-tensors' progress bars cannot be disabled.
            with _STDERR_LOCK, redirect_stderr(io.StringIO()), torch.device("meta"):
                quantizer.validate_environment()
                with as_single_threaded():  # or it waits for the other ranks of torchrun
                    quantizer.preprocess_model(self.model)
            quantizer.compressor.remove_decompression_hook(self.model)  # it unpacks all blocks
        for module in self.model.modules():
            if type(module) is nn.Linear:
                module.forward = partial(_run_fast_forward, module.forward, dtype)  # type: ignore[method-assign]
        # pread instead of mmap, whose pages would stay resident.
        shard_paths = ModelFiles(str(path)).fetch_weights()
        files = [safe_open(shard_path, "pt", backend="pread") for shard_path in shard_paths]
        self._files = {key: file for file in files for key in file.offset_keys()}
        state: dict[str, Tensor] = self.model.state_dict()
        self._specs = {n: spec for n, spec in state.items() if n not in self.source.aliases}
        self._keys = self._match_keys()
        # The tensors that store each parameter: itself, or its codes and scales.
        self._parts = defaultdict(list)
        for name in self._specs:
            weight = f"{name.rpartition('.')[0]}.weight"
            if name in self.source.shapes or weight in self.source.shapes:
                self._parts[name if name in self.source.shapes else weight].append(name)
            else:  # the KV cache's scales
                self.set_tensor(name, self._read_stored(name))

    def install_parameter(self, name: str) -> None:
        for part in self._parts[name]:
            is_shape = part.endswith(".weight_shape")  # reading it from a GPU would synchronize
            self.set_tensor(part, self._read_stored(part), keep_on_host=is_shape)
        module: Any = get_tensor_owner(self.model, name)[0]
        if name.endswith(".weight") and hasattr(module, "quantization_scheme"):
            decompress_module(module)
            self.set_tensor(name, module.weight.float())  # FP4 decompresses to bfloat16 exactly

    def _read_stored(self, name: str) -> Tensor:
        key = self._keys[name]
        values: Tensor = self._files[key].get_tensor(key)
        return values.to(self._specs[name].dtype)

    def _match_keys(self) -> dict[str, str]:
        """Return each tensor's key. Refuse a missing, misshapen or unexpected module tensor."""
        saved_keys, keys = get_saved_keys(self.source), {}
        modules = {n.rpartition(".")[0]: k.rpartition(".")[0] for n, k in saved_keys.items()}
        modules |= {n.rpartition(".")[0]: k.rpartition(".")[0] for n, k in modules.items()}
        for name, tensor in self._specs.items():
            module, _, attribute = name.rpartition(".")
            possible_keys = [
                saved_keys.get(name, f"{modules.get(module)}.{attribute}"),
                *map(self.source.get_full_name, self.source.list_tied_names(name)),
                name.removeprefix(f"{self.model.base_model_prefix}."),
            ]
            key = next((key for key in possible_keys if key in self._files), None)
            if key is None or [*tensor.shape] != self._files[key].get_slice(key).get_shape():
                raise self._create_error(name)
            keys[name] = key
        used_modules = {key.rpartition(".")[0] for key in keys.values()}
        for key in sorted(self._files.keys() - keys.values()):
            if key.rpartition(".")[0] in used_modules:
                raise self._create_error(key)
        return keys

    def _create_error(self, name: str) -> MenobitError:
        return MenobitError(f"{self._directory} cannot be loaded because of {name}.")
