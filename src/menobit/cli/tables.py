"""Comparisons and inspections as text. This does not import torch, so that `inspect` is fast."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from menobit.cli.terminal import escape_control_characters
from menobit.sizes import format_bytes
lazy from menobit.api.comparison import Comparison
lazy from menobit.evaluation.behavior import format_behavior
lazy from menobit.evaluation.metrics import Score
lazy from menobit.evaluation.terms import TaskTerms, get_task_terms
lazy from menobit.evaluation.verdict import get_verdict
lazy from menobit.inspection.summary import Inspection

_KL_HEADINGS = {"kl": "Mean KL", "kl_median": "Median KL", "kl_p99": "99th percentile"}


def format_comparisons(comparisons: Sequence[Comparison]) -> str:
    first, terms = comparisons[0], get_task_terms(comparisons[0].task)

    def format_scores(title: str, scores: Sequence[Score], with_sizes: bool = False) -> str:
        rows = []
        for entry, score in zip(comparisons, scores, strict=True):
            sizes = {"Bytes": f"{entry.bytes:,}", "Bits": f"{entry.bits_per_weight:.2f}"}
            cells = _format_score(asdict(score), terms)
            rows.append({title: entry.candidate} | (sizes if with_sizes else {}) | cells)
        if (perplexity := scores[0].original_perplexity) is not None:
            original = {title: "(original)", "Perplexity": f"{perplexity:.3f}"}
            rows.append(dict.fromkeys(rows[0], "") | original)
        return format_table([[*rows[0]], *([*row.values()] for row in rows)])

    lines = [format_scores("Candidate", comparisons, with_sizes=True)]
    for domain in first.domains if len(first.domains) > 1 else ():
        scores = [entry.domains[domain] for entry in comparisons]
        lines += ["", format_scores(domain.capitalize(), scores)]
    for entry in comparisons:
        lines += ["", *_format_verdict(asdict(entry))]
    if first.perplexity is None:
        extent = f"On {first.tokens:,} {terms.units}, from {first.windows:,} samples."
        return "\n".join([*lines, "", f"{extent} ± is one standard error.", terms.kl_explanation])
    extent = f"{first.windows:,} sequence{'s' * (first.windows > 1)} of up to {first.context:,}"
    lines += ["", f"On {first.tokens:,} tokens, in {extent}. KL is in nats, ± one standard error."]
    if first.runtime:
        lines.append(f"The candidates ran in {first.runtime}, with its rounding of activations.")
    if first.loops is None:
        lines.append("Loop detection was skipped. --answers runs it, using 4 bytes per parameter.")
    lines += [
        f"Warning: {entry.candidate} falls into a loop in {entry.loops} of {len(entry.answers)} "
        "answers where the original does not."
        for entry in comparisons
        if entry.loops
    ]
    return "\n".join(lines)


def _format_verdict(record: dict[str, Any]) -> list[str]:
    summary, caveats = get_verdict(record["task"], record, behavior := record["behavior"])
    details = format_table([*format_behavior(behavior).items()]).splitlines() if behavior else []
    heading = f"{escape_control_characters(record['candidate'])}: {summary}"
    return [heading, *(f"  {line}" for line in (*caveats, *details))]


def _format_score(score: dict[str, Any], terms: TaskTerms) -> dict[str, str]:
    cells = {}
    for field, heading in _KL_HEADINGS.items():
        stderr = score[f"{field}_stderr"]
        cells[heading] = f"{score[field]:.4f}" + ("" if stderr is None else f" ± {stderr:.4f}")
    cells |= terms.format_agreement(score)
    return cells | (
        {} if score["perplexity"] is None else {"Perplexity": f"{score['perplexity']:.3f}"}
    )


def format_inspection(model: Inspection, list_tensors: bool) -> str:
    """Tabulate each tensor if `list_tensors`, and otherwise each name pattern and format."""

    def format_share(size: int) -> tuple[str, str]:
        return f"{size:,}", f"{size / model.bytes:.1%}"

    groups, rows = defaultdict(list), []
    for tensor in model.tensors:
        name = tensor.name if list_tensors else get_name_pattern(tensor.name)
        groups[name, tensor.format].append(tensor)
    for key, tensors in groups.items() if list_tensors else sorted(groups.items()):
        size = sum(tensor.bytes for tensor in tensors)
        bits = 8 * size / max(sum(tensor.weight_count for tensor in tensors), 1)
        rows.append((*key, str(len(tensors)), f"{bits:.2f}", *format_share(size)))
    parts = [(part.capitalize(), *format_share(size)) for part, size in model.parts.items()]
    lines = [
        f"{model.path}: {model.kind}, {model.parameters:,} parameters, {model.bytes:,} bytes",
        "",
        format_table([("Tensor", "Format", "Count", "Bits", "Bytes", "Share"), *rows], 2),
        "",
        format_table([("Component", "Bytes", "Share"), *parts], 1),
        "",
        f"Nominal: {model.nominal_bits:.2f} bits per weight, {model.nominal_ratio:.2f}× smaller "
        f"than FP16. Effective: {model.bits_per_weight:.2f} bits, {model.real_ratio:.2f}× smaller.",
    ]
    if memory := model.memory:
        lines.append(
            f"Memory at {memory.context:,} tokens: {format_bytes(memory.weights)} of weights + "
            f"{format_bytes(memory.kv_cache)} of KV cache + about {format_bytes(memory.working)} "
            f"of working space = {format_bytes(memory.total)}."
        )
    return "\n".join([*lines, *(f"Note: {note}" for note in model.notes)])


def get_name_pattern(name: str) -> str:
    """Return the glob that matches the tensor `name` in every block, as `--set` takes it."""
    return re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight")


def format_table(rows: Sequence[Sequence[str]], right_align_from: float = float("inf")) -> str:
    """Pad the cells. Columns with an index of at least `right_align_from` are right-aligned."""
    rows = [[*map(escape_control_characters, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if i < right_align_from else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, specs, strict=True)).rstrip() for row in rows)
