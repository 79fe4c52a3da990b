"""Embedders, scorers and classifiers, checked in the libraries that run their outputs."""

import json
import shutil
from functools import cache

import pytest
import torch
from jobs import edit_weights
from tiny_tasks import (
    TEXTS,
    compute_llama_cpp_outputs,
    compute_original_outputs,
    compute_relative_error,
    plan_briefly,
    save_audio,
    save_images,
    save_task_model,
)
from torch.nn.functional import normalize
from transformers import AutoModel
lazy from sentence_transformers import CrossEncoder

import menobit
from menobit.cli.main import main

CLASSIFIER = "BertForSequenceClassification"


@pytest.fixture(scope="module")
def task_model(tmp_path_factory):
    @cache
    def get_directory(architecture, **options):
        return save_task_model(tmp_path_factory.mktemp("task") / "model", architecture, **options)

    return get_directory


@pytest.mark.parametrize("runtime", ["torch", "vllm"])
def test_embedder_loads_in_sentence_transformers(task_model, output_directory, runtime):
    original = task_model("BertModel", pooling="cls", dense_sizes=(32,))
    options = {"runtime": runtime, "format": "int8-g32"}
    result = menobit.run(plan_briefly(original, output_directory, **options))
    actual, expected = map(compute_original_outputs, (output_directory, original))
    assert actual.shape == (len(TEXTS), 32)
    assert compute_relative_error(actual, expected) < 0.1
    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (output_directory / name).read_bytes() == (original / name).read_bytes()
    sizes = [path.stat().st_size for path in output_directory.rglob("*.safetensors")]
    assert result.bytes == sum(sizes) == menobit.inspect(output_directory).bytes


# Groups of 128 fit only some of the layers, whose rows have 64 or 128 weights.
@pytest.mark.parametrize("options", [{"bits": 14}, {"format": "int4-g128"}], ids=str)
def test_embedder_for_vllm_loads_in_sentence_transformers_as_scored(
    task_model, output_directory, options
):
    original = task_model("BertModel", pooling="mean", intermediate_size=128)
    result = menobit.run(plan_briefly(original, output_directory, 2, runtime="vllm", **options))
    assert len({*result.formats.values()} - {"f16"}) == 1
    [comparison] = menobit.compare(original, output_directory, text=TEXTS)
    actual, expected = map(compute_original_outputs, (output_directory, original))
    cosine = float(torch.cosine_similarity(actual, expected).mean())
    assert 1 - comparison.cosine == pytest.approx(1 - cosine, rel=0.05, abs=2e-6)


def test_reranker_for_vllm_runs_in_cross_encoder(task_model, output_directory):
    original = task_model("XLMRobertaForSequenceClassification", num_labels=1)
    menobit.run(plan_briefly(original, output_directory, 2, runtime="vllm", format="int8-g32"))
    pairs = [*zip(TEXTS, reversed(TEXTS), strict=True)]
    actual, expected = (
        CrossEncoder(str(path), device="cpu").predict(pairs, convert_to_tensor=True).float()
        for path in (output_directory, original)
    )
    assert compute_relative_error(actual, expected) < 0.1


def test_embedder_for_vllm_in_two_formats_warns_and_loads_in_transformers(
    task_model, output_directory
):
    original = task_model("BertModel", pooling="cls", dense_sizes=(32,))
    options = {"runtime": "vllm", "format": "int8-row-asym", "overrides": {"*.0.*": "int8-g32"}}
    result = menobit.run(plan_briefly(original, output_directory, 2, **options))
    assert any("sentence-transformers raises an error" in note for note in result.notes)
    with pytest.raises(AttributeError):  # instead of decoding without the zero points
        compute_original_outputs(output_directory)
    actual, expected = (
        AutoModel.from_pretrained(path, dtype=torch.float32)(torch.arange(5, 20)[None])[0]
        for path in (output_directory, original)
    )
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_compare_reports_cosine_of_sentence_transformers(task_model, output_directory):
    original = task_model("BertModel", pooling="cls", dense_sizes=(32,))
    result = menobit.run(plan_briefly(original, output_directory, size="80kB"))
    assert 0.95 * 80_000 < result.bytes <= 80_000
    [comparison] = menobit.compare(original, output_directory, text=TEXTS)
    actual, expected = map(compute_original_outputs, (output_directory, original))
    cosine = float(torch.cosine_similarity(actual, expected).mean())
    assert 1 - comparison.cosine == pytest.approx(1 - cosine, rel=0.02)
    assert (comparison.task, comparison.tokens, comparison.perplexity) == ("embedding", 5, None)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("BertModel", {"pooling": "mean"}),
        ("Qwen3Model", {"pooling": "lasttoken"}),  # which is the token that its tokenizer appends
        (CLASSIFIER, {"num_labels": 3}),  # whose pooler the converter would drop
    ],
)
def test_gguf_pools_as_original(task_model, output, architecture, options):
    original = task_model(architecture, **options)
    menobit.run(plan_briefly(original, output, format="f16"))
    expected = compute_original_outputs(original)
    actual = compute_llama_cpp_outputs(output, expected.shape[1])
    actual = normalize(actual) if "pooling" in options else actual
    assert compute_relative_error(actual, expected) < 0.03
    assert menobit.compare(original, output, text=TEXTS)[0].kl < 1e-5
    if architecture == "BertModel":
        with pytest.raises(menobit.MenobitError, match="its pooling_type is 1, not 2"):
            menobit.compare(task_model(architecture, pooling="cls"), output)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        (CLASSIFIER, {"num_labels": 1}, "first segment's embedding"),
        ("BertModel", {"pooling": "cls", "dense_sizes": (32,)}, "omit the Dense"),
        ("Qwen3ForSequenceClassification", {"num_labels": 1}, "not known to run"),
    ],
)
def test_gguf_refuses_what_llama_cpp_computes_otherwise(
    task_model, output, architecture, options, message
):
    with pytest.raises(menobit.MenobitError, match=message):
        menobit.plan(task_model(architecture, **options), output)


