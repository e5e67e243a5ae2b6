"""The model's calls on a scripted engine: stop strings, streams and threads."""

import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scripted import END, scripted_model, vocabulary
from tritonkern.engine.decode_step import Drafter
from tritonkern.model import driver
from tritonkern.model.options import Options
from tritonkern.runtime.errors import NotFiniteError

WORDS = [b"ab", b"bab", b"c\xe2", b"\x82\xaca"]


def echo(request):
    return list(request.prompt)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*b"abc\xe2", 258, 259, 260, 261]), max_size=12),
    st.lists(st.text("abc€", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stop_strings(script, stop):
    outcomes = []
    for group in 1, 3, 20:
        model, seen = scripted_model(script, vocabulary(words=WORDS), group=group), []
        result = model.generate("x", stop=stop, logprobs=0, on_token=lambda *pair, seen=seen: seen.append(pair))
        pieces = list(model.stream("x", stop=stop, logprobs=0))
        assert "".join(text for _, text in seen) == "".join(piece.text for piece in pieces) == result.text
        assert [token for token, _ in seen] == [token for piece in pieces for token in piece.tokens] == result.tokens
        assert [entry.token for piece in pieces for entry in piece.logprobs] == result.tokens
        assert not model.engine.busy
        outcomes.append((seen, result.stop_string, result.finish_reason, result.logprobs))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    texts = [model.tokenizer.decode(script[:count]) for count in range(len(script) + 1)]
    count = next((count for count, text in enumerate(texts) if any(word in text for word in stop)), len(script))
    ends = [texts[count].index(word) for word in stop if word in texts[count]]
    assert (result.tokens, result.text) == (script[:count], texts[count][: min(ends, default=None)])
    assert texts[count].startswith(result.text + result.stop_string) if ends else result.stop_string is None


def test_an_error_comes_after_the_tokens_before_it_and_not_after_a_stop_string():
    model, seen = scripted_model(["ab.", NotFiniteError("broken")], group=8), []
    with pytest.raises(NotFiniteError):
        model.generate("x", on_token=lambda _, text: seen.append(text))
    assert seen == ["a", "b", "."]
    assert model.generate("x", stop=".").text == "ab"


def test_results():
    model = scripted_model("abc")
    result = model.generate("xyz", logprobs=2, prompt_logprobs=0)
    assert (result.text, result.content, result.reasoning, result.finish_reason) == ("abc", "abc", "", "stop")
    assert [len(entry.top) for entry in result.logprobs] == [2, 2, 2]
    assert [entry.token for entry in result.prompt_logprobs] == list(b"yz")
    assert result.time_to_first_token > 0 < result.tokens_per_second
    empty = model.generate("xyz", 0)
    assert (empty.tokens, empty.text, empty.finish_reason, empty.prompt_tokens) == ([], "", "length", 3)
    assert empty.time_to_first_token is empty.tokens_per_second is empty.logprobs is None
    assert model.generate("x", 5, stop_tokens=()).tokens == [*b"abc", END, END]
    assert torch.equal(model.logits([1] * 9)[:, 5], torch.arange(5.0, 14))


def test_what_the_engine_is_asked():
    model = scripted_model("a", lookup=True)
    model.generate_batch(["x", "y"], seed=3, top_k=5)
    model.generate("x", seed=3, drafter=Drafter(), share_passes=True)
    model.conversation().send("x", lookup=False)
    first, second, custom, turn = model.engine.added
    assert first.seed == custom.seed != second.seed and (second.index, second.sampling.top_k) == (1, 5)
    flags = [(each.lookup, each.share_passes, each.cache_prompt) for each in (first, custom, turn)]
    assert flags == [(True, False, False), (False, True, False), (False, False, True)]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        *((TypeError, {"stop": stop}) for stop in ([13], 13, b"a")),
        *((ValueError, {"stop": stop}) for stop in ("", ["a"] * 65, "a" * 1025, "\ud800")),
        (ValueError, {"logprobs": 21}),
        (TypeError, {"json_schema": "{}"}),
        (TypeError, {"cache_prompt": "no"}),
        (ValueError, {"json_schema": {}, "grammar": ""}),
        (ValueError, {"tool_choice": "any"}),
        (ValueError, {"tool_choice": "required"}),
        (ValueError, {"tool_choice": {"function": {"name": "g"}}, "tools": [{"name": "f"}]}),
        (ValueError, {"tools": [{"name": "f"}]}),
        (ValueError, {"template_args": {"enable_thinking": False}}),
        (ValueError, {"continue_final_message": True}),
    ],
)
def test_a_bad_option_is_named_before_a_stream_starts(error, options):
    with pytest.raises(error, match=f"^{next(iter(options))} "):
        scripted_model("a").stream("x", **options)


def test_a_bad_prompt_is_refused_before_any_runs():
    model = scripted_model("a")
    with pytest.raises(ValueError, match="empty"):
        model.generate_batch(["x"] * 20 + [""])
    assert model.engine.added == []


