"""Edits of config.json that the runtimes ignore, or on which they disagree.

vLLM and llama.cpp's converter both start from transformers' `AutoConfig`, so that decides what a
setting means. The checks here cover what each does with the result. The converter pins release 4.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

# Pairs of `type` and `rope_type` that differ, and that vLLM accepts.
_ROPE_TYPE_ALIASES = {("su", "longrope"), ("mrope", "default")}
_TEXT_SETTINGS = (
    "rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings", "sliding_window",
)  # fmt: skip


def check_dtype_names(stored: Mapping[str, Any]) -> None:
    key = "torch_dtype" if stored.get("dtype") is None else "dtype"
    if isinstance(name := stored.get(key), str) and not isinstance(
        vars(torch).get(name), torch.dtype
    ):
        raise ValueError(f'its {key} is {name!r}, and must be a dtype such as "bfloat16"')


def check_runtimes_agree(config: PreTrainedConfig, stored: Mapping[str, Any]) -> None:
    """Raise ValueError, naming the keys, if the runtimes would compute different models."""
    text_config, stored = config.get_text_config(), stored.get("text_config") or stored
    for settings in _iterate_rope_settings(
        stored.get("rope_scaling") or stored.get("rope_parameters")
    ):
        types = settings.get("type"), settings.get("rope_type")
        if all(types) and types[0] != types[1] and types not in _ROPE_TYPE_ALIASES:
            raise ValueError(
                f"its RoPE settings have both type={types[0]!r} and rope_type={types[1]!r}. "
                "transformers ignores the first, and vLLM refuses the pair. Keep only rope_type, "
                "with the value that you mean"
            )
    _check_rope_parameters_kept(stored, rope := vars(text_config).get("rope_parameters") or {})
    key = "original_max_position_embeddings"
    inner = rope.get(key)
    if inner is not None and (outer := vars(text_config).get(key, inner)) != inner:
        raise ValueError(
            f"its {key} is {outer} at the top level and {inner} for its RoPE scaling. transformers "
            "and vLLM use the first, and llama.cpp's converter the second. Give one value, inside "
            "rope_scaling or rope_parameters"
        )
    if _has_undeclared_window(text_config, stored):
        raise ValueError(
            f"it sets sliding_window={stored['sliding_window']}, which model_type="
            f"{text_config.model_type!r} does not define. vLLM applies it, llama.cpp ignores it, "
            "and transformers applies it only to the KV cache. Remove the key, or use a model_type "
            "that has it"
        )


def list_ignored_edits(config: PreTrainedConfig, path: Path) -> list[str]:
    """Return a note for each setting in the config.json at `path` that another one overrides."""
    notes: list[str] = []

    def note_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        settings = dict(pairs)
        overridden = dict.fromkeys(key for key, value in pairs if value != settings[key])
        notes.extend(
            f"{key} is given twice, and the last, {_dump(settings[key])}, applies"
            for key in overridden
        )
        return settings

    outer = json.loads(path.read_bytes(), object_pairs_hook=note_duplicates)
    stored, text_config = outer.get("text_config") or outer, config.get_text_config()
    rope = vars(text_config).get("rope_parameters") or {}
    notes += [
        f"the top-level {key} is ignored, since text_config has the language model's settings"
        for key in _TEXT_SETTINGS
        if text_config is not config and key not in {field.name for field in fields(config)}
        if outer.get(key) not in (None, stored.get(key), getattr(text_config, key, None))
        if not _is_applied(outer[key], rope, key)
    ]
    if stored.get("rope_theta") not in (None, theta := rope.get("rope_theta")) and theta:
        notes.append(f"the top-level rope_theta is ignored, and the nested {theta} applies")
    if len({_dump(outer.get(key)) for key in ("dtype", "torch_dtype")} - {"null"}) > 1:
        notes.append(f"dtype={outer['dtype']} overrides torch_dtype={outer['torch_dtype']}")
    return [f"In config.json, as the runtimes read it, {n}." for n in notes]


def _is_applied(value: Any, rope: Mapping[str, Any], key: str) -> bool:
    """Some multimodal configs pass their top-level RoPE settings on to `text_config`."""
    settings = value if isinstance(value, dict) else {key: value}
    return all(rope.get(name) == entry for name, entry in settings.items() if name != "type")


def _check_rope_parameters_kept(stored: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    """Model cards say to add `rope_scaling`, which discards a `rope_parameters` beside it."""
    replaced = stored.get("rope_scaling") and stored.get("rope_parameters")
    for key, value in replaced.items() if isinstance(replaced, dict) else ():
        is_given = key in ("type", "rope_type") or key in stored["rope_scaling"] or key in stored
        if not is_given and not isinstance(value, dict) and rope.get(key) != value:
            raise ValueError(
                "it has both rope_scaling and rope_parameters. transformers and vLLM discard the "
                f"second, so {key} is {_dump(rope.get(key))} and not {_dump(value)}, and "
                "llama.cpp's converter discards the first. Move rope_scaling's entries into "
                "rope_parameters"
            )


def _iterate_rope_settings(rope: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the settings, which may be nested by layer type."""
    if isinstance(rope, dict):
        yield from [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _has_undeclared_window(config: PreTrainedConfig, stored: Mapping[str, Any]) -> bool:
    window, config_class = stored.get("sliding_window"), type(config)
    is_declared = (
        hasattr(config_class, "sliding_window") or "sliding_window" in config.attribute_map
    )
    is_native = config_class.__module__.startswith("transformers.")
    is_disabled = stored.get("use_sliding_window") is False or getattr(config, "layer_types", None)
    if is_declared or not is_native or is_disabled or not isinstance(window, int):
        return False
    return 0 < window < getattr(config, "max_position_embeddings", 0)


def _dump(value: Any) -> str:
    return f"{json.dumps(value):.80}"
