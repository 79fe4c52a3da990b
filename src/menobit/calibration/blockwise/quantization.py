"""The stages of sequential quantization: the embedding, each decoder block, and the LM head."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.statistics import ActivationBatch
from menobit.algorithms.upstream_error import compute_token_weights, create_sink_weights
from menobit.calibration.blockwise import structure
from menobit.calibration.blockwise.store import ParameterStore
from menobit.calibration.interfaces import FoldScales, QuantizationStage, QuantizedLayer
from menobit.formats import InputTransform
from menobit.infra.progress import Progress
from menobit.infra.transfers import move_to_host
from menobit.models.execution.activation_stream import ActivationStream
from menobit.models.execution.blockwise_model import WeightReader
from menobit.models.layer_group import LayerGroup
from menobit.nn.input_quantization import InputQuantizer
from menobit.targets.base import Target


def iterate_quantization_stages(
    streams: list[ActivationStream],
    target: Target,
    store: ParameterStore,
    read_outer: WeightReader,
    fold: FoldScales,
    progress: Progress,
) -> Iterator[QuantizationStage]:
    """`streams` are the quantized model's and, to correct upstream error, the reference's."""
    quantized, source = streams[0], target.source
    embedding, head, model = source.embedding, source.head, quantized.model

    def read_stored(name: str) -> Tensor:
        return _round_to_dtype(target, name, read_outer(name))

    def iterate_embedding_stage() -> Iterator[QuantizationStage]:
        for name in model.outer_names:
            if name not in store.formats:
                store.save_tensors({name: read_stored(name)})
        weights = {embedding: read_outer(embedding)}
        group = LayerGroup((embedding,), embedding, is_lookup=True)
        yield _OuterStage("embedding", [group], weights, streams, store)
        quantized.embed_batches(lambda key: weights[key] if key in weights else read_stored(key))

    def iterate_head_stage() -> Iterator[QuantizationStage]:
        if head != embedding:
            for stream, read in zip(streams, (read_stored, read_outer), strict=False):
                stream.advance_to_head(read)
            group = LayerGroup((head,), head)
            yield _OuterStage("head", [group], {head: read_outer(head)}, streams, store)
        for stream in streams:
            stream.hidden.clear()

    def iterate_block_stage(block: str) -> Iterator[QuantizationStage]:
        fold(block, weights := structure.read_block_weights(model, block))
        groups = [group for group in structure.list_layer_groups(model, block) if group.matrices]
        recorder = _KvRangeRecorder(block)
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(stream.model.load_parameters(weights, weights.__getitem__))
            names = weights.keys() - store.formats.keys()
            vectors = {name: _round_to_dtype(target, name, weights.pop(name)) for name in names}
            writer = stack.enter_context(store.write_in_background())
            writer.save_tensors(vectors)
            for name, values in vectors.items():
                model.set_parameter(name, values)
            if target.settings.kv_cache:
                module = model.model.get_submodule(block)
                stack.enter_context(module.register_forward_pre_hook(recorder, with_kwargs=True))
            yield _BlockStage(block, groups, weights, streams, writer, stack)
            for stream in streams:
                stream.finish_block(block)
        store.save_cache_ranges(block, move_to_host(recorder.ranges))

    outer_stages = {"embedding": iterate_embedding_stage(), "head": iterate_head_stage()}
    steps, states = ["embedding", *source.blocks, "head"], [stream.hidden for stream in streams]
    advance = progress("Quantizing", len(steps))
    for step in store.resume_store.iterate_steps("quantization", steps, states, advance):
        yield from outer_stages.get(step) or iterate_block_stage(step)


def _round_to_dtype(target: Target, name: str, values: Tensor) -> Tensor:
    return values.to(target.get_dtype(name)).to(values.dtype)


@dataclass
class _OuterStage:
    """The `QuantizationStage` of the embedding or the LM head, whose inputs stay in float."""

    name: str
    layer_groups: Sequence[LayerGroup]
    weights: dict[str, Tensor]
    streams: list[ActivationStream]  # the quantized model's, and then any reference's
    store: ParameterStore
    hooks: ExitStack = field(default_factory=ExitStack)
    input_transforms: Mapping[str, InputTransform] = field(default_factory=dict)

    def pop_weight(self, name: str) -> Tensor:
        return self.weights.pop(name)

    def iterate_inputs(self, group: LayerGroup) -> Iterator[Tensor]:
        return iter(())

    def quantize_inputs(
        self, names: list[str], quantizer: ActivationQuantizer, transform: InputTransform
    ) -> None:
        pass

    def iterate_activations(
        self, group: LayerGroup, sink_weight: float
    ) -> Iterator[ActivationBatch]:
        for inputs, *reference in zip(*(stream.hidden for stream in self.streams), strict=True):
            yield ActivationBatch.from_tensors(inputs, *(other - inputs for other in reference))

    def set_layers(
        self, groups: list[LayerGroup], layers: dict[str, QuantizedLayer]
    ) -> dict[str, Tensor]:
        self.weights |= self.store.save_layers(groups, layers)
        return self.weights


class _BlockStage(_OuterStage):
    """The `QuantizationStage` of a decoder block."""

    _branch_inputs: Iterable[Tensor] = ()  # to run through a branch's last matrix, once quantized

    def iterate_inputs(self, group: LayerGroup) -> Iterator[Tensor]:
        stream, module = self.streams[0], structure.get_observed_module(group)
        if group.expert is not None:
            inputs = stream.get_expert_inputs(self.name, group.input_module)
            return inputs.iterate_possible_rows(group)
        return (stream.get_input(self.name, module, i).flatten(0, 1) for i in range(len(stream)))

    def quantize_inputs(
        self, names: list[str], quantizer: ActivationQuantizer, transform: InputTransform
    ) -> None:
        hook = _SharedInputHook(InputQuantizer(quantizer, transform, -1))
        for module in map(self.streams[0].model.get_module, names):
            self.hooks.enter_context(module.register_forward_pre_hook(hook))

    def iterate_activations(
        self, group: LayerGroup, sink_weight: float
    ) -> Iterator[ActivationBatch]:
        stream, module = self.streams[0], group.input_module
        if group.expert is not None:
            inputs, *others = (s.get_expert_inputs(self.name, module) for s in self.streams)
            reference_rows = others[0].iterate_rows(group, inputs) if others else None
            yield from inputs.iterate_activations(group, reference_rows, should_cache_inputs=True)
        else:
            self._branch_inputs = branch_inputs = stream.offload_store.create_cache()
            for batch in range(len(stream)):
                rows = stream.get_input(self.name, module, batch)
                if group.branch:
                    branch_inputs.append(rows)
                yield self._create_batch(group, batch, rows, sink_weight)
        stream.offload_store.release_memory()

    def set_layers(
        self, groups: list[LayerGroup], layers: dict[str, QuantizedLayer]
    ) -> dict[str, Tensor]:
        weights = self.store.save_layers(groups, layers)
        for name, weight in weights.items():
            self.streams[0].model.set_parameter(name, weight)
        for group in filter(lambda group: group.is_expert_output, groups):
            expert_inputs = self.streams[0].get_expert_inputs(self.name, group.input_module)
            expert_inputs.accumulate_expert_output(group)
        for inputs in self._branch_inputs:
            self.streams[0].finish_branch(groups[0], inputs)
        self._branch_inputs = ()
        return weights

    def _create_batch(
        self, group: LayerGroup, batch: int, inputs: Tensor, sink_weight: float
    ) -> ActivationBatch:
        if group.is_routed or (group.branch and len(self.streams) == 1):
            return ActivationBatch.from_tensors(inputs)  # the reference may route other tokens
        originals = [s.get_input(self.name, group.input_module, batch) for s in self.streams[1:]]
        errors = [original - inputs for original in originals]
        if not group.branch:
            weights = create_sink_weights(inputs, sink_weight).flatten(0, 1)
            return ActivationBatch.from_tensors(inputs, *errors, token_weights=weights)
        residual, reference = (stream.get_residual(batch) for stream in self.streams)
        output = self.streams[1].finish_branch(group, originals[0])
        if gain := group.residual_gain:
            if gain != 1:
                residual, reference = residual / gain, reference / gain
            return ActivationBatch.from_branch(inputs, errors[0], residual, reference, output)
        weights = compute_token_weights(output)
        return ActivationBatch.from_tensors(inputs, *errors, token_weights=weights)


class _SharedInputHook:
    """Quantizes a tensor once for all the matrices of a layer group."""

    def __init__(self, quantizer: InputQuantizer) -> None:
        self._quantizer, self._inputs, self._result = quantizer, torch.empty(0), ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args[0].numel():  # an expert that no token was routed to
            return args
        if args[0] is not self._inputs:
            self._inputs, self._result = args[0], self._quantizer(module, args)
        return self._result


@dataclass
class _KvRangeRecorder:
    """A block's pre-hook that replaces its KV cache, and keeps only the range of the values."""

    block: str
    ranges: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"cache": self}

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for name, states in ((f"{self.block}.keys", keys), (f"{self.block}.values", values)):
            bounds = torch.stack(states.detach().aminmax()).float()
            bounds = torch.cat([bounds, self.ranges.get(name, bounds)])
            self.ranges[name] = torch.stack(bounds.aminmax())
        return keys, values
