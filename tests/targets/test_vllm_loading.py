"""Directories for vLLM, loaded into vLLM's own model classes."""

import json
import shutil

import pytest
from jobs import edit_weights, shrink_plan
from tiny import edit_json
from tiny_tasks import plan_briefly, save_audio, save_task_model
from vllm_loading import VllmLoader
from vllm_round_trip import (
    check_schemes,
    choose_formats,
    save_original,
    save_untied_original,
    write_formats,
    write_scheme,
)

import menobit
from menobit.models.loading.reader import PretrainedModelReader
from menobit.targets.settings import Settings
from menobit.targets.vllm.target import VllmTarget

ATTENTION = "model.layers.0.self_attn"
# The class that vLLM selects, and what distinguishes the architecture.
MODEL_CLASSES = {
    "beam": "BeamForCausalLM",  # fuses an output gate with query, key and value
    "bloom": "BloomForCausalLM",  # reorders the rows of query_key_value
    "deepseek_v3": "DeepseekV3ForCausalLM",  # latent attention and shared experts
    "falcon_h1": "FalconH1ForCausalLM",  # looks schemes up under other names than its modules'
    "gemma3": "Gemma3ForConditionalGeneration",  # a SigLIP tower
    "gemma3n_text": "Gemma3nForCausalLM",  # renames its float layers
    "helium": "TransformersForCausalLM",  # not in vLLM's registry
    "lfm2_vl": "Lfm2VLForConditionalGeneration",  # convolutions and a SigLIP 2 tower
    "llava": "LlavaForConditionalGeneration",  # a CLIP tower
    "minicpmv4_6": "MiniCPMV4_6ForConditionalGeneration",  # renames its tower
    "mixtral": "MixtralForCausalLM",  # experts, whose keys transformers renames
    "qwen2_moe": "TransformersMoEForCausalLM",  # experts in the Transformers backend
}


@pytest.fixture(scope="module")
def loader():
    with VllmLoader() as loader:
        yield loader


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "architecture",  # each looks schemes up under other names than its modules'
    ["RobertaForSequenceClassification", "ModernBertModel", "WhisperForConditionalGeneration"],
)
def test_task_model_loads_completely(loader, tmp_path, architecture):
    original = save_task_model(tmp_path / "original", architecture)
    data = save_audio(tmp_path / "audio") if "Whisper" in architecture else None
    overrides = {"*.0.*": "int4-g32"} | ({"*.decoder.layers.*": "int8-g32"} if data else {})
    options = {"runtime": "vllm", "format": "int8-g32", "overrides": overrides}
    result = menobit.run(
        plan_briefly(original, tmp_path / "output", 2, calibration=data, **options)
    )
    assert {"int4-g32", "int8-g32"} <= {*result.formats.values()}
    assert loader.check_directory(result.path).problems == {}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model_type", MODEL_CLASSES)
def test_architecture_loads_completely(loader, tmp_path, model_type):
    source = PretrainedModelReader(save_original(tmp_path / "original", model_type))
    reports = check_schemes(loader, source, tmp_path, ("bf16", "mixed", "fp8"))
    assert {scheme: report.problems for scheme, report in reports.items()} == {
        "bf16": {}, "mixed": {}, "fp8": {},
    }  # fmt: skip
    assert reports["mixed"].model_class == MODEL_CLASSES[model_type]


@pytest.mark.parametrize(
    "options",
    [{"bits": 7.5}, {"format": "fp8", "activations": "fp8-static", "kv_cache": "fp8"}],
    ids=str,
)
def test_calibrated_output_loads_completely(loader, tiny_model, output_directory, options):
    plan = menobit.plan(tiny_model(), output_directory, runtime="vllm", effort="fast", **options)
    menobit.run(shrink_plan(plan))
    assert loader.check_directory(output_directory, reference=tiny_model()).problems == {}


@pytest.mark.parametrize(
    ("model_type", "widths"),  # of each block's attention and MLP
    [("llama", [(2, 3), (5, 6), (7, 2)]), ("mixtral", [(3, 5), (6, 3), (8, 7)])],
)
def test_every_width_loads_on_each_rank(loader, tmp_path, model_type, widths):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    sizes |= {"num_hidden_layers": 3, "intermediate_size": 64, "tie_word_embeddings": False}
    source = PretrainedModelReader(save_original(tmp_path / "original", model_type, **sizes))
    write_scheme(source, reference := tmp_path / "reference", "bf16")
    target = VllmTarget(source, Settings(tensor_parallel=2))
    formats = choose_formats(target, "int3-g32")
    for name in filter(lambda name: formats[name].codebook, formats):
        attention_bits, mlp_bits = widths[int(name.split(".")[2])]
        granularity = "row" if "o_proj" in name else "g32"
        attention, mlp = f"int{attention_bits}-{granularity}-asym", f"int{mlp_bits}-g32"
        formats[name] = target.parse_format(attention if "self_attn" in name else mlp)
    formats[source.head] = target.parse_format("int5-g32")
    assert not any(map(target.get_incompatibility, formats, formats.values(), strict=True))
    write_formats(target, output := tmp_path / "output", formats)
    for shard in ((0, 1), (0, 2), (1, 2)):
        assert loader.check_directory(output, reference, shard).problems == {}


