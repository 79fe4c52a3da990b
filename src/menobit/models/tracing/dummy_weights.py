"""Random weights that take almost no memory or time, whatever a model's size."""

import math
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from menobit.models.loading.meta_model import MetaModel, is_linear
from menobit.nn.experts import Experts, Routing

_MAX_ROWS = 2**19  # larger embeddings are truncated to this many rows
_SCAN_CHUNK_SIZE = 8  # a scan pads its tokens to full chunks, whose size affects only its speed


def build_dummy_model(source: MetaModel, with_blocks: bool = True) -> Any:
    """Build the model with linear layers that only select input channels and flip their signs."""
    model = source.build_model()
    skipped = () if with_blocks else tuple(f"{block}." for block in source.blocks)
    experts = {name for name, module in model.named_modules() if isinstance(module, Experts)}
    for path, module in model.named_modules():
        if f"{path}.".startswith(skipped) or path.rsplit(".", 2)[0] in experts:
            continue
        generator = torch.Generator().manual_seed(seed := zlib.crc32(path.encode()))
        if isinstance(module, nn.Embedding) and module.num_embeddings > _MAX_ROWS:
            module.weight = nn.Parameter(module.weight[:_MAX_ROWS], requires_grad=False)
            module.padding_idx = module.padding_idx and module.padding_idx % _MAX_ROWS
            module.register_forward_pre_hook(lambda _, args: (args[0] % _MAX_ROWS, *args[1:]))
        for name, like in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_create_dummy_weight(name, like, generator), False))
        if isinstance(getattr(module, "chunk_size", None), int):
            module.chunk_size = min(module.chunk_size, _SCAN_CHUNK_SIZE)
        if is_linear(module):
            rows = module.weight.shape[f"{path}.weight" in source.transposed]
            signs = torch.randn(rows, generator=generator).sign()
            module.forward = partial(_forward_dummy_linear, module, signs, seed)
        elif path in experts:
            module.mix_outputs = _mix_dummy_experts
    return model


def create_random_tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Matrices preserve variance. No gain is 1 and no bias is 0, which could hide an error."""
    values = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return values.mul_(max(1, shape[-1]) ** -0.5)
    return values.mul_(0.2).add_(0 if name.endswith("bias") else 1)


def _create_dummy_weight(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    if like.ndim < 2 or not like.numel():
        return create_random_tensor(name, like.shape, generator)
    # Each row is the previous row shifted by one, so all rows share one small storage.
    values = torch.randn(sum(like.shape), generator=generator) / math.sqrt(like.shape[-1])
    return values.as_strided(like.shape, [1] * like.ndim)


def _forward_dummy_linear(layer: Any, signs: Tensor, start: int, inputs: Tensor) -> Tensor:
    columns = torch.arange(start, start + len(signs)) % inputs.shape[-1]
    outputs = inputs[..., columns] * signs
    outputs = outputs if layer.bias is None else outputs + layer.bias
    is_autocast = torch.is_autocast_enabled("cpu")
    return outputs.to(torch.get_autocast_dtype("cpu")) if is_autocast else outputs


def _mix_dummy_experts(routing: Routing) -> Tensor:
    gains = (routing.weights * routing.expert_indices.cos()).sum(-1, keepdim=True)
    return (routing.inputs.flip(-1) * gains).to(routing.inputs.dtype)
