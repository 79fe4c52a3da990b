"""Glob patterns that select matrices by name."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from menobit.errors import MenobitError


def list_matching_names(pattern: str, names: Collection[str]) -> list[str]:
    """Return the `names` that `pattern` matches, in full or after a dot. `.weight` is optional."""
    if pattern in names:
        return [pattern]
    prefixes = [""] if f"{pattern}.weight" in names else ["", "*."]  # "0" must not match "a.0"
    globs = [f"{prefix}{pattern}{end}" for prefix in prefixes for end in ("", ".weight")]
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def match_names(pattern: str, names: Collection[str]) -> list[str]:
    """Like `list_matching_names`, but raise `MenobitError` if nothing matches."""
    if matches := list_matching_names(pattern, names):
        return matches
    name_list = list(names)
    examples = ", ".join(dict.fromkeys([*name_list[:2], *name_list[-1:]]))
    raise MenobitError(
        f"{pattern!r} matches no matrix. Example names: {examples}. "
        "Use * for the rest of a name, as in 'layers.0.*'. "
        "A tied head is matched by its embedding's name."
    )
