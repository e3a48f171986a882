"""A small depthwise convolution as a sum over its taps, for code that is compiled for a CPU.

The compiler then fuses it with the steps around it. Through oneDNN, a mobile network spends more on the calls than on
the arithmetic.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch.nn import functional

_MAX_TAPS = 9


def _stored(x: torch.Tensor) -> torch.Tensor:
    """`as_strided` makes the compiler write the tensor out. Otherwise each tap would mask or gather its loads."""
    copy = x.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())


def depthwise_as_sums(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Any:
    """A decomposition of `aten.convolution`. `NotImplemented` leaves a call as it is."""
    is_depthwise = x.dim() == 4 and not is_transposed and groups == x.shape[1] == len(weights) > 1
    if not is_depthwise or weights[0].numel() > _MAX_TAPS or x.dtype is not torch.float32:
        return NotImplemented
    # One number stands for both axes.
    (down, across), (step_down, step_across), (gap_down, gap_across) = (
        (pair[0], pair[-1]) for pair in (padding, strides, dilations)
    )
    pixels = _stored(functional.pad(x.permute(0, 2, 3, 1), (0, 0, across, across, down, down)))
    taps = _stored(weights[:, 0].permute(1, 2, 0))
    height = pixels.shape[1] - gap_down * (taps.shape[0] - 1)
    width = pixels.shape[2] - gap_across * (taps.shape[1] - 1)
    total = bias
    for row, column in product(*map(range, taps.shape[:2])):
        top, left = row * gap_down, column * gap_across
        term = pixels[:, top : top + height : step_down, left : left + width : step_across] * taps[row, column]
        total = term if total is None else total + term
    assert total is not None
    return total.permute(0, 3, 1, 2)
