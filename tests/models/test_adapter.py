"""An adapter as the source model, compared with peft."""

import json
import shutil

import peft
import pytest
import torch
from architectures import save_tiny_architecture
from jobs import load_original, shrink_plan
from safetensors.torch import load_file, save_file
from tiny import edit_json, save_tiny_model
from transformers import AutoTokenizer, GenerationConfig

import menobit
from menobit.errors import MenobitError
from menobit.models.loading import files
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.model_directory import write_model_metadata

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(40)[None] * 7
EMBEDDING = ["q_proj", "embed_tokens"]
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
PATTERNS = {"rank_pattern": {r"layers\.1\..*v_proj": 2}, "alpha_pattern": {"down_proj": 3}}


@torch.no_grad()
def train_adapter(base, directory, tokens=None, **settings):
    model = load_original(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory, save_embedding_layers=bool(tokens))
    return model.eval()


@torch.no_grad()
def compute_logits(source):
    weights = {name: source.read_tensor(name) for name in source.shapes}
    weights |= {name: weights[name].T for name in source.transposed}
    return torch.func.functional_call(source.build_model(), weights, IDS).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, **PATTERNS}),
        ("llama", {"use_dora": True, "target_modules": [*EMBEDDING, "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"], "layers_to_transform": [1],
                   "target_modules": ["o_proj"]}),
        ("llama", {"tokens": 520, "target_modules": [*EMBEDDING, "lm_head"]}),
        ("llama", {"trainable_token_indices": [9, 300]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [9], "lm_head": [0, 3]}}),
        ("llama", {"target_modules": [], "target_parameters": ["up_proj.weight"]}),
        ("qwen2", {"bias": "all"}),
        ("qwen2", {"lora_bias": True, "target_modules": ["k_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    ],
)  # fmt: skip
def test_adapter_weights_match_peft_merge(tiny_model, tmp_path, family, settings):
    merged = train_adapter(tiny_model(family), tmp_path, **settings).merge_and_unload().state_dict()
    source, rows = PretrainedModelReader(tmp_path), torch.tensor([9, 0])
    assert source.shapes.keys() | source.aliases.keys() == merged.keys()
    for name in source.shapes:
        expected = merged[name].T if name in source.transposed else merged[name]
        torch.testing.assert_close(source.read_tensor(name), expected)
        assert torch.equal(source.read_tensor(name, rows), source.read_tensor(name)[rows])


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": EMBEDDING}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": EMBEDDING, "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"tokens": 520}, True),
        ({"trainable_token_indices": [14, 7]}, True),
        ({"trainable_token_indices": [515, 7], "tokens": 520}, True),
        ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [7]}}, True),
        ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [21, 0]}}, False),
    ],
)
def test_adapter_on_tied_model_reproduces_trained_logits(
    tiny_model, tmp_path, settings, stays_tied
):
    trained = train_adapter(tiny_model("gemma2"), tmp_path, **settings)
    source = PretrainedModelReader(tmp_path)
    assert (source.head == source.embedding) == stays_tied
    torch.testing.assert_close(compute_logits(source), trained(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {"use_rslora": True}),
        ("deepseek_v3", {}),
        ("gpt_oss", {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}),
        ("llama4_text", {"target_parameters": ["1.feed_forward.experts.gate_up_proj"]}),
        ("granitemoe", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_fused_expert_adapter_matches_peft_merge(tmp_path, model_type, settings):
    base = save_tiny_architecture(tmp_path / "base", model_type)
    merged = train_adapter(base, tmp_path, **settings).merge_and_unload().state_dict()
    source, original = PretrainedModelReader(tmp_path), load_original(base).state_dict()
    fused_names = {part.fused_name for part in source.expert_parts.values()}
    assert any(not torch.equal(merged[name], original[name]) for name in fused_names)
    for name in source.shapes:
        part = source.expert_parts.get(name)
        expected = part.get_view(merged[part.fused_name]) if part else merged[name]
        torch.testing.assert_close(source.read_tensor(name), expected)


def test_fused_expert_adapter_may_have_swapped_factors(tmp_path):
    """peft swaps them for a module that is transposed, and older releases did so for all."""
    model = load_original(save_tiny_architecture(tmp_path / "base", "mixtral"))
    (experts := model.model.layers[0].mlp.experts).is_transposed = True
    lora = peft.LoraConfig(r=2, target_modules=[], init_lora_weights=False)
    lora.target_parameters = [f"0.mlp.{name}" for name in EXPERTS]
    (model := peft.get_peft_model(model, lora)).save_pretrained(tmp_path)
    model.merge_and_unload()
    actual = PretrainedModelReader(tmp_path).read_tensor(
        "model.layers.0.mlp.experts.1.down_proj.weight"
    )
    torch.testing.assert_close(actual, experts.down_proj[1])


def test_adapter_rejects_trained_token_without_row(tiny_model, tmp_path):
    train_adapter(tiny_model(), tmp_path, trainable_token_indices=[9])
    edit_json(tmp_path / files.ADAPTER_CONFIG, trainable_token_indices=[600])
    with pytest.raises(MenobitError, match=r"trains token 600, but .* has 512 rows"):
        PretrainedModelReader(tmp_path)


def test_adapter_merges_into_unfused_expert(tmp_path):
    base = save_tiny_architecture(tmp_path / "base", "mixtral")
    peft.LoraConfig(r=2, lora_alpha=6, base_model_name_or_path=str(base)).save_pretrained(tmp_path)
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    down, up = torch.randn(2, 64), torch.randn(128, 2)
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    save_file(factors, tmp_path / files.ADAPTER_WEIGHTS)
    adapted, plain = PretrainedModelReader(tmp_path), PretrainedModelReader(base)
    changes = {"model.layers.1.mlp.experts.2.up_proj.weight": 3 * up @ down}
    for name in plain.shapes:
        torch.testing.assert_close(
            adapted.read_tensor(name), plain.read_tensor(name) + changes.get(name, 0)
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"r": 8}, "rank 8"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": "much"}, "adapter .* cannot be used"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path fails"),
    ],
)
def test_adapter_rejects_unsupported_settings(tiny_model, tmp_path, settings, message):
    train_adapter(tiny_model(), tmp_path)
    edit_json(tmp_path / files.ADAPTER_CONFIG, **settings)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(tmp_path)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"layers": 1}, "base model lacks"), ({"width": 32}, "has shape")]
)
def test_adapter_rejects_mismatched_base(tiny_model, tmp_path, sizes, message):
    train_adapter(tiny_model(), tmp_path)
    edit_json(tmp_path / files.ADAPTER_CONFIG, base_model_name_or_path=str(tiny_model(**sizes)))
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(tmp_path).fetch_weights()


