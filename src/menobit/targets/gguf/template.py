"""A GGUF file that takes its metadata and layout from llama.cpp's own conversion of the model."""

import math
import re
from collections import defaultdict
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, Keys
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from menobit.errors import MenobitError
from menobit.formats import FORMATS, Format
from menobit.infra.parallel_map import parallel_map
from menobit.inspection.gguf import GgufFile, TensorLocation, get_block_index
from menobit.models.loading.card import has_local_path
from menobit.models.loading.files import compute_fingerprint
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import GGUF_KEY
from menobit.models.tracing.model_trace import list_quantizable, trace_model
from menobit.targets.candidates import MismatchError, check_setting
from menobit.targets.gguf.generation import get_generation_metadata
from menobit.targets.gguf.header import Entries, Metadata, encode_entries
from menobit.targets.gguf.mapping import Mappings, TensorMapping, count_rows, group_parameters
from menobit.targets.gguf.matching import RowMatcher, Tensors, read_tensor_rows
from menobit.targets.gguf.reader import GgufReader
from menobit.targets.gguf.target import FileLayout, GgufTarget
from menobit.targets.gguf.vocabulary import check_vocabulary
from menobit.targets.gguf.writer import ConstantTensor
from menobit.targets.settings import Settings

_FLOATS = {Type.BF16: torch.bfloat16, Type.F16: torch.float16, Type.F32: torch.float32}
_INTEGERS = (Type.I8, Type.I16, Type.I32, Type.I64)
_MAX_SUBSET_TENSORS = 20  # every subset of this many tensors in a block is tried
# Unrelated vectors of at least this length do not exceed this correlation by chance.
_MIN_COMPARED_VALUES, _MAX_CORRELATION = 64, 0.5
_REWRITTEN_KEYS = (Keys.General.FILE_TYPE, Keys.General.ALIGNMENT, GGUF_KEY, "split.")
# The converter copies these from the model card. It leaves a "/" in the name only for a path.
_CARD_ENTRY = re.compile(r"(general\.(base_model|dataset)\.)\d+\.name")


