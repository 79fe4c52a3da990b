"""Finding a module's weight matrices, and snapshotting and restoring its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from menobit.nn.convolution import extract_patches
from menobit.nn.experts import list_router_names

LayerKind = Literal["linear", "convolution", "embedding"]
ATTENTION_WEIGHT_NAMES = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass(eq=False)
class WeightMatrix:
    """A layer's weight as `[rows, columns]`, with a row per output, however it is stored."""

    name: str
    parameter: nn.Parameter
    kind: LayerKind
    layer: Any  # the module that multiplies by it, or else the embedding that indexes it
    attribute: str
    is_transposed: bool = False
    is_embedding_table: bool = False
    is_unhookable: bool = False  # in a subclass of MultiheadAttention, which hides its inputs
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)  # several, if it is tied

    @property
    def in_channels(self) -> int:
        return self.orient_weight(self.parameter).shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        rows = len(self.orient_weight(self.parameter))
        return rows, self.parameter.numel() // rows

    @property
    def has_shared_inputs(self) -> bool:
        """Whether all rows multiply the same inputs, which is false for a grouped convolution."""
        return self.kind != "embedding" and getattr(self.layer, "groups", 1) == 1

    def orient_weight(self, weight: Tensor) -> Tensor:
        """Convert between the parameter's axes and `[out_channels, in_channels, *kernel_size]`."""
        return weight.T if self.is_transposed else weight

    def read_weight(self) -> Tensor:
        return self.orient_weight(self.parameter.detach()).flatten(1).float().contiguous()

    def to_parameter_layout(self, values: Tensor) -> Tensor:
        """Convert `[rows, columns]` values to the parameter's shape, dtype and device."""
        shape = self.orient_weight(self.parameter).shape
        return self.orient_weight(values.reshape(shape)).to(self.parameter)

    @property
    def channel_axis(self) -> int:
        """The axis of the layer's input that holds the channels, as a negative index."""
        return -1 - len(self.layer.kernel_size) if self.kind == "convolution" else -1

    def accepts_input(self, inputs: Tensor) -> bool:
        width = self.in_channels * getattr(self.layer, "groups", 1)
        return inputs.ndim >= -self.channel_axis and inputs.shape[self.channel_axis] == width

    def unfold_inputs(self, inputs: Tensor) -> Tensor:
        """Return the inputs as `[tokens, columns]`. For a convolution, each row is a patch."""
        if self.kind != "convolution":
            return inputs.reshape(-1, inputs.shape[-1])
        images = inputs.reshape(-1, *inputs.shape[self.channel_axis :])
        return extract_patches(self.layer, images).reshape(-1, self.shape[1])


def find_matrices(model: nn.Module) -> dict[str, WeightMatrix]:
    """Return the matrices by parameter name. A tied matrix appears once, under its first name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    matrices: dict[nn.Parameter, WeightMatrix] = {}
    for module in model.modules():
        for attribute, kind, is_transposed in _list_weight_attributes(module):
            # `_parameters` lacks a weight that is computed from others, as by weight_norm.
            weight = module._parameters.get(attribute)
            if weight is None or not weight.is_floating_point() or not weight.numel():
                continue
            if not (is_known := weight in matrices) or matrices[weight].kind == "embedding":
                matrices[weight] = WeightMatrix(
                    names[weight], weight, kind, module, attribute, is_transposed, is_known
                )
            matrices[weight].is_embedding_table |= kind == "embedding"
    for module in model.modules():
        for attribute, weight in module.named_parameters(recurse=False):
            if weight in matrices:
                matrices[weight].owners.append((module, attribute))
        is_hookable = type(module) is nn.MultiheadAttention or hasattr(module, "taps")
        if isinstance(module, nn.MultiheadAttention) and not is_hookable:
            for weight in matrices.keys() & module.parameters():
                matrices[weight].is_unhookable = True
    return {matrix.name: matrix for matrix in matrices.values()}


def _list_weight_attributes(module: nn.Module) -> Iterator[tuple[str, LayerKind, bool]]:
    if isinstance(module, nn.Linear):
        yield "weight", "linear", False
    elif isinstance(module, nn.Conv1d | nn.Conv2d):
        yield "weight", "convolution", False
    elif isinstance(module, nn.Embedding):
        yield "weight", "embedding", False
    elif isinstance(module, nn.MultiheadAttention):
        yield from ((attribute, "linear", False) for attribute in ATTENTION_WEIGHT_NAMES)
    elif is_transposed_linear(module):
        yield "weight", "linear", True


def is_transposed_linear(module: nn.Module) -> bool:
    """Detect GPT-2's Conv1D by class name, to avoid importing transformers."""
    return type(module).__name__ in ("Conv1D", "PackedConv1D") and hasattr(module, "nf")


def find_router_layers(model: nn.Module) -> set[nn.Module]:
    """Return the MoE routers' layers. They are small, and any error can misroute a token."""
    routers = (m.get_submodule(name) for m in model.modules() for name in list_router_names(m))
    return {layer for router in routers for layer in router.modules()}


def describe_non_matrix(model: nn.Module, name: str) -> str:
    if model.get_parameter(name).squeeze().ndim < 2:
        return "a vector"
    owner = model.get_submodule(name.rpartition(".")[0])
    return f"not the plain weight of a layer that menobit knows ({type(owner).__name__})"


def overwrite_parameter(parameter: nn.Parameter, values: Tensor) -> None:
    """Write `values` to new storage, so that `snapshot_parameters` can restore the old one."""
    parameter.data = torch.empty_like(parameter).copy_(values.detach())


def copy_mapped_tensors(model: nn.Module) -> None:
    """Copy tensors out of memory-mapped files: one tensor keeps all of a file's pages resident."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.layout == torch.strided and not tensor.untyped_storage().resizable():
            tensor.data = tensor.detach().clone()


@contextmanager
def snapshot_parameters(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Yield a function that reverts every later `overwrite_parameter`. An exception calls it."""
    saved = {parameter: parameter.data for parameter in model.parameters()}

    def restore_parameters() -> None:
        for parameter, data in saved.items():
            parameter.data = data

    try:
        yield restore_parameters
    except BaseException:
        restore_parameters()
        raise


@contextmanager
def restore_modules_on_error(model: nn.Module) -> Iterator[None]:
    """On any exception, restore each module's class, attributes, parameters and hooks."""
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    names = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
    # These dictionaries are refilled in place, because hook handles refer to them.
    tables = [vars(module)[name] for module in model.modules() for name in names]
    saved_entries = [dict(table.items()) for table in tables]
    try:
        yield
    except BaseException:
        for module, module_class, attributes in modules:
            module.__dict__ = attributes
            module.__class__ = module_class
        for table, entries in zip(tables, saved_entries, strict=True):
            table.clear()
            table.update(entries)
        raise
