"""`from_pretrained` with a `MenobitConfig`, against `menobit.quantize` on the float model."""

import copy
import json
import shutil
import sys
import weakref

import psutil
import pytest
import torch
import transformers
from networks import create_model_and_batch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import edit_json
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import menobit
from menobit import MenobitConfig, MenobitError
from menobit.api.data_free import DataFreeQuantizer
from menobit.api.mapped_files import MappedFiles
from menobit.nn.packed_layers import find_packed_matrices

IDS = torch.arange(3, 27).view(2, 12)
EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


def load_quantized(directory, format="int4", **options):
    config = MenobitConfig(format, **options)
    return AutoModelForCausalLM.from_pretrained(directory, quantization_config=config)


def load_and_compare(model_class, directory, options, **loading_options):
    """Return the model from `MenobitConfig`, having checked it against `menobit.quantize`."""
    expected = model_class.from_pretrained(directory, **loading_options)
    menobit.quantize(expected, **{"method": "search"} | options)
    config = MenobitConfig(**options)
    actual = model_class.from_pretrained(directory, quantization_config=config, **loading_options)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    packings = [
        {name: matrix.packing for name, matrix in find_packed_matrices(model).items()}
        for model in (actual, expected)
    ]
    assert packings[0] == packings[1]
    actual_report, expected_report = actual.quantization_report, expected.quantization_report
    assert str(actual_report) == str(expected_report)
    for name, layer in expected_report.layers.items():
        assert actual_report.layers[name].error == pytest.approx(layer.error, rel=1e-3)
    return actual, expected


def edit_tensors(directory, change):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


@pytest.mark.parametrize("family", ["t5", "whisper", "bert", "mixtral", "gpt2", "olmo"])
def test_sharded_architectures_equal_quantize_and_round_trip(family, tmp_path):
    original, batch = create_model_and_batch(family)
    original.save_pretrained(tmp_path / "float", max_shard_size="10kB")
    dtype = torch.float16 if family == "t5" else torch.float32  # T5 keeps `wo` in float32
    options = {"format": "int4-g16", "arithmetic": "exact"}
    model, expected = load_and_compare(type(original), tmp_path / "float", options, dtype=dtype)
    logits = model(**batch).logits
    assert torch.equal(logits, expected(**batch).logits)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(menobit.load(tmp_path / "packed", dtype=dtype)(**batch).logits, logits)
    assert model.dequantize().state_dict().keys() == original.state_dict().keys()
    torch.testing.assert_close(model(**batch).logits, logits, atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "format": "int4",
            "overrides": {"down_proj": "nvfp4", "q_proj": "int3-keep2", "k_*": None},
        },
        {"format": "int4-g32-asym", "method": "nearest", "transform": "hadamard", "seed": 3},
        {"format": "int5-row", "clip": "search", "activations": "int8", "arithmetic": "float"},
        {
            "format": "int3-g16-asym",
            "overrides": {"mlp.*": "q4_1", "o_proj": "fp8-e4m3", "v_*": "f16"},
        },
    ],
)
def test_options_equal_quantize_in_row_chunks(tiny_model, monkeypatch, options):
    monkeypatch.setattr("menobit.api.data_free._CPU_CHUNK_SIZE", 3000)
    directory, loading_options = tiny_model(tied=True), {"dtype": "bfloat16", "device_map": "auto"}
    model, _ = load_and_compare(AutoModelForCausalLM, directory, options, **loading_options)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.bfloat16
    stored = json.loads(model.config.to_json_string())["quantization_config"]
    assert MenobitConfig.from_dict(stored) == MenobitConfig(**options) != MenobitConfig("int2")


