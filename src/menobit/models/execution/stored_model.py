"""A model's stored weights, which can run one block at a time or as a whole module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig

from menobit.errors import MenobitError
from menobit.models.execution.blockwise_model import BlockwiseModel, WeightReader
from menobit.models.execution.directory_loader import DirectoryLoader
from menobit.models.execution.parallel_reader import ParallelReader
from menobit.models.execution.reloaded_model import ReloadedModel
from menobit.models.execution.runtime_activations import (
    InputQuantizer,
    create_input_quantizers,
    quantize_layer_inputs,
)
from menobit.models.loading.decoders.selection import (
    get_quantization_settings,
    pop_quantization_settings,
)
from menobit.models.loading.error_translation import translate_errors
from menobit.models.loading.quantization_settings import get_quantization_method
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.hooks import get_tensor_owner, set_tied_tensors

# A model that runs stored weights, and a function that returns a parameter dequantized to float32.
type LoadedModel = tuple[BlockwiseModel, WeightReader]
type AddChecks = Callable[[WeightReader], WeightReader]


class StoredModel(Protocol):
    def open_blockwise(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        """Dequantized matrices are multiplied in `dtype`, which is float32 or int16."""

    def open_module(
        self, device: torch.device, add_checks: AddChecks
    ) -> AbstractContextManager[nn.Module]:
        """Load every parameter, and read each once through `add_checks`, which may reject it."""


@dataclass(frozen=True)
class DequantizedModel:
    """Weights that run in the original's layers. `read` must be thread-safe."""

    source: PretrainedModelReader
    read: WeightReader
    input_quantizers: Mapping[str, InputQuantizer] = field(default_factory=dict)  # by matrix

    @classmethod
    def from_directory(
        cls, original: PretrainedModelReader, directory: Path, config: PreTrainedConfig
    ) -> DequantizedModel:
        """Open a copy of `original` that is unquantized, or that a source's decoder reads."""
        method = get_quantization_method(settings := get_quantization_settings(config))
        if settings.get("adapter"):  # GPTQModel's EoRA
            raise MenobitError(f"{directory} runs with an adapter, which cannot be scored.")
        copy = original.with_weights_from(directory, config)
        with translate_errors("config", copy.name):
            return cls(copy, copy.read_tensor, create_input_quantizers(copy, method, settings))

    def open_blockwise(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        model = BlockwiseModel(self.source, device, dtype)
        self._add_input_hooks(model.model)
        return model, ParallelReader(model, self.read)

    @contextmanager
    def open_module(self, device: torch.device, add_checks: AddChecks) -> Iterator[nn.Module]:
        self._add_input_hooks(model := load_module(self.source, add_checks(self.read), device))
        yield model

    def _add_input_hooks(self, model: nn.Module) -> None:
        for name, quantize in self.input_quantizers.items():
            module = get_tensor_owner(model, name)[0]
            module.register_forward_pre_hook(partial(quantize_layer_inputs, quantize))


class StoredDirectory:
    """A directory that runs in its runtime's layers, with its own config."""

    def __init__(
        self,
        source: PretrainedModelReader,
        path: Path,
        loader_class: Callable[..., DirectoryLoader],
    ) -> None:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        quantization_config = pop_quantization_settings(config)
        self._source = source.with_config(config)
        self._create_loader = partial(loader_class, self._source, path, quantization_config)

    def open_blockwise(self, device: torch.device, dtype: torch.dtype) -> LoadedModel:
        create_loader = partial(self._create_loader, device, dtype)
        model = ReloadedModel(self._source, device, dtype, create_loader)
        return model, model.read_weight

    @contextmanager
    def open_module(self, device: torch.device, add_checks: AddChecks) -> Iterator[nn.Module]:
        model = _build_model(self._source, device)
        loader = self._create_loader(device, torch.float32, model)
        with loader.load_parameters(self._source.shapes, add_checks(loader.read_weight)):
            yield model


def load_module(source: PretrainedModelReader, read: WeightReader, device: torch.device) -> Any:
    """Return the whole model in float32, with split experts."""
    model = _build_model(source, device)
    for name in source.shapes:
        values = read(name).to(device)
        values = values.T.contiguous() if name in source.transposed else values
        values = values.to(source.buffers.get(name, values.dtype))
        set_tied_tensors(model, source.list_tied_names(name), values)
    return model


def _build_model(source: PretrainedModelReader, device: torch.device) -> Any:
    model = source.build_model()
    for name, buffer in list(model.named_buffers()):
        setattr(*get_tensor_owner(model, name), buffer.to(device))
    return model
