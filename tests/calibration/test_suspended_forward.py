import operator
from itertools import product

import torch
from greenlet import getcurrent

from menobit.calibration.in_memory.batches import Batch
from menobit.calibration.in_memory.suspended_forward import SuspendedForward


def call_at_depth(depth, *call):
    """Each level adds C stack frames."""
    return operator.call(call_at_depth, depth - 1, *call) if depth else operator.call(*call)


def test_resumed_pass_survives_error_in_torch():
    """The error's stack trace would crash the process, if it reached the greenlet's first frame."""
    errors = []

    def run_model():
        getcurrent().suspend_at(0, None)
        try:
            torch.ones(2) @ torch.ones(3)
        except RuntimeError as error:
            errors.append(error)

    for first_depth, second_depth in product(range(6), repeat=2):
        forward = SuspendedForward(run_model, Batch((), {}))
        call_at_depth(first_depth, forward.advance_to, 0)
        call_at_depth(second_depth, list, map(forward.advance_to, [1]))
    assert len(errors) == 36
