"""Decides which sequences run, which pages they hold, and which prompt tokens each step reads. Plain Python.

Sequences start in the order that they came, when a slot and pages for their tokens are free. One that `shares_passes`
gets more pages as it grows. If none are left, the youngest such sequence is preempted: it waits again, and is then read
again. Any other sequence reserves all the pages that it can need, and is read alone in fixed chunks, so that its bits
depend on no other.
"""

from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tritonkern.cache.pages import PagePool
from tritonkern.cache.prefixes import Match, Prefix, PrefixCache, shared_length

# A long prompt saves a recurrent state this often, or less if that would fill a quarter of the saved states.
STATE_INTERVAL = 4096
# Ending a pass early costs about as much as reading this many tokens, so a shorter shared run gets no state of its own.
LEAST_SHARED = 128


@dataclass(eq=False)
class Sequence:
    """`tokens` are the prompt and the reply so far. At most `limit` of them are ever in the cache.

    It starts from a cached prefix if it `reuses`, and leaves prefixes if it `caches`, also at `boundaries`. Only
    sequences of one `group` run together. The fields from `slot` on are the scheduler's.
    """

    tokens: "array[int]"
    limit: int
    micro_batch: int
    shares_passes: bool = False
    reuses: bool = False
    caches: bool = False
    boundaries: tuple[int, ...] = ()
    group: Hashable = None

    slot: int = -1
    pages: list[int] = field(default_factory=list)
    prefilled: int = 0
    # Where its prefill ends a chunk, in order. The last is the end of the prefill.
    cuts: list[int] = field(default_factory=list)
    # A sequence that was reading the same tokens, and the position that this one waits for it to reach.
    leader: "tuple[Sequence, int] | None" = None

    @property
    def unread(self) -> int:
        return self.cuts[-1] - self.prefilled if self.cuts else 0

    def forget(self) -> None:
        """It has nothing in the cache any more."""
        self.slot, self.pages, self.prefilled, self.cuts = -1, [], 0, []


S = TypeVar("S", bound=Sequence)


class Admission(NamedTuple, Generic[S]):
    """A sequence has its slot and pages. It starts from a saved `state`, and from a `copy` of a prefix's last page."""

    sequence: S
    state: int | None
    copy: tuple[int, int] | None


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    start: int
    end: int


class Schedule(NamedTuple, Generic[S]):
    """The admissions come first, in order. Each chunk that runs is then reported to `finish_chunk`."""

    admissions: list[Admission[S]]
    passes: list[list[Chunk[S]]]


