"""Run a tiny random model of every causal architecture that llama.cpp's converter knows.

python benchmarks/gguf_architectures.py [--defaults] [MODEL_TYPE...]
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from architectures import save_tiny_architecture
from gguf_round_trip import compare_with_llama_cpp, create_plan, save_release_like_model
from round_trip import load_with_transformers
from sweep import run_sweep

import menobit
from menobit.targets.gguf.converter.checkout import locate_checkout

MAX_ERROR = 0.03  # llama.cpp's GELU is a float16 table, which costs Gemma 3n 0.02


def list_model_types():
    registry = (locate_checkout(None) / "conversion/__init__.py").read_text()
    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    return [model_type for model_type, name in classes if f'"{name}"' in registry]


def check_architecture(save_model, model_type, directory):
    try:
        model = load_with_transformers(original := save_model(directory / "original", model_type))
        with torch.no_grad():
            model(input_ids=torch.arange(9, 17)[None], use_cache=False)
    except Exception as error:
        return "does not build", repr(error)
    try:
        plan = create_plan(original, directory / "model.gguf", overrides={"*": "f32"})
    except menobit.MenobitError as error:
        return "refused", str(error)
    menobit.run(plan)
    has_same_ids, error = compare_with_llama_cpp(plan)
    detail = f"{plan.target.family}, error {error:.1e}" + ", other token ids" * (not has_same_ids)
    return "matches" if has_same_ids and error < MAX_ERROR else "WRONG", detail


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument(
        "--defaults", action="store_true", help="keep config defaults that no released model has"
    )
    arguments = parser.parse_args()
    save_model = save_tiny_architecture if arguments.defaults else save_release_like_model
    model_types = arguments.model_types or list_model_types()
    outcomes = run_sweep(model_types, partial(check_architecture, save_model))
    sys.exit(not ("matches" in outcomes and outcomes <= {"matches", "refused", "does not build"}))


if __name__ == "__main__":
    main()
