"""Write a tiny instance of each architecture for MLX, and compare mlx-lm's logits with menobit's.

python benchmarks/mlx_architectures.py [--settings] [--unlisted] [MODEL_TYPE...]

It covers the types that both transformers and mlx-lm know. Each must match, in a mixture of every
affine format, or be refused. So must each variant of its config, with --settings.
"""

import argparse
import contextlib
import io
import json
import sys
from collections import Counter, defaultdict
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import mlx.core as mx
import mlx_round_trip as round_trip
import torch
from architectures import ARCHITECTURES, MULTIMODAL_ARCHITECTURES, create_tiny_config
from mlx_lm.utils import _decode_tagged_floats, _get_classes, load_tokenizer
from sweep import run_sweep
from transformers import PreTrainedConfig

from menobit import MenobitError, inspect
from menobit.models.execution.stored_model import load_module
from menobit.targets.candidates import CandidateModel
from menobit.targets.mlx import architectures
from menobit.targets.mlx.config import translate_config
from menobit.targets.mlx.layout import WRAPPER_TYPES, get_placements
from menobit.targets.settings import LayoutOptions

# Settings that change no logits, and sizes that every other size depends on.
_SKIPPED_SUFFIXES = (
    "_id", "dropout", "_pdrop", "_range", "_cache", "_coef", "_noise", "router_logits",
    "max_position_embeddings", "vocab_size", "num_hidden_layers", "n_layer", "num_layers",
    "hidden_size", "n_embd",
)  # fmt: skip
_SIZE_SUFFIXES = ("_size", "_heads", "_rank", "_head_dim", "_experts", "group")
# Values for settings that are absent or None.
_OPTIONAL_SETTINGS = {"head_dim": 32}
_VALUES_FOR_NONE = {"window": 8, "softcapping": 2.0, "clip_qkv": 0.5, "inner": 96, "rank": 32}
_ROPE_VARIANTS = {
    "theta": {"rope_theta": 37.0},
    "partial": {"partial_rotary_factor": 0.75},
    "yarn": round_trip.YARN,  # the other scalings share its code path, and the tests run them
}


def is_known_to_mlx_lm(model_type: str) -> bool:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return bool(_get_classes({"model_type": model_type}))
    except ValueError, SystemExit:  # its OLMo exits without a further package
        return False


def list_variants(model_type: str) -> dict[str, dict]:
    """Return overrides of the language model's config, by a label. Each changes one setting."""
    settings, variants = round_trip.get_text_settings(model_type), {}
    # mlx-lm checks the shapes that the sizes in its `ModelArgs` imply.
    outer_type = WRAPPER_TYPES.get(model_type, model_type)
    arguments = fields(_get_classes({"model_type": outer_type})[1])
    is_wrapper = any(field.name == "text_config" for field in arguments)
    read_names = settings if is_wrapper else [field.name for field in arguments]
    sizes = {name for name in read_names if name.endswith(_SIZE_SUFFIXES)}
    skipped_names = PreTrainedConfig().to_dict().keys() | sizes
    for name, value in (dict.fromkeys(_OPTIONAL_SETTINGS) | settings).items():
        if name not in skipped_names and not name.endswith(_SKIPPED_SUFFIXES):
            changed = _change_value(name, value)
            variants |= {} if changed in (None, value) else {name: {name: changed}}
    rope = settings.get("rope_parameters") or {}
    for label, changes in _ROPE_VARIANTS.items():
        if "rope_theta" in rope:
            variants[f"rope:{label}"] = {"rope_parameters": rope | changes}
        for layer_type in () if "rope_theta" in rope else rope:
            changed = rope | {layer_type: rope[layer_type] | changes}
            variants[f"rope:{layer_type}:{label}"] = {"rope_parameters": changed}
    return variants


def _change_value(name: str, value: object) -> object:
    match value:
        case None:
            values = (v for suffix, v in _VALUES_FOR_NONE.items() if name.endswith(suffix))
            return _OPTIONAL_SETTINGS.get(name) or next(values, None)
        case bool():
            return not value
        case float():
            return 0.05 if "eps" in name else value * 0.75 or 0.5
        case int():
            return 8 if name.endswith("window") and value > 8 else value * 2 or 1
        case str() if "act" in name:
            return "relu"
        case []:
            return [1]
        case list():
            return value[1:] + value[:1]
    return None


