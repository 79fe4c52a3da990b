"""Parsing the header of a GGUF file.

The `gguf` package's reader takes seconds on a large vocabulary: it creates an array per token.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, Keys
from gguf.constants import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC

from menobit.errors import MenobitError

STRING_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)
# These limits stop a corrupt count from making the parser scan gigabytes of weights.
_MAX_VALUES, _MAX_ENTRIES, _MAX_BYTES, _MAX_RANK = 4_000_000, 100_000, 100_000_000, 4
_NUMPY_DTYPES: dict[GGUFValueType, np.dtype] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
_PARSE_ERRORS = struct.error, ValueError, KeyError, TypeError, ArithmeticError, RecursionError
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")


def get_block_index(tensor: str) -> int:
    """Return -1 for a tensor outside the blocks."""
    return int(match[1]) if (match := _BLOCK.match(tensor)) else -1


def align_size(size: int, alignment: int = GGUF_DEFAULT_ALIGNMENT) -> int:
    return size + -size % alignment


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    offset: int  # from the end of the header

    @property
    def nbytes(self) -> int:
        return self.count_bytes(math.prod(self.shape))

    def count_bytes(self, weight_count: int) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return weight_count // block_size * block_bytes


class TensorLocation(NamedTuple):
    info: TensorInfo
    path: Path
    start: int


class GgufFile:
    """One file, or all the parts of a split one. In `metadata`, a list of strings holds bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.raw_entries: dict[str, bytes] = {}  # each entry's stored bytes, including its key
        self.tensors: dict[str, TensorLocation] = {}
        self._read_part(path)
        self.paths = [path]
        if self.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0) not in (0, 1):
            if not (name := _SPLIT_NAME.fullmatch(path.name)):
                raise MenobitError(f"{path} is one part of a split file, but has been renamed.")
            numbers = range(1, int(name[2]) + 1)
            self.paths = [path.with_name(f"{name[1]}-{n:05}-of-{name[2]}.gguf") for n in numbers]
            for part in self.paths:
                self._read_part(part)
        self.nbytes = sum(part.stat().st_size for part in self.paths)
        self.architecture = str(self.metadata.get(Keys.General.ARCHITECTURE))

    def get_setting(self, key: str, default: Any = None) -> Any:
        """Return the metadata value for `key`, in which `{arch}` stands for the architecture."""
        return self.metadata.get(key.format(arch=self.architecture), default)

    def _read_part(self, path: Path) -> None:
        try:
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                parser, size = _HeaderParser(data), len(data)
                start, metadata, tensors = parser.parse_header()
        except OSError as error:
            raise MenobitError(f"{path} cannot be read: {error.strerror}.") from None
        except _PARSE_ERRORS as error:
            raise MenobitError(f"{path} has no valid GGUF header: {error}") from error
        self.metadata |= metadata
        self.raw_entries |= parser.raw_entries
        for name, info in tensors.items():
            if start + info.offset + info.nbytes > size:
                raise MenobitError(f"{path} is truncated: it ends before {name} does.")
            self.tensors[name] = TensorLocation(info, path, start + info.offset)


class _HeaderParser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = self._value_count = 0
        self.raw_entries: dict[str, bytes] = {}

    def parse_header(self) -> tuple[int, dict[str, Any], dict[str, TensorInfo]]:
        magic, version, tensor_count, entry_count = self._unpack("IIQQ")
        if magic != GGUF_MAGIC or version not in _VERSIONS:
            raise ValueError(f"magic={magic:#x} or version={version} is unsupported")
        if max(tensor_count, entry_count) > _MAX_ENTRIES:
            raise ValueError(f"it has over {_MAX_ENTRIES:,} tensors or settings")
        metadata, tensors = {}, {}
        for _ in range(entry_count):
            start, key, (kind,) = self._offset, self._read_string(), self._unpack("I")
            is_string = kind == GGUFValueType.STRING
            metadata[key] = self._read_string() if is_string else self._read_values(kind, 1)[0]
            self.raw_entries[key] = self._data[start : self._offset]
        for _ in range(tensor_count):
            name, (rank,) = self._read_string(), self._unpack("I")
            if rank > _MAX_RANK:
                raise ValueError(f"{name:.80} has {rank:,} axes")
            *sizes, kind, offset = self._unpack(f"{rank}QIQ")
            tensors[name] = TensorInfo((*sizes[::-1],), GGMLQuantizationType(kind), offset)
            if math.prod(sizes[:1]) % GGML_QUANT_SIZES[tensors[name].type][0]:
                raise ValueError(f"the rows of {name:.80} are not whole blocks")
        if (len(metadata), len(tensors)) != (entry_count, tensor_count):
            raise ValueError("it has a duplicate key or tensor name")
        alignment = int(metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT))
        if alignment < 1:
            raise ValueError(f"its alignment is {alignment}")
        end = 0
        for name, info in sorted(tensors.items(), key=lambda entry: entry[1].offset):
            if info.offset < end or info.offset % alignment:
                raise ValueError(f"{name:.80} is misaligned, or overlaps another tensor")
            end = info.offset + info.nbytes
        return align_size(self._offset, alignment), metadata, tensors

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        fields = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return fields

    def _read_string(self) -> str:
        return self._read_values(GGUFValueType.STRING, 1)[0].decode(errors="replace")

    def _read_values(self, kind: GGUFValueType, count: int) -> list[Any]:
        self._value_count += count
        if self._value_count > _MAX_VALUES:
            raise ValueError(f"it has over {_MAX_VALUES:,} values")
        if kind == GGUFValueType.ARRAY:
            return [self._read_values(*self._unpack("IQ")) for _ in range(count)]
        if kind != GGUFValueType.STRING:
            [raw] = self._unpack(f"{count * _NUMPY_DTYPES[kind].itemsize}s")
            return np.frombuffer(raw, _NUMPY_DTYPES[kind]).tolist()
        data, offset, strings = self._data, self._offset, []
        end = min(len(data), _MAX_BYTES)
        for _ in range(count):
            start = offset + STRING_LENGTH.size
            offset = start + STRING_LENGTH.unpack_from(data, offset)[0]
            if offset > end:
                raise ValueError(f"a string in it runs past byte {end:,}")
            strings.append(data[start:offset])
        self._offset = offset
        return strings
