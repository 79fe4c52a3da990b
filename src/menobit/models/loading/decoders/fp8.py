"""Checkpoints whose weights are FP8, with a scale for each tensor, row or block."""

from collections.abc import Mapping
from typing import Any

import torch

from menobit.models.loading.decoders.scaling import apply_scales, parse_block_shapes
from menobit.models.loading.lazy_tensors import LazyTensor, create_quantized_error

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Fp8Decoder:
    transposes_conv1d = False

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._block_shapes = parse_block_shapes([settings.get("weight_block_size")])

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(stored)
        for key, codes in stored.items():
            module = key.removesuffix(".weight")
            scale_keys = [f"{key}_scale_inv", f"{key}_scale"]
            if codes.dtype in FP8_DTYPES:
                scale_keys += [f"{module}.scale", f"{module}.qscale_weight"]
            if not (scales := [tensors.pop(name) for name in scale_keys if name in tensors]):
                continue
            if codes.dtype not in FP8_DTYPES or scales[1:] or f"{key}_g_idx" in stored:
                subject = f"{codes.label} has scales but is not plain FP8, so it"
                raise create_quantized_error(subject)
            tensors[key] = apply_scales(codes, scales[0], self._block_shapes)
        return tensors
