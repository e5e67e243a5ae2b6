"""The host's side of generation. It queues a round before it reads the last, so the GPU never waits for it."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tritonkern.engine.rounds import Drafter, Outcome, Report, Rounds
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
class _Reply:
    """`count` is the most tokens that it can have. Each of its `queued` rounds gives it one at least."""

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


def read_afresh(runner: Runner, prompt: Tensor, slot: int) -> Tensor:
    runner.clear(slot)
    return runner.prefill(prompt, slot)


class Loop:
    """One call's replies. A prompt waits for a free slot; `read` puts it there, and returns its last logits."""

    def __init__(
        self,
        rounds: Rounds,
        options: Options,
        on_token: Callable[[int, int], object],
        read: Callable[[Runner, Tensor, int], Tensor] = read_afresh,
    ) -> None:
        self.rounds, self.runner, self.options = rounds, rounds.runner, options
        self.on_token, self.read = on_token, read
        self.stop_tokens = frozenset(options.stop_tokens or ())
        self.active: dict[int, _Reply] = {}
        # Each report with its replies, by their row in it. The report of a reply's first token has a batch of 0.
        self.queue: deque[tuple[Report, dict[int, _Reply]]] = deque()

    def run(self, prompts: Sequence[Tensor]) -> list[Generation]:
        """The results have no text."""
        began, plan, options = time.perf_counter(), self.runner.plan, self.options
        if (options.draft_length or 0) > plan.drafting.drafts:
            limit = f"mtp_max is {plan.drafting.drafts}" if plan.drafting.drafts else plan.drafting.note
            raise ValueError(f"draft_length is {options.draft_length}, but {limit}")
        self.runner.reserve(max(map(len, prompts), default=0))
        # The last token is never fed back, so it needs no room.
        replies = [
            _Reply(index, prompt, min(options.max_tokens, plan.context - len(prompt) + 1))
            for index, prompt in enumerate(prompts)
        ]
        waiting, seeds = (
            deque(reply for reply in replies if reply.count),
            row_seeds(options.seed, len(replies), plan.device),
        )
        self.rounds.begin(options, self.stop_tokens)
        self.rounds.pacer.begin()
        while waiting or self.active:
            for slot in range(plan.slots):
                if waiting and slot not in self.active:
                    self._start(slot, waiting[0], seeds[waiting.popleft().index])
                    self._receive(self.rounds.lookahead)
            if any(len(reply.tokens) + reply.queued < reply.count for reply in self.active.values()):
                self._queue_round()
                self._receive(self.rounds.lookahead)
            else:
                self._receive(0)
        return [reply.result(began, options.max_tokens) for reply in replies]

    def _start(self, slot: int, reply: _Reply, seed: Tensor) -> None:
        self.active[slot], reply.queued = reply, 1
        self.options.drafter.begin(reply.index, slot)
        table = self.rounds.start(slot, self.read(self.runner, reply.prompt, slot), reply.count, seed)
        self.queue.append((Report(table.device, 0, 0).send(table), {0: reply}))

    def _queue_round(self) -> None:
        runner, pacer, fixed = self.runner, self.rounds.pacer, self.options.draft_length
        batch = self.rounds.batch_of(max(self.active) + 1)
        drafts = pacer.choose(batch) if fixed is None else min(fixed, pacer.longest(batch))
        # Drafts may run past the end of the context. They are then not stored, and never kept.
        unread = drafts + 1 + sum(report.drafts + 1 for report, _ in self.queue)
        runner.reserve(min(max(runner.lengths[slot] for slot in self.active) + unread, runner.plan.context))
        runner.unsettled.update(self.active)
        report, captures = Report(runner.plan.device, batch, drafts), runner.graphs and runner.graphs.captures
        report.send(self.rounds.run(batch, drafts, self.options.drafter))
        report.timed = captures == (runner.graphs and runner.graphs.captures)
        self.queue.append((report, dict(self.active)))
        for reply in self.active.values():
            reply.queued += 1

    def _receive(self, leave: int) -> None:
        while len(self.queue) > leave:
            report, replies = self.queue.popleft()
            outcomes, seconds = report.read()
            if report.batch and report.timed:
                self.rounds.pacer.note_time(report.batch, report.drafts, seconds)
            for row, reply in replies.items():
                if report.batch and outcomes[row].tokens:
                    self.runner.lengths[row] += len(outcomes[row].tokens)
                    self.rounds.pacer.note_drafts(report.drafts, outcomes[row].accepted, len(replies))
                self._extend(reply, outcomes[row])
            ended = [slot for slot, reply in self.active.items() if reply.stopped or len(reply.tokens) == reply.count]
            for slot in ended:
                del self.active[slot]

    def _extend(self, reply: _Reply, outcome: Outcome) -> None:
        reply.queued -= 1
        reply.drafted += outcome.drafted
        reply.accepted += outcome.accepted
        reply.times += [time.perf_counter()] * len(outcome.tokens)
        for token in outcome.tokens:
            reply.stopped = token in self.stop_tokens
            if not reply.stopped:
                reply.tokens.append(token)
                self.on_token(reply.index, token)
        if outcome.not_finite:
            raise NotFiniteError(
                f"the model's logits are not finite at token {len(reply.tokens) + 1:,} of the reply to prompt "
                f"{reply.index}: its file is damaged, or {self.runner.plan.device} computes wrongly. "
                "`tritonkern check MODEL` shows which"
            )
