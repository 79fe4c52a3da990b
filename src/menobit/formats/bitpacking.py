"""Contiguous packing of codes of 1 to 8 bits, least significant bit first."""

import torch
from torch import Tensor

from menobit.sizes import ceil_div

_WORD_CHUNK_SIZE = 1 << 16  # a chunk of this size fits in the CPU cache


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    codes = codes.flatten()
    if bits == 8:
        return codes
    words = _pad_to_multiple(codes, 8).view(torch.int64)
    packed = codes.new_empty(len(words), bits)
    for start in range(0, len(words), _WORD_CHUNK_SIZE):
        chunk = words[start : start + _WORD_CHUNK_SIZE]
        for shift, mask in _compute_merge_steps(bits):
            lower = chunk & mask
            chunk = (chunk ^ lower).bitwise_right_shift_(shift).bitwise_or_(lower)
        packed[start : start + len(chunk)] = chunk.view(torch.uint8).view(-1, 8)[:, :bits]
    return packed.flatten()[: ceil_div(len(codes) * bits, 8)]


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    if bits == 8:
        return packed
    groups = _pad_to_multiple(packed, bits).view(-1, bits)
    words = torch.nn.functional.pad(groups, (0, 8 - bits)).view(torch.int64)
    for shift, mask in reversed(_compute_merge_steps(bits)):
        lower = words & mask
        words = (words ^ lower).bitwise_left_shift_(shift).bitwise_or_(lower)
    return words.view(torch.uint8).flatten()[:count]


def _compute_merge_steps(bits: int) -> list[tuple[int, int]]:
    """For each pairwise merge of a 64-bit word's fields: the upper shift and the lower mask."""
    return [
        (width - used_bits, sum((2**used_bits - 1) << start for start in range(0, 64, 2 * width)))
        for width, used_bits in ((8, bits), (16, 2 * bits), (32, 4 * bits))
    ]


def _pad_to_multiple(values: Tensor, multiple: int) -> Tensor:
    padding = -len(values) % multiple
    return torch.nn.functional.pad(values, (0, padding)) if padding else values