def test_budget_is_met_with_the_bytes_that_quantize_gives_for_its_formats(tmp_path):
    (original := create_model_and_batch("mixtral")[0]).save_pretrained(tmp_path)
    overrides = {"experts.1.up_proj": None, "v_proj": "int8-g16"}
    model = load_quantized(tmp_path, None, bits=7.5, overrides=overrides, method="nearest")
    assert 7.3 < model.quantization_report.bits_per_weight <= 7.5
    formats = {n: m.packing.layout.format for n, m in find_packed_matrices(model).items()}
    assert formats["model.layers.0.self_attn.v_proj.weight"].name == "int8-g16"
    expected = menobit.quantize(original, overrides=formats | overrides, method="nearest")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_budget_gives_a_large_head_as_many_bits_as_other_matrices(tiny_model):
    model = load_quantized(tiny_model(tied=True), None, size="70kB", method="nearest")
    assert 68_000 < model.get_memory_footprint(return_buffers=False) <= 70_000
    matrices = find_packed_matrices(model)
    assert matrices[EMBEDDING].packing.layout.format.bits_per_weight >= (
        matrices[UP].packing.layout.format.bits_per_weight
    )


def test_row_chunks_of_a_ragged_matrix_with_sub_scales_equal_quantize(tmp_path, monkeypatch):
    monkeypatch.setattr("menobit.api.data_free._CPU_CHUNK_SIZE", 1)
    sizes = {"vocab_size": 49, "hidden_size": 256, "intermediate_size": 37, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, head_dim=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    options = {"format": "int3-g16-asym", "overrides": {"up_proj": "q4_k", "lm_head": "q4_k"}}
    load_and_compare(AutoModelForCausalLM, tmp_path, options)


def test_modules_to_not_convert_skips_a_vision_tower(tiny_model, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=transformers.AutoConfig.from_pretrained(tiny_model("gemma3")).to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    model_class = transformers.AutoModelForImageTextToText
    model_class.from_config(config).save_pretrained(tmp_path)
    names = find_packed_matrices(load_and_compare(model_class, tmp_path, {"format": "int4"})[0])
    skipping = MenobitConfig("int4", modules_to_not_convert=["vision_tower"])
    model = model_class.from_pretrained(tmp_path, quantization_config=skipping)
    text_names = {name for name in names if "vision_tower" not in name}
    assert find_packed_matrices(model).keys() == text_names != names.keys()


def test_head_that_differs_from_its_tied_embedding_stays_separate(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model(), tmp_path / "model")
    edit_json(directory / "config.json", tie_word_embeddings=True)
    model, _ = load_and_compare(AutoModelForCausalLM, directory, {"format": "int4"})
    assert {EMBEDDING, "lm_head.weight"} <= find_packed_matrices(model).keys()


def test_new_and_resized_matrices_stay_trainable(tiny_model):
    options = {"quantization_config": MenobitConfig("int4"), "intermediate_size": 96}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForSequenceClassification.from_pretrained(tiny_model(), **options)
    model = AutoModelForSequenceClassification.from_pretrained(
        tiny_model(), ignore_mismatched_sizes=True, **options
    )
    for name in ("score.weight", UP):
        weight = model.get_parameter(name)
        assert weight.requires_grad and weight.std().item() == pytest.approx(0.02, rel=0.3)
        assert model.quantization_report.unquantized[name] == "newly initialized"
    assert "model.layers.0.self_attn.q_proj.weight" in find_packed_matrices(model)


def test_each_float_weight_is_released_before_the_next(tiny_model, monkeypatch):
    quantize_weight, storages = DataFreeQuantizer.quantize_weight, []

    def check_and_quantize(self, name, weight, *arguments):
        assert all(storage() is None for storage in storages)
        storages.append(weakref.ref(weight.untyped_storage()))
        return quantize_weight(self, name, weight, *arguments)

    monkeypatch.setattr(DataFreeQuantizer, "quantize_weight", check_and_quantize)
    model = AutoModelForCausalLM.from_pretrained(
        tiny_model(), dtype="bfloat16", quantization_config=MenobitConfig("int4")
    )
    assert len(storages) == len(find_packed_matrices(model)) == 16


def test_device_map_counts_packed_bytes(tiny_model):
    config = MenobitConfig("int4")
    size = load_quantized(tiny_model()).get_memory_footprint()
    options = {"quantization_config": config, "device_map": "auto"}
    AutoModelForCausalLM.from_pretrained(tiny_model(), max_memory={"cpu": 2 * size}, **options)
    with pytest.raises(MenobitError, match=r"one device.*disk"):
        AutoModelForCausalLM.from_pretrained(tiny_model(), max_memory={"cpu": size // 2}, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="uses madvise")
def test_mapped_pages_are_released_unless_modified_or_mapped_earlier(tmp_path):
    size, path = 24 << 20, tmp_path / "weights"
    path.write_bytes(b"\1" * size)

    def map_file():
        return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)

    def get_resident_bytes(tensor):
        mappings = psutil.Process().memory_maps(grouped=False)
        return next(m.rss for m in mappings if m.addr.startswith(f"{tensor.data_ptr():x}-"))

    earlier, files = map_file(), MappedFiles([path])
    clean, modified = map_file(), map_file()
    modified[0] = 0
    assert [tensor.min() for tensor in (earlier, clean, modified)] == [1, 1, 0]
    files.record_read(size)
    assert [get_resident_bytes(t) for t in (earlier, clean, modified)] == [size, 0, size]
    assert (clean.min(), modified.min()) == (1, 0)


def test_model_generates_and_trains_an_adapter_that_reloads(tiny_model, tmp_path):
    model = load_quantized(tiny_model())
    assert model.generate(IDS[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 15)
    model.gradient_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")).train()
    (initial_loss := model(IDS, labels=IDS).loss).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert (output := model.eval()(IDS, labels=IDS)).loss < initial_loss
    model.save_pretrained(tmp_path)
    assert torch.equal(load_quantized(tmp_path)(IDS).logits, output.logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int9"}, "no format 'int9'"),
        ({"format": "int4", "bits": 4}, "only one of format and bits"),
        ({"bits": -1}, "bits must be"),
        ({"size": "large"}, "size 'large'"),
        ({"overrides": {"q_proj": "float"}}, "no format 'float'"),
        ({"overrides": ["q_proj"]}, "overrides must map"),
        ({"modules_to_not_convert": [3]}, "list of names"),
        ({"arithmetic": "fast"}, "no arithmetic"),
        ({"format": "trellis3", "clip": 3}, "cannot be clipped"),
        ({"seed": "one"}, "seed must be"),
        ({"load_in_4bit": True}, "no option 'load_in_4bit'.*format"),
        ({"method": "gptq"}, "method='gptq'.*menobit.quantize"),
        ({"transform": "awq"}, "transform='awq'.*menobit.quantize"),
        ({"activations": "int8-static"}, "int8-static.*menobit.quantize"),
        ({"calibration": ["text"]}, "calibration.*menobit.quantize"),
    ],
)
def test_invalid_option_is_rejected_at_construction(options, message):
    with pytest.raises(MenobitError, match=message):
        MenobitConfig(**options)


def test_option_that_does_not_suit_the_model_is_rejected(mutable_model):
    for message, options in {
        "'missing' matches no matrix": {"overrides": {"missing": None}},
        "rows of 64 are not whole blocks": {"format": "q4_k"},
        "no matrix left": {"modules_to_not_convert": "*"},
        "smallest possible": {"format": None, "bits": 0.5},
    }.items():
        with pytest.raises(MenobitError, match=message):
            load_quantized(mutable_model, **options)
    edit_tensors(mutable_model, lambda tensors: tensors | {UP: tensors[UP] / 0})
    with pytest.raises(MenobitError, match=f"{UP} holds NaN"):
        load_quantized(mutable_model)


def test_quantized_model_is_never_quantized_again(mutable_model, tmp_path):
    model = load_quantized(mutable_model)
    options_config = copy.deepcopy(model.config)
    menobit.save(model, tmp_path / "packed")
    with pytest.warns(UserWarning, match="from the model will be used"):
        loaded = load_quantized(tmp_path / "packed", "int2")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(MenobitError, match="already quantized"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "packed", config=options_config)
    for method, error, message in (
        ("unknown", MenobitError, "already quantized"),
        ("fp8", ValueError, "quantized with FineGrainedFP8Config"),
    ):
        edit_json(mutable_model / "config.json", quantization_config={"quant_method": method})
        with pytest.raises(error, match=message):
            load_quantized(mutable_model)
