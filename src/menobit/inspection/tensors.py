"""Each stored tensor's format, and its bytes by component."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES

from menobit.inspection.decoded_layouts import DECODED_LAYOUTS
from menobit.inspection.gguf import GgufFile, align_size
from menobit.models.loading.safetensors_header import HeaderEntry, read_headers

# Those that `list_directory_tensors` decodes.
QUANT_METHODS = (*DECODED_LAYOUTS, "compressed-tensors", "menobit")
_FLOAT = re.compile(r"(b?f|i)(16|32|64)|i8")
# Scale bytes in a block, for the types whose codes do not take their nominal number of bits.
_SCALE_BYTES = {
    "iq1_s": 6, "iq1_m": 8, "iq2_xxs": 6, "iq2_s": 10, "iq3_xxs": 6, "iq3_s": 6, "tq1_0": 2,
}  # fmt: skip
_OUTLIER_BYTES = 6
_ROW_ALIGNMENT, _COLUMN_ALIGNMENT = 16, 32  # a checkpoint's codes are padded to multiples of these
_AUXILIARY_SUFFIX = re.compile(r"\.(weight_\w+|(input|output)_\w*(scale|zero_point))$")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    nominal_bits: int  # per weight, according to the format's name
    parts: dict[str, int]  # bytes of codes, scales, outliers, floats or metadata

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return sum(self.parts.values())


# From config.json and the weight files to their tensors, or None if they have another layout.
type TensorLister = Callable[[dict[str, Any], list[Path]], list[StoredTensor] | None]


def list_gguf_tensors(file: GgufFile) -> list[StoredTensor]:
    tensors = []
    for name, (info, _, _) in file.tensors.items():
        format, weight_count = info.type.name.lower(), math.prod(info.shape)
        scales = info.nbytes - weight_count * _parse_nominal_bits(format) // 8
        if format in _SCALE_BYTES:
            scales = weight_count // GGML_QUANT_SIZES[info.type][0] * _SCALE_BYTES[format]
        tensors.append(_create_record(name, info.shape, format, info.nbytes, scales=scales))
    return tensors


def list_directory_tensors(paths: list[Path], quantization: dict[str, Any]) -> list[StoredTensor]:
    """List the tensors of a float model, or of one with any of `QUANT_METHODS`."""
    packed = {name: entry for entry in quantization.get("matrices", ()) for name in entry["names"]}
    by_weight: dict[str, dict[str, HeaderEntry]] = defaultdict(dict)
    stored = read_headers(paths)[0]
    pop_matrices = DECODED_LAYOUTS.get(quantization.get("quant_method", ""))
    decoded = [
        _create_record(name, shape, format, codes + scales + extra, scales=scales, metadata=extra)
        for name, shape, format, codes, scales, extra in (
            pop_matrices(stored) if pop_matrices else ()
        )
    ]
    for key, entry in stored.items():
        name = _AUXILIARY_SUFFIX.sub(".weight", key)
        by_weight[name]["weight" if name == key else key.rpartition(".")[2]] = entry
    return decoded + [
        _describe_packed(name, packed[name], entries["weight"].nbytes)
        if name in packed
        else _describe_compressed(name, entries)
        for name, entries in by_weight.items()
    ]


def _describe_packed(name: str, entry: dict[str, Any], size: int) -> StoredTensor:
    format, shape = entry["format"], tuple(entry["shape"])
    columns, codes, remaining = align_size(math.prod(shape[1:]), _COLUMN_ALIGNMENT), 0, shape[0]
    for tier, _, count in (tier.partition(":") for tier in format.split("+")):
        remaining -= (rows := int(count or remaining))
        codes += align_size(rows, _ROW_ALIGNMENT) * columns * _parse_nominal_bits(tier) // 8
    match = re.search(r"-keep(\d+)", format)
    outliers = _OUTLIER_BYTES * int(match[1]) if match else 0
    scales = size - codes - outliers
    return _create_record(name, shape, format, size, scales=scales, outliers=outliers)


def _describe_compressed(name: str, entries: dict[str, HeaderEntry]) -> StoredTensor:
    codes = entries.get("weight_packed") or entries["weight"]
    shape, format = codes.shape, codes.dtype.lower()
    if stored := entries.get("weight_shape"):
        dtype = f"<{stored.dtype[0].lower()}{_parse_nominal_bits(stored.dtype) // 8}"
        shape = (*np.fromfile(stored.path, dtype, stored.shape[0], offset=stored.start).tolist(),)
        format = f"int{8 * codes.nbytes // math.prod(shape)}"
    elif "weight_packed" in entries:  # two 4-bit floats in each byte
        shape = (shape[0], 2 * shape[1])
        format = "nvfp4" if "weight_global_scale" in entries else "mxfp4"
    elif "weight_scale" in entries:
        format = format.replace("i8", "int8").replace("f8_", "fp8-")
    sizes: Counter[str] = Counter()
    for key, entry in entries.items():
        if entry is not codes:
            sizes["metadata" if key == "weight_shape" else "scales"] += entry.nbytes
    return _create_record(name, shape, format, codes.nbytes + sizes.total(), **sizes)


def _create_record(name: str, shape: tuple, format: str, size: int, **extra: int) -> StoredTensor:
    parts = {"floats" if _FLOAT.fullmatch(format) else "codes": size - sum(extra.values())}
    parts |= {part: count for part, count in extra.items() if count}
    return StoredTensor(name, shape, format, _parse_nominal_bits(format), parts)


def _parse_nominal_bits(format: str) -> int:
    """Return the first number in a name such as int4-g64, iq4_xs or bf16, or 8 for bool.

    For a tiered format, use the last tier, which has most of the rows.
    """
    return int((re.findall(r"\d+", format.rpartition("+")[2]) or [8])[0])
