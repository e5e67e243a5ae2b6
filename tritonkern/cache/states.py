"""Each layer's part of the cache. A sequence has a slot, which is its index on the first axis of every tensor here."""

from typing import NamedTuple, Protocol

from torch import Tensor


class CacheShape(NamedTuple):
    """A cache holds `slots` sequences of `capacity` tokens, and can roll back `drafts` tokens of each."""

    slots: int
    capacity: int
    drafts: int = 0


class LayerState:
    """The base class, and the state of a layer that keeps nothing."""

    def tensors(self) -> tuple[Tensor, ...]:
        return ()

    def recurrent_states(self) -> tuple[Tensor, ...]:
        """The tensors that every token overwrites. They start at zero, and only a checkpoint can restore them."""
        return ()

    def grow(self, capacity: int) -> None:
        """Hold `capacity` tokens in every slot, keeping what is there."""


class HasState(Protocol):
    def new_state(self, shape: CacheShape) -> LayerState: ...


class StatePool(NamedTuple):
    """A recurrent op's `states` [slots, ...], and its `record`: the rollback log of the last speculative step."""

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
    """Keys and values [slots, kv_heads, capacity, head_dim]. With `scales`, they are q8_0 codes.

    Positions past a sequence's length are never read, so they are never cleared.
    """

    def __init__(self, keys: Tensor, values: Tensor, scales: Tensor | None = None) -> None:
        self.keys, self.values, self.scales = keys, values, scales

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.keys, self.values) if self.scales is None else (self.keys, self.values, self.scales)

    def grow(self, capacity: int) -> None:
        def larger(old: Tensor) -> Tensor:
            new = old.new_empty((*old.shape[:2], capacity, *old.shape[3:]))
            new[:, :, : old.shape[2]] = old
            return new

        self.keys = larger(self.keys)
        self.values = larger(self.values)
        self.scales = None if self.scales is None else larger(self.scales)
