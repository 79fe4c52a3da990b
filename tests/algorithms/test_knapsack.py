import random
from itertools import product

import pytest

from menobit.algorithms.knapsack import compute_frontier, minimize_loss, minimize_size


def compute_totals(items, choice):
    selected = [options[index] for options, index in zip(items, choice, strict=True)]
    return tuple(map(sum, zip(*selected, strict=True)))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("unit", [1, 1_000_003])
def test_knapsack_matches_exhaustive_search(seed, unit):
    generator = random.Random(seed)
    items = [
        [(unit * generator.randint(1, 40), generator.random()) for _ in range(4)] for _ in range(5)
    ]
    all_totals = [compute_totals(items, choice) for choice in product(range(4), repeat=5)]
    max_bytes = min(all_totals)[0] + unit * generator.randint(0, 60) + unit // 2
    size, loss = compute_totals(items, minimize_loss(items, max_bytes))
    assert size <= max_bytes
    assert loss == pytest.approx(min(loss for size, loss in all_totals if size <= max_bytes))

    max_loss = loss + 0.01
    size, loss = compute_totals(items, minimize_size(items, max_loss))
    assert loss <= max_loss
    assert size == min(size for size, loss in all_totals if loss <= max_loss)


def test_minimize_loss_accepts_minimal_and_huge_budgets():
    items = [[(10**9, 2.0), (3 * 10**9 + 7, 1.0), (5 * 10**9, 1.0)]] * 3
    assert minimize_loss(items, 3 * 10**9) == [0, 0, 0]
    assert minimize_loss(items, 10**18) == [1, 1, 1]


def test_thousands_of_experts_fill_budget_and_reach_lagrangian_bound():
    generator = random.Random(0)

    def create_item(weight_count):
        sensitivity = weight_count * generator.lognormvariate(0, 1)
        rates = generator.sample([2, 3, 4, 5, 6, 8, 16], 7)
        return [
            (weight_count * bits // 8, sensitivity * generator.uniform(1, 2) / 4**bits)
            for bits in rates
        ]

    items = [*(create_item(768 * 2048) for _ in range(48 * 128 * 3)), create_item(151_936 * 2048)]
    # For any Lagrange multiplier, the per-item optima are jointly optimal at their total size.
    size, bound = compute_totals(
        items,
        [min(range(7), key=lambda i: options[i][1] + 0.06 * options[i][0]) for options in items],
    )
    total_bytes, loss = compute_totals(items, minimize_loss(items, size))
    assert 0.995 * size < total_bytes <= size and loss < 1.02 * bound
    total_bytes, loss = compute_totals(items, minimize_size(items, bound))
    assert total_bytes < 1.005 * size and loss <= bound
    assert min(loss for nbytes, loss in compute_frontier(items) if nbytes <= size) >= 0.999 * bound
