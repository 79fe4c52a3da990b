"""What only a new process shows: lazy imports, peak memory and process-wide module hooks."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import menobit
from menobit.formats import parse_format
from menobit.formats.layout import Layout
from menobit.nn.matrices import find_matrices
from menobit.nn.packed_layers import pack_layers
from menobit.nn.packed_matrix import PackedMatrix, PackingConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

CODE = """
import importlib, importlib.util, json, pkgutil, sys
from pathlib import Path

import menobit
assert "torch" not in sys.modules
config = menobit.MenobitConfig("int4", method="nearest")
import torch
from transformers import AutoModelForCausalLM

def read_memory(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[1])

def measure_peak_memory(load, directory, **options):
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline = read_memory("VmRSS")
    model = load(directory, **options)
    assert str(directory) not in Path("/proc/self/maps").read_text()
    return read_memory("VmHWM") - baseline

tiny, root = map(Path, sys.argv[1:])
load = AutoModelForCausalLM.from_pretrained
menobit.save(load(tiny, quantization_config=config), root / "tiny")
load(root / "tiny")
results = {"packed": measure_peak_memory(menobit.load, root / "packed")}
results["float"] = measure_peak_memory(load, root / "float", quantization_config=config)

for module in pkgutil.walk_packages(menobit.__path__, "menobit."):
    needs_missing_triton = "triton" in module.name and not importlib.util.find_spec("triton")
    if not needs_missing_triton and not module.name.endswith("__main__"):
        importlib.import_module(module.name)
inputs = torch.randn(128, 64)
model = menobit.quantize(torch.nn.Linear(64, 8), "int4", calibration=inputs, activations="int8")
model(inputs)
tables = vars(torch.nn.modules.module).items()
results["hooks"] = {name: bool(table) for name, table in tables if name.startswith("_global_")}
print(json.dumps(results))
"""


def create_meta_model(directory, **sizes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory, **sizes))


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    """Return the hook tables, and each load's peak memory relative to the size of its file."""
    root, tiny = tmp_path_factory.mktemp("large"), tiny_model(tied=True)
    model = create_meta_model(tiny, vocab_size=2**19, intermediate_size=2**16)
    zero_matrices = {
        matrix: PackedMatrix(packing, torch.zeros(packing.layout.nbytes, dtype=torch.uint8))
        for matrix in find_matrices(model).values()
        for packing in [PackingConfig(Layout(parse_format("int8-g32"), matrix.shape))]
    }
    pack_layers(model, zero_matrices)
    menobit.save(model.to_empty(device="cpu"), root / "packed")
    model = create_meta_model(tiny, intermediate_size=2**17).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(1)
    model.save_pretrained(root / "float")

    process = subprocess.run(
        [sys.executable, "-c", CODE, tiny, root], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)
    for name in ("packed", "float"):
        results[name] /= (root / name / "model.safetensors").stat().st_size
    shutil.rmtree(root)
    return results


def test_peak_load_memory_matches_the_file_size(results):
    assert 0.9 < results["packed"] < 1.1


def test_quantizing_while_loading_never_holds_the_float_model(results):
    assert results["float"] < 0.5


def test_importing_and_quantizing_install_no_global_module_hooks(results):
    assert "_global_module_registration_hooks" in results["hooks"]
    assert not any(results["hooks"].values()), results["hooks"]
