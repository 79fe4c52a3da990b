"""The beam search of `kernels.quantize.trellis`, on tensors of `[rows, paths]`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from menobit.kernels.quantize.trellis_arguments import (
    INACTIVE_PATH_COST,
    SearchState,
    TrellisSpec,
    Window,
)


def search_window(spec: TrellisSpec, state: SearchState, window: Window, updates: Tensor) -> None:
    weights, width = state.weights[:, window.columns], spec.beam_width
    row_count, column_count = weights.shape
    targets = (weights + updates if updates.numel() else weights)[:, None].expand(-1, width, -1)
    indices = torch.arange(2 * width, dtype=torch.int32, device=weights.device)  # of the branches
    costs = (indices[:width] > 0).float().expand(row_count, -1) * INACTIVE_PATH_COST
    earlier = pad(state.codes[:, : window.start], (8, 0))[:, -8:].flatten().clone()
    second_previous, previous = earlier.view(torch.int32).view(row_count, 2, 1).unbind(1)
    history = (previous + ((second_previous & spec.history_mask) << 4)).expand(-1, width)
    steps = []
    for column in range(column_count):
        if (shift := 8 * (column % 4)) == 0:
            hashes = (history * spec.history_multiplier >> 24 & 255) * spec.state_multiplier
            history = (history & spec.history_mask) << 4
        codes, levels = _list_branches(spec, hashes >> shift, targets[..., 0])
        errors = targets[..., 0].repeat(1, 2) - levels
        branch_costs = costs.repeat(1, 2) + window.importance[column] * errors * errors
        # Positive floats sort as their bit patterns, whose low bits can hold the branch index.
        keys = _select_smallest(branch_costs.view(torch.int32) & -2 * width | indices)
        costs, branches = keys.view(torch.float32), (keys & 2 * width - 1).long()
        parents, codes, levels = (
            branches % width,
            codes.gather(1, branches),
            levels.gather(1, branches),
        )
        hashes = hashes.gather(1, parents) + (codes * spec.multiplier << shift)
        history = history.gather(1, parents) + (codes << shift)
        targets = (
            targets[..., 1:]
            .take_along_dim(parents[..., None], 1)
            .addcmul_(
                (weights[:, column, None] - levels)[..., None],
                window.feedback[column, column + 1 : column_count],
            )
        )
        steps.append((parents, codes, levels))
    path = costs.argmin(1, keepdim=True)
    for column, step in reversed([*enumerate(steps, window.start)]):
        path, state.codes[:, column, None], state.levels[:, column, None] = (
            part.gather(1, path) for part in step
        )
    state.errors[:, window.columns] = weights - state.levels[:, window.columns]


def _list_branches(spec: TrellisSpec, hashes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and levels nearest `targets`: each path's lower one, and then its upper."""
    index = hashes >> 8 - spec.bits - spec.dither_bits  # of code 0's level
    dithers = index & 2**spec.dither_bits - 1
    entries = spec.nearest_levels[dithers << 8 | (targets + 128).clamp(0, 255).int() & 255]
    codes = entries - (index >> spec.dither_bits)
    levels = torch.cat([entries >> 8, entries >> 16], 1) & 255
    return torch.cat([codes, codes + 1], 1) & 2**spec.bits - 1, (levels - 128).float()


def _select_smallest(keys: Tensor) -> Tensor:
    """Return the smaller half of each row, in the order that a bitonic network leaves it."""
    first, second = keys.unflatten(1, (2, -1)).sort().values.unbind(1)
    return torch.minimum(first, second.flip(1))
