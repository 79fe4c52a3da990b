"""Finding any module's layer groups and residual connections, by running it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from menobit.algorithms.overflow import check_finite_activations
from menobit.algorithms.transforms import InputStatistics
from menobit.calibration.in_memory.batches import Batch
from menobit.nn.attention import list_input_modules
from menobit.nn.experts import Experts
from menobit.nn.matrices import WeightMatrix

_RESIDUAL_TOLERANCE = 1e-3  # of the branch output's norm


@dataclass(eq=False)
class TracedGroup:
    """Matrices that are called one after another on one activation, or else some `Experts`."""

    matrices: list[WeightMatrix]
    hook_modules: list[nn.Module]  # whose first argument is that activation
    first_batch: Batch  # that reaches the group
    input_size: int  # the activation's element count in that batch
    preceding_norms: list[str]  # called since the previous group
    index: int = 0  # in execution order
    # Whether it runs once in a pass, in order. If not, its inputs can only be sampled beforehand.
    runs_once: bool = True
    # (norm, is_output): the group's output is added to that norm's output, or else to its input.
    residual_source: tuple[nn.Module, bool] | None = None


def get_input_rows(matrix: WeightMatrix, inputs: Tensor, batch: Batch) -> Tensor:
    """Return `[tokens, columns]`, without padding."""
    return matrix.unfold_inputs(batch.remove_padding(inputs) if matrix.kind == "linear" else inputs)


@contextmanager
def capture_inputs(hooks: Iterable[tuple[nn.Module, Callable[[Tensor], None]]]) -> Iterator[None]:
    """Pass each module's first argument to its hook."""

    def call(hook: Callable[[Tensor], None], _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            hook(args[0])

    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_pre_hook(partial(call, hook)))
        yield


def trace_groups(
    model: nn.Module,
    matrices: Iterable[WeightMatrix],
    batches: list[Batch],
    head: str | None,
    runs_all_batches: bool,
) -> list[TracedGroup]:
    """Return the groups in execution order. A matrix that no batch reaches is in none.

    Unless it `runs_all_batches`, it skips to the last one as soon as every layer has been called.
    """
    mixtures = [module for module in model.modules() if isinstance(module, Experts)]
    in_experts = {layer for experts in mixtures for layer in experts.modules()}
    modules: dict[Any, list[nn.Module]] = {experts: [experts] for experts in mixtures}
    dense = (matrix for matrix in matrices if matrix.layer not in in_experts)
    modules |= {matrix: found for matrix in dense if (found := list_input_modules(matrix))}
    groups: dict[Any, TracedGroup] = {}
    called, norms, previous = set[Any](), list[str](), list[Any]([None, None])

    def can_share(layer: Any) -> bool:
        is_linear = isinstance(layer, WeightMatrix) and layer.kind == "linear"
        return is_linear and not layer.is_embedding_table and layer.name != head

    def record_call(layer: Any, inputs: Tensor) -> None:
        if layer in called:
            groups[layer].runs_once = False
        elif layer not in groups:
            if inputs is previous[1] and can_share(layer) and can_share(previous[0]):
                groups[layer] = groups[previous[0]]
            else:
                groups[layer] = TracedGroup([], modules[layer], batch, inputs.numel(), norms[::-1])
                groups[layer].runs_once = batch is batches[0]
            groups[layer].matrices += [layer] if isinstance(layer, WeightMatrix) else []
            norms.clear()
            previous[:] = layer, inputs
        called.add(layer)

    hooks: list[tuple[nn.Module, Callable[[Tensor], None]]] = [
        (module, partial(record_call, layer)) for layer in modules for module in modules[layer]
    ]
    for name, norm in _find_norms(model).items():
        hooks.append((norm, partial(lambda name, _: norms.append(name), name)))
    with capture_inputs(hooks):
        for batch in batches:
            if runs_all_batches or len(groups) < len(modules) or batch is batches[-1]:
                called.clear()
                batch.run_forward(model)
    ordered: list[TracedGroup] = []
    for group in dict.fromkeys(groups.values()):
        # A matrix that runs again may then read something other than its siblings do.
        singles = (replace(group, matrices=[m], hook_modules=modules[m]) for m in group.matrices)
        ordered += [group] if group.runs_once else singles
    return [replace(group, index=index) for index, group in enumerate(ordered)]


def find_residual_sources(model: nn.Module, groups: list[TracedGroup], batch: Batch) -> None:
    """Set `residual_source` where a norm's input is a layer's output plus an earlier norm's input
    (pre-norm) or output (post-norm).
    """
    pending: list[tuple[TracedGroup, Tensor]] = []
    latest: dict[tuple[int, int], tuple[nn.Module, Tensor, Tensor]] = {}  # by size and width

    def record_layer(group: TracedGroup, _: nn.Module, __: object, output: object) -> None:
        pending[:] = [(group, output.clone())] if isinstance(output, Tensor) else []

    def record_norm(norm: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if not (args and isinstance(state := args[0], Tensor) and isinstance(output, Tensor)):
            return
        key = state.numel(), state.shape[-1]
        if pending and key in latest and pending[0][1].numel() == state.numel() == output.numel():
            (group, branch), (source, *residuals) = pending[0], latest[key]
            for is_output, residual in zip((False, True), residuals, strict=True):
                error = residual.flatten() + branch.flatten() - state.flatten()
                if error.float().norm() < _RESIDUAL_TOLERANCE * branch.float().norm():
                    group.residual_source = source, is_output
        pending.clear()
        if output.shape == state.shape:
            latest[key] = norm, state.clone(), output.clone()

    with ExitStack() as hooks:
        for group in groups:
            if group.runs_once and [m.kind for m in group.matrices] == ["linear"]:
                layer = group.matrices[0].layer
                hooks.enter_context(layer.register_forward_hook(partial(record_layer, group)))
        for norm in _find_norms(model).values():
            hooks.enter_context(norm.register_forward_hook(record_norm))
        batch.run_forward(model)


def summarize_inputs(
    model: nn.Module, matrices: list[WeightMatrix], batches: list[Batch], *sample_size: int
) -> dict[WeightMatrix, InputStatistics]:
    """Return statistics and a sample of what these matrices read in the float model."""
    summaries: dict[WeightMatrix, InputStatistics] = {}

    def record(matrix: WeightMatrix, inputs: Tensor) -> None:
        if len(rows := get_input_rows(matrix, inputs, batch)):
            check_finite_activations(rows, matrix.name)
            summaries.setdefault(matrix, InputStatistics(*sample_size)).add_batch(rows)

    with capture_inputs((m, partial(record, x)) for x in matrices for m in list_input_modules(x)):
        for batch in batches if matrices else ():
            batch.run_forward(model)
    return summaries


def _find_norms(model: nn.Module) -> Mapping[str, nn.Module]:
    def is_norm(module: nn.Module) -> bool:
        has_gains = getattr(module._parameters.get("weight"), "ndim", 0) == 1
        return has_gains or type(module).__name__.endswith("Norm")

    return {name: module for name, module in model.named_modules() if is_norm(module)}
