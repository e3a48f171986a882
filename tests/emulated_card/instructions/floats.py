"""Float arithmetic, rounded to nearest. An approximate instruction gives the correctly rounded result."""

import numpy as np

from tests.emulated_card.instructions.integers import RELATIONS
from tests.emulated_card.instructions.table import FLOAT, computes

_T = f"(?P<t>{FLOAT}|f16x2)"
_ROUNDED = r"(?:\.rn)?"
_ROUNDED_OR_APPROXIMATE = r"\.(?:rn|approx|full)(?P<ftz>\.ftz)?"
_FUNCTIONS = {
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}

computes(rf"add{_ROUNDED}\.{_T}", "t <- t t")(np.add)
computes(rf"sub{_ROUNDED}\.{_T}", "t <- t t")(np.subtract)
computes(rf"mul{_ROUNDED}\.{_T}", "t <- t t")(np.multiply)
computes(rf"neg\.{_T}", "t <- t")(np.negative)
computes(rf"abs\.{_T}", "t <- t")(np.abs)
computes(rf"min\.{_T}", "t <- t t")(np.fmin)
computes(rf"max\.{_T}", "t <- t t")(np.fmax)
computes(rf"min\.NaN\.{_T}", "t <- t t")(np.minimum)
computes(rf"max\.NaN\.{_T}", "t <- t t")(np.maximum)


def flushed(a, ftz):
    """With the modifier `.ftz`, a subnormal number becomes a zero of its sign."""
    return np.where(np.abs(a) < np.finfo(a.dtype).tiny, a * 0, a) if ftz else a


@computes(rf"div{_ROUNDED_OR_APPROXIMATE}\.{_T}", "t <- t t")
def divide(a, b, *, ftz):
    return flushed(flushed(a, ftz) / flushed(b, ftz), ftz)


@computes(rf"(?P<name>{'|'.join(_FUNCTIONS)}){_ROUNDED_OR_APPROXIMATE}\.{_T}", "t <- t")
def function(a, *, name, ftz):
    return flushed(_FUNCTIONS[name](flushed(a, ftz).astype(np.float64)).astype(a.dtype), ftz)


@computes(r"fma\.rn\.(?P<t>f16|f16x2|f32)", "t <- t t t")
def fused_multiply_add(a, b, c):
    """The product is exact in float64. The sum is rounded to an odd last bit, so that rounding it again is right."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    added = total - product
    lost = (product - (total - added)) + (c - added)
    needs_step = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.nextafter(total, lost * np.inf, out=total, where=needs_step)


@computes(rf"copysign\.{_T}", "t <- t t")
def copy_sign(sign, magnitude):
    return np.copysign(magnitude, sign)


@computes(rf"setp\.(?P<relation>{'|'.join(RELATIONS)})(?P<unordered>u)?\.(?P<t>{FLOAT})", "pred <- t t")
def compare(a, b, *, relation, unordered):
    return np.where(np.isnan(a) | np.isnan(b), bool(unordered), RELATIONS[relation](a, b))


@computes(rf"setp\.(?P<wanted>num|nan)\.(?P<t>{FLOAT})", "pred <- t t")
def check_for_nan(a, b, *, wanted):
    return (np.isnan(a) | np.isnan(b)) == (wanted == "nan")
