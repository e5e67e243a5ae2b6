"""Requests with their own settings join, leave, fail and are preempted, and each gets the reply that it gets alone."""

import threading
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.faults import wrapping_op
from tests.models import TOKENS, load_quickly, replanned, resized, smallest_qwen
from tritonkern.engine.pacing import PassTimes, PrefillPace
from tritonkern.engine.request import Request
from tritonkern.model.loading import load
from tritonkern.runtime.errors import NotFiniteError, TooLargeError
from tritonkern.runtime.registry import using_references
from tritonkern.sampling import Sampling

pytestmark = pytest.mark.usefixtures("references")
IDS = [token % 300 for token in TOKENS]
SAMPLINGS = (
    Sampling(),
    Sampling(1.0, top_k=20),
    Sampling(repetition_penalty=1.5, frequency_penalty=0.3, logit_bias={4: 20, 5: 20, 6: 20}),
)


@pytest.fixture(scope="module", params=["hybrid", "attention"])
def weights(request, device):
    """Dense, and small enough that a step of the references takes milliseconds."""
    hybrid = smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35")
    llama = resized("llama-tiny", pattern="*", hidden_size=64, heads=1, kv_heads=1, ffn=32, vocabulary=300)
    with using_references():
        is_hybrid = request.param == "hybrid"
        return load_quickly(hybrid if is_hybrid else llama, device, mtp=is_hybrid or None, context=64, batch=3)


@pytest.fixture
def engine(weights):
    return replanned(weights, page_size=16, pages=12).engine


class Odd:
    """A grammar of `count` tokens, each of which is odd if the last was even, and the other way round."""

    def __init__(self, count):
        self.left, self.last = count, 0

    def fill_masks(self, masks, drafts):
        for row, last in zip(masks, [self.last, *drafts], strict=True):
            row[:] = 0x55555555 if last % 2 else -0x55555556

    def advance(self, token):
        assert (token - self.last) % 2
        self.left, self.last = self.left - 1, token
        return not self.left


def run(engine, *requests, each_step=lambda step: None):
    """Each request's outputs."""
    outputs, step = defaultdict(list), 0
    for request in requests:
        engine.add(request)
    while engine.busy:
        for output in engine.step():
            assert not outputs[output.request] or outputs[output.request][-1].finish_reason is None
            outputs[output.request].append(output)
        each_step(step := step + 1)
    assert engine.stats()[:3] == (0, 0, 0) and not engine.steps.rows
    return outputs


def reply(outputs):
    return [token for output in outputs for token in output.tokens], outputs[-1].finish_reason


def alone(engine, request):
    return reply(run(engine, request)[request])


@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(1, 20), st.sampled_from(SAMPLINGS), st.booleans(), st.booleans()),
        min_size=2,
        max_size=5,
    ),
    st.integers(0, 9),
)
def test_a_reply_does_not_depend_on_the_requests_around_it(weights, cases, cancel_at):
    def requests(**options):
        return [
            Request(
                IDS[seed : seed + length], count, sampling, seed, {7}, Odd(9) if odd else None, lookup=lookup, **options
            )
            for seed, (length, count, sampling, odd, lookup) in enumerate(cases)
        ]

    def each_step(step):
        if step <= len(later):
            engine.add(later[step - 1])
        if step == len(later) + cancel_at:
            engine.abort(cancelled)

    engine, cancelled = replanned(weights, page_size=16, pages=7).engine, Request(IDS[:9], 55)
    expected, (first, *later) = [alone(engine, each) for each in requests(draft_length=0)], requests()
    outputs = run(engine, cancelled, first, each_step=each_step)
    assert [reply(outputs[each]) for each in (first, *later)] == expected


def test_preempted_requests_go_on_where_they_were(weights):
    """A bias leaves no near tie for the rounding of a second prefill to decide, so the penalty decides every token."""

    def requests(**options):
        sampling = Sampling(frequency_penalty=100, logit_bias={token: 1000 + 30 * token for token in range(3)})
        return [
            Request(IDS[seed : seed + 7], 20, sampling, logprobs=0, prompt_logprobs=0, **options) for seed in range(3)
        ]

    engine, waiting = replanned(weights, page_size=16, pages=5).engine, []
    expected, sharing = [alone(engine, each) for each in requests()], requests(share_passes=True, draft_length=0)
    outputs = run(engine, *sharing, each_step=lambda _: waiting.append(engine.stats().waiting))
    assert waiting[0] == 0 < max(waiting)
    for request, own in zip(sharing, expected, strict=True):
        assert reply(outputs[request]) == own
        assert [each.token for output in outputs[request] for each in output.logprobs] == own[0]
        assert [each.token for output in outputs[request] for each in output.prompt_logprobs] == request.prompt[1:]


