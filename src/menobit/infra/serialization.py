"""Serializing values that contain tensors."""

import io
from typing import Any, BinaryIO

import torch


def serialize(value: Any) -> bytes:
    """Use a buffer: pickle cannot store float8, and `torch.save` to a file hides a full disk."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def deserialize(file: BinaryIO, is_trusted: bool = False) -> Any:
    """Load a value, mapping tensors from any GPU to the current one."""

    def map_location(storage: Any, location: str) -> Any:
        if location.startswith("mps"):
            return storage.mps()
        return storage.cuda() if location.startswith("cuda") else storage

    return torch.load(file, map_location=map_location, weights_only=not is_trusted)
