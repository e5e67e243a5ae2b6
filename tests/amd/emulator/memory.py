"""Global memory with exact bounds, and LDS that knows what was never written. Both log accesses for `races.py`."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tests.amd.emulator.arrays import Array, gather, scatter
from tests.amd.emulator.errors import FaultError, Findings
from tests.amd.emulator.races import Access, Moment, Ordering, find_races

POISON = 0x7FDE7FDE  # NaN as float32, and as two float16 or bfloat16
_REGION_BITS = 40
_MOST_LOGGED = 1 << 23


class Atomic(NamedTuple):
    """`apply` gives the new value from the old one and a lane's operands."""

    name: str
    dtype: Any
    apply: Callable[..., Array]
    releases: bool


class Region(NamedTuple):
    """A tensor: bytes `start` to `stop` of `storage`. `owned` marks its own among those, if it has gaps."""

    name: str
    storage: Array
    start: int
    stop: int
    owned: Array | None = None


class GlobalMemory:
    """Each region has addresses of its own, far from all others, so an overrun cannot land in a neighbour."""

    def __init__(self, group_waves: int, findings: Findings, races: bool) -> None:
        self.findings, self.races, self.ordering, self._now = findings, races, Ordering(group_waves), Moment()
        self.regions: list[Region] = []
        self._bases: list[int] = []
        self._logs: dict[int, list[Access]] = {}
        self._logged: Counter[int] = Counter()
        self._written: dict[int, Region] = {}

    def add(self, region: Region) -> int:
        """Its address: aligned as on the host, and just under a multiple of 4 GiB so that a lost carry shows."""
        self.regions.append(region)
        alignment = (region.storage.ctypes.data + region.start) % 256
        self._bases.append((len(self.regions) << _REGION_BITS) + (1 << _REGION_BITS - 1) - 256 + alignment)
        return self._bases[-1]

    def _split(self, addresses: Array, size: int, where: object) -> Iterator[tuple[Region, Any, Array]]:
        """Each region that is touched, which of the addresses lie in it, and their places in its storage."""
        if not len(addresses):
            return
        low, high = int(addresses.min()) >> _REGION_BITS, int(addresses.max()) >> _REGION_BITS
        if low < 1 or high > len(self.regions):
            raise FaultError(f"{where} touches a wild address, in {addresses.min():#x} to {addresses.max():#x}")
        for number in range(low, high + 1):
            chosen = slice(None) if low == high else addresses >> _REGION_BITS == number
            region, offsets = self.regions[number - 1], addresses[chosen] - self._bases[number - 1]
            if not len(offsets):
                continue
            first, last, length = offsets.min(), offsets.max() + size, region.stop - region.start
            if first < 0 or last > length:
                raise FaultError(f"{where} touches bytes {first} to {last} of {region.name}, which has {length}")
            if region.owned is not None:
                self.findings.note(f"access in a gap of {region.name}", where, ~gather(region.owned, offsets, size))
            yield region, chosen, offsets + region.start

    def _log(self, region: Region, access: Access) -> None:
        key = region.storage.ctypes.data
        if access.data is not None:
            self._written[key] = region
        self._logged[key] += len(access.places)
        if self.races and self._logged[key] <= _MOST_LOGGED:
            self._logs.setdefault(key, []).append(access)

    def _tick(self) -> Moment:
        self._now = Moment(self._now.clock + 1, *self._now[1:])
        return self._now

    def barrier(self, is_fence: bool) -> None:
        self._now = Moment(self._now.clock, self._now.barriers + 1, self._now.fences + is_fence)

    def load(self, addresses: Array, size: int, who: Array, where: object) -> Array:
        data, moment = np.empty((len(addresses), size), np.uint8), self._tick()
        for region, chosen, places in self._split(addresses, size, where):
            data[chosen] = gather(region.storage, places, size)
            self._log(region, Access(places, size, who[chosen], None, where, moment))
        return data

    def store(self, addresses: Array, data: Array, who: Array, where: object) -> None:
        moment = self._tick()
        for region, chosen, places in self._split(addresses, data.shape[1], where):
            scatter(region.storage, places, data[chosen])
            self._log(region, Access(places, data.shape[1], who[chosen], data[chosen], where, moment))

    def update(self, atomic: Atomic, addresses: Array, operands: Array, who: Array, where: object) -> Array:
        """Returns the old bytes. Lanes that share an address take turns, in the order of waves and lanes."""
        size, moment = np.dtype(atomic.dtype).itemsize, self._tick()
        if (addresses % size).any():
            raise FaultError(f"{where} is misaligned")
        old, operands = np.empty((len(addresses), size), np.uint8), np.ascontiguousarray(operands).view(atomic.dtype)
        for region, chosen, places in self._split(addresses, size, where):
            lanes, left = np.arange(len(addresses))[chosen], np.arange(len(places))
            while len(left):
                firsts = np.unique(places[left], return_index=True)[1]
                turn, left = left[firsts], np.delete(left, firsts)
                old[lanes[turn]] = before = gather(region.storage, places[turn], size)
                after = atomic.apply(before.view(atomic.dtype)[:, 0], *operands[lanes[turn]].T)
                scatter(region.storage, places[turn], np.ascontiguousarray(after[:, None]).view(np.uint8))
            self._log(region, Access(places, size, who[chosen], old[chosen], where, moment, atomic.name))
        self.ordering.atomics(addresses, who, moment, atomic.releases)
        return old

    def invalidate(self, who: Array) -> None:
        self.ordering.invalidate(who, self._tick())

    def finish(self) -> None:
        for key, region in self._written.items() if self.races else ():
            if self._logged[key] > _MOST_LOGGED:
                self.findings["too many accesses to check for races", region.name] += 1
            else:
                find_races(self._logs[key], region.storage, self.ordering, f"global ({region.name})", self.findings)


