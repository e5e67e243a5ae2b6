"""The registers of a batch of waves, and typed access to operands.

A type is one letter: u, i, f (32 bits); w, s, h (16 bits: unsigned, signed, float); U, I, F (64 bits); m (a lane mask).
A vector is [wave, lane], and a scalar is [wave, 1], so NumPy's broadcasting does the rest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import EXEC, SCALARS, Kernel, Operand
from tests.amd.emulator.errors import UnsupportedError
from tests.amd.emulator.memory import POISON, GlobalMemory, SharedMemory

DTYPES: dict[str, Any] = {
    "u": np.uint32, "i": np.int32, "f": np.float32, "w": np.uint16, "s": np.int16, "h": np.float16,
    "U": np.uint64, "I": np.int64, "F": np.float64,
}  # fmt: skip
# The letter for each suffix of an opcode.
LETTERS = {
    "b32": "u", "u32": "u", "i32": "i", "f32": "f", "b16": "w", "u16": "w", "i16": "s", "f16": "h",
    "b64": "U", "u64": "U", "i64": "I", "f64": "F",
}  # fmt: skip
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Waves:
    """Waves at the same instruction run together: those that are `on`. `mask` is their EXEC, or True if it is full."""

    def __init__(self, kernel: Kernel, count: int, first: int, memory: GlobalMemory, lds: SharedMemory) -> None:
        self.count, self.lanes, self.first, self.memory, self.lds = count, kernel.lanes, first, memory, lds
        self.shape, self.findings = (count, self.lanes), memory.findings
        self.v = np.full((kernel.vector_registers, *self.shape), POISON, np.uint32)
        self.s = np.full((count, SCALARS), POISON, np.uint32)
        self.scratch_bytes = kernel.descriptor["private_segment_fixed_size"]
        self.scratch = np.full(count * self.lanes * -(-self.scratch_bytes // 4), POISON, np.uint32).view(np.uint8)
        self.scc = np.zeros((count, 1), np.bool_)
        self.who = np.repeat(np.arange(count, dtype=np.int32), self.lanes).reshape(self.shape)
        self.s[:, EXEC:] = 0xFFFFFFFF
        self.on: Any = True
        self.mask: Any = True

    def lanes_of(self, register: int) -> Array:
        packed = self.s.view(np.uint8)[:, 4 * register : 4 * register + self.lanes // 8]
        return np.unpackbits(packed, axis=1, bitorder="little").view(np.bool_)

    def refresh(self) -> None:
        """Follows any change of EXEC or of `on`."""
        mask = self.lanes_of(EXEC) & self.on
        self.mask = True if mask.all() else mask


Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]
Step = Callable[[Waves], None]


def constant_bits(operand: Operand, letter: str) -> int:
    size = np.dtype(DTYPES[letter]).itemsize
    if isinstance(operand.value, int):
        if (letter == "I" and operand.value >> 31 == 1) or (letter == "F" and operand.value > 64):
            raise UnsupportedError("a 32-bit literal whose extension is in doubt")
        return operand.value % (1 << 8 * size)
    if letter in "ws":
        raise UnsupportedError("a float constant for a 16-bit integer")
    return int(np.array(operand.value, f"f{size}").view(f"u{size}"))


def _bits(operand: Operand, letter: str) -> Reader:
    first, size = operand.first, np.dtype(DTYPES[letter]).itemsize
    if operand.kind in ("constant", "none"):
        value = np.full((1, 1), constant_bits(operand, letter), f"u{size}")
        if operand.half:
            raise UnsupportedError("the high half of a constant")
        return lambda _: value
    if operand.kind == "word" or operand.span != max(size // 4, 1):
        raise UnsupportedError(f"{operand} as type {letter}")
    half = operand.half or 0
    if operand.kind == "s":
        column = first * 4 // size + half
        return lambda waves: waves.s.view(f"u{size}")[:, column : column + 1]
    if size == 8:
        return lambda waves: waves.v[first + 1].astype(np.uint64) << 32 | waves.v[first]
    if size == 2:
        return lambda waves: waves.v[first].view(np.uint16)[:, half::2]
    return lambda waves: waves.v[first]


def typed(read: Reader, operand: Operand, letter: str) -> Reader:
    """Gives raw bits their type and the operand's sign modifiers. Halves are widened to float32."""
    dtype, sign = DTYPES[letter], 1 << 8 * np.dtype(DTYPES[letter]).itemsize - 1

    def signed(waves: Waves) -> Array:
        bits = read(waves) & sign - 1 if operand.absolute else read(waves)
        return bits ^ sign if operand.negated else bits

    bits = signed if operand.absolute or operand.negated else read
    return (lambda waves: HALVES.take(bits(waves))) if letter == "h" else lambda waves: bits(waves).view(dtype)


def reader(operand: Operand, letter: str) -> Reader:
    """What it returns may be a view of the register."""
    if letter != "m":
        return typed(_bits(operand, letter), operand, letter)
    if operand.kind != "s":
        raise UnsupportedError(f"{operand} as a lane mask")
    return lambda waves: waves.lanes_of(operand.first)


def as_bits(value: Array, letter: str) -> Array:
    cast = value.astype(DTYPES[letter], copy=False)
    return cast.view(f"u{cast.itemsize}")


def writer(operand: Operand, letter: str) -> Writer:
    """Scalars are written in the waves that are on, and vectors in the lanes of the mask. A half keeps the other."""
    first, half = operand.first, operand.half or 0
    size = np.dtype(DTYPES.get(letter, np.uint32)).itemsize

    def lane_mask(waves: Waves, value: Array) -> None:
        packed = np.packbits(np.broadcast_to(value, waves.shape) & waves.mask, axis=1, bitorder="little")
        np.copyto(waves.s.view(np.uint8)[:, 4 * first : 4 * first + waves.lanes // 8], packed, where=waves.on)
        if first >= EXEC:
            waves.refresh()

    def scalar(waves: Waves, value: Array) -> None:
        column = first * 4 // size
        np.copyto(waves.s.view(f"u{size}")[:, column : column + 1], as_bits(value, letter), where=waves.on)
        if first >= EXEC:
            waves.refresh()

    def vector(waves: Waves, value: Array) -> None:
        bits = as_bits(value, letter)
        if size == 2:
            np.copyto(waves.v[first].view(np.uint16)[:, half::2], bits, where=waves.mask)
        else:
            np.copyto(waves.v[first], bits, "unsafe", where=waves.mask)
        if size == 8:
            np.copyto(waves.v[first + 1], bits >> 32, "unsafe", where=waves.mask)

    if operand.kind == "none":
        return lambda _waves, _value: None
    if letter != "m" and operand.span != max(size // 4, 1):
        raise UnsupportedError(f"{operand} as type {letter}")
    return lane_mask if letter == "m" else scalar if operand.kind == "s" else vector
