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

        windows = [piece._windows for piece in pieces]
        first = windows[0]
        boxes = np.concatenate([each.boxes for each in windows])
        across = np.concatenate([each.across for each in windows])
        down = np.concatenate([each.down for each in windows])
        start, left, top, width, height = sent(np.vstack([pixel_offsets(boxes)[:-1], boxes.T]))[..., None, None]
        x, y, divisor = (sent(across)[:, :, None] + sent(down)[..., None]).unbind(1)
        columns = taps_at(torch, x / divisor - left * STEPS, width, first.is_padded)
        rows = taps_at(torch, y / divisor - top * STEPS, height, first.is_padded)
        packed = torch.cat([sent(each.pixels) for each in windows])
        batch: torch.Tensor = scaled(torch, sampled(packed, columns, rows, width, start), first.scaling)
        return batch[:, None]


def runner_inputs(arrays: dict[str, Array], windows: Mapping[str, Windows] | None) -> dict[str, Any]:
    """The arrays, or the crops that take their place."""
    return {name: DeviceCrops(each) for name, each in windows.items()} if windows else arrays
