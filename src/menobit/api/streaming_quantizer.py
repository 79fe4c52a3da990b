"""The `HfQuantizer` that quantizes each matrix as `from_pretrained` reads it.

transformers gets a placeholder of the weight's shape, with one element of storage, so it ties,
initializes and reports on what looks like the float model. The layers are packed afterwards.
"""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import LoadStateDictConfig

from menobit.api.data_free import DataFreeQuantizer
from menobit.api.mapped_files import MappedFiles
from menobit.api.report import create_report
from menobit.calibration.in_memory.quantization import LayerReport
from menobit.calibration.interfaces import Formats, Losses
from menobit.checkpoint.config import MenobitConfig
from menobit.checkpoint.plugin import BaseHfQuantizer
from menobit.checkpoint.transformers_models import attach_hf_quantizer
from menobit.errors import MenobitError
from menobit.infra.memory import trim_heap
from menobit.infra.precision import use_default_torch_modes
from menobit.models.loading.files import CONFIG_FILE
from menobit.nn.experts import ExpertSlice, split_experts
from menobit.nn.hooks import get_tensor_owner
from menobit.nn.matrices import copy_mapped_tensors
from menobit.nn.packed_layers import pack_layers


class StreamingHfQuantizer(BaseHfQuantizer):
    """With a budget, the first pass over the files measures errors, and a second one quantizes."""

    def __init__(self, config: MenobitConfig) -> None:
        super().__init__(config, pre_quantized=False)
        self._options = config.parse_options()
        # By the name that transformers loads: the matrices in that parameter.
        self._pending: dict[str, dict[str, ExpertSlice | None]] = {}
        self._losses: Losses = {}
        self._layers: dict[str, LayerReport] = {}
        self._skipped_experts: dict[str, Tensor] = {}
        self._error: MenobitError | None = None

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None, **_: Any
    ) -> None:
        self._paths = [Path(path) for path in checkpoint_files or ()]
        if self._paths:
            _check_float_checkpoint(self._paths[0].parent / CONFIG_FILE)
        elif self._options.has_budget:
            raise MenobitError("`bits` and `size` need a model's files, not a state_dict.")
        self._mapped_files = MappedFiles(self._paths)
        with _use_cpu_defaults():
            self._meta_model = copy.deepcopy(model) if self._options.has_budget else None
            split_model = copy.deepcopy(model)
            for alias, name in model.all_tied_weights_keys.items():
                setattr(*get_tensor_owner(split_model, alias), split_model.get_parameter(name))
            slices = split_experts(split_model)
            self._quantizer = quantizer = DataFreeQuantizer(split_model, self._options)
            sizes = quantizer.estimate_bytes()
        self._formats: Formats | None = None if self._options.has_budget else quantizer.formats
        self._packed_bytes = defaultdict[str, float](float)
        parts = defaultdict[str, dict[str, ExpertSlice | None]](dict)
        name_counts = Counter(p for _, p in split_model.named_parameters(remove_duplicate=False))
        for name, matrix in quantizer.matrices.items():
            key = slices[name].fused_name if name in slices else name
            self._packed_bytes[key] += sizes.get(name, matrix.parameter.nbytes)
            # The others are quantized after loading. Only then does transformers decide on ties,
            # and it would round a layer that has its own dtype to the model's.
            if name_counts[matrix.parameter] == 1 and matrix.parameter.dtype == model.config.dtype:
                parts[key][name] = slices.get(name)
        self._parts = {key: names for key, names in parts.items() if names.keys() & sizes.keys()}
        self._pending = dict(self._parts)

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        self._conversions = conversions
        return conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._packed_bytes.get(param_name, param.nbytes) / max(1, param.numel())

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """It is False once the parameter is converted, so that transformers checks its shape."""
        return param_name in self._pending

    def get_quantize_ops(self) -> Any:
        return SimpleNamespace(convert=self._convert_tensors)

    def _convert_tensors(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        converted = dict(tensors)
        for key in [key for key in tensors if key in self._pending]:
            values = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            parts = self._pending.pop(key)
            if values.shape != model.get_parameter(key).shape:
                continue
            converted[key] = values.new_zeros(()).expand(values.shape)
            try:
                for name, part in parts.items() if self._error is None else ():
                    weight = part.get_view(values) if part else values
                    if name in self._quantizer.layers:
                        self._process_weight(name, weight)
                    else:
                        self._skipped_experts[name] = weight.clone()
            except MenobitError as error:  # transformers would replace it with a generic error
                self._error = error
        return converted

    def _process_weight(self, name: str, weight: Tensor) -> None:
        quantizer, record_read = self._quantizer, self._mapped_files.record_read
        with use_default_torch_modes(weight.device):
            if self._formats is None:
                self._losses[name] = quantizer.measure_losses(name, weight)
                record_read(weight.nbytes)
            else:
                format = self._formats[name]
                self._layers[name] = quantizer.quantize_weight(name, weight, format, record_read)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self._raise_conversion_error()
        self._pending = {}  # transformers uses this quantizer again to load an adapter
        # A matrix that the checkpoint lacks, such as a new head, stays float for training.
        new_names = {n for n, p in model.named_parameters() if not hasattr(p, "_is_hf_initialized")}
        with _use_cpu_defaults():
            slices = split_experts(model)
            new_names |= {name for name, part in slices.items() if part.fused_name in new_names}
            for name, weight in self._skipped_experts.items():
                model.get_parameter(name).data = weight
            self._quantizer = quantizer = DataFreeQuantizer(model, self._options, new_names)
            if self._options.has_budget:
                self._process_loaded_weights(self._losses)
                self._formats = quantizer.allocate_formats(self._losses)
                self._quantize_from_files(model)
            else:
                self._formats = quantizer.formats
            self._process_loaded_weights(self._layers)
            report = create_report(model, self._layers, quantizer.matrices)
            reasons = {
                name: "newly initialized" for name in report.unquantized if name in new_names
            }
            model.quantization_report = replace(report, unquantized=report.unquantized | reasons)
            pack_layers(model, {m: self._layers[n].packed for n, m in quantizer.layers.items()})
            copy_mapped_tensors(model)
        attach_hf_quantizer(model)
        del self._quantizer, quantizer  # they refer to the float parameters
        trim_heap()

    def _process_loaded_weights(self, processed_names: Container[str]) -> None:
        for name, matrix in self._quantizer.layers.items():
            if name not in processed_names:
                self._process_weight(name, matrix.parameter)

    def _quantize_from_files(self, model: Any) -> None:
        """Run transformers' loader again, into a copy of the model that is then discarded."""
        self._pending, dtype = dict(self._parts), model.config.dtype
        load_config = LoadStateDictConfig(
            device_map={"": model.device},
            dtype=dtype,
            dtype_plan=model._get_dtype_plan(dtype),
            hf_quantizer=self,
            weight_mapping=self._conversions,
        )
        model._load_pretrained_model(self._meta_model, None, [*map(str, self._paths)], load_config)
        self._pending, self._meta_model = {}, None
        self._raise_conversion_error()

    def _raise_conversion_error(self) -> None:
        if self._error:
            raise self._error


@contextmanager
def _use_cpu_defaults() -> Iterator[None]:
    """Leave the meta device and the default dtype under which transformers builds a model."""
    with torch.device("cpu"), use_default_torch_modes(torch.device("cpu")):
        yield


def _check_float_checkpoint(config_path: Path) -> None:
    """transformers ignores a `quant_method` that it does not know, and would load the codes."""
    if config_path.is_file() and json.loads(config_path.read_bytes()).get("quantization_config"):
        raise MenobitError(
            f"{config_path} has a quantization_config, so the model is already quantized. "
            "Use MenobitConfig on its 16- or 32-bit original."
        )
