"""A source in FP8 is decoded with its scales, or rejected."""

import json

import pytest
import torch
from architectures import save_tiny_architecture
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from jobs import edit_weights, load_original, shrink_plan
from quantized_directories import store_as_fp8
from tiny import save_tiny_model
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import menobit
from menobit.errors import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.sizes import ceil_div

UP = "model.layers.1.mlp.up_proj.weight"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}


def get_block_grid(rows, columns):
    return rows // 16, columns // 32


@pytest.mark.parametrize(
    ("settings", "grid", "suffix"),
    [
        (BLOCKS, get_block_grid, "_scale_inv"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, lambda *_: (), "_scale"),
        ({"quant_method": "fbgemm_fp8"}, lambda rows, _: (rows, 1), "_scale"),
    ],
)
def test_fp8_decoding_matches_transformers(tmp_path, settings, grid, suffix):
    stored = store_as_fp8(save_tiny_architecture(tmp_path, "qwen3_moe"), settings, grid, suffix)
    source, rows = PretrainedModelReader(tmp_path), torch.tensor([17, 0, 31])
    for key, (codes, scales) in stored.items():
        expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        assert torch.equal(source.read_tensor(key), expected)
        assert torch.equal(source.read_tensor(key, rows), expected[rows])
    assert source.unused_keys == []


def test_fp8_decoding_allows_partial_edge_blocks(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    stored = store_as_fp8(
        save_tiny_model(tmp_path), settings, lambda r, c: (ceil_div(r, 48), ceil_div(c, 48))
    )
    codes, scales = stored[UP]
    expected = codes.float() * torch.kron(scales, torch.ones(48, 48))[:128, :64]
    assert torch.equal(PretrainedModelReader(tmp_path).read_tensor(UP), expected)


def compress_model(directory, preset, **changes):
    """Compress the model in place, and return the weights as compressed-tensors decodes them."""
    model, scheme = load_original(directory), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    values = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.uniform_(1 / 64, 1 / 32)
            values[f"{name}.weight"] = fake_quantize(
                layer.weight, layer.weight_scale, None, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    return values


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("FP8", {}), ("FP8_DYNAMIC", {}), ("FP8_BLOCK", {"block_structure": [16, 32]})],
)
def test_fp8_decoding_matches_compressed_tensors(mutable_model, preset, changes):
    values = compress_model(mutable_model, preset, **changes)
    source = PretrainedModelReader(mutable_model)
    assert len(values) == 14
    for name, expected in values.items():
        torch.testing.assert_close(source.read_tensor(name), expected)


def test_fp8_decoding_reads_compression_config_key(mutable_model):
    values, path = compress_model(mutable_model, "FP8"), mutable_model / "config.json"
    path.write_text(path.read_text().replace("quantization_config", "compression_config"))
    source = PretrainedModelReader(mutable_model)
    torch.testing.assert_close(source.read_tensor(UP), values[UP])
    assert "compression_config" not in source.config.to_dict()


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        (f"{UP}_scale_inv", None, "already quantized"),
        (f"{UP}_scale_inv", torch.ones(4, 2), "cannot be the scales"),
        (f"{UP}_scale_inv", torch.ones(8, 2, dtype=torch.int32), "cannot be the scales"),
        (f"{UP}_scale_inv", torch.full((8, 2), torch.nan), "NaN"),
        (UP, torch.ones(128, 64), "not plain FP8"),
        (UP, torch.ones(128, 32, dtype=torch.int8), "not plain FP8"),
    ],
)
def test_fp8_decoder_never_returns_unscaled_codes(mutable_model, key, values, message):
    store_as_fp8(mutable_model, BLOCKS, get_block_grid)
    with edit_weights(mutable_model) as weights:
        del weights[key]
        weights |= {} if values is None else {key: values}
    with pytest.raises(MenobitError, match=message):
        PretrainedModelReader(mutable_model).read_tensor(UP)


def test_output_config_omits_source_fp8_settings(mutable_model, output_directory):
    store_as_fp8(mutable_model, BLOCKS, get_block_grid)
    plan = menobit.plan(
        mutable_model, output_directory, runtime="vllm", format="bf16", effort="fast"
    )
    menobit.run(shrink_plan(plan))
    assert "fp8" not in json.dumps(json.loads((output_directory / "config.json").read_text()))
    written = load_original(output_directory).get_parameter(UP)
    assert torch.equal(written, plan.source.read_tensor(UP).bfloat16().float())
