"""Parsing, formatting and checking sizes in bytes."""

import re
from decimal import Decimal
from numbers import Real

from menobit.errors import MenobitError

WORD_BITS = 32  # of the integers in which vLLM, MLX, GPTQ and AWQ store packed codes
_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE_PATTERN = re.compile(r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})(e\d{1,2})?\s*([a-z]*)")
_GROUPED_DIGITS_PATTERN = re.compile(r"\d{1,3}([,_ ]\d{3})+\s*(b|bytes)?")
_PRESET_PATTERN = re.compile(r"[IT]?Q\d\w{0,10}", re.ASCII)


def parse_size_or_preset(size: int | float | str) -> int | str:
    """Return bytes, or the upper-case name of what looks like one of llama-quantize's presets."""
    name = str(size).strip().upper()
    return name if _PRESET_PATTERN.fullmatch(name) else parse_size(size)


def parse_size(size: int | float | str) -> int:
    """Return `size` in bytes. A plain number is bytes, GB is 10⁹ and GiB is 2³⁰."""
    text = str(size).strip().lower().replace("e+", "e")
    if _GROUPED_DIGITS_PATTERN.fullmatch(text):
        text = re.sub(r"[,_ ]", "", text)
    match = _SIZE_PATTERN.fullmatch(text)
    if not match or match[3] not in _UNITS:
        raise MenobitError(
            f"The size {size!r} is unclear. Write bytes, or a number with a decimal point and a "
            "unit: 90897632, 700MB, 4.5GB or 4GiB."
        )
    return int(Decimal(match[1] + (match[2] or "")) * _UNITS[match[3]])


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{2 if size < 10 * scale else 1}f} {unit}"
    return f"{size:.0f} bytes"


def check_single_goal(**goals: object) -> None:
    """Check that at most one of the `goals` is set, and that a numeric one is positive."""
    specified = {name: value for name, value in goals.items() if value is not None}
    if len(specified) > 1:
        raise MenobitError(f"Give only one of {' and '.join(specified)}: each decides the size.")
    for name, value in specified.items():
        is_number = isinstance(value, Real)
        allows_str = name in ("size", "fit", "format")
        if (is_number or not allows_str) and not (is_number and 0 < value < 1e30):  # type: ignore[operator]
            raise MenobitError(f"{name} must be a finite number above zero, not {value!r}.")
