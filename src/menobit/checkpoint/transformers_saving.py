"""Wrappers for what transformers' quantizer interface omits. Other models are unaffected."""

import inspect
import json
from collections.abc import Mapping
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from menobit.checkpoint.manifest import GUARDED_VERSION, QUANT_METHOD

# transformers skips an unknown `quant_method`, and `ignore_mismatched_sizes` then gives random
# weights. It always rejects this key's value, quoting it in the error. The plugin removes the key.
IMPORT_GUARD_KEY = "transformers_weights"
_IMPORT_GUARD = "a menobit checkpoint: install or upgrade menobit, and `import menobit` first"

# `save_pretrained` does not pass its `state_dict` on to the quantizer.
requested_state_dict: ContextVar[Any] = ContextVar("requested_state_dict", default=None)


def wrap_saving_methods(modeling_utils: Any) -> None:
    """The wrappers are plain functions, so that their bound methods can be pickled and copied."""
    model_class, config_class = modeling_utils.PreTrainedModel, modeling_utils.PreTrainedConfig
    save_model, write_config = model_class.save_pretrained, config_class.to_json_file

    @wraps(save_model)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(save_model).bind(*args, **kwargs).arguments
        with requested_state_dict.set(arguments.get("state_dict")):
            return save_model(*args, **kwargs)

    @wraps(write_config)
    def to_json_file(config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
        remove_import_guard(config)  # the config may have been reused for a float model
        write_config(config, json_file_path, *args, **kwargs)
        _add_import_guard(config, Path(json_file_path))

    model_class.save_pretrained, config_class.to_json_file = save_pretrained, to_json_file


def _add_import_guard(config: Any, path: Path) -> None:
    record: Any = getattr(config, "quantization_config", None)
    record = record if isinstance(record, Mapping) else getattr(record, "__dict__", {})
    if record.get("quant_method") != QUANT_METHOD or "version" not in record:
        return  # a `MenobitConfig` of options describes no files
    stored = json.loads(path.read_bytes())
    stored["quantization_config"]["version"] = max(record["version"], GUARDED_VERSION)
    # A class for one submodel of a multimodal model reads only its sub-config.
    for section in filter(None, (stored, *map(stored.get, config.sub_configs))):
        section[IMPORT_GUARD_KEY] = _IMPORT_GUARD
    path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")


def remove_import_guard(config: Any) -> None:
    for section in filter(None, (config, *map(vars(config).get, config.sub_configs))):
        if getattr(section, IMPORT_GUARD_KEY, None) == _IMPORT_GUARD:
            delattr(section, IMPORT_GUARD_KEY)
