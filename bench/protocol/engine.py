"""What a runtime must offer a worker, and the controlled loop that is the same for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.protocol.jobs import Reply, SessionJob


class Engine(ABC):
    """Every request is greedy and starts from an empty state."""

    def __init__(self, job: SessionJob) -> None:
        self.path, self.context = Path(next(iter(job.files))), job.context
        self.settings: Any = job.settings

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """At least the `cards` that the runtime sees, and its `versions`."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def unload(self) -> None:
        """Also called when nothing is loaded."""

    @abstractmethod
    def feed(self, tokens: list[int], fresh: bool) -> tuple[int, float]:
        """Read a fresh prompt, or one more token. Returns the likeliest next token, and the seconds it took."""

    @abstractmethod
    def stock(self, prompt: list[int], count: int, stop_tokens: Sequence[int]) -> Reply:
        """Write up to `count` tokens with the runtime's own loop."""

    def released_bytes(self) -> int:
        """How far the device memory that is held now lies below its peak."""
        return 0

    def controlled(self, prompt: list[int], count: int, stop_tokens: Sequence[int], fixed: Sequence[int] = ()) -> Reply:
        """Each step reads the next of `fixed`, or without those the token that the step before it chose."""
        steps = [self.feed(prompt, fresh=True)]
        while len(steps) < count and steps[-1][0] not in stop_tokens:
            steps.append(self.feed([fixed[len(steps) - 1] if fixed else steps[-1][0]], fresh=False))
        tokens, times = map(list, zip(*steps, strict=True))
        return make_reply(tokens, stop_tokens, times[0], sum(times[1:]), times[1:])


def make_reply(
    tokens: list[int], stop_tokens: Sequence[int], first: float, rest: float, steps: Sequence[float] = ()
) -> Reply:
    """`tokens` may end with a stop token. The first of them took `first` seconds, and all the others `rest`."""
    stopped = tokens[-1] in stop_tokens
    return Reply(
        tokens=tokens[:-1] if stopped else tokens,
        finish_reason="stop" if stopped else "length",
        first_token_seconds=first,
        tokens_per_second=(len(tokens) - 1) / rest if len(tokens) > 1 else None,
        step_seconds=list(steps),
    )
