import pytest

from menobit.evaluation.terms import get_task_terms
from menobit.evaluation.verdict import get_verdict
from menobit.models.loading.task_detection import TaskKind

VERDICTS = get_task_terms(TaskKind.GENERATION).verdicts
SCORE = {"kl": 0.005, "kl_stderr": 0.001, "tokens": 8000}
BEHAVIOR = {
    "positions": [{"name": "1 to 128", "kl": 0.006, "tokens": 2000}],
    "own_answers": [],
    "confident_tokens": 1000,
    "confident_flips": 0,
    "stop_tokens": 10,
    "original_stop_probability": 0.9,
    "stop_probability": 0.89,
    "greedy_length": 32,
    "greedy_tokens": 20.0,
    "bfloat16_kl": 0.001,
}


def create_subsets(name, kl, token_count):
    return [{"name": name, "kl": kl, "tokens": token_count}]


@pytest.mark.parametrize(
    ("changes", "grade", "caveat"),
    [
        ({}, 0, None),
        ({"greedy_length": 0, "greedy_tokens": None}, 0, "No answers were generated"),
        ({"positions": create_subsets("513 to 2,048", 0.3, 1536)}, 3, "positions 513 to 2,048"),
        ({"own_answers": create_subsets("answers", 0.06, 130)}, 2, "its own answers"),
        ({"own_answers": create_subsets("thinking", 0.02, 33)}, 0, "tell: the KL on its own think"),
        ({"own_answers": create_subsets("tool call", 0.7, 33)}, 3, "not the KL on its own tool"),
        ({"confident_flips": 20, "confident_tokens": 100}, 3, "confident tokens"),
        ({"confident_flips": 10}, 1, "confident tokens"),
        ({"confident_flips": 10, "stop_probability": 0.5}, 3, "stopping"),
        ({"stop_probability": 0.8, "stop_tokens": 2}, 0, "tell: the probability of stopping"),
        ({"stop_probability": 0.0, "stop_tokens": 2}, 3, "not the probability of stopping"),
        ({"greedy_tokens": 2.5}, 2, "greedy agreement"),
        ({"bfloat16_kl": 0.007}, 0, "bfloat16"),
    ],
)
def test_worst_metric_decides(changes, grade, caveat):
    summary, caveats = get_verdict(TaskKind.GENERATION, SCORE, BEHAVIOR | changes)
    assert summary == VERDICTS[grade]
    assert [caveat in text for text in caveats] == [True] * bool(caveat)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"tokens": 500}, "500 tokens are too few to tell."),
        ({"kl_stderr": None}, "8,000 tokens are too few to tell."),
        ({"kl": 0.049}, "8,000 tokens are too few to tell whether the KL is under 0.05."),
    ],
)
def test_too_few_tokens_are_reported(changes, expected):
    assert get_verdict(TaskKind.GENERATION, SCORE | changes, BEHAVIOR).caveats == [expected]


def test_metric_with_few_tokens_is_graded_on_its_lower_bound():
    behavior = BEHAVIOR | {"own_answers": create_subsets("thinking", 0.06, 33)}  # 0.0198 on 100
    assert get_verdict(TaskKind.GENERATION, SCORE, behavior) == (
        VERDICTS[1],
        [
            "The mean KL is better than that, but not the KL on its own thinking.",
            "Worse than that, but on too few tokens to tell: the KL on its own thinking.",
        ],
    )


def test_other_tasks_are_graded_on_their_kl():
    verdict = get_verdict(TaskKind.EMBEDDING, SCORE | {"kl": 0.1, "tokens": 96}, None)
    assert verdict == (get_task_terms(TaskKind.EMBEDDING).verdicts[2], [])
