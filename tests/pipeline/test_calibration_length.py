"""`--calibration-length`: the same tokens, in longer or shorter sequences."""

import json
from dataclasses import replace

import pytest
import torch
from jobs import run_sensitivity_analysis
from tiny_tasks import save_task_model

import menobit
from menobit import MenobitError
from menobit.calibration.blockwise import backward
from menobit.calibration.blockwise.tuning import BlockwiseTuningModel
from menobit.cli.main import main
from menobit.data.dataset import USER_DOMAIN
from menobit.pipeline.cache_keys import get_sensitivity_key


@pytest.fixture(scope="module")
def long_model(tiny_model):
    return tiny_model(layers=1, max_position_embeddings=2**21)


def count_tokens(sequences):
    return sum(map(len, sequences))


@pytest.mark.parametrize(("length", "token_count"), [(64, 64), ("2k", 2048)])
def test_sequences_keep_the_token_budget_and_held_out_text(long_model, output, length, token_count):
    default = menobit.plan(long_model, output)
    plan = menobit.plan(long_model, output, calibration_length=length)
    assert {*map(len, plan.dataset.sequences)} == {token_count}
    assert count_tokens(plan.dataset.sequences) == count_tokens(default.dataset.sequences)
    for name in ("sensitivity_sequence_count", "gradient_sequence_count"):
        assert getattr(plan.config, name) * token_count == getattr(default.config, name) * 512
    assert plan.dataset.held_out == default.dataset.held_out
    assert plan.recipe.calibration_length == plan.settings.calibration_length == token_count
    assert get_sensitivity_key(plan) != get_sensitivity_key(default)


@pytest.mark.parametrize("context", [128, 1024])
def test_default_length_changes_nothing(tiny_model, output, context):
    model, options = tiny_model(max_position_embeddings=context), {"effort": "fast"}
    default = menobit.plan(model, output, **options)
    plan = menobit.plan(model, output, calibration_length=min(context, 512), **options)
    for name in ("dataset", "config", "recipe", "settings", "smallest_bytes"):
        assert getattr(plan, name) == getattr(default, name)


def test_long_sequences_keep_two_halves_and_cost_more(long_model, output):
    default = menobit.plan(long_model, output, effort="fast")
    plan = menobit.plan(long_model, output, effort="fast", calibration_length="16k")
    assert [*map(len, plan.dataset.sequences)] == [16384] * 2
    assert plan.config.gradient_sequence_count == plan.config.sensitivity_sequence_count == 2
    assert any("32,768 tokens instead of this effort's 8,192" in note for note in plan.notes)
    attention_bytes = 4 * plan.source.config.num_attention_heads * 16384**2 / 2
    assert (
        plan.estimates.least_memory_bytes > default.estimates.least_memory_bytes + attention_bytes
    )
    assert plan.estimates.seconds > default.estimates.seconds


def test_long_document_fills_sequences_without_gaps(long_model, output, tmp_path):
    (path := tmp_path / "numbers.txt").write_text(" ".join(map(str, range(400_000))))
    plan = menobit.plan(long_model, output, calibration=path, calibration_length="8k")
    assert {*map(len, plan.dataset.sequences)} == {8192}
    assert [*map(len, plan.dataset.held_out[USER_DOMAIN])] == [512] * 4
    texts = plan.source.tokenizer.batch_decode(plan.dataset.sequences, skip_special_tokens=True)
    steps = [torch.tensor([*map(int, text.split()[1:-1])]).diff() for text in texts]
    assert sum(bool((step == 1).all()) for step in steps) > len(steps) / 2


def test_short_text_is_filled_to_two_sequences(long_model, output):
    options = {"effort": "fast", "calibration": ["The river rises in the hills."]}
    plan = menobit.plan(long_model, output, calibration_length="8k", **options)
    assert len(plan.dataset.sequences) == 2 and "too little alone" in plan.dataset.description


def test_head_gradient_does_not_depend_on_its_parts(long_model, output, monkeypatch):
    plan = menobit.plan(long_model, output, effort="fast", calibration_length=700, format="q4_0")
    sequences = plan.dataset.sequences[:2]
    split = run_sensitivity_analysis(plan, sequences).losses
    monkeypatch.setattr(backward, "SEQUENCE_LENGTH", 700)
    (other := output.with_name("other")).mkdir()
    plan = replace(plan, destination=replace(plan.destination, path=other / output.name))
    for name, losses in run_sensitivity_analysis(plan, sequences).losses.items():
        assert split[name] == pytest.approx(losses, rel=1e-3)


def test_run_tunes_on_default_sequences_and_replays(long_model, tmp_path, monkeypatch):
    def run_plan(name, **options):
        plan = menobit.plan(long_model, tmp_path / name, **options)
        config = replace(plan.config, tuning_sequence_count=3, min_tuning_kl=0)
        held_out = {"prose": plan.dataset.held_out["prose"]}
        dataset = replace(plan.dataset, sequences=plan.dataset.sequences[:2], held_out=held_out)
        return menobit.run(replace(plan, config=config, dataset=dataset))

    def record_length(model, *arguments):
        kl, token_count = compute_kl(model, *arguments)
        lengths.add(token_count)
        return kl, token_count

    lengths, compute_kl = set(), BlockwiseTuningModel.compute_kl
    monkeypatch.setattr(BlockwiseTuningModel, "compute_kl", record_length)
    options = {"runtime": "vllm", "format": "int4-g32", "effort": "fast"}
    result = run_plan("first", calibration_length=1024, **options)
    assert lengths == {512} and result.score.kl < 0.15
    assert "**Calibration length:** 1,024 tokens" in (result.path / "README.md").read_text()
    replayed = menobit.plan(long_model, tmp_path / "again", recipe=result.recipe_path)
    assert {*map(len, replayed.dataset.sequences)} == {1024}


def test_command_takes_the_length(tiny_model, output, capsys):
    options = ["--calibration-length", "1k", "--effort", "fast", "--dry-run", "--json"]
    assert main(["quantize", str(tiny_model()), "-o", str(output), *options]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["calibration_length"] == 1024 and "in sequences of 1024" in plan["calibration"]


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ("2k", "from 16 to 1,024 tokens, the context of .*, not 2,048"),
        (15, "from 16 to"),
        (0, "must be a token count"),
        ("long", "must be a token count"),
    ],
)
def test_invalid_length_is_refused(tiny_model, output, length, message):
    with pytest.raises(MenobitError, match=message):
        menobit.plan(tiny_model(), output, calibration_length=length)


def test_length_needs_enough_text_and_a_causal_model(long_model, output, tmp_path, monkeypatch):
    monkeypatch.setattr("menobit.data.dataset.iterate_bundled_calibration", lambda: ["The river."])
    with pytest.raises(MenobitError, match=r"there are 1\. Use a shorter --calibration-length"):
        menobit.plan(long_model, output, calibration_length="4k")
    encoder = save_task_model(tmp_path / "encoder", "ModernBertModel")
    with pytest.raises(MenobitError, match="--calibration-length applies only to a causal"):
        menobit.plan(encoder, tmp_path / "directory", calibration_length=256)
