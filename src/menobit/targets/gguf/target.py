"""A model as a GGUF file for llama.cpp."""

import math
import re
import shlex
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, Keys, LlamaFileType

from menobit.errors import MenobitError
from menobit.formats import FORMATS, Format
from menobit.inspection.gguf import GgufFile, TensorInfo, align_size
from menobit.inspection.summary import Inspection
from menobit.models.execution.stored_model import DequantizedModel, StoredModel
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import GGUF_KEY, NOTICE
from menobit.targets.base import Output, Target, TargetFactory
from menobit.targets.gguf.families import UnsupportedError, get_family, is_built_in
from menobit.targets.gguf.generation import get_generation_metadata
from menobit.targets.gguf.header import (
    Descriptors,
    Entries,
    Metadata,
    assign_offsets,
    encode_entries,
    encode_header,
)
from menobit.targets.gguf.hyperparameters import get_hyperparameters
from menobit.targets.gguf.identity import get_identity_metadata
from menobit.targets.gguf.mapping import Mappings, count_rows, group_parameters, map_parameters
from menobit.targets.gguf.presets import PRESET_ALIASES, PRESET_NAMES, PresetSizer
from menobit.targets.gguf.reader import GgufReader
from menobit.targets.gguf.rope import RopeSettings
from menobit.targets.gguf.vocabulary import get_vocabulary_metadata
from menobit.targets.gguf.writer import ConstantTensor, GgufWriter, get_ggml_type
from menobit.targets.settings import LayoutOptions, Settings
lazy from menobit.targets.gguf.candidate import open_candidate
lazy from menobit.targets.gguf.converter.checkout import locate_checkout
lazy from menobit.targets.gguf.selection import create_gguf_target

_F32 = GGMLQuantizationType.F32
# The entries that llama-quantize's file has too, whatever the converter's release or the card.
_VOCABULARY_KEYS = (
    Keys.Tokenizer.LIST,
    Keys.Tokenizer.TOKEN_TYPE,
    Keys.Tokenizer.MERGES,
    Keys.Tokenizer.SCORES,
)


class FileLayout(NamedTuple):
    entries: Entries
    settings: Mapping[str, Any]  # the decoded values of at least the architecture's entries
    mappings: Mappings
    constants: dict[str, ConstantTensor]  # the tensors that are copied


