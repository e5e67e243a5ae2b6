"""Finds races in a log of accesses. Each access is held against the last write of its bytes.

Two accesses are ordered if one wave makes both, if a barrier of their workgroup lies between them, or if an atomic
releases after the first and a later atomic on the same address acquires before the second. On gfx11, a barrier orders
a global store only if the waves have waited for their stores.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.amd.emulator.arrays import Array, gather, scatter
from tests.amd.emulator.errors import Findings


class Moment(NamedTuple):
    """Counts so far: of global accesses, of barriers, and of those barriers that found every store complete."""

    clock: int = 0
    barriers: int = 0
    fences: int = 0


class Access(NamedTuple):
    """`size` bytes at each of `places`, by the waves `who`. `data` is None for a read. `atomic` names an operation."""

    places: Array
    size: int
    who: Array
    data: Array | None
    where: object
    moment: Moment = Moment()
    atomic: str = ""


class Ordering:
    """What the atomics of a launch order. Only one hand-over counts, and not a chain of them over several addresses.

    An atomic releases if its wave has waited for its stores. It acquires when its wave then invalidates the caches.
    """

    def __init__(self, group_waves: int) -> None:
        self.group_waves, self._serial = group_waves, 0
        # By workgroup: the wave, the moment, the atomic's address, and its place in the order of all atomics.
        self._releases: dict[int, list[tuple[int, Moment, int, int]]] = defaultdict(list)
        self._acquires: dict[int, list[tuple[int, Moment, int, int]]] = defaultdict(list)
        self._seen: dict[int, dict[int, int]] = defaultdict(dict)

    def atomics(self, addresses: Array, who: Array, moment: Moment, releases: bool) -> None:
        for address, wave in zip(addresses.tolist(), who.tolist(), strict=True):
            self._serial += 1
            self._seen[wave][address] = self._serial
            if releases:
                self._releases[wave // self.group_waves].append((wave, moment, address, self._serial))

    def invalidate(self, who: Array, moment: Moment) -> None:
        for wave in who.tolist():
            seen = self._seen.pop(wave, {})
            self._acquires[wave // self.group_waves] += [(wave, moment, *each) for each in seen.items()]

    def hands_over(self, wave: int, moment: Moment, later_wave: int, later: Moment) -> bool:
        acquired = {
            address: serial
            for by, at, address, serial in self._acquires[later_wave // self.group_waves]
            if (at.clock < later.clock if by == later_wave else at.barriers < later.barriers)
        }
        return any(
            serial < acquired.get(address, 0)
            for by, at, address, serial in self._releases[wave // self.group_waves]
            if (at.clock >= moment.clock if by == wave else at.fences > moment.fences)
        )

    def __bool__(self) -> bool:
        return self._serial > 0


def _starts_a_loop(read: Access, log: list[Access]) -> Array:
    """A loop of compare-and-swap begins with a plain read, whose value may be stale."""
    swapped = [each.places << 20 | each.who for each in log if each.atomic == "cmpswap"]
    return np.isin(read.places << 20 | read.who, np.concatenate(swapped or [[]]))


def _handed_over(access: Access, writers: Array, writes: Array, log: list[Access], ordering: Ordering) -> Array:
    """For the waves `writers` and their indices `writes` in the log, each in the shape of the access."""
    who = np.broadcast_to(access.who[:, None], writers.shape)
    pairs, inverse = np.unique(np.stack((who, writers, writes), -1).reshape(-1, 3), axis=0, return_inverse=True)
    verdicts = []
    for wave, writer, index in pairs.tolist():
        first, second = sorted(((wave, access.moment), (writer, log[index].moment)), key=lambda side: side[1])
        verdicts.append(ordering.hands_over(*first, *second))
    return np.array(verdicts)[inverse].reshape(writers.shape)


def find_races(log: list[Access], memory: Array, ordering: Ordering, space: str, findings: Findings) -> None:
    """Waves that write the same value do not race, and neither do two atomics."""
    stores = [(index, each) for index, each in enumerate(log) if each.data is not None]
    if not stores:
        return
    # Bytes are tracked in the largest cells that no access splits.
    cell = int(np.gcd.reduce([each.size | np.bitwise_or.reduce(each.places) for each in log] + [16]))
    shift = cell.bit_length() - 1
    last = np.zeros((len(memory) >> shift) + 1, np.int64)  # the write's index in the log, and its wave plus 1
    for index, each in stores:
        marks = each.who + np.int64((index << 32) + 1)
        scatter(last, each.places >> shift, marks[:, None].repeat(each.size >> shift, 1))
    _, barriers, fences = np.array([each.moment for each in log]).T
    atomics = np.array([bool(each.atomic) for each in log])
    for each in log:
        marks = gather(last, each.places >> shift, each.size >> shift)
        writers, who = marks.astype(np.int32) - 1, each.who[:, None]
        races = (writers != who) & (writers >= 0)
        if not races.any():
            continue
        writes, group_waves = marks >> 32, ordering.group_waves
        if barriers[-1]:
            ordered = fences[writes] != each.moment.fences
            if each.data is None:
                ordered |= barriers[writes] > each.moment.barriers
            races &= ~ordered | (writers // group_waves != who // group_waves)
        if each.atomic:
            races &= ~atomics[writes]
        elif each.data is not None:
            races &= (gather(memory, each.places, each.size) != each.data).reshape(*races.shape, cell).any(2)
        elif ordering:
            races &= ~(atomics[writes] & _starts_a_loop(each, log)[:, None])
        if ordering and races.any():
            races &= ~_handed_over(each, writers, writes, log, ordering)
        kind = "atomic" if each.atomic else "read" if each.data is None else "write"
        findings.note(f"{space} race: {kind} against a write", each.where, races)
