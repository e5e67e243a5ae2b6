"""Loads, stores and atomics: scalar, global, buffer, scratch and LDS. Each completes at once."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tests.amd.emulator.arithmetic import flushed, wide
from tests.amd.emulator.arrays import Array, gather, scatter
from tests.amd.emulator.assembly import Instruction, Kernel, Operand
from tests.amd.emulator.errors import FaultError, UnsupportedError
from tests.amd.emulator.memory import Atomic
from tests.amd.emulator.waves import DTYPES, LETTERS, Step, Waves, reader

_MASKED = 1 << 31  # the offset that Triton gives a buffer access to switch it off
SWIZZLED = 1 << 31  # in the second word of a buffer resource: on gfx9, the mark of the scratch buffer
# The new value, from the old one and the lane's operands.
_ATOMICS: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "swap": lambda _, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
}  # fmt: skip
Locator = Callable[[Waves], tuple[Array, Any]]


class Shape(NamedTuple):
    """What a lane moves. `half` is the half of the register that it uses, if it leaves the other alone."""

    size: int
    signed: bool
    half: int | None


def _shape(name: str) -> Shape:
    match = re.search(r"_([bui])(\d+)", name)
    if not match:
        raise UnsupportedError("an unknown opcode")
    return Shape(int(match[2]) // 8, match[1] == "i", int("_hi" in name) if "_d16" in name else None)


def _chosen(values: Array, mask: Any) -> Array:
    return values.reshape(-1, *values.shape[2:]) if mask is True else values[mask]


def _outgoing(waves: Waves, first: int, shape: Shape, mask: Any) -> Array:
    """The bytes [lane, size] that the lanes of `mask` store."""
    words = np.array(_chosen(waves.v[first : first + -(-shape.size // 4)].transpose(1, 2, 0), mask), order="C")
    start = 2 * (shape.half or 0)
    return words.view(np.uint8)[:, start : start + shape.size]


def _incoming(waves: Waves, first: int, shape: Shape, mask: Any, data: Array) -> None:
    """Active lanes outside `mask` failed the range check, and get zeros."""
    if mask is not True:
        loaded, data = data, np.zeros((*waves.shape, shape.size), np.uint8)
        data[mask] = loaded
    values = data.view(f"{'i' if shape.signed else 'u'}{min(shape.size, 4)}").reshape(*waves.shape, -1)
    target = waves.v[first : first + values.shape[2]]
    if shape.half is not None:
        target = target.view(np.uint16)[..., shape.half :: 2]
    np.copyto(target, values.transpose(2, 0, 1), "unsafe", where=waves.mask)


def _global_locator(instruction: Instruction, address: Operand, base: Operand) -> Locator:
    offset = instruction.number("offset")
    if base.kind == "none":
        whole = reader(address, "I")
        return lambda waves: (whole(waves) + offset, waves.mask)
    start, more = reader(base, "I"), reader(address, "u")
    return lambda waves: (start(waves) + offset + more(waves), waves.mask)


def _buffer_locator(instruction: Instruction, size: int) -> Locator:
    """A raw buffer. The range check takes the lane's offset as unsigned, so a negative one is dropped."""
    _, address, resource, extra = instruction.operands
    lane_offset, wave_offset, offset = reader(address, "u"), reader(extra, "u"), instruction.number("offset")
    if bool(instruction.get("offen")) != (address.kind == "v"):
        raise UnsupportedError("an indexed buffer access")

    def locate(waves: Waves) -> tuple[Array, Any]:
        low, high, records = (wide(waves.s[:, resource.first + n, None]) for n in range(3))
        if ((high >> 16 != 0) & waves.on).any():
            raise UnsupportedError(f"{instruction} uses a buffer with a stride or a swizzle")
        offsets = np.broadcast_to(wide(lane_offset(waves)) + offset + wave_offset(waves), waves.shape)
        inside = offsets + size <= records
        if inside.all():
            return (high << 32 | low) + offsets, waves.mask
        surprises = ~inside & waves.mask & ((offsets < _MASKED) | (offsets >= _MASKED + (1 << 30)))
        waves.findings.note("the range check drops an access that was not masked", instruction, surprises)
        return (high << 32 | low) + offsets, inside & waves.mask

    return locate


def _vector_memory(instruction: Instruction) -> Step:
    name, operands, shape = instruction.name, instruction.operands, _shape(instruction.name)
    loads = "_load_" in name
    if name.startswith("buffer"):
        data, locate = operands[0], _buffer_locator(instruction, shape.size)
    else:
        data, address = operands[:2] if loads else operands[1::-1]
        locate = _global_locator(instruction, address, operands[2])
    for cache_hint in "glc", "slc", "dlc":
        instruction.get(cache_hint)

    def step(waves: Waves) -> None:
        addresses, mask = locate(waves)
        addresses, who = _chosen(addresses, mask), _chosen(waves.who, mask) + waves.first
        if loads:
            loaded = waves.memory.load(addresses, shape.size, who, instruction)
            _incoming(waves, data.first, shape, mask, loaded)
        else:
            waves.memory.store(addresses, _outgoing(waves, data.first, shape, mask), who, instruction)

    return step


def _float_add_of_gfx90a(old: Array, value: Array) -> Array:
    return flushed(flushed(old) + flushed(value))


