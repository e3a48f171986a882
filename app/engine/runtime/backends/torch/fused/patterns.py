"""Inputs that bring out a kernel's faults.

Uniformly random codes hide many: a window of them nearly always holds a large one, whatever its padding reads as.
"""

from collections.abc import Sequence

import torch

from litesplit.engine.runtime.backends.torch.tracing.stage import Spec

PATTERNS = 7
# Wider integers are indices and the like, which the steps before a kernel may have bounded.
_WIDE_INTEGERS = -256, 255
# The powers of two that floats are spread over, so that they reach every code whatever the scale.
_EXPONENTS = -8, 8


def patterns(specs: Sequence[Spec], will_be_quantized: bool = False, seed: int = 0) -> list[torch.Tensor]:
    """For each tensor, `PATTERNS` rows on torch's default device.

    They hold random values from the whole range, from its bottom and from its top, the lowest value, the highest,
    and each of those two on a border around the other. Neighbouring tensors have opposite borders.
    """
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    stacks = []
    for position, spec in enumerate(specs):
        ends = _ends(spec.dtype, will_be_quantized)
        lowest, highest = (torch.full(spec.shape, end, dtype=spec.dtype) for end in ends)
        border = _border(spec.shape) ^ bool(position % 2)
        drawn = _random_rows(spec, generator, will_be_quantized)
        stacks.append(torch.stack([*drawn, lowest, highest, *(highest.where(x, lowest) for x in (border, ~border))]))
    return stacks


def _ends(dtype: torch.dtype, will_be_quantized: bool) -> tuple[int, int]:
    if dtype.is_floating_point:
        size = 1 << _EXPONENTS[1] if will_be_quantized else 1
        return -size, size
    if dtype is torch.bool:
        return 0, 1
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if dtype.itemsize == 1 else _WIDE_INTEGERS


def _random_rows(spec: Spec, generator: torch.Generator, will_be_quantized: bool) -> list[torch.Tensor]:
    def integers(lowest: int, highest: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(lowest, highest + 1, spec.shape, generator=generator, dtype=dtype)

    if spec.dtype.is_floating_point:
        values = torch.randn(spec.shape, generator=generator)
        if will_be_quantized:
            values *= 2 ** integers(*_EXPONENTS, values.dtype)
        return [row.to(spec.dtype) for row in (values, -values.abs(), values.abs())]
    lowest, highest = _ends(spec.dtype, will_be_quantized)
    quarter = (highest - lowest) // 4
    spans = (lowest, highest), (lowest, lowest + quarter), (highest - quarter, highest)
    whole, bottom, top = (integers(*span, spec.dtype) for span in spans)
    if spec.dtype.itemsize > 1:
        # Many must be small, or few would be valid as indices.
        whole >>= integers(0, highest.bit_length(), spec.dtype)
    return [whole, bottom, top]


def _border(shape: Sequence[int]) -> torch.Tensor:
    """True at both ends of each axis that has an inside. The last axis holds channels, and counts only if alone."""
    border = torch.zeros(shape, dtype=torch.bool)
    axes = [axis for axis, size in enumerate(shape) if size > 2]
    for axis in [axis for axis in axes if axis < len(shape) - 1] or axes:
        border.index_fill_(axis, torch.tensor([0, shape[axis] - 1]), True)
    return border
