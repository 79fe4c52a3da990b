"""Common usage errors get a message that names the correct usage."""

import pytest
import torch
from jobs import load_original

import menobit
from menobit import MenobitError
from menobit.cli.main import main


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("quantize https://huggingface.co/a/b -o {out}", "OWNER/NAME"),
        ("quantize {model} -o {out} --for vllm --format W4A16", "vLLM has no format 'W4A16'"),
        ("quantize {model} -o {out}-{{size}} --bits 5", "only --size fills"),
        ("compare {model}/config.json {model}", "The original comes first"),
        ("compare {model} someone/quantized", "hf download"),
        ("inspect someone/quantized", "hf download"),
        ("inspect {model}/model.safetensors", "Give its directory"),
    ],
)
def test_invalid_command_prints_advice(line, advice, tiny_model, output_directory, capsys):
    arguments = [word.format(model=tiny_model(), out=output_directory) for word in line.split()]
    assert main(arguments) == 1
    assert advice in capsys.readouterr().err


def test_no_arguments_lists_commands(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "inspect" in capsys.readouterr().out


@pytest.mark.parametrize(
    "suffix", [".onnx", ".safetensors", ".pt", ".BIN", ".mlpackage", ".tflite", ".zip"]
)
@pytest.mark.parametrize("runtime", [None, "vllm"])
def test_unsupported_output_suffix_is_rejected(tiny_model, output, suffix, runtime):
    with pytest.raises(MenobitError, match=f"does not write {suffix} files"):
        menobit.plan(tiny_model(), output.with_suffix(suffix), runtime=runtime)


@pytest.mark.parametrize("name", ["Qwen2.5-0.5B", "llama-3.1", "model.int4"])
def test_output_directory_name_may_contain_dots(tiny_model, output, name):
    plan = menobit.plan(tiny_model(), output.with_name(name), effort="fast")
    assert (plan.target.runtime, plan.destination.path.name) == ("torch", name)


def test_oversized_budget_adds_note_without_inflating_disk_estimate(tiny_model, output):
    [plan] = menobit.plan_sizes(tiny_model(), output, "40GB", effort="fast")
    assert plan.estimates.disk_bytes < 1e8 and "at 16 bits" in plan.notes[-1]
    assert not menobit.plan(tiny_model(), output, bits=8).notes
    assert len(repr(plan)) < 1000


def test_wrong_entry_point_error_names_the_correct_function(tiny_model, output):
    model = load_original(tiny_model())
    with pytest.raises(MenobitError, match=r"menobit\.quantize,"):
        menobit.plan(model, output)
    with pytest.raises(MenobitError, match=r"menobit\.plan"):
        menobit.quantize(str(tiny_model()), "int4")
    with pytest.raises(MenobitError, match="quantize_tensor"):
        menobit.quantize(torch.ones(4, 4), "int4")
    with pytest.raises(MenobitError, match="pass a `tokenizer`"):
        menobit.quantize(model.model.layers[0].mlp, "int4", calibration=["Some text."])
    menobit.quantize(model, "int8", arithmetic="exact")
    with pytest.raises(MenobitError, match="not a GGUF file"):
        menobit.save(model, output)
    assert not output.exists()
