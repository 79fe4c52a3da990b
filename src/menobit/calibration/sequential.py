"""The sequential loop: quantize each layer group on inputs from the already quantized layers."""

import logging
import time
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.gptq import compute_shared_tensor_scale
from menobit.algorithms.hessian import factor_for_formats
from menobit.algorithms.method import MethodConfig
from menobit.algorithms.statistics import (
    CalibrationStatistics,
    StatisticsRequest,
    collect_statistics,
    create_image_prior,
)
from menobit.calibration.expert_batches import iterate_group_batches
from menobit.calibration.interfaces import Executor, Formats, QuantizationStage, QuantizedLayer
from menobit.calibration.sensitivity import SensitivityAnalysis
from menobit.calibration.tasks import QuantizationTask, run_tasks
from menobit.formats import InputTransform
from menobit.infra.transfers import move_to_device
from menobit.models.layer_group import LayerGroup

_logger = logging.getLogger(__name__)
_IDENTITY = InputTransform()

type _InputQuantization = tuple[ActivationQuantizer, Tensor | None]  # with the inputs' range


class _GroupState(NamedTuple):
    group: LayerGroup
    transform: InputTransform
    weights: list[Tensor]  # transformed
    originals: dict[str, Tensor]  # kept only if they are needed
    inputs: dict[str, _InputQuantization]


