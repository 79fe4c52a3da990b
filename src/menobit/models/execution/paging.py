"""Running a full forward pass with the blocks' parameters in an offload store."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from menobit.infra.offload import OffloadStore


@contextmanager
def page_parameters(module: nn.Module, store: OffloadStore) -> Iterator[None]:
    """Load the parameters from `store` only during each call. They stay empty after the exit."""
    parameters = [*module.parameters()]
    cache = store.create_cache(parameter.data for parameter in parameters)

    def page_in(*_: object) -> None:
        for parameter, values in zip(parameters, cache, strict=True):
            parameter.data = values

    def page_out(*_: object) -> None:
        for parameter in parameters:
            parameter.data = parameter.new_empty(0)

    page_out()
    with module.register_forward_pre_hook(page_in), module.register_forward_hook(page_out):
        yield
