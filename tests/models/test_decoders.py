"""Quantized sources are decoded as the libraries that wrote them decode them, or rejected."""

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from architectures import save_tiny_architecture
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from jobs import edit_weights, load_original
from quantized_directories import save_with_bitsandbytes, store_packed_integers
from tiny import edit_json
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from menobit.errors import MenobitError
from menobit.models.loading.decoders.bitsandbytes import BitsandbytesDecoder
from menobit.models.loading.lazy_tensors import list_tensors
from menobit.models.loading.reader import PretrainedModelReader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODULE, ROWS = "model.layers.1.mlp.up_proj", torch.tensor([13, 0, 6])
UP, NF4 = f"{MODULE}.weight", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(autouse=True)
def disable_compilation():
    """bitsandbytes compiles its fallback for odd shapes, which takes many seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_weights_match(directory, expected, **tolerance):
    source = PretrainedModelReader(directory)
    assert expected
    for name, values in expected.items():
        torch.testing.assert_close(source.read_tensor(name), values.float(), **tolerance)
        assert torch.equal(source.read_tensor(name, ROWS), source.read_tensor(name)[ROWS])
    assert source.unused_keys == []
    return source


def dequantize_layers(model):
    weights = {}
    for name, weight in model.named_parameters():
        if getattr(weight, "quant_state", None):
            weights[name] = bnb.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            weights[name] = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
    return weights


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", NF4 | {"bnb_4bit_use_double_quant": True, "dtype": torch.bfloat16}),
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
        ("llama", NF4 | {"bnb_4bit_quant_storage": "bfloat16", "bnb_4bit_use_double_quant": True}),
        ("llama", NF4 | {"llm_int8_skip_modules": ["model.layers.0.mlp"]}),  # and packs the head
        ("llama", {"load_in_8bit": True}),
        ("gpt2", NF4),
        ("gpt2", {"load_in_8bit": True}),
    ],
)
def test_bitsandbytes_weights_match_its_dequantization(tiny_model, tmp_path, family, settings):
    expected = dequantize_layers(save_with_bitsandbytes(tiny_model(family), tmp_path, **settings))
    source = assert_weights_match(tmp_path, expected)
    original = PretrainedModelReader(tiny_model(family))
    for name in source.matrices:  # A transposed square matrix would be off by 140%.
        values = original.read_tensor(name)
        assert (source.read_tensor(name) - values).norm() < 0.2 * values.norm()
    assert "already quantized (bitsandbytes)" in source.notes[0]


@pytest.mark.parametrize("shape", [(7, 33), (300, 96), (4, 6, 64)])
def test_bitsandbytes_blocks_may_span_rows(tmp_path, shape):
    packed, state = bnb.quantize_4bit(
        torch.randn(shape), quant_type="nf4", compress_statistics=True
    )
    stored = {f"w.{key}": values for key, values in state.as_dict(packed=True).items()}
    torch.save(stored | {"w": packed}, tmp_path / "w.bin")
    [decoded] = BitsandbytesDecoder({}).decode_tensors(list_tensors([tmp_path / "w.bin"])).values()
    expected = bnb.dequantize_4bit(packed, state)
    torch.testing.assert_close(decoded.read_rows(), expected)
    torch.testing.assert_close(decoded.read_rows(slice(1, 3)), expected[1:3])


def test_qlora_adapter_merges_into_decoded_base(tiny_model, tmp_path):
    save_with_bitsandbytes(tiny_model(), tmp_path / "base", **NF4, bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu")
    expected = dequantize_layers(base)
    lora = peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(base, lora)).save_pretrained(tmp_path / "adapter")
    for name, layer in model.base_model.model.named_modules():
        if name.endswith("up_proj"):
            expected[f"{name}.weight"] += layer.get_delta_weight("default").detach()
    assert_weights_match(tmp_path / "adapter", expected)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        (f"{UP}.absmax", None, "without .*absmax"),
        (f"{UP}.absmax", torch.ones(3), "has shape"),
        (f"{UP}.quant_state.bitsandbytes__nf4", None, "already quantized"),
        (f"{UP}.quant_state.bitsandbytes__nf4", torch.ones(9, dtype=torch.uint8), "is damaged"),
        (UP, torch.ones(128, 64), "bytes for 4-bit shape"),
    ],
)
def test_bitsandbytes_decoder_rejects_incomplete_state(mutable_model, key, values, message):
    with edit_weights(mutable_model) as weights:
        weights[UP], state = bnb.quantize_4bit(weights[UP], quant_type="nf4")
        weights |= {f"{UP}.{name}": part for name, part in state.as_dict(packed=True).items()}
        del weights[key]
        weights |= {} if values is None else {key: values}
    edit_json(mutable_model / "config.json", quantization_config=NF4)
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(mutable_model).read_tensor(UP)


def test_mxfp4_experts_match_transformers(tmp_path):
    directory, expected = save_tiny_architecture(tmp_path, "gpt_oss"), {}
    with edit_weights(directory) as weights:
        for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
            weights |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            expected[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_json(directory / "config.json", quantization_config={"quant_method": "mxfp4"})
    parts = PretrainedModelReader(directory).expert_parts.items()
    views = {n: p.get_view(expected[p.fused_name]) for n, p in parts if p.fused_name in expected}
    assert_weights_match(directory, views, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W8A8", {}),
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 16, "num_bits": 3}),
        ("W8A16", {"group_size": 64}),
        ("NVFP4A16", {}),
        ("MXFP4A16", {}),
    ],
)
def test_compressed_tensors_weights_match_its_decompression(mutable_model, preset, changes):
    model, scheme = load_original(mutable_model), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, values in model.requires_grad_(False).named_parameters():
        if name.endswith("_scale"):
            values.copy_(2.0 ** torch.randint(-6, -3, values.shape))
        elif name.endswith("_zero_point"):
            values.copy_(torch.randint(-2, 3, values.shape) * (not scheme.weights.symmetric))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(mutable_model)
    compressor.update_config(mutable_model)
    compressor.decompress_model(model)
    weights = {name: w for name, w in model.named_parameters() if name.endswith("proj.weight")}
    assert_weights_match(mutable_model, weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
        {"quant_method": "gptq", "bits": 3, "group_size": 16},
        {"quant_method": "gptq", "bits": 8, "group_size": -1},
        {"quant_method": "gptq", "bits": 2, "group_size": 48, "checkpoint_format": "gptq_v2"},
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    ],
)
def test_packed_integers_decode_to_scaled_codes(mutable_model, settings):
    assert_weights_match(mutable_model, store_packed_integers(mutable_model, settings, [UP]))


@pytest.mark.parametrize(
    ("method", "key", "values", "message"),
    [
        ("gptq", "g_idx", torch.full((64,), 2), "group outside 0 to 1"),
        ("gptq", "qzeros", torch.ones(2, 5, dtype=torch.int32), "does not fit its scales"),
        ("awq", "qweight", torch.ones(64, 16), "packed as torch.float32"),
        ("awq", "act.scales", torch.ones(128), "rescales activations"),
    ],
)
def test_packed_integers_reject_inconsistent_tensors(mutable_model, method, key, values, message):
    store_packed_integers(
        mutable_model, {"quant_method": method, "bits": 4, "group_size": 32}, [UP]
    )
    with edit_weights(mutable_model) as weights:
        weights[f"{MODULE}.{key}"] = values
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(mutable_model).read_tensor(UP)


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "menobit"}, "menobit"),
        ({"bits": 4}, "another tool"),
        ({"bits": 4, "group_size": 64}, "mlx"),
        ({"quant_method": "awq", "version": "gemv"}, "awq, gemv"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "auto-round, mlx"),
        ({"quant_method": "auto-round", "act_bits": 8}, "auto-round, act_bits=8"),
        ({"quant_method": "auto-round", "rotation_config": {"a": 1}}, ".* with a rotation"),
        (
            {"quant_method": "auto-round", "extra_config": {"a": {"data_type": "mx_fp"}}},
            "auto-round, data_type=mx_fp",
        ),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq, marlin"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, ".* transforms"),
    ],
)
def test_other_methods_are_rejected_by_name(mutable_model, settings, variant):
    edit_json(mutable_model / "config.json", quantization_config=settings)
    with pytest.raises(MenobitError, match=rf"already quantized \({variant}\)"):
        PretrainedModelReader(mutable_model)
