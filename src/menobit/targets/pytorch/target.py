"""A model as a menobit checkpoint, which `menobit.load` runs with packed weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.checkpoint.manifest import QUANT_METHOD, Manifest, compute_tensor_checksum
from menobit.errors import MenobitError
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.names import get_embedding_format, parse_model_format
from menobit.formats.tiers import TieredFormat, get_layout_class, parse_tiered_format
from menobit.models.loading.reader import PretrainedModelReader
from menobit.nn.experts import split_experts
from menobit.nn.packed_matrix import PackingConfig, parse_arithmetic
from menobit.targets.base import Output, Target, Writer
from menobit.targets.model_directory import DirectoryTarget, DirectoryWriter, expand_fp8_name
from menobit.targets.pytorch.formats import list_packed_formats
from menobit.targets.pytorch.reloading import CheckpointLoader
from menobit.targets.safetensors_writer import Specs, create_spec
from menobit.targets.settings import Settings


class TorchTarget(DirectoryTarget):
    runtime, runtime_label, quant_method = "torch", "PyTorch", QUANT_METHOD
    loader_class = CheckpointLoader
    accepted_settings = ("activations", "arithmetic")
    supports_tiers = True
    kv_cache_itemsize = Target.dtype.itemsize

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        super().__init__(source, settings)
        activations = expand_fp8_name(self.settings.activations)
        arithmetic = parse_arithmetic(self.settings.arithmetic or "int8")
        self.settings = replace(self.settings, activations=activations, arithmetic=arithmetic)
        self.activations = ActivationQuantizer.from_name(activations) if activations else None
        self.keys = {name: source.get_full_name(name) for name in source.shapes}
        if source.expert_parts and source.multimodal:  # loading splits all experts, or none
            experts = split_experts(source.multimodal.build_model()).values()
            if any(expert.fused_name in source.multimodal.passthrough_shapes for expert in experts):
                raise self._create_error("it also has fused experts outside its language model")
        specs = self._add_passthrough(source.config.dtype or self.dtype)
        self._set_fixed_specs(specs | self._create_float_specs(), Manifest({}).create_metadata([]))

    def parse_format(self, name: str) -> Format:
        if "+" in name:
            tiers = (tier.partition(":") for tier in name.split("+"))
            full_names = (self.parse_format(tier).name + "".join(size) for tier, *size in tiers)
            return parse_tiered_format("+".join(full_names))
        format = parse_model_format(expand_fp8_name(name), self.activations is not None)
        if format.ties != "even":
            raise MenobitError(f"{name} has a tie rule, which applies only to round-to-nearest.")
        return format

    def get_embedding_format(self, block_format: Format) -> Format:
        is_tiered = isinstance(block_format, TieredFormat)
        return block_format if is_tiered else get_embedding_format(block_format)

    def get_dtype(self, name: str) -> torch.dtype:
        """Use float16 for matrices outside the blocks, since position embeddings are large."""
        source = self.source
        if name in source.buffers or len(source.shapes[name]) < 2 or source.get_block(name):
            return super().get_dtype(name)
        return torch.float16

    def list_formats(self, name: str) -> list[Format]:
        is_table = name in self.source.tables
        # A trellis has no kernel for quantized activations, nor for a convolution.
        has_kernel = (is_table or not self.activations) and not self._is_convolution(name)
        formats = list_packed_formats(has_kernel, is_table)
        return [format for format in formats if not self.get_incompatibility(name, format)]

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        rows, columns = self.matrices[name]
        if isinstance(format, TieredFormat):
            if name not in self.source.tables:
                return "only the embedding and the head support tiers"
            if format.get_row_counts(rows)[-1] < 1:
                return f"its {rows:,} rows leave none for the last tier"
            if any(tier.outlier_count for tier in format.tiers):
                return "a tier cannot store outliers"
        if format.has_own_rotation and self._is_convolution(name):
            return "a convolution has no trellis kernel"
        if format.outlier_count >= rows * columns:
            return f"{format.outlier_count} outliers would leave no weight to quantize"
        return super().get_incompatibility(name, format)

    def get_input_quantization(self, name: str, format: Format) -> ActivationQuantizer | None:
        return self.activations if format.codebook and name not in self.source.tables else None

    def has_input_scales(self, name: str, format: Format) -> bool:
        quantizes_inputs = self.get_input_quantization(name, format) is not None
        is_plain = not (format.has_own_rotation or self._is_convolution(name))
        return quantizes_inputs and is_plain and not self.settings.reparameterize

    def get_warnings(self, formats: Mapping[str, Format]) -> list[str]:
        used = [f for name, f in formats.items() if self.get_input_quantization(name, f)]
        if self.settings.reparameterize or not any(format.has_own_rotation for format in used):
            return []
        return [
            "Trellis formats store no smoothing scales, so their inputs are quantized unsmoothed, "
            "and activation outliers raise the KL. Use another format, or add --reparameterize if "
            "the output need not be a drop-in for the original."
        ]

    def create_specs(self, name: str, format: Format) -> Specs:
        layout = self._create_packing(name, format).layout
        return {self.keys[name]: create_spec(torch.uint8, layout.nbytes)}

    def pack_matrix(
        self, name: str, format: Format, matrix: QuantizedMatrix, input_range: Tensor | None
    ) -> dict[str, Tensor]:
        layout = self._create_packing(name, format).layout
        return {self.keys[name]: layout.pack(matrix, matrix.transform, input_range)}

    @contextmanager
    def open_writer(self, path: Path, formats: Mapping[str, Format]) -> Iterator[Writer]:
        self.check_inputs_unchanged()
        source, get_key = self.source, self.source.get_full_name
        packings = {get_key(n): self._create_packing(n, formats[n]) for n in self.matrices}
        tied = {get_key(alias): get_key(name) for alias, name in source.aliases.items()}
        manifest = Manifest(packings, tied | self.passthrough.aliases, bool(source.expert_parts))
        self._write_metadata(path, manifest.to_dict())
        checksums: list[int] = []
        with self._open_shards(path, formats, lambda: manifest.create_metadata(checksums)) as write:

            def write_with_checksum(key: str, tensor: Tensor) -> None:
                checksums.append(compute_tensor_checksum(key, tensor))
                write(key, tensor)

            for key, tensor in self.passthrough.read_tensors():
                write_with_checksum(key, tensor)
            yield DirectoryWriter(self, formats, write_with_checksum)

    def get_usage(self, output: Output) -> str:
        if modules := self.source.sentence_modules:
            call = f"sentence_transformers.{modules.model_type}({str(output.path)!r})"
            return f"import menobit, sentence_transformers; model = {call}"
        return f"import menobit; model = menobit.load({str(output.path)!r})"

    def _is_convolution(self, name: str) -> bool:
        return len(self.source.shapes[name]) > 2

    def _create_packing(self, name: str, format: Format) -> PackingConfig:
        inputs = self.get_input_quantization(name, format)
        layout = get_layout_class(format)(
            format,
            self.source.shapes[name],
            has_channel_scales=self.has_input_scales(name, format),
            has_input_range=bool(inputs and inputs.is_static),
        )
        return PackingConfig(layout, inputs.name if inputs else None, self.settings.arithmetic)
