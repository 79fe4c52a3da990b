"""Random combinations of extreme settings give a result or an error message, never a crash."""

import json
import random
from functools import partial

from menobit.report.workbench import model_view, server, vector_view
from menobit.report.workbench.controls import Controls
from menobit.report.workbench.layers import LayerAnalyzer

FORMAT_CHOICES = {
    "kind": ["int", "int", "fp8-e4m3", "fp8-e5m2"],
    "bits": ["1", "2", "8"],
    "scheme": ["symmetric", "asymmetric"],
    "group": ["1", "3", "48", "65536"],
}
VECTOR_CHOICES = {
    "source": ["pasted"],
    "numbers": ["5", "0 0 0", "2 2 2 2 2", "1e-30 -1e-30", "1e15 -1e15 3", "0 0 0 9 " * 17],
    "commas": ["auto"],
    "planted": ["0", "0", "8"],
    "keep": ["0", "0", "1", "2"],
    "clip": ["none", "none", "2σ"],
    "rotate": ["", "on"],
    "ceiling": ["1", "64"],
    "start": ["0", "64"],
}


def iterate_final_messages(view, render, choices, count):
    choose_value = random.Random(0).choice
    for _ in range(count):
        controls = Controls({name: choose_value(values) for name, values in choices.items()})
        yield json.loads([*server._stream_view(view, render, controls)][-1])


def test_vector_view_handles_extreme_settings():
    messages = [
        *iterate_final_messages(
            "vector", vector_view.render_view, FORMAT_CHOICES | VECTOR_CHOICES, 60
        )
    ]
    errors = [message["error"] for message in messages if "finished" not in message]
    assert len(errors) < 20
    assert all("FP16 outliers must be" in error or "cannot hold" in error for error in errors)


def test_model_view_handles_extreme_settings(tiny_model):
    analyzer = LayerAnalyzer(tiny_model(layers=1))
    choices = FORMAT_CHOICES | {
        "layer": [*analyzer.matrices],
        "activations": [*model_view.ACTIVATIONS],
    }
    messages = iterate_final_messages(
        "model", partial(model_view.render_view, analyzer), choices, 8
    )
    assert all("finished" in message for message in messages)
