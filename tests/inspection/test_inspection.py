"""`menobit.inspect` and its memory estimate, compared with gguf, llama.cpp and transformers."""

import json
import re
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
import torch
from jobs import edit_weights, load_original, run_quantization
from reference_gguf import quantize_with_llama_cpp, rewrite_gguf, write_f32_gguf
from safetensors.torch import load_file
from tiny import edit_json, open_in_llama_cpp

import menobit
from menobit import MenobitError
from menobit.cli.main import main
from menobit.nn.packed_layers import find_packed_matrices


def test_inspect_matches_gguf_reader_for_single_and_split_files(tiny_model, tmp_path):
    path = quantize_with_llama_cpp(tiny_model(), tmp_path / "a.gguf", "Q4_0")
    inspection, reader = menobit.inspect(path), gguf.GGUFReader(path)
    assert {t.name: t.bytes for t in inspection.tensors} == {
        t.name: t.n_bytes for t in reader.tensors
    }
    assert inspection.parameters == load_original(tiny_model()).num_parameters()
    assert sum(inspection.parts.values()) == inspection.bytes == path.stat().st_size
    inner = sum(t.n_elements for t in reader.tensors if "blk" in t.name and "norm" not in t.name)
    assert (inspection.parts["codes"], inspection.parts["scales"]) == (inner // 2, inner // 32 * 2)
    assert inspection.parts["embeddings"] == 512 * 64 // 32 * (18 + 34)  # q4_0, and a head in q8_0
    assert inspection.parts["metadata"] == reader.data_offset
    assert (
        inspection.nominal_ratio
        == 4
        > inspection.real_ratio
        == 2 * inspection.parameters / inspection.bytes
    )

    first = rewrite_gguf(path, tmp_path / "split.gguf", split_max_tensors=8)
    assert menobit.inspect(first).tensors == inspection.tensors
    next(tmp_path.glob("split-00002*")).unlink()
    with pytest.raises(MenobitError, match=r"00002-of-00003\.gguf cannot be read"):
        menobit.inspect(first)


def test_inspect_matches_checkpoint_layouts(tiny_model, tmp_path):
    model = load_original(tiny_model())
    menobit.quantize(model, "int3-g16-asym-keep5", overrides={"up_proj": "nvfp4"})
    menobit.save(model, tmp_path / "packed")
    inspection = menobit.inspect(tmp_path / "packed")
    parts = {tensor.name: tensor.parts for tensor in inspection.tensors}
    for name, matrix in find_packed_matrices(model).items():
        layout = matrix.packing.layout
        assert parts[name]["codes"] == layout.nbytes - layout.sections["codes"].start
        assert sum(parts[name].values()) == layout.nbytes
    assert inspection.parts["outliers"] == 12 * 5 * (4 + 2)
    assert 3 < inspection.nominal_bits < 4
    assert inspection.parameters == menobit.inspect(tiny_model()).parameters


@pytest.mark.parametrize(
    ("format", "name", "bits"),
    [("int4-g32-asym", "int4", 4), ("fp8", "fp8-e4m3", 8), ("nvfp4", "nvfp4", 4)],
)
def test_inspect_reads_compressed_tensors_directory(tiny_model, tmp_path, format, name, bits):
    model = tiny_model(width=128, layers=1)
    result = run_quantization(model, tmp_path / "out", runtime="vllm", format=format)
    inspection, stored = menobit.inspect(result.path), load_file(result.path / "model.safetensors")
    assert (inspection.bytes, inspection.bits_per_weight) == (result.bytes, result.bits_per_weight)
    assert {t.format for t in inspection.tensors if "proj" in t.name} == {name}
    assert inspection.nominal_bits == bits
    scale_bytes = [t.nbytes for key, t in stored.items() if key.endswith(("scale", "zero_point"))]
    assert inspection.parts["scales"] == sum(scale_bytes)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gpt2"])
def test_kv_cache_estimate_matches_llama_cpp(tiny_model, tmp_path, family):
    path = write_f32_gguf(tiny_model(family), tmp_path / "a.gguf")
    memory = menobit.inspect(path, "1k").memory
    assert memory.total == path.stat().st_size + memory.kv_cache + memory.working
    directory_memory = menobit.inspect(tiny_model(family), 1024).memory
    assert (directory_memory.kv_cache, directory_memory.working) == (
        memory.kv_cache,
        memory.working,
    )

    import llama_cpp

    lines = []
    log = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text.decode()))
    llama_cpp.llama_log_set(log, None)
    try:
        open_in_llama_cpp(path, n_ctx=1024, swa_full=False).thing.close()
    finally:
        llama_cpp.llama_log_set(llama_cpp._logger.llama_log_callback, None)
    sizes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", "".join(lines))
    assert memory.kv_cache / 2**20 == pytest.approx(sum(map(float, sizes)), abs=0.015)


