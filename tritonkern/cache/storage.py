"""The tensors of a whole model's cache: a state for each layer, the block tables, and the saved recurrent states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tritonkern.cache.states import CacheShape, HasState, KVCache
from tritonkern.runtime.copies import copy_from_host
from tritonkern.runtime.internals import foreach_copy, foreach_zero
from tritonkern.runtime.launch import ceil_div


class Cache:
    """It does as it is told: pages.py and prefixes.py decide who has which page and saved state. No method waits.

    `edits` counts the calls that have touched its tensors, for a stream that must come after them.
    """

    def __init__(self, blocks: Sequence[HasState], shape: CacheShape) -> None:
        self.shape, self.states = shape, [block.new_state(shape) for block in blocks]
        self._paged = [state for state in self.states if isinstance(state, KVCache)]
        size = shape.slots, ceil_div(shape.context, shape.page_size)
        devices = dict.fromkeys(state.pages.keys.device for state in self._paged)
        self._tables = {device: torch.full(size, -1, dtype=torch.int32, device=device) for device in devices}
        for state in self._paged:
            state.tables = self._tables[state.pages.keys.device]
        recurrent = [each for state in self.states for each in state.recurrent_states()]
        self._recurrent_states = [[each[slot] for each in recurrent] for slot in range(shape.slots)]
        self._saved: dict[int, list[Tensor]] = {}
        self.saved_logits: dict[int, Tensor] = {}
        self.edits = 0

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_states[0])

    def set_pages(self, slot: int, pages: Sequence[int], first: int = 0) -> None:
        """Write the slot's block table from entry `first` on. A new sequence's also clears the entries after them."""
        self.edits += 1
        for table in self._tables.values():
            entries = np.full(len(pages) - first if first else table.shape[1], -1)
            entries[: len(pages) - first] = pages[first:]
            copy_from_host(table[slot, first : first + len(entries)], entries)

    def copy_page(self, source: int, target: int) -> None:
        self.edits += 1
        if source != target and (tensors := [each for state in self._paged for each in state.tensors()]):
            foreach_copy([each[target] for each in tensors], [each[source] for each in tensors])

    def free_saved(self) -> None:
        self._saved.clear()
        self.saved_logits.clear()

    def allocate_saved(self, number: int, logits: Tensor) -> None:
        if number not in self._saved:
            self.saved_logits[number] = torch.empty_like(logits)
            self._saved[number] = [torch.empty_like(state) for state in self._recurrent_states[0]]

    def save(self, slot: int, number: int, logits: Tensor) -> None:
        """Copy `logits` [V] and the slot's recurrent states, whose rollback logs must hold nothing accepted."""
        self.edits += 1
        self.allocate_saved(number, logits)
        foreach_copy([*self._saved[number], self.saved_logits[number]], [*self._recurrent_states[slot], logits])

    def restore(self, slot: int, number: int | None) -> None:
        """With None, the slot's recurrent states become zero."""
        self.edits += 1
        if number is not None:
            foreach_copy(self._recurrent_states[slot], self._saved[number])
        elif self.is_recurrent:
            foreach_zero(self._recurrent_states[slot])
