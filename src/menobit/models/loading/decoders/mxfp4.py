"""gpt-oss's experts: E2M1 codes with an E8M0 scale for each 32 inputs (OCP's MXFP4)."""

from collections.abc import Mapping
from typing import Any

import torch

from menobit.errors import MenobitError
from menobit.models.loading.decoders.scaling import apply_scales, decode_e2m1, pop_companion
from menobit.models.loading.lazy_tensors import LazyTensor

_GROUP_SIZE = 32


class Mxfp4Decoder:
    transposes_conv1d = False

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """The format has no settings."""

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(stored)
        for key, blocks in stored.items():
            if (name := key.removesuffix("_blocks")) != key:
                del tensors[key]
                scales = pop_companion(tensors, f"{name}_scales", blocks)
                tensors[name] = _decode_experts(blocks, scales)
        return tensors


def _decode_experts(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Turn `[experts, outputs, groups, 16]` bytes into `[experts, inputs, outputs]` weights."""
    if blocks.dtype != torch.uint8 or blocks.shape[3:] != (_GROUP_SIZE // 2,):
        raise MenobitError(f"{blocks.label}, {blocks.dtype} of shape {blocks.shape}, is not MXFP4.")
    scales.check_shape(blocks.shape[:-1])
    expert_count, output_count, group_count = scales.shape
    shape = expert_count, output_count, group_count * _GROUP_SIZE
    codes = LazyTensor(
        blocks.label, shape, torch.float32, lambda r: decode_e2m1(blocks.read_rows(r).flatten(-2))
    )
    weights = apply_scales(codes, scales, [(1, _GROUP_SIZE)])
    shape = expert_count, shape[2], output_count
    return LazyTensor(blocks.label, shape, torch.float32, lambda r: weights.read_rows(r).mT)
