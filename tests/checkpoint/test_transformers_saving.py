"""`save_pretrained` and `from_pretrained`: state dicts, the import guard and config markers."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from jobs import load_original
from peft import LoraConfig
from safetensors.torch import load_file
from tiny import edit_json
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import menobit
from menobit import MenobitError
from menobit.models.loading.reparameterization import is_reparameterized
from menobit.nn.packed_layers import find_packed_matrices

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))


@pytest.fixture
def model(tiny_model):
    return menobit.quantize(load_original(tiny_model(tied=True)), "int4-g32", method="nearest")


def test_save_pretrained_writes_an_edited_state_dict_without_changing_the_model(
    model, output_directory
):
    before = copy.deepcopy(model.state_dict())
    edited = {name: tensor.clone() for name, tensor in before.items()}
    edited |= {NORM: before[NORM] + 1, GATE: edited[UP], DOWN: torch.randn(64, 128)}
    model.save_pretrained(output_directory, True, edited)
    loaded = menobit.load(output_directory)
    torch.testing.assert_close(loaded.state_dict(), edited, atol=0, rtol=0)
    assert find_packed_matrices(loaded).keys() == find_packed_matrices(model).keys() - {DOWN}
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    model.save_pretrained(output_directory)
    torch.testing.assert_close(menobit.load(output_directory).state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("prefix", ["_orig_mod", "module"])
def test_save_pretrained_strips_wrapper_prefixes(model, output_directory, prefix):
    wrapper = torch.nn.ModuleDict({prefix: model})  # torch.compile takes seconds to import
    model.save_pretrained(output_directory, state_dict=wrapper.state_dict())
    loaded = menobit.load(output_directory)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_patched_save_pretrained_can_be_pickled(tiny_model, output_directory):
    original = load_original(tiny_model())
    pickle.loads(pickle.dumps(original.save_pretrained))(output_directory)
    assert torch.equal(
        load_original(output_directory).model.norm.weight, original.model.norm.weight
    )


def test_adapter_is_saved_from_the_given_state_dict(model, output_directory):
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    state = {name: torch.ones_like(tensor) for name, tensor in model.state_dict().items()}
    model.save_pretrained(output_directory, state_dict=state)
    stored = load_file(output_directory / "adapter_model.safetensors")
    assert len(stored) == 4 and all((tensor == 1).all() for tensor in stored.values())


def test_save_pretrained_rejects_an_unloadable_state_dict(model, output_directory, tiny_model):
    state, original = model.state_dict(), load_original(tiny_model(tied=True))
    float_state = original.state_dict()
    same_size = menobit.quantize(original, "int4-g32-bf16", method="nearest")
    for message, edited in {
        f"lacks {NORM}": {name: state[name] for name in state.keys() - {NORM}},
        "has extra, which": state | {"extra": torch.zeros(1)},
        f"has {UP} as": state | {UP: state[UP][:-1]},
        "ties lm_head.weight": state | {EMBEDDING: state[EMBEDDING] ^ 1},
        "no packed matrix": float_state,
        "differently from": same_size.state_dict(),
    }.items():
        with pytest.raises(MenobitError, match=message):
            model.save_pretrained(output_directory, state_dict=edited)
    assert not list(output_directory.iterdir())


def test_reparameterization_marker_survives_every_save(
    model, output_directory, tiny_model, tmp_path
):
    menobit.save(model, output_directory)
    assert not is_reparameterized(output_directory)
    edit_json(output_directory / "config.json", menobit_reparameterized="notice")
    instance = load_original(tiny_model(tied=True))
    for index, loaded in enumerate(
        [menobit.load(output_directory), menobit.load(output_directory, instance)]
    ):
        directories = [tmp_path / f"{name}-{index}" for name in ("save", "packed", "float")]
        menobit.save(loaded, directories[0])
        loaded.save_pretrained(directories[1])
        menobit.dequantize(loaded).save_pretrained(directories[2])
        assert all(map(is_reparameterized, directories))


def create_multimodal_model(text_directory):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=AutoConfig.from_pretrained(text_directory).to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    return menobit.quantize(AutoModelForImageTextToText.from_config(config), method="nearest")


def test_import_guard_raises_until_menobit_is_imported(
    model, tiny_model, pipeline_output, tmp_path
):
    menobit.save(model, tmp_path / "save")
    model.save_pretrained(tmp_path / "save_pretrained", max_shard_size="30kB")
    pipeline_output.copy(tmp_path / "run")
    menobit.save(create_multimodal_model(tiny_model("gemma3")), tmp_path / "multimodal")
    code = """if True:
        import itertools, pathlib, sys, pytest
        from transformers import AutoModel, AutoModelForCausalLM
        from transformers import Gemma3ForCausalLM, LlamaForCausalLM
        directories = list(pathlib.Path(sys.argv[1]).iterdir())
        for directory, ignores_sizes in itertools.product(directories, [False, True]):
            own_class = Gemma3ForCausalLM if directory.name == "multimodal" else LlamaForCausalLM
            for loader in (AutoModel, AutoModelForCausalLM, own_class):
                with pytest.raises(ValueError, match="import menobit"):
                    loader.from_pretrained(directory, ignore_mismatched_sizes=ignores_sizes)
        import menobit
        for directory in directories:
            print(type(AutoModelForCausalLM.from_pretrained(directory).lm_head).__name__)
    """
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.stdout.split() == ["PackedLinear"] * 4, result.stderr

    menobit.dequantize(menobit.load(tmp_path / "multimodal")).save_pretrained(tmp_path / "float")
    config = AutoConfig.from_pretrained(tmp_path / "multimodal")
    del config.quantization_config
    config.save_pretrained(tmp_path / "reused")
    for name in ("float", "reused"):
        assert "menobit" not in (tmp_path / name / "config.json").read_text()


@pytest.mark.parametrize("version", [1, 2])
def test_save_adds_the_import_guard_to_an_older_checkpoint(model, output_directory, version):
    model.save_pretrained(output_directory)
    config = json.loads((output_directory / "config.json").read_text())
    older = copy.deepcopy(config)
    del older["transformers_weights"]
    older["quantization_config"]["version"] = version
    (output_directory / "config.json").write_text(json.dumps(older))
    loaded = AutoModelForCausalLM.from_pretrained(output_directory)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    menobit.save(loaded, output_directory)
    assert json.loads((output_directory / "config.json").read_text()) == config
