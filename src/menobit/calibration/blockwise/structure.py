"""A block's weights and traced structure under their full names, as the engine takes them."""

from dataclasses import replace

from torch import Tensor

from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.layer_group import LayerGroup
from menobit.models.tracing.block_structure import probe_block_structure


def read_block_weights(model: BlockwiseModel, block: str) -> dict[str, Tensor]:
    return {name: model.read_weight(name) for name in model.get_parameter_names(block)}


def list_layer_groups(model: BlockwiseModel, block: str) -> list[LayerGroup]:
    return [group.with_prefix(block) for group in probe_block_structure(model, block).layer_groups]


def get_scale_mappings(model: BlockwiseModel, block: str) -> dict[LayerGroup, ScaleMapping]:
    return {
        group.with_prefix(block): replace(
            mapping,
            matrices=tuple(f"{block}.{name}" for name in mapping.matrices),
            producer=f"{block}.{mapping.producer}",
        )
        for group, mapping in probe_block_structure(model, block).scale_mappings.items()
    }


def get_observed_module(group: LayerGroup) -> str:
    """Return the input module, or its parent for a routed layer, which may receive no token."""
    return group.input_module.rpartition(".")[0] if group.is_routed else group.input_module
