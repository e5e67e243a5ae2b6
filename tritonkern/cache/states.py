"""Each layer's part of the cache. A running sequence has a slot: its index in every recurrent state and block table."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tritonkern.ref.attention import KVPages

# No tile of attention takes more keys at a time.
PAGE_SIZE = 128


class CacheShape(NamedTuple):
    """`slots` sequences of up to `context` tokens share `pages`, and can each roll back `drafts` tokens."""

    slots: int
    context: int
    pages: int
    drafts: int = 0
    page_size: int = PAGE_SIZE


class LayerState:
    """The base class, and the state of a layer that keeps nothing."""

    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    def recurrent_states(self) -> tuple[Tensor, ...]:
        """The tensors [slots, ...] that every token overwrites. They start at zero, and cannot be cut back."""
        return ()


class HasState(Protocol):
    def new_state(self, shape: CacheShape) -> LayerState: ...


class StatePool(NamedTuple):
    """A recurrent op's `states` [slots, ...], and its `record`: the rollback log of the last decode step."""

    states: Tensor
    record: Tensor


class RecurrentState(LayerState):
    """The conv's `window` of its last inputs, and the state of the SSD or delta-rule `scan`."""

    def __init__(self, window: StatePool, scan: StatePool) -> None:
        self.window, self.scan = window, scan

    def tensors(self) -> tuple[Tensor, ...]:
        return *self.window, *self.scan

    def recurrent_states(self) -> tuple[Tensor, ...]:
        return self.window.states, self.scan.states


class KVCache(LayerState):
    """An attention layer's `pages`, which are never cleared. The cache gives it the block `tables` of its device."""

    tables: Tensor

    def __init__(self, pages: KVPages) -> None:
        self.pages = pages

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.pages if tensor is not None)
