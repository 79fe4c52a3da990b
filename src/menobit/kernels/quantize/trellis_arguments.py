"""The arguments of `search_window(spec, state, window, updates)`, which every backend defines.

It finds each row's path through the window's columns, after the codes that precede them. `updates`
is the error feedback from earlier windows: `[rows, window columns]`, or `[rows, 0]` for none.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from menobit.formats.trellis import HISTORY_MULTIPLIER, STATE_MULTIPLIER, Trellis
from menobit.infra.transfers import move_to_device

WINDOW_SIZE = 128  # the most columns of one search
INACTIVE_PATH_COST = 1e30


class TrellisSpec(NamedTuple):
    """A `Trellis` as a table and integers, and the search's beam width."""

    # Indexed by dither (the index within each run of levels) and target (-128 to 127). An entry has
    # three bytes: the lower of the two runs nearest the target, and both runs' levels plus 128.
    nearest_levels: Any  # int32: a tensor, or an array for Numba
    bits: int
    dither_bits: int
    multiplier: int
    history_multiplier: int
    state_multiplier: int
    history_mask: int  # selects the codes that remain in the history after the next quad
    beam_width: int  # 32 or 64


class SearchState(NamedTuple):
    """Contiguous `[rows, columns]`, in units of each row's scale. All but `weights` are outputs."""

    weights: Tensor
    codes: Tensor
    levels: Tensor
    errors: Tensor  # `weights` − `levels`, in the dtype of `updates`

    @classmethod
    def allocate(cls, weights: Tensor, error_dtype: torch.dtype) -> SearchState:
        dtypes = torch.uint8, torch.float32, error_dtype
        return cls(
            weights.contiguous(), *(weights.new_empty(weights.shape, dtype=d) for d in dtypes)
        )


class Window(NamedTuple):
    start: int  # a multiple of 4
    importance: Tensor  # [window columns]
    # `[WINDOW_SIZE, WINDOW_SIZE]`, strictly upper triangular: from an error to later targets.
    feedback: Tensor

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self.importance))


@cache
def create_trellis_spec(codebook: Trellis, beam_width: int, device: torch.device) -> TrellisSpec:
    levels = np.array(codebook.levels).reshape(2**codebook.rate, -1).T + 128  # [dithers, runs]
    lower_runs = (levels[:, 1:-1, None] <= np.arange(256)).sum(1)
    lower, upper = (np.take_along_axis(levels, lower_runs + offset, 1) for offset in (0, 1))
    entries = (lower_runs | lower << 8 | upper << 16).astype(np.int32).flatten()
    return TrellisSpec(
        nearest_levels=move_to_device(torch.from_numpy(entries), device),
        bits=codebook.rate,
        dither_bits=codebook.index_bits - codebook.rate,
        multiplier=codebook.multiplier,
        history_multiplier=HISTORY_MULTIPLIER,
        state_multiplier=STATE_MULTIPLIER,
        history_mask=0x0F0F0F0F if codebook.history_length == 2 else 0,
        beam_width=beam_width,
    )
