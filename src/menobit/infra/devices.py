"""Parsing device names."""

from contextlib import suppress

import torch

from menobit.errors import MenobitError
from menobit.infra.process_group import SINGLE_PROCESS, ProcessGroup


def parse_device(
    device: str | torch.device | None,
    process_group: ProcessGroup = SINGLE_PROCESS,
    allow_any_type: bool = False,
) -> torch.device:
    """Return this rank's device. The default is a CUDA GPU if there is one, and otherwise the CPU.

    Calibration runs on CPU, CUDA and MPS. `allow_any_type` accepts every device that torch can use.
    """
    if allow_any_type and device is not None:
        with suppress(RuntimeError, AssertionError, TypeError, ImportError):
            return torch.empty(0, device=device).device
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = str(device or ("cuda" if available[1:] else "cpu")).lower()
    available += ["mps:0"] if torch.backends.mps.is_available() else []
    if name.startswith("mps") and process_group.size > 1:
        raise MenobitError(f"torchrun needs --device cpu or cuda, and not {name}.")
    if name == "cuda" and process_group.size > 1:
        name = f"cuda:{process_group.local_rank}"
    elif name.startswith("cuda") and process_group.local_size > 1:
        raise MenobitError(f"Each process uses its own GPU, so --device cannot be {name}.")
    if name not in available and f"{name}:0" not in available:
        raise MenobitError(f"There is no device {name!r}. Choose from: {', '.join(available)}.")
    return torch.device(name)
