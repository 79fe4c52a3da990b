"""Reading layer groups' activations from suspended forward passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.statistics import ActivationBatch
from menobit.algorithms.upstream_error import compute_token_weights, create_sink_weights
from menobit.calibration.in_memory.batches import Batch
from menobit.calibration.in_memory.parameters import swap_parameters
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.in_memory.suspended_forward import (
    SuspendedForward,
    start_suspended_forwards,
)
from menobit.calibration.in_memory.tracing import TracedGroup, get_input_rows
from menobit.formats import InputTransform
from menobit.infra.offload import OffloadStore
from menobit.infra.process_group import SINGLE_PROCESS
from menobit.models.execution.expert_inputs import ExpertInputs
from menobit.models.layer_group import LayerGroup
from menobit.nn.attention import list_input_modules
from menobit.nn.experts import Routing
from menobit.nn.input_quantization import InputQuantizer

_MAX_PATCH_COUNT = 8192  # from each batch, since neighbouring patches are nearly redundant
_MAX_NORM_RATIO = 8.0  # to the median: above any ordinary patch, far below an attention sink


class ActivationReader:
    """Call `start` first, and then read the groups in execution order."""

    def __init__(self, structure: ModuleStructure) -> None:
        self.structure, self._device = structure, structure.device
        self.originals: dict[Tensor, Tensor] = {}  # the data of each parameter that is quantized
        self._samples, self._is_reference = structure.repeated_group_samples, False
        self._input_quantizers: dict[str, InputQuantizer] = {}
        self._expert_inputs: dict[int, list[ExpertInputs]] = {}

    @contextmanager
    def start(self, batches: list[Batch], has_reference: bool) -> Iterator[None]:
        """Create passes through the quantized model, and if `has_reference` the original too."""
        arguments = self.structure.model, self.structure.traced, batches, 1 + has_reference
        with start_suspended_forwards(*arguments) as self._streams, ExitStack() as hooks:
            # These are attached now, since a suspended pass has already listed its layer's hooks.
            for name, matrix in self.structure.matrices.items():
                for module in list_input_modules(matrix):
                    hook = partial(self._quantize_input, name)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            yield

    def quantize_inputs(
        self, names: list[str], quantizer: ActivationQuantizer, transform: InputTransform
    ) -> None:
        for name in names:
            axis = self.structure.matrices[name].channel_axis
            self._input_quantizers[name] = InputQuantizer(quantizer, transform, axis)

    def iterate_inputs(self, group: LayerGroup) -> Iterator[Tensor]:
        if not (traced := self.structure.groups.get(group)):
            return
        if group.expert is not None:
            yield from self._get_expert_inputs(traced)[0].iterate_possible_rows(group)
        elif traced.runs_once:
            for forward in self._streams[0]:
                if (inputs := forward.advance_to(traced.index)) is not None and inputs.numel():
                    yield get_input_rows(traced.matrices[0], inputs, forward.batch)
        elif summary := self._samples.get(traced.matrices[0]):
            yield summary.sample.to(self._device)

    def iterate_analysis_rows(self, group: LayerGroup) -> Iterator[Tensor]:
        if group.expert is None:
            return (batch.inputs for batch in self.iterate_activations(group, sink_weight=1.0))
        [inputs] = self._get_expert_inputs(self.structure.groups[group])
        return inputs.iterate_analysis_rows(group, SINGLE_PROCESS, needs_local_rows=False)

    def iterate_activations(
        self, group: LayerGroup, sink_weight: float
    ) -> Iterator[ActivationBatch]:
        traced = self.structure.groups.get(group)
        if not traced or not self.structure.matrices[group.name].has_shared_inputs:
            return
        if group.expert is not None:
            inputs, *others = self._get_expert_inputs(traced)
            with self._use_reference(inputs.experts[group.expert]):
                reference_rows = iter([*others[0].iterate_rows(group, inputs)]) if others else None
            yield from inputs.iterate_activations(group, reference_rows)
        elif not traced.runs_once:
            yield from map(ActivationBatch, self.iterate_inputs(group))
        else:
            self._advance_reference(traced.index)
            # The upstream correction compares two sums of batches, so a lone batch is halved.
            chunk_count = 1 if self._streams[0][1:] else 2
            for forwards in zip(*self._streams, strict=True):
                if batch := self._read_batch(group, sink_weight, *forwards):
                    parts = (part.chunk(chunk_count) for part in batch if part is not None)
                    yield from map(ActivationBatch, *parts, strict=True)

    def _read_batch(
        self,
        group: LayerGroup,
        sink_weight: float,
        forward: SuspendedForward,
        reference: SuspendedForward | None = None,
    ) -> ActivationBatch | None:
        traced, matrix = self.structure.groups[group], self.structure.matrices[group.name]
        if (inputs := forward.advance_to(traced.index)) is None or not inputs.numel():
            return None

        def get_rows(values: Tensor) -> Tensor:
            rows = get_input_rows(matrix, values, forward.batch).to(self._device)
            # An odd stride does not keep to the same few columns of an image.
            return rows[:: len(rows) // _MAX_PATCH_COUNT | 1] if group.kernel_size else rows

        def remove_padding(values: Tensor) -> Tensor:
            return forward.batch.remove_padding(values).flatten(0, -2).to(self._device)

        original = reference.advance_to(traced.index) if reference else None
        if original is None or original.shape != inputs.shape or group.is_routed or group.is_tied:
            original, reference = inputs, None
        quantizer = self._input_quantizers.get(group.name)
        rows = get_rows(quantizer.fake_quantize(inputs) if quantizer else inputs)
        original_rows = get_rows(original)
        errors = [original_rows - rows] if reference else []
        states = forward.residual, (reference or forward).residual
        if traced.residual_source and states[0] is not None and states[1] is not None:
            output = remove_padding(matrix.layer.forward(original))  # past any hook
            residual, expected = remove_padding(states[0]), remove_padding(states[1])
            if residual.shape == output.shape and errors:
                return ActivationBatch.from_branch(rows, errors[0], residual, expected, output)
            if residual.shape == output.shape:
                weights = compute_token_weights(residual, residual + output)
                return ActivationBatch.from_tensors(rows, token_weights=weights)
        weights = compute_token_weights(original_rows, max_norm_ratio=_MAX_NORM_RATIO)
        if self.structure.is_causal and inputs.ndim == 3 and not group.kernel_size:
            weights = weights * remove_padding(create_sink_weights(inputs, sink_weight))
        return ActivationBatch.from_tensors(rows, *errors, token_weights=weights)

    def _get_expert_inputs(self, traced: TracedGroup) -> list[ExpertInputs]:
        """Return what the experts receive in each stream. Only the latest mixture's is kept."""
        if traced.index not in self._expert_inputs:
            self._advance_reference(traced.index)
            [experts], store = traced.hook_modules, OffloadStore()
            caches = [ExpertInputs(experts, store, self._device) for _ in self._streams]
            for forwards in zip(*self._streams, strict=True):
                routings = [forward.advance_to(traced.index) for forward in forwards]
                for cache, routing in zip(caches, routings, strict=True) if all(routings) else ():
                    cache.add_batch(Routing(*map(forwards[0].batch.remove_padding, routing)))
            self._expert_inputs = {traced.index: caches}
        return self._expert_inputs[traced.index]

    def _quantize_input(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> object:
        quantizer = None if self._is_reference else self._input_quantizers.get(name)
        return quantizer and quantizer(module, args)

    def _advance_reference(self, index: int) -> None:
        for stream in self._streams[1:]:
            with self._use_reference(self.structure.model):
                for forward in stream:
                    forward.advance_to(index)

    @contextmanager
    def _use_reference(self, module: nn.Module) -> Iterator[None]:
        """Give `module` its float weights and unquantized inputs."""
        originals = {p: self.originals[p] for p in module.parameters() if p in self.originals}
        self._is_reference = True
        with swap_parameters(originals):
            yield
        self._is_reference = False
