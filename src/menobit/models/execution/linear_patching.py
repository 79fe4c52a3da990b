"""Temporarily running a `BlockwiseModel`'s linear layers on another matmul kernel."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from menobit.models.execution.blockwise_model import BlockwiseModel
from menobit.models.loading.meta_model import is_linear
from menobit.nn.hooks import patch_forward


@contextmanager
def patch_linear_layers(
    model: BlockwiseModel,
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    is_suitable: Callable[[Tensor, Tensor], bool],
) -> Iterator[None]:
    """Use `linear` for the matrices and the head wherever `is_suitable(inputs, weight)`."""

    def forward(module: Any, fallback: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if inputs.numel() and is_suitable(inputs, weight := module.weight):
            return linear(inputs, weight, module.bias)
        return fallback(inputs)

    with ExitStack() as stack:
        for module in [*map(model.get_module, model.matrices), *filter(is_linear, [model.head])]:
            stack.enter_context(patch_forward(module, partial(forward, module, module.forward)))
        yield
