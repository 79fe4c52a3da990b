"""Reads a GGUF file's parameters with the `gguf` package, whose decoder is independent of ours."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize
from torch import Tensor

from menobit.algorithms.method import check_finite
from menobit.errors import MenobitError
from menobit.formats.input_transform import map_rows_in_place
from menobit.infra.parallel_map import parallel_for_each
from menobit.inspection.gguf import GgufFile, TensorLocation
from menobit.models.execution.blockwise_model import WeightReader
from menobit.targets.gguf.hadamard import read_input_transforms
from menobit.targets.gguf.mapping import Mappings, RowSegment

_CHUNK_SIZE = 1 << 18  # weights; the decoder's temporaries fit in the CPU cache
_TASK_SIZE = 1 << 22  # weights that one thread decodes at a time


class GgufReader:
    """Types, shapes and offsets come from the header. `fallback` reads unmapped parameters."""

    def __init__(self, file: GgufFile, mappings: Mappings, fallback: WeightReader | None = None):
        self._tensors, self._mappings, self._fallback = file.tensors, mappings, fallback
        self._transforms = read_input_transforms(file)
        for name, shape, *_ in (s for mapping in mappings.values() for s in mapping.segments):
            if name not in file.tensors or file.tensors[name].info.shape != shape:
                raise MenobitError(f"{file.path} has no tensor {name} of shape {shape}.")

    def read(self, name: str) -> Tensor:
        """Return a parameter in float32, laid out as by `PretrainedModelReader.read_tensor`."""
        mapping = self._mappings[name]
        if self._fallback and not mapping.segments:
            return self._fallback(name)
        values = torch.empty(mapping.shape, dtype=torch.float32)
        rows = values.numpy().reshape(-1, mapping.columns)
        task_rows = max(1, _TASK_SIZE // mapping.columns)

        def decode_range(segment: RowSegment, start: int) -> None:
            indices = np.asarray(segment.rows[start : start + task_rows])
            location, first_row = self._tensors[segment.tensor], segment.start + start
            for chunk in decode_rows(location, mapping.columns, first_row, len(indices)):
                if mapping.column_order is not None:
                    chunk = chunk[:, mapping.column_order.argsort()]
                rows[indices[: len(chunk)]], indices = chunk, indices[len(chunk) :]

        for segment in mapping.segments:
            starts = range(0, len(segment.rows), task_rows)
            parallel_for_each(partial(decode_range, segment), starts)
        if mapping.value_offset:
            values -= mapping.value_offset
        check_finite(values, f"{segment.tensor} in {self._tensors[segment.tensor].path.name}")
        transform = self._transforms.get(segment.tensor)
        return map_rows_in_place(values, transform.restore_weights) if transform else values


def decode_rows(tensor: TensorLocation, width: int, start: int, count: int) -> Iterator[np.ndarray]:
    """Yield `count` rows from row `start`, in float32 chunks of shape `[rows, width]`."""
    info, path, offset = tensor
    row_bytes, chunk_rows = info.count_bytes(width), max(1, _CHUNK_SIZE // width)
    for row in range(start, start + count, chunk_rows):
        size = min(chunk_rows, start + count - row) * row_bytes
        stored = np.fromfile(path, np.uint8, size, offset=offset + row * row_bytes)
        try:
            yield _decode_bytes(stored, info.type).reshape(-1, width)
        except NotImplementedError:
            raise MenobitError(f"{path} has {info.type.name}, which gguf cannot decode.") from None


def _decode_bytes(stored: np.ndarray, ggml_type: GGMLQuantizationType) -> np.ndarray:
    if ggml_type == GGMLQuantizationType.F16:  # NumPy converts it without SIMD
        return torch.from_numpy(stored).view(torch.float16).float().numpy()
    return dequantize(stored[None], ggml_type)  # as one row, since it makes a call for every 16
