"""--max-kl: searching for the smallest allocation within a KL limit, in a few attempts."""

import math
from collections.abc import Callable

from menobit.calibration.allocation import Allocator
from menobit.calibration.interfaces import Formats
from menobit.errors import MenobitError

_TOLERANCE = 0.9  # of `max_kl`; getting closer would save under 2% of the bytes
_MAX_ATTEMPT_COUNT = 4


def search_smallest_allocation(
    max_kl: float,
    allocator: Allocator,
    measure_kl: Callable[[Formats], float],
    discard_attempt: Callable[[Formats], None],
) -> Formats:
    """Allocate for an estimated KL, measure the real one, and rescale the target by their ratio.

    The target stays below the estimate of every failed attempt. The first success is always refined
    once, if it is not within `_TOLERANCE`.
    """
    best: Formats = {}
    count_bytes = allocator.count_bytes
    best_kl, target_kl, min_failed_estimate, attempts = 0.0, max_kl, math.inf, []
    while True:
        formats = allocator.minimize_size(target_kl)
        if formats in attempts:
            if best:
                return best
            target_kl /= 2
            continue
        attempts.append(formats)
        kl, estimate, rejected = measure_kl(formats), allocator.estimate_kl(formats), formats
        is_last = bool(best) and len(attempts) >= _MAX_ATTEMPT_COUNT
        if kl > max_kl:
            min_failed_estimate = min(min_failed_estimate, estimate)
        elif not best or count_bytes(formats) < count_bytes(best):
            best, best_kl, rejected = formats, kl, best
        if rejected:
            discard_attempt(rejected)
        if best and (best_kl >= _TOLERANCE * max_kl or is_last):
            return best
        if not best and formats == allocator.minimize_size(0):
            raise MenobitError(f"No file reaches a KL of {max_kl:g}: the closest has {kl:.2g}.")
        target_kl = estimate * (1 + _TOLERANCE) / 2 * max_kl / max(kl, 1e-12)
        if best and target_kl >= min_failed_estimate:
            target_kl = math.sqrt(allocator.estimate_kl(best) * min_failed_estimate)
