"""A stored model's size by component, and its memory requirement."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from menobit.errors import MenobitError
from menobit.infra.checksums import compute_sha256_digests
from menobit.inspection.gguf import GgufFile
from menobit.inspection.memory import AttentionShape
from menobit.inspection.tensors import (
    QUANT_METHODS,
    StoredTensor,
    TensorLister,
    list_directory_tensors,
    list_gguf_tensors,
)
from menobit.models.loading.files import CONFIG_FILE, list_weight_files
from menobit.models.loading.quantization_settings import (
    find_quantization_settings,
    get_quantization_method,
)
from menobit.paths import expand_path
from menobit.runtimes import RUNTIMES

_MAX_CONFIG_BYTES = 50_000_000
_MODULE_WEIGHTS = "[0-9]_*/model.safetensors"  # those of sentence-transformers
_PARTS = ("codes", "scales", "outliers", "embeddings", "floats", "metadata")
_SHAPE_ERRORS = LookupError, TypeError, ValueError, ArithmeticError, AttributeError
_EMBEDDING = re.compile(
    r"(^|\.)(\w*embed\w*|\w+_embd|wte|wpe|lm_head|shared)\.weight$|^output\.weight$"
)


@dataclass(frozen=True)
class MemoryUsage:
    context: int
    weights: int
    kv_cache: int
    working: int
    total: int


@dataclass(frozen=True)
class Inspection:
    path: str
    kind: str
    bytes: int
    parameters: int
    bits_per_weight: float
    nominal_bits: float  # from the formats' names, over the quantized matrices except embeddings
    nominal_ratio: float
    real_ratio: float  # the size of the same parameters in FP16, divided by `bytes`
    parts: dict[str, int]  # these add up to `bytes`
    memory: MemoryUsage | None  # None if the headers do not describe the attention
    tensors: list[StoredTensor]
    notes: list[str]


def inspect(path: str | Path, context: int | str | None = None) -> Inspection:
    """Break down the size of a GGUF file or a model directory, from its headers alone."""
    path, element_bytes, attention = expand_path(path), 2, None
    if path.is_dir():
        config, quantization = _read_config(path)
        paths = [path / name for name in list_weight_files(path)]
        try:
            kind, tensors = _list_tensors(path, config, quantization, paths)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise MenobitError(f"{path} does not match its {CONFIG_FILE}: {error!r}") from None
        paths += path.glob(_MODULE_WEIGHTS)
        size = sum(file.stat().st_size for file in paths)
        with suppress(*_SHAPE_ERRORS):
            attention = AttentionShape.from_config(config.get("text_config") or config)
        if quantization.get("kv_cache_scheme"):
            element_bytes = 1
        elif kind == "menobit" and config.get("dtype") == "float32":
            element_bytes = 4
    elif not path.exists():
        raise MenobitError(
            f"{path} cannot be read: there is no such file or directory. For a model on the hub, "
            "give the directory that `hf download` prints."
        )
    elif path.suffix == ".safetensors":
        raise MenobitError(f"{path} is only part of a model. Give its directory.")
    else:
        file = GgufFile(path)
        kind, size, tensors = "GGUF", file.nbytes, list_gguf_tensors(file)
        with suppress(*_SHAPE_ERRORS):
            attention = AttentionShape.from_gguf(file)
    if not (parameters := sum(tensor.weight_count for tensor in tensors)):
        raise MenobitError(f"{path} holds no weights.")

    body = [tensor for tensor in tensors if not _EMBEDDING.search(tensor.name)]
    counted = [tensor for tensor in body if "codes" in tensor.parts] or tensors
    total_bits = sum(tensor.nominal_bits * tensor.weight_count for tensor in counted)
    nominal_bits = total_bits / sum(tensor.weight_count for tensor in counted)
    memory = None
    notes = ["The headers do not give the sizes of a KV cache, so the memory is unknown."]
    if attention:
        tokens, kv_cache, working = estimate = attention.estimate_memory(context, element_bytes)
        memory = MemoryUsage(tokens, size, kv_cache, working, size + estimate.total_bytes)
        notes = attention.get_warnings(estimate)
    if kind == "GGUF" and "prism.hadamard.version" in file.metadata:
        notes.append("Its weights are rotated: it needs a llama.cpp that supports prism.hadamard.")
    return Inspection(
        str(path), kind, size, parameters, 8 * size / parameters, nominal_bits, 16 / nominal_bits,
        2 * parameters / size, _sum_parts(tensors, body, size), memory, tensors, notes,
    )  # fmt: skip


def compute_model_digests(path: Path) -> dict[str, str]:
    """Return the SHA-256 of each part of a GGUF file, or of a directory's weights and config."""
    if not path.is_dir():
        return compute_sha256_digests(GgufFile(path).paths, path.parent)
    paths = [path / name for name in (CONFIG_FILE, *list_weight_files(path))]
    return compute_sha256_digests([*paths, *path.glob(_MODULE_WEIGHTS)], path)


def _read_config(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return config.json, and its quantization settings with a normalized `quant_method`."""
    try:
        if (directory / CONFIG_FILE).stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError(f"it has over {_MAX_CONFIG_BYTES:,} bytes")
        config: dict[str, Any] = json.loads((directory / CONFIG_FILE).read_bytes())
        settings = find_quantization_settings(config, config.get("text_config"))
        method = get_quantization_method(settings)
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise MenobitError(f"{directory} has no readable {CONFIG_FILE}: {error}") from None
    return config, {**settings, "quant_method": method}


def _list_tensors(
    directory: Path, config: dict[str, Any], quantization: dict[str, Any], paths: list[Path]
) -> tuple[str, list[StoredTensor]]:
    """Return a directory's kind and tensors. Reject a layout that menobit cannot read."""
    listers = {name: entry.tensor_lister for name, entry in RUNTIMES.items() if entry.tensor_lister}
    for runtime, import_path in listers.items():
        list_tensors: TensorLister = resolve_name(import_path)
        if (tensors := list_tensors(config, paths)) is not None:
            return runtime, tensors
    if (method := quantization["quant_method"]) not in ("", *QUANT_METHODS):
        raise MenobitError(
            f"{directory} was quantized by {method}. Only GGUF files, and "
            f"{', '.join([*QUANT_METHODS, *listers])} and unquantized directories, can be read."
        )
    return method or "safetensors", list_directory_tensors(paths, quantization)


def _sum_parts(tensors: list[StoredTensor], body: list[StoredTensor], size: int) -> dict[str, int]:
    parts = Counter(dict.fromkeys(_PARTS, 0))
    for tensor in body:
        parts.update(tensor.parts)
    tensor_bytes = sum(tensor.bytes for tensor in tensors)
    parts["embeddings"] = tensor_bytes - parts.total()
    parts["metadata"] += size - tensor_bytes
    return dict(parts)
