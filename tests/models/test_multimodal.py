"""The language model and the passthrough tensors of a vision-language model."""

import peft
import pytest
import torch
from jobs import edit_weights
from tiny import VOCAB_SIZE, save_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

import menobit
from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader

IDS = torch.arange(40)[None] * 7
TEXT = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": None,
    "bos_token_id": 1, "eos_token_id": 0,
}  # fmt: skip
CLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SUBCONFIGS = {
    "llava": (TEXT | {"model_type": "llama"}, CLIP),
    "gemma3": (TEXT | {"query_pre_attn_scalar": 16}, CLIP),
    # Transformers has no causal model for these two.
    "qwen2_5_vl": (TEXT | MROPE, QWEN),
    "qwen3_vl_moe": (TEXT | MROPE | EXPERTS, QWEN | {"deepstack_visual_indexes": [0]}),
}


@torch.no_grad()
def save_multimodal_model(directory, model_type, **options):
    text, vision = SUBCONFIGS[model_type]
    config = AutoConfig.for_model(model_type, text_config=dict(text), vision_config=dict(vision))
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory, **options)
    save_tokenizer(directory, "gpt2")
    return AutoModelForImageTextToText.from_pretrained(directory)


@torch.no_grad()
def compute_logits(source):
    weights = {name: source.read_tensor(name) for name in source.shapes}
    return torch.func.functional_call(source.build_model(), weights, IDS).logits


@pytest.mark.parametrize("use_original_format", [True, False])
@pytest.mark.parametrize("model_type", SUBCONFIGS)
def test_multimodal_language_and_passthrough_tensors_cover_the_model(
    tmp_path, model_type, use_original_format
):
    model = save_multimodal_model(tmp_path, model_type, save_original_format=use_original_format)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    source = PretrainedModelReader(tmp_path)
    torch.testing.assert_close(compute_logits(source), model(IDS).logits, atol=1e-4, rtol=0)
    assert source.multimodal.architecture == type(model).__name__
    assert tmp_path / "preprocessor_config.json" in source.list_metadata_paths()
    assert source.unused_keys == []

    passthrough, state = source.get_passthrough_tensors(), model.state_dict()
    assert all(torch.equal(tensor.read_rows(), state[name]) for name, tensor in passthrough.items())
    fused = [
        source.expert_parts[name].fused_name if name in source.expert_parts else name
        for name in source.shapes
    ]
    language = {source.multimodal.get_full_name(name) for name in (*fused, *source.aliases)}
    assert sorted([*language, *passthrough]) == sorted(state)
    assert not any("visual" in name or "vision" in name for name in language)


def test_multimodal_adapter_changes_language_and_passthrough_tensors(tmp_path):
    model = save_multimodal_model(tmp_path / "base", "llava")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained(tmp_path / "adapter")
    for part in ("base", "adapter"):
        (tmp_path / part / "processor_config.json").write_text("{}")
    source, merged = PretrainedModelReader(tmp_path / "adapter"), model.merge_and_unload()
    assert tmp_path / "adapter" / "processor_config.json" in source.list_metadata_paths()
    torch.testing.assert_close(compute_logits(source), merged(IDS).logits, atol=1e-4, rtol=0)
    for name, tensor in source.get_passthrough_tensors().items():
        torch.testing.assert_close(tensor.read_rows(), merged.state_dict()[name])


def test_gguf_target_needs_no_vision_tower(tmp_path, output):
    save_multimodal_model(tmp_path, "gemma3")
    with edit_weights(tmp_path) as weights:
        del weights[next(key for key in weights if "vision_tower" in key)]
    source = PretrainedModelReader(tmp_path)
    source.fetch_weights()
    plan = menobit.plan(tmp_path, output)
    assert not plan.target.projector and any("has no projector" in note for note in plan.notes)
    with pytest.raises(MenobitError, match=r"lack model\.vision_tower"):
        source.get_passthrough_tensors()
