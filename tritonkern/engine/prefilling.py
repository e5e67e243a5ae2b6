"""The host's side of prefill: it carries out the scheduler's admissions and passes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonkern.cache.prefixes import Prefix
from tritonkern.engine.decoding import Decoding, not_finite_error
from tritonkern.engine.jobs import Job
from tritonkern.engine.logprobs import as_logprobs, score
from tritonkern.engine.pacing import PrefillPace
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.scheduler import Admission, Chunk, Scheduler
from tritonkern.mmq.prologue import Rows
from tritonkern.runtime.copies import Readback, to_device


class Prefilling:
    """A prompt that has been read joins `decoding`."""

    def __init__(self, scheduler: Scheduler[Job], decoding: Decoding) -> None:
        self.scheduler, self.decoding, self.pace = scheduler, decoding, PrefillPace()
        self.runner, self.in_flight, self.outbox = decoding.steps.runner, decoding.in_flight, decoding.outbox
        self._any_logits = decoding.steps.logits(1, 0)[0, 0]  # for a state that is saved without its own

    def allocate_saved_states(self) -> None:
        for number in range(self.runner.plan.saved_states):
            self.runner.cache.allocate_saved(number, self._any_logits)

    def admit(self, admission: Admission[Job]) -> None:
        job, cache = admission.sequence, self.runner.cache
        if job.cached_tokens is None:
            job.cached_tokens = job.prefilled
        cache.set_pages(job.slot, job.pages)
        cache.restore(job.slot, admission.state)
        if admission.copy:
            cache.copy_page(*admission.copy)
        if not job.unread and admission.state is not None:
            self._start([job], cache.saved_logits[admission.state][None])

    def worth_sharing(self, chunks: list[Chunk[Job]]) -> list[Chunk[Job]]:
        """The chunks of a pass, or only the oldest if they are served sooner one by one. The others then come next."""
        are_whole = all(end == job.cuts[0] for job, _, end in chunks)
        if len(chunks) > 1 and are_whole and self.pace.prefers_graphs([end - start for _, start, end in chunks]):
            return [min(chunks, key=lambda chunk: self.scheduler.running.index(chunk.sequence))]
        return chunks

    def run_pass(self, chunks: Sequence[Chunk[Job]]) -> None:
        readback = Readback(self.runner.plan.device)
        scores = any(job.scored < min(end, len(job.request.prompt)) for job, _, end in chunks)
        prompts = [PromptChunk(job.tokens[start:end], job.slot, start) for job, start, end in chunks]
        logits, outputs = self.runner.prefill(prompts, scores)
        tokens = sum(len(each.tokens) for each in prompts)
        self.in_flight.queue.append((readback.send(), lambda _, seconds: self.pace.note(tokens, seconds)))
        first = 0
        for chunk, row in zip(chunks, logits, strict=False):
            if outputs:
                self._score(chunk, outputs, first)
            self.save(chunk.sequence, self.scheduler.finish_chunk(chunk), row)
            first += chunk.end - chunk.start
        if done := [index for index, chunk in enumerate(chunks) if not chunk.sequence.unread]:
            self._start([chunks[index].sequence for index in done], [logits[index] for index in done])

    def save(self, job: Job, prefix: Prefix | None, logits: Tensor | None = None) -> None:
        """Give a new prefix its state. If memory for that has run out, the cache does without."""
        if prefix and prefix.state is not None:
            try:
                self.runner.cache.save(job.slot, prefix.state, self._any_logits if logits is None else logits)
            except torch.OutOfMemoryError:
                self.scheduler.prefixes.remove(prefix)

    def _start(self, jobs: Sequence[Job], logits: Sequence[Tensor] | Tensor) -> None:
        writing = [index for index, job in enumerate(jobs) if len(job.tokens) < job.end and not job.ended]
        if writing:
            self.decoding.join([jobs[index] for index in writing], torch.stack([logits[index] for index in writing]))
        for job in jobs:
            if len(job.tokens) == job.end:  # it ends when the device has read it
                readback = Readback(self.runner.plan.device).send()
                self.in_flight.queue.append((readback, partial(self._end, job)))

    def _end(self, job: Job, *_: object) -> None:
        self.outbox.end(job, "length")

    def _score(self, chunk: Chunk[Job], outputs: Rows, first: int) -> None:
        """Hand out the logits of the chunk's prompt tokens, which start at row `first`. None is handed out twice."""
        job, request, device = chunk.sequence, chunk.sequence.request, self.runner.plan.device
        count = min(chunk.end, len(request.prompt)) - job.scored
        for logits in self.runner.logits(outputs, first + job.scored - chunk.start, count):
            following = job.tokens[job.scored + 1 : min(job.scored + 1 + len(logits), len(request.prompt))]
            if request.prompt_logprobs is not None and following:
                scores = score(
                    logits[: len(following)], to_device(np.array(following), device), request.prompt_logprobs
                )
                take = partial(self._take_scores, job, following.tolist(), job.scored)
                self.in_flight.queue.append((Readback(device).send(*scores), take))
            if request.on_logits:
                self.decoding.guarded(job, request.on_logits, job.scored, logits)
            job.scored += len(logits)

    def _take_scores(self, job: Job, tokens: list[int], position: int, scores: list[Any], seconds: float) -> None:
        if broken := [index for index, own in enumerate(scores[0]) if not math.isfinite(own)]:
            self.outbox.end(job, not_finite_error(job, f"token {position + broken[0] + 1:,} of", self.decoding.steps))
        if not job.ended:
            job.scores_read += len(tokens)
            self.outbox.of(job).prompt_logprobs += as_logprobs(tokens, scores, job.request.prompt_logprobs or 0)
