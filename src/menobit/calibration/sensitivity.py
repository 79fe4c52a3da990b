"""Sensitivity analysis: the KL that each candidate format would add, matrix by matrix.

A forward pass gives each layer group's Hessian, against which formats are tried on a sample of
rows. A backward pass gives each row's Fisher information. Their product estimates the KL.
"""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch
from torch import Tensor

from menobit.algorithms.hessian import factor_hessians
from menobit.calibration.expert_trials import extrapolate_errors
from menobit.calibration.fisher import collect_fisher
from menobit.calibration.forward_analysis import ForwardAnalysis, create_factor_request
from menobit.calibration.interfaces import CandidateFormats, Executor, Formats, Losses, Weights
from menobit.calibration.records import AnalysisRecords, FormatTrial
from menobit.calibration.tiers import estimate_tiered_losses
from menobit.calibration.trials import measure_format_errors
from menobit.formats import InputTransform
from menobit.formats.tiers import flatten_formats, parse_tiered_format
from menobit.infra.process_group import SINGLE_PROCESS
from menobit.models.layer_group import LayerGroup

_MAX_SINK_COST_RATIO = 256.0  # above it, the other tokens would vanish from bfloat16 sums
_UNREACHED_COST = 0.1  # of the median matrix's: other data may use a matrix that this did not

type _Estimates = tuple[dict[str, dict[str, float]], dict[str, Tensor]]  # losses and row rankings


@dataclass
class SensitivityAnalysis:
    """With empty `records`, it stands for a run that needs no analysis."""

    records: AnalysisRecords
    losses: Losses = field(default_factory=dict)
    row_rankings: dict[str, Tensor] = field(default_factory=dict)  # for tiers, costliest first

    def estimate_kl(self, formats: Formats) -> float:
        return sum(self.losses[name][formats[name]] for name in self.losses)

    def fold_scales(
        self, stage: str, weights: Weights, skipped: Container[str] = ()
    ) -> dict[str, str]:
        """Fold a stage's channel scales, except those that would change a `skipped` matrix."""
        scales, producers = self.records.folded_scales.read_stage(stage), dict[str, str]()
        for name, mapping in self.records.scale_mappings.read_stage(stage).items():
            if not any(parameter in skipped for parameter in mapping.parameter_names):
                mapping.fold_scales(weights, scales[name].scales)
                producers |= dict.fromkeys(mapping.matrices, mapping.producer)
        return producers

    def get_input_transforms(self, stage: str) -> dict[str, InputTransform]:
        """Return the smoothing scales of each matrix whose format may store them."""
        records = self.records.input_scales.read_stage(stage)
        return {name: InputTransform(record.scales) for name, record in records.items()}

    def get_sink_weight(self, stage: str, names: Iterable[str]) -> float:
        """Return the Hessian weight of an attention sink, whose key and value every token reads."""
        fisher = self.records.layer_fisher.read_stage(stage)
        costs = [fisher[name].sink_costs for name in names if name in fisher]
        sink, other = torch.stack(costs or [torch.ones(2)]).sum(0)
        return float((sink / other).nan_to_num(1).clamp(1, _MAX_SINK_COST_RATIO).sqrt())


def analyze_sensitivity(executor: Executor, candidates: CandidateFormats) -> SensitivityAnalysis:
    store, process_group = executor.workspace.resume_store, executor.workspace.process_group
    analysis = SensitivityAnalysis(records := AnalysisRecords(store))

    def compute_losses() -> _Estimates:
        for forward_stage in executor.iterate_forward_stages():
            ForwardAnalysis(executor, candidates, forward_stage).run(records)
        for backward_stage in executor.iterate_backward_stages(analysis.fold_scales):
            collect_fisher(backward_stage, executor, records)
        return process_group.run_on_rank_zero(partial(_estimate_losses, executor, candidates))

    losses, analysis.row_rankings = store.get_or_compute("losses", compute_losses)
    for name, formats in candidates.items():
        named = {format.name: format for format in formats}
        analysis.losses[name] = {
            named.get(key) or parse_tiered_format(key): loss for key, loss in losses[name].items()
        }
    return analysis


def _estimate_losses(executor: Executor, candidates: CandidateFormats) -> _Estimates:
    records = AnalysisRecords(executor.workspace.resume_store)
    target, losses, rankings = executor.target, dict[str, dict[str, float]](), {}
    vocabulary = executor.load_vocabulary(records, {}, SINGLE_PROCESS)
    for name in filter(None, dict.fromkeys([vocabulary.head, *vocabulary.embeddings])):
        if not (hessian := vocabulary.get_hessian(name)):
            continue
        request = create_factor_request(target, candidates, LayerGroup((name,), name), hessian)
        [factor] = factor_hessians([request])
        weights = {name: vocabulary.read_weight(name)}, {name: vocabulary.read_original(name)}
        trial = measure_format_errors(*weights, factor, {name: flatten_formats(candidates[name])})[
            name
        ]
        del weights
        costs, (row_count, column_count) = vocabulary.get_row_costs(name), target.matrices[name]
        if target.supports_tiers:
            costs = costs.sum() * vocabulary.estimate_token_probabilities(name, row_count)
            tiered = estimate_tiered_losses(trial, costs, candidates[name], column_count)
            losses[name], rankings[name] = tiered
        else:
            losses[name] = _scale_errors(trial, costs)

    def try_without_inputs(name: str) -> FormatTrial:
        weights = {name: vocabulary.read_original(name)}
        return measure_format_errors(weights, weights, None, candidates)[name]

    unit_costs = []
    for stage in executor.stage_names:
        extrapolate_errors(trials := records.trials.read_stage(stage), candidates)
        for name, fisher in records.layer_fisher.read_stage(stage).items():
            if name not in losses and fisher.row_costs.any():
                trial = trials.get(name) or try_without_inputs(name)
                losses[name] = _scale_errors(trial, fisher.row_costs)
                format = next(f for f in candidates[name] if f.name in trial.errors)
                unit_costs.append(losses[name][format.name] * 4**format.bits_per_weight)
    # A relative squared error is about 4 ** -bits.
    unit_cost = _UNREACHED_COST * median([*filter(None, unit_costs)] or [1.0])
    tables = () if unit_costs else (vocabulary.head, *vocabulary.embeddings)
    priors = compute_prior_weights(target.matrices, tables)
    for name in candidates.keys() - losses.keys():
        trial = try_without_inputs(name)
        squared_norm = float(trial.squared_row_norms.sum()) or 1
        losses[name] = _scale_errors(trial, 2 * priors[name] * unit_cost / squared_norm)
    return losses, rankings


def compute_prior_weights(
    shapes: Mapping[str, tuple[int, int]], tables: Container[str | None]
) -> dict[str, float]:
    """Without gradients, weight each matrix equally, but an embedding or LM head by its size.

    Otherwise a head, whose error reaches the logits directly, would get the fewest bits.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    median_size = median([*sizes.values()] or [1])
    return {name: max(1, sizes[name] / median_size) if name in tables else 1 for name in sizes}


def _scale_errors(trial: FormatTrial, row_costs: Tensor | float) -> dict[str, float]:
    cost = float((row_costs * trial.squared_row_norms).sum()) / 2
    return {format: error * cost for format, error in trial.errors.items()}
