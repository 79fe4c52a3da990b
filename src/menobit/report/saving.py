"""Writing JSON and HTML reports. An existing file is replaced only if it is a menobit report."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from menobit.api.comparison import Comparison
from menobit.errors import MenobitError
from menobit.paths import expand_path, resolve_output_path, write_file_atomically
from menobit.pipeline.result import Result
from menobit.report.documents import render_comparison, render_report
from menobit.report.redaction import get_base_name, redact_model_name, redact_report

VERSION = 1
_SIGNATURES = (b'{\n  "menobit_report": ', b"<!doctype html><!-- menobit -->")


def serialize_result(result: Result) -> dict[str, Any]:
    paths = {"path": str(result.path), "recipe_path": str(result.recipe_path)}
    return {"menobit_report": VERSION, "menobit": version("menobit")} | asdict(result) | paths


def get_report_paths(output: Path) -> tuple[Path, Path]:
    """Return paths beside `output`, never inside: a directory may be published without them."""
    prefix = output if output.name not in ("", "..") else output.resolve()
    return Path(f"{prefix}.report.json"), Path(f"{prefix}.report.html")


def write_report(result: Result) -> tuple[Path, Path]:
    """Write a JSON record and a self-contained page beside `result.path`. Return their paths."""
    record, paths = redact_report(serialize_result(result)), get_report_paths(result.path)
    check_replaceable(*paths)
    _write_text(paths[0], json.dumps(record, indent=2) + "\n")
    _write_text(paths[1], render_report(record))
    return paths


def write_comparison(
    model: str | Path, comparisons: Sequence[Comparison], path: str | Path
) -> None:
    """Write the results of `menobit.compare` to `path` as a self-contained page."""
    check_replaceable(path)
    records = [asdict(item) | {"candidate": get_base_name(item.candidate)} for item in comparisons]
    _write_text(expand_path(path), render_comparison(redact_model_name(str(model)), records))


def check_replaceable(*paths: str | Path) -> None:
    for path in map(expand_path, paths):
        directory = resolve_output_path(path).parent
        if not os.access(directory, os.W_OK) or not directory.is_dir():
            raise MenobitError(f"The directory {directory} does not exist, or cannot be written.")
        if path.exists() and not (path.is_file() and _is_report(path)):
            raise MenobitError(f"{path} exists, and is not a menobit report. Move it first.")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).startswith(_SIGNATURES)


def _write_text(path: Path, text: str) -> None:
    write_file_atomically(path, text.encode(errors="replace"))  # a file name need not be Unicode
