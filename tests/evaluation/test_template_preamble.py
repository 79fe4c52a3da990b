"""A chat template's default system prompt is not scored."""

import json
import math
import shutil

import pytest
import torch
from jobs import compute_kl, edit_weights, load_original
from tiny import CHAT_TEMPLATE, CORPUS
from transformers import AutoTokenizer

import menobit
from menobit.evaluation.template_preamble import create_scoring_mask

SYSTEM_TURN = "<|turn|>system\nKnowledge Cutoff Date: April 2024. You are an assistant.<|over|>\n"
PREAMBLE = [*range(100, 120)]


@pytest.mark.parametrize(
    ("ids", "preamble", "expected"),
    [
        ([1, *PREAMBLE, 2, *PREAMBLE, 3], PREAMBLE, [0, 20, 21, 41, 42]),
        ([1, 2, *PREAMBLE[:15]], PREAMBLE, [0, 1, 16]),
        (PREAMBLE, PREAMBLE, [0, 19]),
        ([*PREAMBLE[:4], 1], PREAMBLE, [0, 1, 2, 3, 4]),  # the header of a user's own system turn
        ([*PREAMBLE[6:], 1], PREAMBLE, [0, 13, 14]),
        ([1, *PREAMBLE[6:], 2], PREAMBLE, [0, 14, 15]),
        ([1, 2], [], [0, 1]),
    ],
)
def test_mask_excludes_positions_that_predict_the_preamble(ids, preamble, expected):
    assert create_scoring_mask(ids, preamble).nonzero().flatten().tolist() == expected


def test_compare_matches_transformers_after_the_system_prompt(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model(), tmp_path / "original")
    template = CHAT_TEMPLATE.replace("{% for message", SYSTEM_TURN + "{% for message")
    (directory / "chat_template.jinja").write_text(template)
    noisy = shutil.copytree(directory, tmp_path / "noisy")
    with edit_weights(noisy) as weights:
        weights["lm_head.weight"] *= 1 + 0.2 * torch.randn_like(weights["lm_head.weight"])
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": CORPUS[0]}]
    (text_path := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    [result] = menobit.compare(directory, noisy, text=text_path, windows=1, answers=False)

    tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = torch.tensor(tokenizer.apply_chat_template(messages).input_ids[:512])
    preamble_length = len(tokenizer(SYSTEM_TURN + "<|turn|>user\n").input_ids)
    positions = torch.tensor([0, *range(preamble_length - 1, len(ids) - 1)])
    p, q = (load_original(path)(ids[None]).logits[0, positions] for path in (directory, noisy))
    assert result.tokens == len(positions)
    assert result.kl == pytest.approx(compute_kl(p, q), rel=1e-3)
    nll = torch.nn.functional.cross_entropy(q, ids[positions + 1])
    assert result.perplexity == pytest.approx(math.exp(nll), rel=1e-3)
    first_range = result.behavior.positions[0]
    assert first_range.tokens == (is_first := positions < 128).sum()
    assert first_range.kl == pytest.approx(compute_kl(p[is_first], q[is_first]), rel=1e-3)
