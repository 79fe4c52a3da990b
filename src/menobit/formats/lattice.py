"""The vector codebooks of GGUF's IQ2 and IQ3 types, which code eight weights jointly."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from menobit.formats.bitpacking import pack_bits, unpack_bits
from menobit.formats.codebook import Codebook

VECTOR_DIM = 8


@dataclass(frozen=True, kw_only=True)
class Lattice(Codebook):
    """The magnitudes of every `point_dim` weights form one of `points`. Signs are stored apart.

    An unpacked code is still an index into `levels`; only packing looks up the points.
    """

    point_dim: int
    has_even_signs: bool  # each vector has an even number of negative weights, which saves a bit
    # Each point is an integer whose digits, least significant first, index `magnitudes`.
    points: tuple[int, ...] = field(repr=False, hash=False)

    @classmethod
    def from_gguf(cls, quant_class: Any, unit: float, has_even_signs: bool) -> Lattice:
        """Read the grid of a class in `gguf.quants`, whose entries are multiples of `unit`."""
        quant_class.init_grid()
        grid = torch.from_numpy(quant_class.grid[0, 0] * unit)
        magnitudes, digits = grid.unique(return_inverse=True)
        levels = tuple(torch.cat([-magnitudes.flip(0), magnitudes]).tolist())
        points = tuple(_from_digits(digits, len(magnitudes)).tolist())
        return cls(levels, point_dim=grid.shape[1], has_even_signs=has_even_signs, points=points)

    @property
    def vector_dim(self) -> int:
        return VECTOR_DIM

    @property
    def vector_bits(self) -> int:
        return VECTOR_DIM // self.point_dim * self._point_bits + VECTOR_DIM - self.has_even_signs

    @property
    def magnitudes(self) -> tuple[float, ...]:
        return self.levels[len(self.levels) // 2 :]

    def split_vectors(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return each vector's point indices, `[vectors, points]`, and its stored sign bits."""
        base, vectors = len(self.magnitudes), indices.reshape(-1, VECTOR_DIM)
        is_negative = vectors < base
        digits = torch.where(is_negative, base - 1 - vectors, vectors - base)
        points = _from_digits(digits.view(len(vectors), -1, self.point_dim), base)
        point_indices = self._point_indices.to(vectors.device)[points]
        if point_indices.min() < 0 or (self.has_even_signs and _compute_parity(is_negative).any()):
            raise ValueError("The codes contain a vector that is not in the lattice.")
        return point_indices, _from_digits(is_negative, 2) % 2 ** (VECTOR_DIM - self.has_even_signs)

    def pack(self, indices: Tensor) -> Tensor:
        point_indices, signs = self.split_vectors(indices)
        point_bits = _to_digits(point_indices, 2, self._point_bits).flatten(1)
        sign_bits = _to_digits(signs, 2, VECTOR_DIM - self.has_even_signs)
        return pack_bits(torch.cat([point_bits, sign_bits], 1), 1)

    def unpack(self, packed: Tensor, count: int) -> Tensor:
        base, vector_count = len(self.magnitudes), count // VECTOR_DIM
        bits = unpack_bits(packed, 1, vector_count * self.vector_bits).view(vector_count, -1)
        point_bits, signs = bits.tensor_split([VECTOR_DIM // self.point_dim * self._point_bits], 1)
        if self.has_even_signs:
            signs = torch.cat([signs, _compute_parity(signs)[:, None]], 1)
        indices = _from_digits(point_bits.reshape(-1, self._point_bits), 2)
        digits = _to_digits(indices.new_tensor(self.points)[indices], base, self.point_dim)
        return torch.where(signs.reshape_as(digits) > 0, base - 1 - digits, base + digits).flatten()

    @property
    def _point_bits(self) -> int:
        return (len(self.points) - 1).bit_length()

    @cached_property
    def _point_indices(self) -> Tensor:
        """The index in `points` of every combination of magnitudes, or -1 if it is absent."""
        indices = {point: index for index, point in enumerate(self.points)}
        table = [indices.get(point, -1) for point in range(len(self.magnitudes) ** self.point_dim)]
        return torch.tensor(table, dtype=torch.int32, device="cpu")


def _from_digits(digits: Tensor, base: int) -> Tensor:
    """Combine the digits along the last dimension, least significant first."""
    numbers = digits[..., -1].int()
    for digit in reversed(digits.unbind(-1)[:-1]):
        numbers = numbers * base + digit
    return numbers.int()


def _to_digits(numbers: Tensor, base: int, count: int) -> Tensor:
    return torch.stack([(numbers // base**i % base).to(torch.uint8) for i in range(count)], -1)


def _compute_parity(bits: Tensor) -> Tensor:
    return bits.sum(-1, dtype=torch.uint8) % 2
