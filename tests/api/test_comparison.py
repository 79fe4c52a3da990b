"""`menobit.compare`, checked against whole models in transformers."""

import hashlib
import json
import math
import shutil

import pytest
import torch
from architectures import save_tiny_architecture
from jobs import edit_weights, load_in_transformers, load_original, run_quantization
from reference_gguf import quantize_with_llama_cpp, rewrite_gguf, write_f32_gguf
from tiny import CORPUS, edit_json
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit import MenobitError
from menobit.api import causal_comparison
from menobit.cli.main import main
from menobit.models.execution.greedy_generation import ends_in_loop

TEXT = "".join(CORPUS).replace("\r", "") * 3
FAST_OPTIONS = {"windows": 1, "context": 32, "answers": False}


def compute_expected_scores(directory, candidate, count, context):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = torch.tensor(tokenizer(TEXT, add_special_tokens=False).input_ids)
    sequences = ids[: len(ids) // (context - 1) * (context - 1)].view(-1, context - 1)
    sequences = sequences[torch.linspace(0, len(sequences) - 1, count).long()]
    sequences = torch.nn.functional.pad(sequences, (1, 0), value=tokenizer.bos_token_id)
    with torch.no_grad():
        log_p, log_q = (
            m(sequences).logits[:, :-1].log_softmax(-1)
            for m in (load_original(directory), candidate)
        )
    kl = (log_p.exp() * (log_p - log_q)).sum(-1)
    return {
        "kl": float(kl.mean()),
        "kl_stderr": float(kl.mean(1).std()) / math.sqrt(count),
        "kl_median": float(kl.quantile(0.5)),
        "kl_p99": float(kl.quantile(0.99)),
        "top1": float((log_p.argmax(-1) == log_q.argmax(-1)).float().mean()),
        "perplexity": math.exp(-log_q.gather(2, sequences[:, 1:, None]).mean()),
        "original_perplexity": math.exp(-log_p.gather(2, sequences[:, 1:, None]).mean()),
    }


def test_compare_scores_every_candidate_type_in_one_command(tiny_model, tmp_path, capsys):
    directory, text = tiny_model(width=128, layers=1), tmp_path / "saved on Windows.txt"
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    gguf_path = quantize_with_llama_cpp(directory, tmp_path / "a.gguf", "Q4_0")
    compressed = run_quantization(
        directory, tmp_path / "ct", runtime="vllm", format="int4-g32"
    ).path
    packed = menobit.quantize(load_original(directory), "int3-g32", transform="hadamard")
    menobit.save(packed, tmp_path / "packed")
    candidates = {
        gguf_path: load_in_transformers(gguf_path),
        compressed: AutoModelForCausalLM.from_pretrained(compressed, dtype=torch.float32),
        tmp_path / "packed": packed,
    }
    flags = ["--text", text, "--windows", 5, "--context", 64, "--json"]
    capsys.readouterr()
    assert main([*map(str, ["compare", directory, *candidates, *flags])]) == 0
    records = json.loads(capsys.readouterr().out)
    for record, (path, model) in zip(records, candidates.items(), strict=True):
        expected = compute_expected_scores(directory, model, 5, 64)
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=5e-3)
        assert 0 < record["kl_median_stderr"] < record["kl_p99_stderr"] < record["kl_p99"]
        stored = path / "model.safetensors" if path.is_dir() else path
        assert (record["candidate"], record["bytes"]) == (str(path), stored.stat().st_size)
        files = [stored, path / "config.json"] if path.is_dir() else [stored]
        digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        assert (record["sha256"], record["revision"]) == (digests, None)


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_exact_copy_has_zero_kl_and_generates_as_transformers(tiny_model, tmp_path, family):
    directory = tiny_model(family)
    path = rewrite_gguf(write_f32_gguf(directory, tmp_path / "a.gguf"), tmp_path / "b.gguf")
    [result] = menobit.compare(directory, path, windows=4, context=32, max_kl=1e-6)
    assert result.meets_max_kl is True
    assert result.kl < 1e-6 and result.top1 == 1 and result.loops == 0 and not result.changes
    assert [*result.domains] == ["prose", "code", "chat", "other languages"]

    tokenizer, model = AutoTokenizer.from_pretrained(directory), load_original(directory)
    answer = result.answers[-1]
    ids = tokenizer(answer.prompt, return_tensors="pt").input_ids
    padding_ids = [*range(len(tokenizer), 512)]
    options = {"do_sample": False, "repetition_penalty": 1.0, "suppress_tokens": padding_ids}
    generated = model.generate(ids, max_new_tokens=64, **options)[0, ids.shape[1] :].tolist()
    expected_ids = [
        token for token in generated if token not in model.generation_config.eos_token_id
    ]
    assert answer.original == answer.candidate == tokenizer.decode(expected_ids)


