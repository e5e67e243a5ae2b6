"""Small Triton functions that every kernel shares. They hide where the interpreter differs from a GPU."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def downcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`. The interpreter's own conversion to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """a @ b + acc in float32, for 16-bit operands.

    The interpreter multiplies bf16 wrongly, and in float32 its rounding depends on a row's position in the tile.
    """
    if INTERPRETED:
        result = tl.dot(a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        result = (result if acc is None else result + acc).to(tl.float32)
    else:
        result = tl.dot(a, b, acc)
    return result


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c with one rounding. The interpreter's own rounds twice."""
    if INTERPRETED:
        result = (a.to(tl.float64) * b + c).to(a.dtype)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """floor(log2 |x|) of a float32: -127 for zero and subnormals, 128 for infinity and NaN."""
    return ((x.to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """2^exponent as float32, for an integer exponent from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))  # squaring this is far cheaper than a division
    return root * root


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """ACTIVATION is "silu", "relu2" (ReLU squared) or None."""
    if ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "relu2":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        x = x * x
    return x
