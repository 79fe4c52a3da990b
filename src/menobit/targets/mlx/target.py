"""A model as a directory that stock mlx-lm loads, in the layout of `mlx_lm.convert`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from menobit.formats import Format, QuantizedMatrix
from menobit.models.execution.stored_model import DequantizedModel, StoredModel
from menobit.models.loading.lazy_tensors import check_values
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.base import Output, Writer
from menobit.targets.mlx import architectures, packing, translation
from menobit.targets.mlx.config import create_quantization_settings, rewrite_config
from menobit.targets.mlx.formats import (
    SCHEMES,
    create_format,
    get_dtype_name,
    get_float_format,
    parse_mlx_format,
    select_dtype,
)
from menobit.targets.mlx.headers import AFFINE_SCHEMES, METADATA, Scheme
from menobit.targets.mlx.layout import WRAPPER_TYPES, get_placements, list_stacks
from menobit.targets.mlx.reading import LATENT_PROJECTION, DirectoryReader
from menobit.targets.model_directory import DirectoryTarget
from menobit.targets.safetensors_writer import Specs, Tensors, TensorWriter, create_spec
from menobit.targets.settings import Settings

# Router biases, which `mlx_lm.convert` also keeps in float32. They promote no activations.
_FLOAT32_PARAMETER = re.compile(r"\.(e_score_correction_bias|expert_bias)$")


class MlxTarget(DirectoryTarget):
    runtime, runtime_label, quant_method, hub_library = "mlx", "MLX", "mlx", "mlx"
    accepted_settings = ("arithmetic",)
    derive_settings = staticmethod(translation.derive_settings)

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        super().__init__(source, settings)
        if reason := architectures.get_incompatibility(source):
            raise self._create_error(reason)
        self.dtype = select_dtype(self.settings.arithmetic, source.config)
        self.settings = replace(self.settings, arithmetic=get_dtype_name(self.dtype))
        self.kv_cache_itemsize = self.dtype.itemsize
        self.evicts_outside_window = not architectures.get_ignored_window(source)
        self._formats = [create_format(s, self.dtype) for s in AFFINE_SCHEMES if s.bits > 1]
        self._formats.append(get_float_format(self.dtype))
        self._formats.sort(key=lambda format: format.bits_per_weight)
        self.placements = placements = get_placements(source)
        self.fused_groups = [s for s in list_stacks(placements) if s[0] in self.matrices]
        self.approximated = frozenset(name for name in placements if placements[name].shift)
        self.notes += architectures.list_notes(source)
        specs = {
            key: create_spec(self.get_dtype(name), *placement.stored_shape)
            for name, placement in placements.items()
            if name not in self.matrices
            for key in placement.keys
        }
        self._set_fixed_specs(specs, METADATA)
        if source.config.model_type in WRAPPER_TYPES:  # fail in the plan if the tokenizer changes
            with TemporaryDirectory() as directory:
                self._write_configs(Path(directory), {})

    @classmethod
    def open_directory(cls, source: PretrainedModelReader, path: Path) -> StoredModel:
        reader = DirectoryReader(source, path)
        return DequantizedModel(reader.source, reader.read_weight)

    def parse_format(self, name: str) -> Format:
        return parse_mlx_format(name, self.dtype)

    def get_embedding_format(self, block_format: Format) -> Format:
        return self.parse_format("int8") if block_format.codebook else block_format

    def list_formats(self, name: str) -> list[Format]:
        """Omit the minifloats, which integers of their size beat, and int1, which CUDA lacks."""
        return [format for format in self._formats if not self.get_incompatibility(name, format)]

    def get_dtype(self, name: str) -> torch.dtype:
        if not (dtype := super().get_dtype(name)).is_floating_point:
            return dtype
        return torch.float32 if _FLOAT32_PARAMETER.search(name) else self.dtype

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        if format.codebook and name.endswith(LATENT_PROJECTION):
            return "mlx-lm would transpose this layer and quantize it again"
        return super().get_incompatibility(name, format)

    def list_requirements(self, formats: Iterable[tuple[str, Format]]) -> list[str]:
        if any(format.codebook and format.codebook.bits == 1 for _, format in formats):
            return [
                "int1 needs a release of MLX that has 1-bit kernels, such as 0.32, on Metal or a "
                "CPU. Its CUDA backend lacks them."
            ]
        return []

    def get_warnings(self, formats: Mapping[str, Format]) -> list[str]:
        if any(format.name == "nvfp4" for format in formats.values()):
            return [
                "mlx-lm's nvfp4 has no tensor scale, so small weights get coarse scales. "
                "int4-g64 has the same size."
            ]
        return []

    def create_specs(self, name: str, format: Format) -> Specs:
        """An expert's specs are those of its whole stack."""
        placement = self.placements[name]
        *expert_axis, row_count, column_count = placement.stored_shape
        specs = packing.create_specs(format, (row_count, column_count))
        return {
            f"{module}.{part}": create_spec(spec.dtype, *expert_axis, *spec.shape)
            for module in placement.modules
            for part, spec in specs.items()
        }

    def get_tensor_bytes(self, name: str, format: Format) -> int:
        """The first expert of a stack accounts for its header entries."""
        placement = self.placements[name]
        expert_bytes = format.count_bytes(self.matrices[name])
        if placement.expert_index:
            return expert_bytes
        other_expert_count = max(placement.expert_count - 1, 0)
        return super().get_tensor_bytes(name, format) - other_expert_count * expert_bytes

    def pack_matrix(
        self, name: str, format: Format, matrix: QuantizedMatrix, input_range: Tensor | None
    ) -> Tensors:
        """An expert's tensors are slices of those that `create_specs` describes."""
        modules = self.placements[name].modules
        return {
            f"{module}.{part}": rows
            for part, tensor in packing.pack_matrix(matrix).items()
            for module, rows in zip(modules, tensor.chunk(len(modules)), strict=True)
        }

    @contextmanager
    def open_writer(self, path: Path, formats: Mapping[str, Format]) -> Iterator[Writer]:
        self.check_inputs_unchanged()
        schemes = {
            module: SCHEMES[formats[name].name]
            for name in self.matrices
            if formats[name].codebook
            for module in self.placements[name].modules
        }
        self._write_configs(path, schemes)
        with self._open_shards(path, formats, METADATA.copy) as write_tensor:
            yield _Writer(self, write_tensor)

    def get_usage(self, output: Output) -> str:
        if self.source.tokenizer.chat_template:  # mlx_lm.chat raises an error without one
            return f"mlx_lm.chat --model {output.quote_path()}"
        return f"mlx_lm.generate --model {output.quote_path()} --prompt Hello"

    def _write_configs(self, directory: Path, schemes: Mapping[str, Scheme]) -> None:
        self._write_metadata(directory, None)
        rewrite_config(self.source, directory, create_quantization_settings(schemes))
        if self.source.config.model_type in WRAPPER_TYPES:  # the type selects a tokenizer class
            self.source.write_tokenizer_files(directory)


@dataclass
class _Writer:
    target: MlxTarget
    write_tensor: TensorWriter
    ranges: dict[str, Tensor] = field(default_factory=dict)

    def write(self, name: str, value: QuantizedMatrix | Tensor) -> None:
        target, placement = self.target, self.target.placements[name]
        if isinstance(value, QuantizedMatrix):
            tensors = target.pack_matrix(name, value.format, value, None)
        else:
            value = placement.convert_to_mlx(value).to(target.get_dtype(name))
            check_values(value, name, name in target.source.buffers)
            tensors = {placement.keys[0]: value}
        for key, tensor in tensors.items():
            self.write_tensor(key, tensor, placement.expert_index)
