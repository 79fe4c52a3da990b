"""An adapter is merged only into a base that has the basis it was trained in."""

import json
import shutil

import peft
import pytest
import torch
from gguf import GGUFReader
from jobs import load_original
from reference_gguf import write_f32_gguf
from tiny import edit_json

from menobit.errors import MenobitError
from menobit.models.loading.files import ADAPTER_CONFIG, CONFIG_FILE
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.reparameterization import (
    CONFIG_KEY,
    GGUF_KEY,
    NOTICE,
    is_reparameterized,
)
from menobit.targets.model_directory import write_model_metadata

PACKED = {"quantization_config": {"quant_method": "menobit"}}


@pytest.fixture
def adapter(mutable_model, tmp_path):
    """An adapter that peft saved for `mutable_model`."""
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(load_original(mutable_model), settings).save_pretrained(
        tmp_path / "adapter"
    )
    return tmp_path / "adapter"


def set_base(adapter, base):
    edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=str(base))


def assert_rejected_as_reparameterized(adapter, origin):
    with pytest.raises(MenobitError, match=f"{origin}.*--reparameterize") as refusal:
        PretrainedModelReader(adapter)
    assert "local copy" not in str(refusal.value)


@pytest.mark.parametrize("settings", [{}, PACKED], ids=["dequantized", "quantized"])
def test_open_base_rejects_reparameterized_base(adapter, mutable_model, publish, settings):
    edit_json(mutable_model / CONFIG_FILE, **{CONFIG_KEY: NOTICE}, **settings)
    (adapter / "README.md").unlink()
    set_base(adapter, publish(mutable_model))
    assert_rejected_as_reparameterized(adapter, ADAPTER_CONFIG)


def test_open_base_rejects_reparameterized_base_in_model_card(
    adapter, mutable_model, tiny_model, publish
):
    card = adapter / "README.md"
    card.write_text(card.read_text().replace(str(mutable_model), str(publish(mutable_model))))
    edit_json(mutable_model / CONFIG_FILE, **{CONFIG_KEY: NOTICE})
    set_base(adapter, tiny_model())
    assert_rejected_as_reparameterized(adapter, "README.md")


def test_open_base_rejects_unmarked_legacy_output(adapter, mutable_model):
    recipe = {"version": 3, "runtime": "vllm", "formats": {}, "files": [CONFIG_FILE]}
    (mutable_model / "recipe.json").write_text(json.dumps(recipe))
    assert_rejected_as_reparameterized(adapter, ADAPTER_CONFIG)


def test_open_base_accepts_original_in_place_of_drop_in_output(adapter, mutable_model, tiny_model):
    name = "model.layers.0.self_attn.v_proj.weight"
    expected = PretrainedModelReader(adapter).read_tensor(name)
    edit_json(mutable_model / CONFIG_FILE, **PACKED)
    with pytest.raises(MenobitError, match=r"fits the original.*Set base_model_name_or_path"):
        PretrainedModelReader(adapter)
    set_base(adapter, tiny_model())
    assert torch.equal(PretrainedModelReader(adapter).read_tensor(name), expected)


def test_reparameterization_marker_propagates_to_outputs(adapter, mutable_model, output, tmp_path):
    assert GGUF_KEY not in GGUFReader(write_f32_gguf(mutable_model, output)).fields
    edit_json(mutable_model / CONFIG_FILE, **{CONFIG_KEY: NOTICE})
    write_model_metadata(
        source := PretrainedModelReader(mutable_model), tmp_path / "directory", torch.float32, None
    )
    assert is_reparameterized(tmp_path / "directory") and source.notes == [NOTICE]
    assert GGUFReader(write_f32_gguf(mutable_model, output)).fields[GGUF_KEY].contents() == NOTICE
    (adapter / "README.md").unlink()
    set_base(adapter, output.parent)  # as for from_pretrained(directory, gguf_file=...)
    assert_rejected_as_reparameterized(adapter, ADAPTER_CONFIG)


def test_adapter_note_omits_base_path(adapter):
    assert PretrainedModelReader(adapter).notes == [
        "The adapter is merged into its base model, model."
    ]


def test_open_base_rejects_adapter_beside_another_model(adapter, mutable_model, publish):
    shutil.copytree(mutable_model, adapter, dirs_exist_ok=True)
    with pytest.raises(MenobitError, match="whether the adapter is merged already"):
        PretrainedModelReader(publish(adapter))


def test_adapter_chat_template_needs_no_tokenizer(adapter):
    (adapter / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    assert PretrainedModelReader(adapter).tokenizer.chat_template == "{{ messages[0]['content'] }}"


def test_adapter_trained_on_classifier_needs_its_head(adapter):
    auto_mapping = {"base_model_class": "LlamaForSequenceClassification"}
    edit_json(adapter / ADAPTER_CONFIG, auto_mapping=auto_mapping)
    with pytest.raises(MenobitError, match=r"lack score\.weight"):
        PretrainedModelReader(adapter).fetch_weights()
