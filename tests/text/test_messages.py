import json

import pytest

from tritonkern.text.chat_template import ChatTemplate
from tritonkern.text.messages import normalize_messages, normalize_tools

USER = {"role": "user", "content": "hi"}
EACH = "{% for m in messages %}BODY;{% endfor %}"


def render(body, *messages):
    return ChatTemplate(EACH.replace("BODY", body)).render(messages, {})


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments, **fields):
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def test_text_parts_are_joined():
    assert render("{{ m.content }}", USER | {"content": parts("", "Name a", "river.")}) == "Name a\nriver.;"


def test_a_template_that_takes_only_parts():
    assert render("{% for part in m.content %}{{ part.text }}{% endfor %}", USER) == "hi;"


def test_empty_fields_are_dropped():
    sent = {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "reasoning": "", "prefix": False}
    assert normalize_messages([sent]) == [{"role": "assistant", "content": "", "prefix": False}]


def test_the_developer_role():
    developer = {"role": "developer", "content": "a"}
    assert render("{{ m.role }}:{{ m.content }}", developer) == "system:a;"
    assert render("{{ m.role }}<|channel|>{{ m.content }}", developer) == "developer<|channel|>a;"


def test_a_template_with_no_system_role():
    body = "{{ raise_exception('no') if m.role == 'system' else m.content }}"
    assert render(body, {"role": "system", "content": "Be brief"}, USER) == "Be brief\nhi;"


@pytest.mark.parametrize("arguments", ['{"a":"é"}', {"a": "é"}])
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"a": "é"};'),
        ("{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}", "a=é;"),
        ("{{ c.function.name + c.function.arguments }}", 'f{"a":"é"};'),
        ("{{ c.function.arguments }}", '{"a":"é"};'),
    ],
)
def test_arguments_take_the_templates_form(arguments, use, expected):
    body = "{{ '' + m.content }}{% for c in m.tool_calls %}" + use + "{% endfor %}"
    assert render(body, calling(arguments)) == expected


def test_calls_take_one_form():
    expected = [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]
    assert normalize_messages([{"role": "assistant", "tool_calls": [{"name": "f"}]}])[0]["tool_calls"] == expected
    assert normalize_messages([calling("")])[0]["tool_calls"] == [expected[0] | {"id": "c1"}]


@pytest.mark.parametrize(
    "sent",
    [
        *({key: "HUM", "content": "42"} for key in ("reasoning", "thinking", "reasoning_content")),
        {"reasoning": "HUM", "reasoning_content": "HUM", "content": "42"},
        {"content": [{"type": "thinking", "thinking": "HUM"}, *parts("42")]},
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.reasoning_content }}{{ m.content }}",
        "{{ m.thinking }}{{ m.content }}",
        "{{ m.content if m.content is string else m.content[0].thinking + m.content[1].text }}",
    ],
)
def test_a_thought_goes_where_the_template_looks(sent, body):
    assert render(body, {"role": "assistant", **sent}) == "HUM42;"


def test_a_template_with_no_place_for_a_thought():
    body = "{{ m.content if m.content is string else m.content | tojson }}"
    assert render(body, {"role": "assistant", "content": "42", "reasoning": "HUM"}) == "42;"


def test_a_reply_in_channels_is_taken_apart():
    reply = "<|channel|>analysis<|message|>HUM<|end|><|start|>assistant<|channel|>final<|message|>42"
    body = "{{ m.thinking }}<|channel|>{{ m.content }}"
    assert render(body, {"role": "assistant", "content": reply}) == "HUM<|channel|>42;"
    assert render(body, calling("{}", content="Looking", reasoning="HUM")) == "HUM<|channel|>;"


def test_tools_take_one_form():
    tools = normalize_tools([{"function": {"strict": True, "name": "f"}, "type": "function"}])
    assert json.dumps(tools) == '[{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]'


@pytest.mark.parametrize(
    ("messages", "error", "text"),
    [
        ("hi", TypeError, "messages must be a list"),
        ([], ValueError, "messages is empty"),
        (["hi"], TypeError, "message 0 must be a dict"),
        ([{"role": "user"}], ValueError, "message 0 needs"),
        ([USER, USER | {"content": 5}], TypeError, "message 1's content must be a string or a list"),
        ([USER | {"content": [{"type": "image_url", "image_url": {}}]}], ValueError, "'image_url', but only text"),
        ([USER | {"images": ["aGk="]}], ValueError, '"images", but only text'),
        ([USER | {"content": [{"type": "text"}]}], TypeError, "the text of a part of message 0"),
        ([calling("{")], ValueError, "message 0 calls 'f' with arguments that are not JSON"),
        ([calling("[" * 100_000)], ValueError, "nested too deeply"),
        ([calling("{}") | {"tool_calls": [{}]}], TypeError, "the name of message 0's tool call 0"),
    ],
)
def test_bad_messages(messages, error, text):
    with pytest.raises(error, match=text):
        ChatTemplate("").render(messages, {})
