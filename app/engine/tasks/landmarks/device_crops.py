"""Cutting a batch of crops on torch's device, with the very arithmetic that NumPy does on the host."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Self

import numpy as np
import torch

from litesplit.engine.runtime.backends.torch.deferred import DeferredRows
from litesplit.engine.runtime.ops.torch_dtypes import to_torch
from litesplit.engine.tasks.landmarks.crops import STEPS, sampled, scaled, taps_at
from litesplit.engine.tasks.landmarks.windows import Windows, pixel_offsets
from litesplit.engine.tflite.dtypes import Array


class DeviceCrops(DeferredRows):
    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self.shape = len(windows.boxes), 1, windows.down.shape[2], windows.across.shape[2], 3
        self.nbytes = prod(self.shape) * (4 if windows.scaling else 1)

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(self._windows.rows(start, stop))

    @classmethod
    def computed(cls, pieces: Sequence[Self], device: torch.device) -> torch.Tensor:
        def sent(array: Array) -> torch.Tensor:
            # A blocking copy would wait for the batch ahead. Pinned pixels are safe, as their batch holds them.
            return to_torch(array).to(device, non_blocking=True)

        first = pieces[0]._windows
        pixels, *each = zip(*(piece._windows[:4] for piece in pieces), strict=True)
        boxes, across, down = map(np.concatenate, each)
        start, left, top, width, height = sent(np.vstack([pixel_offsets(boxes)[:-1], boxes.T]))[..., None, None]
        x, y, divisor = (sent(across)[:, :, None] + sent(down)[..., None]).unbind(1)
        columns = taps_at(torch, x / divisor - left * STEPS, width, first.is_padded)
        rows = taps_at(torch, y / divisor - top * STEPS, height, first.is_padded)
        packed = torch.cat([sent(own) for own in pixels])
        batch: torch.Tensor = scaled(torch, sampled(packed, columns, rows, width, start), first.scaling)
        return batch[:, None]


def device_inputs(windows: Mapping[str, Windows]) -> dict[str, Any]:
    """What takes the place of those inputs' arrays."""
    return {name: DeviceCrops(each) for name, each in windows.items()}