def test_adapter_reads_pickled_weights(tiny_model, tmp_path, hub):
    directory, name = tmp_path / "adapter", "model.layers.0.mlp.up_proj.weight"
    (model := train_adapter(tiny_model(), directory)).save_pretrained(
        directory, safe_serialization=False
    )
    assert "adapter_model.bin, which is not read" in PretrainedModelReader(directory).notes[-1]
    (directory / files.ADAPTER_WEIGHTS).unlink()
    (directory / files.CARD_FILE).unlink()
    edit_json(directory / files.ADAPTER_CONFIG, base_model_name_or_path="someone/base")
    hub["someone/base", "main"], hub["someone/adapter", "main"] = tiny_model(), directory
    expected = model.merge_and_unload().get_parameter(name)
    for location in (directory, "someone/adapter"):
        torch.testing.assert_close(PretrainedModelReader(location).read_tensor(name), expected)


def test_adapter_does_not_run_remote_code_of_base(mutable_model, tmp_path):
    train_adapter(mutable_model, tmp_path / "adapter")
    (mutable_model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(
        mutable_model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"}
    )
    with pytest.raises(MenobitError, match=f"{mutable_model.name} needs .* --trust-remote-code"):
        PretrainedModelReader(tmp_path / "adapter")
    assert not (tmp_path / "ran").exists()


def test_fingerprint_covers_adapter_and_base(mutable_model, tmp_path):
    seen = set()
    for change in (lambda: train_adapter(mutable_model, tmp_path / "a"),) * 2 + (
        lambda: save_tiny_model(mutable_model),
    ):
        change()
        seen.add(PretrainedModelReader(tmp_path / "a").get_fingerprint())
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("settings", "revision"),
    [
        ({"revision": "v2"}, "v2"),
        ({"revision": "unsloth", "unsloth_training_method": "lora"}, "main"),
    ],
)
def test_adapter_and_base_load_from_hub(tiny_model, tmp_path, hub, settings, revision):
    trained = train_adapter(tiny_model(), adapter := tmp_path / "adapter")
    edit_json(adapter / files.ADAPTER_CONFIG, base_model_name_or_path="someone/base", **settings)
    # Axolotl leaves the config that it trained with.
    shutil.copy(tiny_model() / files.CONFIG_FILE, adapter)
    edit_json(adapter / files.CONFIG_FILE, quantization_config={"quant_method": "hqq"})
    hub |= {("someone/base", revision): tiny_model(), ("someone/adapter", "v1"): adapter}
    source = PretrainedModelReader("someone/adapter", revision="v1")
    assert "someone/base" in source.notes[0]
    torch.testing.assert_close(compute_logits(source), trained(IDS).logits, atol=1e-4, rtol=0)


