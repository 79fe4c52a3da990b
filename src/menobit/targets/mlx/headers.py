"""Recognizing an MLX directory and each module's scheme from its headers, without torch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from menobit.inspection.tensors import StoredTensor
from menobit.models.loading.quantization_settings import get_quantization_method
from menobit.models.loading.safetensors_header import HeaderEntry, read_headers
from menobit.sizes import WORD_BITS

METADATA = {"format": "mlx"}
SCALE_SUFFIXES = ("scales", "biases", "global_scale")  # of the keys beside a packed `weight`


class Scheme(NamedTuple):
    """The arguments of `mlx.core.quantize`, under the names that config.json gives them."""

    group_size: int
    bits: int
    mode: str = "affine"

    @property
    def name(self) -> str:
        return f"int{self.bits}-g{self.group_size}-offset" if self.mode == "affine" else self.mode


# With any other width or group size, MLX's CPU matmul returns wrong values and raises no error.
AFFINE_SCHEMES = [Scheme(size, bits) for bits in (1, 2, 3, 4, 5, 6, 8) for size in (128, 64, 32)]
FLOAT_SCHEMES = [Scheme(32, 4, "mxfp4"), Scheme(16, 4, "nvfp4"), Scheme(32, 8, "mxfp8")]


def list_tensors(config: dict[str, Any], paths: list[Path]) -> list[StoredTensor] | None:
    """Return the tensors under their MLX keys, or None if the directory is not for MLX."""
    settings = config.get("quantization") or {}
    if not settings and "quant_method" in (config.get("quantization_config") or {}):
        return None
    entries, metadata = read_headers(paths)
    is_labelled = METADATA.items() <= metadata.items()
    is_configured = isinstance(settings, dict) and get_quantization_method(settings) == "mlx"
    if not (is_labelled or is_configured):
        return None
    if not isinstance(settings, dict):
        raise TypeError(f"quantization={settings!r:.60} is not an object")
    tensors = []
    for key, entry in entries.items():
        module, _, suffix = key.rpartition(".")
        is_quantized = f"{module}.scales" in entries
        if is_quantized and suffix in SCALE_SUFFIXES:
            continue
        if is_quantized and suffix == "weight":
            scheme = resolve_scheme(settings, module, entries)
            shape = *entry.shape[:-1], entry.shape[-1] * WORD_BITS // scheme.bits
            companions = (entries.get(f"{module}.{name}") for name in SCALE_SUFFIXES)
            parts = {"codes": entry.nbytes, "scales": sum(c.nbytes for c in companions if c)}
            tensors.append(StoredTensor(key, shape, scheme.name, scheme.bits, parts))
        elif suffix == "weight" and entry.dtype == "U32":
            raise ValueError(f"{key} is packed, and {module}.scales is missing")
        else:
            bits, parts = (
                8 * entry.nbytes // (math.prod(entry.shape) or 1),
                {"floats": entry.nbytes},
            )
            tensors.append(StoredTensor(key, entry.shape, entry.dtype.lower(), bits, parts))
    return tensors


def resolve_scheme(
    settings: Mapping[str, Any],
    module: str,
    entries: Mapping[str, HeaderEntry],
    column_count: int | None = None,
) -> Scheme:
    """Return the scheme of a quantized module, given config.json's `quantization` as `settings`.

    As in mlx-lm, a module that `settings` does not list is inferred from its shapes and
    `column_count`. Shapes alone fix only bits × group size, so the default then breaks the tie.
    Raise ValueError if no scheme fits.
    """
    weight, scales = entries[f"{module}.weight"], entries[f"{module}.scales"]
    has_biases = f"{module}.biases" in entries
    schemes = [
        scheme
        for scheme in (FLOAT_SCHEMES if scales.dtype == "U8" else AFFINE_SCHEMES)
        if weight.dtype == "U32" and weight.shape[:-1] == scales.shape[:-1]
        if has_biases == (scheme.mode == "affine")
        if weight.shape[-1] * WORD_BITS == scales.shape[-1] * scheme.group_size * scheme.bits
        if column_count in (None, scales.shape[-1] * scheme.group_size)
    ]
    listed = settings.get(module)
    default = _parse_scheme(listed if isinstance(listed, dict) else settings)
    if module in settings:
        schemes = [scheme for scheme in schemes if listed and scheme == default]
    if not schemes or not settings:
        raise ValueError(
            f"no MLX scheme fits {module}: weight={weight.dtype}{[*weight.shape]}, scales="
            f"{scales.dtype}{[*scales.shape]}, {has_biases=}, and config.json gives {default.name}"
        )
    return max(schemes, key=lambda s: (s.group_size == default.group_size, s.bits == default.bits))


def _parse_scheme(settings: Mapping[str, Any]) -> Scheme:
    """Fill in MLX's defaults, which depend on the mode."""
    mode = settings.get("mode") or "affine"
    default = next((s for s in FLOAT_SCHEMES if s.mode == mode), Scheme(64, 4, mode))
    return Scheme(*(settings.get(name) or value for name, value in default._asdict().items()))
