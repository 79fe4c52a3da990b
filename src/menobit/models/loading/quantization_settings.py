"""Finding a checkpoint's quantization settings and method, without importing transformers."""

from collections.abc import Mapping
from typing import Any

# Early compressed-tensors models use the second key, and MLX models the third.
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


def find_quantization_settings(config: Mapping[str, Any], text_config: object) -> Mapping[str, Any]:
    configs = (config, text_config) if isinstance(text_config, Mapping) else (config,)
    values = (entry.get(key) for entry in configs for key in QUANTIZATION_KEYS)
    return next(filter(None, values), {})


def get_quantization_method(settings: Mapping[str, Any]) -> str:
    """Return the `quant_method` that `settings` have or imply, or "" if they are empty."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"  # its first checkpoints predate `quant_method`
    if "group_size" in settings:
        return "mlx"
    return "another tool" if settings else ""
