"""A model's task is detected, and an undeclared head rejected, before weights are downloaded."""

import json

import peft
import pytest
import torch
from jobs import edit_weights
from safetensors.torch import load_file
from tiny import edit_json
from transformers import AutoConfig, AutoModelForSequenceClassification

from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.models.loading.task_detection import detect_task

TRANSFORMER, POOLING = (f"sentence_transformers.models.{n}" for n in ("Transformer", "Pooling"))


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "classification"),
        ({"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}, "scoring"),
        ({"architectures": ["LlamaForTokenClassification"]}, "classification"),
        ({"architectures": ["LlamaModel"]}, "embedding"),
    ],
)
def test_task_follows_architecture(mutable_model, settings, kind):
    edit_json(mutable_model / "config.json", **settings)
    with edit_weights(mutable_model) as weights:
        del weights["lm_head.weight"]
    source = PretrainedModelReader(mutable_model)
    assert (source.task.kind, [source.architecture]) == (kind, settings["architectures"])


@pytest.mark.parametrize(
    "architecture",
    [
        "Qwen2ForProcessRewardModel",
        "AutoModelForCausalLMWithValueHead",
        "LlamaBidirectionalModel",
        "DetrForObjectDetection",
        "CLIPVisionModelWithProjection",
    ],
)
def test_task_check_rejects_other_architectures(mutable_model, architecture):
    edit_json(mutable_model / "config.json", architectures=[architecture])
    with pytest.raises(MenobitError, match=f"{architecture}.*menobit.quantize"):
        PretrainedModelReader(mutable_model)


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": None},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "own.OwnModel"}},
    ],
)
def test_task_check_accepts_other_causal_class_names(mutable_model, settings):
    edit_json(mutable_model / "config.json", **settings)
    assert PretrainedModelReader(mutable_model).head == "lm_head.weight"


@pytest.mark.parametrize(
    ("model_type", "architectures", "kind"),
    [
        ("marian", ["MarianMTModel"], "token prediction"),
        ("t5", ["T5WithLMHeadModel"], "token prediction"),
        ("bart", ["BartForSequenceClassification"], "classification"),
        ("wav2vec2", ["Wav2Vec2ForSequenceClassification"], "classification"),
        ("bert", None, "embedding"),
    ],
)
def test_task_of_irregular_class_name(model_type, architectures, kind):
    config = AutoConfig.for_model(model_type, architectures=architectures)
    assert detect_task("model", config, None).kind == kind


def test_embedder_with_its_own_model_code_is_refused(mutable_model):
    save_modules(mutable_model, (TRANSFORMER, ""))
    edit_json(mutable_model / "config.json", auto_map={"AutoModel": "own.LlamaModel"})
    with pytest.raises(MenobitError, match=r"by its own, own\.LlamaModel"):
        PretrainedModelReader(mutable_model)


def save_modules(directory, *modules):
    entries = [{"type": class_path, "path": path} for class_path, path in modules]
    (directory / "modules.json").write_text(json.dumps(entries))


def test_sentence_modules_override_architecture_and_are_downloaded(mutable_model, publish):
    save_modules(mutable_model, (TRANSFORMER, ""), (POOLING, "1_Pooling"))
    (mutable_model / "1_Pooling").mkdir()
    (mutable_model / "1_Pooling/config.json").write_text("{}")
    source = PretrainedModelReader(publish(mutable_model))
    assert (source.task.kind, source.architecture) == ("embedding", "LlamaModel")
    assert source.directory / "1_Pooling/config.json" in source.files


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([(TRANSFORMER, ""), ("own.Pooling", "1")], "own.Pooling, which is not a module"),
        ([(TRANSFORMER, ""), (POOLING, "../1")], "leaves the model's directory"),
        ([(TRANSFORMER, "0_Transformer")], "0_Transformer"),
    ],
)
def test_sentence_modules_are_checked(mutable_model, modules, message):
    save_modules(mutable_model, *modules)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(mutable_model)


def test_adapter_adds_its_task_head(tiny_model, tmp_path):
    options = {"num_labels": 1, "pad_token_id": 0}
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(), **options)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    (model := peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    source, expected = PretrainedModelReader(tmp_path), model.merge_and_unload().state_dict()
    assert source.task.kind == "scoring"
    actual = {name: source.read_tensor(name) for name in source.shapes}
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["value_head.safetensors", "1_Pooling/config.json"])
def test_task_check_rejects_head_file(mutable_model, publish, name):
    (mutable_model / name).parent.mkdir(exist_ok=True)
    (mutable_model / name).touch()
    with pytest.raises(MenobitError, match=f"task head or pooling.*{name}"):
        PretrainedModelReader(publish(mutable_model))


def test_task_check_accepts_shard_named_like_head(mutable_model, publish):
    path = (mutable_model / "model.safetensors").rename(mutable_model / "head.safetensors")
    weights = load_file(path)
    index = {"weight_map": dict.fromkeys(weights, path.name)}
    (mutable_model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(
        PretrainedModelReader(publish(mutable_model)).read_tensor("lm_head.weight"),
        weights["lm_head.weight"],
    )


@pytest.mark.parametrize(
    ("key", "shape"),
    [("score.0.bias", (8,)), ("v_head.summary.weight", (1, 64)), ("text_proj.weight", (128, 64))],
)
def test_task_check_rejects_stored_head_from_header(mutable_model, publish, tmp_path, key, shape):
    with edit_weights(mutable_model) as weights:
        weights[key] = torch.ones(shape)
    with pytest.raises(MenobitError, match=f"task head.*{key}"):
        PretrainedModelReader(publish(mutable_model))
    assert not list(tmp_path.glob("someone/**/*.safetensors"))


def test_task_check_accepts_auxiliary_tensors(mutable_model):
    keys = [
        "mtp.fc",
        "medusa_head.0",
        "pooler.dense",
        "vision_model.head.probe",
        "model.layers.0.x",
    ]
    with edit_weights(mutable_model) as weights:
        weights |= {f"{key}.weight": torch.ones(64, 64) for key in keys}
    source = PretrainedModelReader(mutable_model)
    source.fetch_weights()
    assert source.unused_keys == sorted(f"{key}.weight" for key in keys)


def test_task_check_rejects_unmerged_lora_tensors(mutable_model):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.0.mlp.up_proj.lora_A.default.weight"] = torch.ones(4, 64)
    with pytest.raises(MenobitError, match=r"never merged.*lora_A"):
        PretrainedModelReader(mutable_model).fetch_weights()
