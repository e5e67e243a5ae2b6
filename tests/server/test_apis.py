"""What each API's fields become, and what its answers hold."""

import json

import pytest

from tests.scripted import END, START, ScriptedEngine, scripted_model, vocabulary
from tests.server.families import ANSWER, ARGUMENTS, FAMILIES, SCHEMA, THOUGHT, family_model, prompt_of
from tests.server.serving import HELLO, serving, wait_until
from tritonkern.model.model import Model

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def plain():
    with serving(scripted_model(lambda request: "" if prompt_of(request) == "end" else ANSWER, group=3)) as caller:
        yield caller


@pytest.fixture(scope="module")
def qwen():
    with serving(family_model("qwen3.5")) as caller:
        yield caller


def asked(caller, path, **body):
    caller.post(path, **body)
    return caller.engine.added[-1]


def test_defaults_come_from_the_file_then_the_flags_then_the_request():
    metadata = vocabulary() | {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    with serving(scripted_model("a", metadata), defaults={"top_k": 9, "max_tokens": 5}) as caller:
        request = asked(caller, CHAT, messages=HELLO, temperature=None)
        assert (request.sampling.temperature, request.sampling.top_k, request.sampling.top_p) == (0.5, 9, 0.95)
        assert (request.max_tokens, request.cache_prompt, request.share_passes) == (5, True, True)
        fields = {"top_k": -1, "repeat_penalty": 1.5, "logit_bias": [[3, False], [4, 2]], "cache_prompt": False}
        request = asked(caller, CHAT, messages=HELLO, temperature=0, n_predict=-1, **fields)
        assert (request.sampling.temperature, request.sampling.top_k, request.sampling.repetition_penalty) == (
            0,
            0,
            1.5,
        )
        assert (request.sampling.logit_bias, request.max_tokens, request.cache_prompt) == ({3: -1e4, 4: 2}, 4096, False)


def test_batches_and_choices(plain):
    answer = plain.post(TEXT, prompt=["abc", [1, 2]], n=2, seed=3, max_tokens=2)
    assert [(each["index"], each["text"], each["finish_reason"]) for each in answer["choices"]] == [
        (index, "Do", "length") for index in range(4)
    ]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 8)
    seeds = [request.seed for request in plain.engine.added[-4:]]
    assert seeds[:2] == seeds[2:] and seeds[0] != seeds[1]


