"""A computed trellis codebook: a weight's level depends on the preceding codes in its row.

As in QTIP's bitshift trellis (Tseng et al., 2024), a hash of recent codes selects the level. Here
one hash decodes four weights. docs/trellis.md specifies it. Any change breaks stored files.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.formats.codebook import Codebook
from menobit.formats.format import ALL, Format
from menobit.formats.layout import QUAD_COLUMNS, BitField

# The hash's multipliers. Most other odd numbers give a squared error within 2% of these.
_QUAD_MULTIPLIER, HISTORY_MULTIPLIER, STATE_MULTIPLIER = 0x1E377900, 0x42B2AE35, 0x05EBCA6B


@dataclass(frozen=True)
class Trellis(Codebook):
    """`levels` has 2^`rate` runs. A code selects the run, and earlier codes the level within it.

    Rows are hashed one quad at a time, so three multiplications decode four weights. The low bytes
    of a product do not depend on its factors' high bytes, so no code affects an earlier level.
    """

    rate: int = 0  # bits per weight

    @property
    def bits(self) -> int:
        return self.rate

    @property
    def index_bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def history_length(self) -> int:
        """The number of earlier quads in the hash: two only if both fit into one word."""
        return 2 if self.rate <= 4 else 1

    @property
    def multiplier(self) -> int:
        """Shifts each code of a quad to the top of its byte, and mixes it into all later bytes."""
        return _QUAD_MULTIPLIER + (256 >> self.rate)

    def hash_quad(self, quad: Any, previous: Any, second_previous: Any = None) -> Any:
        """Hash a quad's codes to a byte each. All are 4-byte words, in torch or in a kernel."""
        history = previous + (second_previous << 4) if self.history_length == 2 else previous
        state = history * HISTORY_MULTIPLIER >> 24 & 255
        return quad * self.multiplier + state * STATE_MULTIPLIER

    def extract_level_indices(self, hashed: Any) -> Any:
        return hashed >> 8 - self.index_bits & BitField(0, 0, 0, self.index_bits).mask

    def decode(self, indices: Tensor) -> Tensor:
        columns = indices.shape[1]
        padded = pad(indices, (2 * QUAD_COLUMNS, -columns % QUAD_COLUMNS))
        quads = padded.contiguous().view(torch.int32)
        hashed = self.hash_quad(quads[:, 2:], quads[:, 1:-1], quads[:, :-2])
        level_indices = self.extract_level_indices(hashed)
        return super().decode(level_indices.contiguous().view(torch.uint8)[:, :columns])


@cache
def create_trellis_format(rate: int, is_centred: bool) -> Format:
    name = f"trellis{rate}{'-mean' * is_centred}"
    codebook = Trellis(_compute_levels(rate), rate=rate)
    # The search adapts to the rounded scale, which therefore needs range more than precision.
    format = Format(name, codebook, ALL, dtype=torch.bfloat16, needs_full_blocks=False)
    return replace(format, has_own_rotation=True, is_centred=is_centred)


def _compute_levels(rate: int) -> tuple[int, ...]:
    """Return Gaussian quantiles as int8 values, with heavier tails for `rate` ≥ 4."""
    count = min(8 << rate, 256)
    probabilities = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count
    levels = torch.special.ndtri(probabilities)
    levels += (rate >= 4) * levels**3 / 50
    return tuple((127 * levels / levels[-1]).round().int().tolist())
