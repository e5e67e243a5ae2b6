"""The loads, as clients that any target can run. Prompts are seeded token ids, so every target gets the same ones."""

import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

Row = dict[str, Any]
HISTORY_REPLY = 8
# The requests of `history` that are measured.
HISTORY_TURNS = {"next turn": 1, "after others": -2, "branch": -1}


class Ask(NamedTuple):
    """A greedy request for exactly `max_tokens` tokens. With `wants_ids`, the client needs to know which they were."""

    prompt: list[int]
    max_tokens: int
    wants_ids: bool = False


@dataclass
class Answer:
    """Times are `time.perf_counter()`, on the client's side. `error` says why the reply does not count."""

    ask: Ask
    sent: float
    first: float | None = None
    ended: float = 0.0
    generated: int = 0
    cached: int = 0
    ids: list[int] = field(default_factory=list)
    error: str | None = None

    @property
    def fault(self) -> str | None:
        is_whole = self.generated == self.ask.max_tokens and self.first is not None
        return self.error or (None if is_whole else f"got {self.generated} of {self.ask.max_tokens} tokens")


# It waits for the answer to each request before it makes the next. All of a workload's clients start at once.
Client = Generator[Ask, Answer, None]


class Prompts:
    def __init__(self, vocabulary: int, seed: str) -> None:
        self._ids, self._random = range(vocabulary), random.Random(seed)

    def take(self, length: int) -> list[int]:
        return self._random.choices(self._ids, k=length)


def _once(ask: Ask) -> Client:
    yield ask


def requests(prompts: Prompts, clients: int, length: int, count: int) -> list[Client]:
    return [_once(Ask(prompts.take(length), count)) for _ in range(clients)]


def _agent(history: list[int], messages: list[list[int]], count: int) -> Client:
    for message in messages:
        answer = yield Ask(history + message, count, wants_ids=True)
        history = history + message + answer.ids


def agents(prompts: Prompts, clients: int, shared: int, turns: int, length: int, count: int) -> list[Client]:
    """Each turn's prompt is the last one, its reply and `length` new tokens."""
    start = prompts.take(shared)
    return [_agent(start, [prompts.take(length) for _ in range(turns)], count) for _ in range(clients)]


def history(prompts: Prompts, length: int, message: int, others: int, kept: int) -> Client:
    """A long prompt, two more turns with `others` in between, and a prompt that has only its first `kept` tokens."""
    tokens = prompts.take(length)
    for between in 0, others, 0:
        answer = yield Ask(tokens, HISTORY_REPLY, wants_ids=True)
        tokens = tokens + answer.ids + prompts.take(message)
        for _ in range(between):
            yield Ask(prompts.take(message), HISTORY_REPLY)
    yield Ask(tokens[:kept] + prompts.take(message), HISTORY_REPLY)


def summarize(runs: Sequence[Sequence[Answer]]) -> Row:
    """The rate is output over wall time, as the median of the runs. Only whole replies add to it."""
    every = [answer for run in runs for answer in run]
    whole = [answer for answer in every if not answer.fault]
    rates = [
        sum(answer.generated for answer in run if not answer.fault)
        / (max(answer.ended for answer in run) - min(answer.sent for answer in run))
        for run in runs
    ]
    waits = [1e3 * (answer.first - answer.sent) for answer in whole if answer.first is not None]
    prompt_tokens = sum(len(answer.ask.prompt) for answer in whole)
    return {
        "requests": len(every),
        "answered": len(whole),
        "tokens/s": median(rates),
        "median first token, ms": median(waits) if waits else None,
        "worst, ms": max(waits, default=None),
        "cached, %": 100 * sum(answer.cached for answer in whole) / prompt_tokens if whole else None,
        "rates": rates,
        # llama-server's stream leaves out a token that ends inside a character, so the next prompt lacks it too.
        "missing ids": sum(answer.generated - len(answer.ids) for answer in whole if answer.ask.wants_ids),
        "faults": sorted({answer.fault for answer in every if answer.fault}),
    }
