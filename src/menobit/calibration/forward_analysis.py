"""One stage of the float model: accumulate Hessians, select channel scales, and try formats."""

from collections import ChainMap, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from menobit.algorithms.channel_scales import compute_channel_scales, compute_column_power
from menobit.algorithms.hessian import (
    FactorRequest,
    HessianAccumulator,
    HessianFactor,
    factor_hessians,
)
from menobit.algorithms.overflow import check_finite_activations
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.algorithms.smoothing import QuantizedInputs, search_smoothing_scales
from menobit.algorithms.transforms import InputStatistics
from menobit.calibration.expert_trials import select_expert_formats
from menobit.calibration.interfaces import (
    CandidateFormats,
    Executor,
    ForwardStage,
    GroupInputs,
    TargetConstraints,
)
from menobit.calibration.records import AnalysisRecords, ChannelScales, FormatTrial, HeadInputs
from menobit.calibration.trials import (
    TrialGroup,
    measure_group_errors,
)
from menobit.infra.transfers import move_to_host
from menobit.models.layer_group import LayerGroup

_SCALE_MATRIX_COUNT = 8  # about how many of a mapping's matrices determine its scales

type _Inputs = tuple[HessianFactor, Tensor | None]  # with a sample, if activations are quantized


def create_factor_request(
    target: TargetConstraints,
    candidates: CandidateFormats,
    group: LayerGroup,
    hessian: tuple[Tensor, int],
) -> FactorRequest:
    """Select an order that suits all the target's formats, so that a recipe replays exactly."""
    formats = {
        f for name in group.matrices for f in (*target.list_formats(name), *candidates[name])
    }
    return FactorRequest.for_formats(formats, *hessian, group.name)