def atomic(instruction: Instruction, kernel: Kernel, releases: bool) -> Step:
    """With glc it returns the old value."""
    match = re.fullmatch(r"(global|buffer)_atomic_([a-z]+)_([buif](?:32|64))", instruction.name)
    if not match or match[2] not in _ATOMICS:
        raise UnsupportedError("an unknown opcode")
    operands, returns, dtype = instruction.operands, instruction.get("glc"), DTYPES[LETTERS[match[3]]]
    flushes = (kernel.arch, match[2], match[3]) == ("gfx90a", "add", "f32")
    operation = Atomic(match[2], dtype, _float_add_of_gfx90a if flushes else _ATOMICS[match[2]], releases)
    shape = Shape(np.dtype(dtype).itemsize, False, None)
    if match[1] == "buffer":
        data, locate = operands[0], _buffer_locator(instruction, shape.size)
    else:
        data, locate = operands[-2], _global_locator(instruction, operands[-3], operands[-1])
    instruction.get("slc")

    def step(waves: Waves) -> None:
        addresses, mask = locate(waves)
        addresses, who = _chosen(addresses, mask), _chosen(waves.who, mask) + waves.first
        values = _outgoing(waves, data.first, shape._replace(size=4 * data.span), mask)
        old = waves.memory.update(operation, addresses, values, who, instruction)
        if returns:
            _incoming(waves, operands[0].first, shape, mask, old)

    return step


def _invalidate(waves: Waves) -> None:
    waves.memory.invalidate(_chosen(waves.who[:, :1], waves.on) + waves.first)


def _scratch(instruction: Instruction, data: Operand, address: Operand, base: Operand, share: int) -> Step:
    """A lane's own memory, where registers spill. `base` counts the bytes of `share` lanes."""
    lane_offset, wave_offset, offset = reader(address, "i"), reader(base, "i"), instruction.number("offset")
    shape = _shape(instruction.name)

    def step(waves: Waves) -> None:
        size, lane = waves.scratch_bytes, np.arange(waves.who.size).reshape(waves.shape)
        offsets = np.broadcast_to(lane_offset(waves) + wave_offset(waves) // share + offset, waves.shape)
        if (((offsets < 0) | (offsets + shape.size > size)) & waves.mask).any():
            raise FaultError(f"{instruction} leaves its {size} bytes of scratch")
        places = _chosen(lane * size + offsets, waves.mask)
        if "_load_" in instruction.name:
            _incoming(waves, data.first, shape, waves.mask, gather(waves.scratch, places, shape.size))
        else:
            scatter(waves.scratch, places, _outgoing(waves, data.first, shape, waves.mask))

    return step


def _buffer_or_scratch(instruction: Instruction, lanes: int) -> Step:
    data, address, resource, base = instruction.operands
    plain, scratch = _vector_memory(instruction), _scratch(instruction, data, address, base, lanes)
    return lambda waves: (scratch if ((waves.s[:, resource.first + 1, None] == SWIZZLED) & waves.on).any() else plain)(
        waves
    )


def _scalar_load(instruction: Instruction) -> Step:
    target, base, extra = instruction.operands
    start, more = reader(base, "I"), reader(extra, "i" if extra.kind == "constant" else "u")
    offset = instruction.number("offset")

    def step(waves: Waves) -> None:
        on = slice(None) if waves.on is True else waves.on[:, 0]
        addresses, who = (start(waves) + more(waves) + offset)[on, 0] & ~3, waves.who[on, 0] + waves.first
        data = waves.memory.load(addresses, 4 * target.span, who, instruction)
        waves.s[on, target.first : target.first + target.span] = data.view(np.uint32)

    return step


def _lds(instruction: Instruction) -> Step:
    name, operands, shape = instruction.name, instruction.operands, _shape(instruction.name)
    loads, offsets = name.startswith("ds_load"), [instruction.number("offset")]
    if "2addr" in name:
        offsets = [instruction.number(f"offset{n}") * shape.size * (64 if "stride64" in name else 1) for n in (0, 1)]
    address = reader(operands[loads], "u")
    firsts = [operands[0].first + n * shape.size // 4 for n in (0, 1)] if loads else [op.first for op in operands[1:]]

    def step(waves: Waves) -> None:
        mask = waves.mask
        base, who = _chosen(address(waves), mask).copy(), _chosen(waves.who, mask)
        for offset, first in zip(offsets, firsts, strict=False):
            addresses = wide(base + offset)
            if loads:
                _incoming(waves, first, shape, mask, waves.lds.load(addresses, shape.size, who, instruction))
            elif name == "ds_add_u32":
                waves.lds.add(addresses, _chosen(waves.v[first], mask), who, instruction)
            else:
                waves.lds.store(addresses, _outgoing(waves, first, shape, mask), who, instruction)

    return step


def decode(instruction: Instruction, kernel: Kernel) -> Step:
    name = instruction.name
    if "load" in name and "_d16" in name and kernel.arch == "gfx90a":
        raise UnsupportedError("a d16 load, which with ECC does not keep the other half")
    if name in ("buffer_gl1_inv", "buffer_wbinvl1", "buffer_wbinvl1_vol"):
        return _invalidate
    if name.startswith("s_load_"):
        return _scalar_load(instruction)
    if re.fullmatch(r"ds_add_u32|ds_(load|store)(_2addr(_stride64)?)?_[bui]\d+(_d16(_hi)?)?", name):
        return _lds(instruction)
    if not re.fullmatch(r"(global|buffer|scratch)_(load|store)(_d16(_hi)?)?_[bui]\d+(_d16(_hi)?)?", name):
        raise UnsupportedError("an unknown opcode")
    if name.startswith("scratch"):
        data, address = instruction.operands[:2] if "_load_" in name else instruction.operands[1::-1]
        return _scratch(instruction, data, address, instruction.operands[2], 1)
    if name.startswith("buffer") and kernel.arch == "gfx90a" and kernel.descriptor["private_segment_fixed_size"]:
        return _buffer_or_scratch(instruction, kernel.lanes)
    return _vector_memory(instruction)
