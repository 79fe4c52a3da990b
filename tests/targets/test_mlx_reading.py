"""`compare` and `inspect` on directories that mlx-lm wrote."""

import shutil
import subprocess
import sys

import mlx.core as mx
import pytest
from mlx_round_trip import (
    MAX_ERROR,
    convert,
    load_model,
    measure_directory_error,
    measure_error,
    quantize_model,
    save_config,
    save_model,
    save_original,
)
from tiny import edit_json

import menobit
from menobit import MenobitError
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.mlx.reading import DirectoryReader
from menobit.targets.mlx.target import MlxTarget

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlx") / "mixed"
    convert(str(tiny_model()), str(directory), quantize=True, quant_predicate="mixed_3_6")
    return directory


@pytest.fixture
def mutable_copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def edit_arrays(directory, edit):
    arrays = mx.load(str(directory / "model.safetensors"))
    mx.eval(arrays)
    edit(arrays)
    mx.save_safetensors(str(directory / "model.safetensors"), arrays, {"format": "mlx"})


def test_mixed_recipe_is_inspected_and_scored(tiny_model, converted, tmp_path):
    source = PretrainedModelReader(tiny_model())
    assert measure_directory_error(source, converted) < MAX_ERROR
    inspection = menobit.inspect(converted)
    assert (inspection.kind, inspection.parameters) == ("mlx", source.parameter_count)
    assert sum(inspection.parts.values()) == (converted / "model.safetensors").stat().st_size
    assert {t.format for t in inspection.tensors} == {"f32", "int3-g64-offset", "int6-g64-offset"}
    convert(str(tiny_model()), str(tmp_path / "float"))
    options = {"windows": 1, "context": 32, "answers": False}
    mixed, unquantized = menobit.compare(tiny_model(), [converted, tmp_path / "float"], **options)
    assert unquantized.kl < 1e-6 < 1e-2 < mixed.kl


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v3", {"q_group_size": 32}),  # splits kv_b_proj by head
        ("mixtral", {"q_mode": "mxfp4"}),
        ("llama", {"q_mode": "mxfp8"}),
    ],
)
def test_conversion_is_read_as_mlx_lm_runs_it(tmp_path, model_type, options):
    overrides = {"qk_nope_head_dim": 32} if model_type == "deepseek_v3" else {}
    original = save_original(tmp_path / "in", model_type, **overrides)
    convert(str(original), str(tmp_path / "out"), quantize=True, **options)
    assert measure_directory_error(PretrainedModelReader(original), tmp_path / "out") < MAX_ERROR


def test_nvfp4_experts_with_global_scales(tmp_path):
    """MLX multiplies by these only on a GPU, so its dequantization is the reference."""
    original, output = save_original(tmp_path / "in", "mixtral"), tmp_path / "out"
    model, config = quantize_model(*load_model(original), None, None, "nvfp4", global_scale=True)
    save_model(output, model)
    save_config(config, output / "config.json")
    experts = model.layers[1].block_sparse_moe.switch_mlp.up_proj
    options = {"mode": "nvfp4", "global_scale": experts.global_scale[2], "dtype": mx.float32}
    expected = mx.dequantize(experts.weight[2], experts.scales[2], **options)
    reader = DirectoryReader(PretrainedModelReader(original), output)
    actual = reader.read_weight("model.layers.1.mlp.experts.2.up_proj.weight")
    assert measure_error(expected, actual) < 1e-6


def test_unlisted_modules_are_inferred_from_their_shapes(tiny_model, converted, mutable_copy):
    default = {"bits": 4, "group_size": 64}
    edit_json(mutable_copy / "config.json", quantization=default, quantization_config=default)
    assert measure_directory_error(PretrainedModelReader(tiny_model()), mutable_copy) < MAX_ERROR
    assert menobit.inspect(mutable_copy).tensors == menobit.inspect(converted).tensors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"quantization": {"bits": 4, "group_size": 64, UP: {"bits": 7}}},
            f"no MLX scheme fits {UP}",
        ),
        ({"quantization": {"bits": 4, "group_size": 64, UP: False}}, f"no MLX scheme fits {UP}"),
        ({"quantization": None}, "no MLX scheme fits"),
        ({"quantization": 4}, "does not match its config.json"),
        ({"quantize_activations": True}, "quantize_activations=true"),
        ({"rope_theta": 500.0}, "mlx-lm reads rope_theta=500.0"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "factor=4.0, .* original's 1.0"),
    ],
)
def test_inconsistent_config_is_rejected(tiny_model, mutable_copy, changes, message):
    edit_json(mutable_copy / "config.json", **changes)
    with pytest.raises(MenobitError, match=message):
        menobit.compare(tiny_model(), mutable_copy, windows=1)


def test_conversion_that_lost_its_rope_theta_is_rejected(mutable_model, tmp_path):
    edit_json(mutable_model / "config.json", rope_parameters={"rope_theta": 5e5})
    convert(str(mutable_model), str(tmp_path / "out"), quantize=True)
    with pytest.raises(MenobitError, match=r"rope_theta=10000.0 .* the original has 500000.0"):
        MlxTarget.open_directory(PretrainedModelReader(mutable_model), tmp_path / "out")


def test_conversion_with_folded_multipliers_is_rejected(tmp_path):
    original = save_original(tmp_path / "in", "falcon_h1", head_dim=16, embedding_multiplier=3.0)
    convert(str(original), str(tmp_path / "out"))
    with pytest.raises(MenobitError, match="folds multipliers into the weights of 'falcon_h1'"):
        menobit.compare(original, tmp_path / "out", windows=1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda arrays: arrays.pop(f"{UP}.biases"), "has_biases=False"),
        (lambda arrays: arrays.pop(f"{UP}.scales"), "scales is missing"),
        (lambda arrays: arrays.pop("model.norm.weight"), "it lacks model.norm.weight"),
        (lambda arrays: arrays.update({f"{UP}.bias": mx.ones(128)}), f"{UP}.bias, which"),
    ],
)
def test_inconsistent_tensors_are_rejected(tiny_model, mutable_copy, edit, message):
    edit_arrays(mutable_copy, edit)
    (mutable_copy / "model.safetensors.index.json").unlink()
    with pytest.raises(MenobitError, match=message):
        menobit.compare(tiny_model(), mutable_copy, windows=1)


def test_inspection_imports_neither_torch_nor_mlx(converted):
    script = "import sys, menobit; print(menobit.inspect(sys.argv[1]).kind, *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, converted], text=True)
    kind, *modules = output.split()
    assert kind == "mlx" and not {"torch", "transformers", "mlx"} & set(modules)