def test_a_long_batch_keeps_its_order_and_lets_others_in():
    model, prompts = scripted_model(echo, slots=2), [f"prompt {index}" * (index % 3 + 1) for index in range(20)]
    waiting = []
    results = model.generate_batch(prompts, on_token=lambda *_: waiting.append(model.engine.stats().waiting))
    assert [result.text for result in results] == prompts and max(waiting) == 2


def test_every_way_to_leave_aborts_the_request():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = scripted_model("a" * 50)
    kept = model.stream("x")
    for _ in kept:
        break
    assert not model.engine.busy and kept.result is None
    next(model.stream("x"))
    assert not model.engine.busy
    with pytest.raises(KeyboardInterrupt) as caught:  # whose traceback keeps the call's frames alive
        model.generate_batch(["x", "y"], on_token=interrupt)
    assert caught.traceback and not model.engine.busy and len(model.engine.aborted) == 4


def test_a_stream_that_is_collected_inside_a_step():
    def script(request):
        gc.collect()
        return "a" * 50

    model = scripted_model(script)
    gc.disable()
    try:
        next(stream := model.stream("x"))
        cycle = [stream]
        cycle.append(cycle)
        del stream, cycle
        assert model.generate("y", 3).text == "aaa"
    finally:
        gc.enable()
    assert model.engine.aborted == model.engine.added[:1]


@pytest.mark.parametrize("slots", [1, 2])
def test_the_body_of_a_stream_loop_may_call_the_model(slots):
    model = scripted_model(echo, slots=slots)
    stream = model.stream("abc")
    assert [model.generate(piece.text * 2).text for piece in stream if piece.text] == ["aa", "bb", "cc"]
    assert stream.result.text == "abc"


def test_callbacks_must_not_call_the_model():
    model = scripted_model("abc")
    chat, stream = model.conversation(), model.stream("x")
    for call in model.generate, model.stream, chat.send, lambda _: model.logits([1]), lambda _: next(stream):
        with pytest.raises(RuntimeError, match="must not call the model"):
            chat.send("x", on_token=lambda *_, call=call: call("y"))
    inside = scripted_model(lambda request: inside.generate("y").text)
    with pytest.raises(RuntimeError, match="must not call the model"):
        inside.generate("x")
    assert chat.messages == [] and model.generate("x").text == "abc"


def test_threads_share_steps_and_one_failure_reaches_no_other():
    model = scripted_model(lambda request: ["a", NotFiniteError()] if request.prompt[0] == 48 else echo(request))
    everybody = threading.Barrier(4)

    def call(index):
        threads = set()

        def on_token(*_):
            if not threads:
                everybody.wait(30)  # which only callbacks that run outside the engine's lock can pass
            threads.add(threading.get_ident())

        text = model.generate(str(index) * 300, 400, on_token=on_token).text
        return text, threads == {threading.get_ident()}

    with ThreadPoolExecutor(4) as pool:
        failing, *others = [pool.submit(call, index) for index in range(4)]
    assert isinstance(failing.exception(), NotFiniteError)
    assert [each.result() for each in others] == [(str(index) * 300, True) for index in (1, 2, 3)]
    assert model.engine.widest >= 3


def test_an_interrupt_at_any_call_of_the_driver_harms_no_other_request():
    """Python raises KeyboardInterrupt where a function starts and where a call into C returns."""

    def profile(frame, event, _):
        is_driver = frame.f_code.co_filename == driver.__file__
        if is_driver and event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():  # noqa: B007
        model, events = scripted_model(echo), itertools.count()
        first = next(other := model.stream("abcdef"))
        sys.setprofile(profile)
        try:
            model.generate("xy")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert first.text + "".join(piece.text for piece in other) == "abcdef"
        assert model.generate("z").text == "z"
    assert moment > 30


def test_threads_take_turns_in_a_conversation():
    model = scripted_model(lambda request: f"{len(request.prompt)} " * 100)
    chat = model.conversation()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(chat.send, "abcd"))
    assert len({result.prompt_tokens for result in results}) == 4
    for turn, request in enumerate(model.engine.added):
        assert request.prompt == model.tokenizer.encode_chat(chat.messages[: 2 * turn + 1])


def test_a_caller_that_steps_the_engine_itself():
    model = scripted_model("ab.cd", group=4)
    reply = model.prepare("x", Options(stop="."))
    model.engine.add(reply.request)
    (output,) = model.engine.step()
    assert [piece.text for piece in reply.feed(output)] == ["a", "b", ""]
    assert reply.done and output.finish_reason is None and reply.result().stop_string == "."


def test_recommended_sampling():
    keys = {"temp": 0.6000000238, "top_k": 20, "top_p": 0.0, "min_p": "low", "mirostat": 2}
    model = scripted_model("", vocabulary() | {f"general.sampling.{key}": value for key, value in keys.items()})
    assert model.recommended_sampling == {"temperature": 0.6, "top_k": 20}