class SharedMemory:
    """The LDS of several workgroups, end to end."""

    def __init__(self, groups: int, size: int, group_waves: int, findings: Findings, races: bool) -> None:
        self.size, self.stride, self.group_waves = size, -(-size // 16) * 16, group_waves
        self.findings, self.races = findings, races
        self.data = np.full(groups * self.stride // 4, POISON, np.uint32).view(np.uint8)
        self._unwritten = np.ones(len(self.data), np.bool_)
        self._log: list[Access] = []

    def _places(self, addresses: Array, size: int, who: Array, where: object) -> Array:
        if len(addresses) and addresses.max() + size > self.size:
            raise FaultError(f"{where} touches LDS up to byte {addresses.max() + size}, of {self.size}")
        self.findings.note("misaligned LDS access", where, addresses & (size - 1 if size != 12 else 15))
        return addresses + who // self.group_waves * self.stride

    def load(self, addresses: Array, size: int, who: Array, where: object) -> Array:
        places = self._places(addresses, size, who, where)
        self.findings.note("read of unwritten LDS", where, gather(self._unwritten, places, size))
        if self.races:
            self._log.append(Access(places, size, who, None, where))
        return gather(self.data, places, size)

    def store(self, addresses: Array, data: Array, who: Array, where: object) -> None:
        places = self._places(addresses, data.shape[1], who, where)
        scatter(self.data, places, data)
        scatter(self._unwritten, places, np.zeros(data.shape, np.bool_))
        if self.races:
            self._log.append(Access(places, data.shape[1], who, data, where))

    def add(self, addresses: Array, values: Array, who: Array, where: object) -> None:
        """Atomic additions do not race with each other, and they are not held against plain accesses."""
        places = self._places(addresses, 4, who, where)
        self.findings.note("read of unwritten LDS", where, gather(self._unwritten, places, 4))
        np.add.at(self.data.view(np.uint32), places // 4, values)

    def barrier(self) -> None:
        find_races(self._log, self.data, Ordering(self.group_waves), "LDS", self.findings)
        self._log.clear()
