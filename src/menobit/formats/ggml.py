"""Packing into ggml's block structs (`block_q4_K` and others), which GGUF files store."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from menobit.formats.lattice import Lattice
from menobit.formats.quantized import QuantizedMatrix

type Bytes = NDArray[Any]  # uint8, which NumPy's stubs lose in arithmetic


def pack_blocks(matrix: QuantizedMatrix) -> Bytes:
    """Return the tensor's data as GGUF stores it, `[rows, bytes per row]`."""
    codebook = matrix.format.codebook
    if codebook is None:
        return matrix.codes.contiguous().view(torch.uint8).numpy()
    if isinstance(codebook, Lattice):
        fields = _pack_lattice_fields(matrix, codebook)
    else:
        fields = _pack_scalar_fields(matrix)
    return np.concatenate(fields, axis=1).reshape(len(matrix.codes), -1)


def _pack_scalar_fields(matrix: QuantizedMatrix) -> list[Bytes]:
    """Return the struct's fields in order, each `[blocks, bytes]`."""
    offsets = matrix.offsets
    if matrix.format.sub_scales and offsets is not None:
        offsets = -offsets  # K-quants subtract their offset, and the other types add it
    tensors = matrix.codes, matrix.scales, offsets, matrix.sub_scales, matrix.sub_offsets
    codes, scale, offset, sub_scales, sub_offsets = (_to_blocks(t, matrix) for t in tensors)
    match matrix.format.name:
        case "q4_0" | "q4_1" | "iq4_nl":
            return [scale, offset, _pack_plane(codes, 0, 4, 16)]
        case "q5_0" | "q5_1":
            high_bits = np.packbits(codes >> 4, axis=1, bitorder="little")
            return [scale, offset, high_bits, _pack_plane(codes, 0, 4, 16)]
        case "q8_0":
            return [scale, codes - np.uint8(127)]
        case "iq4_xs":
            biased = sub_scales + np.uint8(32)
            header = [scale, _pack_plane(biased, 4, 2, 1), _pack_plane(biased, 0, 4, 1)]
            return [*header, _pack_plane(codes, 0, 4, 16)]
        case "q2_k":
            return [sub_scales | sub_offsets << 4, _pack_plane(codes, 0, 2, 32), scale, offset]
        case "q3_k":
            biased = sub_scales + np.uint8(32)
            planes = [_pack_plane(codes, 2, 1, 32), _pack_plane(codes, 0, 2, 32)]
            return [*planes, _pack_plane(biased, 0, 4, 8), _pack_plane(biased, 4, 2, 4), scale]
        case "q4_k" | "q5_k" as name:
            # Eight 6-bit scales and offsets take 12 bytes: the top two bits of the last four are
            # stored in the bytes of the first four.
            first = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (sub_scales, sub_offsets)]
            last = sub_scales[:, 4:] & 15 | sub_offsets[:, 4:] << 4
            high_plane = [_pack_plane(codes, 4, 1, 32)] if name == "q5_k" else []
            return [scale, offset, *first, last, *high_plane, _pack_plane(codes, 0, 4, 32)]
        case "q6_k":
            return [_pack_plane(codes, 0, 4, 64), _pack_plane(codes, 4, 2, 32), sub_scales, scale]
    raise ValueError(f"{matrix.format.name} is not a GGUF type.")


def _pack_lattice_fields(matrix: QuantizedMatrix, lattice: Lattice) -> list[Bytes]:
    scale = _to_blocks(matrix.scales, matrix)
    sub_scales = _to_blocks(matrix.sub_scales, matrix) >> 1  # the odd number 2k + 1 is stored as k
    points, signs = (t.numpy().reshape(len(scale), -1) for t in lattice.split_vectors(matrix.codes))
    low, high, sign_bytes = (part.astype(np.uint8) for part in (points, points >> 8, signs))
    match matrix.format.name:
        case "iq2_xxs":
            words = [part.reshape(-1, 4) for part in (low, _pack_sign_words(signs, sub_scales))]
            return [scale, np.concatenate(words, axis=1).reshape(len(scale), -1)]
        case "iq2_xs":
            vectors = (points | signs << 9).astype("<u2").view(np.uint8)
            return [scale, vectors, _pack_plane(sub_scales, 0, 4, 1)]
        case "iq2_s":
            high_bits = _pack_plane(high, 0, 2, 1)
            return [scale, low, sign_bytes, high_bits, _pack_plane(sub_scales, 0, 4, 1)]
        case "iq3_xxs":
            return [scale, low, _pack_sign_words(signs, sub_scales)]
        case "iq3_s":
            high_bits = _pack_plane(high, 0, 1, 1)
            return [scale, low, high_bits, sign_bytes, _pack_plane(sub_scales, 0, 4, 1)]
    raise ValueError(f"{matrix.format.name} is not a GGUF type.")


def _to_blocks(field: Tensor | None, matrix: QuantizedMatrix) -> Bytes:
    """View a field of `matrix` as `[blocks, bytes]`. An absent field has zero bytes."""
    block_count = matrix.codes.numel() // matrix.format.superblock_size
    if field is None:
        return np.empty((block_count, 0), np.uint8)
    return field.contiguous().view(torch.uint8).numpy().reshape(block_count, -1)


def _pack_plane(values: Bytes, shift: int, width: int, stride: int) -> Bytes:
    """Pack `width` bits of each value from bit `shift` up. One byte's values are `stride` apart."""
    fields = (values >> shift & (1 << width) - 1).reshape(len(values), -1, 8 // width, stride)
    packed = fields[:, :, 0].copy()
    for index in range(1, 8 // width):
        packed |= fields[:, :, index] << index * width
    return packed.reshape(len(values), -1)


def _pack_sign_words(signs: Bytes, sub_scales: Bytes) -> Bytes:
    """Pack one uint32 per group: seven sign bits for each of four vectors, then the sub-scale."""
    shifted = signs.reshape(len(signs), -1, 4) << np.arange(0, 28, 7)
    return (shifted.sum(2) | sub_scales.astype(np.int64) << 28).astype("<u4").view(np.uint8)
