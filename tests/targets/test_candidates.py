"""The hooks by which the planner and `compare` reach a target without naming it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.candidates import CandidateModel
from menobit.targets.registry import iterate_target_classes
from menobit.targets.settings import LayoutOptions


def test_unrecognized_candidate_is_rejected(tiny_model):
    inspection = replace(menobit.inspect(tiny_model()), kind="other")
    with pytest.raises(MenobitError, match=r"No runtime loads .*kind='other'"):
        CandidateModel(PretrainedModelReader(tiny_model()), inspection, LayoutOptions())


def test_template_is_rejected_by_default():
    for target_class in iterate_target_classes():
        assert target_class.accepts_template == (target_class.runtime == "llama.cpp")
        if not target_class.accepts_template:
            with pytest.raises(MenobitError, match=f"does not apply .* {target_class.runtime}"):
                target_class.bind_layout(LayoutOptions(Path("absent.gguf")))


def test_setting_that_the_original_lacks_is_rejected(tiny_model, tmp_path):
    original = tiny_model("gpt2")
    path = shutil.copytree(original, tmp_path / "copy") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_key_value_heads": 1}))
    with pytest.raises(MenobitError, match="its num_key_value_heads is 1, not None"):
        CandidateModel(
            PretrainedModelReader(original), menobit.inspect(path.parent), LayoutOptions()
        )
