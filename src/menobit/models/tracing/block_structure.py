"""Probing a block for its layer groups, and the scale mappings and rotation that are exact."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from menobit.algorithms.rotation import ResidualMapping, create_probe_rotation
from menobit.algorithms.scale_mapping import ScaleMapping, iterate_candidate_mappings
from menobit.models.execution.blockwise_model import BlockWeights, BlockwiseModel
from menobit.models.layer_group import LayerGroup
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.tracing import layer_groups
from menobit.models.tracing.dummy_weights import create_random_tensor
from menobit.models.tracing.model_trace import cache_per_source, create_random_ids, is_close
from menobit.nn.experts import Experts, Routing
from menobit.nn.hooks import ModuleCalls, record_calls

_INDEX_ATTRIBUTE = re.compile(r"_(idx|id|index|number)$")


@dataclass(frozen=True)
class BlockStructure:
    layer_groups: list[LayerGroup]
    scale_mappings: dict[LayerGroup, ScaleMapping]


def probe_block_structure(model: BlockwiseModel, block: str) -> BlockStructure:
    """Probe once for each distinct kind of block. No weights need to be loaded."""
    return _probe_structure(model.source, _get_representative(model, block))


def probe_residual_mapping(model: BlockwiseModel, block: str) -> ResidualMapping | None:
    """Return None unless the block allows the residual stream to be rotated."""
    return _probe_residual_mapping(model.source, _get_representative(model, block))


@cache_per_source
def _probe_structure(source: PretrainedModelReader, block: str) -> BlockStructure:
    return _BlockProbe(source, block).find_structure()


@cache_per_source
def _probe_residual_mapping(source: PretrainedModelReader, block: str) -> ResidualMapping | None:
    return _BlockProbe(source, block).find_residual_mapping(_probe_structure(source, block))


@cache_per_source
def _get_representatives(_: PretrainedModelReader) -> dict[str, str]:
    return {}


def _get_representative(model: BlockwiseModel, block: str) -> str:
    """Return the first block seen with the same modules, settings, shapes and output slots."""
    root, signature = model.model.get_submodule(block), model.dataflow.signatures.get(block)
    key: list[Any] = [signature and signature.writes]
    for name, module in {"": root, **layer_groups.list_modules(root)}.items():
        key += [name, type(module), f"{block}.{name}.weight" in model.matrices]
        for field, value in vars(module.fused if isinstance(module, Experts) else module).items():
            if isinstance(value, int | float | str) and not _INDEX_ATTRIBUTE.search(field):
                key.append((field, value))
    key += map(model.source.shapes.get, model.get_parameter_names(block))
    return _get_representatives(model.source).setdefault(repr(key), block)


class _BlockProbe:
    """A float32 block with random weights, since zeros or ones in real weights can hide an error.

    All tokens are routed to the first expert, which represents the others.
    """

    def __init__(self, source: PretrainedModelReader, block: str) -> None:
        self.model = model = BlockwiseModel.from_dummy_weights(source, with_blocks=False)
        self.block, self.generator = block, torch.Generator().manual_seed(0)
        self.modules = layer_groups.list_modules(model.model.get_submodule(block))
        self.experts = {n: m for n, m in self.modules.items() if isinstance(m, Experts)}
        for experts in self.experts.values():
            vars(experts)["mix_outputs"] = partial(_route_to_first, experts)
        self.weights: BlockWeights = {}
        for name in model.get_parameter_names(block):
            key = name.removeprefix(f"{block}.")
            is_expert = key.rsplit(".", 3)[0] in self.experts
            if name in source.buffers or (is_expert and source.expert_parts[name].expert_index):
                continue
            self.weights[key] = create_random_tensor(name, source.shapes[name], self.generator)
        state = model.dataflow.unpack_state(model.embed_tokens(create_random_ids(source)))
        for values in filter(Tensor.is_floating_point, state.values()):
            values.normal_(generator=self.generator)
        self.hidden = model.dataflow.pack_state(state)
        self.output, self.calls = self._run_block(self.weights, self.hidden)

    def find_structure(self) -> BlockStructure:
        with self.model.load_block(self.block, self.weights):
            groups = layer_groups.find_layer_groups(self.model, self.block, self.hidden)
        structure = BlockStructure(groups, {})
        for previous, group in zip([None, *groups], groups, strict=False):
            if mapping := self._find_mapping(previous, group):
                self._add_mapping(structure, group, mapping)
        return structure

    def find_residual_mapping(self, structure: BlockStructure) -> ResidualMapping | None:
        """Guess the mapping from shapes and the order of the groups, and then verify it."""
        width, shapes = self.hidden.shape[-1], self.model.source.shapes
        norms, writers = [], dict[str, bool]()
        output_groups = set(layer_groups.get_output_groups(structure.layer_groups))
        for group in structure.layer_groups:
            mapping = structure.scale_mappings.get(group)
            if mapping and shapes[f"{self.block}.{mapping.weight_name}"] == (width,):
                norms.append(mapping)
                writers = dict.fromkeys(writers, True)
            elif group in output_groups:
                for name in (group.matrices[0], group.matrices[0].removesuffix("weight") + "bias"):
                    if shapes.get(f"{self.block}.{name}", ())[:1] == (width,):
                        writers[name] = False
        guess = ResidualMapping(tuple(norms), writers)
        return guess if self.model.is_residual_only and self._is_rotatable(guess) else None

    def _run_block(self, weights: BlockWeights, hidden: Tensor) -> tuple[Tensor, ModuleCalls]:
        with self.model.load_block(self.block, weights), record_calls(self.modules) as calls:
            return self.model.run_block(self.block, hidden), calls

    def _find_mapping(self, prev: LayerGroup | None, group: LayerGroup) -> ScaleMapping | None:
        """Try the norms, and then the matrices of the previous group, as the scales' producer."""
        if group.is_routed and not (group.is_expert_output and group.expert == 0):
            return None
        norms = [n for n, t in self.weights.items() if n.endswith(".weight") and t.ndim == 1]
        names = [*(() if group.is_routed else norms), *reversed(prev.matrices if prev else ())]
        producers = {name: self.weights[name].shape for name in names if name in self.weights}
        matrices = group.matrices if group.is_routed else self._list_consumer_weights(group)
        parent = self.modules.get(group.input_module.rpartition(".")[0])
        config = getattr(parent, "config", None)  # the number of heads may differ between blocks
        width = self.weights[matrices[0]].shape[1]
        candidates = iterate_candidate_mappings(matrices, width, producers, config)
        return next(filter(self._is_exact, candidates), None)

    def _list_consumer_weights(self, group: LayerGroup) -> tuple[str, ...]:
        """Return the group's matrices, and those of routers and experts with the same input."""
        names, width = [], self.calls[group.input_module][0].shape[-1]
        for module in layer_groups.find_consumers(self.calls, group.input_module):
            layers = [*self.experts[module][0]][:-1] if module in self.experts else []
            names += [f"{module}.0.{layer}.weight" for layer in layers] or [f"{module}.weight"]
        present = filter(self.weights.__contains__, names)
        return tuple(name for name in present if self.weights[name].shape[1:] == (width,))

    def _is_exact(self, mapping: ScaleMapping) -> bool:
        changed = dict(self.weights)
        mapping.fold_scales(changed, mapping.sample_probe_scales(self.generator))
        output, calls = self._run_block(changed, self.hidden)
        is_same = is_close(output - self.hidden, self.output - self.hidden)
        return is_same and self._calls_match(calls, self.calls, [mapping.weight_name])

    def _is_rotatable(self, mapping: ResidualMapping) -> bool:
        rotation = create_probe_rotation(hidden := self.hidden.clone(), self.generator)
        expected, expected_calls = self._run_block(self.weights, hidden)
        changed = {
            name: rotation.transform_parameter(name, lambda n: self.weights[n].clone(), mapping)
            for name in self.weights
        }
        expected_update = rotation.rotate_rows(expected - hidden)
        output, calls = self._run_block(changed, rotation.rotate_rows(hidden))  # rotates in place
        is_same = is_close(output - hidden, expected_update)
        return is_same and self._calls_match(calls, expected_calls, mapping.writers)

    def _calls_match(self, calls: ModuleCalls, original: ModuleCalls, exempt: Container) -> bool:
        """Compare inner outputs, since a choice of experts or keys may not affect a few tokens."""
        for name, (_, result) in original.items():
            weight = f"{name}.weight"
            is_linear = getattr(self.weights.get(weight), "ndim", 0) == 2
            leaves = zip(tree_leaves(calls[name][1]), tree_leaves(result), strict=True)
            if weight not in exempt and not all(
                is_close(actual.float(), expected.float())
                for actual, expected in leaves
                if torch.is_tensor(expected) and (is_linear or not expected.is_floating_point())
            ):
                return False
        return True

    def _add_mapping(
        self, structure: BlockStructure, group: LayerGroup, mapping: ScaleMapping
    ) -> None:
        """Record `mapping`, extended from the first expert to all the others."""
        mappings, module = structure.scale_mappings, group.input_module
        if group.is_expert_output:
            for other in structure.layer_groups:
                if other.is_expert_output and other.input_module == module:
                    producer = _rename_expert(mapping.producer, module, other.expert)
                    mappings[other] = replace(mapping, matrices=other.matrices, producer=producer)
            return
        matrices = [*mapping.matrices]
        for path, experts in self.experts.items():
            names = [name for name in mapping.matrices if name.startswith(f"{path}.0.")]
            indices = range(1, experts.num_experts)
            matrices += [_rename_expert(name, path, index) for index in indices for name in names]
        mappings[group] = replace(mapping, matrices=tuple(matrices))


def _rename_expert(name: str, experts_path: str, index: int | None) -> str:
    return name.replace(f"{experts_path}.0.", f"{experts_path}.{index}.", 1)


def _route_to_first(experts: Experts, routing: Routing) -> Tensor:
    indices = torch.zeros_like(routing.expert_indices)
    return Experts.mix_outputs(experts, routing._replace(expert_indices=indices))
