"""MFMA (gfx90a) and WMMA (gfx11, wave32). The layouts are those that AMD's matrix instruction calculator prints.

AMD has published no model of MFMA's rounding, so it sums in float64 and rounds once. WMMA follows `wmma.py`.
"""

import re

import numpy as np

from tests.amd.emulator import wmma
from tests.amd.emulator.arithmetic import flushed
from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import Instruction, Operand
from tests.amd.emulator.errors import UnsupportedError
from tests.amd.emulator.waves import HALVES, Step, Waves, constant_bits

# The MI200's 16-bit matrix instructions take subnormal inputs as zero, whatever the denormal mode.
with np.errstate(invalid="ignore"):
    _FLUSHED_HALVES = flushed(HALVES, 2.0**-14).astype(np.float64)
    _FLUSHED_BRAIN_FLOATS = wmma.VALUES["bf16"].astype(np.float64)
_SINGLE_BLOCK = ("16x16x16f16", "32x32x8f16", "16x16x16bf16_1k", "32x32x8bf16_1k", "16x16x16i8", "32x32x8i8")
_SINGLE_BLOCK_F32 = ("16x16x4f32", "32x32x2f32")


def _registers(waves: Waves, operand: Operand) -> Array:
    return waves.v[operand.first : operand.first + operand.span]


def _elements(registers: Array, kind: str) -> Array:
    """[register, wave, lane] as float64 [wave, lane, element]."""
    words = np.ascontiguousarray(registers.transpose(1, 2, 0))
    if kind == "f16":
        return _FLUSHED_HALVES.take(words.view(np.uint16))
    if kind == "bf16":
        return _FLUSHED_BRAIN_FLOATS.take(words.view(np.uint16))
    return words.view({"i8": np.int8, "u8": np.uint8, "f32": np.float32}[kind]).astype(np.float64)


def _addend(waves: Waves, instruction: Instruction) -> Array:
    addend = instruction.operands[3]
    return _registers(waves, addend) if addend.kind == "v" else np.array(constant_bits(addend, "u"), np.uint32)


def _accumulate(waves: Waves, instruction: Instruction, product: Array, is_float: bool) -> None:
    """`product` is [register, wave, lane]. Matrix instructions write every lane."""
    dtype = np.float32 if is_float else np.int32
    total = (product if is_float else product.astype(dtype)) + _addend(waves, instruction).view(dtype)
    np.copyto(_registers(waves, instruction.operands[0]).view(dtype), total, "same_kind", where=waves.on)


def _mfma(instruction: Instruction, size: int, kind: str) -> Step:
    """Lane size * g + i holds the g-th run of k, for row i of A or column i of B. D's rows go in runs of four."""
    runs = 64 // size

    def step(waves: Waves) -> None:
        a, b = (
            _elements(_registers(waves, each), kind).reshape(waves.count, runs, size, -1)
            for each in instruction.operands[1:3]
        )
        rows = a.transpose(0, 2, 1, 3).reshape(waves.count, size, -1)
        product = rows @ b.transpose(0, 1, 3, 2).reshape(waves.count, -1, size)
        spread = product.reshape(waves.count, -1, runs, 4, size).transpose(1, 3, 0, 2, 4)
        _accumulate(waves, instruction, spread.reshape(-1, *waves.shape), kind != "i8")

    return step


def _wmma(instruction: Instruction, kind: str) -> Step:
    """Lanes i and i + 16 both hold row i of A, or column i of B. D[i, j] is in register i // 2, lane i % 2 * 16 + j."""
    signs = [("u8", "i8")[signed] for signed in instruction.bits("neg_lo")[:2]] if kind == "iu8" else []

    def integers(waves: Waves, *factors: Array) -> None:
        a, b = map(_elements, factors, signs)
        product = a @ np.ascontiguousarray(b.transpose(0, 2, 1))
        _accumulate(waves, instruction, product.reshape(waves.count, 8, 32).transpose(1, 0, 2), False)

    def floats(waves: Waves, *factors: Array) -> None:
        on = slice(None) if waves.on is True else waves.on[:, 0]
        a, b = (each[:, on].view(np.uint16).reshape(8, -1, 16, 2).transpose(0, 3, 2, 1) for each in factors)
        c = np.broadcast_to(_addend(waves, instruction), (8, *waves.shape))[:, on].view(np.float32)
        c = c.transpose(0, 2, 1).reshape(16, 16, -1)
        d = wmma.multiply_add(a.reshape(16, 16, -1), b.reshape(16, 16, -1), c, kind)
        _registers(waves, instruction.operands[0]).view(np.float32)[:, on] = d.reshape(8, 32, -1).transpose(0, 2, 1)

    def step(waves: Waves) -> None:
        factors = [_registers(waves, operand) for operand in instruction.operands[1:3]]
        for each in factors:
            differ = each[..., :16] != each[..., 16:]
            differ = differ if waves.on is True else differ & waves.on
            waves.findings.note("the two halves of a WMMA operand differ", instruction, differ)
        if waves.mask is not True:
            waves.findings.note("WMMA with inactive lanes", instruction, ~waves.mask & waves.on)
        (integers if signs else floats)(waves, *(each[..., :16] for each in factors))

    return step


def decode(instruction: Instruction) -> Step:
    if match := re.fullmatch(r"v_wmma_[fi]32_16x16x16_(f16|bf16|iu8)", instruction.name):
        return _wmma(instruction, match[1])
    match = re.fullmatch(r"v_mfma_[fi]32_((\d+)x\d+x\d+(b?f\d+|i8)(_1k)?)", instruction.name)
    if match and match[1] in _SINGLE_BLOCK + _SINGLE_BLOCK_F32:
        return _mfma(instruction, int(match[2]), match[3])
    raise UnsupportedError("an unknown matrix instruction")