def test_untied_head_of_candidate_is_used(tiny_model, tmp_path):
    directory = tiny_model("qwen3")
    f32_path = write_f32_gguf(directory, tmp_path / "a.gguf")
    head = {"output.weight": torch.zeros(512, 64)}
    split_path = rewrite_gguf(f32_path, tmp_path / "b.gguf", tensors=head, split_max_tensors=9)
    [result] = menobit.compare(directory, [split_path], **FAST_OPTIONS)
    assert result.perplexity == pytest.approx(512)
    assert [*result.sha256] == sorted(path.name for path in tmp_path.glob("b-*.gguf"))
    menobit.write_comparison(directory, [result], page := tmp_path / "page.html")
    assert all(f"{digest}  {name}" in page.read_text() for name, digest in result.sha256.items())


def test_looping_candidate_is_flagged(tiny_model, mutable_model, capsys):
    with edit_weights(mutable_model) as weights:
        weights["lm_head.weight"].zero_()[300:302, 0] = torch.tensor([1.0, -1.0])
        weights["model.layers.1.mlp.down_proj.weight"][0] = 0
        weights["model.embed_tokens.weight"][:, 0] = 3
    assert main(["compare", str(tiny_model()), str(mutable_model), "--context", "32"]) == 0
    assert "falls into a loop in" in capsys.readouterr().out
    phrase = [*range(9)]
    assert ends_in_loop([50, 51, *phrase * 3]) and ends_in_loop([7] * 24)
    assert not any(map(ends_in_loop, (phrase * 2, [7] * 20, [*phrase * 3, 50], [])))


def test_answers_are_generated_only_if_decoding_is_exact(tmp_path):
    model = save_tiny_architecture(tmp_path / "model", "mamba")
    [result] = menobit.compare(model, model, windows=1, context=32)
    assert result.answers == [] and result.behavior.greedy_length == 0
    with pytest.raises(MenobitError, match="--answers does not apply"):
        menobit.compare(model, model, answers=True)


def test_answers_are_generated_only_if_model_fits_in_memory(tiny_model, mutable_model, monkeypatch):
    options, model_bytes = (
        {"windows": 1, "context": 32},
        4 * menobit.inspect(mutable_model).parameters,
    )
    monkeypatch.setattr(causal_comparison, "get_available_memory", lambda _: model_bytes)
    assert menobit.compare(tiny_model(), mutable_model, **options)[0].loops is None
    with pytest.raises(MenobitError, match="--answers needs"):
        menobit.compare(tiny_model(), mutable_model, answers=True, **options)
    monkeypatch.setattr(causal_comparison, "get_available_memory", lambda _: 2 * model_bytes)
    assert menobit.compare(tiny_model(), mutable_model, **options)[0].loops == 0


def test_mismatching_candidates_are_refused(tiny_model, mutable_model, tmp_path):
    def assert_refused(path, reason, **options):
        with pytest.raises(MenobitError, match=reason):
            menobit.compare(tiny_model(), [path], **(FAST_OPTIONS | options))

    for options, reason in [
        ({"family": "qwen2"}, "architecture is 'qwen2'|model_type is 'qwen2'"),
        ({"layers": 1}, "block_count is 1|num_hidden_layers is 1"),
        ({"seed": 1}, "unrelated weights"),
    ]:
        assert_refused(tiny_model(**options), reason)
        assert_refused(write_f32_gguf(tiny_model(**options), tmp_path / "other.gguf"), reason)
    assert_refused(
        write_f32_gguf(tiny_model("mistral"), tmp_path / "other.gguf"), "its tokenizer has"
    )
    f32_path = write_f32_gguf(mutable_model, tmp_path / "a.gguf")
    assert_refused(
        rewrite_gguf(f32_path, tmp_path / "b.gguf", {"llama.rope.freq_base": 5e5}), "freq_base"
    )
    extra = {"blk.0.attn_q.bias": torch.ones(64)}
    assert_refused(rewrite_gguf(f32_path, tmp_path / "b.gguf", tensors=extra), r"attn_q\.bias")
    with edit_weights(mutable_model) as weights:
        weights["model.norm.weight"] = torch.ones(65)
    assert_refused(mutable_model, r"model\.norm\.weight is 65, not 64")
    shutil.copy(tiny_model("gpt2") / "tokenizer.json", mutable_model)
    assert_refused(mutable_model, "its tokenizer has")
    edit_json(mutable_model / "config.json", model_type="unheard-of")
    assert_refused(mutable_model, "cannot be read")
    assert_refused(tmp_path / "absent.gguf", "cannot be read")
    assert_refused(f32_path, "from 2 to 1,024 tokens", context="2k")
    assert_refused(f32_path, "at least one window", windows=0)
    assert_refused(f32_path, "max_kl must be a finite number", max_kl=math.nan)
    (tmp_path / "blank.txt").write_text("\ufeff\r\n\r\n")
    assert_refused(f32_path, "has no text", text=tmp_path / "blank.txt")


