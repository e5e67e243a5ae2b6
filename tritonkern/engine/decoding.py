"""The host's side of decoding: it chooses each step, queues it, and later reads its tokens."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from tritonkern.engine.decode_step import DecodeSteps, Drafter, Joining, Sampler
from tritonkern.engine.draft_policy import DraftPolicy, StepShape
from tritonkern.engine.jobs import Job, Outbox
from tritonkern.engine.logprobs import as_logprobs, score
from tritonkern.ref.verify import NOT_FINITE
from tritonkern.runtime.copies import Readback
from tritonkern.runtime.errors import NotFiniteError


class InFlight:
    """Queued work, in order, each with the function that takes its results and its seconds."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Readback, Callable[[list[Any], float], None]]] = deque()

    def receive(self, leave: int = 0) -> None:
        while len(self.queue) > leave:
            readback, take = self.queue.popleft()
            take(*readback.read())


@dataclass(eq=False)
class Row:
    """A job's stay in the batch. Its `queued` steps give it one token each at least, and `unread` at most."""

    job: Job
    queued: int = 1
    unread: int = 1
    pending: int = 0  # the tokens of the last step that was read
    has_left: bool = False
    # Whether the device has ended it too, so that its states are those of its tokens.
    is_complete: bool = False


def _sampler(jobs: Sequence[Job]) -> Sampler:
    requests = [job.request for job in jobs]
    return Sampler(
        any(each.sampling.filtered for each in requests),
        any(each.sampling.penalized or each.sampling.logit_bias or each.constraint for each in requests),
    )


