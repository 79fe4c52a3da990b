"""Bit allocation: a multiple-choice knapsack over each matrix's formats and their estimated KL."""

from menobit.algorithms import knapsack
from menobit.calibration.candidate_formats import count_group_bytes, list_fused_groups, merge_groups
from menobit.calibration.interfaces import Formats, Losses, TargetConstraints
from menobit.errors import MenobitError


class Allocator:
    """Matrices that must share a format are one item of the knapsack."""

    def __init__(self, target: TargetConstraints, losses: Losses) -> None:
        self._target, self._losses, self._fixed_bytes = target, losses, target.fixed_bytes
        groups = list_fused_groups(target)
        if target.allocates_one_format:
            groups = merge_groups(groups, lambda name: len(losses[name]) > 1)
        self._options = {
            group: [f for f in losses[group[0]] if all(f in losses[name] for name in group)]
            for group in groups
        }
        self._items = [
            [
                (count_group_bytes(target, names, f), sum(losses[n][f] for n in names))
                for f in formats
            ]
            for names, formats in self._options.items()
        ]

    def minimize_loss(self, budget_bytes: int) -> Formats:
        minimum = self._fixed_bytes + sum(min(options)[0] for options in self._items)
        if minimum > budget_bytes:
            raise MenobitError(
                "Some weights are too large or too small for the smallest formats. The smallest "
                f"file that holds them is {minimum:,} bytes."
            )
        indices = knapsack.minimize_loss(self._items, budget_bytes - self._fixed_bytes)
        return self._get_formats(indices)

    def minimize_size(self, max_kl: float) -> Formats:
        return self._get_formats(knapsack.minimize_size(self._items, max_kl))

    def compute_frontier(self) -> list[tuple[int, float]]:
        """Return the lowest estimated KL at each of many sizes."""
        frontier = knapsack.compute_frontier(self._items)
        return [(self._fixed_bytes + size, loss) for size, loss in frontier]

    def count_bytes(self, formats: Formats) -> int:
        sizes = (self._target.get_tensor_bytes(name, format) for name, format in formats.items())
        return self._fixed_bytes + sum(sizes)

    def estimate_kl(self, formats: Formats) -> float:
        return sum(self._losses[name][format] for name, format in formats.items())

    def _get_formats(self, indices: list[int]) -> Formats:
        pairs = zip(self._options.items(), indices, strict=True)
        return {name: options[index] for (group, options), index in pairs for name in group}