class Scheduler(Generic[S]):
    """`states` counts the recurrent states that can be saved, and is None for a model without any."""

    def __init__(self, slots: int, pages: int, page_size: int, states: int | None) -> None:
        self.slots, self.pool = slots, PagePool(pages, page_size)
        self.prefixes = PrefixCache(self.pool, states)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # the oldest first

    def schedule(self, budget: int) -> Schedule[S]:
        """About `budget` prompt tokens. The oldest prompt is sure of half, and the shortest ones come next."""
        room = budget - min(sum(each.unread for each in self.running), budget // 2)
        admissions = []
        for sequence in list(self.waiting) if len(self.running) < self.slots else ():
            if room <= 0 or len(self.running) == self.slots:
                break
            if self.running and sequence.group != self.running[0].group:
                break
            match = self.prefixes.match(sequence.tokens.tobytes()) if sequence.reuses else Match()
            if sequence.reuses and self._follows(sequence, match):
                continue
            if not (admission := self._admit(sequence, match)):
                break
            admissions.append(admission)
            room -= sequence.unread
        return Schedule(admissions, self._passes(budget))

    def finish_chunk(self, chunk: Chunk[S]) -> Prefix | None:
        """Returns a new prefix that ends with the chunk, if there is one."""
        sequence = chunk.sequence
        sequence.prefilled, is_cut = chunk.end, chunk.end == sequence.cuts[0]
        if is_cut:
            del sequence.cuts[0]
        if not self.prefixes.is_recurrent:
            return self.keep(sequence, chunk.end)
        return self.keep(sequence, chunk.end, has_logits=not sequence.cuts) if is_cut else None

    def keep(self, sequence: S, length: int, has_logits: bool = False) -> Prefix | None:
        """Cache a running sequence's first `length` tokens, which its recurrent state must have just reached."""
        if not sequence.caches:
            return None
        return self.prefixes.add(sequence.tokens[:length].tobytes(), sequence.pages, has_logits)

    def grow(self, sequence: S, length: int) -> list[S]:
        """Give it pages for `length` tokens. Returns the sequences preempted for that, perhaps ending with itself."""
        needed, preempted = self.pool.pages_for(min(length, sequence.limit)) - len(sequence.pages), []
        while sequence.shares_passes and sequence.slot >= 0 and needed > self._unreserved():
            preempted.append(next(each for each in reversed(self.running) if each.shares_passes))
            self.preempt(preempted[-1])
        if needed > 0 and sequence.slot >= 0:
            sequence.pages += self.prefixes.take_pages(needed)
        return preempted

    def preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.forget()

    def _unreserved(self) -> int:
        """A reserved page is taken only when it is needed, so that it evicts no prefix for nothing."""
        reserving = (each for each in self.running if not each.shares_passes)
        return self.pool.unused - sum(self.pool.pages_for(each.limit) - len(each.pages) for each in reserving)

    def _follows(self, sequence: S, match: Match) -> bool:
        """Whether it waits for a running sequence to read tokens that they share. It waits for one at most."""
        if sequence.leader is None and self.prefixes.capacity:
            ids, best = sequence.tokens.tobytes(), match.length + LEAST_SHARED - 1
            for other in self.running:
                if other.caches and other.cuts:
                    shared = shared_length(ids, other.tokens.tobytes())
                    # Only the logits at a prompt's end can spare another its last token.
                    shared = min(shared, len(sequence.tokens) - (sequence.tokens != other.tokens))
                    if shared > max(best, other.prefilled):
                        sequence.leader, best = (other, shared), shared
            if sequence.leader and self.prefixes.is_recurrent:
                sequence.leader[0].cuts = sorted({*sequence.leader[0].cuts, best})
        leader, position = sequence.leader or (sequence, 0)
        return bool(leader.cuts) and leader.prefilled < position

    def _admit(self, sequence: S, match: Match) -> Admission[S] | None:
        pool, length = self.pool, len(sequence.tokens)
        whole, partial = divmod(match.length, pool.page_size)
        shared = match.prefix.pages[:whole] if match.prefix else []
        needed = pool.pages_for(length if sequence.shares_passes else sequence.limit) - whole
        # A page is left for each sequence that grows, so that this one is not preempted at once.
        spare = sum(each.shares_passes and len(each.pages) < pool.pages_for(each.limit) for each in self.running)
        if needed + spare + sum(not pool.users[page] for page in shared) > self._unreserved():
            return None
        pool.use(shared)
        if match.prefix:
            self.prefixes.touch(match.prefix)
        sequence.pages = shared + self.prefixes.take_pages(pool.pages_for(length) - whole)
        sequence.slot = min(set(range(self.slots)) - {each.slot for each in self.running})
        sequence.prefilled, sequence.cuts, sequence.leader = match.length, self._cuts(sequence, match), None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if not match.prefix:
            return Admission(sequence, None, None)
        copy = (match.prefix.pages[whole], sequence.pages[whole]) if partial else None
        return Admission(sequence, match.prefix.state, copy)

    def _cuts(self, sequence: S, match: Match) -> list[int]:
        """A state is saved at boundaries, at intervals, where it leaves a cached sequence, and at its end."""
        length, cuts = len(sequence.tokens), set[int]()
        if sequence.caches and self.prefixes.is_recurrent and self.prefixes.capacity:
            interval = STATE_INTERVAL * -(-4 * (length - match.length) // (STATE_INTERVAL * self.prefixes.capacity))
            cuts = {*sequence.boundaries, *range(match.length, length - STATE_INTERVAL // 4, interval or 1)}
            if match.shared >= match.length + LEAST_SHARED:
                cuts.add(match.shared)
        return sorted(cut for cut in {*cuts, length} if match.length < cut <= length)

    def _passes(self, budget: int) -> list[list[Chunk[S]]]:
        reading = [each for each in self.running if each.cuts]
        if not reading:
            return []
        reserved = min(reading[0].cuts[0] - reading[0].prefilled, max(budget // 2, 1))
        left, shared, alone = budget - reserved, list[Chunk[S]](), list[Chunk[S]]()
        for sequence in sorted(reading, key=lambda each: each.unread):
            left += reserved if sequence is reading[0] else 0
            if left > 0 or sequence is reading[0]:
                most = (
                    max(left, reserved * (sequence is reading[0])) if sequence.shares_passes else sequence.micro_batch
                )
                chunk = Chunk(sequence, sequence.prefilled, min(sequence.prefilled + most, sequence.cuts[0]))
                (shared if sequence.shares_passes else alone).append(chunk)
                left -= chunk.end - chunk.start
        return [shared] * bool(shared) + [[chunk] for chunk in alone]
