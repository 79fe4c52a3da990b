"""Kills a run at random times, then lets it finish: kill_and_resume.py MODEL OUTPUT KILL_COUNT

Each run is a fork of this process, so the imports happen only once.
"""

import os
import random
import signal
import sys
from itertools import count
from pathlib import Path

import torch
from jobs import shrink_plan

import menobit


def create_killing_progress(step_index, delay):
    """Return a progress callback that kills the process `delay` seconds after step `step_index`."""
    step_indices = count()

    def advance(step_count):
        if next(step_indices) == step_index:
            signal.setitimer(signal.ITIMER_REAL, delay)  # nothing catches SIGALRM

    return lambda stage, step_count: advance


torch.set_num_threads(1)  # a thread pool does not survive a fork
model, output, kill_count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
expected = menobit.run(shrink_plan(menobit.plan(model, output.with_stem("clean"), bits=6)))
plan, generator = shrink_plan(menobit.plan(model, output, bits=6)), random.Random(0)
while kill_count:
    progress = create_killing_progress(generator.randrange(4), generator.uniform(1e-4, 0.05))
    if not (child_pid := os.fork()):
        menobit.run(plan, progress)
        os._exit(0)
    status = os.waitpid(child_pid, 0)[1]
    assert os.WIFSIGNALED(status) or status == 0
    kill_count -= os.WIFSIGNALED(status)
    if output.exists():
        assert output.read_bytes() == expected.path.read_bytes()
        output.unlink()
menobit.run(plan)
