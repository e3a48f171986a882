"""Resizing and normalising a picture on torch's device."""

import torch
from torch.nn import functional

from litesplit.engine.tasks.resizing import Placement


def resized_on_device(pixels: torch.Tensor, placement: Placement, antialias: bool, padding: int) -> torch.Tensor:
    """What `resizing.resized` gives, to within one level, for uint8 pixels as height by width by channels."""
    (width, height), target = placement.input, placement.target
    planes = pixels[placement.source.slices].permute(2, 0, 1)[None].float()
    planes = functional.interpolate(planes, (target.height, target.width), mode="bilinear", antialias=antialias)
    margins = target.x, width - target.x - target.width, target.y, height - target.y - target.height
    return (functional.pad(planes, margins, value=padding)[0].permute(1, 2, 0) + 0.5).to(torch.uint8)


def normalized_on_device(pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The input's values, from a table with a row for each level of a pixel and a column for each channel."""
    return table[pixels.long(), torch.arange(table.shape[1], device=table.device)]
