"""LiteRT's fixed-point arithmetic, on int64 tensors that hold its 16- and 32-bit values.

A number with `n` integer bits is its raw value over 2^(width - 1 - n). The constants are gemmlowp's.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.runtime.ops.torch_dtypes import bit_cast
from litesplit.engine.tflite.dtypes import Array

INT32_MAX = (1 << 31) - 1
Raw = Tensor | int


def quantize_multiplier(real: Any) -> tuple[Array, Array]:
    """A 31-bit fraction and a power of two whose product is nearest to each `real`."""
    fraction, shift = np.frexp(np.nan_to_num(np.asarray(real, np.float64), posinf=0, neginf=0))
    multiplier = np.copysign(np.floor(abs(fraction) * 2**31 + 0.5), fraction).astype(np.int64)
    carries = multiplier == 1 << 31
    multiplier, shift = multiplier >> carries, shift.astype(np.int64) + carries
    return np.where(shift < -31, 0, multiplier), np.where(shift < -31, 0, shift)


def scalar_multiplier(real: Any) -> tuple[int, int]:
    multiplier, shift = quantize_multiplier(real)
    return int(multiplier), int(shift)


def wrap(x: Tensor) -> Tensor:
    """`x` wrapped round to a signed integer of 32 bits."""
    return x.int().long()


def high_mul(a: Tensor, b: Raw, width: int = 32) -> Tensor:
    """The product of two fractions, with ties rounded upwards."""
    return (a * b + (1 << width - 2)) >> width - 1


def shift_right(x: Tensor, count: Raw) -> Tensor:
    """`x` shifted right, with ties rounded away from zero."""
    if isinstance(count, int):
        return (x + (x >> 63) + (1 << count - 1)) >> count if count else x
    half = (torch.ones_like(count) << count) >> 1
    return (x + half + (x >> 63) * half.sign()) >> count


def shift_left(x: Tensor, count: Raw, width: int = 32) -> Tensor:
    """`x` shifted left, saturating at `width` bits."""
    return (x << count).clamp(-(1 << width - 1), (1 << width - 1) - 1)


def multiply(x: Tensor, multiplier: Raw, shift: Raw) -> Tensor:
    """A 32-bit value times a quantised multiplier. It rounds twice, and so differs from the nearest integer."""
    if isinstance(shift, int):
        return shift_right(high_mul(wrap(x << shift) if shift > 0 else x, multiplier), max(-shift, 0))
    return shift_right(high_mul(wrap(x << shift.clamp(min=0)), multiplier), (-shift).clamp(min=0))


def narrow_multiplier(multiplier: Array, shift: Array) -> tuple[Array, Array]:
    """The 15-bit multiplier and the right shift that LiteRT uses for 64-bit accumulators, where it rounds once."""
    return np.minimum((multiplier + (1 << 15)) >> 16, 0x7FFF), 15 - shift


def bit_length(x: Tensor) -> Tensor:
    """The bit length of values from 0 to 2^32.

    It comes from a double's exponent bits, because logarithms can round and `frexp` does not compile.
    """
    return ((bit_cast(x.double(), torch.int64) >> 52) - 1022).clamp(min=0)


def _constant(value: float, integer_bits: int, width: int) -> int:
    raw = round(abs(value) * 2 ** (31 - integer_bits))
    return int(math.copysign((2 * raw + (1 << 32 - width)) >> 33 - width, value))


def exp_of_negative(x: Tensor, integer_bits: int, width: int = 32) -> Tensor:
    """exp(x) for x <= 0: a Taylor series for x modulo 1/4, times a constant for each higher bit."""
    fraction_bits = width - 1 - integer_bits
    quarter = 1 << fraction_bits - 2
    rest = (x & quarter - 1) - quarter
    t = shift_left(rest, integer_bits, width) + (1 << width - 4)
    t2 = high_mul(t, t, width)
    series = shift_right(high_mul(t2, t2, width), 2) + high_mul(t2, t, width)
    series = shift_right(high_mul(series, _constant(1 / 3, 0, width), width) + t2, 1)
    base = _constant(math.exp(-1 / 8), 0, width)
    result = (high_mul(t + series, base, width) + base).clamp(max=(1 << width - 1) - 1)
    for exponent in range(-2, min(integer_bits, 5)):
        is_set = ((rest - x) & 1 << fraction_bits + exponent) != 0
        result = torch.where(is_set, high_mul(result, _constant(math.exp(-(2.0**exponent)), 0, width), width), result)
    if integer_bits > 5:
        result = torch.where(x < -(32 << fraction_bits), 0, result)
    return torch.where(x == 0, (1 << width - 1) - 1, result)


def _two_over_one_plus(x: Tensor, width: int) -> Tensor:
    """2 / (1 + x) with 2 integer bits, for an x that is not negative, by three rounds of Newton's method."""
    half_denominator = (x + (1 << width - 1)) >> 1
    guess = high_mul(half_denominator, _constant(-32 / 17, 2, width), width) + _constant(48 / 17, 2, width)
    for _ in range(3):
        error = (1 << width - 3) - high_mul(half_denominator, guess, width)
        guess = guess + shift_left(high_mul(guess, error, width), 2, width)
    return guess


