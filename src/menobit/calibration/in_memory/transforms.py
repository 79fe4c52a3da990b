"""Applying the published SmoothQuant, AWQ and Hadamard transforms that a user asks for by name."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from menobit.algorithms.method import MethodConfig
from menobit.algorithms.scale_mapping import ScaleMapping
from menobit.algorithms.transforms import select_transform
from menobit.calibration.in_memory.parameters import ModuleWeights
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.in_memory.tracing import summarize_inputs
from menobit.calibration.interfaces import Formats
from menobit.formats import InputTransform
from menobit.models.layer_group import LayerGroup


def select_transforms(
    structure: ModuleStructure,
    groups: list[LayerGroup],
    formats: Formats,
    method: MethodConfig,
    mappings: Mapping[LayerGroup, ScaleMapping],
    seed: int,
) -> tuple[dict[str, InputTransform], dict[str, str]]:
    """Return each matrix's run-time transform, and the layer into which any scales were folded."""
    matrices, weights = structure.matrices, ModuleWeights(structure.model, structure.device)
    observed = [matrices[group.name] for group in groups if method.has_channel_scales]
    summaries = summarize_inputs(structure.model, observed, structure.batches)
    transforms, folded_into = dict[str, InputTransform](), dict[str, str]()
    for group in groups:
        first, mapping = matrices[group.name], mappings.get(group)
        channels = torch.arange(first.in_channels)
        channels = mapping.channels[:: group.kernel_size or 1] if mapping else channels
        pairs = [(matrices[name].read_weight(), formats[name]) for name in group.matrices]
        transform = select_transform(method, pairs, summaries.get(first), channels, seed)
        if mapping and transform.scales is not None:
            scales = torch.empty(int(channels[-1]) + 1)
            scales[channels] = transform.scales.float().cpu()
            mapping.fold_scales(weights, scales)
            transform = replace(transform, scales=None)
            folded_into |= dict.fromkeys(group.matrices, mapping.producer)
        transforms |= dict.fromkeys(group.matrices, transform)
    return transforms, folded_into
