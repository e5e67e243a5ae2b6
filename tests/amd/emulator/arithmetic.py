"""What the scalar and vector units compute alike, as functions of arrays."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tests.amd.emulator.arrays import Array

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq, "ne": operator.ne, "neq": operator.ne, "lt": operator.lt, "le": operator.le,
    "gt": operator.gt, "ge": operator.ge, "lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b), "nlt": lambda a, b: ~(a < b), "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b), "nge": lambda a, b: ~(a >= b), "nlg": lambda a, b: ~((a < b) | (a > b)),
}  # fmt: skip


def wide(a: Array) -> Array:
    return a.astype(np.int64)


def fma(a: Array, b: Array, c: Array) -> Array:
    """The product is exact in float64. Rounding twice differs from once about one time in 2^29."""
    return np.multiply(a, b, dtype=np.float64) + c


def shift_left(a: Array, count: Array) -> Array:
    return a << (count & 8 * a.itemsize - 1).astype(a.dtype, copy=False)


def shift_right(a: Array, count: Array) -> Array:
    return a >> (count & 8 * a.itemsize - 1).astype(a.dtype, copy=False)


def bit_field(a: Array, offset: Array, width: Array) -> Array:
    """Sign-extended if `a` is signed."""
    spare = (8 * a.itemsize - np.minimum(width, 8 * a.itemsize)).astype(a.dtype)
    return np.where(width == 0, 0, shift_right(a, offset) << spare >> spare)


def high_product(a: Array, b: Array) -> Array:
    return wide(a) * wide(b) >> 32


def reverse_bits(a: Array) -> Array:
    for step, keep in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0xFFFF):
        a = (a & keep) << step | a >> step & keep
    return a


def leading_zeros(a: Array) -> Array:
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(np.float64))[1])


def leading_signs(a: Array) -> Array:
    return leading_zeros(a ^ a >> 31)


def trailing_zeros(a: Array) -> Array:
    return np.where(a == 0, -1, np.bitwise_count(~a & a - 1).astype(np.int32))


def to_integer(dtype: Any) -> Callable[[Array], Array]:
    """Truncates and saturates. NaN gives 0."""
    limits = np.iinfo(dtype)
    return lambda a: np.nan_to_num(a.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def flushed(a: Array, least: float = 2.0**-126) -> Array:
    return np.where(np.abs(a) < least, np.copysign(np.float32(0), a), a)


def same(a: Array) -> Array:
    return a
