"""The scalar ALU."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tests.amd.emulator import arithmetic as math
from tests.amd.emulator.arithmetic import same, wide
from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import EXEC, Instruction, Operand
from tests.amd.emulator.errors import UnsupportedError
from tests.amd.emulator.waves import DTYPES, LETTERS, Step, Waves, reader, writer

Function = Callable[..., Any]
# How SCC is set, from the result (before it is cut to size) and the sources.
FLAGS: dict[str, Function] = {
    "nonzero": lambda result, *_: result != 0,
    "carry": lambda result, *_: result >> 32 != 0,
    "overflow": lambda result, *_: result != result.astype(np.int32),
    "less": lambda _, a, b: a < b,
    "greater": lambda _, a, b: a > b,
}
LOGIC: dict[str, Function] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b, "nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b), "and_not0": lambda a, b: ~a & b, "or_not0": lambda a, b: ~a | b,
}  # fmt: skip


def _bit_field(a: Array, b: Array) -> Array:
    return math.bit_field(a, b, b >> 16 & 127)


# name: (types of the result and the sources, where c is SCC; function; flag)
OPS: dict[str, tuple[str, Function, str | None]] = {
    "add_u32": ("uuu", lambda a, b: wide(a) + b, "carry"),
    "sub_u32": ("uuu", lambda a, b: wide(a) - b, "carry"),
    "addc_u32": ("uuuc", lambda a, b, c: wide(a) + b + c, "carry"),
    "subb_u32": ("uuuc", lambda a, b, c: wide(a) - b - c, "carry"),
    "add_i32": ("iii", lambda a, b: wide(a) + b, "overflow"),
    "sub_i32": ("iii", lambda a, b: wide(a) - b, "overflow"),
    "mul_i32": ("iii", operator.mul, None),
    "mul_hi_i32": ("iii", math.high_product, None),
    "mul_hi_u32": ("uuu", math.high_product, None),
    "abs_i32": ("ii", np.abs, "nonzero"),
    "ashr_i32": ("iiu", math.shift_right, "nonzero"),
    "ashr_i64": ("IIu", math.shift_right, "nonzero"),
    "brev_b32": ("uu", math.reverse_bits, None),
    "bfm_b32": ("uuu", lambda a, b: (1 << (a & 31)) - 1 << (b & 31), None),
    "clz_i32_u32": ("iu", math.leading_zeros, None),
    "cls_i32": ("ii", math.leading_signs, None),
    "sext_i32_i8": ("iu", lambda a: a.astype(np.int8), None),
    "sext_i32_i16": ("iu", lambda a: a.astype(np.int16), None),
    "pack_ll_b32_b16": ("uuu", lambda a, b: a & 0xFFFF | b << 16, None),
    "pack_lh_b32_b16": ("uuu", lambda a, b: a & 0xFFFF | b & 0xFFFF0000, None),
    "pack_hl_b32_b16": ("uuu", lambda a, b: a >> 16 | b << 16, None),
    "pack_hh_b32_b16": ("uuu", lambda a, b: a >> 16 | b & 0xFFFF0000, None),
    "add_f32": ("fff", operator.add, None),
    "sub_f32": ("fff", operator.sub, None),
    "mul_f32": ("fff", operator.mul, None),
    "min_f32": ("fff", np.fmin, None),
    "max_f32": ("fff", np.fmax, None),
    "fmac_f32": ("ffff", math.fma, None),
    "fmaak_f32": ("ffff", math.fma, None),
    "fmamk_f32": ("ffff", math.fma, None),
    "trunc_f32": ("ff", np.trunc, None),
    "floor_f32": ("ff", np.floor, None),
    "rndne_f32": ("ff", np.rint, None),
    "cvt_f32_i32": ("fi", same, None),
    "cvt_f32_u32": ("fu", same, None),
    "cvt_f32_f16": ("fh", same, None),
    "cvt_hi_f32_f16": ("fu", lambda a: (a >> 16).astype(np.uint16).view(np.float16), None),
    "cvt_i32_f32": ("if", math.to_integer(np.int32), None),
    "cvt_u32_f32": ("uf", math.to_integer(np.uint32), None),
}
for _n in 1, 2, 3, 4:
    OPS[f"lshl{_n}_add_u32"] = "uuu", lambda a, b, n=_n: (wide(a) << n) + b, "carry"
for _suffix in "i32", "u32":
    OPS[f"min_{_suffix}"] = 3 * LETTERS[_suffix], np.minimum, "less"
    OPS[f"max_{_suffix}"] = 3 * LETTERS[_suffix], np.maximum, "greater"
for _suffix in "i32", "u32", "i64", "u64":
    OPS[f"bfe_{_suffix}"] = 2 * LETTERS[_suffix] + "u", _bit_field, "nonzero"
for _suffix, _t in ("b32", "u"), ("b64", "U"):
    OPS |= {f"{name}_{_suffix}": (3 * _t, function, "nonzero") for name, function in LOGIC.items()}
    OPS[f"mov_{_suffix}"] = 2 * _t, same, None
    OPS[f"not_{_suffix}"] = 2 * _t, operator.invert, "nonzero"
    OPS[f"cselect_{_suffix}"] = 3 * _t + "c", lambda a, b, c: np.where(c, a, b), None
    OPS[f"lshl_{_suffix}"] = 2 * _t + "u", math.shift_left, "nonzero"
    OPS[f"lshr_{_suffix}"] = 2 * _t + "u", math.shift_right, "nonzero"
    OPS[f"bcnt1_i32_{_suffix}"] = "i" + _t, np.bitwise_count, "nonzero"
    OPS[f"ctz_i32_{_suffix}"] = "i" + _t, math.trailing_zeros, None
    OPS[f"bitset0_{_suffix}"] = _t + "u" + _t, lambda n, a: a & ~math.shift_left(np.ones_like(a), n), None
    OPS[f"bitset1_{_suffix}"] = _t + "u" + _t, lambda n, a: a | math.shift_left(np.ones_like(a), n), None


def _short(operand: Operand, signed: bool) -> Operand:
    value = int(operand.value) & 0xFFFF
    return operand._replace(value=value - 2 * (value & 0x8000) if signed else value)


def _test(function: Function, operands: list[Operand], types: str) -> Step:
    a, b = map(reader, operands, types)
    return lambda waves: np.copyto(waves.scc, function(a(waves), b(waves)), where=waves.on)


def _change_exec(function: Function, operands: list[Operand], letter: str, saves_old: bool) -> Step:
    mask = Operand("s", EXEC, operands[0].span)
    source, old = reader(operands[1], letter), reader(mask, letter)
    save, change = writer(operands[0], letter), writer(mask, letter)

    def step(waves: Waves) -> None:
        new = function(source(waves), old(waves))
        save(waves, old(waves) if saves_old else new)
        change(waves, new)
        np.copyto(waves.scc, new != 0, where=waves.on)

    return step


def decode(instruction: Instruction) -> Step:
    name, operands = instruction.name[2:], list(instruction.operands)
    if match := re.fullmatch(r"cmp(k?)_(\w+)_(\w\d\d)", name):
        operands[1] = _short(operands[1], match[3] == "i32") if match[1] else operands[1]
        return _test(math.COMPARISONS[match[2]], operands, 2 * LETTERS[match[3]])
    if match := re.fullmatch(r"bitcmp([01])_(b\d\d)", name):
        bit = int(match[1])
        return _test(lambda a, n: math.shift_right(a, n) & 1 == bit, operands, LETTERS[match[2]] + "u")
    if (match := re.fullmatch(r"(\w+)_(save|wr)exec_(b\d\d)", name)) and match[1] in LOGIC:
        return _change_exec(LOGIC[match[1]], operands, LETTERS[match[3]], match[2] == "save")
    if name in ("movk_i32", "addk_i32", "mulk_i32"):
        name, operands[1] = name.replace("k", "").replace("mov_i", "mov_b"), _short(operands[1], True)
    if name not in OPS:
        raise UnsupportedError("an unknown opcode")
    types, function, flag = OPS[name]
    if len(operands) < len(types.rstrip("c")):
        operands.append(operands[0])  # the destination is the last source
    sources = [reader(operand, letter) for operand, letter in zip(operands[1:], types[1:].rstrip("c"), strict=True)]
    sources += [lambda waves: waves.scc] * types.endswith("c")
    write, dtype = writer(operands[0], types[0]), DTYPES[types[0]]

    def step(waves: Waves) -> None:
        values = [source(waves) for source in sources]
        result = function(*values)
        if flag:
            np.copyto(waves.scc, FLAGS[flag](result, *values), where=waves.on)
        write(waves, result.astype(dtype, copy=False))

    return step
