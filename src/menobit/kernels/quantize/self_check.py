"""A Triton kernel's check on first use, which selects a fallback if it fails."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

_logger = logging.getLogger(__name__)
_MIN_MATCHING_FRACTION = 0.75


def have_matching_rows(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether most rows agree in every pair of tensors, each `[rows, ...]`.

    A rounding difference can change one code, and with it every later code of that row.
    """
    matches = [
        torch.isclose(a.float(), b.float(), rtol=1e-3, atol=1e-5).reshape(len(b), -1).all(1)
        for a, b in zip(actual, expected, strict=True)
    ]
    return bool(torch.stack(matches).all(0).float().mean() >= _MIN_MATCHING_FRACTION)


@dataclass(frozen=True)
class CheckedKernel[Function: Callable[..., object]]:
    """A function that launches Triton kernels, and a reference with the same signature.

    `run_trial(function, device, *specialization)` runs either one on a small problem from a seeded
    `torch.Generator`, and returns the outputs for `is_close(actual, expected)`. `load_kernel`
    imports the function, so that a missing Triton also fails the check.
    """

    name: str
    load_kernel: Callable[[], Function]
    reference: Function
    run_trial: Callable[..., Sequence[Tensor]]
    is_close: Callable[[Sequence[Tensor], Sequence[Tensor]], bool] = have_matching_rows
    fallback: Function | None = None  # by default, the reference
    _selected: dict[Hashable, Function] = field(default_factory=dict, init=False)

    def select_function(self, device: torch.device, *specialization: Hashable) -> Function:
        """Return the kernel if it passes its check. Only the first call synchronizes."""
        if (key := (device, *specialization)) not in self._selected:
            self._selected[key] = self._check_kernel(device, *specialization)
        return self._selected[key]

    def _check_kernel(self, device: torch.device, *specialization: Hashable) -> Function:
        expected = self.run_trial(self.reference, device, *specialization)
        try:
            kernel = self.load_kernel()
            if self.is_close(self.run_trial(kernel, device, *specialization), expected):
                return kernel
            reason = "its result differs from the reference"
        except Exception as error:  # Triton's import, compiler and driver errors share no base
            reason = f"{type(error).__name__}: {error}"
        message = "The %s kernel failed its check on %s, so slower code runs instead: %s"
        _logger.warning(message, self.name, device, reason)
        return self.fallback or self.reference
