"""A run either writes a verified file, or raises an error and leaves every file unchanged."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch
from jobs import edit_weights, run_quantization, shrink_plan
from tiny import CORPUS, edit_json

import menobit
from menobit import MenobitError
from menobit.pipeline.output import _sign_card
from menobit.pipeline.recipe import Recipe, read_recipe
from menobit.targets.gguf import GgufWriter, writer

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def assert_refused(model, output, message, **options):
    with pytest.raises(MenobitError, match=message):
        run_quantization(model, output, **options)
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize("name", [UP_PROJ, "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_nan_weight_is_named_in_error(mutable_model, output, name, effort):
    with edit_weights(mutable_model) as weights:
        weights[name].view(-1)[5] = torch.nan
    assert_refused(mutable_model, output, f"{name}.*NaN", effort=effort)


@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_activation_overflow_names_layer(mutable_model, output, effort):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.1.post_attention_layernorm.weight"] *= 1e25
    assert_refused(
        mutable_model, output, re.escape("overflow at model.layers.1.mlp"), effort=effort
    )


@pytest.mark.parametrize("factor", [1e-38, 1e-9, 1e8])
def test_weights_outside_format_range_are_refused_or_reassigned(mutable_model, output, factor):
    name = "model.layers.1.self_attn.k_proj.weight"
    with edit_weights(mutable_model) as weights:
        weights[name] *= factor
    assert_refused(mutable_model, output, f"{name}.*q4_0", format="q4_0")
    assert run_quantization(mutable_model, output, bits=7).formats[name] == "bf16"


def test_zeroed_and_pruned_matrices_are_quantized(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights[UP_PROJ].zero_()
        weights["model.layers.0.mlp.down_proj.weight"][:, 10:70] = 0
        weights["model.layers.0.input_layernorm.weight"][:40] = 0
    plan = menobit.plan(mutable_model, output, format="q5_0", effort="fast")
    assert menobit.run(plan).score.kl < 0.02
    assert not plan.target.open_reader(output).read(UP_PROJ).any()


@pytest.mark.parametrize("fault", ["codes", "vector"])
def test_mismatching_file_is_never_committed(tiny_model, output, monkeypatch, fault):
    pack, write = writer.pack_blocks, GgufWriter.write

    def pack_with_flipped_bit(quantized):
        rows = pack(quantized)
        rows[-1, -1] ^= 1
        return rows

    def write_wrong_norm(self, name, value):
        write(self, name, value * 1.001 if name == "model.norm.weight" else value)

    if fault == "codes":
        monkeypatch.setattr(writer, "pack_blocks", pack_with_flipped_bit)
    else:
        monkeypatch.setattr(GgufWriter, "write", write_wrong_norm)
    assert_refused(tiny_model(), output, "disagrees with what was computed")


def test_input_is_never_overwritten(mutable_model, output):
    weights = mutable_model / "model.safetensors"
    output.symlink_to(weights)
    with pytest.raises(MenobitError, match="inputs"):
        run_quantization(mutable_model, output, overwrite=True)
    with pytest.raises(MenobitError, match="not a directory"):
        run_quantization(mutable_model, weights, overwrite=True)
    text = output.with_name("text.gguf")
    text.write_text("the mill")
    with pytest.raises(MenobitError, match="inputs"):
        run_quantization(mutable_model, text, calibration=text, overwrite=True)
    assert text.read_text() == "the mill"


def test_only_unedited_recipe_is_replaced(tiny_model, output):
    recipe = run_quantization(tiny_model(), output).recipe_path
    with pytest.raises(MenobitError, match=r"model\.gguf exists.*--overwrite"):
        menobit.plan(tiny_model(), output)
    output.unlink()
    run_quantization(tiny_model(), output)
    output.unlink()
    edit_json(recipe, seed=1)
    with pytest.raises(MenobitError, match=r"recipe\.json exists, and was edited"):
        menobit.plan(tiny_model(), output, overwrite=True)


def test_overwriting_keeps_symlinks_and_modes(tiny_model, output, tmp_path):
    (storage_directory := tmp_path / "storage").mkdir()
    links = [output, output.with_suffix(".recipe.json"), output.with_suffix(".README.md")]
    targets = [storage_directory / link.name for link in links]
    contents = "old", Recipe().to_json(), _sign_card(b"old").decode()
    for link, target, content in zip(links, targets, contents, strict=True):
        target.touch(0o600)
        target.write_text(content)
        link.symlink_to(target)
    staging_modes = set()

    def record_modes(stage, steps):
        staging_modes.update(path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*.partial"))
        return int

    plan = menobit.plan(tiny_model(), output, effort="fast", overwrite=True)
    result = menobit.run(shrink_plan(plan), record_modes)
    assert staging_modes == {0o600}
    assert [link.readlink() for link in links] == targets
    assert sorted(targets) == sorted(storage_directory.iterdir())
    assert [target.stat().st_mode & 0o777 for target in targets] == [0o600] * 3
    assert targets[0].stat().st_size == result.bytes
    assert read_recipe(targets[1]).formats == result.formats


@pytest.mark.parametrize("name", ["model.gguf", "directory"])
def test_output_symlink_into_hub_cache_is_refused(tiny_model, tmp_path, name):
    (blob := tmp_path / "models--owner--name" / "blobs" / "0123").parent.mkdir(parents=True)
    blob.write_text("cached")
    (tmp_path / name).symlink_to(blob)
    with pytest.raises(MenobitError, match="Hugging Face cache"):
        menobit.plan(tiny_model(), tmp_path / name, overwrite=True)


def test_same_seed_gives_same_bytes_in_another_process(tiny_model, tmp_path, output):
    model, other_output = tiny_model("gemma2"), output.with_stem("other")
    (text := tmp_path / "text.txt").write_text("".join(CORPUS))  # bundled text fills 16 sequences
    menobit.run(menobit.plan(model, output, bits=7, calibration=text))
    options = ["--bits", "7", "--calibration", text, "-o", other_output]
    command = [sys.executable, "-m", "menobit", "quantize", model, *options]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "leaked" not in process.stderr
    assert other_output.read_bytes() == output.read_bytes()


def test_seed_changes_the_weights(tiny_model, output):
    def quantize_to_tensors(seed):
        plan = menobit.plan(tiny_model("gemma2"), output.with_stem(str(seed)), bits=7, seed=seed)
        reader = gguf.GGUFReader(menobit.run(shrink_plan(plan)).path)
        return [tensor.data.tobytes() for tensor in reader.tensors]  # the metadata has the seed

    assert quantize_to_tensors(0) != quantize_to_tensors(1)


def test_caller_torch_modes_and_threads_do_not_change_output(tiny_model, output):
    model = tiny_model()

    def quantize_to_bytes(stem):
        plan = menobit.plan(model, output.with_stem(stem))
        return menobit.run(shrink_plan(plan, 16, 128)).path.read_bytes()

    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            expected = quantize_to_bytes("modes")
    finally:
        torch.set_default_dtype(torch.float32)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(quantize_to_bytes, "ab")) == [expected] * 2


def test_output_created_after_planning_is_refused_before_any_stage(tiny_model, output):
    plan = menobit.plan(tiny_model(), output)
    output.write_bytes(b"new")
    with pytest.raises(MenobitError, match="exists"):
        menobit.run(plan, lambda stage, steps: pytest.fail(stage))


def test_model_code_is_never_run(mutable_model, tmp_path, output):
    marker = tmp_path / "ran"
    (mutable_model / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(
        mutable_model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"}
    )
    assert_refused(mutable_model, output, "--trust-remote-code")
    assert not marker.exists()
