"""The model view: one matrix, its input activations, and each method's error on it."""

from urllib.parse import urlencode

import torch
from torch import Tensor

from menobit.algorithms.activations import OUTLIER_THRESHOLD
from menobit.api.analysis import analyze, outlier_channels
from menobit.report import charts
from menobit.report.charts import ACCENT, MUTED, SECONDARY, Figure, create_axis, create_figure
from menobit.report.workbench.controls import Controls, FormatSettings
from menobit.report.workbench.layers import METHODS, LayerAnalyzer, LayerConfig, LayerMetrics
from menobit.report.workbench.messages import MessageWriter

ACTIVATIONS = {"none": "Not quantized", "int8": "int8", "fp8-e4m3": "FP8 E4M3", "int4": "int4"}
_MAX_HEATMAP_SHAPE = 64, 96
_HISTOGRAM_BIN_COUNT = 81
_MAX_LINK_WEIGHT_COUNT = 4096


def render_view(analyzer: LayerAnalyzer, controls: Controls, writer: MessageWriter) -> None:
    layer = controls.get_choice("layer", analyzer.matrices)
    format = FormatSettings.from_controls(controls)
    activations = controls.get_choice("activations", ACTIVATIONS)
    baseline = LayerConfig(layer, format.name, None if activations == "none" else activations)
    configs = {method: baseline._replace(method=method) for method in METHODS}
    requested_method = controls.get_text("measure") and controls.get_choice("measure", METHODS)

    weight = analyzer.read_weight(layer)
    absmax = float(weight.abs().max())
    sigmas = absmax / (float(weight.square().mean().sqrt()) or 1.0)
    analysis = analyze(weight, format.name)
    warnings = format.get_warnings(analysis.bill)
    writer.send_html("grouping", format.group_size, weight.shape[1])
    writer.send_html("summary", baseline, weight.shape, analysis, sigmas, warnings)
    writer.send_figure("magnitudes", _plot_magnitudes(weight))
    writer.send_figure("histogram", _plot_histogram(weight, absmax))
    writer.send_html("row", *_link_row(weight, controls), weight.shape[1], _MAX_LINK_WEIGHT_COUNT)

    inputs = analyzer.get_inputs(layer, writer.start_stage)
    outliers, peaks = outlier_channels(inputs.calibration), inputs.calibration.abs().amax(0)
    writer.send_figure("channels", _plot_channels(peaks.tolist(), outliers))
    writer.send_html("outliers", outliers, float(peaks.median()), len(peaks), OUTLIER_THRESHOLD)

    layer_metrics: dict[str, LayerMetrics | None] = dict.fromkeys(METHODS)

    def send_methods() -> None:
        model_metrics = {name: analyzer.model_metrics.get(configs[name]) for name in METHODS}
        writer.send_html("methods", layer_metrics, model_metrics, *map(len, inputs))

    advance = writer.start_stage("Evaluating each method", len(configs))
    for method, config in configs.items():
        layer_metrics[method] = analyzer.evaluate_layer(config)
        advance(1)
        if not requested_method:  # otherwise the table is complete, and its button has the focus
            send_methods()
    if requested_method:
        if configs[requested_method] not in analyzer.model_metrics:
            analyzer.evaluate_model(configs[requested_method], writer.start_stage)
        send_methods()


def _plot_magnitudes(weight: Tensor) -> Figure:
    shape = [*map(min, _MAX_HEATMAP_SHAPE, weight.shape, strict=True)]
    heatmap = {
        "type": "heatmap",
        "z": torch.nn.functional.adaptive_max_pool2d(weight.abs()[None], shape)[0].tolist(),
        "dy": weight.shape[0] / shape[0],
        "dx": weight.shape[1] / shape[1],
        "colorscale": [[0, "var(--card)"], [0.55, ACCENT], [1, SECONDARY]],
        "zmin": 0,
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hovertemplate": "near row %{y:.0f}, column %{x:.0f}: %{z:.3g}<extra></extra>",
    }
    yaxis = create_axis("Output", autorange="reversed")
    return create_figure([heatmap], create_axis("Input channel"), yaxis, margin={"t": 8, "r": 56})


def _plot_histogram(weight: Tensor, absmax: float) -> Figure:
    counts, edges = torch.histogram(weight, _HISTOGRAM_BIN_COUNT, range=(-absmax, absmax))
    centres = ((edges[1:] + edges[:-1]) / 2).tolist()
    bars = {"type": "bar", "x": centres, "y": counts.tolist(), "marker": {"color": ACCENT}}
    yaxis = create_axis("Count", type="log", dtick=1)
    return create_figure([bars], create_axis("Weight"), yaxis, margin={"t": 8})


def _link_row(weight: Tensor, controls: Controls) -> tuple[int, str]:
    """Return the index of the row with the largest weight, and its URL in the vector view."""
    row = int(weight.abs().amax(1).argmax())
    numbers = " ".join(f"{value:.6g}" for value in weight[row, :_MAX_LINK_WEIGHT_COUNT].tolist())
    settings = {name: controls.get_text(name) for name in ("kind", "bits", "group", "scheme")}
    return row, "/#" + urlencode(settings | {"source": "pasted", "numbers": numbers})


def _plot_channels(peaks: list[float], outliers: dict[int, float]) -> Figure:
    threshold = [OUTLIER_THRESHOLD] * 2
    traces = [
        charts.plot_line("Peak", [*range(len(peaks))], peaks, ACCENT, width=1),
        charts.plot_line("Threshold", [0, len(peaks) - 1], threshold, MUTED, dash="dot", width=1),
        charts.plot_markers("Outlier", [*outliers], [*outliers.values()], SECONDARY, size=5),
    ]
    yaxis = create_axis("Largest magnitude", **charts.select_axis_scale(peaks + threshold))
    return create_figure(traces, create_axis("Input channel", showgrid=False), yaxis)
