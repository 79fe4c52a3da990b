"""The commands that a report suggests: for a smaller or more faithful output."""

import math
import shlex
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from menobit.pipeline.recipe import Recipe
from menobit.report.redaction import Record
from menobit.targets.settings import Settings

# A report never has the values of these options, which are paths or private names.
_PLACEHOLDERS = {
    "calibration": "./YOUR_DATA",
    "column": "YOUR_COLUMN",
    "template": "./YOUR_TEMPLATE",
    "llama_cpp": "./YOUR_LLAMA_CPP",
}
_BITS_STEP = 0.5  # per weight
_KL_FACTOR = 2  # about the effect of `_BITS_STEP`
_MIN_KL = 1e-4  # a more faithful output than this is not suggested
_INFERRED_RUNTIMES = ("llama.cpp", "torch")  # the output's suffix selects these


class Suggestion(NamedTuple):
    command: str
    kl: float  # the estimate at `size_bytes`, or else the limit of --max-kl
    size_bytes: int | None = None


def suggest_smaller(record: Record) -> Suggestion | None:
    """Return None if the output is within 0.01 bits per weight of the smallest possible."""
    if _has_fixed_formats(record):
        return _suggest_max_kl(record, max(_KL_FACTOR * record["score"]["kl"], _MIN_KL))
    min_bits = math.ceil(100 * _convert_to_bits(record, record["other_sizes"][0][0]) + 0.1) / 100
    bits = max(round(record["bits_per_weight"] - _BITS_STEP, 1), min_bits)
    return _suggest_bits(record, bits) if bits < record["bits_per_weight"] else None


def suggest_more_faithful(record: Record) -> Suggestion | None:
    """Return None if the KL is negligible, or if no larger size is estimated to lower it."""
    if (kl := record["score"]["kl"]) < _MIN_KL:
        return None
    if _has_fixed_formats(record):
        return _suggest_max_kl(record, kl / _KL_FACTOR)
    sizes = [size for size, estimate in record["other_sizes"] if estimate < 0.9 * kl]
    if not sizes:
        return None
    min_bits = math.ceil(10 * _convert_to_bits(record, sizes[0]) + 0.01) / 10
    bits = max(round(record["bits_per_weight"] + _BITS_STEP, 1), min_bits)
    return _suggest_bits(record, bits)


def _has_fixed_formats(record: Record) -> bool:
    """Whether the run had no choice of formats, so that the valid range of --bits is unknown."""
    return len(record["other_sizes"]) < 2


def _convert_to_bits(record: Record, size_bytes: int) -> float:
    return float(record["bits_per_weight"] * size_bytes / record["bytes"])


def _suggest_bits(record: Record, bits: float) -> Suggestion:
    budget = bits / record["bits_per_weight"] * record["bytes"]
    sizes, kls = zip(*record["other_sizes"], strict=True)
    size = round(min(budget, sizes[-1]))
    kl = float(np.interp(size, sizes, kls))
    command = _format_command(record, ["--bits", f"{bits:g}"], f"{bits:g}bit")
    return Suggestion(command, kl, size)


def _suggest_max_kl(record: Record, max_kl: float) -> Suggestion:
    text = f"{max_kl:.2g}"
    return Suggestion(_format_command(record, ["--max-kl", text], f"kl{text}"), float(text))


def list_placeholders(record: Record) -> list[str]:
    """Return the words of a suggested command that the user must replace."""
    return [word for name, word in _PLACEHOLDERS.items() if record["settings"][name]]


def _format_command(record: Record, goal: list[str], label: str) -> str:
    """Return a shell command with the run's settings, `goal`, and a new output name."""
    settings = record["settings"] | {"revision": record["revision"] or ""}
    # Without "./", the name of a missing directory would be looked up on the hub.
    model = record["model"] if record["revision"] else f"./{record['model']}"
    suffix = ".gguf" if record["path"].lower().endswith(".gguf") else ""
    output = f"{model.rpartition('/')[2].lstrip('-~')}-{label}{suffix}".lstrip("-")
    words = ["menobit", "quantize", model, *goal, "-o", output]
    if settings["runtime"] not in _INFERRED_RUNTIMES:
        words += ["--for", settings["runtime"]]
    if settings["format"] or not _has_fixed_formats(record):  # or else they leave `goal` no choice
        words += [f"--set={pattern}={format}" for pattern, format in settings["overrides"]]
    names = [*(field.name for field in fields(Settings)), "effort", "seed", "revision"]
    names.append("calibration_length")
    for name in [*names, "keep_stream", "trust_remote_code", *_PLACEHOLDERS]:
        if name in _PLACEHOLDERS:
            value = settings[name] and _PLACEHOLDERS[name]
        else:
            value = settings[name] != getattr(Recipe, name, False) and settings[name]
        if value:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
