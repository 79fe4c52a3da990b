"""Each matrix's candidate formats, from its shape and the user's `--format` and `--set`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

from menobit.calibration.interfaces import TargetConstraints
from menobit.formats import Format
from menobit.patterns import match_names
lazy from menobit.targets.base import Target

_BITS_TOLERANCE = 0.01  # per weight: a superblock's scale costs less than this


@dataclass(frozen=True)
class Substitution:
    matrix: str
    requested: Format
    used: Format
    reason: str


def list_fused_groups(target: TargetConstraints) -> list[tuple[str, ...]]:
    """Return every matrix, grouped with any that must share its format."""
    group_by_name = {name: group for group in target.fused_groups for name in group}
    return list(dict.fromkeys(group_by_name.get(name, (name,)) for name in target.matrices))


def merge_groups(
    groups: list[tuple[str, ...]], is_merged: Callable[[str], bool]
) -> list[tuple[str, ...]]:
    """Join the groups in which `is_merged` holds for every name."""
    others = [group for group in groups if not all(map(is_merged, group))]
    merged = tuple(name for group in groups if all(map(is_merged, group)) for name in group)
    return [*others, merged] if merged else others


def resolve_candidate_formats(
    target: Target, format: str | None, overrides: Iterable[tuple[str, str]]
) -> tuple[dict[str, list[Format]], list[Substitution]]:
    """`format` applies to all but the embeddings and heads. Later `overrides` win."""
    requested, overridden = dict[str, Format](), dict[str, Format]()
    parse_format = cache(target.parse_format)
    if format is not None:
        requested = dict.fromkeys(target.matrices, parsed := parse_format(format))
        for name in filter(target.source.is_outside_blocks, target.matrices):
            requested[name] = target.get_embedding_format(parsed)
    for pattern, name in overrides:
        overridden |= dict.fromkeys(match_names(pattern, target.matrices), parse_format(name))
    requested |= overridden
    groups, list_formats = list_fused_groups(target), cache(target.list_formats)
    if target.allocates_one_format:
        groups = merge_groups(groups, lambda n: n not in overridden and len(list_formats(n)) > 1)
    candidates, substitutions = dict[str, list[Format]](), []
    for group in groups:
        shared = set.intersection(*({*list_formats(name)} for name in group))
        formats = [entry for entry in list_formats(group[0]) if entry in shared]
        if fixed := {name: requested[name] for name in group if name in requested}:
            widest = used = max(fixed.values(), key=lambda entry: entry.bits_per_weight)
            reasons = (target.get_incompatibility(name, widest) for name in group)
            if reason := next(filter(None, reasons), None):
                minimum = widest.bits_per_weight - _BITS_TOLERANCE
                used = next((f for f in formats if f.bits_per_weight >= minimum), formats[-1])
            reason = reason or f"{target.runtime} fuses matrices that must share a format"
            substitutions += [
                Substitution(n, f, used, reason) for n, f in fixed.items() if f != used
            ]
            formats = [used]
        formats.sort(key=partial(count_group_bytes, target, group))
        candidates |= dict.fromkeys(group, formats)
    return {name: candidates[name] for name in target.matrices}, substitutions


def count_group_bytes(target: TargetConstraints, group: tuple[str, ...], format: Format) -> int:
    return sum(target.get_tensor_bytes(name, format) for name in group)
