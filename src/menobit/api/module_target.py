"""The target, budget and candidate formats of a module, with or without calibration data."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from menobit.algorithms.activations import ActivationQuantizer
from menobit.algorithms.method import MethodConfig, check_finite
from menobit.api.module_formats import get_embeddings_and_head
from menobit.calibration.in_memory.target import ModuleTarget
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.nn.matrices import WeightMatrix
from menobit.targets.settings import Settings


def create_module_target(
    model: nn.Module,
    layers: dict[str, WeightMatrix],
    method: MethodConfig,
    activations: ActivationQuantizer | None,
    settings: Settings,
    smooths_inputs: bool = False,
) -> ModuleTarget:
    """`layers` are the matrices to quantize. Every other parameter keeps its bytes."""
    parameters = dict(model.named_parameters())
    return ModuleTarget(
        layers=layers,
        outer_names={matrix.name for matrix in get_embeddings_and_head(model, layers)},
        method=method,
        activations=activations,
        smooths_inputs=smooths_inputs,
        settings=settings,
        fixed_bytes=sum(p.nbytes for name, p in parameters.items() if name not in layers),
        dtypes={name: parameter.dtype for name, parameter in parameters.items()},
    )


def compute_budget(model: nn.Module, bits: float | None, size: int | None) -> int | None:
    """Return the bytes that `bits` per parameter or `size` allows, or None without either."""
    if bits is None:
        return size
    return math.floor(bits * sum(map(Tensor.numel, model.parameters())) / 8)


def select_representable(formats: list[Format], weight: Tensor, name: str) -> list[Format]:
    """Return those of `formats` whose range holds `weight`, of which there must be one."""
    absmax = check_finite(weight, name)
    if not (selected := [format for format in formats if format.can_represent(absmax)]):
        raise MenobitError(f"No format that suits the method holds {name}: {absmax=:.3g}.")
    return selected


def compute_minimum_sizes(
    target: ModuleTarget, candidates: Mapping[str, list[Format]], budget: int | None
) -> dict[str, int]:
    """Return each matrix's bytes in its smallest format, and refuse a `budget` below the total."""
    sizes = {n: min(target.get_tensor_bytes(n, f) for f in candidates[n]) for n in candidates}
    if budget is not None and budget < (minimum := target.fixed_bytes + sum(sizes.values())):
        raise MenobitError(f"{budget:,} bytes is too small. The smallest possible is {minimum:,}.")
    return sizes
