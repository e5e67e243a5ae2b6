"""Checks `s_waitcnt` along every path of a kernel. The emulator's loads complete at once, so running shows nothing.

A counter says how many operations are in flight. In a queue that completes in order, waiting for a count of n
finishes all but the last n. Scalar loads complete in any order, so only a count of 0 finishes one.

| Queue | Counter | Holds |
|---|---|---|
| vmem | vmcnt | Loads, and atomics that return a value. On gfx90a also stores and the other atomics |
| store | vscnt | On gfx11, stores and the other atomics |
| lds | lgkmcnt | LDS accesses and permutes |
| smem | lgkmcnt | Scalar loads |
"""

import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from tests.amd.emulator.assembly import VCC, Instruction, Kernel, Operand
from tests.amd.emulator.errors import FaultError, UnsupportedError

_QUEUES = {"vmcnt": ("vmem",), "vscnt": ("store",), "lgkmcnt": ("lds", "smem"), "expcnt": ()}
# What is in flight is named by the half register that it will write, or by one of these.
_LDS_STORE, _GLOBAL_STORE = ("LDS store",), ("global store",)
Cell = tuple[str | int, ...]


class _Flight(NamedTuple):
    """`serial` counts the operations of its queue, and `origin` is the instruction's index."""

    serial: int
    origin: int


class _Effect(NamedTuple):
    """An instruction `uses` cells at once. If it joins a `queue`, it `fills` others when it completes."""

    uses: frozenset[Cell]
    queue: str = ""
    fills: frozenset[Cell] = frozenset()


@cache
def _cells(*operands: Operand) -> frozenset[Cell]:
    """gfx11 can load one half of a register while the other is in use."""
    return frozenset(
        (each.kind, each.first + n, half)
        for each in operands
        if each.kind in ("v", "s")
        for n in range(each.span)
        for half in ((0, 1) if each.half is None else (each.half,))
    )


def _effect(instruction: Instruction, arch: str) -> _Effect:
    name, operands = instruction.name, list(instruction.operands)
    if name.startswith("s_load"):
        return _Effect(_cells(*operands[1:]), "smem", _cells(operands[0]))
    if not re.match(r"ds_|(global|buffer|scratch)_(load|store|atomic)", name):
        operands += instruction.partner.operands if instruction.partner else ()
        operands += [Operand("s", VCC)] if name.startswith(("s_cbranch_vcc", "v_div_fmas")) else ()
        return _Effect(_cells(*operands) | ({_LDS_STORE} if name == "s_barrier" else set()))
    returns = re.search("load|permute|swizzle|_rtn", name) or ("atomic" in name and "glc" in instruction.modifiers)
    if "_d16" in name or (not returns and re.search(r"_b(8|16)$", name)):
        data = 0 if returns or name.startswith("buffer") else 1
        operands[data] = operands[data]._replace(half=int("_hi" in name))
    if returns:
        uses = operands if name.startswith("buffer_atomic") else operands[1:]
        return _Effect(_cells(*uses), "lds" if name.startswith("ds_") else "vmem", _cells(operands[0]))
    if name.startswith("ds_"):
        return _Effect(_cells(*operands), "lds", frozenset([_LDS_STORE]))
    fills = frozenset([_GLOBAL_STORE] if re.match("(global|buffer)_store", name) else [])
    return _Effect(_cells(*operands), "vmem" if arch == "gfx90a" else "store", fills)


def _counts(instruction: Instruction) -> list[tuple[str, int]]:
    """The queues that a wait names, with the count that it leaves in each."""
    if instruction.name == "s_waitcnt_depctr":
        return []
    text = re.sub(r"s_waitcnt_(\w+) null, (\w+)", r"\1(\2)", instruction.text)
    if not (counts := re.findall(r"(\w+cnt)\((\w+)\)", text)):
        raise UnsupportedError(f"the form of {instruction}")
    return [(queue, int(count, 0)) for counter, count in counts for queue in _QUEUES[counter]]


Flights = dict[str, dict[Cell, _Flight]]


class _Analysis:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.unordered = kernel, set[int]()
        self.effects = [_effect(each, kernel.arch) for each in kernel.instructions]

    def _may_overtake_stores(self, instruction: Instruction) -> bool:
        """On gfx90a a workgroup's accesses share one cache, in order, so its barriers need not wait for stores."""
        return "_atomic_" in instruction.name or (instruction.name == "s_barrier" and self.kernel.arch != "gfx90a")

    def through(self, block: range, before: Flights) -> Flights:
        """At the ends of a block, serials count back from 0, which is the latest operation."""
        flights, issued = {queue: dict(cells) for queue, cells in before.items()}, Counter[str]()
        for index in block:
            instruction, (uses, joins, fills) = self.kernel.instructions[index], self.effects[index]
            for queue, count in _counts(instruction) if instruction.name.startswith("s_waitcnt") else ():
                if queue != "smem" or not count:
                    done = issued[queue] - count
                    flights[queue] = {cell: each for cell, each in flights[queue].items() if each.serial > done}
            for queue, cells in flights.items():
                # A later load may take over a register only from one that is sure to complete before it.
                touched = uses if not fills or (queue == joins and queue != "smem") else uses | fills
                if cells and not cells.keys().isdisjoint(touched):
                    origin = self.kernel.instructions[max(cells[each].origin for each in cells.keys() & touched)]
                    raise FaultError(f"{self.kernel.name}: {instruction} does not wait for {origin}")
                if _GLOBAL_STORE in cells and self._may_overtake_stores(instruction):
                    self.unordered.add(index)
            if joins:
                issued[joins] += 1
                flights[joins] |= dict.fromkeys(fills, _Flight(issued[joins], index))
        return {
            queue: {cell: _Flight(each.serial - issued[queue], each.origin) for cell, each in cells.items()}
            for queue, cells in flights.items()
        }


def _merge(into: Flights, other: Flights) -> bool:
    """Keeps the later of two flights, and says whether that changed anything."""
    changed = False
    for queue, cells in other.items():
        for cell, flight in cells.items():
            if cell not in into[queue] or flight.serial > into[queue][cell].serial:
                into[queue][cell], changed = flight, True
    return changed


def check_waits(kernel: Kernel, blocks: dict[int, range]) -> set[int]:
    """Takes the basic blocks by their starts. Returns the atomics and barriers that may overtake a global store."""

    def empty() -> Flights:
        return {queue: {} for queues in _QUEUES.values() for queue in queues}

    analysis, entries, waiting = _Analysis(kernel), {0: empty()}, {0}
    while waiting:
        waiting.remove(start := min(waiting))
        flights, last = analysis.through(blocks[start], entries[start]), kernel.instructions[blocks[start][-1]]
        successors = [] if last.name in ("s_branch", "s_endpgm") else [blocks[start].stop]
        successors += [kernel.labels[str(last.operands[0].value)]] if "branch" in last.name else []
        for each in successors:
            is_new = each not in entries
            if each in blocks and (_merge(entries.setdefault(each, empty()), flights) or is_new):
                waiting.add(each)
    return analysis.unordered
