"""The messages that the server streams to a page while it renders a view."""

from collections.abc import Callable
from typing import Any, NamedTuple

from menobit.infra.progress import Advance
from menobit.report.charts import Figure
from menobit.report.pages import render_macro


class MessageWriter(NamedTuple):
    """Every method raises GreenletExit if the client has disconnected, which cancels the view."""

    view: str
    send_message: Callable[[dict[str, Any]], object]

    def send_html(self, part: str, *values: Any) -> None:
        """Fill the element whose id is `part` from the view's macro of the same name."""
        self.send_message({"part": part, "html": render_macro(f"{self.view}_parts", part, *values)})

    def send_figure(self, part: str, figure: Figure) -> None:
        self.send_message({"part": part, "figure": figure})

    def start_stage(self, stage: str, step_count: int) -> Advance:
        done_count = 0

        def advance(count: int) -> None:
            nonlocal done_count
            done_count += count
            self.send_message({"stage": stage, "done": done_count / max(step_count, 1)})

        advance(0)
        return advance
