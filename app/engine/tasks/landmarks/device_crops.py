"""Cutting a batch of crops on torch's device, with the very arithmetic that NumPy does on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from litesplit.engine.media.image import Size
from litesplit.engine.tasks.landmarks.crops import Crop, Scaling, homogeneous, packed_pixels, sampled, scaled, taps_at
from litesplit.engine.tflite.dtypes import Array


class DevicePictures:
    """A picture is sent to the device once, for the detector's crop and those that follow from it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By the identity of the pixels, which are kept so that no others can take it.
        self._sent: dict[int, tuple[Array, torch.Tensor]] = {}

    def cut(self, crops: Sequence[Crop], size: Size, scaling: Scaling) -> torch.Tensor:
        """`cut` for crops that are all padded or all not, with a leading axis of rows."""

        def sent(values: Any) -> torch.Tensor:
            return torch.tensor(np.asarray(values), device=self._device)

        pictures = {id(crop.pixels): crop.pixels for crop in crops}
        self._sent = {key: self._sent.get(key) or (x, sent(packed_pixels(x))) for key, x in pictures.items()}
        starts = dict(zip(pictures, np.cumsum([0, *(x.size // 4 for x in pictures.values())]).tolist(), strict=False))
        places = [(starts[id(crop.pixels)], *crop.pixels.shape[:2]) for crop in crops]
        start, height, width = sent(places).T[..., None, None]
        across, down = (sent(each) for each in zip(*(homogeneous(crop.region, size) for crop in crops), strict=True))
        x, y, divisor = (across[:, :, None] + down[..., None]).unbind(1)
        columns = taps_at(torch, x / divisor, width, crops[0].is_padded)
        rows = taps_at(torch, y / divisor, height, crops[0].is_padded)
        packed = torch.cat([tensor for _, tensor in self._sent.values()])
        batch: torch.Tensor = scaled(torch, sampled(packed, columns, rows, width, start), scaling)
        return batch[:, None]
