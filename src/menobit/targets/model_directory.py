"""The base class of the targets that write a config, a tokenizer and safetensors shards."""

import copy
import math
import re
import shutil
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from menobit.errors import MenobitError
from menobit.formats import Format, QuantizedMatrix
from menobit.inspection.decoded_layouts import DECODED_LAYOUTS
from menobit.inspection.summary import Inspection
from menobit.models.execution.directory_loader import DirectoryLoader
from menobit.models.execution.stored_model import DequantizedModel, StoredDirectory, StoredModel
from menobit.models.loading.config import read_stored_config
from menobit.models.loading.files import GENERATION_FILE
from menobit.models.loading.lazy_tensors import check_values
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import CONFIG_KEY, NOTICE
from menobit.models.loading.tokenizer import PROBE_TEXT, load_directory_tokenizer
from menobit.models.tracing.model_trace import list_quantizable
from menobit.targets import safetensors_writer as shards
from menobit.targets.base import Target
from menobit.targets.candidates import (
    MismatchError,
    check_sentence_modules,
    check_setting,
    check_tokens,
)
from menobit.targets.safetensors_writer import MetadataGetter, Specs, TensorWriter, create_spec
from menobit.targets.settings import LayoutOptions, Settings

_ARCHITECTURE_SETTINGS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads",
)  # fmt: skip


