"""Reloading a written directory one block at a time, rejecting corrupt ones, and sharding."""

import json

import pytest
import torch
from jobs import edit_weights, load_original, shrink_plan
from tiny import edit_json

import menobit
from menobit import MenobitError
from menobit.targets import safetensors_writer

CPU, IDS = torch.device("cpu"), torch.arange(24)[None] * 7
UP = "model.layers.1.mlp.up_proj"


def write_directory(model, directory, runtime):
    options = {"format": "int8", "activations": "int8", "effort": "fast", "runtime": runtime}
    plan = shrink_plan(menobit.plan(model, directory, **options))
    menobit.run(plan)
    return plan


@pytest.mark.parametrize("runtime", ["torch", "vllm"])
def test_reloaded_model_holds_only_current_block(tiny_model, output_directory, runtime):
    target = write_directory(tiny_model(), output_directory, runtime).target
    model, read = target.open_output(output_directory).open_blockwise(CPU, torch.float32)

    def get_resident_names():
        return {name for name, values in model.model.state_dict().items() if not values.is_meta}

    with model.load_parameters(model.outer_names, read):
        hidden, outputs = model.embed_tokens(IDS), []
    for block in 2 * model.blocks:
        assert not get_resident_names()
        with model.load_parameters(model.get_parameter_names(block), read):
            assert get_resident_names() and all(
                name.startswith(f"{block}.") for name in get_resident_names()
            )
            outputs.append(model.run_block(block, hidden))
    assert torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0], outputs[1])


def test_vllm_reload_rejects_mismatched_tensors(tiny_model, output_directory):
    target = write_directory(tiny_model(), output_directory, "vllm").target
    config = json.loads((output_directory / "config.json").read_text())["quantization_config"]
    edit_json(
        output_directory / "config.json", quantization_config=config | {"ignore": ["lm_head", UP]}
    )
    with pytest.raises(MenobitError, match=f"because of {UP}.weight_scale"):
        target.open_output(output_directory).open_blockwise(CPU, torch.float32)
    edit_json(output_directory / "config.json", quantization_config=config)
    with edit_weights(output_directory) as weights:
        weights[f"{UP}.weight_scale"] = weights[f"{UP}.weight_scale"][:1]
    with pytest.raises(MenobitError, match=f"because of {UP}.weight_scale"):
        target.open_output(output_directory).open_blockwise(CPU, torch.float32)


def test_torch_reload_rejects_corrupt_checkpoint(tiny_model, output_directory):
    target = write_directory(tiny_model(), output_directory, "torch").target
    stored = bytearray((output_directory / "model.safetensors").read_bytes())
    stored[-1] ^= 1
    (output_directory / "model.safetensors").write_bytes(stored)
    with pytest.raises(MenobitError, match="checksum"):
        target.open_output(output_directory).open_blockwise(CPU, torch.float32)
    edit_json(output_directory / "config.json", num_hidden_layers=1)
    with pytest.raises(MenobitError, match=r"unexpected key model\.layers\.1"):
        target.open_output(output_directory).open_blockwise(CPU, torch.float32)


@pytest.mark.parametrize("runtime", ["torch", "vllm"])
def test_shard_sizes_sum_to_planned_size(tiny_model, output_directory, runtime, monkeypatch):
    write_directory(tiny_model(), unsharded := output_directory.with_name("whole"), runtime)
    monkeypatch.setattr(safetensors_writer, "_MAX_SHARD_PARAMETERS", 50_000)
    plan = write_directory(tiny_model(), output_directory, runtime)
    sizes = [path.stat().st_size for path in output_directory.glob("*.safetensors")]
    assert len(sizes) == 3 and sum(sizes) == plan.budget and max(sizes) < 0.5 * sum(sizes)
    assert torch.equal(*(load_original(path)(IDS).logits for path in (output_directory, unsharded)))
