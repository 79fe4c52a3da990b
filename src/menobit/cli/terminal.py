"""Terminal output. Results go to standard output; progress and logs go to standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, override

import rich.progress
from rich.console import Console

lazy from menobit.infra.progress import Advance, Progress


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that no file or tensor name can control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_output(content: str | dict[str, Any] | list[Any], stderr: bool = False) -> None:
    """Print `content` as escaped lines if it is a string, and otherwise as JSON."""
    text = content if isinstance(content, str) else json.dumps(content, indent=2)
    lines = map(escape_control_characters, text.split("\n"))
    print("\n".join(lines), file=sys.stderr if stderr else sys.stdout, flush=True)


class _ConsoleHandler(logging.Handler):
    """Prints each record as one literal line, above any progress bars of `console`."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console

    @override
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._console.out(escape_control_characters(self.format(record)), highlight=False)
        except Exception:  # as in logging's own handlers, a bad record must not end the run
            self.handleError(record)


@contextmanager
def display_progress(enabled: bool = True, verbose: bool = False) -> Iterator[Progress]:
    """If `enabled`, show progress bars, and with `verbose` the INFO records of `menobit` too."""
    console, logger = Console(stderr=True), logging.getLogger("menobit")
    bars = rich.progress.Progress(
        "{task.description:<26}",
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TimeRemainingColumn(),
        "left",
        console=console,
        refresh_per_second=2,
        speed_estimate_period=1800,  # one block of a large model can take minutes
        disable=not (enabled and console.is_terminal),
    )

    def start_stage(name: str, step_count: int) -> Advance:
        bars.start()  # only now, because the download before it draws its own bar
        if enabled and bars.disable:
            print_output(f"{name}...", stderr=True)
        return partial(bars.advance, bars.add_task(name, total=step_count))

    with ExitStack() as cleanup:
        cleanup.callback(bars.stop)
        if enabled and verbose:
            cleanup.callback(logger.removeHandler, handler := _ConsoleHandler(console))
            cleanup.callback(logger.setLevel, logger.level)
            cleanup.callback(setattr, logger, "propagate", logger.propagate)
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False  # a root handler would repeat each record, unescaped
        yield start_stage
