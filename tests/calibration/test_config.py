"""The calibration presets."""

import pytest
from architectures import save_tiny_architecture

import menobit
from menobit.calibration.config import get_preset
from menobit.models.loading.expert_usage import compute_active_fraction
from menobit.models.loading.reader import PretrainedModelReader


@pytest.mark.parametrize(
    ("effort", "sequence_counts", "gradient_sequence_counts"),
    [
        ("fast", [16, 16, 16, 16], [4, 4, 4, 4]),
        ("default", [96, 96, 144, 192], [16, 22, 36, 48]),
        ("max", [544, 460, 384, 384], [64, 64, 64, 96]),
    ],
)
def test_sequence_counts_scale_with_hidden_size(
    tiny_model, output, effort, sequence_counts, gradient_sequence_counts
):
    preset = menobit.plan(tiny_model(), output, effort=effort).config
    configs = [preset.scale_to_width(width) for width in (64, 960, 1536, 4096)]
    assert [config.sequence_count for config in configs] == sequence_counts
    assert [config.gradient_sequence_count for config in configs] == gradient_sequence_counts
    assert all(
        config.sensitivity_sequence_count >= config.gradient_sequence_count for config in configs
    )


def test_directory_output_uses_more_sequences_than_gguf(tiny_model, output):
    paths = output, output.with_suffix("")
    assert [len(menobit.plan(tiny_model(), path).dataset.sequences) for path in paths] == [96, 208]


@pytest.mark.parametrize(
    ("effort", "width", "active_fraction", "cpu_count", "cuda_count"),
    [
        ("fast", 1024, 1 / 4, 16, 64),
        ("default", 4096, 1, 208, 416),
        ("default", 1024, 1 / 4, 416, 832),
        ("default", 2048, 1 / 16, 512, 512),
        ("default", 7168, 1 / 32, 208, 208),
        ("max", 576, 1, 544, 2048),
        ("max", 4096, 1, 384, 1920),
        ("max", 8192, 1, 384, 1024),
    ],
)
def test_tokens_grow_with_experts_and_on_cuda_up_to_memory_limits(
    effort, width, active_fraction, cpu_count, cuda_count
):
    preset = get_preset(effort).scale_to_width(width)
    configs = (preset.grow_tokens(width, active_fraction, device) for device in ("cpu", "cuda"))
    assert [config.sequence_count for config in configs] == [cpu_count, cuda_count]


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [("kimi_linear", {"num_experts": 4, "num_experts_per_token": 1}, 1 / 4), ("dbrx", {}, None)],
)
def test_active_fraction_follows_renamed_and_nested_settings(
    tmp_path, model_type, settings, expected
):
    source = PretrainedModelReader(save_tiny_architecture(tmp_path / "m", model_type, **settings))
    if nested := getattr(source.config, "ffn_config", None):
        expected = nested.moe_top_k / nested.moe_num_experts
    assert compute_active_fraction(source) == expected < 1


def test_plan_doubles_tokens_if_quarter_of_experts_is_active(tmp_path, output):
    routing = {"num_experts": 8, "num_experts_per_tok": 2}
    model = save_tiny_architecture(tmp_path / "model", "qwen3_moe", **routing)
    assert len(menobit.plan(model, output.with_suffix(""), device="cpu").dataset.sequences) == 416
