"""A module's quantizable matrices, and the formats that the user's arguments give them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from menobit.algorithms.method import MethodConfig, check_representable
from menobit.calibration.in_memory.structure import get_head_module
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.names import get_embedding_format, parse_model_format
from menobit.infra.precision import use_default_torch_modes
from menobit.nn.experts import split_experts
from menobit.nn.matrices import (
    WeightMatrix,
    find_matrices,
    find_router_layers,
    restore_modules_on_error,
)
from menobit.nn.packed_layers import PackedLayer
from menobit.patterns import match_names

type Overrides = Mapping[str, str | Format | None]


def get_quantizable_matrices(model: nn.Module) -> dict[str, WeightMatrix]:
    _check_float_model(model)
    if not (matrices := find_matrices(model)):
        raise MenobitError("The model has no linear, convolution, embedding or attention layer.")
    return matrices


@contextmanager
def use_split_experts(model: nn.Module) -> Iterator[dict[str, WeightMatrix]]:
    """Split fused experts and return the matrices. Any error restores the model's modules."""
    _check_float_model(model)
    with restore_modules_on_error(model):
        with use_default_torch_modes(torch.device("cpu")):
            split_experts(model)
        yield get_quantizable_matrices(model)


def _check_float_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise MenobitError(
            f"`model` is a {type(model).__name__}, and not a torch.nn.Module. For a tensor, use "
            "menobit.quantize_tensor. For a name or a directory, use menobit.plan and menobit.run."
        )
    if any(isinstance(m, PackedLayer) or hasattr(m, "fake_quantizer") for m in model.modules()):
        raise MenobitError("The model is quantized, or prepared for training, already.")
    if isinstance(model, torch.jit.ScriptModule):
        raise MenobitError("A TorchScript module cannot be changed. Quantize the original.")
    if getattr(model, "hf_quantizer", None):
        raise MenobitError("The model is already quantized. Start from its 16- or 32-bit original.")
    if any(p.is_meta or nn.parameter.is_lazy(p) for p in model.parameters()):
        raise MenobitError("Some of the model's weights are not in memory: load or run it first.")


def get_embeddings_and_head(
    model: nn.Module, matrices: dict[str, WeightMatrix]
) -> set[WeightMatrix]:
    head = get_head_module(model)
    return {m for m in matrices.values() if m.is_embedding_table or m.layer is head}


def resolve_formats(
    model: nn.Module,
    matrices: dict[str, WeightMatrix],
    format: str | Format | None,
    overrides: Overrides | None,
    quantizes_activations: bool,
) -> dict[WeightMatrix, Format | None]:
    """None leaves a matrix unquantized. A budget decides the formats of those that are absent."""
    formats: dict[WeightMatrix, Format | None] = {}
    if format is not None:
        parsed = parse_model_format(format, quantizes_activations)
        outer, outer_format = get_embeddings_and_head(model, matrices), get_embedding_format(parsed)
        formats = {m: outer_format if m in outer else parsed for m in matrices.values()}
    routers = find_router_layers(model)
    formats |= {matrix: None for matrix in matrices.values() if matrix.layer in routers}
    by_parameter = {matrix.parameter: matrix for matrix in matrices.values()}
    parameters = model.named_parameters(remove_duplicate=False)
    aliases = {name: by_parameter[value] for name, value in parameters if value in by_parameter}
    for pattern, name in (overrides or {}).items():
        override = None if name is None else parse_model_format(name, quantizes_activations)
        formats |= {aliases[alias]: override for alias in match_names(pattern, aliases)}
    return formats


def check_formats(formats: Mapping[WeightMatrix, Format | None], method: MethodConfig) -> None:
    for matrix, format in formats.items():
        if format:
            method.check_format(format, matrix.shape, matrix.name)
            check_representable(matrix.parameter, format, matrix.name)
