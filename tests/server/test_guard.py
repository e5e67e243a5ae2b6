"""Who may call the server, and what it does with bad input."""

import json
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scripted import scripted_model
from tests.server.families import SCHEMA, family_model
from tests.server.serving import HELLO, serving
from tritonkern.server.server import listen
from tritonkern.server.settings import MAX_BODY_BYTES, MAX_NESTING, Settings

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def caller():
    """Its replies are empty, so that they break no grammar."""
    model = family_model("qwen3.5", context=2000)
    model.engine._extend = lambda request, output: "length"
    with serving(model, allowed_hosts=("Halo.lan",)) as caller:
        yield caller


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "halo.LAN"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_host_and_origin(caller, headers, status):
    answer = caller.call("/tokenize", {"content": "a"}, headers)
    assert answer.status == status
    assert not any(name.lower().startswith("access-control") for name in answer.headers)


def test_keys_and_cors():
    page, bearer = {"Origin": "https://ui.example"}, {"Authorization": "bearer two"}
    with serving(scripted_model("a"), keys=("one", "two"), cors_origins=("https://ui.example",)) as caller:
        assert caller.call("/health").status == 200
        for path in "/props", "/metrics", "/v1/models", "/absent":
            assert caller.call(path).json["error"]["type"] == "authentication_error"
        for headers in {"Authorization": "Bearer on"}, {"Authorization": "one"}, {"X-Api-Key": ""}, {"X-Api-Key": "é"}:
            assert caller.call("/props", headers=headers).status == 401
        for headers in bearer, {"X-Api-Key": "one", "Host": "any.example"}:
            assert caller.call("/props", headers=headers).status == 200
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for answer in caller.call(CHAT, None, page | asking, "OPTIONS"), caller.call("/props", None, page | bearer):
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, page["Origin"])
        assert caller.call("/props", None, bearer | {"Origin": "https://other.example"}).status == 403


def test_another_address_needs_a_key_or_a_waiver(monkeypatch):
    """Nothing is bound here."""
    monkeypatch.setattr("socket.create_server", lambda address, **_: Mock())
    with pytest.raises(ValueError, match="--allow-no-key"):
        listen(Settings("0.0.0.0"))
    for allowed in Settings("0.0.0.0", keys=("one",)), Settings("0.0.0.0", allow_no_key=True), Settings("localhost"):
        assert listen(allowed)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
IMAGE_RESULT = {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64", "data": ""}}]}


@pytest.mark.parametrize(
    "path, body, named",
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"[" * 100000, "not valid JSON"),
        (CHAT, b'{"temperature": NaN}', "not valid JSON"),
        (CHAT, b'{"messages": "\\ud800"}', "not valid JSON"),
        (CHAT, b"[]", "object"),
        (CHAT, b"[%b{}]" % (b"{}," * 2**18), "brackets"),
        (CHAT, {"unknown": nested(MAX_NESTING)}, "nested"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": IMAGE}, "only text"),
        (CHAT, {"n": 17}, "n:"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"top_p": "high"}, "top_p"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"stop": "a" * 1025}, "stop"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "sound"}}, "response_format.type"),
        (CHAT, {"json_schema": {"type": "hiccup"}}, "json_schema"),
        (CHAT, {"json_schema": {"title": "a" * 2**20}}, "json_schema"),
        (CHAT, {"grammar": "root ::= ("}, "grammar"),
        (CHAT, {"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "token id"),
        (TEXT, {"prompt": ["a"] * 129, "n": 2}, "prompt and n"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input.0.type"),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE_RESULT]}]}, "only text"),
        (MESSAGES, {"tools": [{"input_schema": {}}]}, "tools.0.name"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(caller, path, body, named):
    answer = caller.call(path, {"messages": HELLO} | body if isinstance(body, dict) else body)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer.json["error"]["message"]


def test_other_refusals(caller):
    assert caller.call(CHAT, {"messages": HELLO, "unknown": nested(MAX_NESTING - 1), "seed": None}).status == 200
    assert caller.call(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}).status == 413
    assert caller.call(CHAT, iter([b" " * MAX_BODY_BYTES, b" "])).status == 413
    assert caller.call("/v1/embeddings", {"input": "a"}).json["error"]["type"] == "not_supported_error"
    assert caller.call("/absent").json["error"]["type"] == "not_found_error"
    assert caller.call(CHAT).json["error"]["code"] == 405


def test_overflow_has_the_wordings_that_agents_know(caller):
    long = [{"role": "user", "content": "a" * 3000}]
    tokens = caller.post(MESSAGES + "/count_tokens", messages=long)["input_tokens"]
    for path in CHAT, MESSAGES:
        error = caller.call(path, {"messages": long, "stream": True}).json["error"]
        assert (error["code"], error["type"]) == (400, "exceed_context_size_error")
        assert (error["n_prompt_tokens"], error["n_ctx"]) == (tokens, 2000)
        assert f"prompt is too long: {tokens} tokens > 2000" in error["message"]
        assert "exceeds the available context size" in error["message"]
    (event,) = caller.post(RESPONSES, input=long, stream=True)
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_huge_prompt_is_refused_unread():
    model, lengths = scripted_model("a", context=40000), []
    encode = model.tokenizer._encoder
    model.tokenizer._encoder = lambda text: lengths.append(len(text)) or encode(text)
    text = "a" * 2_000_000
    with serving(model) as caller:
        for path in CHAT, TEXT:
            error = caller.call(path, {"prompt": text, "messages": [{"role": "user", "content": text}]}).json["error"]
            assert error["n_prompt_tokens"] == pytest.approx(len(text), rel=0.01)
    assert sum(lengths) < 4 * 40000


CONTROLS = {
    "stream": True,
    "n": 1,
    "max_tokens": 3,
    "stop": ["a"],
    "seed": 1,
    "temperature": 1,
    "top_k": 3,
    "top_p": 0.5,
    "repeat_penalty": 1.1,
    "logit_bias": {"1": 2},
}
CALL = {"id": "1", "name": "f", "arguments": "{}"}
VALID = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "reasoning_content": "a", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": True},
        "stream_options": {"include_usage": True},
        "logprobs": True,
    },
    TEXT: {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 2, "json_schema": SCHEMA},
    "/completion": {"prompt": "a", "n_probs": 2, "grammar": 'root ::= "a"'},
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", **CALL},
            {"type": "function_call_output", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": {"type": "custom", "name": "n__f"},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/apply-template": {"messages": HELLO, "add_generation_prompt": False},
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [1]},
}
WORDS = st.sampled_from(["type", "role", "content", "function", "name", "text", "assistant", "system", "$ref", "#", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | WORDS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=4)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize("path", VALID)
def test_the_fuzzed_bodies_start_out_valid(caller, path):
    assert caller.call(path, CONTROLS | VALID[path]).status == 200


@settings(max_examples=250)
@given(st.sampled_from(list(VALID)), st.data())
def test_no_body_gives_a_500(caller, path, data):
    body = json.loads(json.dumps(CONTROLS | VALID[path]))
    for _ in range(data.draw(st.integers(1, 2))):
        holder, key = data.draw(st.sampled_from(list(places(body))))
        holder[key] = data.draw(VALUES)
    answer = caller.call(path, body)
    assert answer.status in (200, 400) and "server_error" not in answer.text