@pytest.mark.parametrize("share_passes", [False, True])
def test_logprobs_are_those_of_the_raw_logits(weights, share_passes):
    model = replanned(weights, largest_micro_batch=13)
    options = {
        "logprobs": 3,
        "prompt_logprobs": 2,
        "presence_penalty": 1,
        "share_passes": share_passes,
        "stop_tokens": (),
    }
    prompts = [IDS[:20], IDS[20:24], IDS[30:31]]
    for prompt, result in zip(prompts, model.generate_batch(prompts, 6, 1.0, seed=1, **options), strict=True):
        expected = model.logits(prompt + result.tokens[:-1]).log_softmax(1).cpu()
        given = [each for each in result.prompt_logprobs if each] + result.logprobs
        assert [each.token for each in given] == prompt[1:] + result.tokens
        near = {"abs": 0.1 if model.device.type == "cuda" else 1e-4}
        for row, (token, logprob, top) in zip(expected, given, strict=True):
            assert logprob == pytest.approx(row[token].item(), **near)
            assert [value for _, value in top] == pytest.approx(row.topk(len(top)).values.tolist(), **near)


def test_a_grammar_ends_a_reply_and_drafts_obey_it(engine):
    expected = alone(engine, Request(IDS[:5], 30, SAMPLINGS[2], constraint=Odd(20), draft_length=0))
    request = Request(IDS[:5], 30, SAMPLINGS[2], constraint=Odd(20), lookup=True, draft_length=3)
    outputs = run(engine, request)[request]
    assert reply(outputs) == expected and (len(expected[0]), expected[1]) == (20, "stop")
    assert sum(output.accepted for output in outputs)


def test_prefixes_are_shared_up_to_a_boundary_and_never_overwritten(engine):
    def cached_and_logprobs(prompt, **options):
        (outputs,) = run(engine, Request(prompt, 3, logprobs=4, **options)).values()
        return outputs[0].cached_tokens, [value for _, value in outputs[0].logprobs[0].top]

    first, branch = IDS[:40], IDS[:21] + IDS[50:60]
    is_recurrent, near = engine.runner.cache.is_recurrent, 0.1 if engine.plan.device.type == "cuda" else 1e-4
    for prompt, cached in (first, 0), (branch, 20 if is_recurrent else 21), (first, 39 + is_recurrent), (IDS[:45], 40):
        result = cached_and_logprobs(prompt, cache_prompt=True, boundaries=[20])
        assert result == (cached, pytest.approx(cached_and_logprobs(prompt)[1], abs=near))


def test_a_long_prompt_is_read_between_the_steps_of_a_running_reply(engine, monkeypatch):
    monkeypatch.setattr(engine.prefilling.pace, "budget", 10)
    running, long = Request(IDS[:3], 20, draft_length=0), Request(IDS[:60], 1, share_passes=True, draft_length=0)
    engine.add(running), engine.step(), engine.add(long)
    steps = [{output.request for output in engine.step() if output.tokens} for _ in range(6)]
    assert steps == [{running}] * 5 + [{running, long}]


def test_the_pause_follows_the_device_s_speed():
    pace, budgets = PrefillPace(), []
    for tokens, seconds in (4096, 0.08), (4096, 0.2), (3, 0.005), (256, 2):
        pace.note(tokens, seconds)
        budgets.append(pace.budget)
    assert budgets == [5120, 2048, 2048, 256]


@pytest.mark.parametrize(("launch_seconds", "served"), [(3.0, [[0], [1], [2]]), (1.5, [[0, 1, 2]])])
def test_a_few_short_prompts_take_their_own_graphs_if_a_shared_pass_is_slow_to_launch(engine, launch_seconds, served):
    engine.prefilling.pace.times = PassTimes([16, 1023], [1.0, 2.0], launch_seconds)
    for index in range(3):
        engine.add(Request(IDS[index : 9 - index], 1, share_passes=True, index=index))
    assert [sorted(output.request.index for output in engine.step()) for _ in served] == served


def failing_at(token, fail):
    def embed(call, args):
        rows = call(args)
        return rows if args["ids"] is None else fail(rows, args["ids"].view(*rows.shape[:-1], 1) == token)

    return wrapping_op("expand", embed)


