"""The prefix cache's index: which token sequences have KV pages and a saved recurrent state. Plain Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tritonkern.cache.pages import PagePool

# A search looks at each prefix once.
MAX_PREFIXES = 256
# These latest prefixes are evicted last. A turn of a chat leaves up to this many.
PROTECTED = 4
# Token ids are compared as the bytes of int32s.
ID_BYTES = 4


def shared_length(first: bytes, second: bytes) -> int:
    """The number of tokens that both start with."""
    count = min(len(first), len(second)) // ID_BYTES
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False)
class Prefix:
    """`state` numbers its saved recurrent state, beside which may be the logits that follow it."""

    ids: bytes
    pages: list[int]
    state: int | None
    has_logits: bool
    priority: int = 0

    @property
    def length(self) -> int:
        return len(self.ids) // ID_BYTES


class Match(NamedTuple):
    """`length` tokens can be had from `prefix`. Some cached sequence starts with `shared`, which may be more."""

    prefix: Prefix | None = None
    length: int = 0
    shared: int = 0


class PrefixCache:
    """A recurrent state cannot be cut back, so with `states` a prefix serves only whole. With None any part of it does.

    Eviction is GreedyDual: a prefix's priority is its length, plus the priority of the last one evicted before its last
    use. So a long history outlives many short requests, but not for ever.
    """

    def __init__(self, pool: PagePool, states: int | None) -> None:
        self.pool, self.is_recurrent = pool, states is not None
        self.capacity = MAX_PREFIXES if states is None else min(states, MAX_PREFIXES)
        self.prefixes: list[Prefix] = []  # the least recently used first
        self._floor = 0

    def match(self, ids: bytes) -> Match:
        """At least the last token is left to read, unless its logits were saved."""
        best, most = Match(), len(ids) // ID_BYTES - 1
        for prefix in self.prefixes:
            is_whole = ids.startswith(prefix.ids)
            if prefix.length > best.shared and ids.startswith(memoryview(prefix.ids)[: ID_BYTES * (best.shared + 1)]):
                shared = min(prefix.length if is_whole else shared_length(ids, prefix.ids), most)
                best = best._replace(shared=shared) if self.is_recurrent else Match(prefix, shared, shared)
            if self.is_recurrent and is_whole and best.length < prefix.length <= most + prefix.has_logits:
                best = Match(prefix, prefix.length, best.shared)
        return best

    def touch(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self.prefixes.append(prefix)
        prefix.priority = self._floor + prefix.length

    def add(self, ids: bytes, pages: Sequence[int], has_logits: bool) -> Prefix | None:
        """Keep the first `pages` that hold `ids`. Returns the prefix if it is new, so that its state can be saved."""
        for other in list(self.prefixes):
            covers = other.ids == ids if self.is_recurrent else other.ids.startswith(ids)
            if covers and other.has_logits >= has_logits:
                self.touch(other)
                return None
            if covers or (not self.is_recurrent and ids.startswith(other.ids)):
                self.remove(other)
        if not self.capacity:
            return None
        if len(self.prefixes) == self.capacity:
            self._evict(self.prefixes)
        taken = {prefix.state for prefix in self.prefixes}
        state = next(index for index in range(self.capacity) if index not in taken) if self.is_recurrent else None
        prefix = Prefix(ids, list(pages[: self.pool.pages_for(len(ids) // ID_BYTES)]), state, has_logits)
        self.pool.keep(prefix.pages)
        self.prefixes.append(prefix)
        self.touch(prefix)
        return prefix

    def remove(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self.pool.forget(prefix.pages)

    def take_pages(self, count: int) -> list[int]:
        """Up to `pool.unused` pages, for which prefixes are evicted if need be."""
        users = self.pool.users
        while len(self.pool.free) < count:
            self._evict([each for each in self.prefixes if not all(users[page] for page in reversed(each.pages))])
        return self.pool.take(count)

    def _evict(self, candidates: list[Prefix]) -> None:
        victim = min(candidates[:-PROTECTED] or candidates[:1], key=lambda prefix: prefix.priority)
        self._floor = max(self._floor, victim.priority)
        self.remove(victim)