class TemplateTarget(GgufTarget):
    """The constructor reads the template and the model's weights in chunks, to match their rows.

    A parameter whose rows are not all in the template is `frozen`, and its tensors are copied.
    """

    def __init__(self, source: PretrainedModelReader, settings: Settings | None, template: Path):
        self.template = GgufFile(template)
        self._fingerprint = compute_fingerprint(self.template.paths)
        try:
            super().__init__(source, settings)
        except MismatchError as error:
            raise MenobitError(
                f"{self.template.path} cannot be the template for {source.name}: {error}. "
                "It must be llama.cpp's unquantized conversion of the same model."
            ) from None

    def check_inputs_unchanged(self) -> None:
        paths = [path for path in self.template.paths if path.is_file()]
        if compute_fingerprint(paths) != self._fingerprint:
            raise MenobitError(f"{self.template.path} has changed. Run the same command again.")

    def get_incompatibility(self, name: str, format: Format) -> str | None:
        if self._mappings[name].segments or format == self._float_format:
            return super().get_incompatibility(name, format)
        return "values are copied from the template, which stores them in another layout"

    def open_reader(self, path: str | Path) -> GgufReader:
        file = GgufFile(Path(path))
        for name, constant in self._constants.items():
            if name not in file.tensors or not _has_same_bytes(constant, file.tensors[name]):
                raise MenobitError(f"{name} in {path} differs from that in {self.template.path}.")
        return GgufReader(file, self._mappings, self._read_copied)

    def open_candidate(self, file: GgufFile) -> GgufReader:
        """The file will run with the source's config, so its metadata must be the template's."""
        template = self.template
        check_setting("architecture", file.architecture, template.architecture)
        for key in sorted({*file.metadata, *template.metadata}):
            if key.startswith(f"{template.architecture}."):
                check_setting(key, file.metadata.get(key), template.metadata.get(key))
        check_vocabulary(file, self.source.tokenizer)
        if unmatched := file.tensors.keys() ^ template.tensors.keys():
            raise MismatchError(f"only one of it and the template has {min(unmatched)}")
        return self.open_reader(file.path)

    @cached_property
    def _quantizable(self) -> set[str]:
        return list_quantizable(self.source)

    def _read_copied(self, name: str) -> Tensor:
        values = self.source.read_tensor(name)
        return values.to(_FLOATS[self._type]).float() if name in self.matrices else values

    def _create_layout(self) -> FileLayout:
        source, file = self.source, self.template
        self._check_header()
        trace_model(source)  # refuses an unsupported model before any weights are fetched
        source.fetch_weights()
        self._planned_head, self.family = source.head, file.architecture
        types = {location.info.type for location in file.tensors.values()}
        self._type = next((ggml_type for ggml_type in _FLOATS if ggml_type in types), Type.F32)
        self._float_format = FORMATS[self._type.name.lower()]
        self._matcher = RowMatcher(source, torch.bfloat16 if Type.BF16 in types else torch.float16)
        mappings: Mappings = {}
        groups = self._group_by_block()
        all_matches = [*parallel_map(lambda group: self._matcher.find_mappings(*group), groups)]
        for (names, tensors), matches in zip(groups, all_matches, strict=True):
            mappings |= self._check_matches(names, tensors, matches)
        self._keep_mtp_layers()
        written = count_rows(mappings)
        unwritten = [(name, t) for name, t in file.tensors.items() if name not in written]
        constants = {name: ConstantTensor(t.info, t[1:]) for name, t in unwritten}
        mappings = {name: mappings[name] for name in source.shapes}
        if copied := [n for n in mappings if n in self._quantizable and not mappings[n].segments]:
            share = sum(math.prod(source.shapes[name]) for name in copied) / source.parameter_count
            self.notes.append(
                f"The template stores {len(copied)} matrices, such as {copied[0]}, in another "
                f"layout, so they are copied unquantized. They are {share:.1%} of the weights."
            )
        return FileLayout(
            _encode_metadata(file, source, self.notes), file.metadata, mappings, constants
        )

    def _check_header(self) -> None:
        file = self.template
        for name, (info, _, _) in file.tensors.items():
            if info.type not in (*_FLOATS, *_INTEGERS):
                state = "already quantized" if GGML_QUANT_SIZES[info.type][0] > 1 else "unsupported"
                raise MenobitError(
                    f"The template {file.path} is {state}: {name} is {info.type.name}. "
                    "Convert the model with --outtype f16 or bf16."
                )
        if not {Keys.General.ARCHITECTURE, Keys.Tokenizer.LIST} <= file.metadata.keys():
            raise MismatchError("it lacks an architecture or a vocabulary")
        check_vocabulary(file, self.source.tokenizer)

    def _group_by_block(self) -> list[tuple[list[str], Tensors]]:
        """Return the parameters and float tensors outside the blocks, then those of each block."""
        blocks = {block: index for index, block in enumerate(self.source.blocks)}
        names: dict[int, list[str]] = defaultdict(list)
        for name in self.source.shapes:
            names[blocks.get(self.source.get_block(name), -1)].append(name)
        tensors: dict[int, Tensors] = defaultdict(dict)
        for name, location in self.template.tensors.items():
            if location.info.type in _FLOATS and location.info.shape and location.info.nbytes:
                tensors[get_block_index(name)][name] = location
        # Multi-token prediction blocks are in the file, but not in transformers' model.
        mtp_count = self.template.get_setting(Keys.LLM.NEXTN_PREDICT_LAYERS, 0)
        depth = max(tensors, default=-1) + 1
        if depth - len(blocks) not in (0, mtp_count):
            raise MismatchError(f"it has {depth} blocks, not {len(blocks)}")
        return [(names[index], tensors[index]) for index in range(-1, len(blocks))]

    def _keep_mtp_layers(self) -> None:
        """Multi-token prediction blocks may share the head, and folding would miss their norm."""
        source, tensors, block_count = self.source, self.template.tensors, len(self.source.blocks)
        sizes = [t.info.nbytes for n, t in tensors.items() if get_block_index(n) >= block_count]
        if sizes:
            self.frozen |= {name for name in source.shapes if not source.get_block(name)}
            self.notes.append(
                f"The template's {sum(sizes):,} bytes of speculative decoding blocks are copied "
                "unquantized. For most families, llama.cpp's converter omits them with --no-mtp."
            )

    def _check_matches(self, names: list[str], tensors: Tensors, matches: Mappings) -> Mappings:
        """Map the parameters that can be rewritten, and check that the others are present."""
        members = count_rows(matches)
        mappings = {name: TensorMapping(match.shape, ()) for name, match in matches.items()}
        for group in group_parameters(members.values()):
            is_matrix = group[0] in self._quantizable
            is_uniform = all((name in self._quantizable) == is_matrix for name in group)
            types = {tensors[s.tensor].info.type for name in group for s in matches[name].segments}
            # Converters keep in F32 what llama.cpp needs as floats.
            is_writable = is_uniform and types == {self._type if is_matrix else Type.F32}
            if is_writable and all(matches[name].get_row_mask().all() for name in group):
                mappings |= {name: matches[name] for name in group}
        copied = [name for name, mapping in mappings.items() if not mapping.segments]
        self.frozen |= frozenset(copied)
        missing = [name for name in copied if not self._is_located(name, matches[name])]
        explained = set(members)
        if not self._quantizable.isdisjoint(missing):
            written = count_rows(mappings)
            unwritten = {name: tensors[name] for name in tensors if name not in written}
            matrices = [name for name in copied if name in self._quantizable]
            explained |= self._find_permuted_tensors(matrices, unwritten)
        unmatched = {name: tensors[name] for name in tensors if name not in explained}
        if "output.weight" in unmatched:
            raise MismatchError("its output.weight is not the model's head")
        self._check_small_tensors([n for n in missing if n not in self._quantizable], unmatched)
        is_all_f32 = self._type == Type.F32  # then only its shape identifies a matrix
        infos = [location.info for location in unmatched.values()]
        if any(len(info.shape) > 1 if is_all_f32 else info.type != Type.F32 for info in infos):
            # It may be derived from any of the block's matrices, and folding would not update it.
            self.frozen |= frozenset(names)
        return mappings

    def _is_located(self, name: str, mapping: TensorMapping) -> bool:
        """Converters may drop the last rows of an embedding or head, which no token uses."""
        is_embedding = name in (self.source.embedding, self.source.head)
        row_count = self.source.tokenizer.vocab_size if is_embedding else None
        return bool(mapping.get_row_mask()[:row_count].all())

    def _find_permuted_tensors(self, matrices: list[str], tensors: Tensors) -> set[str]:
        """Return the subset of `tensors` that has exactly the values of `matrices`, reordered."""
        hash_values, read_rows = self._matcher.hash_values, self._matcher.read_rows
        expected = hash_values(rows for name in matrices for rows in read_rows(name))
        largest = sorted(tensors, key=lambda name: -tensors[name].info.nbytes)[:_MAX_SUBSET_TENSORS]
        sums = np.zeros(1, np.uint64)  # the hash of each subset, indexed by its bit mask
        for name in largest:
            sums = np.concatenate([sums, sums + hash_values(read_tensor_rows(tensors[name]))])
        if not len(masks := np.flatnonzero(sums == expected)):
            others = f" or {len(matrices) - 1} more" if matrices[1:] else ""
            raise MismatchError(f"it does not contain the values of {matrices[0]}{others}")
        return {name for bit, name in enumerate(largest) if masks[0] >> bit & 1}

    def _check_small_tensors(self, names: list[str], unmatched: Tensors) -> None:
        """Refuse a tensor that nearly equals a parameter, which no converter's transform yields."""
        source, hash_values = self.source, self._matcher.hash_values
        counts = {name: math.prod(source.shapes[name]) for name in names}
        counts = {name: count for name, count in counts.items() if count >= _MIN_COMPARED_VALUES}
        if not unmatched and (missing := counts.keys() - source.buffers.keys()):
            raise MismatchError(f"it lacks {min(missing)}")
        tensors = {
            tensor: torch.cat([*read_tensor_rows(location)]).flatten()
            for tensor, location in unmatched.items()
            if math.prod(location.info.shape) in counts.values()
        }
        sizes = {len(values) for values in tensors.values()}
        vectors = {n: source.read_tensor(n).float().flatten() for n in counts if counts[n] in sizes}
        # Training correlates some vectors, like an SSM's decay and step, so drop exact pairs first.
        signatures = {tensor: (len(x), int(hash_values([x])[0])) for tensor, x in tensors.items()}
        for name, values in list(vectors.items()):
            expected = {(len(values), int(hash_values([values + offset])[0])) for offset in (0, 1)}
            for tensor in (tensor for tensor in signatures if signatures[tensor] in expected):
                vectors.pop(name, None)
                tensors.pop(tensor, None)
        for (name, x), (tensor, y) in product(vectors.items(), tensors.items()):
            if len(x) == len(y) and torch.stack([x, y]).corrcoef()[0, 1] > _MAX_CORRELATION:
                raise MismatchError(f"its {tensor} differs from {name}")