def test_a_stream_has_usage_last_and_timings_once(plain):
    answer = plain.call(CHAT, {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = answer.json
    assert answer.text.endswith("data: [DONE]\n\n") and not any("timings" in chunk for chunk in chunks)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == ANSWER
    assert last["choices"] == [] and last["usage"] == plain.post(CHAT, messages=HELLO)["usage"]
    assert last["usage"]["completion_tokens"] == last["timings"]["predicted_n"] == len(ANSWER.encode()) + 1
    assert plain.post(CHAT, messages=HELLO, stream=True)[-1]["timings"]["prompt_n"] == last["usage"]["prompt_tokens"]


def test_a_stop_string_ends_the_request():
    with serving(scripted_model("one two" + " more" * 10**4, group=4, context=10**5)) as caller:
        step = caller.engine.step
        caller.engine.step = lambda: step() if caller.engine.stats().used_tokens < 100 else []
        answer = caller.post(MESSAGES, messages=HELLO, stop_sequences=["tw"])
        wait_until(lambda: caller.engine.aborted)
    assert (answer["content"], answer["usage"]["output_tokens"]) == ([{"type": "text", "text": "one "}], 6)
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "tw")


def test_cached_tokens_and_drafts_are_reported():
    model = scripted_model("ab")
    step = model.engine.step

    def caching_step():
        for output in (outputs := step()):
            output.cached_tokens, output.drafted, output.accepted = 7, 2, 1
        return outputs

    model.engine.step = caching_step
    with serving(model) as caller:
        chat = caller.post(CHAT, messages=HELLO)
        read, timings = chat["usage"]["prompt_tokens"] - 7, chat["timings"]
        assert chat["usage"]["prompt_tokens_details"] == {"cached_tokens": 7}
        assert [timings[key] for key in ("cache_n", "prompt_n", "draft_n", "draft_n_accepted")] == [7, read, 6, 3]
        assert caller.post(RESPONSES, input="Hi")["usage"]["input_tokens_details"] == {"cached_tokens": 7}
        usage = caller.post(MESSAGES, messages=HELLO, stream=True)[0]["message"]["usage"]
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (read, 7)
        metrics = dict(line[9:].split() for line in caller.call("/metrics").text.splitlines() if line[0] != "#")
    names = "prompt_tokens_total", "prompt_tokens_cached_total", "tokens_predicted_total", "requests_processing"
    assert [int(metrics[name]) for name in names] == [3 * read, 21, 9, 0]


@pytest.mark.parametrize("prompt", ["né", "end"])
def test_scoring_as_lm_eval_does(plain, prompt):
    """It drops the last entry, so there must be one even if the model ends the text."""
    body = {"prompt": [list(prompt.encode())], "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = plain.post(TEXT, **body)["choices"]
    scores = choice["logprobs"]
    assert scores["token_logprobs"] == [None, -0.5, -0.5, -0.5]
    assert scores["top_logprobs"] == [None, *({token: -0.5} for token in scores["tokens"][1:])]
    if prompt == "né":
        assert (scores["tokens"], scores["text_offset"]) == (["n", "bytes:\\xc3", "bytes:\\xa9", "D"], [0, 1, 2, 2])
    assert choice["text"] == {"né": "néD", "end": "end"}[prompt]
    assert plain.post(TEXT, **body, stream=True)[0]["choices"][0]["logprobs"] == scores


def test_chat_logprobs_cover_every_token(plain):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    entries = plain.post(CHAT, **body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == ANSWER
    assert [top["token"] for top in entries[0]["top_logprobs"]] == ["D", "E"]
    chunks = plain.post(CHAT, **body, stream=True)[1:-1]
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries


def test_a_model_with_no_vocabulary():
    with serving(Model("bare", ScriptedEngine(lambda request: [5, 6, 7], 300), None, {})) as caller:
        chunks = caller.post(TEXT, prompt=[1], max_tokens=3, stream=True, return_tokens=True)
        assert [chunk["choices"][0].get("tokens") for chunk in chunks] == [[5], [6], [7], None]
        *chunks, last = caller.post("/completion", prompt=[1], n_predict=2, stream=True)
        assert ([chunk["tokens"] for chunk in chunks], last["stop_type"]) == ([[5], [6]], "limit")
        assert "no tokenizer" in caller.call(CHAT, {"messages": HELLO}).json["error"]["message"]
        assert caller.call("/props").json["chat_template"] == ""


def test_tokenizer_routes(plain):
    prompt = plain.post("/apply-template", messages=HELLO)["prompt"]
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    tokens = plain.post("/tokenize", content=prompt)["tokens"]
    assert tokens == list(asked(plain, CHAT, messages=HELLO).prompt) and {START, END} < {*tokens}
    assert plain.post("/detokenize", tokens=tokens) == {"content": prompt}
    pieces = plain.post("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]


def test_a_last_message_from_the_assistant_is_continued(plain):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert prompt_of(asked(plain, MESSAGES, messages=messages)).endswith("assistant\nWell")
    assert prompt_of(asked(plain, CHAT, messages=messages, add_generation_prompt=True)).endswith("Well|\n|assistant\n")


def test_claude_code_keeps_its_prefix(qwen):
    def prompt(cch, *later):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{cch}; cch={cch};"}
        system, tools = [header, {"type": "text", "text": "Be brief."}], [{"type": "web_search_2025", "name": "search"}]
        body = {"system": system, "messages": [*HELLO, *later], "tools": tools, "thinking": {"type": "disabled"}}
        return prompt_of(asked(qwen, MESSAGES, **body))

    first = prompt("a1")
    assert first == "|system\nBe brief.|\n|user\nHi|\n|assistant\n"
    later = {"role": "assistant", "content": "Yes"}, {"role": "system", "content": "Note"}
    assert prompt("b2", *later) == first + "Yes|\n|user\nNote|\n|assistant\n"


def test_a_template_that_takes_late_system_messages_gets_them(plain):
    assert "|system\nNote" in prompt_of(asked(plain, CHAT, messages=[*HELLO, {"role": "system", "content": "Note"}]))


def test_what_codex_sends():
    def call(name, value):
        return f"<tool_call>\n<function={name}>\n<parameter=input>\n{value}\n</parameter>\n</function>\n</tool_call>"

    written = f"{call('patch', '  +x')}\n{call('mcp__docs__find', 3)}"
    find = {"type": "function", "name": "find", "parameters": {"properties": {"input": {"type": "integer"}}}}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch"}]
    tools.append({"type": "namespace", "name": "mcp__docs__", "tools": [find]})
    items = [{"role": "developer", "content": "Two."}, *HELLO]
    body = {"instructions": "One.", "tools": tools, "reasoning": {"effort": "none"}}
    with serving(family_model("qwen3.5", written)) as caller:
        events = caller.post(RESPONSES, input=items, stream=True, **body)
        patch, found = (event["item"] for event in events if event["type"] == "response.output_item.done")
        second = prompt_of(asked(caller, RESPONSES, input=[*items, patch, found], **body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", [patch, found])
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "  +x")
    assert (found["namespace"], found["name"], found["arguments"]) == ("mcp__docs__", "find", '{"input": 3}')
    assert "|system\nOne.\n\nTwo.|" in second and written.replace(">\n<tool", "><tool") in second
    assert "web_search" not in second


def test_thinking_switches(qwen):
    def message(**body):
        return qwen.post(CHAT, messages=HELLO, **body)["choices"][0]["message"]

    assert message() == {"role": "assistant", "reasoning_content": THOUGHT, "content": ANSWER}
    for switch in {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert message(**switch) == {"role": "assistant", "content": ANSWER}
    assert prompt_of(asked(qwen, MESSAGES, messages=HELLO, output_config={"effort": "low"})).startswith("low|")
    with serving(family_model("qwen3.5"), template_args={"enable_thinking": False}) as caller:
        assert len(caller.post(MESSAGES, messages=HELLO, thinking={"type": "enabled"})["content"]) == 1


def test_a_call_that_was_cut_off_is_no_call(qwen):
    limit = len(f"{THOUGHT}\n</think>\n\n{FAMILIES['qwen3.5'].written}") - 30
    (choice,) = qwen.post(CHAT, messages=HELLO, tools=TOOLS, max_tokens=limit)["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    answer = qwen.post(MESSAGES, messages=HELLO, tools=[{"name": "edit", "input_schema": SCHEMA}], max_tokens=limit)
    assert answer["stop_reason"] == "max_tokens" and "tool_use" not in {block["type"] for block in answer["content"]}
    answer = qwen.post(RESPONSES, input="Hi", tools=[{"type": "function", **TOOLS[0]["function"]}], max_tokens=limit)
    assert answer["status"] == "incomplete" and "function_call" not in {item["type"] for item in answer["output"]}


@pytest.mark.parametrize(
    "path, body",
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_a_response_format_is_enforced(path, body):
    def script(request):
        return json.dumps(ARGUMENTS | ({"line": "5"} if "wrong" in prompt_of(request) else {}))

    with serving(scripted_model(script)) as caller:
        assert caller.call(path, {"messages": HELLO, "input": HELLO, **body}).status == 200
        wrong = [{"role": "user", "content": "wrong"}]
        assert "Forbidden" in caller.call(path, {"messages": wrong, "input": wrong, **body}).text