class DirectoryTarget(Target):
    """A subclass's constructor calls `_set_fixed_specs`.

    One that stores each parameter under one key also sets `keys`, and uses `DirectoryWriter`.
    """

    runtime_label: ClassVar[str]  # the runtime's name in messages
    quant_method: ClassVar[str]  # the `Inspection.kind` of its directories
    loader_class: ClassVar[type[DirectoryLoader]]  # unless `open_directory` is overridden

    keys: dict[str, str]  # each parameter's key in the shards

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        super().__init__(source, settings)
        if source.uses_remote_code:
            raise self._create_error("it has its own code; try without --trust-remote-code")
        if source.task.is_generation and source.config.is_encoder_decoder:
            raise self._create_error("it is an encoder-decoder model")
        names, self.passthrough = list_quantizable(source), PassthroughTensors(source)
        self.family = str(source.config.model_type).removesuffix("_text")
        self.matrices = {
            n: (s[0], math.prod(s[1:])) for n, s in source.shapes.items() if n in names
        }
        if source.multimodal:
            # A change that is exact for text may not be for images or audio: a block may have
            # experts that only they reach, and position embeddings are added to them too.
            blocks = {source.get_block(name) for name in {*source.matrices} - names}
            self.frozen = frozenset(
                name
                for name, shape in source.shapes.items()
                if name not in (source.embedding, source.head)
                if (block := source.get_block(name)) in blocks or (not block and len(shape) > 1)
            )

    @classmethod
    def match_candidate(
        cls, source: PretrainedModelReader, candidate: Inspection, options: LayoutOptions
    ) -> StoredModel | None:
        is_decoded = candidate.kind in ("safetensors", *DECODED_LAYOUTS)
        if not (is_decoded or candidate.kind == cls.quant_method):
            return None
        added_settings = {} if is_decoded else cls.derive_settings(source.config)
        config = _check_candidate(source, candidate, added_settings)
        check_sentence_modules(source, path := Path(candidate.path))
        if is_decoded:  # read as a source is, so the same for every runtime
            return DequantizedModel.from_directory(source, path, config)
        if not getattr(config.get_text_config(), "tie_word_embeddings", True):
            source = source.with_untied_head()
        return cls.open_directory(source, path)

    @staticmethod
    def derive_settings(config: PreTrainedConfig) -> Mapping[str, Any]:
        """Return what this runtime's config.json may have beyond the original's `config`."""
        return {}

    @classmethod
    def open_directory(cls, source: PretrainedModelReader, path: Path) -> StoredModel:
        """Open a directory in this runtime's layout, which any tool may have written."""
        return StoredDirectory(source, path, cls.loader_class)

    @abstractmethod
    def create_specs(self, name: str, format: Format) -> Specs:
        """Return the specs of the tensors that store the matrix `name`."""

    @abstractmethod
    def pack_matrix(
        self, name: str, format: Format, matrix: QuantizedMatrix, input_range: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the tensors that `create_specs` describes."""

    def get_tensor_bytes(self, name: str, format: Format) -> int:
        return shards.get_added_bytes(self.create_specs(name, format))

    def open_output(self, path: Path) -> StoredModel:
        return self.open_directory(self.source, path)

    def check_inputs_unchanged(self) -> None:
        deque(self.passthrough.read_tensors(), maxlen=0)  # reading checks the values
        super().check_inputs_unchanged()

    def _add_passthrough(self, dtype: torch.dtype) -> Specs:
        """Copy the other modalities, which a text-only runtime omits."""
        self.passthrough.add_modalities(dtype)
        self.parameter_count += self.passthrough.parameter_count
        return self.passthrough.specs

    def _create_float_specs(self) -> Specs:
        shapes = {n: shape for n, shape in self.source.shapes.items() if n not in self.matrices}
        shapes |= {name: shapes[name][::-1] for name in shapes if name in self.source.transposed}
        return {self.keys[n]: create_spec(self.get_dtype(n), *shape) for n, shape in shapes.items()}

    def _set_fixed_specs(self, specs: Specs, metadata: Mapping[str, str]) -> None:
        """Set `fixed_bytes` from the `specs` of every tensor that does not store a matrix."""
        self._fixed_specs, self._shard_count = specs, shards.get_shard_count(self.parameter_count)
        self.fixed_bytes = self._shard_count * shards.get_empty_shard_bytes(metadata)
        self.fixed_bytes += shards.get_added_bytes(specs)
        if modules := self.source.sentence_modules:
            self.fixed_bytes += modules.weight_bytes

    def _write_metadata(self, path: Path, config: Any, architecture: str | None = None) -> None:
        reparameterize = self.settings.reparameterize
        write_model_metadata(self.source, path, self.dtype, config, architecture, reparameterize)

    def _open_shards(
        self, directory: Path, formats: Mapping[str, Format], get_metadata: MetadataGetter
    ) -> AbstractContextManager[TensorWriter]:
        specs = dict(self._fixed_specs)
        for name in self.matrices:
            specs |= self.create_specs(name, formats[name])
        return shards.open_shards(directory, specs, self._shard_count, get_metadata)

    def _create_error(self, reason: str) -> MenobitError:
        name, runtime = self.source.name, self.runtime_label
        return MenobitError(f"{name} cannot be quantized for {runtime}: {reason}.")


@dataclass
class DirectoryWriter:
    target: DirectoryTarget
    formats: Mapping[str, Format]
    write_tensor: Callable[[str, Tensor], None]
    ranges: dict[str, Tensor] = field(default_factory=dict)

    def write(self, name: str, value: QuantizedMatrix | Tensor) -> None:
        target, source = self.target, self.target.source
        if isinstance(value, QuantizedMatrix):
            tensors = target.pack_matrix(name, self.formats[name], value, self.ranges.get(name))
        else:
            value = (value.T if name in source.transposed else value).to(target.get_dtype(name))
            check_values(value, name, name in source.buffers)
            tensors = {target.keys[name]: value}
        for key, tensor in tensors.items():
            self.write_tensor(key, tensor)


class PassthroughTensors:
    """A multimodal model's tensors outside the language model, which are copied unquantized."""

    def __init__(self, source: PretrainedModelReader) -> None:
        self.specs: Specs = {}  # by name in the multimodal model
        self.aliases: dict[str, str] = {}
        self._source, self._buffers, self.parameter_count = source, set[str](), 0

    def add_modalities(self, dtype: torch.dtype) -> None:
        source = self._source
        if not source.multimodal:
            return
        state = source.multimodal.build_model().state_dict(keep_vars=True)
        first_names = {state[n]: n for n in map(source.get_full_name, source.shapes) if n in state}
        for name in source.multimodal.passthrough_shapes:
            if first_names.setdefault(tensor := state[name], name) != name:
                self.aliases[name] = first_names[tensor]
            elif isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                self.specs[name] = create_spec(dtype, *tensor.shape)
                self.parameter_count += tensor.numel()
            else:
                self.specs[name] = create_spec(tensor.dtype, *tensor.shape)
                self._buffers.add(name)

    def read_tensors(self) -> Iterator[tuple[str, Tensor]]:
        stored = self._source.get_passthrough_tensors() if self.specs else {}
        for name, spec in self.specs.items():
            values = stored[name].read_rows().to(spec.dtype)
            check_values(values, name, name in self._buffers)
            yield name, values


def select_float_dtype(config: PreTrainedConfig, prefers_float16: bool = False) -> torch.dtype:
    """Return bfloat16, unless the model is published in float16 or `prefers_float16`.

    The activations of Gemma and GLM-4 overflow float16, so they get bfloat16 in any case.
    """
    overflows = "gemma" in config.model_type or config.model_type == "glm4"
    is_float16 = (prefers_float16 or config.dtype == torch.float16) and not overflows
    return torch.float16 if is_float16 else torch.bfloat16


def expand_fp8_name(name: str) -> str:
    """Read a bare "fp8" as E4M3, as inference servers do."""
    return re.sub(r"^fp8(?!-e\d)", "fp8-e4m3", name.strip().lower())


def write_model_metadata(
    source: PretrainedModelReader,
    directory: Path,
    dtype: torch.dtype,
    quantization_config: Any,
    architecture: str | None = None,
    is_reparameterized: bool = False,
) -> None:
    """Write everything but the weights: configs, tokenizer, chat templates and any processor.

    `architecture` replaces transformers' class name, for a runtime that has its own model classes.
    """
    multimodal = source.multimodal
    config = copy.deepcopy((multimodal or source).config)
    class_name = multimodal.architecture if multimodal else source.architecture
    config.architectures = [architecture or class_name]
    for part in list_configs(config):
        part.dtype = dtype
    vars(config).pop("auto_map", None)  # remote code is not copied
    if quantization_config:
        config.quantization_config = quantization_config
    if is_reparameterized:
        setattr(config, CONFIG_KEY, NOTICE)
    config.save_pretrained(directory)
    source.write_tokenizer_files(directory)
    if source.sentence_modules:
        source.sentence_modules.copy_files(directory)
    # transformers refuses to save some generation configs that it loads, so the file is copied.
    if source.generation_file.is_file():
        shutil.copyfile(source.generation_file, directory / GENERATION_FILE)
    elif source.task.is_generation or config.is_encoder_decoder:
        # Older models have these settings in config.json, which is saved without them.
        source.generation_config.to_json_file(directory / GENERATION_FILE)


def list_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [config, *filter(None, (getattr(config, name) for name in config.sub_configs))]


def _check_candidate(
    source: PretrainedModelReader, candidate: Inspection, added_settings: Mapping[str, Any]
) -> PreTrainedConfig:
    """Compare a directory's config, tokenizer and shapes with `source`, and return its config."""
    directory, tokenizer = Path(candidate.path), None
    try:
        read_stored_config(directory)  # checks its limits
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        config.name_or_path = source.name  # selects the same tokenizer class as for `source`
        if source.tokenizer is not None and any(directory.glob("tokenizer*")):
            tokenizer = load_directory_tokenizer(directory, config)
    except Exception as error:  # A corrupt file can raise almost anything in transformers.
        raise MenobitError(f"{directory} cannot be read: {error!s:.300}") from error
    text_config = config.get_text_config() if source.task.is_generation else config
    for name in _ARCHITECTURE_SETTINGS:
        actual, expected = getattr(text_config, name, None), getattr(source.config, name, None)
        if expected is not None or actual != added_settings.get(name):
            check_setting(name, actual, expected)
    if tokenizer is not None:
        check_tokens(tokenizer.convert_ids_to_tokens([*range(len(tokenizer))]), source.tokenizer)
        expected_ids = source.tokenizer(PROBE_TEXT, add_special_tokens=False).input_ids
        if tokenizer(PROBE_TEXT, add_special_tokens=False).input_ids != expected_ids:
            raise MismatchError("its tokenizer has the same tokens, but splits text differently")
    for tensor in candidate.tensors:
        expected_count = math.prod(source.shapes.get(tensor.name, tensor.shape))
        check_setting(f"count of weights in {tensor.name}", tensor.weight_count, expected_count)
    return config
