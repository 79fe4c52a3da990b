"""`menobit.quantize` and `menobit.dequantize`, for any PyTorch module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.method import SCALE_CANDIDATE_COUNT, Clip, MethodConfig
from menobit.api import module_formats, module_target
from menobit.api.calibration_data import CalibrationData, load_calibration_data
from menobit.api.report import create_report
from menobit.calibration import engine
from menobit.calibration.config import CalibrationConfig, get_preset
from menobit.calibration.in_memory.batches import expose_layer_inputs, use_eval_mode
from menobit.calibration.in_memory.executor import InMemoryExecutor
from menobit.calibration.in_memory.fast_matmul import (
    use_fastest_matmul,
)
from menobit.calibration.in_memory.output_change import ReferenceOutputs
from menobit.calibration.in_memory.quantization import LayerReport, pack_layer
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.in_memory.target import ModuleTarget
from menobit.calibration.interfaces import CandidateFormats, Formats, QuantizedLayer
from menobit.calibration.records import AnalysisRecords
from menobit.checkpoint import transformers_models
from menobit.data.sources import Columns
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.infra.precision import use_default_torch_modes
from menobit.infra.progress import Progress, ignore_progress
from menobit.models.loading.reparameterization import CONFIG_KEY, NOTICE
from menobit.nn.experts import join_experts
from menobit.nn.matrices import WeightMatrix, copy_mapped_tensors, snapshot_parameters
from menobit.nn.packed_layers import find_packed_matrices, pack_layers, unpack_layers
from menobit.nn.packed_matrix import parse_arithmetic
from menobit.sizes import check_single_goal, parse_size
from menobit.targets.settings import Settings

_DEFAULT_FORMAT = "int8"


def quantize[Model: nn.Module](
    model: Model,
    format: str | Format | None = None,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    calibration: Any = None,
    evaluation: Any = None,
    column: Columns = None,
    tokenizer: Any = None,
    effort: str | None = None,
    method: str | None = None,
    clip: Clip = None,
    transform: str | Sequence[str] | None = None,
    activations: str | None = None,
    arithmetic: str = "int8",
    overrides: module_formats.Overrides | None = None,
    reparameterize: bool = False,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Model:
    """Quantize a module in place, to a format or within a budget, and return it.

    `calibration` is batches, or for a transformers model text in any form that `menobit.plan`
    takes, with `column` as there. `effort` selects a preset of the engine that the command uses,
    and `method` a single published algorithm instead.

    The matrices then stay packed. `model.quantization_report` says how each was quantized, what
    was not, and how far the outputs moved. With `reparameterize`, channel scales are folded into
    the preceding layers, and the model is no longer a drop-in for the original.
    """
    check_single_goal(format=format, bits=bits, size=size)
    if effort is not None and method is not None:
        raise MenobitError(f"Give effort={effort!r} or method={method!r}, but not both.")
    settings = Settings(arithmetic=parse_arithmetic(arithmetic), reparameterize=reparameterize)
    config = get_preset("default" if effort is None else effort)
    quantizer = ActivationQuantizer.from_name(activations) if activations else None
    has_budget = bits is not None or size is not None
    with module_formats.use_split_experts(model) as matrices:
        needs_text = method is None and (has_budget or effort is not None)
        data = load_calibration_data(
            model, calibration, evaluation, tokenizer, config, needs_text, column
        )
        is_preset = method is None and (bool(data.batches) or effort is not None)
        config = _create_config(data.config if is_preset else None, method, clip, transform)
        config.method.check_inputs(bool(data.batches), "calibration")
        if quantizer and quantizer.is_static and not data.batches:
            raise MenobitError(f"{activations} needs calibration inputs: pass `calibration`.")

        format = _DEFAULT_FORMAT if format is None and not has_budget else format
        fixed = module_formats.resolve_formats(model, matrices, format, overrides, bool(quantizer))
        module_formats.check_formats(fixed, config.method)
        layers = {name: matrix for name, matrix in matrices.items() if fixed.get(matrix, True)}
        target = module_target.create_module_target(
            model, layers, config.method, quantizer, settings, is_preset and not transform
        )
        budget = module_target.compute_budget(
            model, bits, None if size is None else parse_size(size)
        )
        candidates = _list_candidates(target, fixed, budget)

        with use_default_torch_modes(next(model.parameters()).device), snapshot_parameters(model):
            with expose_layer_inputs(model):
                reference = ReferenceOutputs(model, data.evaluation, data.is_held_out)
                needs_analysis = is_preset or has_budget
                options = config, needs_analysis, seed, progress
                reports = _run_engine(model, target, candidates, budget, data, *options)
            _pack_model(model, matrices, reports, reference)
    return model


def dequantize[Model: nn.Module](model: Model) -> Model:
    """Turn a module's packed layers back into float ones, in place, and return it."""
    if not find_packed_matrices(model):
        raise MenobitError("The model has no packed layers.")
    with use_default_torch_modes(torch.device("cpu")):
        unpack_layers(model)
        join_experts(model)
    transformers_models.detach_hf_quantizer(model)
    return model


