"""The engine: requests join and leave at any step, and each step reads some prompt tokens and then decodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from tritonkern.engine.decode_step import DecodeSteps
from tritonkern.engine.decoding import Decoding, InFlight
from tritonkern.engine.jobs import Job, Outbox, check_request
from tritonkern.engine.plan import Plan
from tritonkern.engine.prefilling import Prefilling
from tritonkern.engine.request import EngineStats, Output, Request
from tritonkern.engine.runner import Runner
from tritonkern.engine.scheduler import Scheduler
from tritonkern.nets.decoder import Decoder
from tritonkern.runtime.copies import Readback, on_default_streams
from tritonkern.runtime.errors import TooLargeError

# A reply this long is being read by somebody. Before that, a burst of short prompts is read at full speed.
STREAMING_TOKENS = 4


class Engine:
    """One thread at a time may call it, but for `check`. The host runs `lookahead` steps ahead of what it has read."""

    def __init__(self, decoder: Decoder, plan: Plan) -> None:
        self.decoder = decoder
        with on_default_streams(plan.devices):
            self.runner = Runner(decoder, plan)
            self.steps = DecodeSteps(self.runner)
        self.lookahead = int(plan.device.type == "cuda")
        self._jobs: dict[Request, Job] = {}
        self._in_flight, self._outbox = InFlight(), Outbox()
        self.decoding = Decoding(self.steps, self._in_flight, self._outbox)
        self.prefilling = Prefilling(self._new_scheduler(), self.decoding)

    @property
    def plan(self) -> Plan:
        return self.runner.plan

    @property
    def scheduler(self) -> Scheduler[Job]:
        return self.prefilling.scheduler

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._outbox.outputs)

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        used = (pool.size - pool.unused) * pool.page_size
        return EngineStats(len(scheduler.running), len(scheduler.waiting), used, self.plan.pool_tokens)

    def check(self, request: Request) -> None:
        check_request(request, self.plan)

    def add(self, request: Request) -> None:
        self.check(request)
        if request in self._jobs:
            raise ValueError("the request has already been added")
        if not self._jobs:
            self.decoding.policy.begin()
        job = Job.of(request, self.plan)
        if request.max_tokens or request.cache_prompt or job.scored < len(job.tokens):
            self._jobs[request] = job
            self.scheduler.waiting.append(job)
        else:
            self._outbox.of(job).finish_reason = "length"

    def abort(self, request: Request) -> None:
        if job := self._jobs.get(request):
            self._outbox.end(job, "stop")
            self._consistently(self._sweep)
        self._outbox.outputs.pop(request, None)

    def step(self) -> list[Output]:
        """Queue one step's work, and return what earlier work has given."""
        self._consistently(self._step)
        outputs = list(self._outbox.outputs.values())
        self._outbox.outputs.clear()
        return outputs

    def allocate_prefix_cache(self) -> None:
        """Take the saved states' memory now. Otherwise each is allocated at its first use, which delays that step."""
        with on_default_streams(self.plan.devices):
            self.prefilling.allocate_saved_states()

    def limit_micro_batch(self, tokens: int) -> None:
        """Read later prompts in passes of so many tokens, or raise TooLargeError if those do not fit."""
        plan = replace(self.plan, largest_micro_batch=tokens)
        if (most := plan.micro_batch()) < min(tokens, plan.context):
            raise TooLargeError(f"a micro-batch of {tokens:,} tokens is too large; {most:,} is the most here")
        self.runner.plan = plan

    def restart(self) -> None:
        """Forget the caches and the work in flight. Requests that have not ended are read again."""
        self._in_flight.queue.clear()
        self._outbox.ended.clear()
        self.decoding.rows.clear()
        self.runner.cache.free_saved()
        with on_default_streams(self.plan.devices):
            self.steps.clear()
        self.prefilling.scheduler = self._new_scheduler()
        self._jobs = {request: job for request, job in self._jobs.items() if not job.ended}
        for job in self._jobs.values():
            job.forget()
            if job.request.prompt_logprobs is not None:
                job.scored = job.scores_read
            self.scheduler.waiting.append(job)

    def _new_scheduler(self) -> Scheduler[Job]:
        plan = self.plan
        return Scheduler(
            plan.slots, plan.pages, plan.page_size, plan.saved_states if self.runner.cache.is_recurrent else None
        )

    def _consistently(self, action: Callable[[], None]) -> None:
        """An interrupt can come between any two lines, and then nothing says how far the device has got."""
        with on_default_streams(self.plan.devices):
            try:
                action()
            except BaseException:
                self.restart()
                raise

    def _step(self) -> None:
        """On the CPU work is done as it is queued, so decoding comes first. A first token never waits for a second."""
        if not self.lookahead and self.decoding.needs_step:
            self._decode()
            self._in_flight.receive()
            self._sweep()
        admissions, passes = self.scheduler.schedule(self._budget())
        for admission in admissions:
            self._attempt([admission.sequence], partial(self.prefilling.admit, admission))
        for chunks in passes:
            if chunks := self.prefilling.worth_sharing([chunk for chunk in chunks if not chunk.sequence.ended]):
                self._attempt([chunk.sequence for chunk in chunks], partial(self.prefilling.run_pass, chunks))
        self._sweep()
        has_decoded = self.lookahead and self.decoding.needs_step and self._decode()
        is_reading = any(job.unread for job in self.scheduler.running)
        # What is left in flight keeps the device busy.
        self._in_flight.receive(self.lookahead if has_decoded or (is_reading and not self.decoding.rows) else 0)
        self._sweep()

    def _budget(self) -> int:
        most, rows = self.plan.micro_batch(), self.decoding.rows
        waiting = islice(self.scheduler.waiting, self.plan.slots)
        longest = max(
            (job.unread if job.slot >= 0 else len(job.tokens) for job in (*self.scheduler.running, *waiting)), default=0
        )
        paced = min(self.prefilling.pace.budget, most)
        if rows and (longest > paced or any(row.job.reply_length > STREAMING_TOKENS for row in rows)):
            return paced
        return most if longest <= paced else self.plan.micro_batch(longest)

    def _decode(self) -> bool:
        """Whether a step was queued."""
        decoding = self.decoding
        shape, looking_up = decoding.choose()
        if looking_up and self._in_flight.queue:
            self._in_flight.receive()
            self._sweep()
            if not decoding.needs_step:
                return False
            shape, looking_up = decoding.choose()
        if self._grow(shape.drafts + 1):
            return decoding.needs_step and self._decode()
        jobs = [row.job for row in decoding.rows]
        return self._attempt(jobs, partial(decoding.queue_step, shape, looking_up), retry=False)

    def _grow(self, tokens: int) -> bool:
        """Give each row pages for the next step's `tokens`. Returns whether that preempted a request."""
        for row in self.decoding.rows:
            job = row.job
            if (length := len(job.tokens) - 1 + row.unread + tokens) > (had := len(job.pages)) * self.plan.page_size:
                preempted = self.scheduler.grow(job, length)
                if len(job.pages) > had:
                    self.runner.cache.set_pages(job.slot, job.pages, had)
                for victim in preempted:
                    self._drop_row(victim)
                if preempted:
                    return True
        return False

    def _drop_row(self, job: Job) -> None:
        if row := self.decoding.row_of(job):
            self.decoding.leave(row)

    def _attempt(self, jobs: Sequence[Job], action: Callable[[], None], retry: bool = True) -> bool:
        """If work for several jobs fails, each is tried alone, so that only the one at fault ends."""
        try:
            action()
        except Exception as error:
            Readback(self.plan.device).send().read()  # raises if the device itself has failed
            for job in reversed(jobs):
                if retry and len(jobs) > 1 and not job.ended:
                    self._drop_row(job)
                    self.scheduler.preempt(job)
                    job.shares_passes = False
                else:
                    job.caches = False
                    self._outbox.end(job, error)
            return False
        return True

    def _sweep(self) -> None:
        """Free what the ended requests hold, after caching their replies."""
        while self._outbox.ended:
            job = self._outbox.ended.pop()
            if row := self.decoding.row_of(job):
                has_decoded, is_recurrent = job.reply_length > 1, self.runner.cache.is_recurrent
                if job.caches and has_decoded and (row.is_complete or not is_recurrent):
                    prefix = self.scheduler.keep(job, len(job.tokens) - 1)
                    if prefix and is_recurrent and not row.queued:  # else a later step has committed its last tokens
                        self.runner.commit(job.slot, row.pending)
                    self.prefilling.save(job, prefix)
                self.decoding.leave(row)
            self.scheduler.remove(job)
            del self._jobs[job.request]