def compare_logits(source, actual, expected) -> tuple[str, str]:
    # The plan states the length up to which mlx-lm is exact, if it ignores a sliding window.
    length = architectures.get_ignored_window(source) or None
    error = round_trip.measure_error(actual[:, :length], expected[:, :length])
    return "matches" if error < round_trip.MAX_ERROR else "FAILS", f"{error:.0e}"


def check_variant(base, model_type: str, overrides: dict) -> tuple[str, str]:
    """Run the translated config on float weights in memory, which is faster than an output."""

    @cache
    def read_weight(name: str) -> torch.Tensor:
        if (shape := source.shapes[name]) == base.shapes.get(name):
            return base.read_tensor(name)
        values = torch.randn(shape, generator=torch.Generator().manual_seed(len(name)))
        return values * shape[-1] ** -0.5 if shape[1:] else 1 + 0.2 * values

    try:
        config = create_tiny_config(model_type, **round_trip.get_overrides(model_type, **overrides))
        if architectures.find_violation(config.get_text_config()):
            return "refused", ""
        source = base.with_config(config)
        model = load_module(source, read_weight, torch.device("cpu"))
        expected = model(round_trip.TOKEN_IDS, use_cache=False).logits
    except Exception as error:
        return "does not build", repr(error)
    parts = defaultdict(list)
    for name, placement in (placements := get_placements(source)).items():
        values = placement.convert_to_mlx(read_weight(name))
        chunks = values.chunk(len(placement.keys)) if placement.keys[1:] else [values]
        for key, chunk in zip(placement.keys, chunks, strict=True):
            parts[key].append(chunk)
    shapes = {key: each.stored_shape for each in placements.values() for key in each.keys}
    weights = {k: mx.array(torch.stack(parts[k]).reshape(shapes[k]).numpy()) for k in parts}
    try:
        settings = translate_config(
            source, _decode_tagged_floats(json.loads(config.to_json_string()))
        )
        model_class, arguments_class = _get_classes(settings)
        model = model_class(arguments_class.from_dict(settings))
        weights = model.sanitize(weights) if hasattr(model, "sanitize") else weights
        model.load_weights([*weights.items()]).eval()
        return compare_logits(source, round_trip.run_mlx_model(model), expected)
    except Exception as error:
        return "FAILS", type(error).__name__


def check_architecture(with_settings: bool, model_type: str, directory: Path) -> tuple[str, str]:
    """Return the outcome and a line of detail."""
    try:
        original = round_trip.save_original(directory / "original", model_type)
    except Exception as error:
        is_listed = model_type in architectures.SUPPORTED_TYPES
        return "FAILS" if is_listed else "does not build", repr(error)
    try:
        source = round_trip.write_output(original, output := directory / "output")[0].source
    except MenobitError as error:
        return "refused", str(error).split(": ", 1)[-1]
    load_tokenizer(output)  # both this and `compare` read config.json with transformers
    CandidateModel(source, inspect(output), LayoutOptions())
    expected = round_trip.compute_menobit_logits(source, output)
    outcome, error = compare_logits(source, round_trip.compute_mlx_logits(output), expected)
    if (dtype := round_trip.compute_mlx_logits(output, None).dtype) != mx.bfloat16:
        return "FAILS", f"a tensor promotes the activations to {dtype}"
    if outcome != "matches" or not with_settings:
        return outcome, f"relative error {error}"
    variants = list_variants(model_type).items()
    results = {label: check_variant(source, model_type, changes) for label, changes in variants}
    if failures := [f"{label}={text}" for label, (o, text) in results.items() if o == "FAILS"]:
        return "FAILS", " ".join(failures)
    counts = Counter(outcome for outcome, _ in results.values())
    detail = f"{counts['matches']} variants match, {counts['refused']} are refused"
    return "matches", f"relative error {error}; {detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--settings", action="store_true", help="also vary each setting")
    parser.add_argument("--unlisted", action="store_true", help="refuse no type or setting")
    arguments = parser.parse_args()
    if arguments.unlisted:
        architectures.get_incompatibility = architectures.find_violation = lambda _: None
    known_types = filter(is_known_to_mlx_lm, {*ARCHITECTURES, *MULTIMODAL_ARCHITECTURES})
    model_types = arguments.model_types or sorted({*known_types, *architectures.SUPPORTED_TYPES})
    outcomes = run_sweep(model_types, partial(check_architecture, arguments.settings))
    sys.exit("FAILS" in outcomes)


if __name__ == "__main__":
    main()
