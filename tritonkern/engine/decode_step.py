"""A decode step on the device: draft, verify, accept. Each of the three is one graph, and none reads the host.

A batch is the first slots of the cache. A slot whose request has ended stays in it, and accepts nothing.
"""

import time
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonkern.engine.draft_policy import DraftPolicy
from tritonkern.engine.runner import Runner
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.batch import ForwardBatch
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.ref.verify import NOT_FINITE
from tritonkern.runtime.launch import ceil_pow2
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.settings import Sampling
from tritonkern.sampling.verify import verify


class StepResult(NamedTuple):
    """What a step gave one slot. If `not_finite`, the logits after its tokens were broken, which ends the request."""

    tokens: list[int]
    drafted: int
    accepted: int
    not_finite: bool


class Readback:
    """A step's results on their way to the host. Making it marks the start of the step, and `send` its end."""

    def __init__(self, device: torch.device, batch: int, drafts: int) -> None:
        self.device, self.batch, self.drafts, self.timed = device, batch, drafts, True
        self._began = self._now()

    def _now(self) -> Any:
        """An event on a GPU, and the time on the CPU."""
        if self.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def send(self, table: Tensor) -> "Readback":
        self._table, self._ended = table.to("cpu", non_blocking=True, copy=True), self._now()
        return self

    def read(self) -> tuple[list[StepResult], float]:
        """Wait for the step. Returns each slot's result, and the seconds that the device took."""
        if self.device.type != "cuda":
            seconds = self._ended - self._began
        else:
            self._ended.synchronize()
            seconds = self._began.elapsed_time(self._ended) / 1e3
        results = []
        for inputs, kept in self._table.tolist():
            drafts, tokens = [*inputs[1 : self.drafts + 1], -1], [token for token in kept if token >= 0]
            accepted = sum(draft == token for draft, token in zip(drafts, tokens, strict=False))
            drafted = next(index for index, draft in enumerate(drafts) if draft < 0) if tokens else 0
            results.append(StepResult(tokens, drafted, accepted, NOT_FINITE in kept))
        return results, seconds


class Drafter:
    """Drafts with the model's MTP head. A subclass may put other tokens in `steps.drafts`; -1 ends a draft."""

    def begin(self, prompt: int, slot: int) -> None:
        """Prompt number `prompt` of the call has taken `slot`."""

    def draft(self, steps: "DecodeSteps", batch: int, length: int) -> None:
        steps.draft(batch, length)


