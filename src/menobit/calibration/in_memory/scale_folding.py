"""Finding the layer groups whose channel scales any module can absorb with no change in output."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn

from menobit.algorithms.scale_mapping import ScaleMapping, iterate_candidate_mappings
from menobit.calibration.in_memory.batches import Batch, find_float_tensors
from menobit.calibration.in_memory.parameters import ModuleWeights
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.calibration.in_memory.tracing import TracedGroup
from menobit.infra.precision import use_matmul_dtype
from menobit.models.layer_group import LayerGroup
from menobit.nn.matrices import snapshot_parameters

_TOLERANCE = 1e-4  # the probe's scales are powers of two, so a valid mapping is almost exact


def find_scale_mappings(structure: ModuleStructure) -> dict[LayerGroup, ScaleMapping]:
    """Mappings of one kind are probed in all blocks at once, so depth costs no more passes."""
    model, weights = structure.model, ModuleWeights(structure.model, structure.device)
    groups = {group: traced for group, traced in structure.groups.items() if traced.matrices}
    kinds: dict[tuple[object, ...], dict[LayerGroup, ScaleMapping]] = defaultdict(dict)
    for previous, group in zip([None, *groups.values()], groups, strict=False):
        for mapping in _iterate_candidates(model, groups[group], previous):
            paths = group.name.split("."), mapping.producer.split(".")
            depth = sum(takewhile(bool, map(str.__eq__, *paths, strict=False)))
            is_shared = len(mapping.channels.unique()) < groups[group].matrices[0].in_channels
            kind = *(tuple(path[depth:]) for path in paths), mapping.gain_offset, is_shared
            kinds[kind][group] = mapping
    # Between them, these batches take every path through the model that any batch does.
    probes = [*dict.fromkeys([*(t.first_batch for t in groups.values()), *structure.batches[-1:]])]
    expected, generator = _capture_outputs(model, groups, probes), torch.Generator().manual_seed(0)
    valid: dict[LayerGroup, ScaleMapping] = {}
    for mappings in kinds.values():
        if not (untried := {group: mappings[group] for group in mappings if group not in valid}):
            continue
        with snapshot_parameters(model) as restore:
            for mapping in untried.values():
                mapping.fold_scales(weights, mapping.sample_probe_scales(generator).float())
            actual = _capture_outputs(model, groups, probes)
            restore()
        if all(_are_close(actual[key], expected[key]) for key in (*untried, None)):
            valid |= untried
    return valid


def _iterate_candidates(
    model: nn.Module, group: TracedGroup, previous: TracedGroup | None
) -> Iterator[ScaleMapping]:
    first = group.matrices[0]
    if not group.runs_once or not first.has_shared_inputs or first.is_embedding_table:
        return
    gains = {
        f"{n}.weight": model.get_submodule(n)._parameters.get("weight")
        for n in group.preceding_norms
    }
    shapes = {name: tuple(gain.shape) for name, gain in gains.items() if gain is not None}
    shapes |= {
        m.name: m.shape for m in (previous.matrices if previous else ()) if m.attribute == "weight"
    }
    names, kernel_size = tuple(m.name for m in group.matrices), first.shape[1] // first.in_channels
    config = getattr(model, "config", None)
    yield from iterate_candidate_mappings(names, first.in_channels, shapes, config, kernel_size)


def _capture_outputs(
    model: nn.Module, groups: dict[LayerGroup, TracedGroup], batches: list[Batch]
) -> dict[LayerGroup | None, list[Tensor]]:
    """Return the outputs under None, and each group's output norm, to test small branches too."""
    outputs: dict[LayerGroup | None, list[Tensor]] = defaultdict(list)

    def record(group: LayerGroup, _: nn.Module, __: object, output: object) -> None:
        outputs[group] += [values.float().norm() for values in find_float_tensors(output)]

    with ExitStack() as hooks, use_matmul_dtype(torch.float32):
        for group, traced in groups.items():
            layer = traced.matrices[0].layer
            hooks.enter_context(layer.register_forward_hook(partial(record, group)))
        for batch in batches:
            outputs[None] += find_float_tensors(batch.run_forward(model))
    return outputs


def _are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    if not actual or [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    pairs = zip(actual, expected, strict=True)
    return all((a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in pairs)