class ForwardAnalysis:
    def __init__(
        self, executor: Executor, candidates: CandidateFormats, stage: ForwardStage
    ) -> None:
        self._executor, self._candidates, self._stage = executor, candidates, stage
        self._target, self._process_group = executor.target, executor.workspace.process_group
        self._weights = ChainMap({}, stage.weights)  # scaled copies, over the originals
        self._column_scales: dict[str, Tensor] = {}
        self._mappings: dict[str, ScaleMapping] = {}
        self._folded_scales: dict[str, ChannelScales] = {}
        self._input_scales: dict[str, ChannelScales] = {}

    def run(self, records: AnalysisRecords) -> None:
        trials, name = dict[str, FormatTrial](), self._stage.name
        for group_inputs in self._stage.inputs:
            # One group's fold may scale another's rows, so all folds precede the trials.
            inputs = self._collect_inputs(group_inputs, records)
            groups, process_group = [*inputs], self._process_group
            costs = [len(group.matrices) * len(inputs[group][0].permutation) for group in groups]
            indices = sorted(process_group.select_local_indices(costs))
            local_trials = self._try_groups({groups[i]: inputs[groups[i]] for i in indices})
            trials |= ChainMap(*process_group.all_gather_object(local_trials))
            del inputs
        records.trials.update_stage(name, trials)
        records.scale_mappings.update_stage(name, self._mappings)
        records.folded_scales.update_stage(name, self._folded_scales)
        records.input_scales.update_stage(name, self._input_scales)

    def _collect_inputs(
        self, group_inputs: GroupInputs, records: AnalysisRecords
    ) -> dict[LayerGroup, _Inputs]:
        accumulators: dict[LayerGroup, HessianAccumulator] = {}
        samples = defaultdict[LayerGroup, InputStatistics](InputStatistics)
        for group, rows in group_inputs:
            if group not in accumulators:
                accumulators[group] = HessianAccumulator(rows.shape[1], rows.device)
            accumulators[group].add_batch(rows)
            if self._target.activations and len(rows):
                samples[group].add_batch(rows)
        inputs, groups = {}, [*accumulators]
        # Dense groups are factored one at a time, since their Hessians are far larger.
        for batch in (
            [groups] if any(g.expert is not None for g in groups) else ([g] for g in groups)
        ):
            for group, factor in self._factor_hessians(batch, accumulators, records).items():
                sample = samples[group].sample.float() if group in samples else None
                self._scale_channels(group, (factor, sample))
                if (scales := self._column_scales.get(group.name)) is not None:
                    factor = factor.rescale_inputs(scales)
                    sample = None if sample is None else sample / scales
                if group.matrices:
                    inputs[group] = factor, sample
        return inputs

    def _factor_hessians(
        self,
        groups: list[LayerGroup],
        accumulators: dict[LayerGroup, HessianAccumulator],
        records: AnalysisRecords,
    ) -> dict[LayerGroup, HessianFactor]:
        """Remove the `groups`' accumulators, so that only their factors stay in memory."""
        requests = {}
        for group in groups:
            accumulator = accumulators.pop(group)
            hessian = accumulator.compute_hessian(self._process_group), accumulator.token_count
            if group.name == self._executor.head:  # it is tried once its gradients are known
                check_finite_activations(hessian[0], group.name)
                records.head_inputs[group.name] = HeadInputs(*hessian)
            else:
                requests[group] = create_factor_request(
                    self._target, self._candidates, group, hessian
                )
        return dict(zip(requests, factor_hessians([*requests.values()]), strict=True))

    def _scale_channels(self, group: LayerGroup, inputs: _Inputs) -> None:
        """Fold scales into the preceding layer if allowed, or else smooth quantized inputs."""
        target, weights, names = self._target, self._weights, group.matrices
        mapping = self._stage.scale_mappings.get(group) if target.settings.reparameterize else None
        if mapping and target.frozen.isdisjoint(mapping.parameter_names):
            scales = self._select_scales(mapping.matrices, mapping.channels, *inputs)
            scales = mapping.round_scales(weights, scales, target.get_dtype(mapping.weight_name))
            self._mappings[group.name] = mapping
            self._folded_scales[group.name] = ChannelScales(scales)
            self._column_scales |= dict.fromkeys(mapping.matrices, mapping.expand_scales(scales))
            mapping.fold_scales(weights, scales)
        elif any(target.has_input_scales(n, f) for n in names for f in self._candidates[n]):
            channels = torch.arange(target.matrices[group.name][1])
            scales = self._select_scales(names, channels, *inputs).half()
            self._input_scales |= dict.fromkeys(names, ChannelScales(scales))
            self._column_scales |= dict.fromkeys(names, scales.float())
            weights.update({name: weights[name] * scales for name in names})

    def _select_scales(
        self, names: Sequence[str], channels: Tensor, factor: HessianFactor, sample: Tensor | None
    ) -> Tensor:
        names = [name for name in names if name in self._candidates]
        step = len(names) // _SCALE_MATRIX_COUNT | 1  # odd, since gate and up matrices alternate
        weight = torch.cat([self._weights[name] for name in names[::step]])
        scales = compute_channel_scales(compute_column_power(weight), factor, channels)
        if self._target.activations and sample is not None:
            quantized = QuantizedInputs(sample, self._target.activations)
            scales = search_smoothing_scales(weight, quantized, factor, channels, scales)
        return self._process_group.all_gather_object(scales)[0]

    def _try_groups(self, inputs: dict[LayerGroup, _Inputs]) -> dict[str, FormatTrial]:
        groups, noise = [], dict[tuple[str, str], Tensor]()
        for group, (factor, sample) in inputs.items():
            weights = {name: self._weights[name] for name in group.matrices}
            groups.append(TrialGroup(weights, self._stage.weights, factor))
            noise |= {} if sample is None else self._compute_input_noise(weights, sample)
        uses_gptq = self._executor.config.method.uses_gptq
        # The inputs' noise is added to each format's error, so ratios would not carry over.
        experts = [g for g in inputs if g.expert is not None and not self._target.activations]
        names = (name for group in experts for name in group.matrices)
        reduced = {name: select_expert_formats(name, self._candidates) for name in names}
        candidates = {n: reduced.get(n, self._candidates[n]) for g in inputs for n in g.matrices}
        trials = measure_group_errors(groups, candidates, uses_gptq)
        for name in (name for name in reduced if reduced[name] != self._candidates[name]):
            trials[name] = replace(trials[name], is_partial=True)
        for (name, format), error in move_to_host(noise).items():
            if format in trials[name].errors:
                trials[name].errors[format] += float(error)
        return trials

    def _compute_input_noise(
        self, weights: dict[str, Tensor], sample: Tensor
    ) -> dict[tuple[str, str], Tensor]:
        """Return, by matrix and format name, the error of the inputs' quantization."""
        compute_noise = cache(lambda quantizer: QuantizedInputs(sample, quantizer).compute_noise())
        errors = {}
        for name, weight in weights.items():
            shares = (weight.square().sum(0) / weight.square().sum()).nan_to_num(0)
            for format in self._candidates[name]:
                if quantizer := self._target.get_input_quantization(name, format):
                    errors[name, format.name] = shares @ compute_noise(quantizer)
        return errors
