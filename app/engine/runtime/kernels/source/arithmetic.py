"""LiteRT's fixed-point arithmetic, and the conversions that all kernels share."""

import triton
import triton.language as tl

from litesplit.engine.runtime.kernels.source.intrinsics import multiply_wide


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_floating() else x.to(tl.int32)


@triton.jit
def high_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The product of two 31-bit fractions in int64, with ties rounded upwards."""
    return (a * b + (1 << 30)) >> 31


@triton.jit
def rescale_by(x: tl.tensor, MULTIPLIER: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """A rounding high multiply, and then a shift that rounds ties away from zero. `x` lies within 2^30 of 0."""
    if SHIFT > 0:
        x = x << SHIFT
    RIGHT: tl.constexpr = -SHIFT * (SHIFT < 0)
    if MULTIPLIER == 1 << 30:
        y = x - (x >> 1) + (1 << RIGHT >> 1)
    else:
        halves = tl.full((), (1 << 30) + (1 << RIGHT >> 1 << 31), tl.int64)
        y = (multiply_wide(x, tl.full((), MULTIPLIER, tl.int32), halves) >> 31).to(tl.int32)
    return (y + (x >> 31)) >> RIGHT if RIGHT else y


@triton.jit
def round_half_away(x: tl.tensor) -> tl.tensor:
    """C's `round`, as int32, of a number that is not NaN. A value outside every code's range stays outside."""
    x = tl.minimum(tl.maximum(x, -1048576.0), 1048576.0)
    # Adding a half would round up the last float below a half. Adding that float rounds up exactly the ties.
    almost_half = tl.full((), 0.5 - 2.0**-54 if x.dtype == tl.float64 else 0.5 - 2.0**-25, x.dtype)
    return (x + tl.where(x < 0, -almost_half, almost_half)).to(tl.int32)


@triton.jit
def requantize(
    sums: tl.tensor,
    multipliers: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    CHANNELS: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tensor:
    """The codes for the sums, not yet clamped. `Requantization` says what `multipliers` holds.

    The two roundings of `rescale_by` merge into one 64-bit multiply-add and one shift. Rounding a tie away from zero
    takes 1 from a negative high product, which is left out where negative results are clamped away.
    """
    if HOW.in_doubles:
        codes = round_half_away(sums.to(tl.float64) * tl.load(multipliers + channel, exists))
    else:
        both = tl.load(multipliers + channel, exists)
        count = both >> 32
        total = multiply_wide(sums, both.to(tl.int32), tl.load(multipliers + CHANNELS + channel, exists))
        if HOW.keeps_negatives:
            total = multiply_wide(sums >> 31 & 1, (31 - count.to(tl.int32)) >> 31 << 31, total)
        codes = (total >> count).to(tl.int32)
    return codes + HOW.zero


@triton.jit
def rounded_quotient(sums: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """The quotient, with ties rounded away from zero. Triton's division truncates."""
    return (sums + tl.where(sums < 0, -(counts // 2), counts // 2)) // counts


@triton.jit
def unpacked(codes: tl.tensor, tensors: tl.tuple, block: tl.tensor, exists: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The float32 weights that codes stand for. The scales and the zero points follow the biases in `tensors`."""
    centered = codes.to(tl.float32)
    if SPEC.packing.has_zeros:
        centered -= tl.load(tensors[4] + block, exists, 0)
    return centered * tl.load(tensors[3] + block, exists, 0)
