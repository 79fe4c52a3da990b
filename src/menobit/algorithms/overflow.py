"""Detecting activations that are not finite."""

from collections.abc import Mapping

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.infra.transfers import move_to_host


def check_finite_activations(values: Tensor, name: str) -> None:
    check_all_finite({name: values})


def check_all_finite(tensors: Mapping[str, Tensor]) -> None:
    """Name the first tensor that overflows. One synchronization checks them all."""
    sums = move_to_host({name: values.sum(dtype=torch.float32) for name, values in tensors.items()})
    for name, total in sums.items():
        if not total.isfinite():
            dtype = tensors[name].dtype
            raise MenobitError(f"The original's activations overflow at {name}: dtype={dtype}.")
