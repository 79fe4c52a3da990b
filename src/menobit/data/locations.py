"""The syntax of a data set's location, and telling one from a sample of text."""

import os
import re

HUB_PREFIX = "hf://datasets/"
_MAX_PATH_LENGTH = 4096
# A short ASCII word, a path without spaces, or any name with the suffix of a data file.
_LOCATION = re.compile(
    r"(?a:[\w.-]{1,40})|[^\s/\\]*([/\\][^\s/\\]*)+"
    r"|.*\.(?i:txt|md|jsonl?|ndjson|csv|tsv|parquet|arrow|gz|zst|bz2|xz|zip)"
)


class Location(str):
    """A path or a hub data set's name from the command line, which is never taken for text."""


def resembles_location(text: object) -> bool:
    """Whether a string in a list may be meant as a location, even a mistyped one."""
    if not isinstance(text, str) or len(text) > _MAX_PATH_LENGTH or "\n" in text:
        return False
    return bool(_LOCATION.fullmatch(text)) or os.path.lexists(os.path.expanduser(text))  # noqa: PTH111


def split_selectors(location: str) -> tuple[str, tuple[str, ...]]:
    """Split `NAME[:CONFIG][:SPLIT]` into the name and the selectors."""
    match = re.fullmatch(r"(.*?)((?::[\w.-]+){0,2})", location, re.DOTALL)
    assert match is not None
    return match[1], tuple(match[2].split(":")[1:])