class GgufTarget(Target):
    """A family with built-in rules. A subclass overrides `_create_layout`."""

    runtime = "llama.cpp"
    writes_directory, file_suffix = False, ".gguf"
    has_brief_calibration = accepts_template = runs_in_ollama = True

    def __init__(self, source: PretrainedModelReader, settings: Settings | None = None) -> None:
        super().__init__(source, settings)
        entries, self._settings, self._mappings, self._constants = self._create_layout()
        # A template keeps its own values, and gets those of the key prefixes that it lacks.
        prefixes = {key.split(".")[1] for key in entries if key.startswith("general.")}
        identity = encode_entries(get_identity_metadata(source, self.family))
        self._entries = entries | {
            k: v for k, v in identity.items() if k.split(".")[1] not in prefixes
        }
        self._architecture, self._preset = str(self._settings[Keys.General.ARCHITECTURE]), ""
        shapes = source.shapes.items()
        self.matrices = {name: (s[0], s[1]) for name, s in shapes if name in self._quantizable}
        # For each GGUF tensor, its shape and its parameters' row counts.
        self._shapes = {s.tensor: s.shape for m in self._mappings.values() for s in m.segments}
        self._members = count_rows(self._mappings)
        groups = group_parameters(self._members.values())
        self.fused_groups = [group for group in groups if group[1:] and group[0] in self.matrices]
        self._update_fixed_bytes()

    @classmethod
    def bind_layout(cls, options: LayoutOptions) -> tuple[TargetFactory, list[Path]]:
        if options.template and not cls.accepts_template:
            return super().bind_layout(options)
        if options.llama_cpp:
            locate_checkout(options.llama_cpp)  # checks it, even if this model does not need it
        paths = GgufFile(options.template).paths if options.template else []
        return partial(create_gguf_target, cls, options=options), paths

    @classmethod
    def match_candidate(
        cls, source: PretrainedModelReader, candidate: Inspection, options: LayoutOptions
    ) -> StoredModel | None:
        if candidate.kind != "GGUF":
            return None
        source, reader = open_candidate(GgufFile(Path(candidate.path)), source, options)
        return DequantizedModel(source, reader.read)

    def select_preset(self, name: str) -> int:
        self._preset = preset = PRESET_ALIASES.get(name, name)
        if preset not in PRESET_NAMES:
            raise MenobitError(
                f"There is no preset {name}. Give a size, or one of: {', '.join(PRESET_NAMES)}."
            )
        entries = {key: self._entries[key] for key in _VOCABULARY_KEYS if key in self._entries}
        tensors = assign_offsets(self._describe_float_tensors())
        return len(encode_header(entries, tensors)) + self._preset_sizer.count_bytes(preset)

    def record_provenance(self, provenance: Mapping[str, str]) -> None:
        metadata: Metadata = {f"menobit.{name}": value for name, value in provenance.items()}
        self._entries |= encode_entries(metadata | {Keys.General.QUANTIZED_BY: "menobit"})
        self._update_fixed_bytes()

    def _update_fixed_bytes(self) -> None:
        formats = dict.fromkeys(self.matrices, FORMATS["f32"])  # the header's size is constant
        tensors = assign_offsets(self._describe_tensors(formats))
        size = len(self._encode_header(tensors, LlamaFileType.ALL_F32))
        size += sum(align_size(info.nbytes) for info in tensors.values())
        self.fixed_bytes = size - sum(self.get_tensor_bytes(*choice) for choice in formats.items())

    @cached_property
    def _preset_sizer(self) -> PresetSizer:
        def get_setting(key: str, default: int) -> Any:
            return self._settings.get(key.format(arch=self._architecture), default)

        tensors = assign_offsets(self._describe_float_tensors())
        return PresetSizer(self._architecture, tensors, get_setting)

    @cached_property
    def _quantizable(self) -> set[str]:
        return {*self.source.matrices, self.source.embedding, self.source.head}

    def _create_layout(self) -> FileLayout:
        source = self.source
        if not is_built_in(source):
            raise UnsupportedError(f"{source.config.model_type!r} needs llama.cpp's converter")
        family = get_family(source.config)
        self.family = family.name
        mappings, rope = map_parameters(source, family), RopeSettings(source.config, family)
        sizes = get_hyperparameters(source.config, family, self.notes) | rope.metadata
        for key, size in sizes.items():
            if isinstance(size, int) and not 0 < size < 2**32:
                raise UnsupportedError(f"{key.format(arch=family.prefix)} would be {size:,}")
        metadata: Metadata = {
            Keys.General.ARCHITECTURE: family.prefix,
            Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
            **{key.format(arch=family.prefix): value for key, value in sizes.items()},
            **get_vocabulary_metadata(source),
        }
        metadata |= get_generation_metadata(source, self.notes, metadata)
        constants = {
            name: ConstantTensor(TensorInfo(values.shape, _F32, 0), values.astype("f4").tobytes())
            for name, values in rope.tensors.items()
        }
        return FileLayout(encode_entries(metadata), metadata, mappings, constants)

    def parse_format(self, name: str) -> Format:
        if format := FORMATS.get(name.strip().lower()):
            return format
        raise MenobitError(
            f"GGUF has no format {name!r}. Choose from: {', '.join(FORMATS)}. "
            "A mixture such as Q4_K_M is a size: pass it as --size."
        )

    def get_embedding_format(self, block_format: Format) -> Format:
        return max(FORMATS["q8_0"], block_format, key=lambda format: format.bits_per_weight)

    def list_formats(self, name: str) -> list[Format]:
        return [format for format in FORMATS.values() if not self.get_incompatibility(name, format)]

    def get_tensor_bytes(self, name: str, format: Format) -> int:
        """The first matrix of a GGUF tensor also counts its padding rows and alignment."""
        columns, segments = self.matrices[name][1], self._mappings[name].segments
        size = sum(format.count_bytes((len(segment.rows), columns)) for segment in segments)
        for tensor in {segment.tensor for segment in segments}:
            if next(iter(members := self._members[tensor])) == name:
                row_count = math.prod(self._shapes[tensor][:-1])
                size += align_size(format.count_bytes((row_count, columns)))
                size -= format.count_bytes((members.total(), columns))
        return size

    def open_writer(self, path: str | Path, formats: Mapping[str, Format]) -> GgufWriter:
        self.check_inputs_unchanged()
        if mismatched := formats.keys() ^ self.matrices.keys():
            raise ValueError(f"formats must have exactly the keys of matrices: {min(mismatched)}")
        for name, format in formats.items():
            if reason := self.get_incompatibility(name, format):
                raise MenobitError(f"{name} cannot be {format.name}: its {reason}.")
        for first, *others in self.fused_groups:
            if rest := [name for name in others if formats[name] != formats[first]]:
                raise MenobitError(f"{first} and {rest[0]} share a tensor, and need one format.")
        tensors = assign_offsets(self._describe_tensors(formats))
        header = self._encode_header(tensors, self._select_file_type(formats, tensors))
        return GgufWriter(Path(path), header, tensors, dict(self._mappings), self._constants)

    def open_reader(self, path: str | Path) -> GgufReader:
        return GgufReader(GgufFile(Path(path)), self._mappings)

    def open_output(self, path: Path) -> StoredModel:
        return DequantizedModel(self.source, self.open_reader(path).read)

    def get_usage(self, output: Output) -> str:
        option = f" --mmproj {shlex.quote(str(output.projector))}" if output.projector else ""
        return f"llama-cli -m {output.quote_path()}{option}"

    def list_instructions(self, output: Output) -> dict[str, list[str]]:
        usage, (path, _, projector) = self.get_usage(output), output
        instructions = {"With llama.cpp": [usage, usage.replace("llama-cli", "llama-server", 1)]}
        if self.runs_in_ollama:
            lines = [shlex.quote(f'FROM "./{name}"') for name in filter(None, (path, projector))]
            name = re.sub(r"[^a-z0-9_.]+", "-", path.stem.lower()).strip("-.") or "model"
            instructions["With Ollama"] = [
                f"printf '%s\\n' {' '.join(lines)} > Modelfile",
                f"ollama create {name} && ollama run {name}",
            ]
        return instructions

    def _describe_tensors(self, formats: Mapping[str, Format]) -> Descriptors:
        descriptors = {name: (c.info.shape, c.info.type) for name, c in self._constants.items()}
        for name, members in self._members.items():
            format = formats.get(next(iter(members)))
            descriptors[name] = self._shapes[name], get_ggml_type(format) if format else _F32
        return descriptors

    def _describe_float_tensors(self) -> Descriptors:
        """Describe the 16-bit file that llama-quantize would start from."""
        return self._describe_tensors(dict.fromkeys(self.matrices, FORMATS["f16"]))

    def _encode_header(self, tensors: Mapping[str, TensorInfo], file_type: LlamaFileType) -> bytes:
        metadata: Metadata = {Keys.General.FILE_TYPE: int(file_type)}
        if self.settings.reparameterize or self.source.is_reparameterized:
            metadata[GGUF_KEY] = NOTICE
        return encode_header(self._entries | encode_entries(metadata), tensors)

    def _select_file_type(
        self, formats: Mapping[str, Format], tensors: Mapping[str, TensorInfo]
    ) -> LlamaFileType:
        """Return the requested preset, that of the blocks' only format, or the nearest in size."""
        names = {
            format.name.upper()
            for name, format in formats.items()
            if self.source.get_block(name) and len(self.list_formats(name)) > 1
        }
        preset = self._preset or (names.pop() if len(names) == 1 else "")
        preset = PRESET_ALIASES.get(preset, preset)
        if preset == "F32":
            return LlamaFileType.ALL_F32
        if not preset:
            size = sum(align_size(info.nbytes) for info in tensors.values())
            sizes = {name: self._preset_sizer.count_bytes(name) for name in PRESET_NAMES}
            floats = assign_offsets(self._describe_float_tensors()).values()
            sizes["F16"] = sum(info.nbytes for info in floats)
            preset = min(sizes, key=lambda name: abs(sizes[name] - size))
        return LlamaFileType[f"MOSTLY_{preset}"]
