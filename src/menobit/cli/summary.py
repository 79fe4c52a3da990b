"""Summaries of a `Plan` and a `Result`, as text or as JSON records."""

import textwrap
from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

from menobit.cli.tables import format_table, get_name_pattern
from menobit.evaluation.terms import get_task_terms
from menobit.evaluation.verdict import get_verdict
from menobit.pipeline.plan import Plan
from menobit.pipeline.recipe import ROTATED
from menobit.pipeline.result import Result
from menobit.report.saving import get_report_paths
from menobit.sizes import format_bytes
from menobit.targets.format_lists import abbreviate_widths

_LINE_LENGTH = 88
_MAY_ROTATE = "rotated if the architecture allows it and that helps; --keep-stream turns that off"


def serialize_plan(plan: Plan) -> dict[str, Any]:
    candidates = plan.candidate_formats
    return {
        "model": plan.source.name,
        "runtime": plan.target.runtime,
        **asdict(plan.target.settings),
        "family": plan.target.family,
        "task": plan.source.task.kind.value,
        "parameters": plan.source.parameter_count,
        "goal": plan.goal,
        "budget_bytes": plan.budget,
        "smallest_bytes": plan.smallest_bytes,
        "effort": plan.config.name,
        "stream": plan.recipe.stream,
        "device": str(plan.device),
        "calibration": plan.dataset.description,
        "calibration_length": plan.settings.calibration_length,
        "requirements": plan.requirements,
        "estimates": asdict(plan.estimates),
        "choices": {name: [f.name for f in formats] for name, formats in candidates.items()},
        "substitutions": [
            {"matrix": s.matrix, "asked": s.requested.name, "used": s.used.name, "reason": s.reason}
            for s in plan.substitutions
        ],
        "notes": plan.notes,
    }


def format_plan(plan: Plan, list_matrices: bool = True) -> str:
    source, target, estimates = plan.source, plan.target, plan.estimates
    memory, disk = format_bytes(estimates.memory_bytes), format_bytes(estimates.disk_bytes)
    duration = f"about {_format_duration(estimates.seconds)} on {plan.device}"
    cost = f"{duration}, {memory} of memory and {disk} of disk (effort: {plan.config.name})"
    flags = [
        f"--{name.replace('_', '-')} {value}"
        for name, value in asdict(target.settings).items()
        if value not in ("", 1) and name != "reparameterize"
    ]
    projector, projector_path = target.projector, plan.destination.projector_path
    output_type = "directory" if target.writes_directory else "file"
    rows = [
        ("Model", f"{source.name} ({target.family}, {source.parameter_count:,} parameters)"),
        ("Task", source.task.kind.value),
        ("Output", f"the {output_type} {plan.destination.path}"),
        *(
            [("Projector", f"{projector_path}, {format_bytes(projector.nbytes)} more")]
            if projector
            else []
        ),
        ("Runtime", ", ".join([target.runtime, *flags])),
        *(
            ("Requires" if plan.planner.is_fixed else "May require", text)
            for text in plan.requirements
        ),
        ("Goal", plan.goal),
        ("Minimum size", f"{plan.smallest_bytes:,} bytes ({format_bytes(plan.smallest_bytes)})"),
        ("Calibration", plan.dataset.description),
        ("Basis", "the original's, so it is a drop-in" if plan.is_drop_in else "reparameterized"),
        *([("Hidden states", _MAY_ROTATE)] if plan.recipe.stream == ROTATED else []),
        ("Cost", f"{cost}, after any download"),
        ("Minimum memory", format_bytes(estimates.least_memory_bytes)),
    ]
    lines = [format_table(rows), *(["", _format_matrices(plan)] if list_matrices else [])]
    substituted = defaultdict(list)
    for entry in plan.substitutions:
        substituted[entry.requested.name, entry.used.name, entry.reason].append(entry.matrix)
    for (requested, used, reason), names in substituted.items():
        patterns = ", ".join(dict.fromkeys(map(get_name_pattern, names)))
        lines.append(f"Note: {used} replaces {requested} where {reason}: {patterns}.")
    return "\n".join([*lines, *(f"Note: {note}" for note in plan.notes), ""])


def format_result(plan: Plan, result: Result) -> str:
    terms = get_task_terms(result.task)
    format_counts = Counter(result.formats.values()).most_common()
    details = [
        ("Matrices", ", ".join(f"{count} {name}" for name, count in format_counts)),
        ("Recipe", str(result.recipe_path)),
        ("Card", str(plan.destination.card_path)),
        ("Report", str(get_report_paths(result.path)[1])),
        ("Run it", result.usage),
    ]
    headline = (
        f"Wrote and verified {result.path} in {_format_duration(result.seconds)}: {result.bytes:,} "
        f"bytes ({format_bytes(result.bytes)}), {result.bits_per_weight:.2f} bits per weight."
    )
    score_table = format_table(result.tabulate_scores())
    explanation = f"{terms.kl_explanation} Each further bit per weight reduces KL to about a third."
    behavior = asdict(result.behavior) if result.behavior else None
    summary, caveats = get_verdict(result.task, asdict(result.score), behavior)
    lines = [headline, summary, *caveats, "", score_table, ""]
    if rows := result.tabulate_behavior():
        lines += [format_table(rows), ""]
    lines += [*textwrap.wrap(explanation, _LINE_LENGTH), ""]
    return "\n".join([*lines, format_table(details), *(f"Note: {note}" for note in result.notes)])


def _format_matrices(plan: Plan) -> str:
    counts = Counter(
        (
            get_name_pattern(name),
            plan.target.matrices[name],
            " ".join(abbreviate_widths(f.name for f in formats)),
        )
        for name, formats in plan.candidate_formats.items()
    )
    rows = [
        (pattern, str(count), "{} x {}".format(*shape), format_names)
        for (pattern, shape, format_names), count in counts.items()
    ]
    return format_table([("Matrix", "Count", "Shape", "Candidate formats"), *rows])


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