def test_reward_model_scores_chats(task_model, output_directory):
    original = task_model("Qwen3ForSequenceClassification", num_labels=1)
    plan = plan_briefly(original, output_directory, format="int8-g32", runtime="vllm")
    assert plan.source.tokenizer.decode(plan.dataset.samples[0]["input_ids"][0]).startswith(
        "<|turn|>user"
    )
    result = menobit.run(plan)
    actual, expected = map(compute_original_outputs, (output_directory, original))
    assert compute_relative_error(actual, expected) < 0.1
    assert 0 < result.score.score_error < 0.1


def test_command_reports_classifier_kl(task_model, output_directory, tmp_path, capsys):
    original = task_model(CLASSIFIER, num_labels=3)
    options = ["--effort", "fast", "--format", "int4-g32", "-o", str(output_directory)]
    assert main(["quantize", str(original), *options]) == 0
    assert "Same class" in capsys.readouterr().out
    assert "class probabilities" in output_directory.with_suffix(".report.html").read_text()
    (text := tmp_path / "text.json").write_text(json.dumps(TEXTS))
    options = ["--text", str(text), "--json", "--html", str(tmp_path / "page.html")]
    assert main(["compare", str(original), str(output_directory), *options]) == 0
    [record] = json.loads(capsys.readouterr().out)
    p, q = (compute_original_outputs(path).log_softmax(-1) for path in (original, output_directory))
    assert record["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.02)


@pytest.mark.parametrize(
    ("architecture", "save_data"),
    [
        ("ViTForImageClassification", save_images),
        ("ResNetForImageClassification", save_images),
        ("WhisperForConditionalGeneration", save_audio),
    ],
)
def test_media_model_calibrates_on_directory(
    task_model, output_directory, tmp_path, architecture, save_data
):
    original, data = task_model(architecture), save_data(tmp_path / "private")
    with pytest.raises(menobit.MenobitError, match="needs --calibration with a directory"):
        menobit.plan(original, output_directory)
    result = menobit.run(plan_briefly(original, output_directory, format="int8", calibration=data))
    assert 0 < result.score.kl < 1e-3
    assert type(menobit.load(output_directory)).__name__ == architecture
    name = "preprocessor_config.json"
    assert (output_directory / name).read_bytes() == (original / name).read_bytes()
    assert not any(b"private" in path.read_bytes() for path in output_directory.iterdir())


def test_embedder_without_pooler_is_read(output_directory, tmp_path):
    original = save_task_model(tmp_path / "model", "BertModel", pooling="mean")
    with edit_weights(original) as weights:
        del weights["pooler.dense.weight"], weights["pooler.dense.bias"]
    menobit.run(plan_briefly(original, output_directory, format="int8-g32"))
    actual, expected = map(compute_original_outputs, (output_directory, original))
    assert compute_relative_error(actual, expected) < 0.1


def test_interrupted_run_resumes_to_same_bytes(task_model, tmp_path):
    def interrupt_stage(stage, steps):
        def advance(count):
            if stage == "Quantizing":
                raise KeyboardInterrupt

        return advance

    original = task_model(CLASSIFIER, num_labels=3)
    first, second = (plan_briefly(original, tmp_path / name, format="int4-g32") for name in "ab")
    with pytest.raises(KeyboardInterrupt):
        menobit.run(first, interrupt_stage)
    paths = [menobit.run(plan).path / "model.safetensors" for plan in (first, second)]
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize(
    "options", [{"fit": "1GB"}, {"kv_cache": "fp8", "runtime": "vllm"}], ids=str
)
def test_generation_options_are_refused(task_model, output_directory, options):
    with pytest.raises(menobit.MenobitError, match="only to a causal language model"):
        menobit.plan(task_model(CLASSIFIER, num_labels=3), output_directory, **options)


@pytest.mark.parametrize("options", [{"pooling": "mean"}, {"pooling": "cls", "dense_sizes": (32,)}])
def test_compare_refuses_other_modules(task_model, options):
    original = task_model("BertModel", pooling="cls")
    with pytest.raises(menobit.MenobitError, match="its modules after the first are"):
        menobit.compare(original, task_model("BertModel", **options))


def test_compare_measures_pooler_and_refuses_unrelated_weights(task_model, tmp_path):
    original, images = task_model("ViTModel"), save_images(tmp_path / "images", 4)
    candidate = shutil.copytree(original, tmp_path / "candidate")
    with edit_weights(candidate) as weights:
        weights["pooler.dense.weight"].neg_(), weights["pooler.dense.bias"].neg_()
    assert menobit.compare(original, candidate, text=images)[0].cosine == pytest.approx(0, abs=1e-5)
    with edit_weights(candidate) as weights:
        for values in weights.values():
            values.normal_()
    with pytest.raises(menobit.MenobitError, match="unrelated weights"):
        menobit.compare(original, candidate, text=images)


def test_regressor_keeps_single_texts(task_model, output_directory):
    texts = [f"the river {number}" for number in range(5)]
    plan = menobit.plan(task_model(CLASSIFIER, num_labels=1), output_directory, calibration=texts)
    samples = [sample["input_ids"][0] for sample in plan.dataset.samples[:5]]
    assert sorted(plan.source.tokenizer.decode(ids[1:-1]) for ids in samples) == texts


def test_token_classifier_with_one_label_is_binary(task_model, output_directory):
    original = task_model("BertForTokenClassification", num_labels=1)
    assert menobit.run(plan_briefly(original, output_directory, format="int4-g32")).score.kl > 0
