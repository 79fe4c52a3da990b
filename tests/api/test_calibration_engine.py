"""`menobit.quantize` on the command's engine: presets, text, progress and logging."""

import copy
import json
import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from jobs import compute_kl, edit_weights, load_original
from networks import create_conv_model, create_model_and_batch
from tiny import CORPUS
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit import MenobitError
from menobit.calibration import config
from menobit.calibration.in_memory.batches import parse_batches
from menobit.calibration.in_memory.structure import ModuleStructure
from menobit.cli.main import main
from menobit.data.bundled import iterate_bundled_calibration
from menobit.nn.matrices import find_matrices

BERT_SIZES = {"vocab_size": 512, "hidden_size": 64, "num_attention_heads": 4}
TEXTS = [sample[:600] for sample in iterate_bundled_calibration() if isinstance(sample, str)][:12]


def measure_kl(directory, model):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = torch.tensor(tokenizer(" ".join(TEXTS[::-1])).input_ids[:2048]).view(4, -1)
    with torch.no_grad():
        return compute_kl(load_original(directory)(ids).logits, model(ids).logits)


def get_codes(model):
    return [layer.packed.data.tolist() for layer in model.quantization_report.layers.values()]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_library_matches_command_kl(tiny_model, output_directory, small_presets, family):
    directory, options = tiny_model(family), {"format": "int3-g32"}
    menobit.run(menobit.plan(directory, output_directory, **options))
    command_kl = measure_kl(directory, menobit.load(output_directory))
    model = menobit.quantize(load_original(directory), effort="default", **options)
    assert measure_kl(directory, model) < 1.15 * command_kl


def test_default_effort_beats_gptq_alone(tiny_model):
    directory, batches = tiny_model(), list((torch.rand(8, 4, 256) ** 3 * 400).long())
    default, plain = (
        menobit.quantize(load_original(directory), "int3", calibration=batches, method=method)
        for method in (None, "gptq-corrected")
    )
    assert default.quantization_report.output.kl < 0.95 * plain.quantization_report.output.kl


def test_budget_uses_trellis_and_tiers_and_survives_saving(mutable_model, output_directory):
    with edit_weights(mutable_model) as weights:
        weights["model.embed_tokens.weight"] *= 4
    model = menobit.quantize(load_original(mutable_model), bits=4.5, effort="fast")
    report = model.quantization_report
    assert report.bits_per_weight <= 4.5 and report.output.held_out
    tensor = report.layers["model.embed_tokens.weight"].tensor
    assert len(tensor.tiers) > 1 and all("trellis" in t.format.name for t in tensor.tiers[1:])
    torch.testing.assert_close(tensor.dequantize(), model.model.embed_tokens.weight + 0)
    assert tensor.nbytes <= report.layers["model.embed_tokens.weight"].packed.data.nbytes
    menobit.save(model, output_directory)
    reloaded = menobit.load(output_directory).state_dict()
    torch.testing.assert_close(reloaded, model.state_dict(), atol=0, rtol=0)


def test_strings_chats_and_files_give_the_same_codes(tiny_model, tmp_path):
    samples = [*TEXTS, {"messages": [{"role": "user", "content": CORPUS[0]}]}]
    records = (sample if isinstance(sample, dict) else {"text": sample} for sample in samples)
    (path := tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    *results, bundled = (
        get_codes(
            menobit.quantize(load_original(tiny_model()), "int4", calibration=text, effort="fast")
        )
        for text in (samples, path, str(path), [path], None)
    )
    assert all(result == results[0] for result in results) and results[0] != bundled


def test_encoder_takes_strings_with_a_tokenizer(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(), pad_token="<|endoftext|>")
    settings = BERT_SIZES | {"num_hidden_layers": 1, "intermediate_size": 64}
    model = AutoModel.from_config(AutoConfig.for_model("bert", **settings))
    options = {"evaluation": CORPUS, "tokenizer": tokenizer}
    calibrated, plain = (
        menobit.quantize(copy.deepcopy(model), "int3", calibration=text, **options)
        for text in (TEXTS, None)
    )
    assert calibrated.quantization_report.output.error < plain.quantization_report.output.error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "quick"}, "no effort 'quick'"),
        ({"effort": "fast", "method": "gptq"}, "not both"),
        ({"calibration": [__file__, "missing.txt"]}, "missing.txt cannot be read"),
        ({"calibration": ["", " "]}, "`calibration` has no text"),
        ({"calibration": [{"messages": 3}]}, 'row 1: "messages" must be'),
        ({"calibration": "missing.txt"}, "missing.txt"),
    ],
)
def test_invalid_text_and_effort_are_refused(tiny_model, options, message):
    with pytest.raises(MenobitError, match=message):
        menobit.quantize(load_original(tiny_model()), **options)


def test_model_without_tokenizer_needs_one_only_for_text(tiny_model, caplog):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_model()))
    model.name_or_path = ""
    with pytest.raises(MenobitError, match="Pass `tokenizer`"):
        menobit.quantize(model, calibration=TEXTS)
    layers = menobit.quantize(model, bits=6).quantization_report.layers
    assert {layer.method for layer in layers.values()} == {"search"}
    assert "no calibration text" in caplog.text


@pytest.mark.parametrize(
    ("family", "writers"),
    [("gpt2", ["attn.c_proj", "mlp.c_proj"]), ("bert", ["attention.output.dense", "output.dense"])],
)
def test_tracing_finds_pre_norm_and_post_norm_residuals(family, writers):
    model = AutoModel.from_config(AutoConfig.for_model(family, num_hidden_layers=1, **BERT_SIZES))
    batches = parse_batches(model.eval(), torch.randint(512, (2, 8)), "calibration")
    groups = ModuleStructure(model, find_matrices(model), batches).groups
    names = [group.name.partition(".0.")[2] for group in groups if group.residual_gain]
    assert names == [f"{writer}.weight" for writer in writers]


