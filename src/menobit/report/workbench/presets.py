"""Example vectors that are reproducible from their formulas."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

FORMULA_NOTE = "to three decimals, where u is the fractional part of (i+1)²·(1+√5)/2"
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_inverse_cdf = NormalDist().inv_cdf


class Preset(NamedTuple):
    title: str
    formula: str
    function: Callable[[int, float], float]  # takes the formula's i and u

    def create_values(self, count: int) -> list[float]:
        return [round(self.function(i, (i + 1) ** 2 * _GOLDEN_RATIO % 1), 3) for i in range(count)]


PRESETS = {
    "centred": Preset("Centred", "wᵢ = 0.3·Φ⁻¹(u)", lambda _, u: 0.3 * _inverse_cdf(u)),
    "positive": Preset("All positive", "wᵢ = 0.5 + 0.5·u", lambda _, u: 0.5 + 0.5 * u),
    "outlier": Preset(
        "With an outlier",
        "w₅ = 4, and otherwise wᵢ = 0.3·Φ⁻¹(u)",
        lambda i, u: 4 if i == 5 else 0.3 * _inverse_cdf(u),
    ),
    "heavy": Preset(
        "Heavy-tailed",
        "wᵢ = 0.15·(2u − 1)/√(2u(1 − u))",
        lambda _, u: 0.15 * (2 * u - 1) / math.sqrt(2 * u * (1 - u)),
    ),
    "pruned": Preset(
        "Pruned",
        "wᵢ = 0 if 0.25 < u < 0.75, and otherwise 0.3·Φ⁻¹(u)",
        lambda _, u: 0 if 0.25 < u < 0.75 else 0.3 * _inverse_cdf(u),
    ),
}