def run_out_of_memory(rows, chosen):
    if chosen.any():
        raise torch.OutOfMemoryError("planted")
    return rows


class BrokenGrammar(Odd):
    def advance(self, token):
        raise KeyError("planted")


@pytest.mark.parametrize(
    ("fail", "options", "error"),
    [
        (run_out_of_memory, {}, torch.OutOfMemoryError),
        (lambda rows, chosen: rows.masked_fill(chosen, torch.nan), {}, NotFiniteError),
        (lambda rows, chosen: rows, {"constraint": BrokenGrammar(9)}, KeyError),
    ],
)
def test_a_request_that_fails_harms_no_other(weights, fail, options, error):
    """The last request gets the slot and the pages that the failed one leaves full of NaN."""
    engine = replanned(weights, page_size=16, pages=8, graphs=False).engine
    sampling = Sampling(frequency_penalty=100, logit_bias={token: 1000 + 30 * token for token in range(3)})
    sound = [Request([9] * length, 6, sampling, share_passes=True) for length in (5, 18, 3)]
    expected, faulty = [alone(engine, each) for each in sound], Request([299] * 15, 6, share_passes=True, **options)
    with failing_at(299, fail):
        outputs = run(engine, sound[0], faulty, *sound[1:])
    assert [outputs[each][-1].error for each in sound] == [None] * 3
    assert [reply(outputs[each]) for each in sound] == expected
    assert outputs[faulty][-1].finish_reason == "error" and isinstance(outputs[faulty][-1].error, error)


def test_requests_go_on_after_an_interrupt(weights):
    def interrupt(call, args):
        raise KeyboardInterrupt

    engine = replanned(weights, graphs=False).engine
    request = Request(IDS[:5], 8, Sampling(frequency_penalty=100, logit_bias={1: 1000, 2: 1030}), draft_length=0)
    expected = alone(engine, request)
    engine.add(request)
    before = engine.step() + engine.step()
    with wrapping_op("attention", interrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    assert reply(before + run(engine)[request]) == expected


def test_bad_requests_are_refused_and_change_nothing(engine):
    for request, error, message in [
        (Request([], 1), ValueError, "the prompt is empty"),
        (Request([300], 1), ValueError, "token id 300 is outside"),
        (Request([1, 2**64], 1), ValueError, "token id 18446744073709551616 is outside"),
        (Request(IDS[:65], 1), TooLargeError, "65 tokens do not fit the context of 64"),
        (Request([1], 1, Sampling(logit_bias={-1: 2})), ValueError, "token id -1 of logit_bias"),
        (Request([1], 1, logprobs=21), ValueError, "logprobs is 21"),
    ]:
        with pytest.raises(error, match=message):
            engine.add(request)
    assert not engine.busy and engine.step() == []


def in_threads(*functions):
    results = [None] * len(functions)

    def call(index):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
            results[index] = functions[index]()

    threads = [threading.Thread(target=call, args=[index]) for index in range(len(functions))]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    return results


@pytest.mark.large
def test_threads_on_their_own_streams_get_the_same_results(weights):
    def call():
        return [(weights.generate(IDS[:9], 20).tokens, weights.logits(IDS[:9]).tolist()) for _ in range(5)]

    assert in_threads(call, call, call) == [call()] * 3


@pytest.mark.large
def test_a_model_loads_and_captures_while_another_generates(device, monkeypatch):
    def load_and_generate():
        return [load(smallest_qwen(), device, context=64).generate(IDS[:9], 20).tokens for _ in range(2)]

    monkeypatch.delenv("TRITONKERN_NO_WARMUP", raising=False)
    expected, model = load_and_generate(), load(smallest_qwen(), device, context=64)
    results = in_threads(
        load_and_generate, load_and_generate, lambda: {tuple(model.generate(IDS[:9], 20).tokens) for _ in range(300)}
    )
    assert results == [expected, expected, {tuple(expected[0])}]


def test_saved_states_keep_the_memory_that_was_allocated_for_them(weights):
    engine = replanned(weights, saved_states=2 * weights.mtp).engine
    engine.allocate_prefix_cache()
    saved = engine.runner.cache.saved_logits
    addresses = {number: logits.data_ptr() for number, logits in saved.items()}
    run(engine, *(Request(IDS[first : first + 5], 3, cache_prompt=True) for first in range(3)))
    assert {number: logits.data_ptr() for number, logits in saved.items()} == addresses
    assert len(addresses) == 2 * weights.mtp
