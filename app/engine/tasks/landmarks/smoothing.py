"""The one-euro filter, which steadies points that are at rest and follows those that move."""

from math import pi
from typing import Any, NamedTuple

import numpy as np

from litesplit.engine.tflite.dtypes import Array

# In hertz.
_SPEED_CUTOFF = 1.0
# The frames a second that are taken where their times do not tell.
USUAL_RATE = 30
_SMALLEST_SCALE = 1e-6


class FilterState(NamedTuple):
    raw: np.ndarray
    smooth: np.ndarray
    speed: np.ndarray
    time: float


class OneEuro(NamedTuple):
    # The cut-off at rest, in hertz, and how it rises with the speed.
    min_cutoff: float
    beta: float

    def step(self, before: FilterState | None, values: Array, time: float, scale: float = 1) -> FilterState:
        """The state after these values, which come at that time in seconds. Speed counts in units of `scale`."""
        if before is None or scale < _SMALLEST_SCALE:
            return FilterState(raw=values, smooth=values, speed=np.zeros_like(values), time=time)
        # MediaPipe's filter takes a time of 0 for none.
        rate = 1 / (time - before.time) if 0 < before.time < time else USUAL_RATE
        speed = low_pass(before.speed, (values - before.raw) * (rate / scale), _weight(_SPEED_CUTOFF, rate))
        smooth = low_pass(before.smooth, values, _weight(self.min_cutoff + self.beta * np.abs(speed), rate))
        return FilterState(raw=values, smooth=smooth, speed=speed, time=time)


def low_pass(before: Array, values: Array, weight: Array | float) -> Array:
    moved: Array = before + weight * (values - before)
    return moved


def _weight(cutoff: Any, rate: float) -> Any:
    return 1 / (1 + rate / (2 * pi * cutoff))