def test_context_accepts_k_suffix(tiny_model, capsys):
    flags = ["--windows", "1", "--context", "1k", "--no-answers", "--json"]
    assert main(["compare", str(tiny_model()), str(tiny_model()), *flags]) == 0
    assert json.loads(capsys.readouterr().out)[0]["domains"]["prose"]["tokens"] == 1023


def test_context_longer_than_text_is_refused(tiny_model, tmp_path):
    (path := tmp_path / "short.txt").write_text(CORPUS[0])
    token_count = len(AutoTokenizer.from_pretrained(tiny_model())(CORPUS[0]).input_ids)
    options = {"text": path, "answers": False}
    with pytest.raises(MenobitError, match=f"only {token_count} tokens.*--context 1k"):
        menobit.compare(tiny_model(), tiny_model(), context="1k", **options)
    for context in (token_count, None):
        [result] = menobit.compare(tiny_model(), tiny_model(), context=context, **options)
        assert (result.windows, result.context, result.tokens) == (1, token_count, token_count - 1)
    long_model = tiny_model(max_position_embeddings=32_768)
    with pytest.raises(MenobitError, match=r"built-in prose text has only.*--context 32k"):
        menobit.compare(long_model, long_model, context="32k")


def test_each_text_is_scored_and_none_is_named_or_quoted(tiny_model, mutable_model, tmp_path):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.0.mlp.down_proj.weight"] *= -1
    paths = [tmp_path / "acme-a.txt", tmp_path / "acme-b.txt"]
    for path, line in zip(paths, CORPUS, strict=False):
        path.write_text(line * 3)
    both, first, second, built_in = (
        menobit.compare(tiny_model(), mutable_model, text=text, **FAST_OPTIONS)[0]
        for text in (paths, *paths, None)
    )
    assert both.domains == {
        "your text 1": first.domains["your text"],
        "your text 2": second.domains["your text"],
    }
    assert built_in.changes and first.top1 < 1 and second.top1 < 1
    assert both.changes == first.changes == [] and "acme" not in repr((both, first))


def test_chat_rejected_by_template_is_refused(mutable_model, tmp_path):
    (mutable_model / "chat_template.jinja").write_text(
        "{{ raise_exception('roles must alternate') }}"
    )
    (path := tmp_path / "a.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    with pytest.raises(MenobitError, match="roles must alternate"):
        menobit.compare(mutable_model, mutable_model, text=path)


def test_non_string_tokens_are_refused(tiny_model, tmp_path):
    f32_path = write_f32_gguf(tiny_model(), tmp_path / "a.gguf")
    path = rewrite_gguf(f32_path, tmp_path / "b.gguf", {"tokenizer.ggml.tokens": [*range(512)]})
    with pytest.raises(MenobitError, match="tokens are not a list of strings"):
        menobit.compare(tiny_model(), path, **FAST_OPTIONS)


def test_candidate_with_different_rope_is_refused(tiny_model, tmp_path):
    llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"original_max_position_embeddings": 256}
    ropes = [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        llama3 | {"factor": 4.0},
        llama3 | {"factor": 8.0},
    ]
    files = {}
    for index, rope in enumerate(ropes):
        directory = shutil.copytree(tiny_model(), tmp_path / str(index))
        edit_json(directory / "config.json", rope_parameters=rope | {"rope_theta": 1e4})
        files[directory] = write_f32_gguf(directory, directory / "a.gguf")
    for directory, matching_path in files.items():
        assert menobit.compare(directory, matching_path, **FAST_OPTIONS)[0].kl < 1e-6
        for other_path in {*files.values()} - {matching_path}:
            with pytest.raises(MenobitError, match=r"is not a copy.*(rope\.|rope_freqs)"):
                menobit.compare(directory, other_path, **FAST_OPTIONS)


def test_jsonl_accepts_bom_crlf_and_blank_lines(tiny_model, tmp_path):
    chat = {"messages": [{"role": "user", "content": CORPUS[1]}]}
    lines = [json.dumps({"text": CORPUS[0]}), json.dumps(chat)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "b.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines) + "\r\n")
    (tmp_path / "c.jsonl").write_text("\n".join(["text", *lines]))

    def measure_perplexity(name):
        [result] = menobit.compare(tiny_model(), tiny_model(), text=tmp_path / name, answers=False)
        return result.perplexity

    assert measure_perplexity("a.jsonl") == measure_perplexity("b.jsonl")
    with pytest.raises(MenobitError, match="line 1"):
        measure_perplexity("c.jsonl")
