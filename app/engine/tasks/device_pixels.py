"""Resizing and normalising a picture on torch's device."""

import torch
from torch.nn import functional

from litesplit.engine.tasks.resizing import Placement

# CUDA's antialiased `interpolate` keeps a block's weights in 48 KiB of shared memory, which lasts to about 94 times.
_MAX_REDUCTION = 64


def resized_on_device(pixels: torch.Tensor, placement: Placement, antialias: bool, padding: int) -> torch.Tensor:
    """What `resizing.resized` gives, to within one level, for uint8 pixels as height by width by channels."""
    (width, height), target = placement.input, placement.target
    planes = pixels[placement.source.slices].permute(2, 0, 1)[None].float()
    for axis, length in (2, target.height), (3, target.width):
        if antialias and planes.shape[axis] > _MAX_REDUCTION * length:
            planes = _reduced(planes, axis, length)
    planes = functional.interpolate(planes, (target.height, target.width), mode="bilinear", antialias=antialias)
    margins = target.x, width - target.x - target.width, target.y, height - target.y - target.height
    return (functional.pad(planes, margins, value=padding)[0].permute(1, 2, 0) + 0.5).to(torch.uint8)


def _reduced(planes: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """One axis reduced to that length by the triangle filter of antialiased `interpolate`, a line at a time."""
    old_length, lines = planes.shape[axis], []
    scale = old_length / length
    for line in range(length):
        centre = (line + 0.5) * scale
        start, stop = max(int(centre - scale + 0.5), 0), min(int(centre + scale + 0.5), old_length)
        distances = torch.arange(stop - start, device=planes.device) + (start + 0.5 - centre)
        weights = (1 - distances.abs() / scale).clamp(min=0)
        lines.append((planes.movedim(axis, -1)[..., start:stop] * (weights / weights.sum())).sum(-1))
    return torch.stack(lines, axis)


def normalized_on_device(pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The input's values, from a table with a row for each level of a pixel and a column for each channel."""
    return table[pixels.long(), torch.arange(table.shape[1], device=table.device)]
