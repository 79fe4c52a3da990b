"""GGUF tensors that are not whole rows of parameters: evaluated to write, and inverted to read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from menobit.algorithms.gptq import quantize_weight
from menobit.algorithms.method import check_finite
from menobit.errors import MenobitError
from menobit.formats import FORMATS
from menobit.formats.ggml import pack_blocks
from menobit.inspection.gguf import TensorLocation
from menobit.targets.gguf.converter.conversion import Conversion
from menobit.targets.gguf.converter.expression import (
    Concatenation,
    Constant,
    Expression,
    LeafReader,
    Operation,
)
from menobit.targets.gguf.converter.layout import list_leaves
from menobit.targets.gguf.mapping import Mappings, count_rows
from menobit.targets.gguf.reader import decode_rows

_CHUNK_SIZE = 1 << 22  # values
_SCALE_CANDIDATE_COUNT = 16


@dataclass(frozen=True)
class ComputedTensor:
    name: str
    expression: Expression
    float_type: GGMLQuantizationType  # the type that the converter gives it

    @cached_property
    def leaves(self) -> list[str]:
        return list_leaves(self.expression)

    @cached_property
    def is_invertible(self) -> bool:
        """Whether every value is a copy of a leaf's, or padding."""
        return not any(
            isinstance(node, Operation) or (isinstance(node, Constant) and node.values.any())
            for node in self.expression.iterate_nodes()
        )

    def iterate_rows(self, read: LeafReader) -> Iterator[Tensor]:
        """Yield chunks of shape `[rows, last axis]`, and evaluate one expert at a time."""
        parts, columns = [expression := self.expression], math.prod(expression.shape[-1:])
        if isinstance(expression, Concatenation) and not expression.axis and expression.shape[1:]:
            parts = expression.parts
        for part in parts:
            rows = part.evaluate(read).reshape(-1, columns)
            for chunk in rows.split(max(1, _CHUNK_SIZE // columns)):
                yield chunk.float() if chunk.is_floating_point() else chunk

    def encode_chunks(self, read: LeafReader, ggml_type: GGMLQuantizationType) -> Iterator[bytes]:
        """Yield the stored bytes. A quantized type gets a scale search, without calibration."""
        format = FORMATS.get(ggml_type.name.lower())
        for rows in self.iterate_rows(read):
            if format is None:
                yield rows.numpy().astype(f"<i{int(ggml_type.name[1:]) // 8}").tobytes()
                continue
            if ggml_type != GGMLQuantizationType.F32:
                check_finite(rows, self.name)
                if not format.can_represent(absmax := float(rows.abs().max())):
                    raise MenobitError(f"{format.name} cannot hold {absmax:.3g}, in {self.name}.")
            matrix = quantize_weight(rows.contiguous(), format, None, _SCALE_CANDIDATE_COUNT)
            yield pack_blocks(matrix).tobytes()

    def restore_leaf(self, location: TensorLocation, leaf: str, values: Tensor) -> None:
        """Overwrite the contiguous `values` of `leaf` with those that the file stores."""
        columns, start = math.prod(location.info.shape[-1:]), 0
        for rows in decode_rows(location, columns, 0, math.prod(location.info.shape[:-1])):
            origins, ids, indices = self.expression.locate_elements(np.arange(rows.size) + start)
            for index, (name, offset) in enumerate(origins):
                if name == leaf:
                    mask = ids == index
                    values.numpy().reshape(-1)[indices[mask]] = rows.ravel()[mask] - offset
            start += rows.size

    def is_stored_in(self, location: TensorLocation, read: LeafReader) -> bool:
        """Whether the file has the expression's values, up to rounding to 16 bits."""
        start = 0
        for expected in self.iterate_rows(read):
            chunks = decode_rows(location, expected.shape[1], start, len(expected))
            actual, start = torch.tensor(np.concatenate([*chunks])), start + len(expected)
            if not torch.allclose(actual, expected.to(actual.dtype), rtol=0.01, atol=1e-6):
                return False
        return True


def list_computed_tensors(conversion: Conversion, mappings: Mappings) -> dict[str, ComputedTensor]:
    mapped = count_rows(mappings)
    return {
        name: ComputedTensor(name, expression, conversion.types[name])
        for name, expression in conversion.expressions.items()
        if name not in mapped
    }


def group_by_leaf(tensors: Iterable[ComputedTensor]) -> dict[str, list[ComputedTensor]]:
    groups = defaultdict[str, list[ComputedTensor]](list)
    for tensor in tensors:
        for name in tensor.leaves:
            groups[name].append(tensor)
    return dict(groups)
