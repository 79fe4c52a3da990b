"""Diverse architectures, from config to reloaded output. benchmarks/architectures.py runs all."""

import pytest
from architectures import save_tiny_architecture
from round_trip import create_short_plan, run_round_trip

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader

ARCHITECTURES = {
    "gpt_oss": "interleaved experts with biases, attention sinks and sliding windows",
    "llama4_text": "experts that are given scaled inputs, and chunked attention",
    "jetmoe": "experts in attention",
    "deepseek_v3": "latent attention, dense blocks before sparse ones, and router biases",
    "deepseek_v4": "several residual streams, and routing by token id",
    "gemma4_text": "an embedding for each block, and keys shared between blocks",
    "qwen3_next": "linear attention between full attention",
    "falcon_mamba": "no attention, and a matrix that is read directly",
    "bloom": "ALiBi, and a norm after the embedding",
    "gptj": "a parallel residual, and a head with a bias",
    "opt": "projections around the blocks, and flattened inputs",
    "roberta": "an encoder's blocks, offset positions and a head with a transform",
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture_round_trips(tmp_path, output_directory, model_type):
    original = save_tiny_architecture(tmp_path / "original", model_type)
    plan = create_short_plan(
        original, output_directory, runtime="torch", arithmetic="exact", reparameterize=True
    )
    round_trip = run_round_trip(plan)
    assert round_trip.is_match, round_trip
    assert round_trip.result.coverage.keys() == plan.source.shapes.keys()
    experts = [name for name in plan.source.expert_parts if name.endswith("weight")]
    assert {round_trip.result.coverage[name] for name in experts} <= {"int8-g32"}


def test_vllm_int8_experts_have_reported_kl(tmp_path, output_directory):
    original = save_tiny_architecture(tmp_path / "original", "mixtral")
    round_trip = run_round_trip(create_short_plan(original, output_directory, runtime="vllm"))
    assert round_trip.is_match and round_trip.reported_kl == pytest.approx(
        round_trip.kl, rel=0.01
    ), round_trip


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("hrm_text", {}, "more than once"),
        ("zamba2", {}, "share weights"),
        ("inkling2_text", {}, "logits differ"),
        ("cpmant", {}, "one row for each token"),
        ("bert", {"is_decoder": False}, "bidirectional"),
    ],
)
def test_unsupported_architecture_is_refused_without_reading_weights(
    tmp_path, output_directory, monkeypatch, model_type, settings, reason
):
    original = save_tiny_architecture(tmp_path / "original", model_type, **settings)
    monkeypatch.delattr(PretrainedModelReader, "fetch_weights")
    monkeypatch.delattr(PretrainedModelReader, "read_tensor")
    with pytest.raises(MenobitError, match=f"type '{model_type}'.*{reason}"):
        menobit.plan(original, output_directory, runtime="torch")
