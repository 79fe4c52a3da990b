"""A module's parameters in the engine's conventions, and temporary changes to them."""

from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from menobit.nn.matrices import find_matrices, overwrite_parameter


class ModuleWeights(UserDict[str, Tensor]):
    """Reads and writes parameters as float32 on `device`, and matrices as `[rows, columns]`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.data, self._device = dict(model.named_parameters()), device
        self._matrices = find_matrices(model)

    def __getitem__(self, name: str) -> Tensor:
        matrix = self._matrices.get(name)
        values = matrix.read_weight() if matrix else self.data[name].detach().float()
        return values.to(self._device)

    def __setitem__(self, name: str, values: Tensor) -> None:
        matrix, parameter = self._matrices.get(name), self.data[name]
        assert isinstance(parameter, nn.Parameter)
        overwrite_parameter(parameter, matrix.to_parameter_layout(values) if matrix else values)


@contextmanager
def swap_parameters(values: Mapping[Any, Tensor]) -> Iterator[None]:
    """Give each parameter that is a key of `values` other data."""
    saved = {parameter: parameter.data for parameter in values}
    try:
        for parameter, data in values.items():
            parameter.data = data
        yield
    finally:
        for parameter, data in saved.items():
            parameter.data = data


@contextmanager
def require_gradients(parameters: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack, torch.enable_grad():
        for parameter in parameters:
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_()
        yield
