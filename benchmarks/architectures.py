"""Quantize a tiny random instance of every causal language model that transformers has.

python benchmarks/architectures.py [--for vllm] [MODEL_TYPE...]
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from architectures import ARCHITECTURES, save_tiny_architecture
from round_trip import create_short_plan, load_with_transformers, run_round_trip
from sweep import run_sweep

import menobit


def check_architecture(runtime: str, model_type: str, directory: Path) -> tuple[str, str]:
    original = directory / "original"
    try:
        model = load_with_transformers(save_tiny_architecture(original, model_type))
        with torch.no_grad():
            model(input_ids=torch.arange(9, 17)[None], use_cache=False)
    except Exception as error:
        return "does not build", repr(error)
    options = {"arithmetic": "exact"} if runtime == "torch" else {}
    try:
        plan = create_short_plan(original, directory / "quantized", runtime=runtime, **options)
    except menobit.MenobitError as error:
        is_named = repr(model_type) in str(error) or "quantized for vLLM" in str(error)
        return "refused" if is_named else "REFUSED WITHOUT ITS NAME", str(error).split(": ", 1)[-1]
    result = run_round_trip(plan)
    detail = (
        f"error {result.error:.3f}, RTN {result.rtn_error:.3f}, "
        f"control {result.control_error:.3f}, KL {result.kl:.2g}, reported {result.reported_kl:.2g}"
    )
    return "matches" if result.is_match else "WRONG", detail


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=ARCHITECTURES)
    parser.add_argument("--for", dest="runtime", default="torch", choices=["torch", "vllm"])
    arguments = parser.parse_args()
    outcomes = run_sweep(arguments.model_types, partial(check_architecture, arguments.runtime))
    sys.exit(not outcomes <= {"matches", "refused", "does not build"})


if __name__ == "__main__":
    main()
