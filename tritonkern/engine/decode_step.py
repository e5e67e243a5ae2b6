"""A decode step on the device: draft, verify, accept. Each of the three is one graph, and none reads the host.

The decoding requests are the first rows of a persistent batch. A row's small state lives here, and moves when the last
row fills a gap; its cache stays in its slot. The other rows are padding, and accept nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritonkern.engine.request import Request
from tritonkern.engine.runner import Runner
from tritonkern.engine.token_tables import TokenTables
from tritonkern.mmq.tiles import DECODE_TOKENS
from tritonkern.nets.batch import ForwardBatch
from tritonkern.recurrent.pool import MAX_STEP_TOKENS
from tritonkern.runtime.copies import copy_from_host, to_device
from tritonkern.runtime.launch import ceil_div
from tritonkern.sampling.commit import commit_tokens
from tritonkern.sampling.processors import SETTINGS, process_logits
from tritonkern.sampling.verify import verify


class Drafter:
    """Drafts with the model's MTP head. A subclass may put other tokens in `steps.drafts`; -1 ends a draft."""

    def begin(self, prompt: int, slot: int) -> None:
        """From now on, prompt number `prompt` of the call is row `slot` of the batch."""

    def draft(self, steps: "DecodeSteps", batch: int, length: int) -> None:
        steps.draft(batch, length)


class Joining(NamedTuple):
    """A request whose `tokens` are in the cache. It may have a token at each position before `limit`."""

    request: Request
    slot: int
    tokens: Sequence[int]
    limit: int


class Sampler(NamedTuple):
    """What any request in a step needs. A request's tokens are the same whatever else is switched on."""

    filtered: bool = False
    processed: bool = False