@pytest.mark.parametrize(
    ("model_type", "format"),  # Mistral's class matches its embedding by class name
    [("llama", "int8-row"), ("mistral", "int2-g32"), ("qwen3", "int4-g32")],
)
def test_packed_embedding_loads_on_each_rank(loader, tmp_path, model_type, format):
    source = PretrainedModelReader(save_untied_original(tmp_path / "original", model_type))
    write_scheme(source, reference := tmp_path / "reference", "bf16")
    target = VllmTarget(source, Settings(tensor_parallel=2))
    formats = choose_formats(target, "int8-g32", [(source.embedding, format)])
    write_formats(target, output := tmp_path / "output", formats)
    for shard in ((0, 1), (1, 2)):
        report = loader.check_directory(output, reference, shard)
        assert report.problems == {} and "EmbeddingWNA16Int" in report.scheme_classes


def test_head_that_vllm_reads_only_as_floats_is_not_packed(loader, tmp_path):
    source = PretrainedModelReader(
        save_untied_original(tmp_path / "original", "modernbert-decoder")
    )
    target = VllmTarget(source)
    formats = choose_formats(target, "int8-g32", [(source.head, "int8-g32")])
    assert formats[source.head].codebook is None
    write_formats(target, output := tmp_path / "output", formats)
    assert loader.check_directory(output).problems == {}


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])  # the latter has a nested config
def test_head_that_menobit_unties_is_loaded(loader, tmp_path, model_type):
    original = save_original(tmp_path / "original", model_type, tie_word_embeddings=True)
    reports = check_schemes(
        loader, PretrainedModelReader(original), tmp_path, ("bf16", "embedding")
    )
    assert "lm_head" in str(menobit.inspect(tmp_path / "embedding").tensors)
    report = reports["embedding"]
    assert report.problems == {} and "EmbeddingWNA16Int" in report.scheme_classes


@pytest.mark.parametrize(
    ("model_type", "is_tied", "expected"),
    [("lfm2", False, "dropped"), ("minimax_m2", True, "unloaded")],
)
def test_head_that_vllm_would_not_load_is_refused(loader, tmp_path, model_type, is_tied, expected):
    original = save_original(tmp_path / "original", model_type, tie_word_embeddings=is_tied)
    assert loader.check_directory(original).problems == {expected: ["lm_head.weight"]}
    with pytest.raises(menobit.MenobitError, match=" tied head" if is_tied else "untied head"):
        VllmTarget(PretrainedModelReader(original))


def test_zero_points_that_split_within_a_word_are_refused(loader, tmp_path):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    source = PretrainedModelReader(save_original(tmp_path / "original", "llama", **sizes))
    name, sharded = f"{ATTENTION}.k_proj.weight", VllmTarget(source, Settings(tensor_parallel=2))
    assert "32 + 16 + 16 rows" in sharded.get_incompatibility(
        name, sharded.parse_format("int3-asym")
    )
    assert sharded.get_incompatibility(name, sharded.parse_format("int6-asym")) is None
    target = VllmTarget(source)
    write_formats(target, output := tmp_path / "output", choose_formats(target, "int3-g32-asym"))
    assert loader.check_directory(output, source.directory).problems == {}
    assert loader.check_directory(output, source.directory, (1, 2)).problems


@pytest.mark.parametrize(
    ("activations", "format", "expected"),
    [
        ("int8", "int4-g64", {"WNA8Int", "W8A8Int8MoEMethod"}),
        ("fp8", "int4-g128", {"W4A8Fp8", "W4A8Fp8MoEMethod"}),
    ],
)
def test_w4a8_loads_into_its_scheme(loader, tmp_path, activations, format, expected):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    source = PretrainedModelReader(save_original(tmp_path / "original", "mixtral", **sizes))
    target = VllmTarget(source, Settings(activations=activations))
    write_formats(target, output := tmp_path / "output", choose_formats(target, format))
    report = loader.check_directory(output, source.directory)
    assert report.problems == {} and report.scheme_classes - {"KVCacheMethod"} == expected


def test_loader_detects_each_kind_of_fault(loader, tmp_path):
    source = PretrainedModelReader(save_original(tmp_path / "original", "qwen3"))
    write_scheme(source, intact := tmp_path / "intact", "fp8")
    fused, scale = f"{ATTENTION}.qkv_proj.weight", f"{ATTENTION}.k_proj.weight_scale"

    def copy_directory(name):
        return shutil.copytree(intact, tmp_path / name)

    with edit_weights(missing := copy_directory("missing")) as weights:
        del weights[scale]  # only some rows of the fused layer's scales
    assert loader.check_directory(missing).problems == {"unloaded": [f"{fused}_scale"]}

    with edit_weights(reordered := copy_directory("reordered")) as weights:
        weights[f"{ATTENTION}.q_proj.weight"] = weights[f"{ATTENTION}.q_proj.weight"].roll(1, 0)
    assert loader.check_directory(reordered, source.directory).problems == {"misplaced": [fused]}

    with edit_weights(extra := copy_directory("extra")) as weights:
        weights[skipped := f"{ATTENTION}.rotary_emb.inv_freq"] = weights[scale].clone()
    assert loader.check_directory(extra).problems == {"dropped": [skipped]}

    ignored = copy_directory("ignored")
    config = json.loads((ignored / "config.json").read_text())["quantization_config"]
    config["ignore"].append(f"{ATTENTION}.o_proj")
    edit_json(ignored / "config.json", quantization_config=config)
    assert "o_proj.weight_scale" in loader.check_directory(ignored).error
    with edit_weights(ignored) as weights:
        del weights[f"{ATTENTION}.o_proj.weight_scale"]
    assert loader.check_directory(ignored).problems == {
        "unquantized": [f"{ATTENTION}.o_proj.weight"]
    }
