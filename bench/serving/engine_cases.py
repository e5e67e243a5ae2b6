"""The cases of bench/engine.py. Each yields named figures, and divides its sizes by `shrink`."""

import inspect
import random
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import Any

import psutil
import torch
import triton

from bench.serving.workloads import Prompts
from tritonkern.engine.request import Request
from tritonkern.model.model import Model
from tritonkern.sampling import Sampling
from tritonkern.timing.block_check import CheckError
from tritonkern.timing.clocks import seconds

Figures = Iterator[tuple[str, float]]
REPEATS = 3
PLAIN: dict[str, Any] = {"lookup": False, "stop_tokens": ()}
# Random weights never close a long array of their own accord.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "maximum": 99}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}
EDITS = (
    ("indent", "Rename the variable `text` to `source`"),
    ("wrap", "Change the default width to 80"),
    ("shorten", "Rename the function to `truncate`"),
    ("dedent", "Rename the variable `margin` to `common`"),
)


def prompts_together(model: Model, prompts: Prompts, shrink: int) -> Figures:
    def rate(count: int, length: int) -> float:
        def run() -> float:
            batch = [prompts.take(length) for _ in range(count)]
            return seconds(lambda: model.generate_batch(batch, 1, share_passes=True, **PLAIN), model.device)

        return count * length / median(run() for _ in range(REPEATS))

    yield f"one prompt of {16384 // shrink:,}, tokens/s", (one := rate(1, 16384 // shrink))
    yield f"48 prompts of {512 // shrink}, tokens/s", (many := rate(48, 512 // shrink))
    yield "the second over the first", many / one


def pause(model: Model, prompts: Prompts, shrink: int) -> Figures:
    engine, running = model.engine, Request(prompts.take(16), 4096, share_passes=True)
    long, times = Request(prompts.take(65536 // shrink), 1, cache_prompt=True, share_passes=True), []
    engine.add(running)
    for _ in range(10):
        engine.step()
    engine.add(long)
    times.append(time.perf_counter())
    while long not in (served := {output.request for output in engine.step() if output.tokens}):
        times += [time.perf_counter()] * (running in served)
    times.append(time.perf_counter())
    engine.abort(running)
    yield f"the longest pause beside a prompt of {len(long.prompt):,}, ms", 1e3 * max(b - a for a, b in pairwise(times))
    yield "that prompt, tokens/s", len(long.prompt) / (times[-1] - times[0])


def controls(model: Model, prompts: Prompts, shrink: int) -> Figures:
    """A large penalty stands for text in which nothing repeats, so the lookup is compared with that."""
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1}
    new = {"presence_penalty": 1000}
    cases: dict[str, dict[str, Any]] = {
        "greedy": {},
        "penalties and top-p": {"temperature": 0.8, "top_p": 0.9, **penalties},
        "and top-k": {"temperature": 0.8, "top_p": 0.9, "top_k": 20, **penalties},
        "logprobs": {"logprobs": 5},
        "a JSON schema": {"json_schema": SCHEMA, "stop_tokens": None},
        "nothing repeats": new,
        "nothing repeats, with lookup": new | {"lookup": True},
    }
    prompt, rates = prompts.take(2048 // shrink), {name: list[float]() for name in cases}
    for _ in range(REPEATS):
        for name, options in cases.items():
            rates[name].append(model.generate(prompt, max(128 // shrink, 4), **PLAIN | options).tokens_per_second or 0)
    yield from ((f"{name}, tokens/s", median(each)) for name, each in rates.items())


def soak(model: Model, prompts: Prompts, shrink: int) -> Figures:
    """Requests of mixed lengths, settings and prefixes, of which a tenth are cancelled at some step."""
    engine, chance, total = model.engine, random.Random(0), 10000 // shrink
    starts, samplings = [prompts.take(400) for _ in range(20)], [Sampling(), Sampling(0.8, 20, 0.9, presence_penalty=1)]
    counts, cancel_at, ends, memory = dict[Request, int](), dict[Request, int](), Counter[str](), []
    compiled: list[object] = []
    triton.knobs.runtime.jit_cache_hook = lambda **call: compiled.append(call["repr"])
    for number in range(total + 1):
        while len(counts) > 2 * engine.plan.slots * (number < total):
            for output in engine.step():
                counts[output.request] += len(output.tokens)
                if output.finish_reason:
                    ends["whole" if counts.pop(output.request) == output.request.max_tokens else "wrong"] += 1
            for request in [each for each, at in cancel_at.items() if counts.get(each, at) >= at]:
                del cancel_at[request]
                engine.abort(request)
                ends["cancelled"] += counts.pop(request, None) is not None
        if number in (total // 4, total):
            memory.append((torch.cuda.memory_reserved() >> 20, psutil.Process().memory_info().rss >> 20))
        if number < total:
            shared = chance.choice(starts)[: chance.choice((0, 0, 0, 150, 400))]
            request = Request(
                shared + prompts.take(1 + int(chance.expovariate(1 / 30))), chance.randint(1, 12),
                chance.choice(samplings), number, logprobs=chance.choice((None,) * 9 + (3,)), cache_prompt=True,
                share_passes=True, lookup=engine.plan.drafting.lookup,
            )  # fmt: skip
            engine.add(request)
            counts[request] = 0
            cancel_at |= {request: chance.randrange(request.max_tokens)} if number % 10 == 0 else {}
    triton.knobs.runtime.jit_cache_hook = None
    if ends["wrong"] or ends.total() != total or any(engine.stats()[:3]):
        raise CheckError(f"of {total:,} requests, not every one is accounted for: {dict(ends)}")
    yield from (("whole replies", ends["whole"]), ("cancelled", ends["cancelled"]), ("compiles", len(compiled)))
    for name, before, after in zip(("GPU memory", "RSS"), *memory, strict=True):
        yield from ((f"{name} after a quarter, MiB", before), (f"{name} at the end, MiB", after))


def edits(model: Model, prompts: Prompts, shrink: int) -> Figures:
    """It needs real weights. The files are functions of Python's `textwrap`."""
    tokens, steps, times = 0, 0, [0.0, 0.0]
    for name, change in EDITS:
        source = inspect.getsource(getattr(textwrap, name))
        request = f"```python\n{source}```\n\n{change}, and write out the whole function again."
        messages = [{"role": "user", "content": request}]
        plain, drafted = (model.generate(messages, 400 // shrink, lookup=lookup) for lookup in (False, True))
        if plain.tokens != drafted.tokens:
            raise CheckError(f"lookup drafts changed the edit of {name}")
        own_steps = len(plain.tokens) - drafted.drafts_accepted
        yield f"{name}, tokens a step", len(plain.tokens) / own_steps
        tokens, steps = tokens + len(plain.tokens), steps + own_steps
        for index, result in enumerate((plain, drafted)):
            times[index] += len(result.tokens) / (result.tokens_per_second or 1)
    yield from (("all, tokens a step", tokens / steps), ("speed against no drafts", times[0] / times[1]))


CASES: dict[str, Callable[[Model, Prompts, int], Figures]] = {
    "prompts": prompts_together,
    "pause": pause,
    "controls": controls,
    "soak": soak,
    "edits": edits,
}
