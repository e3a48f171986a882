"""LiteRT's fixed-point arithmetic, and the conversions that all kernels share."""

import triton
import triton.language as tl


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_floating() else x.to(tl.int32)


@triton.jit
def signed_bytes(x: tl.tensor) -> tl.tensor:
    """Tensor cores take int8, so uint8 codes have 128 taken off."""
    return (x ^ 0x80).to(tl.int8, bitcast=True) if x.dtype == tl.uint8 else x


@triton.jit
def clamp(x: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, LOWEST), HIGHEST)


@triton.jit
def high_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The product of two 31-bit fractions in int64, with ties rounded upwards."""
    return (a * b + (1 << 30)) >> 31


@triton.jit
def rescale(
    x: tl.tensor, multiplier: tl.tensor, shift: tl.tensor, SHIFTS_LEFT: tl.constexpr, KEEPS_NEGATIVES: tl.constexpr
) -> tl.tensor:
    """A rounding high multiply and then a rounding shift, which merge into one 64-bit multiply-add and one shift.

    The second rounds ties away from zero, which takes 1 from a negative high product. That is left out where the
    caller clamps negative results away.
    """
    right = -shift
    if SHIFTS_LEFT:
        x = x << tl.maximum(shift, 0)
        right = tl.maximum(right, 0)
    nudge = (((tl.full((), 1, tl.int64) << right.to(tl.int64)) >> 1) << 31) + (1 << 30)
    if KEEPS_NEGATIVES:
        nudge = tl.where(x < 0, nudge - ((right > 0).to(tl.int64) << 31), nudge)
    return ((x.to(tl.int64) * multiplier.to(tl.int64) + nudge) >> (right + 31).to(tl.int64)).to(tl.int32)


@triton.jit
def rescale_by(x: tl.tensor, MULTIPLIER: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    return rescale(x, tl.full((), MULTIPLIER, tl.int32), tl.full((), SHIFT, tl.int32), SHIFT > 0, True)


@triton.jit
def round_half_away(x: tl.tensor) -> tl.tensor:
    """C's `round`, as int32, of a number that is not NaN. A value outside every code's range stays outside."""
    x = tl.minimum(tl.maximum(x, -1048576.0), 1048576.0)
    whole = x.to(tl.int32)
    return whole + ((x - whole.to(x.dtype)) * 2).to(tl.int32)


@triton.jit
def to_codes(centered: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Clamp and add the zero point, in that order, since adding first could overflow."""
    return clamp(centered, HOW.lowest - HOW.zero, HOW.highest - HOW.zero) + HOW.zero


@triton.jit
def requantize(
    sums: tl.tensor,
    multipliers: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    CHANNELS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """`multipliers` holds a float64 for each of the `CHANNELS`, or an int32 fraction for each and then the shifts."""
    HOW: tl.constexpr = SPEC.requantization
    if HOW.in_doubles:
        centered = round_half_away(sums.to(tl.float64) * tl.load(multipliers + channel, exists, 0))
    else:
        multiplier = tl.load(multipliers + channel, exists, 0)
        shift = tl.load(multipliers + CHANNELS + channel, exists, 0)
        centered = rescale(sums, multiplier, shift, HOW.shifts_left, HOW.lowest < HOW.zero)
    return to_codes(centered, HOW)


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
