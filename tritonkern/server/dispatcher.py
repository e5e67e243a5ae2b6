"""Admits jobs to the engine, and routes its outputs back to them. It lives on the event loop."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tritonkern.engine.request import Output, Request
from tritonkern.server.errors import ApiError
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.settings import MAX_BACKLOG
from tritonkern.server.worker import Worker


class Dispatcher:
    """`capacity` sequences may be running, waiting or being prepared. `totals` add up the ended ones' usage."""

    def __init__(self, worker: Worker, capacity: int) -> None:
        self.worker, self._capacity = worker, capacity
        self._active: dict[Request, tuple[Job, Choice]] = {}
        self._preparing = 0
        self._closed: str | None = None
        self.totals, self.longest = Counter[str](), 0

    def _check_room(self, sequences: int) -> None:
        if self._closed:
            raise ApiError(503, self._closed)
        if len(self._active) + self._preparing + sequences > self._capacity:
            raise ApiError(503, "the queue is full; try again later, or raise --max-queue")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        self._check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Leaving the block aborts whatever has not ended."""
        if len(job.choices) > self._capacity:
            raise ApiError(400, f"prompt and n ask for {len(job.choices)} sequences; the queue holds {self._capacity}")
        self._check_room(len(job.choices))
        self._active |= {choice.reply.request: (job, choice) for choice in job.choices}
        self.worker.add([choice.reply.request for choice in job.choices])
        try:
            yield
        finally:
            self._abort(job)

    def deliver(self, outputs: list[Output]) -> None:
        now = time.perf_counter()
        for output in outputs:
            if entry := self._active.get(output.request):
                job, choice = entry
                try:
                    self._feed(job, choice, output, now)
                except Exception as error:
                    self._fail(job, error)

    def close(self, reason: str) -> None:
        """Fail every job, and refuse new ones."""
        self._closed = reason
        for job in {job for job, _ in self._active.values()}:
            self._fail(job, ApiError(503, reason))

    def _feed(self, job: Job, choice: Choice, output: Output, now: float) -> None:
        if len(job.backlog) > MAX_BACKLOG * len(job.choices):
            raise ApiError(408, f"the client left {MAX_BACKLOG:,} pieces of the reply unread")
        for piece in choice.feed(output, job.started, now):
            job.backlog.append((choice, piece))
        if choice.reply.done:
            if output.finish_reason is None:
                self.worker.abort([output.request])
            self._retire(choice)
            job.unfinished -= 1
        job.changed.set()

    def _fail(self, job: Job, error: Exception) -> None:
        self._abort(job)
        job.error = error
        job.changed.set()

    def _abort(self, job: Job) -> None:
        if active := [choice for choice in job.choices if choice.reply.request in self._active]:
            self.worker.abort([choice.reply.request for choice in active])
            for choice in active:
                self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        del self._active[choice.reply.request]
        if choice.first_token_at is not None:
            self.totals.update(vars(choice.usage))
            self.longest = max(self.longest, choice.usage.prompt + choice.usage.generated)
