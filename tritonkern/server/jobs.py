"""A job is one HTTP request's replies, on their way from the engine to the client. It lives on the event loop."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tritonkern.engine.request import Logprob, Output
from tritonkern.model.reply import Reply
from tritonkern.model.results import Piece


@dataclass
class Usage:
    """`prompt_seconds` run until the first token, so they include the queue. `seconds` run from there."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    verified: int = 0
    prompt_seconds: float = 0.0
    seconds: float = 0.0

    def timings(self) -> dict[str, float]:
        """As llama-server reports them. The first token comes from the prompt's pass."""
        timings: dict[str, float] = {"cache_n": self.cached}
        read = self.prompt - self.cached
        for name, count, timed, seconds in (
            ("prompt", read, read, self.prompt_seconds),
            ("predicted", self.generated, self.generated - 1, self.seconds),
        ):
            rate = timed / seconds if timed > 0 and seconds else 0.0
            timings |= {f"{name}_n": count, f"{name}_ms": 1e3 * seconds, f"{name}_per_second": rate}
            timings[f"{name}_per_token_ms"] = 1e3 / rate if rate else 0.0
        return timings | {"draft_n": self.drafted, "draft_n_accepted": self.accepted}


@dataclass(eq=False)
class Choice:
    """One sequence of a job. Several choices of one prompt count its tokens once: the others are `repeats`."""

    index: int
    reply: Reply
    repeats: bool
    usage: Usage = field(default_factory=Usage)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    first_token_at: float | None = None

    def feed(self, output: Output, started: float, now: float) -> list[Piece]:
        """The stop token counts as generated, as in llama-server. Accepted drafts after a stop string do not."""
        pieces, usage = self.reply.feed(output, now), self.usage
        usage.cached = output.cached_tokens or usage.cached
        for piece in pieces:
            usage.generated += len(piece.tokens)
        if output.stop_token is not None and self.reply.result().stop_string is None:
            usage.generated += 1
        if output.drafted:
            usage.drafted += output.drafted
            usage.accepted += output.accepted
            usage.verified += 1
        if self.first_token_at is not None:
            usage.seconds = now - self.first_token_at
        else:
            self.prompt_logprobs += output.prompt_logprobs
            if output.tokens or output.finish_reason:
                self.first_token_at, usage.prompt_seconds = now, now - started
        return pieces


class Job:
    """`backlog` holds the pieces that the client has not been sent."""

    def __init__(self, replies: Sequence[Reply], choices_per_prompt: int) -> None:
        self.choices = [
            Choice(index, reply, index % choices_per_prompt > 0, Usage(len(reply.request.prompt)))
            for index, reply in enumerate(replies)
        ]
        self.started, self.unfinished = time.perf_counter(), len(replies)
        self.backlog: list[tuple[Choice, Piece]] = []
        self.error: Exception | None = None
        self.changed = asyncio.Event()

    async def take(self) -> list[tuple[Choice, Piece]]:
        """All that is waiting. An error is raised once the pieces before it have been taken."""
        if not self.backlog and not self.error:
            self.changed.clear()
            await self.changed.wait()
        if self.error and not self.backlog:
            raise self.error
        taken, self.backlog = self.backlog, []
        return taken

    @property
    def done(self) -> bool:
        return not self.unfinished and not self.backlog

    def usage(self) -> Usage:
        prompts = [choice.usage for choice in self.choices if not choice.repeats]
        every = [choice.usage for choice in self.choices]
        return Usage(
            prompt=sum(each.prompt for each in prompts),
            cached=sum(each.cached for each in prompts),
            generated=sum(each.generated for each in every),
            drafted=sum(each.drafted for each in every),
            accepted=sum(each.accepted for each in every),
            prompt_seconds=max(each.prompt_seconds for each in every),
            seconds=max(each.seconds for each in every),
        )

    def summary(self) -> str:
        usage = self.usage()
        ending = "failed" if self.error else "done" if self.done else "cancelled"
        drafts = f", {usage.accepted} of {usage.drafted} drafts accepted" if usage.drafted else ""
        return (
            f"{ending}: {usage.prompt} prompt tokens ({usage.cached} cached) in {usage.prompt_seconds:.3f} s, "
            f"{usage.generated} tokens at {usage.timings()['predicted_per_second']:.1f} a second{drafts}"
        )