class DecodeSteps:
    """Each row has its slot, the `positions` of its next token, the `lengths` before its last, and its `limits`.

    A step writes its tokens only to the rollback logs. Those that it accepts are `pending` until the row's next step
    commits them to the recurrent states.
    """

    def __init__(self, runner: Runner) -> None:
        plan, vocabulary = runner.plan, runner.decoder.vocabulary
        self.runner, self.rows = runner, 0
        new = partial(torch.zeros, dtype=torch.int64, device=runner.decoder.device)
        self._padding = to_device(np.array([[-1], [0], [0], [1], [0], [0]]), runner.decoder.device)
        self._fields = self._padding.repeat(1, DECODE_TOKENS)
        self.slots, self.lengths, self.pending, self.positions, self.limits, self._seeds = self._fields
        # For each row: its last token and the drafts after it, then the tokens that the step kept.
        self.table = new((plan.slots, 2, MAX_STEP_TOKENS))
        self.inputs, self.drafts = self.table[:, 0], self.table[:, 0, 1:]
        self._settings = new((plan.slots, SETTINGS.value), dtype=torch.float32)
        self._tokens = TokenTables(plan.slots, vocabulary, runner.decoder.device)
        rows = min(plan.slots * (plan.drafting.drafts + 1), DECODE_TOKENS)
        self._logits = new((rows, vocabulary), dtype=torch.float32)
        self._masks = new((rows, ceil_div(vocabulary, 32)), dtype=torch.int32)
        self.sampler = Sampler()

    def join(self, joining: Sequence[Joining], logits: Tensor, sampler: Sampler) -> Tensor:
        """Add rows, and sample their first tokens from `logits` [rows, V]. Returns their part of the table."""
        rows, fields, settings = slice(self.rows, self.rows + len(joining)), [], []
        for request, slot, tokens, limit in joining:
            self._tokens.assign(slot, request, tokens)
            fields.append((slot, 0, 0, len(tokens), limit, request.seed))
            settings.append((*request.sampling.row(), request.constraint is not None))
        self._fields[:, rows] = to_device(np.array(fields, np.int64).T, self.table.device)
        copy_from_host(self._settings[rows], settings)
        self.rows = rows.stop
        self._commit(rows, logits[:, None], sampler, self.pending.new_empty(len(joining)))
        return self.table[rows]

    def leave(self, row: int) -> None:
        """The last row takes its place."""
        self.rows -= 1
        if row < self.rows:
            self._fields[:, row] = self._fields[:, self.rows]
            self.table[row], self._settings[row] = self.table[self.rows], self._settings[self.rows]
        self._fields[:, self.rows : self.rows + 1] = self._padding

    def clear(self) -> None:
        self.rows = 0
        self._fields.copy_(self._padding)

    def logits(self, batch: int, drafts: int) -> Tensor:
        """[batch, drafts + 1, V]: where a step of that shape leaves its logits."""
        return self._logits[: batch * (drafts + 1)].view(batch, drafts + 1, -1)

    def new_masks(self, batch: int, drafts: int) -> np.ndarray:
        return np.full((batch, drafts + 1, self._masks.shape[1]), -1, np.int32)

    def set_masks(self, masks: np.ndarray) -> None:
        """The grammars' masks for the next `join` or `accept`, from `new_masks`."""
        copy_from_host(self._masks[: masks.shape[0] * masks.shape[1]].view(masks.shape), masks)

    def draft(self, batch: int, length: int) -> None:
        """Fill `drafts` from the head, or with no head end them."""
        if self.runner.decoder.head:
            filtered = self.sampler.filtered
            self.runner.replay(("draft", batch, length, filtered), partial(self._draft, batch, length, filtered))
        else:
            self.drafts[:batch, :length] = -1

    def replace_drafts(self, drafts: dict[int, list[int]], batch: int, length: int, keep_others: bool) -> None:
        """Give some rows other `drafts`. Unless `keep_others`, the rest have none."""
        given, current = np.full((batch, length), -1), self.drafts[:batch, :length]
        for row, tokens in drafts.items():
            given[row] = tokens
        uploaded = to_device(given, current.device)
        current.copy_(uploaded.where(uploaded >= 0, current) if keep_others else uploaded)

    def verify(self, batch: int, drafts: int) -> None:
        tokens, logits = self.inputs[:batch, : drafts + 1], self.logits(batch, drafts)
        self.runner.decode(("verify", batch, drafts), tokens, self._batch(batch, drafts + 1), logits)

    def accept(self, batch: int, drafts: int) -> Tensor:
        """Returns the batch's part of the table."""
        commit = partial(self._commit, slice(batch), self.logits(batch, drafts), self.sampler, self.pending[:batch])
        self.runner.replay(("accept", batch, drafts, self.sampler), commit)
        return self.table[:batch]

    def _batch(self, batch: int, length: int) -> ForwardBatch:
        return ForwardBatch(self.slots[:batch], self.lengths[:batch], length, self.pending[:batch])

    def _sample(self, rows: slice, logits: Tensor, positions: Tensor, filtered: bool) -> Tensor:
        """Broken logits give NOT_FINITE. From the head, that only ends the draft."""
        drafts = self.drafts[rows, : logits.shape[1] - 1]
        return verify(logits, drafts, None, self._settings[rows], self._seeds[rows], positions, filtered, True)[0]

    def _draft(self, batch: int, length: int, filtered: bool) -> None:
        """A draft gets the Gumbel noise that the trunk's sample will have, so close distributions agree."""
        head, cache, p_min = self.runner.decoder.head, self.runner.cache, self.runner.plan.drafting.p_min
        assert head
        rows, forward_batch = slice(batch), self._batch(batch, 1)
        tokens, hidden = self.inputs[rows, :1], head.last_hidden(cache, forward_batch)
        offsets = torch.arange(length, device=tokens.device)[:, None]
        starts, positions, drafts = forward_batch.starts + offsets, self.positions[rows] + offsets, []
        for index in range(length):
            outputs = head.forward(tokens, hidden, cache, forward_batch._replace(starts=starts[index]))
            logits, hidden = head.logits(outputs), outputs.floats()[:, None]
            tokens = self._sample(rows, logits[:, None], positions[index], filtered)
            if p_min:
                chances = (logits.gather(1, tokens.clamp(min=0)) - logits.logsumexp(1, keepdim=True)).exp()
            drafts.append(tokens.where(chances >= p_min, -1) if p_min else tokens)
        self.drafts[rows, :length] = torch.cat(drafts, 1)

    def _commit(self, rows: slice, logits: Tensor, sampler: Sampler, counts: Tensor) -> None:
        (batch, length, _), slots, tables = logits.shape, self.slots[rows], self._tokens
        if sampler.processed:
            drafts, masks = self.drafts[rows, : length - 1], self._masks[: batch * length].view(batch, length, -1)
            logits = process_logits(logits, drafts, slots, self._settings[rows], tables.seen, tables.bias, masks)
        tokens = self._sample(rows, logits, self.positions[rows], sampler.filtered)
        progress = self.positions[rows], self.lengths[rows], self.limits[rows]
        commit_tokens(
            tokens, slots, tables.stops, tables.seen, *progress, self.table[rows, 1], self.inputs[rows, 0], counts
        )
