"""The host's side of generation. It queues a decode step before it reads the last, so the GPU never waits for it."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tritonkern.engine.decode_step import DecodeSteps, Drafter, Readback, StepResult
from tritonkern.engine.runner import Runner
from tritonkern.runtime.checks import as_count, as_integer, as_token_ids
from tritonkern.runtime.errors import NotFiniteError
from tritonkern.sampling.settings import Sampling, row_seeds


@dataclass(frozen=True)
class Options(Sampling):
    """How to generate. `stop_tokens=None` is the file's own, and `draft_length=None` follows the acceptance seen."""

    max_tokens: int = 128
    seed: int | None = None
    stop_tokens: Collection[int] | None = None
    draft_length: int | None = None
    drafter: Drafter = field(default_factory=Drafter)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._convert("max_tokens", as_count)
        for name, convert in ("seed", as_integer), ("draft_length", as_count), ("stop_tokens", as_token_ids):
            if getattr(self, name) is not None:
                self._convert(name, convert)
        if not isinstance(self.drafter, Drafter):
            raise TypeError(f"drafter must be an instance of Drafter, not {type(self.drafter).__name__}")


@dataclass(frozen=True)
class Generation:
    """`tokens` are the new ids, without the stop token; `text` is None for a file with no tokenizer.

    `finish_reason` is "stop", "length" (max_tokens) or "context". `time_to_first_token` is in seconds, and
    `tokens_per_second` counts the tokens after the first; each is None where there were too few tokens.
    `cached_tokens` of the prompt were already in the cache.
    """

    tokens: list[int]
    text: str | None
    finish_reason: str
    prompt_tokens: int
    time_to_first_token: float | None
    tokens_per_second: float | None
    drafts_made: int = 0
    drafts_accepted: int = 0
    cached_tokens: int = 0


@dataclass
class _Request:
    """`count` is the most tokens that it can have. Each of its `queued` steps gives it one at least."""

    index: int
    prompt: Tensor
    count: int
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    stopped: bool = False
    queued: int = 0
    drafted: int = 0
    accepted: int = 0

    def result(self, began: float, max_tokens: int) -> Generation:
        reason, times = "stop" if self.stopped else "length" if self.count == max_tokens else "context", self.times
        rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
        first = times[0] - began if times else None
        return Generation(self.tokens, None, reason, len(self.prompt), first, rate, self.drafted, self.accepted)


def prefill_afresh(runner: Runner, prompt: Tensor, slot: int) -> Tensor:
    runner.clear(slot)
    return runner.prefill(prompt, slot)


class Loop:
    """One call's requests. A prompt waits for a free slot; `prefill` puts it there, and returns its last logits."""

    def __init__(
        self,
        steps: DecodeSteps,
        options: Options,
        on_token: Callable[[int, int], object],
        prefill: Callable[[Runner, Tensor, int], Tensor] = prefill_afresh,
    ) -> None:
        self.steps, self.runner, self.options = steps, steps.runner, options
        self.on_token, self.prefill = on_token, prefill
        self.stop_tokens = frozenset(options.stop_tokens or ())
        self.active: dict[int, _Request] = {}
        # Each readback with its requests, by their row in it. That of a request's first token has a batch of 0.
        self.queue: deque[tuple[Readback, dict[int, _Request]]] = deque()

    def run(self, prompts: Sequence[Tensor]) -> list[Generation]:
        """The results have no text."""
        began, plan, options = time.perf_counter(), self.runner.plan, self.options
        if (options.draft_length or 0) > plan.drafting.drafts:
            limit = f"mtp_max is {plan.drafting.drafts}" if plan.drafting.drafts else plan.drafting.note
            raise ValueError(f"draft_length is {options.draft_length}, but {limit}")
        self.runner.reserve(max(map(len, prompts), default=0))
        # The last token is never fed back, so it takes no position.
        requests = [
            _Request(index, prompt, min(options.max_tokens, plan.context - len(prompt) + 1))
            for index, prompt in enumerate(prompts)
        ]
        waiting, seeds = (
            deque(request for request in requests if request.count),
            row_seeds(options.seed, len(requests), plan.device),
        )
        self.steps.begin(options, self.stop_tokens)
        self.steps.policy.begin()
        while waiting or self.active:
            for slot in range(plan.slots):
                if waiting and slot not in self.active:
                    self._start(slot, waiting[0], seeds[waiting.popleft().index])
                    self._receive(self.steps.lookahead)
            if any(len(request.tokens) + request.queued < request.count for request in self.active.values()):
                self._queue_step()
                self._receive(self.steps.lookahead)
            else:
                self._receive(0)
        return [request.result(began, options.max_tokens) for request in requests]

    def _start(self, slot: int, request: _Request, seed: Tensor) -> None:
        self.active[slot], request.queued = request, 1
        self.options.drafter.begin(request.index, slot)
        table = self.steps.start(slot, self.prefill(self.runner, request.prompt, slot), request.count, seed)
        self.queue.append((Readback(table.device, 0, 0).send(table), {0: request}))

    def _queue_step(self) -> None:
        runner, policy, fixed = self.runner, self.steps.policy, self.options.draft_length
        batch = self.steps.batch_of(max(self.active) + 1)
        drafts = policy.choose(batch) if fixed is None else min(fixed, policy.longest(batch))
        # Drafts may run past the end of the context. They are then not stored, and never kept.
        unread = drafts + 1 + sum(readback.drafts + 1 for readback, _ in self.queue)
        runner.reserve(min(max(runner.lengths[slot] for slot in self.active) + unread, runner.plan.context))
        runner.uncommitted.update(self.active)
        readback, captures = Readback(runner.plan.device, batch, drafts), runner.graphs and runner.graphs.captures
        readback.send(self.steps.run(batch, drafts, self.options.drafter))
        readback.timed = captures == (runner.graphs and runner.graphs.captures)
        self.queue.append((readback, dict(self.active)))
        for request in self.active.values():
            request.queued += 1

    def _receive(self, leave: int) -> None:
        while len(self.queue) > leave:
            readback, requests = self.queue.popleft()
            results, seconds = readback.read()
            if readback.batch and readback.timed:
                self.steps.policy.note_time(readback.batch, readback.drafts, seconds)
            for row, request in requests.items():
                if readback.batch and results[row].tokens:
                    self.runner.lengths[row] += len(results[row].tokens)
                    self.steps.policy.note_drafts(readback.drafts, results[row].accepted, len(requests))
                self._extend(request, results[row])
            ended = [
                slot for slot, request in self.active.items() if request.stopped or len(request.tokens) == request.count
            ]
            for slot in ended:
                del self.active[slot]

    def _extend(self, request: _Request, result: StepResult) -> None:
        request.queued -= 1
        request.drafted += result.drafted
        request.accepted += result.accepted
        request.times += [time.perf_counter()] * len(result.tokens)
        for token in result.tokens:
            request.stopped = token in self.stop_tokens
            if not request.stopped:
                request.tokens.append(token)
                self.on_token(request.index, token)
        if result.not_finite:
            raise NotFiniteError(
                f"the model's logits are not finite at token {len(request.tokens) + 1:,} of the reply to prompt "
                f"{request.index}: its file is damaged, or {self.runner.plan.device} computes wrongly. "
                "`tritonkern check MODEL` shows which"
            )
