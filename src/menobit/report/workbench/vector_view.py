"""The vector view: the selected format first, and then a sweep over group sizes and bit widths."""

from contextlib import suppress
from typing import Any

from menobit.report import charts
from menobit.report.charts import ACCENT, GRID, MUTED, SECONDARY, TEXT, Figure, create_axis
from menobit.report.pages import format_number
from menobit.report.workbench import vector
from menobit.report.workbench.controls import ControlError, Controls, FormatSettings
from menobit.report.workbench.messages import MessageWriter
from menobit.report.workbench.pasted.commas import COMMA_MODES
from menobit.report.workbench.pasted.reader import MAX_WEIGHT_COUNT
from menobit.report.workbench.presets import PRESETS
from menobit.report.workbench.vector import QuantizedVector, VectorConfig, VectorMetrics
from menobit.sizes import ceil_div

_PAGE_SIZE = 64  # weights in the plot and the element table, and rows of the group table
_MAX_LEVEL_LINES = 512  # above this, the plot has only each group's lowest and highest level
TEMPLATE_VALUES: dict[str, Any] = {
    "presets": PRESETS,
    "clips": vector.CLIPS,
    "comma_modes": COMMA_MODES,
    "page_size": _PAGE_SIZE,
    "max_injected_count": vector.MAX_INJECTED_COUNT,
}


