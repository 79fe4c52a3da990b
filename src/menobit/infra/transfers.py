"""Copies between the host and a GPU that synchronize as seldom as possible."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike a plain `to`, an upload does not wait for the device's earlier work."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def move_to_host[T](value: T) -> T:
    """Copy all tensors in nested lists, tuples and dicts, with one synchronization."""
    devices = {leaf.device for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.is_cuda}
    copied: T = tree_map_only(Tensor, lambda leaf: leaf.to("cpu", non_blocking=leaf.is_cuda), value)
    for device in devices:
        torch.cuda.synchronize(device)
    return copied
