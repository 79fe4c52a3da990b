"""Each row schema gives the expected sample, and an ambiguous row names its columns."""

import json

import pytest
from samples import read_samples

from menobit import MenobitError
from menobit.data.chats import Chat
from menobit.data.samples import TextPair, flatten_sample

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "How deep?"}
ASSISTANT = {"role": "assistant", "content": "Three metres."}
Q, A = USER["content"], ASSISTANT["content"]
HUMAN, GPT = {"from": "human", "value": Q}, {"from": "gpt", "value": A}
REJECTED = {"role": "assistant", "content": "No."}


@pytest.mark.parametrize(
    "row",
    [
        [USER, ASSISTANT],
        {"messages": [USER, ASSISTANT], "text": "a", "prompt": "b", "documents": 3, "tools": "[]"},
        {"messages": [USER, ASSISTANT], "tools": "a ruler", "functions": 3, "system": True},
        {"prompt": Q, "completion": A, "history": [1, 2], "conversation": 7},
        {"Messages ": repr([USER, ASSISTANT])},
        {"messages": [USER | {"role": " User", "name": None}, json.dumps(ASSISTANT)]},
        {"conversations": [HUMAN, GPT], "system": "", "tools": None},
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "No."}},
        {"conversation": [{"input": Q, "output": A}]},
        {"dialog": [USER, ASSISTANT], "title": "On the river"},
        {"instruction": Q, "input": "", "output": A, "text": "### Instruction"},
        {"instruction": None, "input": Q, "output": A},
        {"instruction": Q, "context": float("nan"), "response": A, "category": "open qa"},
        {"prompt": Q, "completion": A},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": json.dumps([USER]), "answer": A},
        {"Question": Q, "Answer": A},
        {"problem": Q, "solution": A, "answer": 3},
        {"prompt": Q, "chosen": A, "rejected": "No."},
        {"prompt": Q, "chosen": [USER, ASSISTANT], "rejected": [USER, REJECTED]},
        {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [REJECTED]},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, REJECTED]},
        {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}", "rejected": f"\n\nHuman: {Q}"},
        {"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": A, "rejected": "No."},
        {"input": [USER], "output": A, "reasoning": "off"},
        {"question": Q, "answer": A, "text": f"### Question: {Q} ### Answer: {A}"},
        {"conversation": [{"prompt": Q, "response": A}]},
    ],
    ids=lambda row: "-".join(map(str, row))[:40],
)
def test_chat_schema_gives_the_same_chat(row):
    assert read_samples([row]) == [Chat([USER, ASSISTANT])]


def test_alpaca_system_history_input_and_reasoning_are_kept():
    row = {"system": "Be brief.", "history": [[Q, A]], "instruction": "And", "input": "the Aare?"}
    last = [
        {"role": "user", "content": "And\n\nthe Aare?"},
        {"role": "assistant", "content": "4", "reasoning_content": "Look."},
    ]
    expected = Chat([SYSTEM, USER, ASSISTANT, *last])
    assert read_samples([row | {"output": 4, "reasoning": "Look."}]) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [{"system": "Be brief.", "input": Q, "output": A}]},
        {"system_prompt": "Be brief.\n", "conversations": [SYSTEM, HUMAN, GPT]},
        {"system": "SYSTEM: Be brief.\n", "chat": f"USER: {Q}\n\n\nASSISTANT: {A} <|endoftext|>\n"},
    ],
    ids=["in-turn", "repeated", "transcript"],
)
def test_system_prompt_is_kept_once(row):
    assert read_samples([row]) == [Chat([SYSTEM, USER, ASSISTANT])]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input": Q, "context": "The Aare."}, f"{Q}\n\nThe Aare."),
        ({"question": Q, "passage": "The Aare."}, f"{Q}\n\nThe Aare."),
        ({"question": Q, "choices": ["3 m", "4 m"]}, f'{Q}\n\n["3 m", "4 m"]'),
        ({"instruction": "Answer.", "input": Q, "context": "Aare"}, f"Answer.\n\n{Q}\n\nAare"),
    ],
)
def test_context_columns_follow_the_prompt(row, expected):
    assert read_samples([row | {"answer": A}]) == [Chat([USER | {"content": expected}, ASSISTANT])]


@pytest.mark.parametrize(
    "content",
    [
        '[{"role": "pilot", "name": "Ada"}]',
        '[{"role": "user", "name": "Ada"}]',
        '[{"from": "Bern", "to": "Thun"}, 3]',
        "Human: Hello.\n\nAssistant: Hello.",
    ],
)
def test_text_that_resembles_messages_stays_text(content):
    expected = Chat([USER | {"content": content}, ASSISTANT | {"content": content}])
    assert read_samples([{"instruction": content, "output": content}]) == [expected]
    assert read_samples([{"text": content}]) == [content]


def test_prompt_may_be_messages_with_custom_roles():
    message = USER | {"role": "Ada"}
    for prompt in ([message], json.dumps([message])):
        assert read_samples([{"prompt": prompt, "completion": A}]) == [Chat([message, ASSISTANT])]


