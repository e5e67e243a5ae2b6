"""The emulator's WMMA against the published rules, followed one sum at a time in exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.amd.emulator.wmma import multiply_add

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def exponent(value):
    return math.frexp(value)[1] - 1


def is_negative(value):
    return math.copysign(1, value) < 0


def step(c, pairs, least_exponent):
    exponents = [sum(max(exponent(each), least_exponent) for each in pair) - 24 for pair in pairs if all(pair)]
    exponents += [exponent(c) - 26] if c else []
    if not exponents:
        return 0.0
    unit, total = Fraction(2) ** max(exponents), 0
    for term in c, *(a * b for a, b in pairs):
        units = int(abs(Fraction(term)) / unit)
        total += units if is_negative(term) == is_negative(c) else ~units
    result = float(np.float32(total)) * float(-unit if is_negative(c) else unit)
    return result if abs(result) >= 2.0**-126 else 0.0


def emulated(a, b, c, kind):
    with np.errstate(all="ignore"):
        return multiply_add(a.view(torch.uint16).numpy(), b.view(torch.uint16).numpy(), c.numpy(), kind)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [("f16", 0, 1), ("f16", -26, -10), ("bf16", -8, 8), ("bf16", -50, 50), ("bf16", -66, -60)]
)
def test_finite_values(kind, low, high):
    def random(dtype, power):
        scales = 2.0 ** (power * torch.randint(low, high, (16, 16, 33)).double())
        return (torch.randn(16, 16, 33) * scales * (torch.rand(16, 16, 33) > 0.4)).to(dtype)

    a, b, c = random(DTYPES[kind], 1), random(DTYPES[kind], 1), random(torch.float32, 2)
    out = emulated(a, b, c, kind)
    for row, column, wave in zip(*(torch.randint(size, (100,)).tolist() for size in out.shape), strict=True):
        pairs, total = (
            list(zip(a[:, row, wave].tolist(), b[:, column, wave].tolist(), strict=True)),
            c[row, column, wave].item(),
        )
        total = total if abs(total) >= 2.0**-126 else math.copysign(0, total)
        for k in range(0, 16, 2):
            total = step(total, pairs[k : k + 2], -14 if kind == "f16" else -126)
        assert out[row, column, wave].tobytes() == np.float32(total).tobytes()


@pytest.mark.parametrize("kind", DTYPES)
def test_values_that_are_not_finite_follow_ieee(kind):
    a, b, c = (
        torch.ones(16, 16, 1, dtype=DTYPES[kind]),
        torch.ones(16, 16, 1, dtype=DTYPES[kind]),
        torch.zeros(16, 16, 1),
    )
    a[3, 1], a[5, 2], b[5, 7], c[9, 9] = torch.nan, -torch.inf, 0, torch.inf
    np.testing.assert_array_equal(emulated(a, b, c, kind), torch.einsum("kiw,kjw->ijw", a.float(), b.float()) + c)
