"""A trainer may write the model's files while a run reads them."""

import shutil

import pytest
from jobs import shrink_plan
from tiny import edit_json

import menobit
from menobit.models.loading.reader import PretrainedModelReader
from menobit.pipeline import job

WEIGHTS = "model.safetensors"


@pytest.fixture
def plan(mutable_model, output):
    return shrink_plan(menobit.plan(mutable_model, output, format="q4_0", effort="fast"))


@pytest.fixture
def replace_weights(mutable_model, tiny_model):
    return lambda: shutil.copyfile(tiny_model(seed=1) / WEIGHTS, mutable_model / WEIGHTS)


def assert_refused(plan, file_name, *progress):
    with pytest.raises(menobit.MenobitError, match=f"{file_name} changed while it was in use"):
        menobit.run(plan, *progress)
    assert not any(plan.destination.path.parent.iterdir())


def test_weights_replaced_during_stage_stop_that_stage(plan, replace_weights):
    stages = []

    def start_stage(stage, steps):
        stages.append(stage)
        if stage == "Quantizing":
            replace_weights()
        return lambda done: None

    assert_refused(plan, WEIGHTS, start_stage)
    assert stages[-1] == "Quantizing"


def test_weights_replaced_after_verification_are_refused(plan, replace_weights, monkeypatch):
    monkeypatch.setattr(job, "render_model_card", lambda *_: str(replace_weights()))
    assert_refused(plan, WEIGHTS)


def test_config_edited_after_planning_is_refused(plan, mutable_model):
    edit_json(mutable_model / "config.json", rms_norm_eps=0.1)
    assert_refused(plan, "config.json")


def test_changed_script_is_refused_only_with_remote_code(mutable_model):
    (mutable_model / "evaluate.py").write_text("")
    source = PretrainedModelReader(mutable_model)
    trusted_source = PretrainedModelReader(mutable_model, trust_remote_code=True)
    (mutable_model / "evaluate.py").write_text("print()")
    source.check_unchanged()
    with pytest.raises(menobit.MenobitError, match=r"evaluate\.py changed"):
        trusted_source.check_unchanged()


def test_removed_weights_are_refused(plan, mutable_model):
    (mutable_model / WEIGHTS).unlink()
    assert_refused(plan, WEIGHTS)