def test_tuning_lowers_kl_and_changes_only_vectors(tiny_model, monkeypatch):
    directory, models = tiny_model("gpt2", n_inner=256), []
    batches = list((torch.rand(10, 4, 64) ** 3 * 400).long())
    for min_kl in (float("inf"), 0):
        preset = replace(config.PRESETS["default"], min_tuning_kl=min_kl)
        monkeypatch.setitem(
            config.PRESETS, "default", replace(preset, correct_upstream_error=False)
        )
        models.append(menobit.quantize(load_original(directory), "int3", calibration=batches))
    untuned, tuned = (model.quantization_report.output.kl for model in models)
    assert tuned < 0.98 * untuned and get_codes(models[0]) == get_codes(models[1])


def test_engine_smooths_quantized_activations_and_folds_only_on_request():
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64))
    model[0].weight.data[::16] *= 30
    model[1].weight.data[:, ::16] /= 30
    options = {"activations": "int8", "calibration": list(torch.randn(8, 64, 64))}
    plain, smoothed, folded = (
        menobit.quantize(copy.deepcopy(model), **options, **extra).quantization_report
        for extra in ({"method": "gptq"}, {}, {"reparameterize": True})
    )
    assert max(smoothed.output.error, folded.output.error) < 0.5 * plain.output.error
    assert [report.layers["1.weight"].folded_into for report in (smoothed, folded)] == [None, "0"]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Embedding(100, 64)
        self.a, self.b, self.c = (nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(x).relu().add_(x)),
        lambda m, x: m.b(torch.from_numpy(m.a(x).numpy())),
        lambda m, x: m.b((m.a(x).relu() * (x > 0)).sqrt()),
    ],
    ids=["in place", "numpy", "NaN gradient"],
)
@pytest.mark.parametrize("goal", [{"format": "int4"}, {"bits": 6}])
def test_model_that_cannot_be_differentiated_is_still_calibrated(function, goal, caplog):
    model = menobit.quantize(Lambda(function), calibration=torch.randn(256, 64), **goal)
    assert model.quantization_report.layers["b.weight"].method == "gptq-corrected"
    assert model.quantization_report.output.error < 0.3 and "without gradients" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_budget_follows_importance_and_not_weight_magnitude(dtype):
    model = Lambda(lambda m, x: m.a(x) + 0.1 * m.b(x) + 0.001 * m.c(x)).to(dtype)
    inputs = 64 * torch.randn(8192, 64, dtype=dtype)
    layers = menobit.quantize(model, bits=5, calibration=inputs).quantization_report.layers
    bits = {name: layer.tensor.nbits / layer.tensor.shape.numel() for name, layer in layers.items()}
    assert bits["a.weight"] > bits["b.weight"] > bits["c.weight"]
    assert bits["a.weight"] > bits["unused.weight"] + 1


def test_model_without_vectors_skips_tuning():
    model, _ = create_model_and_batch("olmo")
    menobit.quantize(model, "int2", calibration=torch.randint(3, 96, (12, 16)))
    assert model.quantization_report.output.kl > 0


def test_text_is_limited_by_context_and_refused_for_encoder_decoders(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(), pad_token="<|endoftext|>")
    settings = BERT_SIZES | {"num_hidden_layers": 1, "max_position_embeddings": 128}
    model, shapes = AutoModel.from_config(AutoConfig.for_model("bert", **settings)), []
    model.embeddings.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    menobit.quantize(model, evaluation=[" ".join(TEXTS)] * 40, tokenizer=tokenizer)
    assert shapes == [(16, 128)] * 2
    with pytest.raises(MenobitError, match="decoder_input_ids"):
        menobit.quantize(create_model_and_batch("t5")[0], calibration=TEXTS, tokenizer=tokenizer)


def test_progress_completes_each_stage_and_each_matrix_is_logged(caplog):
    remaining_steps = {}

    def start_stage(stage, step_count):
        remaining_steps[stage] = step_count
        return lambda count: remaining_steps.update({stage: remaining_steps[stage] - count})

    model, batches = create_conv_model(), list(torch.randn(3, 2, 3, 24, 24))
    with caplog.at_level(logging.INFO, "menobit"):
        menobit.quantize(model, "int4", calibration=batches, progress=start_stage)
    assert remaining_steps == {"Collecting Hessians": 0, "Computing gradients": 0, "Quantizing": 0}
    for name, layer in model.quantization_report.layers.items():
        [line] = [message for message in caplog.messages if message.startswith(repr(name))]
        fields = dict(field.split("=") for field in line.split()[1:])
        assert fields["format"] == "int4-g64" and float(fields["seconds"]) >= 0
        assert float(fields["error"]) == pytest.approx(layer.error, abs=1e-4)
        assert float(fields["damping"]) == pytest.approx(layer.damping or 0, rel=0.01)


def test_verbose_command_prints_a_line_for_each_matrix(tiny_model, output, capsys):
    arguments = [tiny_model(), "-o", output, "--effort", "fast", "--verbose", "--json"]
    assert main(["quantize", *map(str, arguments)]) == 0
    captured = capsys.readouterr()
    for name, format in json.loads(captured.out)["formats"].items():
        assert captured.err.count(f"{name!r}: format={format} error=") == 1


def test_quantizing_a_plain_module_does_not_import_transformers():
    code = (
        "import sys, torch, menobit; "
        "menobit.quantize(torch.nn.Linear(8, 8), 'f16', arithmetic='exact'); "
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