def _create_config(
    preset: CalibrationConfig | None, method: str | None, clip: Clip, transform: Any
) -> CalibrationConfig:
    """Without a `preset`, the `method` runs by itself: no output Hessian, annealing or tuning."""
    if preset:
        return replace(preset, method=MethodConfig.from_arguments("gptq", clip, transform))
    parsed = MethodConfig.from_arguments(method or "search", clip, transform)
    return CalibrationConfig(
        name=parsed.rounding,
        method=parsed,
        correct_upstream_error=parsed.rounding == "gptq-corrected",
        use_output_hessian=False,
        sensitivity_sequence_count=16,
        gradient_sequence_count=16,
        scale_candidate_count=SCALE_CANDIDATE_COUNT,
    )


def _list_candidates(
    target: ModuleTarget, fixed: dict[WeightMatrix, Format | None], budget: int | None
) -> CandidateFormats:
    candidates = {}
    for name, matrix in target.layers.items():
        formats = [given] if (given := fixed.get(matrix)) else target.list_formats(name)
        candidates[name] = module_target.select_representable(formats, matrix.parameter, name)
    module_target.compute_minimum_sizes(target, candidates, budget)
    return candidates


def _run_engine(
    model: nn.Module,
    target: ModuleTarget,
    candidates: CandidateFormats,
    budget: int | None,
    data: CalibrationData,
    config: CalibrationConfig,
    needs_analysis: bool,
    seed: int,
    progress: Progress,
) -> dict[str, LayerReport]:
    method, has_ranges = config.method, bool(target.activations and target.activations.is_static)
    is_used = needs_analysis or has_ranges or method.uses_statistics or method.has_channel_scales
    batches = data.batches if is_used else []
    reports: dict[str, LayerReport] = {}

    def pack_results(_: object, layers: dict[str, QuantizedLayer]) -> None:
        for name, layer in layers.items():
            reports[name] = pack_layer(target.layers[name], layer, target.settings.arithmetic)

    executor = InMemoryExecutor(
        structure=ModuleStructure(model, target.layers, batches, has_ranges),
        target=target,
        sink=pack_results,
        config=config,
        progress=progress,
        seed=seed,
        special_ids=data.special_ids,
    )
    with use_fastest_matmul(model, batches):
        analysis = engine.SensitivityAnalysis(AnalysisRecords(executor.workspace.resume_store))
        if needs_analysis:
            analysis = engine.analyze_sensitivity(executor, candidates)
        if budget is None:
            formats: Formats = {name: format for name, [format] in candidates.items()}
        else:
            formats = engine.Allocator(target, analysis.losses).minimize_loss(budget)
        engine.quantize_model(executor, formats, analysis)
    return {n: replace(reports[n], folded_into=executor.folded_into.get(n)) for n in reports}


def _pack_model(
    model: nn.Module,
    matrices: dict[str, WeightMatrix],
    layers: dict[str, LayerReport],
    reference: ReferenceOutputs,
) -> None:
    report = create_report(model, layers, matrices)
    copy_mapped_tensors(model)
    pack_layers(model, {matrices[name]: layer.packed for name, layer in layers.items()})
    with use_eval_mode(model):
        vars(model)["quantization_report"] = replace(report, output=reference.measure_change())
    transformers_models.attach_hf_quantizer(model)
    if report.is_reparameterized:
        for module in filter(transformers_models.is_pretrained, model.modules()):
            setattr(module.config, CONFIG_KEY, NOTICE)
