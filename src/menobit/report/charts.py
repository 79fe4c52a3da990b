"""Plotly figures as plain data. Colours are CSS variables of `static/style.css`.

Plotly interprets markup in labels, so no text from a user or a model may go into one.
"""

import math
from collections.abc import Sequence
from typing import Any

type Figure = dict[str, Any]
type Values = Sequence[Any]
ACCENT, SECONDARY = "var(--accent)", "var(--secondary)"
TEXT, MUTED, GRID = "var(--text)", "var(--muted)", "var(--grid)"


def create_figure(traces: Sequence[Figure], xaxis: Figure, yaxis: Figure, **layout: Any) -> Figure:
    return {"data": list(traces), "layout": {"xaxis": xaxis, "yaxis": yaxis, **layout}}


def create_axis(title: str, **settings: Any) -> Figure:
    return {"title": {"text": title}, **settings}


def select_axis_scale(values: Sequence[float]) -> Figure:
    """Return a logarithmic scale if `values` span a decade. A shorter one could have no tick.

    Each tick has its full value. Plotly's default labels both 0.2 and 2 as "2".
    """
    positive = [value for value in values if value > 0]
    decade_count = math.log10(max(positive) / min(positive))
    if decade_count < 1:
        return {"type": "linear"}
    return {"type": "log", "tickformat": "~g", "dtick": "D2" if decade_count < 4 else 1}


def plot_line(name: str, x: Values, y: Values, colour: str, **settings: Any) -> Figure:
    style = {"color": colour, "width": settings.pop("width", 2), "dash": settings.pop("dash", None)}
    return {"name": name, "x": x, "y": y, "mode": "lines", "line": style, **settings}


def plot_markers(name: str, x: Values, y: Values, colour: str, **marker: Any) -> Figure:
    return {"name": name, "x": x, "y": y, "mode": "markers", "marker": {"color": colour, **marker}}


def plot_segments(name: str, segments: Sequence[Values], colour: str, **settings: Any) -> Figure:
    """Plot `(x0, y0, x1, y1)` segments as one trace with gaps, which renders quickly."""
    x = [value for x0, _, x1, _ in segments for value in (x0, x1, None)]
    y = [value for _, y0, _, y1 in segments for value in (y0, y1, None)]
    return plot_line(name, x, y, colour, hoverinfo="skip", **settings)