def _has_same_bytes(expected: ConstantTensor, location: TensorLocation) -> bool:
    actual = ConstantTensor(location.info, location[1:])
    if (actual.info.shape, actual.info.type) != (expected.info.shape, expected.info.type):
        return False
    return all(map(bytes.__eq__, actual.read_chunks(), expected.read_chunks(), strict=True))


def _encode_metadata(
    template: GgufFile, source: PretrainedModelReader, notes: list[str]
) -> Entries:
    """Drop the template's local paths, and add the keys that its converter omits."""
    overrides: Metadata = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
    overrides |= get_generation_metadata(source, notes, template.metadata)
    if _has_local_path(name := template.metadata.get(Keys.General.NAME)):
        # llama.cpp reads tokenizer settings from the name, so its last component stays.
        overrides[Keys.General.NAME] = re.split(r"[/\\]", str(name).rstrip("/\\"))[-1]
    dropped_prefixes = list(_REWRITTEN_KEYS)
    for key, value in template.metadata.items():
        if (match := _CARD_ENTRY.fullmatch(key)) and re.search(r"[/\\]", str(value)):
            dropped_prefixes.append(match[1])
    entries = {}
    for key, value in template.metadata.items():
        is_private = key.startswith(("general.", "quantize.")) and _has_local_path(value)
        if not (is_private or key in overrides or key.startswith(tuple(dropped_prefixes))):
            entries[key] = template.raw_entries[key]
    return entries | encode_entries(overrides)


def _has_local_path(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_local_path, value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return isinstance(text, str) and has_local_path(text)
