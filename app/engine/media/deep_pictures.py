"""Pictures of floats or of more than 8 bits, as levels from 0 to 255."""

import numpy as np

from litesplit.engine.tflite.dtypes import Array

# Cameras store 8, 10 or 12 bits in 16 and do not say so. Below this, such a picture cannot be told from a dark one.
_TWELVE_BITS = 4095
# The share of the range by which floats may pass black and white, as they do after filtering.
_OVERSHOOT = 0.25
_ROWS_AT_ONCE = 256


def eight_bits(values: Array, white: float | None, *, has_profile: bool = False) -> Array:
    """The values from 0 to 255. The last of two or four channels is alpha, which fills its type's range.

    With no `white`, that is 1 for floats and 65535 for 16 bits. Raises `ValueError` where the values put it in doubt.
    A colour profile leaves no doubt about 16 bits, since it describes the whole range.
    """
    has_alpha = values.shape[2:] in ((2,), (4,))
    if not has_alpha:
        return levels(values, checked_white(values, white, has_profile))
    colours = values[..., :-1]
    alpha = levels(values[..., -1], full_scale(values))
    return np.dstack([levels(colours, checked_white(colours, white, has_profile)), alpha])


def full_scale(values: Array) -> float:
    return 1.0 if values.dtype.kind in "fb" else float(np.iinfo(values.dtype).max)


def checked_white(values: Array, white: float | None, has_profile: bool = False) -> float:
    is_float = values.dtype.kind == "f"
    is_finite = np.isfinite(values) if is_float else True
    low = float(values.min(initial=0, where=is_finite))
    high = float(values.max(initial=0, where=is_finite))
    if low < -_OVERSHOOT * is_float * min(white or high, high):
        raise ValueError(
            f"its values run from {low:g} to {high:g}, which leaves black open, so scale them to 0 to 1, or save them "
            "as .npy"
        )
    if white:
        return white
    is_16_bit = values.dtype.kind == "u" and values.itemsize == 2
    if not high or (high <= 1 + _OVERSHOOT if is_float else is_16_bit and (high > _TWELVE_BITS or has_profile)):
        return full_scale(values)
    examples = "65535 for a dark picture, or 4095 for 12 bits" if is_16_bit else "255, 4095 or 65535"
    raise ValueError(f"its values run up to {high:g}, which leaves white open, so set white, such as {examples}")


def levels(values: Array, white: float) -> Array:
    """The values in 8 bits, of which `white` and all above it become 255."""
    result = np.empty(values.shape, np.uint8)
    for first in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        with np.errstate(over="ignore"):
            scaled = values[rows].astype(np.float32) * np.float32(255 / white)
        result[rows] = np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled)
    return result
