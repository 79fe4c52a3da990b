"""The marker that a reparameterized model carries in its config.json or GGUF header."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from menobit.models.loading.files import CONFIG_FILE, RECIPE_FILE
from menobit.models.loading.json_repair import repair_json

CONFIG_KEY, GGUF_KEY = "menobit_reparameterized", "menobit.reparameterized"
NOTICE = (
    "The weights are reparameterized, so the model is not a drop-in for the original. LoRA "
    "adapters, EAGLE drafts, control vectors, probes and input embeddings made for either model do "
    "not fit the other, and a repetition penalty may act differently."
)
# Runs that wrote these versions of the recipe always changed the basis, and wrote no marker.
_UNMARKED_VERSIONS = range(1, 4)


def is_reparameterized(directory: Path) -> bool:
    """Whether the model in `directory` has another basis than its original."""
    if not (directory / CONFIG_FILE).is_file():  # transformers also loads a directory's GGUF file
        return any(map(_has_gguf_marker, directory.glob("[!.]*.gguf")))
    is_marked = CONFIG_KEY in _read_json_object(directory / CONFIG_FILE)
    return is_marked or _read_recipe(directory).get("version") in _UNMARKED_VERSIONS


def is_menobit_output(directory: Path) -> bool:
    quantization = _read_json_object(directory / CONFIG_FILE).get("quantization_config") or {}
    return quantization.get("quant_method") == "menobit" or bool(_read_recipe(directory))


def _read_recipe(directory: Path) -> dict[str, Any]:
    """Return an empty dict unless recipe.json describes the directory as menobit's output."""
    recipe = _read_json_object(directory / RECIPE_FILE)
    return recipe if recipe.keys() >= {"runtime", "formats"} and recipe.get("files") else {}


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return an empty dict for a missing or damaged file, which its own reader reports."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(repair_json(path.read_bytes())))
    return {}


def _has_gguf_marker(path: Path) -> bool:
    with suppress(OSError, ValueError, IndexError):
        return GGUF_KEY in GGUFReader(path).fields
    return False
