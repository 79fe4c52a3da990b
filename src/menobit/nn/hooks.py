"""Replacing a module's `forward`, recording its calls, and locating and setting its tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


@contextmanager
def patch_forward(
    module: nn.Module, forward: Callable[..., Any], method: str = "forward"
) -> Iterator[None]:
    previous_forward = vars(module).get(method)
    setattr(module, method, forward)
    try:
        yield
    finally:
        delattr(module, method)
        if previous_forward:
            setattr(module, method, previous_forward)


type ModuleCalls = dict[str, tuple[Any, Any]]


@contextmanager
def record_calls(modules: dict[str, nn.Module]) -> Iterator[ModuleCalls]:
    """Record the first argument and the output of each module's first call, in finishing order."""
    calls: ModuleCalls = {}

    def record_call(name: str, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        calls.setdefault(name, (args[0] if args else None, output))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        yield calls


def get_tensor_owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the submodule and attribute that hold the parameter or buffer `name`."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def set_tied_tensors(model: nn.Module, names: Iterable[str], values: Tensor) -> None:
    """Set each of `names` to the buffer `values`, or to one frozen parameter that holds them."""
    parameter = nn.Parameter(values, requires_grad=False)
    for name in names:
        module, attribute = get_tensor_owner(model, name)
        setattr(module, attribute, values if attribute in module._buffers else parameter)
