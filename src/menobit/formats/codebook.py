"""Codebooks: the levels that a weight's code can represent, before scaling."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from menobit.formats.bitpacking import pack_bits, unpack_bits
from menobit.infra.transfers import move_to_device

type Ties = Literal["even", "away"]


@dataclass(frozen=True)
class Codebook:
    """Levels in ascending order. An unpacked code is one uint8, here an index into `levels`.

    A subclass may code `vector_dim` adjacent weights jointly, and then does not support `encode`.
    """

    levels: tuple[float, ...]
    mantissa_bits: int | None = None  # set if the levels are those of a minifloat

    @classmethod
    def from_range(cls, minimum: int, maximum: int) -> Codebook:
        return cls(tuple(range(minimum, maximum + 1)))

    @classmethod
    def signed(cls, bits: int) -> Codebook:
        return cls.from_range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @classmethod
    def unsigned(cls, bits: int) -> Codebook:
        return cls.from_range(0, 2**bits - 1)

    @classmethod
    def from_minifloat(cls, exponent_bits: int, mantissa_bits: int, maximum: float) -> Codebook:
        """A level's distance from the middle index equals its bit pattern without the sign."""
        bias, mantissa_count = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
        magnitudes = [
            (mantissa / mantissa_count + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
            for exponent in range(2**exponent_bits)
            for mantissa in range(mantissa_count)
        ]
        positive = [level for level in magnitudes if 0 < level <= maximum]
        return cls((*(-level for level in reversed(positive)), 0.0, *positive), mantissa_bits)

    @property
    def bits(self) -> int:
        """The number of bits that an unpacked code uses."""
        return (len(self.levels) - 1).bit_length()

    @property
    def vector_dim(self) -> int:
        return 1

    @property
    def vector_bits(self) -> int:
        """The packed size of `vector_dim` codes."""
        return self.vector_dim * self.bits

    @cached_property
    def is_uniform(self) -> bool:
        return all(upper - lower == 1 for lower, upper in pairwise(self.levels))

    @property
    def min_positive(self) -> float:
        """A minifloat's smallest subnormal."""
        return self.levels[len(self.levels) // 2 + 1]

    def pack(self, indices: Tensor) -> Tensor:
        return pack_bits(indices, self.bits)

    def unpack(self, packed: Tensor, count: int) -> Tensor:
        return unpack_bits(packed, self.bits, count)

    def decode(self, indices: Tensor) -> Tensor:
        """Return the float32 levels for complete rows of codes, `[rows, columns]`."""
        if self.is_uniform:
            return indices.float().add_(self.levels[0])
        levels = torch.tensor(self.levels, dtype=torch.float32, device="cpu")
        levels = move_to_device(levels, indices.device)
        return levels.index_select(0, indices.flatten().int()).view(indices.shape)

    def encode(self, values: Tensor, ties: Ties, zero_points: Tensor | None = None) -> Tensor:
        """Return the index of each value's nearest level, saturating. This overwrites `values`."""
        assert self.vector_dim == 1
        if self.mantissa_bits is not None:
            indices = self._encode_minifloat(values, self.mantissa_bits, ties)
        elif self.is_uniform:
            indices = _round_in_place(values, ties)
            indices += -self.levels[0] if zero_points is None else zero_points
        else:
            # Comparison into floats is vectorized, and several times faster than a binary search.
            indices, is_above = torch.zeros_like(values), torch.empty_like(values)
            for lower, upper in pairwise(self.levels):
                indices += torch.gt(values, (lower + upper) / 2, out=is_above)
        return indices.clamp_(0, len(self.levels) - 1).to(torch.uint8)

    def _encode_minifloat(self, values: Tensor, mantissa_bits: int, ties: Ties) -> Tensor:
        min_normal = self.min_positive * 2**mantissa_bits
        magnitudes = values.abs().clamp_(max=self.levels[-1])
        exponents = magnitudes.clamp(min=min_normal).view(torch.int32).bitwise_and_(0x7F800000)
        significands = magnitudes.div_(exponents.view(torch.float32)).mul_(2**mantissa_bits)
        patterns = _round_in_place(significands, ties)
        min_exponent = int(torch.tensor(min_normal, dtype=torch.float32).view(torch.int32))
        patterns.add_(exponents.sub_(min_exponent).float(), alpha=2.0 ** (mantissa_bits - 23))
        return patterns.copysign_(values).add_(len(self.levels) // 2)


def _round_in_place(values: Tensor, ties: Ties) -> Tensor:
    if ties == "even":
        return values.round_()
    truncated = values.trunc()
    return values.sub_(truncated).mul_(2).trunc_().add_(truncated)
