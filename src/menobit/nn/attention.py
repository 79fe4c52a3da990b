"""Forward hooks for nn.MultiheadAttention, which applies its weights without calling submodules."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from menobit.nn.matrices import ATTENTION_WEIGHT_NAMES, WeightMatrix


class HookableAttention(nn.MultiheadAttention):
    """Passes each projection's input through a submodule, where a hook can read or replace it."""

    taps: nn.ModuleDict  # an nn.Identity for each of ATTENTION_WEIGHT_NAMES

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs, (fused_name, *names) = (query, key, value), ATTENTION_WEIGHT_NAMES
        if self.in_proj_weight is None:
            hooked = [self.taps[name](x) for name, x in zip(names, inputs, strict=True)]
        else:
            distinct = {x: self.taps[fused_name](x) for x in dict.fromkeys(inputs)}
            hooked = [distinct[x] for x in inputs]
        proxy: Any = _AttentionProxy(self, query)
        outputs, weights = nn.MultiheadAttention.forward(proxy, *hooked, *args, **kwargs)
        return self.out_proj(outputs), weights


class _AttentionProxy:
    """Delegates to `layer`, except that `out_proj` is the identity matrix."""

    def __init__(self, layer: nn.MultiheadAttention, query: Tensor) -> None:
        identity = torch.eye(layer.embed_dim, dtype=query.dtype, device=query.device)
        self.layer, self.out_proj = layer, SimpleNamespace(weight=identity, bias=identity[0] * 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def list_input_modules(matrix: WeightMatrix) -> list[nn.Module]:
    """Return the modules whose first argument `matrix` multiplies: several, if it is tied."""
    if matrix.kind == "embedding" or matrix.is_unhookable:
        return []
    if isinstance(layer := matrix.layer, nn.MultiheadAttention):
        return [layer.taps[matrix.attribute]] if isinstance(layer, HookableAttention) else []
    return [module for module, _ in matrix.owners if type(module) is type(layer)]


def make_attention_hookable(model: nn.Module) -> None:
    for module in list(model.modules()):
        if type(module) is nn.MultiheadAttention:
            module.__class__ = HookableAttention
            module.taps = nn.ModuleDict({name: nn.Identity() for name in ATTENTION_WEIGHT_NAMES})
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # hooks cannot quantize a nested tensor


@contextmanager
def expose_attention_inputs(model: nn.Module) -> Iterator[None]:
    """Apply `make_attention_hookable`, and revert it on exit."""
    layers = [module for module in model.modules() if type(module) is nn.MultiheadAttention]
    encoders: list[Any] = [m for m in model.modules() if getattr(m, "use_nested_tensor", False)]
    make_attention_hookable(model)
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.MultiheadAttention
            del layer.taps
        for encoder in encoders:
            encoder.use_nested_tensor = True
