"""Writing an MLX directory's config.json."""

import copy
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from menobit.models.loading.files import CONFIG_FILE
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.mlx.headers import Scheme
from menobit.targets.mlx.layout import WRAPPER_TYPES
from menobit.targets.mlx.translation import ConfigDict, derive_settings

# transformers ignores these, so they must not change what mlx-lm runs.
_MLX_ONLY_SETTINGS = ("model_file", "quantize_activations", "rope_traditional")


def create_quantization_settings(schemes: Mapping[str, Scheme]) -> ConfigDict:
    """Return the commonest scheme as the default, and each module that differs from it."""
    if not schemes:
        return {}
    [(default, _)] = Counter(schemes.values()).most_common(1)
    others = {module: scheme._asdict() for module, scheme in schemes.items() if scheme != default}
    return default._asdict() | others


def rewrite_config(
    source: PretrainedModelReader, directory: Path, quantization: ConfigDict
) -> None:
    """Translate the config.json that transformers saved in `directory`."""
    path = directory / CONFIG_FILE
    config = translate_config(source, json.loads(path.read_bytes()))
    if quantization:  # the hub's model tree reads the second key
        config |= {"quantization": quantization, "quantization_config": quantization}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def translate_config(source: PretrainedModelReader, saved: ConfigDict) -> ConfigDict:
    """Return the config that transformers `saved`, with mlx-lm's settings."""
    config = copy.deepcopy(saved)
    text_config = config["text_config"] if source.multimodal else config
    text_config |= derive_settings(source.config)
    for name in _MLX_ONLY_SETTINGS:
        config.pop(name, None)
        text_config.pop(name, None)
    if not source.multimodal and (wrapper_type := WRAPPER_TYPES.get(config["model_type"])):
        config = {"model_type": wrapper_type, "text_config": config}
    if config is not text_config:  # the outer values take precedence, and have defaults
        config |= {name: text_config[name] for name in ("vocab_size", "tie_word_embeddings")}
    # mlx-lm falls back to this value if generation_config.json has the token 0.
    if (eos_token_id := source.generation_config.eos_token_id) is not None:
        config["eos_token_id"] = eos_token_id
    return config