def test_fit_budget_matches_inspected_memory(tiny_model, output):
    result = run_quantization(tiny_model(), output, fit="1.6MB", context="1k")
    assert 0.995 * 1.6e6 < menobit.inspect(output, "1k").memory.total <= 1.6e6
    assert "At 1,024 tokens, the KV cache takes 131.1 kB" in result.notes[0]
    for options, reason in [
        ({"fit": "1.6MB", "context": "32k"}, "bytes in all, or a shorter --context"),
        ({"fit": "1GB", "context": "lots"}, "is unclear"),
        ({"fit": "1GB", "size": "1GB"}, "only one of"),
        ({"context": 512}, "needs --fit"),
    ]:
        with pytest.raises(MenobitError, match=reason):
            menobit.plan(tiny_model(), output, overwrite=True, **options)


def test_kv_cache_estimate_matches_transformers(tiny_model, tmp_path):
    result = run_quantization(tiny_model(), tmp_path / "packed", fit="830kB", context=256)
    cache = menobit.load(result.path)(torch.zeros(1, 256, dtype=torch.long)).past_key_values
    memory = menobit.inspect(result.path, 256).memory
    assert memory.kv_cache == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert 0.99 * 830e3 < memory.total <= 830e3


def test_inspect_rejects_unreadable_input(mutable_model, tmp_path):
    full = write_f32_gguf(mutable_model, tmp_path / "a.gguf").read_bytes()
    for data, reason in [
        (b"", "no valid GGUF header"),
        (b"text" * 99, "no valid GGUF header"),
        (full[:2000], "no valid GGUF header"),
        (full[:-100], "truncated"),
    ]:
        (tmp_path / "b.gguf").write_bytes(data)
        with pytest.raises(MenobitError, match=reason):
            menobit.inspect(tmp_path / "b.gguf")
    with pytest.raises(MenobitError, match=r"no readable config\.json"):
        menobit.inspect(tmp_path)
    (mutable_model / "model.safetensors").write_bytes(b"")
    with pytest.raises(MenobitError, match="truncated or damaged"):
        menobit.inspect(mutable_model)
    edit_json(mutable_model / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(MenobitError, match="quantized by hqq"):
        menobit.inspect(mutable_model)


def test_inspect_rejects_corrupt_counts_in_large_file(tmp_path):
    def pack_length(size):
        return struct.pack("<Q", size)

    tensor = struct.pack("<IQIQ", 1, 2**27, 0, 0)
    for counts, rest, reason in [
        ((0, 2**60), b"", "tensors or settings"),
        ((0, 1), pack_length(0) + struct.pack("<IIQ", 9, 8, 2**60), "4,000,000 values"),
        ((0, 1), pack_length(2**29), "runs past"),
        ((1, 0), pack_length(0) + struct.pack("<I", 2**26), "axes"),
        ((1, 0), pack_length(0) + struct.pack("<IQIQ", 1, 33, 2, 0), "not whole blocks"),
        ((2, 0), pack_length(1) + b"a" + tensor + pack_length(1) + b"b" + tensor, "overlap"),
    ]:
        with (path := tmp_path / "sparse.gguf").open("wb") as file:
            file.write(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)
            file.truncate(2**29 + 1000)
        with pytest.raises(MenobitError, match=reason):
            menobit.inspect(path)
    path.unlink()


def test_inspect_omits_memory_for_invalid_config(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model("gemma3"), tmp_path / "model")
    for changes in [
        {"num_hidden_layers": 10**12},
        {"num_hidden_layers": 3},
        {"sliding_window": "wide"},
        {"num_key_value_heads": -2},
        {"vocab_size": 10**400},
        {"text_config": [1]},
    ]:
        shutil.copy(tiny_model("gemma3") / "config.json", directory)
        edit_json(directory / "config.json", **changes)
        inspection = menobit.inspect(directory)
        assert inspection.memory is None and "memory is unknown" in inspection.notes[0]
    (directory / "config.json").write_text("[" * 10**6)
    with pytest.raises(MenobitError, match=r"no readable config\.json"):
        menobit.inspect(directory)


def test_inspect_escapes_control_characters_in_tensor_names(mutable_model, capsys):
    with edit_weights(mutable_model) as weights:
        weights["\x1b[2J\nMemory: none"] = weights.pop("model.norm.weight")
    assert main(["inspect", str(mutable_model)]) == 0
    assert r"\x1b[2J\nMemory: none  " in capsys.readouterr().out


def test_inspect_command_imports_neither_torch_nor_transformers(tiny_model, tmp_path, capsys):
    path = write_f32_gguf(tiny_model(), tmp_path / "a.gguf")
    command = [sys.executable, "-X", "importtime", "-m", "menobit", "inspect", tiny_model()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "safetensors" in imported and not imported & {"torch", "transformers"}
    assert (
        "model.layers.*.mlp.up_proj" in process.stdout
        and "Memory at 1,024 tokens" in process.stdout
    )
    assert main(["inspect", str(path), "--context", "32k", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["memory"]["context"] == 32768 and "up to 1,024 tokens" in record["notes"][0]