def one_over_one_plus(x: Tensor, width: int = 32) -> Tensor:
    return shift_left(_two_over_one_plus(x, width), 1, width)


def reciprocal(x: Tensor, integer_bits: int) -> tuple[Tensor, Tensor]:
    """1/x for a positive x: a fraction, and the count of bits to shift it right by."""
    headroom = 32 - bit_length(x)
    return one_over_one_plus((x << headroom) - (1 << 31)), integer_bits - headroom


def inverse_sqrt(x: Tensor) -> tuple[Tensor, Tensor]:
    """1/sqrt(x) as a quantised multiplier."""
    quarterings = (bit_length(x) - 28).clamp(min=0) >> 1
    reduced = x.clamp(min=2) >> 2 * quarterings
    pairs = ((31 - bit_length(reduced)) >> 1) - 1
    half_input = shift_right((reduced << 2 * pairs) >> 1, 1)
    guess = torch.full_like(x, 1 << 28)
    for _ in range(5):
        cube = shift_left(high_mul(high_mul(guess, guess), guess), 6)
        guess = shift_left(high_mul(guess, 3 << 27) - high_mul(half_input, cube), 3)
    right = 11 + quarterings - pairs
    multiplier = wrap(high_mul(guess, _constant(math.sqrt(0.5), 0, 32)) << (-right).clamp(min=0))
    return torch.where(x <= 1, INT32_MAX, multiplier), torch.where(x <= 1, 0, -right.clamp(min=0))


def logarithm(x: Tensor, input_bits: int, output_bits: int) -> Tensor:
    """log(x) for x >= 1: a power of the square root of 2 is taken out, and the rest is a rational approximation."""
    root = 2**0.25
    sqrt_half, bits = _constant(math.sqrt(0.5), 0, 32), output_bits + 1
    quarter = 1 << 29 - bits
    headroom_a, headroom_b = 32 - bit_length(x), 31 - bit_length(high_mul(x, sqrt_half))
    r = torch.minimum(shift_left(high_mul(shift_left(x, headroom_a - 1), sqrt_half), 1), shift_left(x, headroom_b))
    power = torch.maximum(
        shift_left(input_bits - headroom_a, 31 - bits) + quarter,
        shift_left(input_bits - headroom_b, 31 - bits) - quarter,
    )
    centre = _constant(1 / root, 0, 32)
    p, q = (r + centre + 1) >> 1, 2 * (r - centre)
    q2 = high_mul(q, q)
    numerator = high_mul(q, r) + high_mul(high_mul(q, q2), _constant(11 / 240 * root, 0, 32))
    inner = q + _constant(2 / root - root, 0, 32) + high_mul(q2, _constant(root / 20, 0, 32))
    denominator = high_mul(p, inner) + high_mul(q, _constant(root / 4, 0, 32))
    rest = high_mul(shift_right(numerator, bits), one_over_one_plus(denominator))
    return shift_left(high_mul(power, _constant(math.log(2), 0, 32)) + rest, 1)


def logistic16(x: Tensor, integer_bits: int) -> Tensor:
    positive = one_over_one_plus(exp_of_negative(-x.abs(), integer_bits, 16), 16)
    return torch.where(x == 0, 1 << 14, torch.where(x > 0, positive, 0x7FFF - positive))


def tanh16(x: Tensor, integer_bits: int) -> Tensor:
    decay = exp_of_negative(-x.abs(), integer_bits + 1, 16)
    return shift_left(_two_over_one_plus(decay, 16) - (1 << 13), 2, 16) * x.sign()