class DecodeSteps:
    """Decodes the requests in a runner's slots. `positions` [slots] holds the position of each one's next token.

    The host may run `lookahead` steps ahead of the results that it has read.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.policy, self.lookahead = (
            runner,
            DraftPolicy(runner.plan.drafting.drafts),
            int(bool(runner.graphs)),
        )
        slots, vocabulary, new = runner.plan.slots, runner.decoder.vocabulary, runner.cache.slots.new_zeros
        # For each slot: its last token and the drafts after it, then the tokens that the step kept.
        self._table = new((slots, 2, MAX_STEP_TOKENS))
        self._inputs, self.drafts = self._table[:, 0], self._table[:, 0, 1:]
        self.positions, self._limits, self._seeds = new(slots), new(slots), new(slots)
        self._settings, self._filtered = new(4, dtype=torch.float32), False
        self._stops, self._stop_tokens = new(vocabulary, dtype=torch.uint8), frozenset[int]()
        rows = min(slots * (runner.plan.drafting.drafts + 1), DECODE_TOKENS)
        self._logits = new((rows, vocabulary), dtype=torch.float32)

    def batch_of(self, slots: int) -> int:
        """The smallest batch with graphs of its own that covers the first `slots`."""
        return min(ceil_pow2(slots), self.runner.plan.slots)

    def begin(self, sampling: Sampling, stop_tokens: Collection[int]) -> None:
        """End every request, and take the settings of the next ones."""
        self._limits.zero_()
        sampling.write(self._settings)
        self._filtered = sampling.filtered
        if (stops := frozenset(token for token in stop_tokens if 0 <= token < len(self._stops))) != self._stop_tokens:
            self._stops.zero_().index_fill_(0, self.positions.new_tensor(list(stops)), 1)
            self._stop_tokens = stops

    def start(self, slot: int, logits: Tensor, count: int, seed: Tensor) -> Tensor:
        """Start a request of up to `count` tokens with a sample of the prompt's `logits` [1, V]. Returns its table."""
        rows, position = slice(slot, slot + 1), self.runner.lengths[slot]
        self.positions[rows].fill_(position)
        self._limits[rows].fill_(position + count)
        self._seeds[rows] = seed
        self._commit(rows, logits[None], self.positions.new_empty(1))
        return self._table[rows]

    def run(self, batch: int, drafts: int, drafter: Drafter) -> Tensor:
        """Queue a step for the first `batch` slots, and return their table."""
        if drafts:
            drafter.draft(self, batch, drafts)
        logits = self.logits(batch, drafts)
        arrived: Sequence[Tensor] = ()
        if pipeline := self.runner.pipeline:
            arrived = pipeline.step(self._inputs[:batch, : drafts + 1], self.runner.cache.slots[:batch], True)
        self.runner.replay(("verify", batch, drafts), partial(self._verify, logits), *arrived)
        self.runner.replay(("accept", batch, drafts, self._filtered), partial(self._accept, logits))
        return self._table[:batch]

    def logits(self, batch: int, drafts: int) -> Tensor:
        """[batch, drafts + 1, V]: where a step of that shape leaves its logits."""
        return self._logits[: batch * (drafts + 1)].view(batch, drafts + 1, -1)

    def draft(self, batch: int, length: int) -> None:
        self.runner.replay(("draft", batch, length, self._filtered), partial(self._draft, batch, length))

    def _sample(self, rows: slice, logits: Tensor, positions: Tensor) -> Tensor:
        """Broken logits give NOT_FINITE. From the head, that only ends the draft."""
        drafts = self.drafts[rows, : logits.shape[1] - 1]
        return verify(logits, drafts, None, self._settings, self._seeds[rows], positions, self._filtered, True)[0]

    def _draft(self, batch: int, length: int) -> None:
        """A draft gets the Gumbel noise that the trunk's sample will have, so close distributions agree."""
        head, cache, p_min = self.runner.decoder.head, self.runner.cache, self.runner.plan.drafting.p_min
        assert head
        rows, forward_batch = slice(batch), ForwardBatch.speculate(cache, batch, 1)
        tokens, hidden = self._inputs[rows, :1], head.last_hidden(cache, forward_batch)
        offsets = torch.arange(length, device=tokens.device)[:, None]
        starts, positions, drafts = forward_batch.starts + offsets, self.positions[rows] + offsets, []
        for index in range(length):
            outputs = head.forward(tokens, hidden, cache, forward_batch._replace(starts=starts[index]))
            logits, hidden = head.logits(outputs), outputs.floats()[:, None]
            tokens = self._sample(rows, logits[:, None], positions[index])
            if p_min:
                chances = (logits.gather(1, tokens.clamp(min=0)) - logits.logsumexp(1, keepdim=True)).exp()
            drafts.append(tokens.where(chances >= p_min, -1) if p_min else tokens)
        self.drafts[rows, :length] = torch.cat(drafts, 1)

    def _verify(self, logits: Tensor, *arrived: Tensor) -> None:
        batch, length, _ = logits.shape
        forward_batch = ForwardBatch.speculate(self.runner.cache, batch, length)
        logits.copy_(self.runner.forward(self._inputs[:batch, :length], forward_batch, arrived).view(logits.shape))

    def _accept(self, logits: Tensor) -> None:
        rows, cache = slice(len(logits)), self.runner.cache
        self._commit(rows, logits, cache.pending[rows])
        cache.lengths[rows].add_(cache.pending[rows])

    def _commit(self, rows: slice, logits: Tensor, counts: Tensor) -> None:
        tokens, ends = self._sample(rows, logits, self.positions[rows]), (self.positions[rows], self._limits[rows])
        commit_tokens(tokens, self._stops, *ends, self._table[rows, 1], self._inputs[rows, 0], counts)