def test_sharegpt_calls_get_the_openai_form():
    calls = [{"name": "get_level", "arguments": {"river": river}} for river in ("Aare", "Inn")]
    turns = [HUMAN, GPT, {"from": "function_call", "value": json.dumps(calls)}]
    turns.append({"from": "observation", "value": "[3, 4]"})
    [chat] = read_samples([{"conversations": turns, "tools": '[{"name": "get_level"}]'}])
    assert chat.variables == {"tools": [{"type": "function", "function": {"name": "get_level"}}]}
    assert chat.messages == [
        USER,
        ASSISTANT | {"tool_calls": [{"type": "function", "function": call} for call in calls]},
        {"role": "tool", "content": "[3, 4]"},
    ]


def test_anthropic_parts_get_the_openai_form():
    use = {"type": "tool_use", "id": "1", "name": "get", "input": {"river": "Aare"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}
    messages = [USER, ASSISTANT | {"content": [A, use]}, USER | {"content": [result]}]
    tool = {"name": "get", "input_schema": {"type": "object"}}
    [chat] = read_samples([{"messages": messages, "tools": [tool]}])
    function = {"name": "get", "arguments": {"river": "Aare"}}
    assert chat.variables["tools"][0]["function"] == {
        "name": "get",
        "parameters": {"type": "object"},
    }
    assert chat.messages == [
        USER,
        ASSISTANT | {"tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "content": "3", "tool_call_id": "1"},
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"query": Q, "passage": A}, TextPair(Q, A)),
        ({"sentence1": Q, "sentence2": A, "score": 0.5}, TextPair(Q, A)),
        ({"anchor": Q, "positive": A, "negative": "No."}, TextPair(Q, A)),
        ({"premise": Q, "hypothesis": A, "label": 1}, TextPair(Q, A)),
        ({"question": Q, "context": A, "answers": {"text": ["Three"]}}, TextPair(Q, A)),
        ({"query": Q, "pos": [A, "Deep."], "neg": ["No."]}, TextPair(Q, A)),
        ([Q, A], TextPair(Q, A)),
        ({"sentence": A, "label": "very good"}, A),
        ({"title": "On the river", "content": A}, A),
        ({"document": A, "summary": "It is deep."}, A),
        ({"prompt": Q, "text": A}, A),
        ({"target": 4, "user": "ada", "text": A}, A),
        ({"target": 4, "user": "ada", "content": A}, A),
        ({"query": "rivers", "answer": "yes", "text": A}, A),
        ({"prompt": f"<s>[INST] {Q} [/INST]", "chosen": A}, f"<s>[INST] {Q} [/INST]{A}"),
        ({"prompt": f"<|user|>{Q}<|assistant|>", "completion": A}, f"<|user|>{Q}<|assistant|>{A}"),
        ({"messages": 4, "text": A.encode()}, A),
        ({"id": "a-17", "review": A, "lang": "en"}, A),
        ({"chosen": A, "rejected": "No."}, A),
        ({"prompt": Q, "id": "a-17"}, Chat([USER])),
        ({"text": " Cafe\u0301\r\nau lait "}, "Caf\u00e9\nau lait"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_text_or_pair_schema(row, expected):
    [sample] = read_samples([row])
    assert sample == expected and type(sample) is type(expected)


def test_chat_is_flattened_to_pair_or_text():
    assert flatten_sample(Chat([SYSTEM, USER, ASSISTANT])) == TextPair(f"Be brief.\n\n{Q}", A)
    assert flatten_sample(Chat([USER])) == Q


def test_null_and_empty_rows_are_skipped():
    empty = [None, {}, [], " ", {"id": 1}, {"source": "the web"}, {"messages": "null"}]
    empty += [{"messages": [USER | {"content": None}]}, {"prompt": "", "completion": None}]
    rows = [*empty, {"prompt": Q, "completion": A, "source": "the web"}, {"prompt": Q}]
    assert read_samples(rows) == [Chat([USER, ASSISTANT]), Chat([USER])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "On the river", "summary": A}, r'row 1.*"title", "summary".*--column'),
        ({"content": Q, "document": A}, r'"content", "document".*--column'),
        ({"prompt": Q, "response_a": A, "response_b": A}, r'"response_b".*--column'),
        ({"title": "On the river", "paragraphs": [{"context": A}]}, r'"paragraphs".*--column'),
        ({"id": 1, "score": 0.5}, 'no text in it. Its columns are "id", "score"'),
        ({"messages": '[{"role": "user"'}, '"messages" must be a JSON array'),
        ({"messages": [{"role": "user", "body": Q}]}, "its keys are .*body"),
    ],
)
def test_ambiguous_or_invalid_row_is_refused(row, message):
    with pytest.raises(MenobitError, match=message):
        read_samples([row])


def test_column_selects_text_pair_chat_or_nested_field():
    row = {"text": "a", "Title": Q, "summary": A, "body": {"turns": [USER], "system": "Be brief."}}
    assert read_samples([row], "title") == [Q]
    assert read_samples([row], ["summary", "Title"]) == [TextPair(A, Q)]
    assert read_samples([row], "body.turns") == [Chat([SYSTEM, USER])]
    assert read_samples([row], ["body.turns", "summary"]) == [Chat([SYSTEM, USER, ASSISTANT])]
    with pytest.raises(MenobitError, match=r'"titel", which is not.*"text", "Title", "summary"'):
        read_samples([row], "titel")
    with pytest.raises(MenobitError, match="names 3 of its columns"):
        read_samples([row], ["text", "title", "summary"])
