"""The loop that generates tokens."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tritonkern.model.runner import Runner
from tritonkern.model.sampling import Sampling


@dataclass(frozen=True)
class Generation:
    """`tokens` are the new ids, without the stop token; `text` is None for a file with no tokenizer.

    `finish_reason` is "stop", "length" (max_tokens) or "context". `time_to_first_token` is in seconds, and
    `tokens_per_second` counts the tokens after the first; each is None where there were too few tokens.
    """

    tokens: list[int]
    text: str | None
    finish_reason: str
    prompt_tokens: int
    time_to_first_token: float | None
    tokens_per_second: float | None


def _choices(runner: Runner, prompt: Tensor, count: int, choose: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    """`count` tokens, each [1] on the device."""
    if count:
        runner.clear()
        yield (token := choose(runner.prefill(prompt)))
        for _ in range(count - 1):
            yield (token := choose(runner.decode(token[None])[:, 0]))


def _read_behind(tokens: Iterator[Tensor]) -> Iterator[int]:
    """Each token is read once the step after it is queued, so the GPU never waits for the host."""

    def read(copy: Tensor, copied: torch.cuda.Event) -> int:
        copied.synchronize()
        return int(copy)

    waiting = None
    for token in tokens:
        previous = waiting
        waiting = token.to("cpu", non_blocking=True), torch.cuda.current_stream(token.device).record_event()
        if previous:
            yield read(*previous)
    if waiting:
        yield read(*waiting)


def generate(
    runner: Runner,
    prompt: Tensor,
    max_tokens: int,
    sampling: Sampling,
    generator: torch.Generator,
    stop_tokens: Collection[int],
    on_token: Callable[[int], object],
) -> Generation:
    """Continue `prompt` [T] from an empty state. The result has no text."""
    began = time.perf_counter()
    runner.reserve(len(prompt))
    # The last token is never fed back, so it needs no room.
    count = min(max_tokens, runner.plan.context - len(prompt) + 1)
    finish_reason = "length" if count == max_tokens else "context"
    choices = _choices(runner, prompt, count, lambda logits: sampling.choose(logits, generator))
    tokens, times = [], []
    for token in _read_behind(choices) if prompt.is_cuda else map(int, choices):
        times.append(time.perf_counter())
        if token in stop_tokens:
            finish_reason = "stop"
            break
        tokens.append(token)
        on_token(token)
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return Generation(tokens, None, finish_reason, len(prompt), times[0] - began if times else None, rate)
