"""The openai and anthropic packages hold a conversation with a tool, on each API and each family's calls."""

import json

import anthropic
import openai
import pytest

from tests.server.families import (
    ANSWER,
    ARGUMENTS,
    FAMILIES,
    RESULT,
    SCHEMA,
    THOUGHT,
    family_model,
    prompt_of,
)
from tests.server.serving import HELLO, PATIENCE, process, serving, wait_until

KEY = "sk-test-secret"


def clients(caller, key=KEY):
    options = {"api_key": key, "max_retries": 0}
    return openai.OpenAI(base_url=caller.url + "/v1", **options), anthropic.Anthropic(base_url=caller.url, **options)


def chat_turns(client, stream, **options):
    def ask(messages):
        tool = {"type": "function", "function": {"name": "edit", "parameters": SCHEMA, "strict": True}}
        request = {"model": "any", "messages": messages, "tools": [tool]}
        if not stream:
            return client.chat.completions.create(**request, **options).choices[0]
        with client.chat.completions.stream(**request, **options) as events:
            return events.get_final_completion().choices[0]

    first = ask(HELLO)
    (call,), options = first.message.tool_calls, {}
    second = ask([*HELLO, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    assert (first.finish_reason, second.finish_reason, call.function.name) == ("tool_calls", "stop", "edit")
    return getattr(first.message, "reasoning_content", ""), json.loads(call.function.arguments), second.message.content


def responses_turns(client, stream, **options):
    def ask(items):
        request = {
            "model": "any",
            "input": items,
            "tools": [{"type": "function", "name": "edit", "parameters": SCHEMA}],
        }
        if not stream:
            return client.responses.create(**request, **options)
        with client.responses.stream(**request, **options) as events:
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in events.get_final_response().output]
            return events.get_final_response()

    first = ask(HELLO)
    (*thoughts, call), options = first.output, {}
    second = ask([*HELLO, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    assert (first.status, second.status, call.name) == ("completed", "completed", "edit")
    return "".join(each.content[0].text for each in thoughts), json.loads(call.arguments), second.output_text


def messages_turns(client, stream, **options):
    def ask(messages):
        tools = [{"name": "edit", "input_schema": SCHEMA}]
        request = {"model": "any", "max_tokens": 999, "messages": messages, "tools": tools}
        if not stream:
            return client.messages.create(**request, **options)
        with client.messages.stream(**request, **options) as events:
            return events.get_final_message()

    first = ask(HELLO)
    (*thoughts, call), options = first.content, {}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask([*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (first.stop_reason, second.stop_reason, call.name) == ("tool_use", "end_turn", "edit")
    return "".join(each.thinking for each in thoughts), call.input, second.content[-1].text


def conversations(caller):
    """Each API's, whole and with the tool left to the model, and then streamed and with the tool forced."""
    gpt, claude = clients(caller)
    for turns, client, forced in (
        (chat_turns, gpt, {"type": "function", "function": {"name": "edit"}}),
        (responses_turns, gpt, {"type": "function", "name": "edit"}),
        (messages_turns, claude, {"type": "tool", "name": "edit"}),
    ):
        yield turns(client, False)
        yield turns(client, True, tool_choice=forced)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_is_called_and_its_result_read(name):
    family = FAMILIES[name]
    with serving(family_model(name, group=3)) as caller:
        assert list(conversations(caller)) == [(THOUGHT * family.thinks, ARGUMENTS, ANSWER)] * 6
    first, second = (list(map(prompt_of, caller.engine.added[start::2])) for start in (0, 1))
    # Every API gives the template the same chat, and a call renders as it was written, so the prefix can be reused.
    assert len(set(first)) == len(set(second)) == 1
    assert second[0].startswith(first[0] + f"{THOUGHT}\n</think>\n\n" * family.thinks + family.written)
    assert all(request.constraint for request in caller.engine.added[2::4])


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the openai package says so of completions
def test_a_real_process(tmp_path):
    (keys := tmp_path / "keys").write_text(f"# ours\n{KEY}\n")
    flags = "--api-key-file", keys, "--alias", "tiny", "--temp", 0.25, "-np", -1, "--jinja", "-fa", "on", "-ngl", 99
    with process(tmp_path / "log", "slow", *flags, ready=False) as caller:
        assert caller.call("/health").json["error"] == {
            "code": 503,
            "message": "Loading model",
            "type": "unavailable_error",
        }
        caller.process.stdin.write(b"\n")
        caller.process.stdin.flush()
        wait_until(lambda: caller.call("/health").status == 200)

        assert list(conversations(caller)) == [(THOUGHT, ARGUMENTS, ANSWER)] * 6
        gpt, claude = clients(caller)
        assert [model.id for model in gpt.models.list()] == ["tiny"]
        chunks = gpt.completions.create(model="any", prompt="Say", stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == ANSWER
        counted = claude.messages.count_tokens(model="any", messages=HELLO).input_tokens
        assert counted == gpt.chat.completions.create(model="any", messages=HELLO).usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="temperature"):
            gpt.chat.completions.create(model="any", messages=HELLO, temperature=-1)
        with pytest.raises(anthropic.AuthenticationError):
            clients(caller, "wrong")[1].messages.create(model="any", max_tokens=1, messages=HELLO)
        props = caller.call(f"/props?key={KEY}", headers={"X-Api-Key": KEY})
        assert props.json["default_generation_settings"]["params"]["temperature"] == 0.25

        # SIGTERM, in the middle of a reply.
        chunks = iter(gpt.completions.create(model="any", prompt="endless", stream=True))
        next(chunks)
        caller.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert caller.process.wait(PATIENCE) == 0
    lines = caller.log.read_text().splitlines()
    assert sum(" POST " in line or " GET " in line for line in lines) == len(lines) - 2 == 20
    assert not any(secret in text for secret in (KEY, RESULT, "endless") for text in (*lines, props.text))
