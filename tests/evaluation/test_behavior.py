"""The metrics beyond a mean KL, checked against whole models in transformers."""

import shutil
from dataclasses import asdict, replace

import pytest
import torch
from jobs import compute_kl, edit_weights, load_in_transformers, load_original, shrink_plan
from tiny import CHAT_TEMPLATE, CORPUS, TURN_END
from transformers import AutoModelForCausalLM, AutoTokenizer

import menobit
from menobit.api import causal_comparison
from menobit.data import prompts
from menobit.models.loading.reader import PretrainedModelReader

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    + CHAT_TEMPLATE.removeprefix("{{ bos_token or '' }}")
    + "{% if enable_thinking is not false %}<think>{% endif %}"
)


@pytest.fixture(scope="module")
def directory(tiny_model, tmp_path_factory):
    """A model with thinking and tools, which is often confident, and sometimes stops."""
    path = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("behavior") / "model")
    (path / "chat_template.jinja").write_text(TEMPLATE)
    stop_id = AutoTokenizer.from_pretrained(path).convert_tokens_to_ids(TURN_END)
    with edit_weights(path) as weights:
        weights["lm_head.weight"] *= 4
        weights["lm_head.weight"][stop_id] *= 1.5
    return path


def compute_token_kls(original, candidate, ids):
    log_p, log_q = (model(ids).logits.log_softmax(-1) for model in (original, candidate))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def list_prompt_ids(tokenizer, answers):
    *questions, code_prefix = (answer.prompt for answer in answers)
    rendered = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            tools=[prompts._TOOL] if index == 4 else None,
            enable_thinking=index == 2,
            add_generation_prompt=True,
        ).input_ids
        for index, text in enumerate(questions)
    ]
    return [*rendered, tokenizer(code_prefix).input_ids]


def generate_answer(model, tokenizer, ids, length):
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": length}
    padding_ids = [*range(len(tokenizer), 512)]
    generated = model.generate(torch.tensor([ids]), suppress_tokens=padding_ids, **options)
    stop_ids = model.generation_config.eos_token_id
    return [token for token in generated[0, len(ids) :].tolist() if token not in stop_ids]


def check_answer_metrics(result, directory, candidate, length):
    tokenizer, original = AutoTokenizer.from_pretrained(directory), load_original(directory)
    stop_ids, kls, matched = original.generation_config.eos_token_id, [], []
    for ids in list_prompt_ids(tokenizer, result.answers):
        answer = generate_answer(original, tokenizer, ids, length)
        sequence = torch.tensor([ids + answer])
        kls.append(compute_token_kls(original, candidate, sequence)[0, len(ids) - 1 :])
        # The teacher-forced argmax is the candidate's own greedy choice until they first differ.
        top = candidate(sequence).logits[0, len(ids) - 1 :, : len(tokenizer)].argmax(-1).tolist()
        is_same = [a == b for a, b in zip(top, answer, strict=False)] + [top[-1] in stop_ids]
        matched.append(is_same.index(False) if False in is_same[:32] else 32)
    expected = {"answers": [0, 1, 3, 5], "thinking": [2], "tool call": [4]}
    assert [subset.name for subset in result.behavior.own_answers] == [*expected]
    for subset, indices in zip(result.behavior.own_answers, expected.values(), strict=True):
        values = torch.cat([kls[index] for index in indices])
        assert subset.tokens == len(values)
        assert subset.kl == pytest.approx(float(values.mean()), rel=2e-3)
    assert result.behavior.greedy_length == 32 and len(set(matched)) > 1
    assert result.behavior.greedy_tokens == pytest.approx(sum(matched) / 6)
    assert result.behavior.greedy_agreement == pytest.approx(matched.count(32) / 6)


def test_compare_matches_transformers(directory, tmp_path, monkeypatch):
    # `thorough` generates answers whatever the parameter count.
    monkeypatch.setattr(causal_comparison, "_MAX_GENERATION_PARAMETERS", 0)
    noisy = shutil.copytree(directory, tmp_path / "noisy")
    with edit_weights(noisy) as weights:
        weights["lm_head.weight"] *= 1 + 0.17 * torch.randn_like(weights["lm_head.weight"])
    (text_path := tmp_path / "text.txt").write_text(text := "".join(CORPUS).replace("\r", "") * 5)
    options = {"text": text_path, "windows": 1, "context": 700, "thorough": True}
    [result] = menobit.compare(directory, noisy, **options)
    original, candidate = load_original(directory), load_original(noisy)
    check_answer_metrics(result, directory, candidate, 64)

    ids = AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt").input_ids[:, :699]
    kl, behavior = compute_token_kls(original, candidate, ids)[0], result.behavior
    ranges = {"1 to 128": kl[:128], "129 to 512": kl[128:512], "513 to 699": kl[512:]}
    assert [*map(asdict, behavior.positions)] == [
        {"name": name, "kl": pytest.approx(float(values.mean()), rel=1e-3), "tokens": len(values)}
        for name, values in ranges.items()
    ]
    p, q = (model(ids).logits[0].softmax(-1) for model in (original, candidate))
    is_confident = p.amax(-1) >= 0.9
    assert behavior.confident_tokens == is_confident.sum()
    assert behavior.confident_flips == (p.argmax(-1) != q.argmax(-1))[is_confident].sum() > 0
    p_stop, q_stop = (x[:, original.generation_config.eos_token_id].sum(-1) for x in (p, q))
    assert behavior.stop_tokens == (is_stop := p_stop > 0.5).sum() > 0
    assert (behavior.original_stop_probability, behavior.stop_probability) == pytest.approx(
        (float(p_stop[is_stop].mean()), float(q_stop[is_stop].mean())), rel=1e-3
    )


def test_quantize_matches_transformers(directory, output):
    plan = shrink_plan(menobit.plan(directory, output, format="q5_0", effort="fast"), length=64)
    plan = replace(plan, config=replace(plan.config, max_answer_tokens=32))
    result, candidate = menobit.run(plan), load_in_transformers(output)
    check_answer_metrics(result, directory, candidate, 32)
    assert "KL on its own tool call" in plan.destination.card_path.read_text()

    # The emulation and the real dtype round differently, so only their magnitudes can agree.
    ids = torch.tensor(plan.dataset.held_out["prose"])
    in_bfloat16 = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = compute_kl(load_original(directory)(ids).logits, in_bfloat16(ids).logits.float())
    assert result.behavior.bfloat16_kl == pytest.approx(expected, rel=0.3)


def test_template_without_thinking_or_tools_gets_neither(tiny_model):
    encoded = prompts.encode_prompts(PretrainedModelReader(tiny_model()), with_tool_call=True)
    assert [prompt.kind for prompt in encoded] == ["answers"] * 6


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_either_switch_gives_one_thinking_prompt(mutable_model, switch):
    (mutable_model / "chat_template.jinja").write_text(TEMPLATE.replace("enable_thinking", switch))
    source = PretrainedModelReader(mutable_model)
    encoded = prompts.encode_prompts(source, with_tool_call=False)
    thinking = [p for p in encoded if source.tokenizer.decode(p.ids).endswith("<think>")]
    assert [(prompt.kind, prompt) for prompt in thinking] == [("thinking", encoded[2])]
