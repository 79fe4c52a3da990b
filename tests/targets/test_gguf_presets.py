"""`--size Q4_K_M` and the like, checked against llama.cpp's own quantizer."""

import ctypes
import re

import gguf
import llama_cpp
import pytest
from gguf import GGMLQuantizationType as Type
from jobs import shrink_plan
from reference_gguf import quantize_with_llama_cpp

import menobit
from menobit.inspection.gguf import GgufFile
from menobit.targets.gguf.header import assign_offsets, encode_entries, encode_header
from menobit.targets.gguf.presets import PRESET_NAMES, PresetSizer

SEPARATE = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
FUSED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
EXPERTS = (*SEPARATE[:4], "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
SHARED = (*EXPERTS, "ffn_gate_shexp", "ffn_down_shexp")


def write_sparse_file(path, architecture, depth, names, width=256, kv=8, experts=0, is_tied=False):
    """Write a header, and leave the weights as a hole, which a dry run does not read."""
    sizes = {
        "block_count": depth,
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 8,
        "attention.head_count_kv": kv,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | ({"expert_count": experts, "expert_used_count": 2} if experts else {})
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items()}
    blocks = [f"blk.{index}.{name}" for index in range(depth) for name in names]
    matrices = ["token_embd", *blocks, *["output"] * (not is_tied)]
    tensors = assign_offsets({f"{name}.weight": ((2, width), Type.F16) for name in matrices})
    header = encode_header(
        encode_entries({"general.architecture": architecture} | metadata), tensors
    )
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + len(tensors) * 4 * width)
    return GgufFile(path)


def select_types_with_llama_cpp(path, preset, has_imatrix, capfd):
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.dry_run = gguf.LlamaFileType[f"MOSTLY_{preset}"], True
    if has_imatrix:
        parameters.imatrix = (llama_cpp.llama_model_imatrix_data * 2)((b"unused", None, 0))
    llama_cpp.llama_log_set(ctypes.cast(None, llama_cpp.llama_log_callback), None)
    assert llama_cpp.llama_model_quantize(bytes(path), b"", ctypes.byref(parameters)) == 0
    rows = re.findall(r"\] (\S+) +- \[.*MiB(?: \((\w+)\))?\n", capfd.readouterr().err)
    return {name: Type[(selected or "F16").upper()] for name, selected in rows}


@pytest.mark.parametrize(
    ("architecture", "depth", "names", "options"),
    [
        ("llama", 33, SEPARATE, {}),
        ("llama", 18, SEPARATE, {"kv": 2, "is_tied": True}),
        ("llama", 80, SEPARATE, {"kv": 1}),
        ("llama", 17, SEPARATE, {"width": 96}),
        ("llama", 3, SEPARATE, {"width": 48}),
        ("llama", 17, EXPERTS, {"experts": 8}),
        ("qwen2moe", 24, SHARED, {"experts": 16}),
        ("falcon", 32, FUSED, {"kv": 1}),
    ],
)
def test_types_are_those_of_llama_quantize(tmp_path, capfd, architecture, depth, names, options):
    file = write_sparse_file(tmp_path / "f16.gguf", architecture, depth, names, **options)
    tensors = {name: location.info for name, location in file.tensors.items()}
    sizer = PresetSizer(architecture, tensors, file.get_setting)
    for preset in PRESET_NAMES:
        has_imatrix = preset not in ("Q4_0", "Q5_0")  # it makes only these larger
        expected = select_types_with_llama_cpp(file.path, preset, has_imatrix, capfd)
        assert sizer.select_types(preset) == expected, preset


def read_file_type(path):
    return gguf.LlamaFileType(GgufFile(path).metadata["general.file_type"]).name


def test_preset_sets_the_budget_and_the_file_type(tiny_model, output):
    model = tiny_model(width=256)
    pattern = output.with_name("m-{size}.gguf")
    plans = menobit.plan_sizes(model, pattern, ["Q3_K_L", " q4_k"], effort="fast")
    results = menobit.run_all([*map(shrink_plan, plans)])
    for plan, result, preset in zip(plans, results, ("Q3_K_L", "Q4_K_M"), strict=True):
        size = quantize_with_llama_cpp(model, output.with_stem(preset), preset).stat().st_size
        assert 0.98 * size < result.path.stat().st_size <= plan.budget <= size < 1.01 * plan.budget
        assert read_file_type(result.path) == f"MOSTLY_{preset}"
    assert [result.path.name for result in results] == ["m-Q3_K_L.gguf", "m-q4_k.gguf"]


def test_size_in_bytes_gets_the_nearest_file_type(tiny_model, output):
    size = menobit.plan(tiny_model(width=256), output, size="Q6_K").budget
    menobit.run(shrink_plan(menobit.plan(tiny_model(width=256), output, size=size, effort="fast")))
    assert read_file_type(output) == "MOSTLY_Q6_K"


def test_unknown_or_inapplicable_preset_is_refused(tiny_model, output, output_directory):
    with pytest.raises(menobit.MenobitError, match=r"no preset Q4_K_XL.*Q4_K_M"):
        menobit.plan(tiny_model(), output, size="Q4_K_XL")
    with pytest.raises(menobit.MenobitError, match=r"preset for llama\.cpp"):
        menobit.plan(tiny_model(), output_directory, size="Q4_K_M")
