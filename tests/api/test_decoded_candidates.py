"""`compare` and `inspect` on other tools' directories, against whole models in transformers."""

import shutil
from functools import partial

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import compute_kl, edit_weights, load_original
from quantized_directories import save_with_bitsandbytes, store_as_fp8, store_packed_integers
from safetensors.torch import load_file
from tiny import CORPUS, edit_json
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit import MenobitError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BLOCK, TEXT = "model.layers.1", " ".join(CORPUS[0].split())
MLP_KEYS = [f"{BLOCK}.mlp.{name}_proj.weight" for name in ("gate", "up", "down")]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


@pytest.fixture
def assert_score_matches(tmp_path_factory):
    """Return a check that `compare` gives a directory the KL of the loaded `model`."""
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)

    def check_score(original, directory, model, tolerance=1e-3):
        [result] = menobit.compare(original, directory, text=path, answers=False)
        ids = AutoTokenizer.from_pretrained(original)(TEXT, return_tensors="pt").input_ids
        with torch.no_grad():
            logits = (each(ids).logits[:, :-1] for each in (load_original(original), model))
            assert result.kl == pytest.approx(compute_kl(*logits), rel=tolerance)
        assert result.bytes == (directory / "model.safetensors").stat().st_size

    return check_score


def assert_itemized(original, directory, format, is_scale):
    inspection, stored = menobit.inspect(directory), load_file(directory / "model.safetensors")
    assert inspection.parameters == menobit.inspect(original).parameters
    assert {t.format for t in inspection.tensors if "codes" in t.parts} == {format}
    assert inspection.parts["scales"] == sum(t.nbytes for k, t in stored.items() if is_scale(k))
    assert sum(t.bytes for t in inspection.tensors) == sum(t.nbytes for t in stored.values())


def load_with_weights(directory, weights):
    model = load_original(directory)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]},
        {"load_in_8bit": True, "llm_int8_threshold": 2.0},
        {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    ],
    ids=str,
)
def test_bitsandbytes_scores_as_it_runs(mutable_model, tmp_path, assert_score_matches, settings):
    with edit_weights(mutable_model) as weights:  # activation outliers, with the same output
        weights[f"{BLOCK}.post_attention_layernorm.weight"][:2] *= 8
        for key in MLP_KEYS[:2]:
            weights[key][:, :2] /= 8
    with torch.compiler.set_stance("force_eager"):
        save_with_bitsandbytes(mutable_model, directory := tmp_path / "candidate", **settings)
        model = AutoModelForCausalLM.from_pretrained(directory, device_map="cpu")
        for module in model.modules():  # or an AVX-512 kernel multiplies in bfloat16
            module.support_avx512bf16_for_cpu = False
        # A rounding error can change an int8 code, and every later one.
        assert_score_matches(
            mutable_model, directory, model, 0.03 if "load_in_8bit" in settings else 1e-3
        )
    format = settings.get("bnb_4bit_quant_type", "int8")
    assert_itemized(mutable_model, directory, format, lambda k: k.endswith(("absmax", "SCB")))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 3, "group_size": 32, "desc_act": True},
        {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
        AUTO_ROUND | {"packing_format": "auto_round", "bits": 2},
        AWQ,
    ],
    ids=str,
)
def test_packed_integers_score_with_their_own_norms(
    tiny_model, mutable_model, assert_score_matches, settings
):
    expected = store_packed_integers(mutable_model, settings, MLP_KEYS)
    with edit_weights(mutable_model) as weights:  # AWQ folds its scales into the norms
        key = f"{BLOCK}.post_attention_layernorm.weight"
        expected[key] = weights[key].mul_(torch.rand(64) / 2 ** (2 * settings["bits"]))
    assert_score_matches(tiny_model(), mutable_model, load_with_weights(tiny_model(), expected))
    format = f"int{settings['bits']}"
    assert_itemized(tiny_model(), mutable_model, format, lambda k: k.endswith(("scales", "qzeros")))


def test_awq_activation_scales_divide_the_activation(tmp_path, assert_score_matches):
    original, mlp = save_tiny_architecture(tmp_path / "a", "starcoder2"), "model.layers.0.mlp"
    directory = shutil.copytree(original, tmp_path / "b")
    expected = store_packed_integers(directory, AWQ, [f"{mlp}.c_proj.weight"])
    model = load_with_weights(original, expected)
    with edit_weights(directory) as weights:
        scales = 100 + 900 * torch.rand(model.config.intermediate_size)
        weights[f"{mlp}.act.scales"] = scales
    model.get_submodule(f"{mlp}.act").register_forward_hook(lambda _, __, output: output / scales)
    assert_score_matches(original, directory, model)
    assert_itemized(original, directory, "int4", lambda key: key.endswith(("scales", "qzeros")))


