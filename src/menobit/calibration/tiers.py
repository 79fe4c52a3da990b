"""Mixed precision within an embedding or LM head: more bits for the rows that cost more KL."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from menobit.algorithms.knapsack import list_frontier_choices
from menobit.calibration.records import FormatTrial
from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.layout import BAND_ROWS
from menobit.formats.tiers import TieredFormat, create_tiered_format, flatten_formats

# As fractions of the ranking: a token that is four times as far down needs about one bit less.
_TIER_ENDS = (1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2)
_SIZE_COUNT, _MAX_BITS = 96, 8


def estimate_tiered_losses(
    trial: FormatTrial, row_costs: Tensor, candidates: Sequence[Format], column_count: int
) -> tuple[dict[str, float], Tensor]:
    """Return the KL of the `candidates` and of their best tierings, and the rows' ranking."""
    costs, ranking = (row_costs * trial.squared_row_norms / 2).sort(descending=True, stable=True)

    def estimate_loss(format: Format) -> float:
        if not isinstance(format, TieredFormat):
            return trial.errors[format.name] * float(costs.sum())
        tiers = zip(format.tiers, costs.split(format.get_row_counts(len(costs))), strict=True)
        return sum(trial.errors[tier.name] * float(part.sum()) for tier, part in tiers)

    if len(candidates) > 1:
        errors = {f: trial.errors[f.name] for f in candidates if f.name in trial.errors}
        candidates = [*errors, *_list_best_tierings(errors, costs, column_count)]
    elif missing := [f.name for f in flatten_formats(candidates) if f.name not in trial.errors]:
        raise MenobitError(f"A tier's weights are beyond what {missing[0]} can hold.")
    return {format.name: estimate_loss(format) for format in candidates}, ranking


def _list_best_tierings(errors: dict[Format, float], costs: Tensor, columns: int) -> list[Format]:
    """Return the tiering with the lowest loss at each of `_SIZE_COUNT` sizes."""
    rows, formats = len(costs), list(errors)
    ends = sorted({0, *(BAND_ROWS * round(end * rows / BAND_ROWS) for end in _TIER_ENDS), rows})
    row_counts = [end - start for start, end in pairwise(ends)]
    items = [
        [(f.count_bytes((len(part), columns)), errors[f] * float(part.sum())) for f in formats]
        for part in costs.split(row_counts)
    ]
    choices = list_frontier_choices(items, rows * columns * _MAX_BITS // 8, _SIZE_COUNT)
    # More bits for a later tier may fill a size best, but the estimate is too noisy to justify it.
    return [
        create_tiered_format(tiers, row_counts)
        for tiers in ([formats[index] for index in choice] for choice in choices)
        if all(a.bits_per_weight >= b.bits_per_weight for a, b in pairwise(tiers))
    ]
