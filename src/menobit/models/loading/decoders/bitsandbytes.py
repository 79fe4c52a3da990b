"""bitsandbytes checkpoints: LLM.int8() (Dettmers et al., 2022) and QLoRA's NF4 and FP4 (2023).

A 4-bit tensor is flattened, and each block of it has one scale. With double quantization those
scales are 8-bit codes, in blocks of their own. Each tensor's keys describe it, so a checkpoint may
leave any module unquantized.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.models.loading.decoders.scaling import apply_scales, pop_companion
from menobit.models.loading.lazy_tensors import LazyTensor, RowIndex
from menobit.sizes import ceil_div

_STATE_KEY = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_COMPUTE_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_INT8_LIMIT = 127


class BitsandbytesDecoder:
    transposes_conv1d = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """The stored tensors have every setting, and the config's may be stale."""

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(stored)
        for key, tensor in stored.items():
            if match := _STATE_KEY.fullmatch(key):
                try:
                    tensors[match[1]] = _decode_4_bit(tensors, match[1], tensors.pop(key))
                except (ValueError, LookupError, TypeError, ArithmeticError) as error:
                    raise MenobitError(f"{tensor.label} is damaged: {error!r}") from error
            elif (module := key.removesuffix(".SCB")) != key:
                tensors[f"{module}.weight"] = _decode_int8(tensors, module, tensors.pop(key))
        return tensors


def _decode_int8(tensors: dict[str, LazyTensor], module: str, maxima: LazyTensor) -> LazyTensor:
    codes = pop_companion(tensors, f"{module}.weight", maxima)
    layout = tensors.pop(f"{module}.weight_format", None)
    if codes.dtype != torch.int8 or (layout and layout.read_rows().any()):
        raise MenobitError(f"{codes.label} has int8 scales, but is not row-major int8.")
    scales = LazyTensor(
        maxima.label, maxima.shape, torch.float32, lambda r: maxima.read_rows(r) / _INT8_LIMIT
    )
    return apply_scales(codes, scales, ())


def _decode_4_bit(tensors: dict[str, LazyTensor], key: str, state: LazyTensor) -> LazyTensor:
    def pop_part(name: str, length: int) -> LazyTensor:
        (part := pop_companion(tensors, f"{key}.{name}", state)).check_shape((length,))
        return part

    settings = json.loads(state.read_rows().numpy().tobytes())
    shape, block_size = tuple(map(int, settings["shape"])), int(settings["blocksize"])
    dtype, packed = _COMPUTE_DTYPES[settings["dtype"]], pop_companion(tensors, key, state)
    if packed.nbytes != ceil_div(element_count := prod(shape), 2):
        raise MenobitError(f"{packed.label} has {packed.nbytes:,} bytes for 4-bit shape {shape}.")
    levels, row_length = pop_part("quant_map", 16), prod(shape[1:])
    maxima = pop_part("absmax", block_count := ceil_div(element_count, block_size))
    read_maxima = maxima.read_rows
    if "nested_blocksize" in settings:
        nested_size, offset = int(settings["nested_blocksize"]), float(settings["nested_offset"])
        nested_maxima = pop_part("nested_absmax", ceil_div(block_count, nested_size))
        parts = maxima, pop_part("nested_quant_map", 256), nested_maxima, nested_size, offset
        read_maxima = partial(_read_nested_maxima, *parts)
    else:
        maxima.check_float()

    def read_rows(rows: RowIndex) -> Tensor:
        # `bnb_4bit_quant_storage` only relabels the bytes, so that FSDP can shard them.
        data, scales = packed.read_rows().flatten().view(torch.uint8), read_maxima().float()
        if has_whole_blocks := row_length % block_size == 0:
            data, scales = (t.view(shape[0], -1)[rows].flatten() for t in (data, scales))
        table, byte_values = levels.read_rows().float(), torch.arange(256)
        pairs = torch.stack([table[byte_values >> 4], table[byte_values & 15]], dim=1)
        data = torch.nn.functional.pad(data, (0, len(scales) * block_size // 2 - len(data)))
        values = torch.nn.functional.embedding(data.int(), pairs).view(-1, block_size)
        values = values.mul_(scales[:, None]).flatten()[:element_count].view(-1, *shape[1:])
        # bitsandbytes rounds to `dtype`, so that is the model that an adapter was trained on.
        return (values if has_whole_blocks else values[rows]).to(dtype)

    return LazyTensor(packed.label, shape, dtype, read_rows)


def _read_nested_maxima(
    codes: LazyTensor, levels: LazyTensor, maxima: LazyTensor, block_size: int, offset: float
) -> Tensor:
    scales = maxima.read_rows()[torch.arange(codes.shape[0]) // block_size]
    return levels.read_rows()[codes.read_rows().int()] * scales + offset
