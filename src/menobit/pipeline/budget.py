"""Turning a size goal into a budget in bytes, from tensor shapes and candidate formats alone."""

import math
from dataclasses import dataclass, replace

from menobit.errors import MenobitError
from menobit.formats import Format
from menobit.formats.rotated import is_rotated
from menobit.inspection.memory import AttentionShape
from menobit.sizes import format_bytes
from menobit.targets.base import Target

# Bits per matrix weight when no size is given. Small models lose more to quantization.
_DEFAULT_BITS, _SMALL_MODEL_BITS, _SMALL_MODEL_PARAMETERS = 4.8, 5.5, 1e9
# With more bits or a lower KL, a residual rotation saves no more bytes than storing it costs.
_MAX_ROTATION_BITS, _MIN_ROTATION_KL = 5.5, 0.015


@dataclass(frozen=True)
class BudgetPlanner:
    target: Target
    candidate_formats: dict[str, list[Format]]

    @property
    def is_fixed(self) -> bool:
        """Whether every matrix has only one candidate format."""
        return all(len(formats) == 1 for formats in self.candidate_formats.values())

    def count_bytes(self, bits: float) -> int:
        """Return the output's size with each matrix as close to `bits` as its formats allow."""
        total = self.target.fixed_bytes
        for name, formats in self.candidate_formats.items():
            low, high = (self.target.get_tensor_bytes(name, formats[index]) for index in (0, -1))
            total += min(high, max(low, int(bits * math.prod(self.target.matrices[name]) / 8)))
        return total

    def estimate_bytes(self, budget: int | None, default_bits: float = _SMALL_MODEL_BITS) -> int:
        """Return the output's expected size, at `default_bits` if there is no `budget`."""
        return min(budget or self.count_bytes(default_bits), self.count_bytes(32))

    def fit_memory(self, memory: int, context: int | str | None) -> tuple[int, list[str]]:
        """Return the bytes that `memory` leaves for weights at inference, and explanatory notes."""
        attention = AttentionShape.from_config(self.target.source.config.to_dict())
        if not self.target.evicts_outside_window:
            attention = replace(attention, sliding_window=None)
        itemsize = 1 if self.target.settings.kv_cache else self.target.kv_cache_itemsize
        usage = attention.estimate_memory(context, itemsize)
        kv_cache, working = format_bytes(usage.kv_cache_bytes), format_bytes(usage.working_bytes)
        note = (
            f"At {usage.context:,} tokens, the KV cache takes {kv_cache} of the "
            f"{format_bytes(memory)}, and working space about {working}."
        )
        reserved = usage.total_bytes + (projector_bytes := self.target.projector_bytes)
        note += f" The projector takes {format_bytes(projector_bytes)}." * bool(projector_bytes)
        if memory - reserved < (minimum := self.count_bytes(0)):
            raise MenobitError(
                f"{note} The smallest weights take {format_bytes(minimum)} more, so it needs "
                f"{minimum + reserved:,} bytes in all, or a shorter --context."
            )
        return memory - reserved, [note, *attention.get_warnings(usage)]

    def resolve_goal(self, budget: int | None, max_kl: float | None) -> tuple[int | None, str]:
        """Return the final budget, or None to search for `max_kl`, and the goal's description."""
        minimum, fixed_reason = self.count_bytes(0), "the recipe or --set fixes every format"
        if budget is not None and budget < minimum:
            bits = math.ceil(8000 * minimum / self.target.parameter_count) / 1000
            reason = f", since {fixed_reason}" if self.is_fixed else ""
            raise MenobitError(
                f"{budget:,} bytes is too small. The smallest possible file is {minimum:,} bytes "
                f"({format_bytes(minimum)}, {bits} bits per weight){reason}."
            )
        if self.is_fixed:
            return minimum, f"the formats as given for every matrix, which take {minimum:,} bytes"
        if budget is not None:
            return budget, f"the most faithful file within {budget:,} bytes"
        if max_kl is not None:
            return None, f"the smallest file with a KL of at most {max_kl:g}"
        is_small = self.target.source.parameter_count < _SMALL_MODEL_PARAMETERS
        size = self.count_bytes(bits := _SMALL_MODEL_BITS if is_small else _DEFAULT_BITS)
        basis = f"{bits} bits for each matrix weight" if size > minimum else "the smallest possible"
        return size, f"no size was given, so {format_bytes(size)}: {basis}"

    def is_rotation_useful(self, budget: int | None, max_kl: float | None) -> bool:
        """Return whether most block weights will have few bits, and no rotation of their own."""
        total_count = eligible_count = 0
        for name in filter(self.target.source.get_block, self.target.matrices):
            count, format = math.prod(self.target.matrices[name]), self.candidate_formats[name][0]
            total_count += count
            if format.bits_per_weight <= _MAX_ROTATION_BITS and not is_rotated(format):
                eligible_count += count
        is_small = budget is not None and budget <= self.count_bytes(_MAX_ROTATION_BITS)
        return 2 * eligible_count > total_count and (is_small or (max_kl or 0) >= _MIN_ROTATION_KL)
