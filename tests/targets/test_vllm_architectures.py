"""Which architectures and configs are written for vLLM, and which are refused in the plan."""

import json

import pytest
from architectures import create_tiny_config, save_tiny_architecture
from jobs import load_original
from tiny import edit_json
from vllm_round_trip import choose_formats, save_original, write_formats, write_scheme

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.base import Output
from menobit.targets.vllm.target import VllmTarget


def create_plan(original, output, **options):
    return menobit.plan(original, output, runtime="vllm", effort="fast", **options)


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("xglm", "not known to load type 'xglm'.*--for torch"),
        ("laguna", "e_score_correction_bias unloaded"),
        ("afmoe", "config.json lacks n_group, route_norm, score_func, topk_group"),
        ("phimoe", "attention_bias, lm_head_bias to be true"),
    ],
)
def test_plan_rejects_unsupported_architecture(tmp_path, output_directory, model_type, message):
    with pytest.raises(MenobitError, match=message):
        create_plan(save_tiny_architecture(tmp_path / "original", model_type), output_directory)


def test_plan_rejects_wrapper_of_unsupported_language_model(tmp_path, output_directory):
    original = save_original(tmp_path / "original", "llava", text_config=create_tiny_config("xglm"))
    with pytest.raises(MenobitError, match="not known to load type 'xglm'"):
        create_plan(original, output_directory)


@pytest.mark.parametrize(("model_type", "is_fallback"), [("helium", True), ("mistral", False)])
def test_notes_and_usage_name_transformers_backend(
    tmp_path, output_directory, model_type, is_fallback
):
    plan = create_plan(save_original(tmp_path / "original", model_type), output_directory)
    assert any("Transformers backend" in note for note in plan.notes) == is_fallback
    assert (
        plan.target.get_usage(Output(output_directory, [])).endswith("--model-impl transformers")
        == is_fallback
    )


def test_bloom_attention_requires_row_reorderable_format(tmp_path, output_directory):
    original = save_original(tmp_path / "original", "bloom")
    attention = "transformer.h.0.self_attention.query_key_value.weight"
    packed = create_plan(original, output_directory, format="int4-g32")
    assert {(s.matrix.split(".")[-2], s.used.name) for s in packed.substitutions} == {
        ("query_key_value", "bf16")
    }
    assert "reorders" in packed.substitutions[0].reason
    assert (
        create_plan(original, output_directory, format="fp8").candidate_formats[attention][0].name
        == "fp8-e4m3-row"
    )


@pytest.mark.parametrize(
    ("model_type", "format"),  # experts cannot take the last, and so stay unquantized
    [("gpt_bigcode", None), ("mixtral", None), ("qwen3_moe", "int8-g32-asym")],
)
def test_warning_reports_transformers_incompatibility(
    tmp_path, output_directory, model_type, format
):
    target = VllmTarget(PretrainedModelReader(save_original(tmp_path / "original", model_type)))
    formats = choose_formats(target, format)
    write_formats(target, output_directory, formats)
    assert any("transformers raises an error" in note for note in target.get_warnings(formats))
    with pytest.raises((AttributeError, RuntimeError)):
        load_original(output_directory)


def test_legacy_settings_are_restored(tmp_path, output_directory):
    original = save_original(tmp_path / "original", "minicpm5_moe")
    edit_json(original / "config.json", first_k_dense_replace=1, _name_or_path="/private/path")
    write_scheme(PretrainedModelReader(original), output_directory, "int4")
    text = (output_directory / "config.json").read_text()
    assert json.loads(text)["first_k_dense_replace"] == 1 and "/private" not in text


def test_legacy_settings_do_not_override_output_config(tmp_path, output_directory):
    source = PretrainedModelReader(original := save_original(tmp_path / "original", "lfm2"))
    edit_json(original / "config.json", block_ff_dim=2 * source.config.intermediate_size)
    write_scheme(source, output_directory, "int4")
    assert "block_ff_dim" not in json.loads((output_directory / "config.json").read_text())