class Decoding:
    """`rows` mirrors the batch on the device. A step is queued before the last one is read, with two exceptions.

    A lookup needs the latest tokens before the step starts. A grammar needs them only for the step's last graph, so the
    host makes its masks while the device runs the model.
    """

    def __init__(self, steps: DecodeSteps, in_flight: InFlight, outbox: Outbox) -> None:
        self.steps, self.in_flight, self.outbox = steps, in_flight, outbox
        self.policy = DraftPolicy(steps.runner.plan.drafting.drafts)
        self.rows: list[Row] = []

    @property
    def needs_step(self) -> bool:
        return any(len(row.job.tokens) + row.queued < row.job.end and not row.job.ended for row in self.rows)

    def join(self, jobs: Sequence[Job], logits: Tensor) -> None:
        """Start decoding after `logits` [jobs, V]."""
        readback, rows = Readback(logits.device), [Row(job) for job in jobs]
        if any(job.request.constraint for job in jobs):
            self._mask(rows, len(rows), [[]] * len(rows))
        joining = [Joining(job.request, job.slot, job.tokens, job.end) for job in jobs]
        table = self.steps.join(joining, logits, _sampler(jobs))
        self.rows += rows
        self._send(readback, rows, table, logits[:, None], None, ())
        self._rows_moved(range(len(self.rows) - len(rows), len(self.rows)))

    def row_of(self, job: Job) -> Row | None:
        return next((row for row in self.rows if row.job is job), None)

    def leave(self, row: Row) -> None:
        """Its results that are still in flight are dropped."""
        index, row.has_left = self.rows.index(row), True
        self.steps.leave(index)
        self.rows[index] = self.rows[-1]
        self.rows.pop()
        self._rows_moved(range(index, min(index + 1, len(self.rows))))

    def choose(self) -> tuple[StepShape, list[int]]:
        """The next step's shape, and the rows that it drafts for by lookup."""
        request, batch = self.rows[0].job.request, self.steps.runner.plan.batch_of(len(self.rows))
        if not (most := self.policy.longest(batch)):
            return StepShape(batch, 0, False), []
        lookups = [row.job.lookup.expected_tokens(most) if row.job.lookup else None for row in self.rows]
        has_head = bool(self.steps.runner.decoder.head or request.drafter)
        return self.policy.choose(batch, lookups, has_head, request.draft_length)

    def queue_step(self, shape: StepShape, looking_up: Sequence[int]) -> None:
        steps, rows, (batch, length, uses_head) = self.steps, list(self.rows), shape
        graphs, drafter = steps.runner.graphs, rows[0].job.request.drafter
        readback, captures = Readback(steps.table.device), graphs and graphs.captures
        if uses_head:
            (drafter or Drafter()).draft(steps, batch, length)
        if length and (looking_up or not uses_head):
            lookups = {index: lookup.drafts(length) for index in looking_up if (lookup := rows[index].job.lookup)}
            steps.replace_drafts(lookups, batch, length, uses_head)
        is_constrained = any(row.job.request.constraint for row in rows)
        drafts = Readback(steps.table.device).send(steps.drafts[:batch, :length]) if is_constrained else None
        steps.verify(batch, length)
        for row in rows:
            row.queued, row.unread = row.queued + 1, row.unread + length + 1
        if drafts:
            self.in_flight.receive()
            self._mask(rows, batch, drafts.read()[0][0])
        table, is_timed = steps.accept(batch, length), captures == (graphs and graphs.captures)
        self._send(readback, rows, table, steps.logits(batch, length), shape, looking_up, is_timed)

    def _rows_moved(self, indices: range) -> None:
        self.steps.sampler = _sampler([row.job for row in self.rows])
        for index in indices:
            if drafter := (job := self.rows[index].job).request.drafter:
                self.guarded(job, drafter.begin, job.request.index, index)

    def guarded(self, job: Job, function: Callable[..., Any], *args: Any) -> Any:
        """Call a request's own code. If that fails, so does the request alone."""
        try:
            return function(*args)
        except Exception as error:
            self.outbox.end(job, error)
            return None

    def _mask(self, rows: Sequence[Row], batch: int, drafts: Sequence[list[int]]) -> None:
        masks = self.steps.new_masks(batch, len(drafts[0]))
        for row, own, tokens in zip(rows, masks, drafts, strict=False):
            if (constraint := row.job.request.constraint) and not row.job.ended:
                vocabulary, stops = self.steps.runner.decoder.vocabulary, row.job.request.stop_tokens
                live = list(takewhile(lambda token: 0 <= token < vocabulary and token not in stops, tokens))  # noqa: B023
                self.guarded(row.job, constraint.fill_masks, own[: len(live) + 1], live)
        self.steps.set_masks(masks)

    def _send(
        self, readback: Readback, rows: Sequence[Row], table: Tensor, logits: Tensor, shape: StepShape | None,
        looking_up: Sequence[int], is_timed: bool = False,
    ) -> None:  # fmt: skip
        """`shape` is None for the first tokens."""
        tops = [top for row in rows if (top := row.job.request.logprobs) is not None]
        scores = score(logits, table[:, 1, : logits.shape[1]], max(tops)) if tops else ()
        take = partial(self._take, rows, shape, looking_up, is_timed)
        self.in_flight.queue.append((readback.send(table, *scores), take))

    def _take(
        self, rows: Sequence[Row], shape: StepShape | None, looking_up: Sequence[int], is_timed: bool,
        results: list[Any], seconds: float,
    ) -> None:  # fmt: skip
        length, (table, *scores) = shape.drafts if shape else 0, results
        if shape and is_timed:
            self.policy.note_time(shape, seconds)
        for index, (row, (inputs, kept)) in enumerate(zip(rows, table, strict=False)):
            if row.has_left or row.job.ended:
                continue
            row.queued, row.unread = row.queued - 1, row.unread - length - 1
            tokens, drafts = [token for token in kept[: length + 1] if token >= 0], inputs[1 : length + 1]
            output, accepted, row.pending = self.outbox.of(row.job), 0, len(tokens)
            if length and tokens:
                accepted = sum(draft == token for draft, token in zip(drafts, tokens, strict=False))
                output.drafted += next((at for at, draft in enumerate(drafts) if draft < 0), length)
                output.accepted += accepted
            if shape:
                by_head = shape.uses_head and index not in looking_up
                self.policy.head.note(length * by_head, accepted * by_head, len(rows))
            taken = self._extend(row, tokens, NOT_FINITE in kept)
            if (top := row.job.request.logprobs) is not None:
                output.logprobs += as_logprobs(taken, [each[index] for each in scores], top)

    def _extend(self, row: Row, tokens: list[int], not_finite: bool) -> list[int]:
        """Returns the tokens that became part of the reply."""
        job, request = row.job, row.job.request
        output = self.outbox.of(job)
        before = len(output.tokens)
        for token in tokens:
            if job.lookup:
                job.lookup.note(token)
            job.tokens.append(token)
            if job.ended:
                continue
            if token in request.stop_tokens:
                output.stop_token, row.is_complete = token, True
                self.outbox.end(job, "stop")
                continue
            output.tokens.append(token)
            if request.constraint and self.guarded(job, request.constraint.advance, token):
                self.outbox.end(job, "stop")
        if len(job.tokens) == job.end:
            row.is_complete = True
            self.outbox.end(job, "length" if job.reply_length == request.max_tokens else "context")
        if not_finite:
            self.outbox.end(job, not_finite_error(job, f"token {job.reply_length + 1:,} of the reply to", self.steps))
        return output.tokens[before:]


def not_finite_error(job: Job, where: str, steps: DecodeSteps) -> NotFiniteError:
    return NotFiniteError(
        f"the model's logits are not finite at {where} prompt {job.request.index}: its file is damaged, or "
        f"{steps.runner.plan.device} computes wrongly. `tritonkern check MODEL` shows which"
    )
