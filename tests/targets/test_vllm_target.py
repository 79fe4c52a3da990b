"""compressed-tensors directories: every scheme in the stock loader, and vLLM's rules."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from jobs import compute_kl, edit_weights, load_original, run_quantization, truncate_dataset
from safetensors.torch import load_file
from tiny import edit_json

import menobit
from menobit import MenobitError
from menobit.calibration.blockwise.store import ParameterStore
from menobit.targets.base import Output
from menobit.targets.vllm import packing

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
# With the name that compressed-tensors has for the scheme, if it has one.
SCHEMES = [
    ("W4A16", {"format": "int4-g128"}),
    ("W4A16_ASYM", {"format": "int4-g128-asym"}),
    ("W8A16", {"format": "int8"}),
    (None, {"format": "int8-row-asym", "kv_cache": "fp8"}),
    (None, {"format": "int4-row"}),
    (None, {"format": "fp8-e4m3-row"}),
    (None, {"format": "fp8-e4m3-b128"}),
    ("W8A8", {"format": "int8", "activations": "int8"}),
    (None, {"format": "int8", "activations": "int8-static", "reparameterize": True}),
    ("FP8_DYNAMIC", {"format": "fp8-e4m3-row", "activations": "fp8"}),
    (None, {"format": "fp8", "activations": "fp8-static"}),
    ("FP8_BLOCK", {"format": "fp8-e4m3-b128", "activations": "fp8"}),
    ("NVFP4A16", {"format": "nvfp4"}),
    ("NVFP4", {"format": "nvfp4", "activations": "nvfp4"}),
    ("MXFP4A16", {"format": "mxfp4"}),
    ("MXFP4", {"format": "mxfp4", "activations": "mxfp4"}),
    (None, {"bits": 8.5}),
    (None, {"format": "int7-g32-asym", "activations": "int8"}),
    ("W4AFP8", {"format": "int4", "activations": "fp8"}),
    (None, {"bits": 11, "activations": "nvfp4"}),
]


def create_plan(model, output, **options):
    return truncate_dataset(menobit.plan(model, output, runtime="vllm", effort="fast", **options))


def get_format_names(choices):
    return {name: [format.name for format in formats] for name, formats in choices.items()}


def read_quantization_config(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def wide_model(tiny_model):
    return tiny_model(width=128, layers=1, num_key_value_heads=8, attention_bias=True)


@pytest.fixture(scope="module")
def scheme_runs(wide_model, tmp_path_factory):
    """For each scheme: the result, the values that the run computed, and the stock logits."""
    directory, runs = tmp_path_factory.mktemp("schemes"), []
    save_tensors, save_layers = ParameterStore.save_tensors, ParameterStore.save_layers
    for index, (_, options) in enumerate(SCHEMES):
        plan, computed = create_plan(wide_model, directory / str(index), **options), {}

        def record_tensors(store, tensors, computed=computed):
            save_tensors(store, tensors)
            computed |= {name: values.clone() for name, values in tensors.items()}

        def record_layers(store, *arguments, computed=computed):
            weights = save_layers(store, *arguments)
            computed |= {name: values.clone() for name, values in weights.items()}
            return weights

        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(ParameterStore, "save_tensors", record_tensors)
            patched.setattr(ParameterStore, "save_layers", record_layers)
            runs.append((menobit.run(plan), computed))
    ids = torch.tensor(plan.dataset.held_out["prose"])
    torch.save(ids, directory / "ids.pt")
    script, directories = Path(__file__).with_name("stock_logits.py"), [run.path for run, _ in runs]
    subprocess.run([sys.executable, script, directory / "ids.pt", *directories], check=True)
    return ids, [(*run, torch.load(run[0].path.with_suffix(".pt"))) for run in runs]


@pytest.mark.parametrize("index", range(len(SCHEMES)), ids=[str(o) for _, o in SCHEMES])
def test_stock_transformers_reproduces_logits_and_kl(wide_model, scheme_runs, index):
    ids, (preset, options) = scheme_runs[0], SCHEMES[index]
    result, computed, stock = scheme_runs[1][index]
    model = load_original(wide_model)
    original = model(ids).logits
    model.load_state_dict(computed)
    torch.testing.assert_close(stock["weights only"], model(ids).logits, atol=1e-4, rtol=0)
    assert result.score.kl == pytest.approx(compute_kl(original, stock["full"]), rel=0.03)
    quantizes_activations = bool(options.keys() & {"activations", "kv_cache"})
    assert (
        result.score.kl > 1.1 * compute_kl(original, stock["weights only"])
    ) == quantizes_activations
    assert result.score.kl < (0.25 if re.search("4\\b|bits", str(options)) else 0.02)
    if preset:
        [actual_scheme] = QuantizationConfig(
            **read_quantization_config(result.path)
        ).config_groups.values()
        preset_scheme = preset_name_to_scheme(preset, ["Linear"])
        for part in ("weights", "input_activations"):
            actual, expected = (getattr(scheme, part) for scheme in (actual_scheme, preset_scheme))
            unread = {"observer", "zp_dtype"}
            assert (actual and actual.model_dump(exclude=unread)) == (
                expected and expected.model_dump(exclude=unread)
            )


def test_float_tensors_are_exact_in_model_dtype(scheme_runs):
    for result, computed, _ in scheme_runs[1]:
        for key, values in load_file(result.path / "model.safetensors").items():
            if values.is_floating_point() and values.itemsize > 1 and "global" not in key:
                assert values.dtype == torch.bfloat16
                assert key not in computed or torch.equal(values.float(), computed[key])


def test_fp8_blocks_requantize_exactly_to_power_of_two_scales(wide_model, output_directory):
    menobit.run(
        create_plan(wide_model, output_directory, format="fp8-e4m3-b128", activations="fp8")
    )
    stored, key = load_file(output_directory / "model.safetensors"), f"{MLP}.up_proj.weight"
    codes = stored[key].float().view(-1, 128 * 128)
    blocks = codes * stored[f"{key}_scale"].float()
    scales = (blocks.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()  # as for DeepGEMM
    assert torch.equal((blocks / scales).to(torch.float8_e4m3fn).float() * scales, blocks)


def test_nvfp4_scales_are_unsigned_for_pruned_groups(mutable_model, output_directory):
    with edit_weights(mutable_model) as weights:
        weights[f"{MLP}.down_proj.weight"][:, :16] = 0
    menobit.run(create_plan(mutable_model, output_directory, format="nvfp4"))
    scales = load_file(output_directory / "model.safetensors")[
        f"{MLP}.down_proj.weight_scale"
    ].float()
    assert not scales[:, 0].any() and not scales.signbit().any()


def test_fused_matrices_share_their_global_scales(mutable_model, output_directory):
    with edit_weights(mutable_model) as weights:
        weights[f"{ATTENTION}.k_proj.weight"] *= 0.1
        weights[f"{MLP}.up_proj.weight"] *= 0.1
    menobit.run(create_plan(mutable_model, output_directory, format="nvfp4", activations="nvfp4"))
    stored = load_file(output_directory / "model.safetensors")
    for module, parts in ((ATTENTION, "qkv"), (MLP, ("gate", "up"))):
        for scale in ("weight_global_scale", "input_global_scale"):
            assert len({float(stored[f"{module}.{part}_proj.{scale}"]) for part in parts}) == 1


def test_budget_is_met_and_fused_matrices_share_format(mutable_model, output_directory):
    with edit_weights(mutable_model) as weights:  # so that their sensitivities differ
        weights[f"{ATTENTION}.q_proj.weight"] *= 0.01
        weights[f"{MLP}.gate_proj.weight"] *= 0.01
    smallest = create_plan(mutable_model, output_directory).smallest_bytes
    with pytest.raises(MenobitError, match="too small"):
        create_plan(mutable_model, output_directory, size=smallest - 1)
    for size in (smallest, smallest + 25_000):
        result = menobit.run(
            create_plan(mutable_model, output_directory, size=size, overwrite=True)
        )
        on_disk = sum(path.stat().st_size for path in output_directory.glob("*.safetensors"))
        assert max(smallest, 0.98 * size) <= result.bytes == on_disk <= size
        for module, parts in ((ATTENTION, "qkv"), (MLP, ("gate", "up"))):
            assert len({result.formats[f"{module}.{part}_proj.weight"] for part in parts}) == 1
    assert len(set(result.formats.values())) > 2
    assert result.formats["model.embed_tokens.weight"] == "bf16"


def test_override_applies_to_fused_group_and_is_reported(tiny_model, output_directory):
    plan = create_plan(
        tiny_model(), output_directory, format="int4-g32", overrides={"v_proj": "int8-g32"}
    )
    choices = get_format_names(plan.candidate_formats)
    assert [choices[f"{ATTENTION}.{part}_proj.weight"] for part in "qkvo"] == [
        *[["int8-g32"]] * 3,
        ["int4-g32"],
    ]
    assert {s.matrix.split(".")[-2] for s in plan.substitutions} == {"q_proj", "k_proj"}
    choices = get_format_names(
        create_plan(tiny_model(), output_directory, overrides={"up_proj": "bf16"}).candidate_formats
    )
    assert choices[f"{MLP}.gate_proj.weight"] == ["bf16"]


def test_candidate_formats_are_fast_and_divide_each_shard(tiny_model, output_directory):
    def list_offered(name, **options):
        return get_format_names(
            create_plan(tiny_model(), output_directory, **options).candidate_formats
        )[f"{name}.weight"]

    assert {"int4-g128", "int4-g32-asym", "int8-g128"} <= set(list_offered(f"{MLP}.down_proj"))
    assert not [name for name in list_offered(f"{MLP}.down_proj") if "fp" in name]
    marlin = list_offered(f"{MLP}.down_proj", kernels="marlin")
    assert not [name for name in marlin if re.match("int8.*asym|int[23567]", name)]
    halved = list_offered(f"{MLP}.down_proj", tensor_parallel=2)
    assert "int4-g64" in halved and "int4-g128" not in halved
    assert list_offered(f"{ATTENTION}.o_proj", tensor_parallel=8) == ["bf16"]
    assert not [name for name in list_offered("lm_head") if "asym" in name]
    w8a8 = list_offered(f"{MLP}.up_proj", activations="int8", kernels="marlin")
    assert w8a8 == ["int8-row", "bf16"]


def test_only_last_fused_part_may_have_partial_block(tiny_model, output_directory):
    plan = create_plan(
        tiny_model(width=128), output_directory, format="fp8-e4m3-b128", activations="fp8"
    )
    choices = get_format_names(plan.candidate_formats)
    assert choices[f"{ATTENTION}.q_proj.weight"] == ["fp8-e4m3-row"]
    assert choices[f"{MLP}.up_proj.weight"] == ["fp8-e4m3-b128"]
    assert "128 + 32 + 32 rows" in plan.substitutions[0].reason


def test_kv_cache_scales_cover_calibrated_range(tiny_model, output_directory):
    plan = create_plan(tiny_model(), output_directory, format="bf16", kv_cache="fp8")
    assert menobit.run(plan).usage.endswith("--kv-cache-dtype fp8")
    stored = load_file(output_directory / "model.safetensors")
    ids = torch.tensor(plan.dataset.sequences)
    for index, layer in enumerate(load_original(tiny_model())(ids).past_key_values.layers):
        for kind, states in (("k", layer.keys), ("v", layer.values)):
            max_value = 448 * stored[f"model.layers.{index}.self_attn.{kind}_scale"].float()
            assert max_value / states.abs().max() == pytest.approx(2, rel=0.1)


def test_smoothing_removes_activation_outliers(mutable_model, output_directory):
    with edit_weights(mutable_model) as weights:
        for name in [name for name in weights if name.endswith("layernorm.weight")]:
            weights[name][:2] *= 60
        for name in [name for name in weights if re.search("(q|k|v|gate|up)_proj", name)]:
            weights[name][:, :2] /= 60
    options = {"format": "int8", "activations": "int8", "overwrite": True}
    smoothed = menobit.run(
        create_plan(mutable_model, output_directory, reparameterize=True, **options)
    )
    assert smoothed.score.kl < 0.002
    drop_in = menobit.run(create_plan(mutable_model, output_directory, **options))
    assert any("--reparameterize" in note for note in drop_in.notes)
    norm = "model.layers.0.input_layernorm.weight"
    original, stored = (
        load_file(path / "model.safetensors")[norm] for path in (mutable_model, output_directory)
    )
    assert torch.equal(stored, original.bfloat16())


# At eight bits there is little to correct: that case only guards against harm.
@pytest.mark.parametrize(
    ("scheme", "max_ratio"), [(("int8", "int8-static"), 1.1), (("nvfp4",) * 2, 1)]
)
def test_upstream_correction_supports_quantized_activations(
    tiny_model, output_directory, scheme, max_ratio
):
    options = {"format": scheme[0], "activations": scheme[1], "overwrite": True}
    plan = create_plan(
        tiny_model(), output_directory, reparameterize=scheme[1] == "int8-static", **options
    )
    corrected = replace(plan, config=replace(plan.config, correct_upstream_error=True))
    assert menobit.run(corrected).score.kl < max_ratio * menobit.run(plan).score.kl


def test_float16_model_stays_float16(mutable_model, output_directory):
    edit_json(mutable_model / "config.json", dtype="float16")
    result = menobit.run(create_plan(mutable_model, output_directory, format="int4-g32"))
    stored = load_file(output_directory / "model.safetensors")
    assert {v.dtype for v in stored.values() if v.is_floating_point()} == {torch.float16}
    assert result.formats["lm_head.weight"] == "f16"


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_family_without_float16_support_uses_bfloat16(tiny_model, output_directory, family):
    plan = create_plan(tiny_model(family, dtype="float16"), output_directory, format="int4-g32")
    assert plan.source.config.dtype == torch.float16
    assert plan.candidate_formats[plan.source.embedding][0].name == "bf16"
    assert plan.candidate_formats[f"{MLP}.up_proj.weight"][0].dtype == torch.bfloat16


def test_plan_rejects_untied_gemma2_head(tiny_model, output_directory):
    with pytest.raises(MenobitError, match="untied head"):
        create_plan(tiny_model("gemma2", tied=False), output_directory)


@pytest.mark.parametrize("name", ["-h", "it's $(mine); `x`", "~x"])
def test_usage_quotes_directory_for_shell(tiny_model, output_directory, name):
    line = create_plan(tiny_model(), output_directory).target.get_usage(Output(Path(name), []))
    script = f'vllm() {{ printf %s "$2"; }}; {line}'
    actual = subprocess.check_output(["sh", "-c", script], text=True)
    assert Path(actual) == Path(name) and not actual.startswith("-")


def test_default_budget_falls_back_to_smallest_size(tiny_model, output_directory):
    plan = create_plan(tiny_model(), output_directory, activations="fp8")
    assert plan.budget == plan.smallest_bytes and plan.goal.endswith("the smallest possible")


def test_output_failing_verification_is_not_committed(tiny_model, output_directory, monkeypatch):
    pack = packing.pack_to_int32
    monkeypatch.setattr(packing, "pack_to_int32", lambda *arguments: pack(*arguments) ^ 1)
    with pytest.raises(MenobitError, match="disagrees with what was computed"):
        menobit.run(create_plan(tiny_model(), output_directory, format="int4-g32"))
    assert not list(output_directory.parent.iterdir())


def test_recipe_replays_runtime_and_settings(tiny_model, output_directory):
    options = {"activations": "FP8", "kv_cache": "fp8", "tensor_parallel": 2}
    first = run_quantization(tiny_model(), output_directory, runtime="vllm", bits=14, **options)
    # The model card contains the directory's name.
    replay_directory = output_directory.parent.parent / "again" / output_directory.name
    replay_directory.parent.mkdir()
    replayed = menobit.run(menobit.plan(tiny_model(), replay_directory, recipe=first.recipe_path))
    for name in ("model.safetensors", "config.json", "recipe.json"):
        assert (replayed.path / name).read_bytes() == (output_directory / name).read_bytes()
    plan = menobit.plan(
        tiny_model(), output_directory.with_name("c"), recipe=first.recipe_path, kv_cache="none"
    )
    assert (plan.recipe.activations, plan.recipe.kv_cache) == ("fp8", "")
    recipe = json.loads(first.recipe_path.read_text())
    assert (recipe["version"], recipe["runtime"]) == (5, "vllm")
    edit_json(first.recipe_path, runtime="vLLM")
    assert menobit.plan(
        tiny_model(), output_directory.with_name("c"), recipe=first.recipe_path
    ).recipe == (replace(plan.recipe, kv_cache="fp8"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "q4_k"}, "vLLM has no format 'q4_k'"),
        ({"format": "int3-g16"}, r"no format .*int\{2..8\}-g64"),
        ({"format": "int3-g64", "kernels": "marlin"}, "--kernels marlin excludes 'int3-g64'"),
        ({"format": "int8", "kernels": "portable"}, "--kernels portable excludes 'int8'"),
        ({"activations": "nvfp4", "kernels": "portable"}, "excludes --activations nvfp4"),
        ({"kernels": "machete"}, "must be all, marlin or portable"),
        ({"format": "int4-g64", "activations": "fp8"}, "for --activations fp8"),
        ({"activations": "int4"}, "no activations"),
        ({"activations": "int8-static"}, "Add --reparameterize"),
        ({"kv_cache": "int8"}, "only --kv-cache fp8"),
        ({"tensor_parallel": 3}, "cannot split 8 heads"),
        ({"tensor_parallel": 0}, "positive integer"),
    ],
)
def test_plan_rejects_unsupported_options(tiny_model, output_directory, options, message):
    with pytest.raises(MenobitError, match=message):
        create_plan(tiny_model(), output_directory, **options)