def test_only_local_adapter_may_name_local_base(tiny_model, tmp_path, hub):
    trained = train_adapter(tiny_model(), adapter := tmp_path / "adapter")
    edit_json(adapter / files.ADAPTER_CONFIG, revision="v2")
    torch.testing.assert_close(
        compute_logits(PretrainedModelReader(adapter)), trained(IDS).logits, atol=1e-4, rtol=0
    )
    hub["someone/adapter", "main"] = adapter
    with pytest.raises(MenobitError, match="may not name"):
        PretrainedModelReader("someone/adapter")


def test_adapter_rejects_quantized_base_with_advice(mutable_model, tmp_path):
    train_adapter(mutable_model, tmp_path / "adapter")
    edit_json(mutable_model / files.CONFIG_FILE, quantization_config={"quant_method": "hqq"})
    with pytest.raises(MenobitError, match=r"(?s)base_model_name_or_path.*hqq.*change"):
        PretrainedModelReader(tmp_path / "adapter")


def test_adapter_ignores_original_module_tensors(tiny_model, tmp_path):
    trained = train_adapter(tiny_model(), tmp_path, modules_to_save=["lm_head"])
    stored = {k: t.clone() for k, t in load_file(tmp_path / files.ADAPTER_WEIGHTS).items()}
    duplicates = {
        k.replace(".default", ""): t for k, t in trained.state_dict().items() if "lm_h" in k
    }
    assert len(duplicates) == 2
    save_file(stored | duplicates, tmp_path / files.ADAPTER_WEIGHTS)
    torch.testing.assert_close(
        compute_logits(PretrainedModelReader(tmp_path)), trained(IDS).logits, atol=1e-4, rtol=0
    )


def test_adapter_generation_config_takes_precedence(tiny_model, tmp_path):
    train_adapter(tiny_model(), tmp_path)
    (tmp_path / files.GENERATION_FILE).write_text('{"eos_token_id": [7, 8]}')
    write_model_metadata(
        source := PretrainedModelReader(tmp_path), tmp_path / "out", torch.float32, None
    )
    assert source.generation_config.eos_token_id == [7, 8]
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [7, 8]


def test_output_has_adapter_tokenizer_and_base_generation_config(
    tiny_model, tmp_path, output_directory
):
    base, adapter = tiny_model(), tmp_path / "adapter"
    trained = train_adapter(base, adapter)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{{ messages[0]['content'] }}<tool>"
    tokenizer.save_pretrained(adapter)
    menobit.run(shrink_plan(menobit.plan(adapter, output_directory, format="int8", effort="fast")))
    written = AutoTokenizer.from_pretrained(output_directory)
    assert (written.chat_template, len(written)) == (tokenizer.chat_template, len(tokenizer))
    assert json.loads((output_directory / "generation_config.json").read_text())["top_k"] == 20
    assert not list(output_directory.glob("adapter*"))
    logits, expected = menobit.load(output_directory)(IDS).logits.float(), trained(IDS).logits
    assert (logits - expected).norm() < 0.1 * (load_original(base)(IDS).logits - expected).norm()


def test_adapter_beside_base_is_merged_only_with_its_weights(mutable_model):
    name = "model.layers.0.mlp.up_proj.weight"
    plain = PretrainedModelReader(mutable_model).read_tensor(name)
    merged = train_adapter(mutable_model, mutable_model).merge_and_unload().get_parameter(name)
    torch.testing.assert_close(PretrainedModelReader(mutable_model).read_tensor(name), merged)
    (mutable_model / files.ADAPTER_WEIGHTS).unlink()
    assert torch.equal(PretrainedModelReader(mutable_model).read_tensor(name), plain)