class SequentialQuantizer:
    def __init__(self, executor: Executor, formats: Formats, analysis: SensitivityAnalysis) -> None:
        self._executor, self._formats, self._analysis = executor, formats, analysis
        self._config, self._process_group = executor.config, executor.workspace.process_group
        self._vocabulary = executor.load_vocabulary(analysis.records, formats, self._process_group)

    def run(self) -> None:
        executor, formats, analysis = self._executor, self._formats, self._analysis
        # A float format is exact only if no scales are folded into its matrix.
        floats = {name for name, format in formats.items() if not format.codebook}
        fold = partial(analysis.fold_scales, skipped=floats)
        for stage in executor.iterate_quantization_stages(formats, self._vocabulary, fold):
            transforms = dict(stage.input_transforms)
            for name, transform in analysis.get_input_transforms(stage.name).items():
                if executor.target.has_input_scales(name, formats[name]):
                    transforms[name] = transform
            for batch in iterate_group_batches(executor, stage.layer_groups):
                for is_output in (False, True):  # down_proj reads the quantized gate and up
                    if groups := [group for group in batch if group.is_expert_output == is_output]:
                        self._quantize_groups(stage, groups, transforms)

    def _quantize_groups(
        self,
        stage: QuantizationStage,
        groups: list[LayerGroup],
        transforms: Mapping[str, InputTransform],
    ) -> None:
        """Quantize groups that do not depend on each other, in one call of the solver."""
        start = time.perf_counter()
        states = [self._prepare_group(stage, group, transforms) for group in groups]
        statistics, method = self._collect_statistics(stage, states)
        tasks: dict[str, QuantizationTask] = {}
        for state in states:
            tasks |= self._create_tasks(state, statistics.get(state.group.name), transforms)
            state.weights.clear()
        matrices = run_tasks(tasks, replace(self._config, method=method), self._process_group)
        dampings = {name: found.factor.damping for name, found in statistics.items()}
        del statistics, tasks

        layers = {}
        for group, _, _, _, inputs in states:
            method_name, damping = self._config.method.rounding, None
            if self._config.method.uses_gptq:
                damping = dampings.get(group.name)
                is_corrected = self._config.correct_upstream_error and not group.is_lookup
                method_name = "search" if damping is None else "gptq" + "-corrected" * is_corrected
            for name in group.matrices:
                transform = transforms.get(name, _IDENTITY)
                quantizer, input_range = inputs.get(name, (None, None))
                layers[name] = QuantizedLayer(
                    matrices[name], transform, method_name, damping, quantizer, input_range
                )
        dequantized = stage.set_layers(groups, layers)
        seconds = (time.perf_counter() - start) / len(layers)
        for state in states if _logger.isEnabledFor(logging.INFO) else ():
            for name, original in state.originals.items():
                error = (dequantized[name].to(original.device) - original).norm() / original.norm()
                _logger.info(
                    "%a: format=%s error=%.4f damping=%.3g seconds=%.2f",
                    *(name, self._formats[name].name, error.nan_to_num(0)),
                    *(layers[name].damping or 0, seconds),
                )

    def _prepare_group(
        self, stage: QuantizationStage, group: LayerGroup, transforms: Mapping[str, InputTransform]
    ) -> _GroupState:
        names, device = group.matrices, self._executor.device
        transformed = [name for name in names if name in transforms]
        transform = transforms[transformed[0]] if transformed else _IDENTITY
        untransformed = [name for name in names if name not in transforms]
        inputs = self._quantize_inputs(stage, group, transformed, transform)
        inputs |= self._quantize_inputs(stage, group, untransformed, _IDENTITY)

        weights = [move_to_device(stage.pop_weight(name), device) for name in names]
        keeps_originals = (transformed and untransformed) or _logger.isEnabledFor(logging.INFO)
        originals = dict(zip(names, weights, strict=True)) if keeps_originals else {}
        weights = [group.map_channels(transform.transform_weights, weight) for weight in weights]
        return _GroupState(group, transform, weights, originals, inputs)

    def _collect_statistics(
        self, stage: QuantizationStage, states: list[_GroupState]
    ) -> tuple[dict[str, CalibrationStatistics], MethodConfig]:
        """Return each group's factored Hessian, if the method uses one, and the method to apply."""
        method, (group, _, weights, _, _) = self._config.method, states[0]
        formats = [self._formats[name] for name in group.matrices]
        if group.kernel_size and method == MethodConfig("search"):
            prior = create_image_prior(weights[0], group.kernel_size, formats)
            return {group.name: prior}, MethodConfig("gptq")
        if not method.uses_statistics:
            return {}, method
        if group.is_lookup:
            if not (hessian := self._vocabulary.get_hessian(group.name)):
                return {}, method
            factor = factor_for_formats(formats, *hessian)
            mean_squares = hessian[0].diagonal().clone()
            return {group.name: CalibrationStatistics(factor, mean_squares)}, method
        requests = (self._create_request(stage, state) for state in states)
        return collect_statistics(requests, self._config.ridge, self._process_group), method

    def _create_request(self, stage: QuantizationStage, state: _GroupState) -> StatisticsRequest:
        group, sink_weight = state.group, 1.0
        if not group.is_routed:
            sink_weight = self._analysis.get_sink_weight(stage.name, group.matrices)
        transform_rows = partial(group.map_channels, state.transform.transform_inputs)
        activations = stage.iterate_activations(group, sink_weight)
        batches = (batch.map_inputs(transform_rows) for batch in activations)
        formats = [self._formats[name] for name in group.matrices]
        return StatisticsRequest(group.name, state.weights, formats, batches, group.is_tied)

    def _create_tasks(
        self,
        state: _GroupState,
        statistics: CalibrationStatistics | None,
        transforms: Container[str],
    ) -> dict[str, QuantizationTask]:
        names, weights = state.group.matrices, state.weights
        formats = [self._formats[name] for name in names]
        tensor_scale, corrections = None, statistics.corrections if statistics else None
        if statistics or self._executor.target.fused_groups:
            tensor_scale = compute_shared_tensor_scale(weights, formats)
        tasks = {
            name: QuantizationTask(
                weight=weights[index],
                format=formats[index],
                statistics=statistics,
                correction=corrections[index] if corrections else None,
                tensor_scale=tensor_scale,
                output_factor=self._analysis.records.output_factors.get(name),
                row_ranking=self._analysis.row_rankings.get(name),
            )
            for index, name in enumerate(names)
        }
        for name in names:
            if name not in transforms and state.transform is not _IDENTITY:
                tasks[name] = tasks[name].remove_smoothing(state.originals[name], state.transform)
        return tasks

    def _quantize_inputs(
        self,
        stage: QuantizationStage,
        group: LayerGroup,
        names: list[str],
        transform: InputTransform,
    ) -> dict[str, _InputQuantization]:
        """Quantize these matrices' inputs as the runtime will, and calibrate any fixed range."""
        get_quantizer = self._executor.target.get_input_quantization
        quantizers = {n: found for n in names if (found := get_quantizer(n, self._formats[n]))}
        if not quantizers:
            return {}
        quantizer, input_range = next(iter(quantizers.values())), None
        if quantizer.is_static or quantizer.format.has_tensor_scale:
            observer = quantizer
            for rows in stage.iterate_inputs(group):
                rows = group.map_channels(transform.transform_inputs, rows)
                observer = observer.observe_range(rows)
            if observer.bounds:
                bounds = torch.cat(observer.bounds).flatten()
                all_bounds = torch.cat(self._process_group.all_gather_object(bounds))
                input_range = torch.stack(all_bounds.aminmax())
        if quantizer.is_static:
            if input_range is None:  # no batch reached the group
                return {}
            quantizer = quantizer.observe_range(input_range)
        stage.quantize_inputs([*quantizers], quantizer, transform)
        return dict.fromkeys(quantizers, (quantizer, input_range))
