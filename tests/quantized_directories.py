"""Writing directories in the layouts of other quantizers."""

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from jobs import edit_weights
from tiny import edit_json
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def save_with_bitsandbytes(original, directory, dtype=torch.float32, **settings):
    options = {"quantization_config": BitsAndBytesConfig(**settings), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(original, dtype=dtype, **options)
    model.save_pretrained(directory)
    for path in original.glob("tokenizer*"):
        (directory / path.name).write_bytes(path.read_bytes())
    return model


def pack_integers(codes, bits, axis):
    """compressed-tensors packs the same little-endian bit stream as GPTQ, from signed codes."""
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, axis).contiguous()


def store_packed_integers(directory, settings, keys):
    """Replace matrices with random codes in GPTQ's or AWQ's layout, and return their values."""
    bits, expected = settings["bits"], {}
    layout_keys = "checkpoint_format", "packing_format", "quant_method"
    layout = next(filter(None, map(settings.get, layout_keys)))
    with edit_weights(directory) as weights:
        for key in keys:
            outputs, inputs = weights.pop(key).shape
            groups = torch.arange(inputs) // (settings["group_size"] % (inputs + 1))
            groups = groups[torch.randperm(inputs)] if settings.get("desc_act") else groups
            codes = torch.randint(2**bits, (inputs, outputs))
            zeros = torch.randint(1, 2**bits, (groups.max() + 1, outputs))
            scales = torch.rand(zeros.shape).half()
            expected[key] = ((codes - zeros[groups]) * scales[groups].float()).T
            if "awq" in layout:
                order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
                parts = {"qweight": pack_integers(codes[:, order], bits, 1)}
                zeros = zeros[:, order]
            else:
                parts = {"qweight": pack_integers(codes, bits, 0), "g_idx": groups.int()}
                zeros = zeros - int(layout in ("gptq", "auto_round:auto_gptq"))
            parts |= {"qzeros": pack_integers(zeros, bits, 1), "scales": scales}
            weights |= {key.replace("weight", name): part for name, part in parts.items()}
    edit_json(directory / "config.json", quantization_config=settings)
    return expected


def store_as_fp8(directory, settings, grid, suffix="_scale_inv"):
    """Return each matrix's codes and scales. `grid` maps a matrix's shape to its scales'."""
    stored = {}
    with edit_weights(directory) as weights:
        for key in [key for key in weights if "_proj" in key]:
            scales = (1 + torch.rand(grid(*weights[key].shape))) / 64
            stored[key] = (96 * weights[key]).clamp(-448, 448).to(torch.float8_e4m3fn), scales
            weights[key], weights[key + suffix] = stored[key]
            weights[key.replace("weight", "input_scale")] = torch.ones(())
    edit_json(directory / "config.json", quantization_config=settings)
    return stored
