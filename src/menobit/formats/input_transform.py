"""Channel scales and a randomized Hadamard rotation of a matmul's inner dimension.

With scales s and an orthogonal R, weights become W·diag(s)·R and inputs X·diag(s)⁻¹·R, so X·Wᵀ is
unchanged. R is random signs followed by a Hadamard transform, as in QuIP# (Tseng et al., 2024).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from menobit.infra.transfers import move_to_device

_MAX_RADIX = 64
_ELEMENT_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class InputTransform:
    scales: Tensor | None = None  # [channels], FP16 or E4M3
    signs: Tensor | None = None  # [channels], ±1; None means no rotation
    block_size: int = 0  # the size of the Hadamard transform, or 0 for all channels

    @property
    def storage_items(self) -> dict[str, tuple[int, int]]:
        """The entries for a `StorageBreakdown`."""
        parts = {"channel scales": (self.scales, 16), "signs": (self.signs, 1)}
        return {item: (len(part), bits) for item, (part, bits) in parts.items() if part is not None}

    def transform_weights(self, values: Tensor, axis: int = -1) -> Tensor:
        return self._apply_forward(values, axis, 1)

    def transform_inputs(self, values: Tensor, axis: int = -1) -> Tensor:
        return self._apply_forward(values, axis, -1)

    def restore_weights(self, values: Tensor, axis: int = -1) -> Tensor:
        return self._apply_inverse(values, axis, -1)

    def restore_inputs(self, values: Tensor, axis: int = -1) -> Tensor:
        return self._apply_inverse(values, axis, 1)

    def _apply_forward(self, values: Tensor, axis: int, exponent: int) -> Tensor:
        values = self._apply_scales(values.movedim(axis, -1), exponent)
        if self.signs is not None:
            values = self._rotate_blocks(values * _convert_like(self.signs, values))
        return values.movedim(-1, axis)

    def _apply_inverse(self, values: Tensor, axis: int, exponent: int) -> Tensor:
        values = values.movedim(axis, -1)
        if self.signs is not None:
            values = self._rotate_blocks(values) * _convert_like(self.signs, values)
        return self._apply_scales(values, exponent).movedim(-1, axis)

    def _apply_scales(self, values: Tensor, exponent: int) -> Tensor:
        if (scales := self.scales) is None:
            return values
        if scales.dtype == torch.float8_e4m3fn:  # some devices cannot cast it, so shift its bits
            scales = (scales.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16) * 256
        return values * _convert_like(scales, values) ** exponent

    def _rotate_blocks(self, values: Tensor) -> Tensor:
        if not self.block_size:
            return apply_hadamard(values)
        return apply_hadamard(values.unflatten(-1, (-1, self.block_size))).flatten(-2)


def _convert_like(tensor: Tensor, values: Tensor) -> Tensor:
    return move_to_device(tensor, values.device).to(values.dtype)


def map_rows_in_place(values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` in chunks, since a rotation allocates several times its input's size."""
    size = _ELEMENT_CHUNK_SIZE * (1 if values.is_cpu else 16)  # small launches leave a GPU idle
    for rows in values.split(1 + size // values.shape[1:].numel()):
        rows.copy_(function(rows))
    return values


def sample_signs(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (count,), generator=generator, dtype=torch.int8) * 2 - 1


def apply_hadamard(values: Tensor) -> Tensor:
    """Apply an orthogonal, self-inverse transform to the last dimension, of any size.

    Power-of-two factors of the size use the Walsh-Hadamard transform. The odd factor has no
    Hadamard matrix and uses the Hartley transform, whose entries are at most √2 times as large.
    """
    shape, stride = values.shape, 1
    while stride < shape[-1]:
        remaining = shape[-1] // stride
        radix = math.gcd(remaining, _MAX_RADIX) if remaining % 2 == 0 else remaining
        grouped = values.reshape(-1, radix, stride)
        if radix % 2:
            spectrum = torch.fft.fft(grouped.float(), dim=1, norm="ortho")
            values = (spectrum.real - spectrum.imag).to(values.dtype)
        else:
            matrix = _create_hadamard_matrix(radix, values.device, values.dtype)
            values = grouped[..., 0] @ matrix if stride == 1 else matrix @ grouped
        stride *= radix
    return values.reshape(shape)


@cache
def _create_hadamard_matrix(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The cache also serves CUDA graphs, which cannot copy the matrix to the GPU."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    with torch.inference_mode(False):  # the result is cached, and autograd may use it later
        matrix = torch.tensor(signs, dtype=torch.float64, device="cpu") / math.sqrt(size)
        return move_to_device(matrix.to(dtype), device)
