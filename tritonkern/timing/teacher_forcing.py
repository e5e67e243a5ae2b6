"""Teacher forcing: the engine's own passes on given tokens, for benchmarks and checks that need the logits."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tritonkern.engine.engine import Engine
from tritonkern.engine.passes import PromptChunk
from tritonkern.runtime.copies import to_device
from tritonkern.runtime.errors import TooLargeError


class TeacherForcing:
    """Takes over an idle engine's cache, and divides its pages evenly among the first `slots`. No method waits.

    A later request on the engine overwrites the sequences.
    """

    def __init__(self, engine: Engine, slots: int = 1) -> None:
        engine.restart()
        plan, self.runner, self.steps = engine.plan, engine.runner, engine.steps
        pages = min(plan.pages // slots, engine.scheduler.pool.pages_for(plan.context))
        self.context = min(pages * plan.page_size, plan.context)
        self._pages = [range(slot * pages, (slot + 1) * pages) for slot in range(slots)]
        self._lengths, self._pending = [0] * slots, [0] * slots

    def prefill(self, tokens: Sequence[int], slot: int = 0) -> Tensor:
        """Start a sequence afresh, and return its last token's logits [V]."""
        self._lengths[slot] = self._pending[slot] = 0
        self._extend(slot, len(tokens))
        self.runner.cache.set_pages(slot, self._pages[slot])
        self.runner.cache.restore(slot, None)
        size = self.runner.plan.micro_batch(len(tokens))
        for start in range(0, len(tokens), size):
            logits = self.runner.prefill([PromptChunk(tokens[start : start + size], slot, start)]).logits
        return logits[0].clone()

    def decode(self, tokens: Sequence[Sequence[int]], slots: Sequence[int] = (0,)) -> Tensor:
        """Add a row of `tokens` to each of `slots`, as drafts that are all accepted. Returns logits [rows, n, V]."""
        steps, rows, length = self.steps, len(slots), len(tokens[0])
        fields = [
            [slot, self._extend(slot, length), self._pending[slot], *row]
            for slot, row in zip(slots, tokens, strict=True)
        ]
        given = to_device(np.array(fields), steps.table.device)
        steps.slots[:rows], steps.lengths[:rows], steps.pending[:rows] = given[:, :3].T
        steps.inputs[:rows, :length] = given[:, 3:]
        batch = self.runner.plan.batch_of(rows)
        steps.verify(batch, length - 1)
        steps.clear()
        for slot in slots:
            self._pending[slot] = length
        return steps.logits(batch, length - 1)[:rows].clone()

    def _extend(self, slot: int, count: int) -> int:
        if (length := self._lengths[slot] + count) > self.context:
            raise TooLargeError(f"{length:,} tokens do not fit the context of {self.context:,}")
        self._lengths[slot] = length
        return length - count
