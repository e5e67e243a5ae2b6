"""The vector ALU: plain, packed and mixed-precision arithmetic, with SDWA and DPP."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tests.amd.emulator import arithmetic as math
from tests.amd.emulator import lanes
from tests.amd.emulator.arithmetic import flushed, fma, same, shift_left, shift_right, wide
from tests.amd.emulator.arrays import Array
from tests.amd.emulator.assembly import EXEC, VCC, Instruction, Kernel, Operand
from tests.amd.emulator.errors import UnsupportedError
from tests.amd.emulator.waves import (
    DTYPES,
    LETTERS,
    Reader,
    Step,
    Waves,
    Writer,
    as_bits,
    constant_bits,
    reader,
    typed,
    writer,
)

Function = Callable[..., Any]
_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}


def _permute(a: Array, b: Array, picks: Array) -> Array:
    """Picks 0 to 7 are the bytes of a:b, 8 to 11 spread a sign, 12 is 0x00 and any more is 0xFF."""
    both, result = a.astype(np.uint64) << 32 | b, np.zeros((1, 1), np.uint32)
    for place in 0, 8, 16, 24:
        pick = picks >> place & 255
        byte = (both >> (pick & 7) * 8).astype(np.uint32) & 255
        if pick.max() > 7:
            sign = (both >> (pick & 3) * 16 + 15).astype(np.uint32) & 1
            byte = np.where(pick < 8, byte, np.where(pick < 12, sign, pick > 12) * 255)
        result = result | byte << place
    return result


def _is_of_class(a: Array, classes: Array) -> Array:
    size = np.abs(a)
    rank = (size > 0).astype(np.uint32) + (size >= 2.0**-126) + np.isinf(a)
    bit = np.where(np.isnan(a), a.view(np.uint32) >> 22 & 1, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def _fix_quotient(estimate: Array, below: Array, above: Array) -> Array:
    """v_div_scale does not scale here, so the estimate counts only where no scaling is needed."""
    sizes = np.abs(below), np.abs(above)
    is_tame = (np.minimum(*sizes) > 2.0**-40) & (np.maximum(*sizes) < 2.0**40)
    return np.where(is_tame, estimate, above / below)


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def _with_carry(total: Array) -> tuple[Array, Array]:
    return total, total >> 32 != 0


def _multiply_add_64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    total = a.astype(c.dtype) * b.astype(c.dtype) + c
    return total, total < c  # the carry is right only when unsigned; compilers do not read the other


def _transcendental(function: Function) -> Function:
    """Correctly rounded, where a GPU is within 1 ulp. As there, subnormals count as zero on both sides."""
    return lambda a: flushed(function(flushed(a).astype(np.float64)).astype(np.float32))


def _low_24(a: Array) -> Array:
    return wide(a << 8 >> 8)


def _count_below(a: Array, b: Array, first: int, width: int) -> Array:
    below = ((1 << np.clip(np.arange(width) - first, 0, 32)) - 1).astype(np.uint32)
    return np.bitwise_count(a & below) + b


# name: ("types of the results=types of the sources", function)
OPS: dict[str, tuple[str, Function]] = {
    "add_co_u32": ("um=uu", lambda a, b: _with_carry(wide(a) + b)),
    "sub_co_u32": ("um=uu", lambda a, b: _with_carry(wide(a) - b)),
    "subrev_co_u32": ("um=uu", lambda a, b: _with_carry(wide(b) - a)),
    "add_co_ci_u32": ("um=uum", lambda a, b, c: _with_carry(wide(a) + b + c)),
    "sub_co_ci_u32": ("um=uum", lambda a, b, c: _with_carry(wide(a) - b - c)),
    "subrev_co_ci_u32": ("um=uum", lambda a, b, c: _with_carry(wide(b) - a - c)),
    "mad_u64_u32": ("Um=uuU", _multiply_add_64),
    "mad_i64_i32": ("Im=iiI", _multiply_add_64),
    "add3_u32": ("u=uuu", lambda a, b, c: a + b + c),
    "add_lshl_u32": ("u=uuu", lambda a, b, c: shift_left(a + b, c)),
    "lshl_add_u32": ("u=uuu", lambda a, b, c: shift_left(a, b) + c),
    "lshl_or_b32": ("u=uuu", lambda a, b, c: shift_left(a, b) | c),
    "and_or_b32": ("u=uuu", lambda a, b, c: a & b | c),
    "or3_b32": ("u=uuu", lambda a, b, c: a | b | c),
    "xor3_b32": ("u=uuu", lambda a, b, c: a ^ b ^ c),
    "xnor_b32": ("u=uu", lambda a, b: ~(a ^ b)),
    "xad_u32": ("u=uuu", lambda a, b, c: (a ^ b) + c),
    "bfi_b32": ("u=uuu", lambda a, b, c: a & b | ~a & c),
    "bfe_u32": ("u=uuu", lambda a, b, c: math.bit_field(a, b, c & 31)),
    "bfe_i32": ("i=iuu", lambda a, b, c: math.bit_field(a, b, c & 31)),
    "bfrev_b32": ("u=u", math.reverse_bits),
    "alignbit_b32": ("u=uuu", lambda a, b, c: (a.astype(np.uint64) << 32 | b) >> (c & 31)),
    "perm_b32": ("u=uuu", _permute),
    "bcnt_u32_b32": ("u=uu", lambda a, b: np.bitwise_count(a) + b),
    "clz_i32_u32": ("i=u", math.leading_zeros),
    "ctz_i32_b32": ("i=u", math.trailing_zeros),
    "cls_i32": ("i=i", math.leading_signs),
    "mul_lo_u32": ("u=uu", operator.mul),
    "mul_lo_u16": ("w=ww", operator.mul),
    "mul_hi_u32": ("u=uu", math.high_product),
    "mul_hi_i32": ("i=ii", math.high_product),
    "mad_u16": ("w=www", lambda a, b, c: a * b + c),
    "mad_legacy_u16": ("w=www", lambda a, b, c: a * b + c),
    "mad_u32_u16": ("u=wwu", lambda a, b, c: wide(a) * b + c),
    "mad_i32_i16": ("i=ssi", lambda a, b, c: wide(a) * b + c),
    "pack_b32_f16": ("u=ww", lambda a, b: b.astype(np.uint32) << 16 | a),
    "cvt_u32_u16": ("u=w", same),
    "cvt_i32_i16": ("i=s", same),
    "cvt_f32_i32": ("f=i", same),
    "cvt_f32_u32": ("f=u", same),
    "cvt_f32_f16": ("f=h", same),
    "cvt_f32_f64": ("f=F", same),
    "cvt_f64_f32": ("F=f", same),
    "cvt_f16_f32": ("h=f", same),
    "cvt_f16_i16": ("h=s", same),
    "cvt_f16_u16": ("h=w", same),
    "cvt_i32_f32": ("i=f", math.to_integer(np.int32)),
    "cvt_u32_f32": ("u=f", math.to_integer(np.uint32)),
    "exp_f32": ("f=f", _transcendental(np.exp2)),
    "log_f32": ("f=f", _transcendental(np.log2)),
    "rcp_f32": ("f=f", _transcendental(np.reciprocal)),
    "rcp_iflag_f32": ("f=f", _transcendental(np.reciprocal)),
    "rsq_f32": ("f=f", _transcendental(lambda a: 1 / np.sqrt(a))),
    "sqrt_f32": ("f=f", _transcendental(np.sqrt)),
    "ldexp_f32": ("f=fi", np.ldexp),
    "frexp_mant_f32": ("f=f", lambda a: np.frexp(a)[0]),
    "frexp_exp_i32_f32": ("i=f", lambda a: np.frexp(a)[1]),
    "div_scale_f32": ("fm=fff", lambda a, _b, _c: (a, np.zeros((1, 1), np.bool_))),
    "div_fmas_f32": ("f=fff", fma),
    "div_fixup_f32": ("f=fff", _fix_quotient),
    "cmp_class_f32": ("m=fu", _is_of_class),
}
for _name in "mad", "mac", "madak", "madmk":  # not fused, and without subnormals
    OPS[f"{_name}_f32"] = "f=fff", lambda a, b, c: flushed(flushed(flushed(a) * flushed(b)) + flushed(c))
for _n in range(4):
    OPS[f"cvt_f32_ubyte{_n}"] = "f=u", lambda a, n=_n: a >> 8 * n & 255
for _t in "ui":
    OPS[f"mul_{_t}32_{_t}24"] = f"{_t}={_t * 2}", lambda a, b: _low_24(a) * _low_24(b)
    OPS[f"mul_hi_{_t}32_{_t}24"] = f"{_t}={_t * 2}", lambda a, b: _low_24(a) * _low_24(b) >> 32
    OPS[f"mad_{_t}32_{_t}24"] = f"{_t}={_t * 3}", lambda a, b, c: _low_24(a) * _low_24(b) + c
for _suffix, _t in LETTERS.items():
    _one, _two, _three = (f"{_t}={_t * count}" for count in (1, 2, 3))
    _shift = f"{_t}={'w' if _t in 'ws' else 'u'}{_t}"
    if _suffix[0] == "b":
        _family = {
            "mov": (_one, same), "not": (_one, operator.invert), "and": (_two, operator.and_),
            "or": (_two, operator.or_), "xor": (_two, operator.xor),
            "cndmask": (_two + "m", lambda a, b, c: np.where(c, b, a)),
            "lshlrev": (_shift, lambda n, a: shift_left(a, n)), "lshrrev": (_shift, lambda n, a: shift_right(a, n)),
        }  # fmt: skip
    else:
        _nc = "" if _suffix[0] == "f" else "_nc"
        _family = {
            f"add{_nc}": (_two, operator.add), f"sub{_nc}": (_two, operator.sub),
            f"subrev{_nc}": (_two, lambda a, b: b - a), "min": (_two, np.fmin), "max": (_two, np.fmax),
            "min3": (_three, lambda a, b, c: np.fmin(np.fmin(a, b), c)), "med3": (_three, _median),
            "max3": (_three, lambda a, b, c: np.fmax(np.fmax(a, b), c)),
            "minmax": (_three, lambda a, b, c: np.fmax(np.fmin(a, b), c)),
            "maxmin": (_three, lambda a, b, c: np.fmin(np.fmax(a, b), c)),
        } | {f"cmp_{name}": (f"m={_t * 2}", function) for name, function in math.COMPARISONS.items()}  # fmt: skip
    if _suffix[0] == "i":
        _family["ashrrev"] = _shift, lambda n, a: shift_right(a, n)
    if _suffix[0] == "f":
        _family |= {name: (_three, fma) for name in ("fma", "fmac", "fmaak", "fmamk") if _t != "F"}
        _family |= {"floor": (_one, np.floor), "ceil": (_one, np.ceil), "trunc": (_one, np.trunc)}
        _family |= {"rndne": (_one, np.rint), "mul": (_two, operator.mul)}
    OPS |= {f"{name}_{_suffix}": entry for name, entry in _family.items()}
# On gfx9 other 16-bit results clear the high half of their register. On gfx11 none does.
_KEEP_HIGH_HALF = re.compile(r"(fma|mad|m..3)_.16|(add|sub)_nc_i16")


def _clamped(function: Function, name: str, letter: str) -> Function:
    if letter in "fh":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    if "_nc_" not in name:
        raise UnsupportedError("clamp")
    limits = np.iinfo(DTYPES[letter])
    return lambda *values: function(*map(wide, values)).clip(limits.min, limits.max)


def _field_reader(operand: Operand, letter: str, field: str) -> Reader:
    """An SDWA source."""
    (offset, width), unsigned = _FIELDS[field], np.uint16 if letter in "wsh" else np.uint32
    whole = reader(Operand(*operand[:4]), "i" if operand.extended else "u")
    if operand.kind == "constant" and field == "DWORD":
        return reader(operand, letter)
    return typed(lambda waves: (whole(waves) << 32 - offset - width >> 32 - width).astype(unsigned), operand, letter)


def _field_writer(operand: Operand, letter: str, field: str, unused: str) -> Writer:
    (offset, width), write, old = _FIELDS[field], writer(operand, "u"), reader(operand, "u")
    ones = (1 << width) - 1 << offset
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise UnsupportedError(unused)

    def write_field(waves: Waves, value: Array) -> None:
        bits = as_bits(value, letter).astype(np.uint32) << offset & ones
        write(waves, bits if unused == "UNUSED_PAD" else bits | old(waves) & (0xFFFFFFFF ^ ones))

    return write_field


def _lookup(name: str, kernel: Kernel) -> tuple[str, str, Function]:
    if name in ("mbcnt_lo_u32_b32", "mbcnt_hi_u32_b32"):
        return "u", "uu", lambda a, b: _count_below(a, b, 32 * ("hi" in name), kernel.lanes)
    if name not in OPS:
        raise UnsupportedError("an unknown opcode")
    types, function = OPS[name]
    results, sources = types.split("=")
    return results, sources, function


Parts = tuple[Callable[[Waves], Any], list[Writer]]


def _plain(instruction: Instruction, kernel: Kernel) -> Parts:
    name, operands = instruction.name[2:], list(instruction.operands)
    if name.startswith("cmpx"):
        name, operands = name.replace("cmpx", "cmp"), [Operand("s", EXEC), *operands]
        if len(operands) != 3:
            raise UnsupportedError("v_cmpx with a destination")
    results, types, function = _lookup(name, kernel)
    if name.startswith(("fmac", "mac")):
        operands.append(operands[0])
    elif name.startswith("cndmask") and len(operands) == 3:
        operands.append(Operand("s", VCC))
    targets, sources = operands[: len(results)], operands[len(results) :]
    if len(sources) != len(types):
        raise UnsupportedError("the number of operands")
    if "16" in name and instruction.get("op_sel"):
        halves = instruction.bits("op_sel")
        sources = [each._replace(half=1) if high else each for each, high in zip(sources, halves, strict=False)]
        targets[0] = targets[0]._replace(half=1) if halves[len(sources)] else targets[0]
    readers = [
        _field_reader(each, letter, field) if (field := instruction.get(f"src{n}_sel")) else reader(each, letter)
        for n, (each, letter) in enumerate(zip(sources, types, strict=True))
    ]
    writers = list(map(writer, targets, results))
    if field := instruction.get("dst_sel"):
        writers[0] = _field_writer(targets[0], results[0], field, instruction.get("dst_unused"))
    elif results in "wsh" and kernel.arch == "gfx90a" and not _KEEP_HIGH_HALF.fullmatch(name):
        writers[0] = _field_writer(targets[0], results, "WORD_0", "UNUSED_PAD")
    if instruction.get("clamp"):
        function = _clamped(function, name, results[0])
    if instruction.get("row_mask"):
        writes_all = instruction.number("row_mask") & instruction.number("bank_mask") == 15 and instruction.get(
            "bound_ctrl"
        )
        if ("m" in results and not writes_all) or sources[0].negated or sources[0].absolute:
            raise UnsupportedError("this form of DPP")
        readers[0], writers[0] = lanes.with_dpp(instruction, kernel.lanes, readers[0], writers[0])
    if len(results) > 1:
        return lambda waves: function(*[read(waves) for read in readers]), writers
    return lambda waves: (function(*[read(waves) for read in readers]),), writers


def _part(operand: Operand, letter: str, high: int) -> Operand:
    """One half of a packed operand."""
    if operand.kind != "constant":
        return operand._replace(first=operand.first + high, span=1) if letter in "fu" else operand._replace(half=high)
    if not high or operand.value == 0:
        return operand
    if letter in "fu" or isinstance(operand.value, float):
        raise UnsupportedError("the high half of an inline constant")
    return operand._replace(value=constant_bits(operand, "u") >> 16)


def _packed(instruction: Instruction, kernel: Kernel) -> Parts:
    name, (target, *sources) = instruction.name[5:], instruction.operands
    picks = instruction.bits("op_sel"), instruction.bits("op_sel_hi", 1)
    if name == "mov_b32":
        low, high = (reader(_part(each, "u", pick), "u") for each, pick in zip(sources, picks[0], strict=False))
        return lambda waves: (low(waves).copy(), high(waves).copy()), [
            writer(_part(target, "u", n), "u") for n in (0, 1)
        ]
    letter, types, function = _lookup(re.sub(r"^(add|sub)_(?=[ui])", r"\1_nc_", name), kernel)
    if instruction.get("clamp"):
        function = _clamped(function, name, letter)
    halves = [
        [
            reader(_part(each, t, pick[n])._replace(negated=bool(signs[n])), t)
            for n, (each, t) in enumerate(zip(sources, types, strict=True))
        ]
        for pick, signs in zip(picks, (instruction.bits("neg_lo"), instruction.bits("neg_hi")), strict=True)
    ]
    writers = [writer(_part(target, letter, n), letter) for n in (0, 1)]
    return lambda waves: [function(*[read(waves) for read in half]) for half in halves], writers


def _mixed(instruction: Instruction) -> Parts:
    target, *sources = instruction.operands
    choices = zip(sources, instruction.bits("op_sel_hi"), instruction.bits("op_sel"), strict=False)
    a, b, c = (reader(_part(each, "h", high), "h") if half else reader(each, "f") for each, half, high in choices)
    letter = "f" if instruction.name == "v_fma_mix_f32" else "h"
    write = writer(target._replace(half=int("mixhi" in instruction.name)), letter)
    return lambda waves: (fma(a(waves), b(waves), c(waves)).astype(np.float32),), [write]


def decode(instruction: Instruction, kernel: Kernel) -> Step:
    if instruction.name.startswith("v_pk_"):
        compute, writers = _packed(instruction, kernel)
    elif instruction.name.startswith("v_fma_mix"):
        compute, writers = _mixed(instruction)
    else:
        compute, writers = _plain(instruction, kernel)
    if instruction.partner:  # both halves read before either writes
        first, (second, more) = compute, _plain(instruction.partner, kernel)
        compute, writers = lambda waves: (*first(waves), second(waves)[0].copy()), writers + more

    def step(waves: Waves) -> None:
        for write, value in zip(writers, compute(waves), strict=True):
            write(waves, value)

    return step
