"""A GGUF file of any architecture that llama.cpp's converter knows."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from gguf import GGMLQuantizationType
from torch import Tensor

from menobit.formats import FORMATS, Format, QuantizedMatrix
from menobit.inspection.gguf import GgufFile, TensorInfo, align_size, get_block_index
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.gguf.converter.checkpoint_view import create_leaf_reader
from menobit.targets.gguf.converter.compatibility import check_config, check_parameters
from menobit.targets.gguf.converter.computed import (
    ComputedTensor,
    group_by_leaf,
    list_computed_tensors,
)
from menobit.targets.gguf.converter.conversion import convert_model
from menobit.targets.gguf.converter.layout import map_converted_parameters
from menobit.targets.gguf.converter.metadata import create_model_entries
from menobit.targets.gguf.converter.reading import open_converted_file
from menobit.targets.gguf.converter.tasks import list_gguf_matrices
from menobit.targets.gguf.generation import get_generation_metadata
from menobit.targets.gguf.header import Descriptors, Entries, encode_entries
from menobit.targets.gguf.mapping import group_parameters
from menobit.targets.gguf.presets import is_quantizable
from menobit.targets.gguf.reader import GgufReader
from menobit.targets.gguf.rope import check_yarn_settings
from menobit.targets.gguf.target import FileLayout, GgufTarget
from menobit.targets.gguf.writer import GgufWriter, get_ggml_type
from menobit.targets.settings import Settings

_F16, _Q8_0 = FORMATS["f16"], FORMATS["q8_0"]
# For what calibration does not see, the first of these that fits a tensor's width.
_UNCALIBRATED_FORMATS = (FORMATS["q4_k"], FORMATS["iq4_nl"], _F16)


class ConvertedTarget(GgufTarget):
    """A tensor that is not whole rows of parameters is computed from them, after calibration."""

    def __init__(
        self, source: PretrainedModelReader, settings: Settings | None, llama_cpp: Path | None
    ) -> None:
        list_gguf_matrices(source)  # refuses an unsupported model before the converter is fetched
        self._conversion, self._llama_cpp = convert_model(source, llama_cpp), llama_cpp
        super().__init__(source, settings)
        shared = ([n for n in t.leaves if n in self.matrices] for t in self._computed.values())
        groups = group_parameters([*self.fused_groups, *filter(None, shared)])
        self.fused_groups = [group for group in groups if group[1:]]

    @cached_property
    def _quantizable(self) -> set[str]:
        return list_gguf_matrices(self.source)

    def _create_layout(self) -> FileLayout:
        source, conversion = self.source, self._conversion
        self.family = conversion.header.architecture
        check_config(source.config, conversion)
        check_yarn_settings(source.config)
        mappings = map_converted_parameters(source, conversion, self._quantizable)
        self._computed = list_computed_tensors(conversion, mappings)
        self._computed_by_leaf = group_by_leaf(self._computed.values())
        unmapped = frozenset(name for name in mappings if not mappings[name].segments)
        used = self._computed_by_leaf.keys() | conversion.metadata_leaves
        check_parameters(source, [*filterfalse(self.is_omitted, unmapped - used)])
        self.frozen = self.approximated = unmapped
        if self._mtp_tensors:  # they may share the head, and folding would miss their norm
            self.frozen |= {name for name in source.shapes if not source.get_block(name)}
            self.mtp_keys = frozenset(source.get_mtp_tensors())
            self.notes.append(
                "The multi-token prediction blocks get 4.5 bits without calibration. They affect "
                "only the speed of speculative decoding."
            )
        return FileLayout(self._create_entries(), conversion.header.metadata, mappings, {})

    def _create_entries(self) -> Entries:
        entries, existing = create_model_entries(self.source, self._conversion, self.notes)
        return entries | encode_entries(get_generation_metadata(self.source, self.notes, existing))

    @cached_property
    def _mtp_tensors(self) -> set[str]:
        depth = len(self.source.blocks)
        return {
            name
            for name, tensor in self._computed.items()
            if get_block_index(name) >= depth
            and self.source.shapes.keys().isdisjoint(tensor.leaves)
        }

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        computed = self._computed_by_leaf.get(name, [])
        tensors = {s.tensor for s in self._mappings[name].segments} | {t.name for t in computed}
        if not all(map(self._is_quantizable, tensors)):
            types = {self._conversion.types[tensor] for tensor in tensors}
            is_float32 = types == {GGMLQuantizationType.F32}
            is_kept = format == FORMATS["f32" if is_float32 else "f16"]
            return None if is_kept else "tensor must keep its float type in llama.cpp"
        if computed and format not in (_Q8_0, _F16):
            return "values are stored in another layout, and so rounded twice"
        if not self._mappings[name].moves_whole_blocks(format.superblock_size or 1):
            return f"columns are reordered within blocks of {format.superblock_size}"
        return super().get_incompatibility(name, format)

    def get_tensor_bytes(self, name: str, format: Format) -> int:
        """A computed tensor counts towards the matrix that decides its type."""
        types = ((t, self._select_type(t, format)) for t in self._computed_by_owner.get(name, ()))
        sizes = (TensorInfo(tensor.expression.shape, type, 0).nbytes for tensor, type in types)
        return super().get_tensor_bytes(name, format) + sum(map(align_size, sizes))

    @contextmanager
    def open_writer(  # type: ignore[override]
        self, path: str | Path, formats: Mapping[str, Format]
    ) -> Iterator[_RetainingWriter]:
        if leaves := self._conversion.metadata_leaves:  # the plan had placeholders
            entries = convert_model(self.source, self._llama_cpp, metadata_leaves=leaves).entries
            self._entries |= {k: v for k, v in entries.items() if v != self._conversion.entries[k]}
        with super().open_writer(path, formats) as writer:
            yield (retaining := _RetainingWriter(writer, self._computed_by_leaf.keys()))
            read_source = create_leaf_reader(self.source)

            def read_leaf(name: str) -> Tensor:
                matrix = retaining.matrices.get(name)
                return matrix.dequantize() if matrix else read_source(name)

            for name, tensor in self._computed.items():
                writer.write_chunks(
                    name, tensor.encode_chunks(read_leaf, writer.tensors[name].type)
                )

    def open_reader(self, path: str | Path) -> GgufReader:
        return open_converted_file(
            GgufFile(Path(path)), self.source, self._mappings, [*self._computed.values()]
        )

    def _describe_tensors(self, formats: Mapping[str, Format]) -> Descriptors:
        descriptors = super()._describe_tensors(formats)
        for owner, tensors in self._computed_by_owner.items():
            for tensor in tensors:
                selected = self._select_type(tensor, formats.get(owner))
                descriptors[tensor.name] = tensor.expression.shape, selected
        return descriptors

    def _describe_float_tensors(self) -> Descriptors:
        return self._conversion.descriptors

    @cached_property
    def _computed_by_owner(self) -> dict[str, list[ComputedTensor]]:
        """A further table of token embeddings follows the first. Other tensors have no owner."""
        owned = defaultdict[str, list[ComputedTensor]](list)
        for name, tensor in self._computed.items():
            default = self.source.embedding if name.endswith("token_embd.weight") else ""
            owned[next(filter(self._quantizable.__contains__, tensor.leaves), default)].append(
                tensor
            )
        return dict(owned)

    def _is_quantizable(self, name: str) -> bool:
        """A computed tensor must be invertible, or else the KL would miss its error."""
        conversion, tensor = self._conversion, self._computed.get(name)
        return (
            conversion.types[name] != GGMLQuantizationType.F32
            and is_quantizable(name, conversion.expressions[name].shape, self.family)
            and (not tensor or tensor.is_invertible or name in self._mtp_tensors)
        )

    def _select_type(self, tensor: ComputedTensor, owner: Format | None) -> GGMLQuantizationType:
        """`owner` is the format of the matrix that decides the type, if there is one."""
        formats: tuple[Format, ...] = (owner, _Q8_0, _F16) if owner else _UNCALIBRATED_FORMATS
        if owner and owner.bits_per_weight < _UNCALIBRATED_FORMATS[0].bits_per_weight:
            formats = _UNCALIBRATED_FORMATS
        if not (self._is_quantizable(tensor.name) and (owner or tensor.name in self._mtp_tensors)):
            return tensor.float_type
        width = tensor.expression.shape[-1]
        return get_ggml_type(next(format for format in formats if format.supports_width(width)))


@dataclass
class _RetainingWriter:
    """Keeps the quantized matrices that computed tensors need."""

    writer: GgufWriter
    leaves: Container[str]
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    ranges: dict[str, Tensor] = field(default_factory=dict)

    def write(self, name: str, value: QuantizedMatrix | Tensor) -> None:
        if name in self.leaves and isinstance(value, QuantizedMatrix):
            self.matrices[name] = value
        self.writer.write(name, value)
