"""Which tensors were quantized, left unquantized or omitted."""

import math
import re
from collections.abc import Mapping

from menobit.targets.base import Target

UNQUANTIZED, OMITTED = "unquantized", "omitted"
_MAX_LISTED_NAMES = 8


def get_coverage(target: Target, formats: Mapping[str, str]) -> dict[str, str]:
    defaults = {n: OMITTED if target.is_omitted(n) else UNQUANTIZED for n in target.source.shapes}
    return defaults | dict(formats)


def get_coverage_notes(target: Target, unreached: list[str]) -> list[str]:
    """Describe unquantized matrices, omitted tensors and experts without calibration tokens."""
    source, notes = target.source, []
    unquantized = {
        name: math.prod(shape)
        for name, shape in source.shapes.items()
        if len(shape) > 1 and name not in target.matrices and name not in source.buffers
        if not target.is_omitted(name)
    }
    if unquantized:
        names = _join_names([*dict.fromkeys(re.sub(r"\.\d+\.", ".*.", key) for key in unquantized)])
        percent = 100 * sum(unquantized.values()) / source.parameter_count
        notes.append(f"Besides vectors, {percent:.2g}% of the weights stay unquantized: {names}.")
    if omitted_keys := [key for key in source.unused_keys if key not in target.mtp_keys]:
        notes.append(
            "The model never uses these stored tensors, and a runtime may refuse a model that has "
            f"them, so they were left out: {_join_names(omitted_keys)}."
        )
    if unreached:
        notes.append(
            f"No calibration token reached {len(unreached):,} of the experts, which got plain "
            f"rounding: {_join_names(unreached)}. More varied text may reach them."
        )
    return notes


def _join_names(names: list[str]) -> str:
    rest = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if names[_MAX_LISTED_NAMES:] else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + rest
