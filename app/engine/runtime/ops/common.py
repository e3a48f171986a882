"""Arithmetic that several families need: fused activations, padding, axes and guarded indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf

import torch
from torch.nn.functional import pad

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Arg, KernelOption, Op, Operand, Value, require
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.schema import Activation, Padding

Unary = Callable[[torch.Tensor], torch.Tensor]

# Outside recurrent layers, LiteRT applies only the activations that are ranges, and ignores the others.
ACTIVATION_RANGES: dict[int, tuple[int, int | None]] = {
    Activation.RELU: (0, None),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def identity(x: torch.Tensor) -> torch.Tensor:
    return x


def activation(code: int) -> Unary:
    """The function for a fused activation code. It works in place, so give it only a tensor that the kernel made."""
    if code not in ACTIVATION_RANGES:
        return identity
    lowest, highest = ACTIVATION_RANGES[code]
    if highest is None:
        return torch.relu_
    return lambda x: torch.nn.functional.hardtanh(x, lowest, highest, inplace=x.is_floating_point())


def fused(op: Op) -> Unary:
    return activation(op.options["fused_activation_function"])


def axis_of(op: Op, axis: int, rank: int) -> int:
    """The axis counted from the front. One that is out of range fails the request."""
    op.check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def flat_pairs(pairs: Sequence[Sequence[int]]) -> list[int]:
    """Per-axis (before, after) pairs in the order that torch's `pad` takes them."""
    return [amount for pair in reversed(pairs) for amount in pair]


@dataclass(frozen=True, slots=True)
class Window:
    """A kernel sliding over the spatial axes of a channels-last tensor."""

    extent: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    positions: tuple[int, ...]

    @classmethod
    def over(
        cls,
        op: Op,
        sizes: Sequence[int],
        extent: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        padding: int | Sequence[tuple[int, int]],
    ) -> "Window":
        """The window over an input of these sizes. `padding` is the schema's, or the amounts before and after each
        axis.
        """
        if not isinstance(padding, int):
            padded = [size + sum(amounts) for size, amounts in zip(sizes, padding, strict=True)]
            starts, ends = zip(*padding, strict=True)
            return replace(cls.over(op, padded, extent, strides, dilations, Padding.VALID), before=starts, after=ends)
        before, after, positions = [], [], []
        for size, length, stride, dilation in zip(sizes, extent, strides, dilations, strict=True):
            reach = (length - 1) * dilation + 1
            count = -(-size // stride) if padding == Padding.SAME else (size - reach) // stride + 1
            op.check(count >= 0, f"a window of {reach} is larger than the input's {size}")
            total = max((count - 1) * stride + reach - size, 0)
            before.append(total // 2)
            after.append(total - total // 2)
            positions.append(count)
        return cls(tuple(extent), tuple(strides), tuple(dilations), tuple(before), tuple(after), tuple(positions))

    @property
    def is_symmetric(self) -> bool:
        return self.before == self.after

    def padded(self, x: torch.Tensor, value: float = 0) -> torch.Tensor:
        return pad(x, flat_pairs([*zip(self.before, self.after, strict=True), (0, 0)]), value=value)


def strides_and_dilations(op: Op, axes: str, dilated: bool = True) -> tuple[list[int], list[int]]:
    """The strides and dilations in the node's options, for axes such as "hw"."""
    strides = [op.options[f"stride_{axis}"] for axis in axes]
    dilations = [op.options[f"dilation_{axis}_factor"] if dilated else 1 for axis in axes]
    require(min(strides + dilations) > 0, f"strides {strides} and dilations {dilations} are not all above 0")
    return strides, dilations


def channels_first(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 3, 1, 2) if x.dim() == 4 else x.movedim(-1, 1)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x.movedim(1, -1)


def guarded_indices(
    op: Op,
    indices: Operand | Value,
    limit: int | Sequence[int],
    what: str = "an index",
    offer: KernelOption | None = None,
) -> Value:
    """The indices as int64, clamped so that no kernel asserts. One that was out of range fails the request.

    A sequence gives the limit of each position along the last axis. `offer` can tell whether one was out of range.
    """
    limits = [limit] if isinstance(limit, int) else list(limit)
    op.check(min(limits, default=1) > 0 or 0 in indices.shape, f"{what} points into an axis of length 0")
    if isinstance(limit, int):
        safe = op.apply(lambda x: x.long().clamp(0, max(limit - 1, 0)), indices)
    else:
        last: Arg = op.constant([max(size - 1, 0) for size in limits])
        safe = op.apply(lambda x, last: torch.minimum(x.long().clamp(min=0), last), indices, last)
    allowed = f"0 to {limit - 1}" if isinstance(limit, int) else f"the shape {limits}"
    op.guard(torch.ne, safe, indices, message=f"{what} is outside {allowed}", offer=offer)
    return safe


def nonzero_divisor(op: Op, divisor: Operand) -> Value:
    """The divisor with each 0 replaced by 1. A 0 fails the request."""
    op.guard(lambda y: y == 0, divisor, message="a divisor is zero")
    return op.apply(lambda y: y + (y == 0), divisor)


def take(x: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    """`x` indexed along one axis. It uses `index_select`, because indexing with a 0-d tensor reads it on the host."""
    return x.index_select(axis, indices.reshape(-1)).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def widened_for_min_max(x: torch.Tensor) -> torch.Tensor:
    """`x` widened to int32 if it holds bytes, for a maximum or minimum.

    Compiled for a CPU, those reductions of bytes also count zeros that are not in the data.
    """
    return x.int() if x.itemsize == 1 else x


def without_nan(op: Op, x: Operand, largest: bool) -> Value:
    """Under `exact`, `x` with each NaN as the value that a maximum, or else a minimum, starts from in LiteRT."""
    if op.precision is not Precision.EXACT or x.dtype not in FLOAT:
        return x.value
    start = (lowest_of if largest else highest_of)(x.value.tensor.dtype)
    return op.apply(lambda x: x.nan_to_num(start, inf if largest else start, start if largest else -inf), x)


def lowest_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min if dtype.is_floating_point else torch.iinfo(dtype).min


def highest_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
