"""Elementwise nodes, as steps that a kernel applies to its results before it stores them."""

from dataclasses import dataclass, field
from math import prod
from typing import ClassVar

from litesplit.engine.tflite.dtypes import Shape

# A 31-bit fraction, and the power of two that it is multiplied by.
Multiplier = tuple[int, int]
# An element lies at the sum of `index // divisor % size * stride`. A size of 0 stands for no limit.
Terms = tuple[tuple[int, int, int], ...]
# The lowest and the highest code that a result is clamped to. None is no limit.
Limits = tuple[int | None, int | None]


@dataclass(frozen=True, slots=True)
class Function:
    """An elementwise function of one or two values: int32 for quantised codes, and float32 for real numbers."""

    kind: ClassVar[str]
    limits: Limits = field(default=(None, None), kw_only=True)

    @property
    def is_quantized(self) -> bool:
        """Whether it reads or gives codes."""
        return True

    @property
    def is_exact(self) -> bool:
        """Whether it rounds just as torch does."""
        return True

    @property
    def magnifies_errors(self) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Lookup(Function):
    """A lookup in a table of 256 entries that starts at the code `first`, or for two codes in one of 65,536."""

    kind = "lookup"
    first: int = 0
    is_binary: bool = False
    # With several, each element of the last axis has a table of its own.
    columns: int = 1


@dataclass(frozen=True, slots=True)
class IntegerArithmetic(Function):
    """ADD, SUB or MUL of two codes."""

    kind = "integer"
    name: str
    zeros: tuple[int, int]
    # These bring the terms of a sum to one scale, after a left shift by `headroom`.
    multipliers: tuple[Multiplier, ...]
    headroom: int
    result: Multiplier
    zero: int


@dataclass(frozen=True, slots=True)
class Quantize(Function):
    kind = "quantize"
    scale: float
    zero: int

    @property
    def magnifies_errors(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class Dequantize(Function):
    kind = "dequantize"
    # With the defaults it is a plain cast.
    scale: float = 1.0
    zero: int = 0

    @property
    def is_quantized(self) -> bool:
        return self != Dequantize()


@dataclass(frozen=True, slots=True)
class Real(Function):
    """The float operator of that name, or none, and then a clamp."""

    kind = "real"
    name: str = ""
    lowest: float | None = None
    highest: float | None = None
    slope: float = 0.0

    @property
    def is_quantized(self) -> bool:
        return False

    @property
    def is_exact(self) -> bool:
        return self.name not in ("HARD_SWISH", "LOGISTIC", "SILU")

    @property
    def magnifies_errors(self) -> bool:
        return self.name in ("DIV", "SQRT")


@dataclass(frozen=True, slots=True)
class ChannelPadding:
    """Padding that a kernel applies to a tensor's channels as it reads them."""

    before: int
    count: int
    filler: float


@dataclass(frozen=True, slots=True)
class Strides:
    """Where the elements of a tensor, or of a view of one, lie. An axis of one element has a stride of 0."""

    strides: Shape
    start: int
    # Between the rows of a batch, or 0 for a constant.
    row_stride: int


@dataclass(frozen=True, slots=True)
class Broadcast:
    """Where a tensor's element lies for each position and channel of a kernel's output."""

    by_position: Terms
    by_channel: Terms
    padding: ChannelPadding | None = None
    start: int = 0

    @classmethod
    def of(cls, layout: Strides, output: Shape, channels: int, padding: ChannelPadding | None = None) -> "Broadcast":
        """For an output of that shape, whose elements the kernel takes as rows of `channels`: see `splits_into`."""
        strides = (*[0] * (len(output) - len(layout.strides)), *layout.strides)
        if padding:
            return cls(index_terms(output[:-1], strides[:-1], layout.row_stride), ((1, 0, 1),), padding)
        # The axis that positions and channels share gives its last `inner` elements to the channels.
        axis, inner = _split(output, channels)
        outer_sizes, outer_strides = (*output[:axis], output[axis] // inner), (*strides[:axis], strides[axis] * inner)
        by_position = index_terms(outer_sizes, outer_strides, layout.row_stride)
        return cls(by_position, index_terms((inner, *output[axis + 1 :]), strides[axis:]), start=layout.start)


def _split(shape: Shape, channels: int) -> tuple[int, int]:
    axis = max(axis for axis in range(len(shape)) if prod(shape[axis:]) >= channels)
    return axis, channels // prod(shape[axis + 1 :])


def splits_into(shape: Shape, channels: int) -> bool:
    """Whether rows of `channels` elements each take whole last axes of the shape, and an equal share of one more."""
    axis, inner = _split(shape, channels)
    return inner * prod(shape[axis + 1 :]) == channels and shape[axis] % inner == 0


@dataclass(frozen=True, slots=True)
class EpilogueStep:
    function: Function
    # The second value, with its place among the launch's operands. Without one, the running value is both.
    other: Broadcast | None = None
    operand: int | None = None
    # Whether the running value is the function's second argument.
    is_swapped: bool = False
    table: int | None = None
    rounds_to_half: bool = False


def broadcast_strides(shape: Shape, rank: int) -> Shape:
    strides = [prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
    return (*[0] * (rank - len(shape)), *strides)


def index_terms(sizes: Shape, strides: Shape, row_stride: int | None = None) -> Terms:
    """The terms for a flat index over `sizes`, and over a batch's rows if they have a stride. Adjoining axes merge."""
    terms: list[tuple[int, int, int]] = []
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    divisor = 1
    for size, stride in reversed(axes if row_stride is None else [(0, row_stride), *axes]):
        if terms and terms[-1][0] * terms[-1][1] == divisor and terms[-1][1] * terms[-1][2] == stride:
            terms[-1] = terms[-1][0], terms[-1][1] * size, terms[-1][2]
        elif stride:
            terms.append((divisor, size, stride))
        divisor *= size
    if row_stride is None and terms and terms[-1][0] * terms[-1][1] == divisor:
        terms[-1] = terms[-1][0], 0, terms[-1][2]
    return tuple(terms)
