"""Running a check on each model type, and printing each outcome and a summary."""

import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers


def run_sweep(model_types, check_model_type):
    """Return the set of outcomes. `check_model_type(type, directory)` gives (outcome, detail)."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as directory:
            try:
                outcome, detail = check_model_type(model_type, Path(directory))
            except Exception as error:
                outcome, detail = "FAILS", repr(error)
        outcomes[outcome].append(model_type)
        print(f"{model_type:26} {outcome}: {' '.join(detail.split())[:400]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, names in sorted(outcomes.items()):
        print(f"{len(names)} {outcome}: {', '.join(names)}")
    return set(outcomes)
