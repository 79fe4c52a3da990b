"""Every field of a chat record reaches the rendered text."""

import json

import pytest
from tiny import CHAT_TEMPLATE

import menobit
from menobit import MenobitError
from menobit.data.chats import create_user_chat, parse_chat
from menobit.data.tokenization import TextEncoder
from menobit.models.loading.reader import PretrainedModelReader

TOOL = {"type": "function", "function": {"name": "get_level"}}
CALL = {"id": "1", "function": {"name": "get_level", "arguments": '{"river": "Aare"}'}}
RECORD = {
    "tools": [TOOL],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "How "}, "deep?"]},
        {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": [CALL]},
        {"role": "tool", "content": {"metres": 3}, "tool_calls": None},
        {"role": "assistant", "content": "Three metres."},
    ],
}
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}[call {{ call.function.arguments | tojson }}]{% endfor %}"
    "{% endfor %}"
)
NATIVE_TEXT = (
    '[tool get_level][user]How deep?[assistant]Look it up.[call {"river": "Aare"}]'
    '[tool]{"metres": 3}[assistant]Three metres.'
)
TWO_ROLE_TEMPLATE = (
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)
INLINED_CONTENTS = [
    f"<tools>\n{json.dumps(TOOL)}\n</tools>\n\nHow deep?",
    "<think>\nLook it up.\n</think>\n"
    '<tool_call>\n{"name": "get_level", "arguments": {"river": "Aare"}}\n</tool_call>',
    '{"metres": 3}',
    "Three metres.",
]


@pytest.fixture(scope="module")
def render_record(tiny_model):
    source = PretrainedModelReader(tiny_model())
    encoder = TextEncoder.from_source(source)

    def render(template, record=RECORD):
        source.tokenizer.chat_template = template
        return encoder.render_chat(parse_chat(json.loads(json.dumps(record))), strict=True).text

    return render


@pytest.mark.parametrize(
    "template", [TOOL_TEMPLATE, {"default": CHAT_TEMPLATE, "tool_use": TOOL_TEMPLATE}]
)
def test_template_receives_tools_calls_results_and_reasoning(render_record, template):
    assert render_record(template) == NATIVE_TEXT


def test_equivalent_record_schemas_render_identically(render_record):
    user, _, result, answer = RECORD["messages"]
    thinking = [{"type": "thinking", "thinking": "Look it up."}]
    call = {"role": "assistant", "content": thinking, "function_call": CALL["function"]}
    legacy = {"functions": [TOOL["function"]], "messages": [user, call, result, answer]}
    serialized = {key: json.dumps(value) for key, value in RECORD.items()}
    assert render_record(TOOL_TEMPLATE, legacy) == NATIVE_TEXT
    assert render_record(TOOL_TEMPLATE, serialized) == NATIVE_TEXT


@pytest.mark.parametrize("prefix", ["", "'' + "], ids=["printed", "concatenated"])
def test_template_may_read_tool_arguments_as_string(render_record, prefix):
    arguments = "call.function.arguments"
    template = TOOL_TEMPLATE.replace(f"{arguments} | tojson", prefix + arguments)
    assert render_record(template) == NATIVE_TEXT


def test_calls_are_numbered_for_template_that_needs_nine_character_ids(render_record):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% for call in m.tool_calls %}"
        "{{ raise_exception('id') if call.id | length != 9 else call.id }}{% endfor %}{% endfor %}"
    )
    assert 'call00000{"metres": 3}call00000Three' in render_record(template)


def test_fields_ignored_by_template_are_inlined(render_record):
    expected = "[user]{}[assistant]{}[user]{}[assistant]{}".format(*INLINED_CONTENTS)
    assert render_record(TWO_ROLE_TEMPLATE) == expected


def test_template_reading_only_typed_parts_receives_them(render_record):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )
    record = {"messages": [{"role": "user", "content": "Hi"}]}
    assert render_record(template, record) == "[user]Hi"


def test_plain_turns_keep_every_field(render_record):
    expected = "User: {}\n\nAssistant: {}\n\nTool: {}\n\nAssistant: {}".format(*INLINED_CONTENTS)
    assert render_record(None) == expected


def test_system_prompt_documents_and_variables_are_rendered(render_record):
    record = {
        "system": "Be brief.",
        "documents": [{"text": "A map."}],
        "chat_template_kwargs": {"mode": "slow"},
        "messages": [{"role": "user", "content": "Hi"}],
    }
    expected = 'slow[user]<documents>\n{"text": "A map."}\n</documents>\n\nBe brief.[user]Hi'
    assert render_record("{{ mode }}" + TWO_ROLE_TEMPLATE, record) == expected
    with pytest.raises(MenobitError, match="cannot set chat_template"):
        render_record(CHAT_TEMPLATE, record | {"chat_template_kwargs": {"chat_template": "a"}})


def test_message_omitted_by_template_is_rejected(render_record):
    messages = [{"role": "user", "content": "Hi"}, {"role": "narrator", "content": "Hello"}]
    with pytest.raises(MenobitError, match="omits message 2, whose role is 'narrator'"):
        render_record(TWO_ROLE_TEMPLATE, {"messages": messages})


def test_non_text_part_is_rejected():
    with pytest.raises(ValueError, match="type 'image_url'"):
        parse_chat({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})


def test_strftime_now_returns_fixed_date_in_user_and_bundled_chats(mutable_model, tmp_path, output):
    date = "{% if strftime_now is defined %}{{ strftime_now('%-d %B %Y, %H:%M %%d') }}{% endif %}"
    (mutable_model / "chat_template.jinja").write_text(date + CHAT_TEMPLATE)
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(RECORD))
    plan = menobit.plan(mutable_model, output, effort="fast", calibration=path)
    decode = plan.source.tokenizer.decode
    [user_text] = [text for text in map(decode, plan.dataset.sequences) if "Three metres" in text]
    for text in (user_text, decode(plan.dataset.held_out["chat"][0])):
        assert "1 January 2025, 00:00 %d<|begin_of_text|><|turn|>" in text
    assert "get_level" in user_text and "Aare" in user_text
    assert "ignores reasoning_content, tool_calls, tools" in plan.dataset.description


def test_template_runs_in_sandbox(render_record):
    with pytest.raises(MenobitError, match="unsafe"):
        render_record("{{ strftime_now.__class__.__mro__ }}" + CHAT_TEMPLATE)


@pytest.mark.parametrize("origin", ["text", "template", "eos"])
def test_token_outside_embedding_is_reported(tiny_model, origin):
    source = PretrainedModelReader(tiny_model())
    source.tokenizer.add_tokens([f"<new{number}>" for number in range(30)])
    if origin == "template":
        source.tokenizer.chat_template += "<new29>"
    elif origin == "eos":
        source.tokenizer.eos_token = "<new29>"
    sample = "mill<new29>" if origin == "text" else create_user_chat("mill")
    with pytest.raises(MenobitError, match=r"'<new29>' \(id 5\d\d\).*only 512 rows"):
        TextEncoder.from_source(source).encode(sample)
