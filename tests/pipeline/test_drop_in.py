"""The default output keeps the original's basis, so adapters made for the original apply to it."""

import json

import gguf
import peft
import pytest
import torch
from jobs import edit_weights, load_in_transformers, load_original, shrink_plan
from tiny import edit_json, save_tiny_model
from transformers import AutoModelForCausalLM

import menobit
from menobit.cli.summary import format_plan
from menobit.models.loading.reparameterization import CONFIG_KEY, GGUF_KEY, NOTICE

IDS = torch.randint(400, (8, 32), generator=torch.Generator().manual_seed(0))
OUTPUTS = {
    "gguf": {"runtime": "llama.cpp", "format": "q5_0"},
    "vllm": {"runtime": "vllm", "format": "int4-g32-asym", "overrides": {"self_attn.*": "int8"}},
    "vllm-w8a8": {"runtime": "vllm", "format": "int8", "activations": "int8"},
    "torch": {"runtime": "torch", "format": "int5-g32"},
    "torch-trellis": {"runtime": "torch", "format": "trellis5"},
    "torch-w8a8": {"runtime": "torch", "format": "int8", "activations": "int8-static"},
}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A model on which every reparameterization lowers the loss."""
    directory = save_tiny_model(tmp_path_factory.mktemp("drop-in") / "model")
    generator = torch.Generator().manual_seed(0)
    with edit_weights(directory) as weights:
        for name, weight in weights.items():
            if name.endswith("proj.weight"):
                weight *= 0.5 + 2 * (torch.rand(weight.shape, generator=generator) < 0.02)
            elif name.endswith("layernorm.weight"):
                weight[::16] *= 3
        weights["lm_head.weight"] += torch.randn(64, generator=generator) / 4
    edit_json(directory / "generation_config.json", repetition_penalty=1.0)
    return directory


@pytest.fixture(scope="module")
def adapter_directory(source_directory):
    model = train_lora(load_original(source_directory))
    model.save_pretrained(directory := source_directory.with_name("adapter"))
    return directory


def train_lora(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for _ in range(30):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def compute_loss(model):
    return float(model(IDS, labels=IDS).loss)


def compute_gain(model, adapter_directory):
    return compute_loss(model) - compute_loss(
        peft.PeftModel.from_pretrained(model, adapter_directory)
    )


def quantize_and_load(source_directory, directory, name, **options):
    if name == "library":
        method = {"transform": "awq", "calibration": [*torch.randint(400, (4, 4, 48))]}
        return menobit.quantize(load_original(source_directory), "int5-g32", **method, **options)
    path = directory / ("model.gguf" if name == "gguf" else "model")
    plan = menobit.plan(source_directory, path, device="cpu", **OUTPUTS[name], **options)
    menobit.run(shrink_plan(plan, 16))
    if name == "gguf":
        return load_in_transformers(path)
    if name.startswith("torch"):
        return menobit.load(path)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    compute_loss(model)  # compressed-tensors unpacks the weights in the first forward pass
    return model


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", [*OUTPUTS, "library"])
def test_default_output_is_drop_in(source_directory, adapter_directory, tmp_path, name):
    original = load_original(source_directory)
    model = quantize_and_load(source_directory, tmp_path, name)
    assert not hasattr(model.config, CONFIG_KEY)
    with torch.no_grad():
        expected, actual = (m(IDS, output_hidden_states=True) for m in (original, model))
    errors = [
        *map(compute_relative_error, actual.hidden_states, expected.hidden_states, strict=True)
    ]
    mean_logit_error = compute_relative_error(actual.logits.mean(-1), expected.logits.mean(-1))
    assert max(errors) < 0.15 and mean_logit_error < 0.15
    expected_gain, gain = (compute_gain(m, adapter_directory) for m in (original, model))
    assert expected_gain > 1 and gain >= 0.95 * expected_gain


def test_adapter_trained_on_output_applies_to_original(source_directory, tmp_path):
    model = quantize_and_load(source_directory, tmp_path, "torch")
    initial_loss, model = compute_loss(model), train_lora(model)
    model.save_pretrained(tmp_path / "adapter")
    gain = compute_gain(load_original(source_directory), tmp_path / "adapter")
    assert gain >= 0.95 * (initial_loss - compute_loss(model))


@pytest.mark.parametrize("name", ["gguf", "vllm", "torch", "library"])
def test_reparameterized_output_carries_notice(source_directory, tmp_path, name):
    model = quantize_and_load(source_directory, tmp_path, name, reparameterize=True)
    if name == "gguf":
        assert gguf.GGUFReader(tmp_path / "model.gguf").fields[GGUF_KEY].contents() == NOTICE
    else:
        if name == "library":
            assert NOTICE in str(model.quantization_report)
            menobit.save(model, tmp_path / "model")
        else:
            assert NOTICE in (tmp_path / "model" / "README.md").read_text()
        assert json.loads((tmp_path / "model" / "config.json").read_text())[CONFIG_KEY] == NOTICE
    norm = "model.layers.0.input_layernorm.weight"
    weights = (m.state_dict()[norm] for m in (model, load_original(source_directory)))
    assert compute_relative_error(*weights) > 0.1


@pytest.mark.parametrize("reparameterize", [None, True])
def test_plan_states_whether_output_is_drop_in(tiny_model, output, reparameterize):
    text = format_plan(menobit.plan(tiny_model(), output, reparameterize=reparameterize), False)
    assert (NOTICE in text) == bool(reparameterize)


def test_version_3_recipe_rotates_only_with_reparameterize(tiny_model, output):
    recipe_path = output.with_name("older.json")
    recipe_path.write_text('{"version": 3, "stream": "rotated", "formats": {"*": "q4_0"}}')
    default, opted_in = (
        menobit.plan(tiny_model(), output, recipe=recipe_path, reparameterize=option)
        for option in (None, True)
    )
    assert (default.recipe.stream, opted_in.recipe.stream) == ("original", "rotated")
    assert default.candidate_formats == opted_in.candidate_formats
    assert "--reparameterize" in " ".join(default.notes)


def test_plan_suggests_reparameterize_for_vllm_smoothing(tiny_model, output_directory):
    options = {"runtime": "vllm", "format": "int8"}
    with pytest.raises(menobit.MenobitError, match="Add --reparameterize"):
        menobit.plan(tiny_model(), output_directory, activations="int8-static", **options)
    plan = menobit.plan(tiny_model(), output_directory, activations="int8", **options)
    assert "Add --reparameterize" in " ".join(plan.notes)


@pytest.mark.parametrize("reparameterize", [False, True])
def test_plan_notes_unsmoothed_trellis_inputs(tiny_model, output_directory, reparameterize):
    options = {"format": "trellis6", "activations": "int8", "reparameterize": reparameterize}
    notes = " ".join(menobit.plan(tiny_model(), output_directory, **options).notes)
    assert ("unsmoothed" in notes) != reparameterize


# bf16 stores no smoothing scales, and q_proj shares its inputs with matrices that do.
@pytest.mark.parametrize(
    ("activations", "overrides"), [("int8", {"*.q_proj.*": "bf16"}), ("int8-static", {})]
)
def test_torch_output_applies_smoothing_scales_at_run_time(
    mutable_model, output_directory, activations, overrides
):
    def measure_kl():
        options = {"format": "int8", "activations": activations, "overrides": overrides}
        plan = menobit.plan(mutable_model, output_directory, overwrite=True, **options)
        return menobit.run(shrink_plan(plan, 16)).score.kl

    kl_without_outliers = measure_kl()
    with edit_weights(mutable_model) as weights:  # the same function, with activation outliers
        for name, weight in weights.items():
            if name.endswith("layernorm.weight"):
                weight[::16] *= 30
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                weight[:, ::16] /= 30
    kl = measure_kl()
    assert kl < 2 * kl_without_outliers
    norm = "model.layers.0.input_layernorm.weight"
    assert torch.equal(menobit.load(output_directory).state_dict()[norm].cpu(), weights[norm])
