"""Many forward passes of any module, all suspended before the same layer group.

Each pass is a greenlet. A group's weights can be replaced while every pass waits for it, so the
whole model is calibrated sequentially at the cost of running it once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import call
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from menobit.calibration.in_memory.batches import Batch
from menobit.calibration.in_memory.tracing import TracedGroup
from menobit.nn.experts import Experts

# Every C++ error in torch walks 64 stack frames, even if it is caught. Beyond a resumed greenlet's
# first frame lie stale ones, and that walk would crash there. So each pass starts this deep.
_GUARD_DEPTH = 32


class SuspendedForward(greenlet):
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(partial(_run_and_discard, model, batch))
        self.batch = batch
        self.residual: Tensor | None = None  # at the latest `residual_source`
        self._target_index = self._index = -1
        self._inputs: Any = None

    def advance_to(self, index: int) -> Any:
        """Return that group's input, or `Routing` for experts. It is None if the pass skips it."""
        self._target_index = index
        if self._index < index and not self.dead:
            self._inputs = None
            self.switch()
        return self._inputs if self._index == index else None

    def suspend_at(self, index: int, inputs: object) -> None:
        if index >= self._target_index:
            self._index, self._inputs = index, inputs
            assert self.parent is not None
            self.parent.switch()


@contextmanager
def start_suspended_forwards(
    model: nn.Module, groups: list[TracedGroup], batches: list[Batch], stream_count: int
) -> Iterator[list[list[SuspendedForward]]]:
    """Return a pass for each batch in each stream. None runs until it is advanced."""

    def suspend(group: TracedGroup, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not isinstance(current := getcurrent(), SuspendedForward):
            return
        if isinstance(module, Experts):
            current.suspend_at(group.index, module.get_routing(*args, **kwargs))
        # An input of the wrong shape continues, so that the layer itself reports it.
        elif args and torch.is_tensor(args[0]) and group.matrices[0].accepts_input(args[0]):
            current.suspend_at(group.index, args[0])

    def record_residual(is_output: bool, _: nn.Module, args: Any, output: Tensor) -> None:
        if isinstance(current := getcurrent(), SuspendedForward):
            current.residual = output if is_output else args[0]

    streams = [[SuspendedForward(model, batch) for batch in batches] for _ in range(stream_count)]
    with ExitStack() as stack:
        for group in groups:
            for module in group.hook_modules if group.runs_once else ():
                hook = partial(suspend, group)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if group.residual_source:
                norm, is_output = group.residual_source
                stack.enter_context(norm.register_forward_hook(partial(record_residual, is_output)))
        for forward in (forward for stream in streams for forward in stream):
            stack.callback(forward.throw)
        yield streams


def _run_and_discard(model: nn.Module, batch: Batch, depth: int = _GUARD_DEPTH) -> None:
    if depth:
        call(_run_and_discard, model, batch, depth - 1)  # unlike a direct call, it adds C frames
    else:
        batch.run_forward(model)
