"""Writes each tensor directly at its offset in a GGUF file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from menobit.algorithms.method import check_finite
from menobit.formats import Format, QuantizedMatrix
from menobit.formats.ggml import pack_blocks
from menobit.inspection.gguf import TensorInfo, align_size
from menobit.targets.gguf.mapping import Mappings

_CHUNK_BYTES = 1 << 22


def get_ggml_type(format: Format) -> GGMLQuantizationType:
    return GGMLQuantizationType[format.name.upper()]


class ConstantTensor(NamedTuple):
    """A tensor that stores no parameter. `stored` is its bytes, or a file and an offset."""

    info: TensorInfo
    stored: bytes | tuple[Path, int]

    def read_chunks(self) -> Iterator[bytes]:
        if isinstance(self.stored, bytes):
            yield self.stored
            return
        with self.stored[0].open("rb") as file:
            file.seek(self.stored[1])
            for start in range(0, self.info.nbytes, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.info.nbytes - start))


@dataclass
class GgufWriter:
    """A context manager that receives every parameter once, in any order."""

    path: Path
    header: bytes
    tensors: Mapping[str, TensorInfo]
    unwritten: Mappings
    constants: Mapping[str, ConstantTensor]
    ranges: dict[str, Tensor] = field(default_factory=dict)  # llama.cpp has no static scales
    _lock: Lock = field(default_factory=Lock, init=False)

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            self._file = on_failure.enter_context(self.path.open("wb"))
            self._file.write(self.header)
            # Writing zeros allocates the disk space on every system, where truncate leaves holes.
            size = sum(align_size(info.nbytes) for info in self.tensors.values())
            zeros = bytes(min(size, _CHUNK_BYTES))
            self._file.writelines(zeros[: size - start] for start in range(0, size, _CHUNK_BYTES))
            self._file.flush()
            for name, constant in self.constants.items():
                self.write_chunks(name, constant.read_chunks())
            on_failure.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if error_type is None and self.unwritten:
            raise ValueError(f"These parameters were never written: {', '.join(self.unwritten)}")

    def write(self, name: str, value: QuantizedMatrix | Tensor) -> None:
        if name not in self.unwritten:
            raise ValueError(f"{name} was already written, or is not a parameter.")
        mapping = self.unwritten[name]
        if not mapping.segments:  # it is copied or computed, as a whole tensor
            del self.unwritten[name]
            return
        if isinstance(value, QuantizedMatrix):
            ggml_type, shape = get_ggml_type(value.format), value.codes.shape
            rows = pack_blocks(value)
        else:
            check_finite(value, name)
            ggml_type, shape = GGMLQuantizationType.F32, value.shape
            rows = value.float().numpy(force=True)
        for segment in mapping.segments:
            info = self.tensors[segment.tensor]
            row_bytes = info.count_bytes(mapping.columns)
            size = info.count_bytes(math.prod(mapping.shape))
            if (ggml_type, shape, rows.nbytes) != (info.type, mapping.shape, size):
                raise ValueError(
                    f"{name} must be {info.type.name} {mapping.shape} in {size} bytes, "
                    f"not {ggml_type.name} {tuple(shape)} in {rows.nbytes}."
                )
            data = rows.reshape(size // row_bytes, -1)[segment.row_index]
            data = data + np.float32(mapping.value_offset) if mapping.value_offset else data
            if mapping.column_order is not None:
                block_size = GGML_QUANT_SIZES[ggml_type][0]
                blocks = data.reshape(len(data), mapping.columns // block_size, -1)
                data = blocks[:, mapping.column_order[::block_size] // block_size]
            with self._lock:
                self._seek_tensor(segment.tensor, segment.start * row_bytes)
                self._file.write(np.ascontiguousarray(data).data)
        del self.unwritten[name]

    def write_chunks(self, tensor: str, chunks: Iterable[bytes]) -> None:
        """Write all the bytes of a GGUF tensor that has no mapping."""
        with self._lock:
            self._seek_tensor(tensor)
            self._file.writelines(chunks)

    def _seek_tensor(self, tensor: str, offset: int = 0) -> None:
        self._file.seek(len(self.header) + self.tensors[tensor].offset + offset)
