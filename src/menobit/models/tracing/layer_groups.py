"""Finding a block's layer groups by recording one forward pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.layer_group import LayerGroup, iterate_expert_groups
from menobit.models.tracing.model_trace import is_close, try_check
from menobit.nn.experts import Experts, SortedLinears
from menobit.nn.hooks import ModuleCalls, record_calls


def get_output_groups(groups: list[LayerGroup]) -> list[LayerGroup]:
    """Return the last group of each module and expert. These include the residual's writers."""
    last = {group.input_module.rpartition(".")[0]: group for group in groups if group.matrices}
    return [group for group in groups if group.is_expert_output or group in last.values()]


def split_by_sequence(values: Tensor, sequence_count: int) -> Tensor:
    """Reshape activations to `[sequences, rows, width]`, or to one sequence if they are ragged."""
    rows = values.flatten(0, -2)
    rows_per_sequence, remainder = divmod(len(rows), sequence_count)
    return rows[None] if remainder else rows.unflatten(0, (sequence_count, rows_per_sequence))


def list_modules(block: nn.Module) -> dict[str, nn.Module]:
    """Return the descendants of `block` by name, without those inside `Experts` modules."""
    modules: dict[str, nn.Module] = {}
    for name, child in block.named_children():
        inner = {} if isinstance(child, Experts) else list_modules(child)
        modules |= {name: child} | {f"{name}.{path}": module for path, module in inner.items()}
    return modules


def find_consumers(calls: ModuleCalls, module: str) -> list[str]:
    """Return every module that received the same input as `module`, in any shape."""
    key = _get_storage_key(calls[module][0])
    return [name for name, (inputs, _) in calls.items() if _get_storage_key(inputs) == key]


def find_layer_groups(model: BlockwiseModel, block: str, hidden: Tensor) -> list[LayerGroup]:
    """Return the layer groups of a loaded block, in execution order."""
    modules = list_modules(block_module := model.model.get_submodule(block))
    with record_calls(modules) as calls:
        output = model.run_block(block, hidden)
    layers = [name for name in calls if f"{block}.{name}.weight" in model.matrices]
    by_input: dict[Any, LayerGroup] = {}
    for name, (inputs, _) in calls.items():
        module, parent = modules[name], modules.get(name.rpartition(".")[0])
        if isinstance(parent, SortedLinears):
            by_input[name] = LayerGroup((f"{name}.weight",), name, is_routed=True)
        elif name in layers or isinstance(module, Experts):
            matrices = tuple(f"{n}.weight" for n in find_consumers(calls, name) if n in layers)
            if matrices or module.has_row_per_token:
                by_input.setdefault(_get_storage_key(inputs), LayerGroup(matrices, name))
            if isinstance(module, Experts):
                by_input |= {group: group for group in iterate_expert_groups(name, module)}

    def attach_branch(group: LayerGroup) -> LayerGroup:
        """A branch must have no side effect, such as storing its keys for later blocks."""
        layer, parent = group.input_module, group.input_module.rpartition(".")[0]
        if group.is_routed or group.matrices != (f"{layer}.weight",) or parent not in calls:
            return group
        result, returns_tuple = _get_output(calls, layer), isinstance(calls[parent][1], tuple)
        candidate = replace(group, branch=parent, branch_returns_tuple=returns_tuple)

        def is_skippable() -> bool:
            is_per_token = result.shape[:-1] == hidden.shape[:-1]
            if not (is_per_token and result.equal(_get_output(calls, parent))):
                return False
            with candidate.skip_branch(block_module, result):
                return is_close(model.run_block(block, hidden) - hidden, output - hidden)

        return candidate if try_check(is_skippable) else group

    groups = [*map(attach_branch, by_input.values())]
    moe_modules = {group.input_module.partition(".")[0] for group in groups if group.is_routed}
    branches = [group.branch for group in groups if group.branch]
    paths = dict.fromkeys([*branches, *sorted(moe_modules & calls.keys())])
    outermost = [path for path in paths if not any(path.startswith(f"{p}.") for p in paths)]
    terms = [_get_output(calls, name) for name in outermost]
    gain = _fit_residual_gain(terms, output - hidden) if model.is_residual_only else 0.0
    return [replace(group, residual_gain=gain * (group.branch in outermost)) for group in groups]


def _fit_residual_gain(terms: list[Tensor], update: Tensor) -> float:
    """Return the factor that makes the sum of `terms` a block's `update`, or 0 if none does."""
    if any(term.numel() != update.numel() for term in terms):
        return 0.0
    total = sum((term.view_as(update) for term in terms), torch.zeros_like(update))
    fitted = float((total * update).sum() / total.square().sum())  # such as Granite's multiplier
    return next((gain for gain in (1.0, fitted) if is_close(gain * total, update)), 0.0)


def _get_storage_key(values: Any) -> Any:
    return (values.data_ptr(), values.numel(), values.shape[-1:]) if torch.is_tensor(values) else ()


def _get_output(calls: ModuleCalls, module: str) -> Tensor:
    returned = calls[module][1]
    return returned[0] if isinstance(returned, tuple) else returned
