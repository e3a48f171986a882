"""Logic, shifts, bit fields and permutations of bytes."""

import numpy as np

from tests.emulated_card.instructions.table import BITS, INTEGER, computes
from tests.emulated_card.operands import packed, stacked

_LOGICAL = f"(?P<t>{BITS}|pred)"

computes(rf"and\.{_LOGICAL}", "t <- t t")(np.bitwise_and)
computes(rf"or\.{_LOGICAL}", "t <- t t")(np.bitwise_or)
computes(rf"xor\.{_LOGICAL}", "t <- t t")(np.bitwise_xor)
computes(rf"not\.{_LOGICAL}", "t <- t")(np.invert)
computes(r"popc\.(?P<t>b32|b64)", "u32 <- t")(np.bitwise_count)


@computes(r"clz\.b32", "u32 <- b32")
def leading_zeros(a):
    return 32 - np.frexp(a.astype(np.float64))[1]


@computes(r"lop3\.b32", "b32 <- b32 b32 b32 b32")
def any_logic(a, b, c, truth_table):
    result = np.zeros((1, 1), np.uint32)
    for row in range(8):
        if truth_table.item() >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _clamped(count, a):
    """A shift's count in the type of `a`. Both PTX and NumPy shift every bit out when it reaches the width."""
    return np.minimum(count, 8 * a.itemsize).astype(a.dtype)


@computes(rf"shl\.(?P<t>{BITS})", "t <- t u32")
def shift_left(a, count):
    return a << _clamped(count, a)


@computes(rf"shr\.(?P<t>{BITS}|{INTEGER})", "t <- t u32")
def shift_right(a, count):
    return a >> _clamped(count, a)


@computes(r"shf\.(?P<direction>[lr])\.(?P<mode>clamp|wrap)\.b32", "b32 <- b32 b32 u32")
def funnel_shift(low, high, count, *, direction, mode):
    count = np.minimum(count, 32) if mode == "clamp" else count & 31
    joined = high.astype(np.uint64) << 32 | low
    return (joined << count) >> 32 if direction == "l" else joined >> count


@computes(r"bfe\.(?P<t>[su](?:32|64))", "t <- t u32 u32")
def extract_field(a, start, length):
    start, length, width = start & 0xFF, length & 0xFF, 8 * a.itemsize
    unused = width - np.minimum(length, width)
    return shift_right(shift_left(shift_right(a, start), unused), unused)


@computes(r"bfi\.(?P<t>b32|b64)", "t <- t t u32 u32")
def insert_field(field, base, start, length):
    start, length = start & 0xFF, length & 0xFF
    place = shift_left(shift_left(np.ones((1, 1), base.dtype), length) - 1, start)
    return base & ~place | shift_left(field, start) & place


@computes(r"prmt\.b32", "b32 <- u8x4 u8x4 b32")
def permute(a, b, selector):
    """Each nibble of the selector picks one of the eight bytes, and with its top bit set, only that byte's sign."""
    choices = [word[..., byte] for word in (a, b) for byte in range(4)]
    picked = []
    for nibble in (selector >> 4 * byte for byte in range(4)):
        byte = choices[nibble.item() & 7] if nibble.size == 1 else np.choose(nibble & 7, choices)
        is_sign = (nibble & 8) != 0
        picked.append(np.where(is_sign, (byte >> 7) * 0xFF, byte) if is_sign.any() else byte)
    return packed(stacked(picked), np.uint32)
