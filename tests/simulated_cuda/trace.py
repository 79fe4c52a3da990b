"""Recording host synchronizations and copies to the host, with their source locations."""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from menobit.infra.progress import ignore_progress

_active_traces = []


class Frame(NamedTuple):
    module: str
    function: str
    line: int

    def __str__(self):
        return f"{self.module.removeprefix('menobit.').replace('.', '/')}.py:{self.line}"


class Record(NamedTuple):
    operation: str
    stage: str
    stack: tuple[Frame, ...]  # menobit's frames, innermost first

    def is_inside(self, function):
        name = function.__module__, function.__qualname__
        return any(frame[:2] == name for frame in self.stack)


@dataclass
class Trace:
    synchronizations: list[Record] = field(default_factory=list)
    host_copies: list[Record] = field(default_factory=list)  # blocking or not
    stage: str = "Planning"

    def start_stage(self, stage, step_count):
        """A `Progress` callback, which attributes later records to `stage`."""
        self.stage = stage
        return ignore_progress(stage, step_count)


def count_by_location(records, frame_count=1):
    """Count `records` by stage, innermost `frame_count` frames and operation."""
    return Counter(
        f"{stage}: {' < '.join(map(str, stack[:frame_count]))} ({operation})"
        for operation, stage, stack in records
    )


@contextmanager
def record_trace():
    _active_traces.append(trace := Trace())
    try:
        yield trace
    finally:
        _active_traces.pop()


def record_synchronization(operation):
    for trace in _active_traces:
        trace.synchronizations.append(Record(operation, trace.stage, _extract_stack()))


def record_host_copy(operation):
    for trace in _active_traces:
        trace.host_copies.append(Record(operation, trace.stage, _extract_stack()))


@contextmanager
def report_real_synchronizations():
    """Record what torch's sync debug mode detects on a GPU, which excludes non-blocking copies."""
    show_warning = warnings.showwarning

    def record_warning(message, *details):
        if "called a synchronizing CUDA operation" in str(message):
            record_synchronization("synchronizing operation")
        else:
            show_warning(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.showwarning = record_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _extract_stack():
    return tuple(
        Frame(module, frame.f_code.co_qualname, line)
        for frame, line in traceback.walk_stack(None)
        if (module := frame.f_globals.get("__name__", "")).startswith("menobit.")
    )
