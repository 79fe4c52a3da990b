"""Self-contained HTML reports, rendered from their JSON records."""

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from menobit.evaluation.behavior import format_behavior
from menobit.evaluation.terms import get_task_terms
from menobit.evaluation.verdict import get_verdict
from menobit.models.loading.task_detection import TaskKind
from menobit.report import charts, commands
from menobit.report.charts import ACCENT, MUTED, TEXT, Figure
from menobit.report.pages import ASSET_PATHS, render_page
from menobit.report.redaction import Record

_KL_RATIO_PER_BIT = 3  # one more bit per weight divides the KL by about this


class LayerCell(NamedTuple):
    name: str
    format: str
    kl: float


def render_report(record: Record) -> str:
    blocks, outer_cells = _group_layers(record)
    cells = [*outer_cells, *(cell for block in blocks.values() for cell in block.values())]
    return _render_document(
        "report",
        **record,
        verdict=get_verdict(record["task"], record["score"], record["behavior"]),
        smaller=commands.suggest_smaller(record),
        more_faithful=commands.suggest_more_faithful(record),
        placeholders=commands.list_placeholders(record),
        size_figure=_plot_size_estimates(record),
        blocks=blocks,
        columns=list(dict.fromkeys(name for block in blocks.values() for name in block)),
        outer_cells=outer_cells,
        max_cell_kl=max((cell.kl for cell in cells), default=0),
    )


def render_comparison(model: str, records: list[Record]) -> str:
    trace = _plot_measurements("Measured", records) | {"text": [*range(1, len(records) + 1)]}
    figure = _create_size_figure([trace], records[0]["task"], showlegend=False)
    return _render_document(
        "comparison",
        task=records[0]["task"],
        model=model,
        records=records,
        verdicts=[get_verdict(record["task"], record, record["behavior"]) for record in records],
        best_index=min(range(len(records)), key=lambda index: records[index]["kl"]),
        dominating_indices=[_find_dominating_index(record, records) for record in records],
        size_figure=figure,
    )


def _find_dominating_index(record: Record, records: list[Record]) -> int | None:
    """Return the index of the most faithful candidate that is no larger, if it beats `record`."""
    kl, index = min((r["kl"], i) for i, r in enumerate(records) if r["bytes"] <= record["bytes"])
    return index if kl < record["kl"] else None


def _render_document(name: str, task: str, **values: Any) -> str:
    terms, is_generation = get_task_terms(task), task == TaskKind.GENERATION
    values |= {"terms": terms, "is_generation": is_generation, "format_behavior": format_behavior}
    return render_page(name, assets=ASSET_PATHS, **values)


def _group_layers(record: Record) -> tuple[dict[str, dict[str, LayerCell]], list[LayerCell]]:
    """Return each block's cells by relative name, and the cells outside the blocks.

    All of a block's experts share one cell for each projection.
    """
    blocks: dict[str, dict[str, LayerCell]] = defaultdict(dict)
    outer_cells, groups = [], defaultdict(list)
    for name in record["formats"]:
        groups[re.sub(r"(?<=\.experts\.)\d+", "*", name).removesuffix(".weight")].append(name)
    for pattern, names in groups.items():
        counts = Counter(record["formats"][name] for name in names).most_common()
        label = ", ".join(f"{count} {format}" if names[1:] else format for format, count in counts)
        cell = LayerCell(pattern, label, sum(record["damage"][name] for name in names))
        if match := re.match(r"(.*?\.\d+)\.(.+)", pattern):
            blocks[match[1]][match[2]] = cell
        else:
            outer_cells.append(cell)
    if len({name.rpartition(".")[0] for name in blocks}) == 1:  # an encoder-decoder has two stacks
        blocks = {name.rpartition(".")[2]: cells for name, cells in blocks.items()}
    return blocks, outer_cells


def _plot_size_estimates(record: Record) -> Figure:
    size, kl, estimates = record["bytes"], record["score"]["kl"], record["other_sizes"]
    if len(estimates) < 2:  # no other format was evaluated
        bit_size = record["parameters"] / 8  # the bytes of one bit per weight
        estimates = [(size + bits * bit_size, kl / _KL_RATIO_PER_BIT**bits) for bits in (-1, 0, 1)]
    points = [(x, y) for x, y in estimates if size / 2 <= x <= 2 * size and y > kl / 100]
    megabytes, kls = [x / 1e6 for x, _ in points], [y for _, y in points]
    line = charts.plot_line("Other sizes, estimated", megabytes, kls, MUTED, dash="dash")
    marker = _plot_measurements("This output, measured", [record["score"] | {"bytes": size}])
    return _create_size_figure([line, marker], record["task"])


def _plot_measurements(name: str, scores: list[Record]) -> Figure:
    sizes, kls, stderrs = ([score[key] for score in scores] for key in ("bytes", "kl", "kl_stderr"))
    return charts.plot_markers(name, [size / 1e6 for size in sizes], kls, ACCENT, size=11) | {
        "mode": "markers+text",
        "textposition": "middle right",
        "textfont": {"color": TEXT, "size": 14},
        "error_y": {"array": stderrs, "color": ACCENT, "thickness": 1},
    }


def _create_size_figure(traces: list[Figure], task: str, **layout: Any) -> Figure:
    kls = [kl for trace in traces for kl in trace["y"]]
    title = f"KL, in nats per {get_task_terms(task).unit}"
    yaxis = charts.create_axis(title, tickformat="~g", rangemode="tozero")
    if min(kls) > 0:
        yaxis |= charts.select_axis_scale(kls)
    return charts.create_figure(traces, charts.create_axis("Size, in MB"), yaxis, **layout)
