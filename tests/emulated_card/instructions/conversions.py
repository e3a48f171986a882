"""Conversions between types. Writing a result casts it to the destination's type, which is all that some need."""

import numpy as np

from tests.emulated_card.instructions.floats import flushed
from tests.emulated_card.instructions.table import FLOAT, computes
from tests.emulated_card.operands import dtype_of, stacked

_INTEGER = "[su](?:8|16|32|64)"
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ROUNDING = rf"(?P<rounding>{'|'.join(_ROUNDINGS)})(?P<ftz>\.ftz)?"


@computes(rf"cvt\.(?P<to>{_INTEGER})\.(?P<t>{_INTEGER})", "to <- t")
@computes(rf"cvt\.rn\.(?P<to>{FLOAT})\.(?P<t>{_INTEGER})", "to <- t")
@computes(rf"cvt(?:\.rn)?\.(?P<to>{FLOAT})\.(?P<t>{FLOAT})", "to <- t")
def cast(a):
    return a


@computes(rf"cvt\.sat\.(?P<to>{_INTEGER})\.(?P<t>{_INTEGER})", "to <- t")
def saturate(a, *, to):
    source, target = np.iinfo(a.dtype), np.iinfo(dtype_of(to))
    return np.minimum(np.maximum(a, max(source.min, target.min)), min(source.max, target.max))


@computes(rf"cvt\.{_ROUNDING}\.(?P<t>{FLOAT})\.(?P=t)", "t <- t")
def round_to_whole(a, *, rounding, ftz):
    return _ROUNDINGS[rounding](flushed(a, ftz))


@computes(rf"cvt\.{_ROUNDING}(?:\.sat)?\.(?P<to>[su](?:8|16|32))\.(?P<t>{FLOAT})", "to <- t")
def round_to_integer(a, *, rounding, ftz, to):
    """It always saturates. NaN gives 0, except that from float64 it gives only the top bit."""
    limits = np.iinfo(dtype_of(to))
    whole = np.clip(round_to_whole(a, rounding=rounding, ftz=ftz).astype(np.float64), limits.min, limits.max)
    return np.where(np.isnan(a), 1 << limits.bits - 1 if a.dtype == np.float64 else 0, whole).astype(np.int64)


@computes(r"cvt\.rn\.f16x2\.f32", "f16x2 <- f32 f32")
def pack_halves(high, low):
    return stacked([low, high])


@computes(r"cvt\.rna\.tf32\.f32", "b32 <- b32")
def round_to_tf32(a):
    return np.where(np.isfinite(a.view(np.float32)), (a + (1 << 12)) >> 13 << 13, a)


@computes(r"cvt\.pack\.sat\.(?P<to>[su]8)\.s32\.b32", "b32 <- s32 s32 b32")
def pack_bytes(high, low, rest, *, to):
    high, low = (saturate(a, to=to).view(np.uint32) & 0xFF for a in (high, low))
    return rest << 16 | high << 8 | low


@computes(r"cvt\.pack\.sat\.(?P<to>[su]16)\.s32", "u16x2 <- s32 s32")
def pack_shorts(high, low, *, to):
    return stacked([saturate(low, to=to), saturate(high, to=to)])
