"""A source's config.json and generation config, as the runtimes interpret them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from menobit.models.loading import config_edits
from menobit.models.loading.decoders.selection import (
    WeightDecoder,
    extract_decoder,
    get_quantization_settings,
)
from menobit.models.loading.files import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, ModelFiles
from menobit.models.loading.quantization_settings import get_quantization_method

# Above these values, merely building a model's modules would take hours or all the memory.
_CONFIG_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers", "n_layer"), 2_000),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 20_000),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 10_000),
    **dict.fromkeys(("hidden_size", "head_dim"), 1_000_000),
    **dict.fromkeys(("intermediate_size", "vocab_size"), 100_000_000),
}


@dataclass(frozen=True)
class SourceConfig:
    config: PreTrainedConfig  # of the dequantized model
    decoder: WeightDecoder | None
    notes: list[str]


def read_stored_config(directory: Path) -> dict[str, Any]:
    """Return config.json. Raise ValueError for a NaN or a size above its limit, at any depth."""

    def check_object(settings: dict[str, Any]) -> dict[str, Any]:
        for key, limit in _CONFIG_LIMITS.items():
            if isinstance(value := settings.get(key), int | float) and value > limit:
                raise ValueError(f"its {key} is {value:,}, and the limit is {limit:,}")
        for key, value in settings.items():
            if isinstance(value, float) and math.isnan(value):
                raise ValueError(f"its {key} is not a number")
        return settings

    return json.loads((directory / CONFIG_FILE).read_bytes(), object_hook=check_object)


def load_source_config(files: ModelFiles, trust_remote_code: bool) -> SourceConfig:
    """Load the config of a model of any task, with the decoder of its weights."""
    directory = files.metadata_directory
    stored = read_stored_config(directory)
    readable = WEIGHTS_FILE, INDEX_FILE
    if (value := stored.get("transformers_weights")) not in (None, *readable):
        raise ValueError(f"transformers_weights is {value!r}, and must be one of {readable}")
    config_edits.check_dtype_names(stored)
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code)
    config_edits.check_runtimes_agree(config, stored)
    notes = config_edits.list_ignored_edits(config, directory / CONFIG_FILE)
    if method := get_quantization_method(get_quantization_settings(config)):
        notes.append(
            f"{files.public_name} is already quantized ({method}). Its weights are "
            "decoded, and the loss is measured against them, not against its original."
        )
    return SourceConfig(config, extract_decoder(files, config), notes)


def load_generation_config(path: Path, stored_config: dict[str, Any]) -> GenerationConfig:
    """Without `path`, use config.json: older models have there what AutoConfig drops."""
    if path.is_file():
        return GenerationConfig.from_pretrained(path.parent)
    return GenerationConfig.from_model_config(stored_config)
