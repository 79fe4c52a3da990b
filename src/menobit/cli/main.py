"""The `menobit` command."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any, NoReturn

import menobit
from menobit.cli.arguments import create_parser
from menobit.errors import MenobitError
lazy from menobit.cli import summary, tables
lazy from menobit.cli.terminal import display_progress, print_output
lazy from menobit.report.saving import check_replaceable, get_report_paths, serialize_result

_REPORTED_ERRORS = (MenobitError, OSError, KeyboardInterrupt)  # printed without a traceback
_KL_LIMIT_STATUS = 3


def main_and_exit() -> NoReturn:
    """Run `main`, then the exit handlers, but not the interpreter's teardown, which takes 1 s."""
    status: int | None = None

    @atexit.register  # before the libraries' handlers, so it runs after them
    def skip_teardown() -> None:
        if status is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):  # a closed pipe
                    stream.flush()
            os._exit(status)

    sys.exit(status := main())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    options = vars(create_parser().parse_args(arguments or ["--help"]))
    # SIGTERM raises KeyboardInterrupt, as Ctrl-C does, so that the staging file is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Huge pages make torch's large temporaries several times cheaper. It reads this on import.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return _COMMANDS[options.pop("command")](**options) or 0
    except _REPORTED_ERRORS as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        lines = ["interrupted." if is_interrupt else str(error), *getattr(error, "__notes__", ())]
        print_output("menobit: " + "\n".join(lines), stderr=True)
        return 130 if is_interrupt else 1


def _import_libraries() -> None:
    """Import torch and transformers without garbage collection: it would add 1 s."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("menobit.report.saving")
        gc.freeze()
        gc.enable()
        if "triton" in sys.modules:  # at teardown it would list its frozen objects as leaks
            atexit.register(gc.unfreeze)
    import_module("transformers").logging.set_verbosity_error()


def _run_quantize(
    dry_run: bool, json: bool, verbose: bool, size: list[str] | None, **options: Any
) -> int:
    _import_libraries()
    options["distributed"] = True
    plans = menobit.plan_sizes(sizes=size, **options) if size else [menobit.plan(**options)]
    is_rank_zero, work_dir = plans[0].process_group.is_rank_zero, plans[0].work_dir

    def print_summaries(parts: list[Any], stderr: bool = False) -> None:
        if is_rank_zero:
            records = parts if size and len(size) > 1 else parts[0]
            print_output(records if json and not stderr else "\n\n".join(parts), stderr)

    if dry_run:
        print_summaries([*map(summary.serialize_plan if json else summary.format_plan, plans)])
        return 0
    for plan in plans:
        check_replaceable(*get_report_paths(plan.destination.path))
    print_summaries([summary.format_plan(plan, list_matrices=False) for plan in plans], stderr=True)
    try:
        with display_progress(is_rank_zero, verbose) as progress:
            results = menobit.run_all(plans, progress)
    except _REPORTED_ERRORS as error:
        if work_dir.is_dir():
            error.add_note(
                f"The completed work is kept in {work_dir}, and the next run resumes it."
            )
        raise
    formatted = map(summary.format_result, plans, results, strict=True)
    print_summaries([*map(serialize_result, results)] if json else [*formatted])
    if not is_rank_zero:  # if it failed, torchrun would kill rank 0 before the reports are written
        return 0
    for result in results:
        menobit.write_report(result)
    failures = [(str(each.path), each.score.kl) for each in results if each.meets_max_kl is False]
    return _print_kl_failures(failures, options["max_kl"])


def _run_compare(json: bool, html: str | None, **options: Any) -> int:
    _import_libraries()
    if html is not None:
        check_replaceable(html)
    with display_progress() as progress:
        comparisons = menobit.compare(progress=progress, **options)
    print_output([*map(asdict, comparisons)] if json else tables.format_comparisons(comparisons))
    if html is not None:
        menobit.write_comparison(options["model"], comparisons, html)
    failures = [(each.candidate, each.kl) for each in comparisons if each.meets_max_kl is False]
    return _print_kl_failures(failures, options["max_kl"])


def _print_kl_failures(failures: list[tuple[str, float]], max_kl: float | None) -> int:
    """Print each path and KL that is above `max_kl`, and return the exit status."""
    for path, kl in failures:
        message = f"menobit: {path} has a KL of {kl:.6g}, above --max-kl {max_kl:g}."
        print_output(message, stderr=True)
    return _KL_LIMIT_STATUS if failures else 0


def _run_inspect(json: bool, tensors: bool, **options: Any) -> None:
    inspection = menobit.inspect(**options)
    print_output(asdict(inspection) if json else tables.format_inspection(inspection, tensors))


def _run_explore(**options: Any) -> None:
    _import_libraries()
    menobit.explore(announce=lambda url: print_output(f"Open {url} (Ctrl-C stops)"), **options)


_COMMANDS: dict[str, Callable[..., int | None]] = {
    "quantize": _run_quantize,
    "compare": _run_compare,
    "inspect": _run_inspect,
    "explore": _run_explore,
}