def render_view(controls: Controls, writer: MessageWriter) -> None:
    config, bit_budget = VectorConfig.from_controls(controls), None
    with suppress(ControlError):  # raised again by the sweep, after the parts that need no budget
        bit_budget = _parse_bit_budget(controls)
    length, group_size = len(config.vector.values), config.format.group_size
    max_start = (length - 1) // _PAGE_SIZE * _PAGE_SIZE
    start = min(controls.get_integer("start", "The start index", 0, MAX_WEIGHT_COUNT), max_start)
    page = range(start, min(start + _PAGE_SIZE, length))

    quantized = QuantizedVector(config)
    warnings = config.format.get_warnings(quantized.storage)
    writer.send_message({"limits": {"start": max_start}})
    writer.send_html("description", config.vector.description)
    writer.send_html("grouping", FormatSettings.from_controls(controls).group_size, length)
    writer.send_html("summary", quantized, bit_budget, warnings)
    group_count = ceil_div(length, group_size)
    groups = [*map(quantized.describe_group, range(start // group_size, group_count)[:_PAGE_SIZE])]
    writer.send_figure("levels", _plot_levels(quantized, page, groups))
    writer.send_html("groups", quantized, groups, group_count)
    writer.send_html("elements", quantized, _list_elements(quantized, page))
    _sweep_formats(config, controls, writer)


def _parse_bit_budget(controls: Controls) -> float:
    return controls.get_number("ceiling", "The bit budget", 1, 64)


def _list_elements(quantized: QuantizedVector, page: range) -> list[tuple[float, ...]]:
    """Return `(index, weight, transformed, code, decoded, error, is_outlier)` for each weight."""
    inputs = quantized.weights, quantized.transformed
    outputs = quantized.tensor.codes, quantized.decoded, quantized.errors, quantized.is_outlier
    return [*zip(page, *(column[page].tolist() for column in inputs + outputs), strict=True)]


def _plot_levels(
    quantized: QuantizedVector, page: range, groups: list[vector.GroupStatistics]
) -> Figure:
    groups = [group for group in groups if group.indices.start < page.stop]
    # Round-to-nearest with an absmax scale never uses a signed codebook's lowest level.
    max_level = quantized.codebook.levels[-1]
    levels = [level for level in quantized.codebook.levels if abs(level) <= max_level]
    if len(levels) * len(groups) > _MAX_LEVEL_LINES:
        levels = [levels[0], levels[-1]]
    lines = [
        (max(g.indices.start, page.start) - 0.35, y, min(g.indices.stop, page.stop) - 0.65, y)
        for g in groups
        for y in (g.offset + g.scale * level for level in levels)
    ]
    outliers = [index for index in page if quantized.is_outlier[index]]
    inliers = [index for index in page if index not in outliers]
    original, peaks = (quantized.transformed[indices].tolist() for indices in (inliers, outliers))
    decoded = quantized.tensor.unpack().dequantize()[0, inliers].tolist()
    # Outliers are clamped to the plot's edge, since their true values would compress the y axis.
    heights = [line[1] for line in lines] + original
    margin = 0.07 * (max(heights) - min(heights)) or 1.0
    low, high = min(heights) - margin, max(heights) + margin
    clamped = [min(high, max(low, y)) for y in peaks]
    errors = [*zip(inliers, original, inliers, decoded, strict=True)]
    name = "Rotated" if quantized.config.is_rotated else "Weight"
    traces = [
        charts.plot_segments("Levels", lines, GRID, width=1),
        charts.plot_segments("Error", errors, SECONDARY),
        charts.plot_markers(name, inliers, original, TEXT, symbol="circle-open", size=8),
        charts.plot_markers("Decoded", inliers, decoded, ACCENT, size=6),
        charts.plot_markers("FP16 outlier", outliers, clamped, SECONDARY, symbol="diamond", size=11)
        | {"mode": "markers+text", "textposition": "middle right", "hoverinfo": "x+text"}
        | {"text": [format_number(y, 4) for y in peaks]},
    ]
    xaxis = create_axis("Index", range=[page.start - 1, page.stop], showgrid=False)
    yaxis = {"range": [low - margin / 1.5, high + margin / 1.5], "showgrid": False}
    return charts.create_figure(traces, xaxis, yaxis, margin={"l": 44, "t": 60})


def _sweep_formats(config: VectorConfig, controls: Controls, writer: MessageWriter) -> None:
    length, element_type = len(config.vector.values), config.format.element_type
    group_sizes = sorted({*(2**power for power in range(length.bit_length())), length})
    integer_types = [f"int{bits}" for bits in range(1, 9)]
    advance = writer.start_stage("Evaluating other formats", len(integer_types) + 3)

    def sweep_group_sizes(**changes: Any) -> list[VectorMetrics]:
        configs = [config.replace_format(group_size=size, **changes) for size in group_sizes]
        results = [*map(vector.evaluate_config, configs)]
        advance(1)
        return results

    tradeoff = _plot_tradeoff(sweep_group_sizes(), vector.evaluate_config(config))
    writer.send_figure("tradeoff", tradeoff)
    # An offset costs as much as a scale, so equal bytes means an asymmetric group twice as large.
    integer_type = element_type if element_type in integer_types else "int8"
    symmetric = sweep_group_sizes(element_type=integer_type, is_asymmetric=False)
    asymmetric = sweep_group_sizes(element_type=integer_type, is_asymmetric=True)
    by_bytes = {result.storage.bytes: result for result in asymmetric}
    pairs = [(result, by_bytes.get(result.storage.bytes)) for result in symmetric]
    writer.send_html("schemes", integer_type, [pair for pair in pairs if pair[1]])

    bit_budget, best, smallest = _parse_bit_budget(controls), {}, {}
    for name in dict.fromkeys([*integer_types, element_type]):
        results = sweep_group_sizes(element_type=name)
        feasible = [result for result in results if result.storage.bits_per_weight <= bit_budget]
        best[name], smallest[name] = _select_best(feasible), min(feasible, default=None)
    zero_types = [name for name in best if config.format._replace(element_type=name).is_all_zero]
    usable = [result for name, result in best.items() if result and name not in zero_types]
    scheme = "asymmetric" if config.format.is_asymmetric else "symmetric"
    writer.send_html("widths", best, smallest, _select_best(usable), bit_budget, scheme, zero_types)


def _select_best(results: list[VectorMetrics]) -> VectorMetrics | None:
    return min(results, key=lambda result: (result.mse, result.storage.bits), default=None)


def _plot_tradeoff(results: list[VectorMetrics], selected: VectorMetrics) -> Figure:
    sizes, storages, errors = zip(*results, strict=True)
    byte_counts, baseline = [s.bytes for s in storages], [2 * selected.storage.weights] * 2
    style = {"mode": "lines+markers", "cliponaxis": False}
    point = [selected.group_size], [selected.mse]
    marker = charts.plot_markers("Selected", *point, TEXT, symbol="circle-open", size=15)
    traces = [
        charts.plot_line("Error", sizes, errors, SECONDARY, **style),
        charts.plot_line("Bytes", sizes, byte_counts, ACCENT, yaxis="y2", **style),
        charts.plot_line("FP16", [1, sizes[-1]], baseline, MUTED, yaxis="y2", dash="dot", width=1),
        marker | {"showlegend": False},
    ]
    xaxis = create_axis("Group size", type="log", tickvals=sizes if len(sizes) <= 7 else sizes[::3])
    yaxis = create_axis("Mean squared error", rangemode="tozero")
    yaxis2 = create_axis("Bytes", rangemode="tozero", showgrid=False, overlaying="y", side="right")
    yaxis2 |= {"tickmode": "auto", "tickformat": "~s"}
    return charts.create_figure(traces, xaxis, yaxis, yaxis2=yaxis2)
