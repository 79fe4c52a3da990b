"""`compare --runtime llama.cpp`, checked against llama-cpp-python's high-level interface."""

import sys

import pytest
import torch
from jobs import compute_kl, load_original
from reference_gguf import quantize_with_llama_cpp, rewrite_gguf
from tiny import CORPUS, open_in_llama_cpp
from transformers import AutoTokenizer

import menobit
from menobit import MenobitError

OPTIONS = {"runtime": "llama.cpp", "windows": 1}


@pytest.fixture(scope="module")
def gguf_path(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama_cpp") / "model.gguf"
    return quantize_with_llama_cpp(tiny_model(), path, "Q8_0")


def test_scores_include_the_rounding_of_activations(tiny_model, gguf_path, tmp_path):
    (text_path := tmp_path / "text.txt").write_text(text := "".join(CORPUS).replace("\r", "") * 5)
    options = {"text": text_path, "context": 600}  # which takes two requests
    [result] = menobit.compare(tiny_model(), gguf_path, thorough=True, **OPTIONS, **options)
    [dequantized] = menobit.compare(tiny_model(), gguf_path, windows=1, answers=False, **options)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    ids, answer = tokenizer(text).input_ids[:600], result.answers[-1]
    with open_in_llama_cpp(gguf_path, logits_all=True, n_ctx=600, flash_attn=True) as model:
        model.eval(ids)
        logits = torch.tensor(model.scores[:599])
        model.reset()
        model.eval(tokenizer(answer.prompt).input_ids)
        generated = []
        for _ in range(8):
            generated.append(int(model.scores[model.n_tokens - 1, : len(tokenizer)].argmax()))
            model.eval(generated[-1:])
    expected = compute_kl(load_original(tiny_model())(torch.tensor([ids])).logits[0, :599], logits)
    assert result.kl == pytest.approx(expected, rel=0.01) and result.kl > 1.3 * dequantized.kl
    assert answer.candidate.startswith(tokenizer.decode(generated).rstrip("\ufffd"))
    assert result.runtime == "llama.cpp"
    assert 0.5 < result.behavior.own_answers[0].kl / result.kl < 2


def test_file_that_llama_cpp_rejects_gives_its_error(tiny_model, gguf_path, tmp_path):
    path = rewrite_gguf(gguf_path, tmp_path / "bad.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    with pytest.raises(MenobitError, match=r"llama\.cpp cannot run .*unheard-of"):
        menobit.compare(tiny_model(), path, context=8, answers=False, **OPTIONS)


def test_unusable_runtime_is_refused(tiny_model, gguf_path, monkeypatch):
    with pytest.raises(MenobitError, match="not 'vllm'"):
        menobit.compare(tiny_model(), gguf_path, runtime="vllm")
    with pytest.raises(MenobitError, match="is a directory"):
        menobit.compare(tiny_model(), tiny_model(), **OPTIONS)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(MenobitError, match="needs the package llama-cpp-python"):
        menobit.compare(tiny_model(), gguf_path, **OPTIONS)
