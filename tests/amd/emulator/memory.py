"""Global memory with exact bounds, LDS that knows what was never written, and a detector of races in both."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tests.amd.emulator.errors import FaultError

Array = NDArray[Any]
POISON = 0x7FDE7FDE  # NaN as float32, and as two float16 or bfloat16
_REGION_BITS = 40
MOST_LOGGED = 1 << 23


class Findings(Counter[tuple[str, str]]):
    """Suspicious events that do not stop a launch, counted by (what, where)."""

    def note(self, what: str, where: object, flags: Array) -> None:
        if count := np.count_nonzero(flags):
            self[what, str(where)] += int(count)


def _items(cells: Array, size: int) -> Array:
    """A view whose element i is the `size` cells from cell i on."""
    width = size * cells.itemsize
    kind = {1: "u1", 2: "u2", 4: "u4", 8: "u8"}.get(width, f"V{width}")
    return np.ndarray((max(len(cells) - size + 1, 0),), kind, cells, strides=(cells.itemsize,))


def gather(cells: Array, places: Array, size: int) -> Array:
    return _items(cells, size)[places].view(cells.dtype).reshape(-1, size)


def scatter(cells: Array, places: Array, rows: Array) -> None:
    items = _items(cells, rows.shape[1])
    items[places] = np.ascontiguousarray(rows).view(items.dtype).ravel()


class Access(NamedTuple):
    """`size` bytes at each of `places`, by the waves `who`. `data` is None for a read."""

    places: Array
    size: int
    who: Array
    data: Array | None
    where: object
    epoch: int = 0


def find_races(log: list[Access], memory: Array, group_waves: int, space: str, findings: Findings) -> None:
    """Holds each access against the last writer of its bytes. Only a barrier orders two waves, in one workgroup.

    Waves that write the same value do not race.
    """
    writes = [each for each in log if each.data is not None]
    if not writes:
        return
    has_epochs = log[-1].epoch > 0
    writers, epochs = np.zeros(len(memory), np.int32), np.zeros(len(memory) * has_epochs, np.int32)
    for each in writes:
        scatter(writers, each.places, np.repeat(each.who[:, None] + 1, each.size, 1))
        if has_epochs:
            scatter(epochs, each.places, np.full((len(each.who), each.size), each.epoch, np.int32))
    for each in log:
        writer = gather(writers, each.places, each.size)
        if not writer.any():
            continue
        races = (writer != 0) & (writer != each.who[:, None] + 1)
        if not races.any():
            continue
        if has_epochs:
            same_group = (writer - 1) // group_waves == each.who[:, None] // group_waves
            races &= ~(same_group & (gather(epochs, each.places, each.size) != each.epoch))
        if each.data is not None:
            races &= gather(memory, each.places, each.size) != each.data
        findings.note(f"{space} race: {'read' if each.data is None else 'write'} against a write", each.where, races)


class Region(NamedTuple):
    """A tensor: bytes `start` to `stop` of `storage`. `owned` marks its own among those, if it has gaps."""

    name: str
    storage: Array
    start: int
    stop: int
    owned: Array | None = None


class GlobalMemory:
    """Each region has addresses of its own, far from all others, so an overrun cannot land in a neighbour."""

    def __init__(self, findings: Findings, races: bool) -> None:
        self.findings, self.races = findings, races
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
        if self.races and self._logged[key] <= MOST_LOGGED:
            self._logs.setdefault(key, []).append(access)

    def load(self, addresses: Array, size: int, who: Array, epoch: int, where: object) -> Array:
        data = np.empty((len(addresses), size), np.uint8)
        for region, chosen, places in self._split(addresses, size, where):
            data[chosen] = gather(region.storage, places, size)
            self._log(region, Access(places, size, who[chosen], None, where, epoch))
        return data

    def store(self, addresses: Array, data: Array, who: Array, epoch: int, where: object) -> None:
        for region, chosen, places in self._split(addresses, data.shape[1], where):
            scatter(region.storage, places, data[chosen])
            self._log(region, Access(places, data.shape[1], who[chosen], data[chosen], where, epoch))

    def finish(self, group_waves: int) -> None:
        for key, region in self._written.items() if self.races else ():
            if self._logged[key] > MOST_LOGGED:
                self.findings["too many accesses to check for races", region.name] += 1
            else:
                find_races(self._logs[key], region.storage, group_waves, f"global ({region.name})", self.findings)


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
        find_races(self._log, self.data, self.group_waves, "LDS", self.findings)
        self._log.clear()
