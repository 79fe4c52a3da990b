"""Encodes the header of a GGUF file: its metadata and tensor descriptors.

The `gguf` package's writer spends seconds on a large vocabulary, one Python object at a time, and
cannot predict a header's size. This module encodes arrays in bulk.
"""

import struct
from collections.abc import Mapping

import numpy as np
from gguf import GGUF_MAGIC, GGUF_VERSION, GGMLQuantizationType, GGUFValueType

from menobit.inspection.gguf import STRING_LENGTH, TensorInfo, align_size

type Value = bool | int | float | str | list[str] | np.generic | np.ndarray
type Metadata = dict[str, Value]
type Entries = dict[str, bytes]  # encoded metadata, by key
type Descriptors = dict[str, tuple[tuple[int, ...], GGMLQuantizationType]]  # shapes and types

_PYTHON_NUMBERS = {bool: np.bool_, int: np.uint32, float: np.float32}


def encode_entries(metadata: Metadata) -> Entries:
    return {key: _encode_string(key) + _encode_value(value) for key, value in metadata.items()}


def assign_offsets(descriptors: Descriptors) -> dict[str, TensorInfo]:
    tensors, offset = {}, 0
    for name, (shape, ggml_type) in descriptors.items():
        tensors[name] = TensorInfo(shape, ggml_type, offset)
        offset += align_size(tensors[name].nbytes)
    return tensors


def encode_header(entries: Entries, tensors: Mapping[str, TensorInfo]) -> bytes:
    parts = [struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(tensors), len(entries))]
    parts += entries.values()
    for name, info in tensors.items():
        rank = len(info.shape)
        fields = struct.pack(f"<I{rank}QIQ", rank, *info.shape[::-1], info.type, info.offset)
        parts.append(_encode_string(name) + fields)
    header = b"".join(parts)
    return header.ljust(align_size(len(header)), b"\0")


def _encode_string(text: str) -> bytes:
    encoded = text.encode(errors="replace")  # a card's YAML can hold half a surrogate pair
    return STRING_LENGTH.pack(len(encoded)) + encoded


def _encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _encode_string(value)
    if isinstance(value, list):
        prefix = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
        return prefix + b"".join(map(_encode_string, value))
    numbers = np.asarray(value, _PYTHON_NUMBERS.get(type(value)))
    value_type = GGUFValueType[numbers.dtype.name.upper()]
    data = numbers.tobytes()
    if numbers.ndim:
        return struct.pack("<IIQ", GGUFValueType.ARRAY, value_type, len(numbers)) + data
    return struct.pack("<I", value_type) + data
