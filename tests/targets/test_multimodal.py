"""A vision-language model is written completely, with only its language model quantized."""

import json
import re

import pytest
import torch
from jobs import compute_kl, edit_weights, shrink_plan, truncate_dataset
from tiny import save_tiny_model, save_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

import menobit
from menobit.models.tracing.head_structure import probe_head_structure

IMAGE = 511
VISION = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 8,
}  # fmt: skip
KINDS = {
    "llava": ("llama", {"vision_config": VISION | {"model_type": "clip_vision_model"}}),
    "gemma3": ("gemma3", {"vision_config": VISION, "mm_tokens_per_image": 4}),
}
PROCESSOR = json.dumps({"processor_class": "Processor", "patch_size": 8})


def save_multimodal_model(directory, kind):
    family, settings = KINDS[kind]
    text = AutoConfig.from_pretrained(save_tiny_model(directory, family)).to_dict()
    return save_random_model(directory, kind, text_config=text, image_token_index=IMAGE, **settings)


def save_random_model(directory, kind, **settings):
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    model.to(torch.bfloat16).save_pretrained(directory)
    (directory / "processor_config.json").write_text(PROCESSOR)
    return directory


def load_model(directory):
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, report = AutoModelForImageTextToText.from_pretrained(directory, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("runtime", ["torch", "vllm"])
def test_output_reloads_as_multimodal_model(tmp_path, output_directory, kind, runtime):
    model = save_multimodal_model(tmp_path / "whole", kind)
    size = int(0.6 * (model / "model.safetensors").stat().st_size)
    plan = truncate_dataset(
        menobit.plan(model, output_directory, runtime=runtime, size=size, effort="fast")
    )
    result = menobit.run(plan)
    assert (
        0.95 * size
        < result.bytes
        == (output_directory / "model.safetensors").stat().st_size
        <= size
    )
    assert (output_directory / "processor_config.json").read_text() == PROCESSOR

    original, written = load_model(model), load_model(output_directory)
    assert plan.target.parameter_count == original.num_parameters()
    for name, values in original.state_dict().items():
        if not re.search("language_model|lm_head", name):
            assert torch.equal(written.state_dict()[name], values), name
    ids = torch.tensor(plan.dataset.held_out["prose"])
    actual = compute_kl(original(ids).logits, written(ids).logits.detach())
    assert result.score.kl == pytest.approx(actual, rel=0.05)
    inputs = {"input_ids": torch.tensor([[1, *[IMAGE] * 4, 20, 30]])}
    images = torch.randn(2, 1, 3, 16, 16)
    logits, other_logits = (original(**inputs, pixel_values=image).logits for image in images)
    assert (
        compute_kl(logits, written(**inputs, pixel_values=images[0]).logits.detach())
        < compute_kl(logits, other_logits) / 4
    )
    [compared] = menobit.compare(model, output_directory, windows=1, context=32, answers=False)
    assert 0 < compared.kl < 3 * result.score.kl
    assert (
        f"{result.bits_per_weight:.2f} bits per parameter"
        in (output_directory / "README.md").read_text()
    )


def test_inputs_of_image_experts_are_not_scaled(tmp_path, output_directory):
    text = {
        "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": [32, 32],
        "moe_num_experts": 4, "moe_k": 2,
        "rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]},
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    model = save_random_model(
        tmp_path / "m", "ernie4_5_vl_moe", text_config=text, vision_config=vision
    )
    save_tokenizer(model, "gpt2")
    options = {"runtime": "torch", "format": "int8-g32", "reparameterize": True}
    menobit.run(shrink_plan(menobit.plan(model, output_directory, **options)))
    ids = torch.arange(20, 40)[None]
    original, written = (
        load_model(path).model.language_model for path in (model, output_directory)
    )
    expected, actual = (
        language_model(ids, moe_mm_token_type_ids=torch.ones_like(ids)).last_hidden_state
        for language_model in (original, written)
    )
    assert (actual - expected).norm(dim=-1).median() < 0.03 * expected.norm(dim=-1).median()
    norms = [
        [block.post_attention_layernorm.weight for block in language_model.layers]
        for language_model in (original, written)
    ]
    assert [*map(torch.equal, *norms, strict=True)] == [False, True]


def test_shared_position_embeddings_are_unchanged(tmp_path, output_directory):
    text = {
        "model_type": "biogpt", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 64,
        "scale_embedding": False,
    }  # fmt: skip
    model = save_random_model(tmp_path / "m", "llava", text_config=text, **KINDS["llava"][1])
    save_tokenizer(model, "gpt2")
    with edit_weights(model) as weights:
        weights[next(key for key in weights if "embed_tokens" in key)] += 0.5
    options = {"runtime": "torch", "format": "int8-g32", "reparameterize": True}
    plan = shrink_plan(menobit.plan(model, output_directory, effort="fast", **options))
    # For text alone, the tied head's mean could be moved into the position embedding.
    assert probe_head_structure(plan.source).position_embedding
    menobit.run(plan)
    tables = (
        load_model(path).model.language_model.embed_positions for path in (model, output_directory)
    )
    torch.testing.assert_close(*(table.weight for table in tables))


def test_nan_in_vision_tower_is_reported(tmp_path, output_directory):
    with edit_weights(model := save_multimodal_model(tmp_path / "whole", "llava")) as weights:
        weights[next(key for key in weights if key.endswith("fc1.weight"))][0, 0] = torch.nan
    plan = shrink_plan(
        menobit.plan(model, output_directory, runtime="torch", format="int8-g32", effort="fast")
    )
    with pytest.raises(menobit.MenobitError, match=r"fc1\.weight holds NaN"):
        menobit.run(plan, lambda stage, _: pytest.fail(f"{stage} began"))
    assert not output_directory.exists()
