"""The calibration engine, behind both `menobit quantize` and `menobit.quantize`.

    analysis = analyze_sensitivity(executor, candidate_formats)
    formats = Allocator(executor.target, analysis.losses).minimize_loss(budget_bytes)
    quantize_model(executor, formats, analysis)

An `Executor` runs the model and supplies its weighted activations and gradients: `blockwise/`
replays decoder blocks from disk, and `in_memory/` suspends any module's forward pass.
"""

from menobit.calibration.allocation import Allocator
from menobit.calibration.interfaces import Executor, Formats
from menobit.calibration.sensitivity import SensitivityAnalysis, analyze_sensitivity
from menobit.calibration.sequential import SequentialQuantizer
from menobit.calibration.tuning import tune_norms_and_biases

__all__ = ["Allocator", "SensitivityAnalysis", "analyze_sensitivity", "quantize_model"]


def quantize_model(executor: Executor, formats: Formats, analysis: SensitivityAnalysis) -> None:
    """Quantize each matrix to its format in execution order, then tune the norms and biases."""
    SequentialQuantizer(executor, formats, analysis).run()
    # Tuning gains a larger fraction of a larger KL, and would shift calibrated activation ranges.
    has_ranges = executor.target.activations or executor.target.settings.kv_cache
    if analysis.estimate_kl(formats) >= executor.config.min_tuning_kl and not has_ranges:
        tune_norms_and_biases(executor, formats)
