"""The arithmetic of gfx11's WMMA, which is not IEEE. It was measured on the cards: ROCm/rocm-systems #12056.

An instruction is a chain of steps, each of which adds two exact products to the accumulator:

1. The three terms are aligned to one unit: 2^-26 of the accumulator's power of two, or 2^-24 of the product of two
   factors' powers of two, whichever is largest. Their magnitudes are truncated to whole units.
2. A product whose sign is not the accumulator's is negated by one's complement. So it takes away one unit too many,
   even if it is zero.
3. The sum is rounded to the nearest float32. Subnormal float32 and bfloat16 values count as zero, and float16's do not.
"""

import numpy as np

from tests.amd.emulator.arithmetic import flushed
from tests.amd.emulator.arrays import Array
from tests.amd.emulator.waves import HALVES

_WAVES_AT_ONCE = 64  # so that the products stay in the CPU's cache


def _power_of_two(values: Array) -> Array:
    """The largest that is not above the magnitude."""
    bits = f"i{values.itemsize}"
    return (values.view(bits) & np.array(np.inf, values.dtype).view(bits)).view(values.dtype)


# By a factor's bits: its value, and the power of two by which it is aligned.
with np.errstate(invalid="ignore"):
    VALUES = {"f16": HALVES, "bf16": flushed((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32))}
    _POWERS = {kind: _power_of_two(values) for kind, values in VALUES.items()}
    _POWERS["f16"] = np.where(HALVES == 0, 0, np.maximum(_POWERS["f16"], 2.0**-14))


def _chain(a: Array, b: Array, a_powers: Array, b_powers: Array, c: Array) -> Array:
    """In float64 this holds for all finite inputs. In float32 it needs them to be far from the ends of the range."""
    real, bits, top = c.dtype.type, f"i{c.itemsize}", 8 * c.itemsize - 1
    sign_bit, a_powers = np.array(-0.0, real).view(bits), 4 * a_powers
    for k in range(0, 16, 2):
        pair, powers = (
            a[k : k + 2, :, None] * b[k : k + 2, None],
            a_powers[k : k + 2, :, None] * b_powers[k : k + 2, None],
        )
        unit = np.maximum(powers[0], powers[1])
        np.maximum(unit, _power_of_two(c), out=unit)
        unit *= real(2.0**-26)
        unit.view(bits)[...] |= c.view(bits) & sign_bit
        pair /= unit  # where every term is zero, so is the unit, which cancels whatever this gives
        units = pair.astype(np.int32)
        units += pair.view(bits) >> top
        total = (c / unit).astype(np.int32)
        total += units[0]
        total += units[1]
        new = total.astype(np.float32) * unit
        if real is np.float64:
            new = np.where(np.isinf(c), c, np.where(np.abs(new) < 2.0**-126, 0, new.astype(np.float32).astype(real)))
        c = new + real(0)  # a zero is positive
    return c


def _is_within(values: Array, exponent: int) -> bool:
    size = np.abs(values)
    return not (((size < 2.0**-exponent) & (size > 0)) | (size > 2.0**exponent)).any()


def multiply_add(a: Array, b: Array, c: Array, kind: str) -> Array:
    """`a` is [k, row, wave] and `b` is [k, column, wave], as the bits of `kind`. `c` is float32 [row, column, wave]."""
    if c.shape[2] > _WAVES_AT_ONCE:
        parts = (slice(first, first + _WAVES_AT_ONCE) for first in range(0, c.shape[2], _WAVES_AT_ONCE))
        return np.concatenate([multiply_add(a[..., part], b[..., part], c[..., part], kind) for part in parts], 2)
    bits, c = np.stack((a, b)), np.ascontiguousarray(c)
    values, powers = VALUES[kind].take(bits), _POWERS[kind].take(bits)
    if _is_within(c, 90) and (kind == "f16" or _is_within(values, 40)):
        d = _chain(*values, *powers, c)
    else:
        d = _chain(*(each.astype(np.float64) for each in (*values, *powers, flushed(c)))).astype(np.float32)
    if np.isfinite(powers).all() and np.isfinite(c).all():
        return d
    ieee = np.einsum("kiw,kjw->ijw", *values.astype(np.float64)) + c
    return np.where(np.isfinite(ieee), d, ieee.astype(np.float32))
