"""The public result of `quantize_tensor`: packed codes, the original shape and any transform."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from menobit.formats.format import Format, StorageBreakdown
from menobit.formats.input_transform import InputTransform
from menobit.formats.quantized import QuantizedMatrix


@dataclass(frozen=True)
class QuantizedTensor:
    shape: torch.Size
    axis: int  # the input channels' dimension; it and all later ones form the matrix's columns
    packed: Tensor  # uint8: contiguous codes, least significant bit first; outliers have none
    transform: InputTransform
    parts: QuantizedMatrix  # all fields except the codes

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format.name}, shape={[*self.shape]}, axis={self.axis})"

    @classmethod
    def pack(
        cls, matrix: QuantizedMatrix, shape: torch.Size, axis: int, transform: InputTransform
    ) -> QuantizedTensor:
        codes, codebook = matrix.codes.flatten(), matrix.format.codebook
        if matrix.outlier_indices is not None:
            codes = codes[_create_dense_mask(len(codes), matrix.outlier_indices)]
        packed = codebook.pack(codes) if codebook else codes.view(torch.uint8)
        return cls(shape, axis, packed, transform, replace(matrix, codes=packed[:0]))

    @property
    def format(self) -> Format:
        return self.parts.format

    @property
    def columns(self) -> int:
        return self.shape[self.axis :].numel()

    @property
    def bill(self) -> StorageBreakdown:
        storage = self.format.itemize_storage((self.shape.numel() // self.columns, self.columns))
        return StorageBreakdown(storage.weights, storage.items | self.transform.storage_items)

    @property
    def nbits(self) -> int:
        return self.bill.bits

    @property
    def nbytes(self) -> int:
        return self.bill.bytes

    @property
    def scales(self) -> Tensor:
        """Each tile's scale, `[row tiles, column tiles]`."""
        return self.parts.step_sizes if self.format.codebook else torch.empty(0, 0)

    @property
    def codes(self) -> Tensor:
        """Each weight's level: int32 for an integer format, and 0 for an outlier."""
        matrix, codebook = self.unpack(), self.format.codebook
        if codebook is None:
            return matrix.codes.view(self.shape)
        levels = codebook.decode(matrix.codes).flatten()
        if matrix.outlier_indices is not None:
            levels[matrix.outlier_indices] = 0
        return (levels.int() if codebook.is_uniform else levels).view(self.shape)

    def unpack(self) -> QuantizedMatrix:
        count, codebook = self.shape.numel(), self.format.codebook
        if codebook is None:
            codes = self.packed.view(self.format.dtype)
        else:
            codes = codebook.unpack(self.packed, count - self.format.outlier_count)
        if (indices := self.parts.outlier_indices) is not None:
            mask = _create_dense_mask(count, indices)
            codes = codes.new_zeros(count).masked_scatter_(mask, codes)
        return replace(self.parts, codes=codes.view(-1, self.columns))

    def dequantize(self) -> Tensor:
        """Return the tensor in float32, in its original shape and basis."""
        values = self.unpack().dequantize().view(self.shape)
        return self.transform.restore_weights(values, self.axis)


def _create_dense_mask(count: int, outlier_indices: Tensor) -> Tensor:
    return outlier_indices.new_ones(count, dtype=torch.bool).index_fill_(0, outlier_indices, False)
