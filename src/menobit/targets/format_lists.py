"""Shortening a list of format names for display."""

import re
from collections import defaultdict
from collections.abc import Iterable


def abbreviate_widths(names: Iterable[str]) -> list[str]:
    """Merge the names that differ only in three or more consecutive widths, as in int{2..8}-g64."""
    names, widths = list(names), defaultdict(list)
    matches = [re.fullmatch(r"int(\d)(-.+)", name) for name in names]
    for integer in filter(None, matches):
        widths[integer[2]].append(int(integer[1]))
    for index, match in enumerate(matches):
        if match and (bits := widths[match[2]])[2:] and max(bits) - min(bits) + 1 == len(bits):
            names[index] = f"int{{{min(bits)}..{max(bits)}}}{match[2]}"
    return list(dict.fromkeys(names))