def round_to_fp8(get_scales, group_size, _, arguments):
    groups = arguments[0].unflatten(-1, (-1, group_size or arguments[0].shape[-1]))
    scales = get_scales(groups.abs().amax(-1, keepdim=True))
    return ((groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.parametrize(
    ("settings", "get_scales"),
    [
        ({"weight_block_size": [16, 32]}, lambda absmax: absmax / 448),
        ({"activation_scheme": "static"}, lambda _: 1.0),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2}, lambda m: m.clamp(max=2) / 448),
    ],
    ids=["blocks", "static", "fbgemm"],
)
def test_fp8_scores_with_quantized_inputs(
    tiny_model, mutable_model, assert_score_matches, settings, get_scales
):
    size = settings.get("weight_block_size", [0, 0])[1]

    def get_grid(rows, columns):
        return (rows // 16, columns // size) if size else (rows, 1)

    stored = store_as_fp8(mutable_model, {"quant_method": "fp8"} | settings, get_grid)
    with edit_weights(mutable_model) as weights:
        for key in stored:
            weights[f"{key}_scale_inv"].fill_(1 / 96)
    model = load_with_weights(tiny_model(), {k: v[0].float() / 96 for k, v in stored.items()})
    for key in stored:
        hook = partial(round_to_fp8, get_scales, size)
        model.get_submodule(key.removesuffix(".weight")).register_forward_pre_hook(hook)
    assert_score_matches(tiny_model(), mutable_model, model, 0.03)
    assert_itemized(tiny_model(), mutable_model, "fp8-e4m3", lambda key: "_scale" in key)


def test_fp8_experts_have_quantized_inputs(tmp_path):
    original = save_tiny_architecture(tmp_path / "a", "qwen3_moe")
    directory, kls = shutil.copytree(original, tmp_path / "b"), []
    store_as_fp8(directory, {"quant_method": "fp8", "activation_scheme": "static"}, lambda *_: ())
    for scale in (1.0, 1e4):  # the second rounds the inputs to zero
        with edit_weights(directory) as weights:
            weights |= {k: torch.tensor(scale) for k in weights if "experts" in k and "input" in k}
        kls.append(menobit.compare(original, directory, windows=1, context=32, answers=False)[0].kl)
    assert kls[0] != pytest.approx(kls[1], rel=0.01)


def test_mxfp4_experts_are_itemized(tmp_path):
    original = save_tiny_architecture(tmp_path / "a", "gpt_oss")
    with edit_weights(directory := shutil.copytree(original, tmp_path / "b")) as weights:
        for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(key).shape
            shape = experts, outputs, inputs // 32
            weights[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{key}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
    edit_json(directory / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_itemized(original, directory, "mxfp4", lambda key: key.endswith("_scales"))
    assert menobit.compare(original, directory, windows=1, context=32, answers=False)[0].kl > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AWQ | {"version": "gemv"}, "awq, gemv"),
        (AWQ | {"adapter": {"rank": 8}}, "runs with an adapter"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits=8"),
        (AUTO_ROUND | {"extra_config": ["a"]}, "config of .* cannot be used"),
    ],
    ids=str,
)
def test_unsupported_variants_are_refused(tiny_model, mutable_model, settings, message):
    store_packed_integers(mutable_model, settings, MLP_KEYS)
    with pytest.raises(MenobitError, match=message):
        menobit.compare(tiny_model(), mutable_model)


def test_incomplete_directories_are_refused(tiny_model, mutable_model):
    edit_json(mutable_model / "config.json", quantization_config=AWQ)
    with pytest.raises(MenobitError, match="no tensor is a qweight"):
        menobit.inspect(mutable_model)
    store_as_fp8(
        mutable_model, {"quant_method": "fp8", "activation_scheme": "static"}, lambda *_: ()
    )
    with edit_weights(mutable_model) as weights:
        del weights[f"{BLOCK}.mlp.up_proj.input_scale"]
    with pytest.raises(MenobitError, match=r"no positive .*up_proj\.input_scale"):
        menobit.compare(tiny_model(), mutable_model)
