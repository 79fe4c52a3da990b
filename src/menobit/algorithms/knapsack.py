"""Bit allocation as a multiple-choice knapsack: select one (bytes, loss) option for each item.

Dynamic programming over discretized sizes solves it, as in HIGGS (Malinovskii et al., 2024). Items
beyond the 256 largest, such as thousands of experts, are allocated greedily by loss per byte.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from menobit.sizes import ceil_div

_STEP_COUNT = 1 << 16
_MAX_TABLE_ITEMS = 256  # each takes one row of the table, and may waste one step of the budget

type Options = Sequence[tuple[int, float]]  # bytes, loss
type Items = Sequence[Options]


def minimize_loss(items: Items, max_bytes: int) -> list[int]:
    """Return each item's option index, for the minimum total loss within `max_bytes`."""
    # Sizes round up to steps, so even the largest choice needs headroom.
    return _LossTable(items, min(max_bytes, 2 * _sum_max_sizes(items))).find_smallest_choice(0.0)


def minimize_size(items: Items, max_loss: float) -> list[int]:
    """Return the smallest choice within `max_loss`, or else the choice with the minimum loss."""
    coarse = _LossTable(items, 2 * _sum_max_sizes(items))
    choice = coarse.find_smallest_choice(max_loss)
    size = sum(options[index][0] for options, index in zip(items, choice, strict=True))
    # Solve again with finer steps, now that the approximate size is known.
    headroom = (min(len(items), _MAX_TABLE_ITEMS) + 1) * coarse.step_bytes
    return _LossTable(items, size + headroom).find_smallest_choice(max_loss)


def compute_frontier(items: Items, point_count: int = 48) -> list[tuple[int, float]]:
    """Return (bytes, minimum loss) pairs, from the smallest choice to the largest."""
    min_bytes, max_bytes = sum(min(options)[0] for options in items), _sum_max_sizes(items)
    table = _LossTable(items, max_bytes)
    sizes = np.geomspace(min_bytes, max_bytes, point_count).round().astype(int)
    steps = np.unique((sizes - min_bytes) // table.step_bytes).tolist()
    return [(min_bytes + step * table.step_bytes, float(table.losses[step])) for step in steps]


def list_frontier_choices(items: Items, max_bytes: int, point_count: int) -> list[list[int]]:
    """Return `minimize_loss`'s choices at evenly spaced sizes from the minimum to `max_bytes`."""
    table = _LossTable(items, max(max_bytes, sum(min(options)[0] for options in items)))
    steps = np.linspace(0, len(table.losses) - 1, point_count).astype(int)
    return [table.find_smallest_choice(float(loss)) for loss in table.losses[steps]]


def _sum_max_sizes(items: Items) -> int:
    return sum(max(options)[0] for options in items)


class _LossTable:
    """The minimum loss at each size up to `max_bytes`. Sizes round up, so no choice exceeds it."""

    def __init__(self, items: Items, max_bytes: int) -> None:
        min_sizes = [min(options)[0] for options in items]
        extra_bytes = max_bytes - sum(min_sizes)
        self.step_bytes = step = max(1, ceil_div(extra_bytes, _STEP_COUNT))
        by_size = sorted(range(len(items)), key=lambda item: min_sizes[item] - max(items[item])[0])
        self._greedy = _GreedyAllocator({item: items[item] for item in by_size[_MAX_TABLE_ITEMS:]})
        self.losses = self._greedy.get_losses(np.arange(extra_bytes // step + 1) * step)
        self._rows = []
        for item in sorted(by_size[:_MAX_TABLE_ITEMS]):
            costs = [ceil_div(size - min_sizes[item], step) for size, _ in items[item]]
            best = np.full_like(self.losses, np.inf)
            best_options = np.zeros(len(best), np.uint8)
            for option, (cost, (_, loss)) in enumerate(zip(costs, items[item], strict=True)):
                total = self.losses[: max(0, len(best) - cost)] + loss
                np.copyto(best_options[cost:], option, where=total < best[cost:])
                np.minimum(best[cost:], total, out=best[cost:])
            self.losses = best
            self._rows.append((item, costs, best_options))

    def find_smallest_choice(self, max_loss: float) -> list[int]:
        steps = int(np.argmax(self.losses <= max(max_loss, self.losses[-1])))
        choice = {}
        for item, costs, best_options in reversed(self._rows):
            choice[item] = int(best_options[steps])
            steps -= costs[choice[item]]
        choice |= self._greedy.select_options(steps * self.step_bytes)
        return [choice[item] for item in range(len(choice))]


class _Upgrade(NamedTuple):
    """A change of one item to a larger option."""

    slope: float
    size: int
    added_bytes: int
    gain: float
    item: int
    option: int


class _GreedyAllocator:
    """Applies upgrades by descending loss reduction per byte: optimal to within one upgrade."""

    def __init__(self, items: dict[int, Options]) -> None:
        self._smallest = {item: options.index(min(options)) for item, options in items.items()}
        self._upgrades = sorted(step for pair in items.items() for step in _iterate_hull(*pair))
        self._sizes = np.cumsum([0, *(step.added_bytes for step in self._upgrades)])
        # Losses are summed from the smallest, so that rounding error cannot make one negative.
        min_loss = float(sum(min(loss for _, loss in options) for options in items.values()))
        self._losses = np.cumsum([min_loss, *(step.gain for step in self._upgrades[::-1])])[::-1]

    def get_losses(self, extra_bytes: np.ndarray) -> np.ndarray:
        return self._losses[self._sizes.searchsorted(extra_bytes, "right") - 1]

    def select_options(self, extra_bytes: int) -> dict[int, int]:
        upgrades = self._upgrades[: self._sizes.searchsorted(extra_bytes, "right") - 1]
        return self._smallest | {upgrade.item: upgrade.option for upgrade in upgrades}


def _iterate_hull(item: int, options: Options) -> Iterator[_Upgrade]:
    """Yield the upgrades along the lower convex hull of `options`."""
    (size, loss), slope = min(options), -np.inf
    while candidates := [
        ((new_loss - loss) / (new_size - size), new_size, new_loss, option)
        for option, (new_size, new_loss) in enumerate(options)
        if new_size > size and new_loss < loss
    ]:
        new_slope, new_size, new_loss, option = min(candidates)
        slope = max(slope, new_slope)  # rounding error must not reorder one item's upgrades
        yield _Upgrade(slope, new_size, new_size - size, loss - new_loss, item, option)
        size, loss = new_size, new_loss
