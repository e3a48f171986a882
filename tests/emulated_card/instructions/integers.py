"""Integer arithmetic, which wraps, and comparisons."""

import numpy as np

from tests.emulated_card.instructions.table import BITS, FLOAT, INTEGER, computes

_T = f"(?P<t>{INTEGER})"
_T_OR_PAIR = f"(?P<t>{INTEGER}|[su]16x2)"
_NARROW = "(?P<t>[su](?:16|32))"
RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

computes(rf"add\.{_T_OR_PAIR}", "t <- t t")(np.add)
computes(rf"sub\.{_T}", "t <- t t")(np.subtract)
computes(rf"mul\.lo\.{_T}", "t <- t t")(np.multiply)
computes(rf"min\.{_T_OR_PAIR}", "t <- t t")(np.minimum)
computes(rf"max\.{_T_OR_PAIR}", "t <- t t")(np.maximum)
computes(rf"neg\.{_T}", "t <- t")(np.negative)
computes(rf"abs\.{_T}", "t <- t")(np.abs)
computes(rf"rem\.{_T}", "t <- t t")(np.fmod)


@computes(r"(?P<which>min|max)\.relu\.(?P<t>s32|s16x2)", "t <- t t")
def rectified_extreme(a, b, *, which):
    return np.maximum(np.minimum(a, b) if which == "min" else np.maximum(a, b), 0)


@computes(rf"div\.{_T}", "t <- t t")
def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


@computes(rf"mul\.wide\.{_NARROW}", "wide <- t t")
def wide_product(a, b):
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


@computes(rf"mul\.hi\.{_T}", "t <- t t")
def high_product(a, b):
    product = a.astype(object) * b.astype(object) if a.itemsize == 8 else wide_product(a, b)
    return (product >> 8 * a.itemsize).astype(a.dtype)


@computes(rf"mad\.lo\.{_T}", "t <- t t t")
def multiply_add(a, b, c):
    return a * b + c


@computes(rf"mad\.hi\.{_T}", "t <- t t t")
def high_multiply_add(a, b, c):
    return high_product(a, b) + c


@computes(rf"mad\.wide\.{_NARROW}", "wide <- t t wide")
def wide_multiply_add(a, b, c):
    return wide_product(a, b) + c


def _dot_product(a, b, total):
    for element in range(a.shape[-1]):
        total = total + np.multiply(a[..., element], b[..., element], dtype=np.int32)
    return total


def _signed_as(elements, sign):
    return elements.view(f"i{elements.itemsize}") if sign == "s" else elements


@computes(r"dp4a\.(?P<first>[su])32\.(?P<second>[su])32", "s32 <- u8x4 u8x4 s32")
def four_way_dot_product(a, b, c, *, first, second):
    return _dot_product(_signed_as(a, first), _signed_as(b, second), c)


@computes(r"dp2a\.(?P<half>lo|hi)\.(?P<first>[su])32\.(?P<second>[su])32", "s32 <- u16x2 u8x4 s32")
def two_way_dot_product(a, b, c, *, half, first, second):
    return _dot_product(_signed_as(a, first), _signed_as(b[..., :2] if half == "lo" else b[..., 2:], second), c)


@computes(rf"setp\.(?P<relation>{'|'.join(RELATIONS)})\.(?P<t>{INTEGER}|{BITS})", "pred <- t t")
def compare(a, b, *, relation):
    return RELATIONS[relation](a, b)


@computes(rf"selp\.(?P<t>{INTEGER}|{BITS}|{FLOAT})", "t <- t t pred")
def select(a, b, condition):
    return np.where(condition, a, b)
