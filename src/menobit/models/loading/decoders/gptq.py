"""The packed integers of AutoGPTQ, GPTQModel and AutoAWQ: `qweight`, `qzeros` and `scales`.

All three store `[inputs, outputs]`. GPTQ packs `qweight` along the inputs, and AWQ along the
outputs, in an interleaved order.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from menobit.errors import MenobitError
from menobit.models.loading.decoders.scaling import apply_scales, pop_companion, unpack_rows
from menobit.models.loading.lazy_tensors import LazyTensor, transpose_matrix
from menobit.sizes import WORD_BITS

_AWQ_NIBBLE_INDICES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is stored


class _PackedIntegerDecoder(ABC):
    transposes_conv1d = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        overrides = [entry for entry in (settings.get("dynamic") or {}).values() if entry]
        sizes = (int(entry.get("group_size", 128)) for entry in (settings, *overrides))
        self._block_shapes = {(1, size) for size in sizes if size > 0}

    def decode_tensors(self, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = dict(stored)
        for key, packed in stored.items():
            if (module := key.removesuffix(".qweight")) != key:
                del tensors[key]
                tensors[f"{module}.weight"] = self._decode_module(tensors, module, packed)
        for key in [key for key in tensors if key.endswith(".scales")]:
            _fold_activation_scales(tensors, key)
        return tensors

    @abstractmethod
    def _unpack_codes(self, packed: LazyTensor, bits: int) -> LazyTensor:
        """Return the `[outputs, inputs]` codes."""

    @abstractmethod
    def _unpack_zero_points(self, packed: Tensor, bits: int) -> Tensor:
        """Return the `[groups, outputs]` zero points."""

    def _decode_module(
        self, tensors: dict[str, LazyTensor], module: str, packed: LazyTensor
    ) -> LazyTensor:
        scales, zeros = (
            pop_companion(tensors, f"{module}.{n}", packed) for n in ("scales", "qzeros")
        )
        for words in (packed, zeros):
            if words.dtype != torch.int32:
                raise MenobitError(f"{words.label} is packed as {words.dtype}, and not as int32.")
        # Each module may have its own width, which the shapes give.
        is_matrix = all(len(t.shape) == 2 and t.nbytes for t in (packed, scales, zeros))
        bits = 8 * zeros.nbytes / (scales.nbytes / scales.dtype.itemsize) if is_matrix else 0
        if bits not in range(2, 9) or zeros.shape[0] != scales.shape[0]:
            raise MenobitError(f"{zeros.label}, of shape {zeros.shape}, does not fit its scales.")
        zero_points = LazyTensor(
            zeros.label,
            scales.shape,
            torch.uint8,
            lambda rows: self._unpack_zero_points(zeros.read_rows(rows), int(bits)),
        )
        return apply_scales(
            self._unpack_codes(packed, int(bits)),
            transpose_matrix(scales),
            self._block_shapes,
            transpose_matrix(zero_points),
            tensors.pop(f"{module}.g_idx", None),
        )


class GptqDecoder(_PackedIntegerDecoder):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
            raise NotImplementedError("marlin" if layout == "gptq" else str(layout))
        self._zero_point_offset = int(layout == "gptq")  # the first format stores them minus one

    def _unpack_codes(self, packed: LazyTensor, bits: int) -> LazyTensor:
        word_count, output_count = packed.shape
        shape = output_count, word_count * WORD_BITS // bits
        words = transpose_matrix(packed)
        return LazyTensor(
            packed.label, shape, torch.uint8, lambda rows: unpack_rows(words.read_rows(rows), bits)
        )

    def _unpack_zero_points(self, packed: Tensor, bits: int) -> Tensor:
        return (unpack_rows(packed, bits) + self._zero_point_offset) & (2**bits - 1)


class AwqDecoder(_PackedIntegerDecoder):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__({"group_size": settings.get("q_group_size", 128), **settings})
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm" or (bits := settings.get("bits", 4)) != 4:
            raise NotImplementedError(layout if layout != "gemm" else f"{bits} bits")

    def _unpack_codes(self, packed: LazyTensor, bits: int) -> LazyTensor:
        shape = packed.shape[1] * 8, packed.shape[0]
        return LazyTensor(
            packed.label, shape, torch.uint8, lambda rows: _unpack_awq(packed.read_rows())[rows]
        )

    def _unpack_zero_points(self, packed: Tensor, bits: int) -> Tensor:
        return _unpack_awq(packed).T


def _fold_activation_scales(tensors: dict[str, LazyTensor], key: str) -> None:
    """AWQ divides a GELU's output by the scales at `key`, in a module that the float model lacks.

    Dividing the columns of the matrix that reads that output is equivalent.
    """
    scales, parent = tensors.pop(key), key.split(".")[:-2]
    readers = [
        name
        for name, tensor in tensors.items()
        if name.split(".")[:-2] == parent and tensor.shape[1:] == scales.shape
    ]
    if len(readers) != 1:
        raise MenobitError(
            f"{scales.label} rescales activations, and {len(readers)} matrices may read them, so "
            "the weights cannot be decoded. Start from the model's 16- or 32-bit original."
        )
    matrix = tensors[readers[0]]
    tensors[readers[0]] = LazyTensor(
        matrix.label,
        matrix.shape,
        torch.float32,
        lambda rows: matrix.read_rows(rows).float() / scales.read_rows().float(),
    )


def _unpack_awq(packed: Tensor) -> Tensor:
    """Return `[outputs, rows]` codes from `[rows, outputs / 8]` words."""
    words = packed.T.contiguous()
    nibbles = [(words >> 4 * index).to(torch.uint8) & 15 for index in _AWQ_NIBBLE_INDICES]
    return torch.stack(nibbles, dim=1).flatten(0, 1)
