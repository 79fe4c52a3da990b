"""What an output needs to be published: the source's licence, a card, and a projector."""

import gguf
import numpy as np
import pytest
import yaml
from architectures import create_tiny_model
from gguf_round_trip import create_plan
from jobs import edit_weights, shrink_plan
from reference_gguf import quantize_with_llama_cpp, rewrite_gguf, write_f32_gguf
from safetensors.torch import load_file
from tiny import save_tokenizer

import menobit
from menobit import MenobitError
from menobit.inspection.gguf import GgufFile
from menobit.models.loading.reader import PretrainedModelReader

CARD = """\
---
license: other
license_name: tiny-licence
license_link: https://example.org/licence
language: [en, no]
pipeline_tag: text-generation
base_model:
- someone/Base-1B
- /home/alice/base
tags: [chat, safetensors, "base_model:adapter:runs/alice", "a\\n---\\nb"]
---
# Text
"""


def read_front_matter(path):
    return yaml.safe_load(path.read_text().split("\n---\n")[0].removeprefix("---"))


@pytest.fixture
def published_model(mutable_model):
    directory = mutable_model.rename(mutable_model.with_name("Tiny-0.1M-Instruct"))
    (directory / "README.md").write_text(CARD)
    return directory


def test_sizes_share_a_table_and_headers_follow_the_card(published_model, output):
    pattern = output.with_name("tiny-{size}.gguf")
    plans = menobit.plan_sizes(published_model, pattern, ["Q4_K_M", "Q6_K"], effort="fast")
    results = menobit.run_all([*map(shrink_plan, plans)])
    expected = {
        "general.name": "Tiny-0.1M-Instruct",
        "general.size_label": "0.1M",
        "general.license": "other",
        "general.license.name": "tiny-licence",
        "general.license.link": "https://example.org/licence",
        "general.base_model.count": 1,
        "general.base_model.0.repo_url": "https://huggingface.co/someone/Base-1B",
        "general.languages": ["en", "no"],
        "general.quantized_by": "menobit",
        "menobit.effort": "fast",
    }
    for result in results:
        fields = gguf.GGUFReader(result.path).fields
        assert {key: fields[key].contents() for key in expected} == expected
        card = result.path.with_suffix(".README.md")
        settings, text = read_front_matter(card), card.read_text()
        assert (settings["license_name"], settings["language"]) == ("tiny-licence", ["en", "no"])
        assert settings["tags"] == ["menobit", "gguf", "chat", "a\n---\nb"]
        assert all(f"| `{r.path.name}` | {r.bytes:,} |" in text for r in results)
        assert f"llama-cli -m {result.path.name}" in text and "ollama create tiny-q" in text
        assert b"alice" not in card.read_bytes() + result.path.read_bytes()


def test_directory_card_has_the_licence(published_model, output_directory):
    menobit.run(create_plan(published_model, output_directory, format="int8-g32"))
    assert read_front_matter(output_directory / "README.md")["license"] == "other"


def test_card_is_read_as_saved_on_any_system(published_model):
    expected, path = PretrainedModelReader(published_model).card, published_model / "README.md"
    path.write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    assert PretrainedModelReader(published_model).card == expected
    path.write_text("---\nlicense: [unclosed\n---\n")
    assert not PretrainedModelReader(published_model).card.license


def test_edited_card_is_never_replaced(tiny_model, output):
    for _ in range(2):
        menobit.run(create_plan(tiny_model(), output, overwrite=True))
    card = output.with_suffix(".README.md")
    card.write_text(card.read_text().replace("quantized", "made smaller"))
    with pytest.raises(MenobitError, match=r"README.md exists, and was edited"):
        create_plan(tiny_model(), output, overwrite=True)


def test_sizes_share_a_projector_that_only_overwrite_replaces(tmp_path, output):
    directory, pattern = tmp_path / "model", output.with_name("vlm-{size}.gguf")
    create_tiny_model("idefics3", multimodal=True).save_pretrained(directory)
    save_tokenizer(directory, "gpt2")
    settings = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    (directory / "preprocessor_config.json").write_text(settings)

    def run_sizes(*sizes):
        plans = menobit.plan_sizes(directory, pattern, sizes, effort="fast")
        return menobit.run_all([*map(shrink_plan, plans)])

    results, path = run_sizes("Q4_K_M", "Q6_K"), output.with_name("mmproj-vlm.gguf")
    assert [*output.parent.glob("mmproj*")] == [path]
    assert all(result.usage.endswith(f"--mmproj {path}") for result in results)
    assert GgufFile(path).metadata["clip.projector_type"] == "idefics3"
    key = "model.vision_model.encoder.layers.1.self_attn.q_proj.weight"
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    expected = load_file(directory / "model.safetensors")[key].half().numpy()
    assert np.array_equal(stored["v.blk.1.attn_q.weight"], expected)
    run_sizes("Q5_K_M")
    path.write_bytes(b"another")
    with pytest.raises(MenobitError, match="another projector"):
        run_sizes("Q4_0")
    assert path.read_bytes() == b"another"


def test_compare_takes_a_float_gguf_as_the_original(mutable_model, output):
    with edit_weights(mutable_model) as weights:
        weights |= {key: values.half().float() for key, values in weights.items()}
    original = write_f32_gguf(mutable_model, output)
    candidate = quantize_with_llama_cpp(mutable_model, output.with_stem("q4"), "Q4_0")
    options = {"windows": 4, "context": 64, "answers": False}
    [expected] = menobit.compare(mutable_model, candidate, **options)
    exact, actual = menobit.compare(original, [original, candidate], **options)
    assert exact.kl == 0 and actual.kl == pytest.approx(expected.kl, rel=0.15)
    with pytest.raises(MenobitError, match="is quantized"):
        menobit.compare(candidate, original)
    scaled = rewrite_gguf(
        original,
        output.with_stem("scaled"),
        tensors={"rope_freqs.weight": weights["model.norm.weight"][:4]},
    )
    with pytest.raises(MenobitError, match=r"transformers would load .* incorrectly"):
        menobit.compare(scaled, candidate)
