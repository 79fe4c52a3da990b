"""Rendering Jinja templates to HTML, with every value escaped."""

from pathlib import Path
from typing import Any

import plotly
from jinja2 import Environment, PackageLoader, StrictUndefined

from menobit.sizes import format_bytes

_PLOTLY_PATH = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
ASSET_PATHS = {path.name: path for path in (_PLOTLY_PATH, *Path(__file__).parent.glob("static/*"))}


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, with a Unicode minus sign."""
    rounded = float(f"{value:.{digits}g}") + 0.0  # adding 0.0 turns -0.0 into 0.0
    return f"{rounded:.{max(digits, 6)}g}".replace("-", "−").replace("e−0", "e−")


_TEMPLATES = Environment(
    loader=PackageLoader("menobit.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    number=format_number, integer="{:,}".format, percent="{:.1%}".format, size=format_bytes
)


def render_page(name: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def render_macro(name: str, macro: str, /, *values: Any) -> str:
    return str(getattr(_TEMPLATES.get_template(f"{name}.html").module, macro)(*values))
