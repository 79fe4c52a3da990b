"""Write a tiny instance of every architecture for vLLM, and load it into vLLM's own model class.

python benchmarks/vllm_architectures.py [--unlisted] [MODEL_TYPE...]

Run ./test.sh once first: it installs vLLM's Python files.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from vllm_without_kernels import INSTALL_DIRECTORY

sys.path.append(str(INSTALL_DIRECTORY))  # for timm, before transformers looks for it
from architectures import ARCHITECTURES, MULTIMODAL_ARCHITECTURES
from sweep import run_sweep
from vllm_loading import VllmLoader
from vllm_round_trip import check_schemes, save_original

from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.vllm import architectures

SUPPORTED_TYPES = architectures.REGISTERED | architectures.FALLBACK


def check_architecture(loader: VllmLoader, model_type: str, directory: Path) -> tuple[str, str]:
    """Return the outcome and a line of detail."""
    try:
        original = save_original(directory / "original", model_type)
    except Exception as error:
        return "FAILS" if model_type in SUPPORTED_TYPES else "does not build", repr(error)
    try:
        reports = check_schemes(loader, PretrainedModelReader(original), directory)
    except MenobitError as error:
        return "refused", str(error).split(": ", 1)[-1]
    if problems := {scheme: r.problems for scheme, r in reports.items() if r.problems}:
        return "FAILS", str(problems)
    return "loads", f"{reports['bf16'].model_class}, in {', '.join(reports)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument(
        "--unlisted", action="store_true", help="also load the types that menobit does not list"
    )
    arguments = parser.parse_args()
    if arguments.unlisted:
        architectures.get_incompatibility = lambda source: None
    model_types = arguments.model_types or sorted({*ARCHITECTURES, *MULTIMODAL_ARCHITECTURES})
    with VllmLoader() as loader:
        outcomes = run_sweep(model_types, partial(check_architecture, loader))
    sys.exit("FAILS" in outcomes)


if __name__ == "__main__":
    main()
