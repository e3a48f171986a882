"""What convolutions, pools and matrix products share: fused activations, sliding windows and `Product`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from enum import Enum, auto

import torch
from torch.nn.functional import pad

from litesplit.engine.runtime.kernels.spec import Sliding
from litesplit.engine.runtime.ops.context import Op, require
from litesplit.engine.tflite.dtypes import Shape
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


def activation(op: Op) -> Unary:
    """The node's fused activation. It works in place, so give it only a tensor that the kernel made."""
    if op.activation not in ACTIVATION_RANGES:
        return identity
    lowest, highest = ACTIVATION_RANGES[op.activation]
    if highest is None:
        return torch.relu_
    return lambda x: torch.nn.functional.hardtanh(x, lowest, highest, inplace=x.is_floating_point())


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
        """The window over an input of these sizes. `padding` is the schema's, or a pair of amounts for each axis."""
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
        return cls(
            extent=tuple(extent),
            strides=tuple(strides),
            dilations=tuple(dilations),
            before=tuple(before),
            after=tuple(after),
            positions=tuple(positions),
        )

    @property
    def is_symmetric(self) -> bool:
        return self.before == self.after

    def padded(self, x: torch.Tensor, value: float = 0) -> torch.Tensor:
        return pad(x, flat_pairs([*zip(self.before, self.after, strict=True), (0, 0)]), value=value)

    def sliding(self, shape: Shape) -> Sliding:
        """The window over an input of this shape, as a kernel's spec holds it."""
        return Sliding(
            height=shape[1],
            width=shape[2],
            channels=shape[3],
            out_height=self.positions[0],
            out_width=self.positions[1],
            taps_down=self.extent[0],
            taps_across=self.extent[1],
            stride_down=self.strides[0],
            stride_across=self.strides[1],
            dilation_down=self.dilations[0],
            dilation_across=self.dilations[1],
            top=self.before[0],
            left=self.before[1],
        )


def strides_and_dilations(op: Op, axes: str) -> tuple[list[int], list[int]]:
    """The strides and dilations in the node's options, for axes such as "hw"."""
    strides = [op.options[f"stride_{axis}"] for axis in axes]
    dilations = [op.options.get(f"dilation_{axis}_factor", 1) for axis in axes]
    require(min(strides + dilations) > 0, f"strides {strides} and dilations {dilations} are not all above 0")
    return strides, dilations


def channels_first(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 3, 1, 2) if x.dim() == 4 else x.movedim(-1, 1)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x.movedim(1, -1)


Compute = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class LayerKind(Enum):
    # Each row of the input times one matrix: FULLY_CONNECTED, a convolution of 1 x 1, or such a BATCH_MATMUL.
    DENSE = auto()
    CONVOLUTION = auto()
    DEPTHWISE = auto()
    TRANSPOSED = auto()
    MATMUL = auto()
    VOLUMETRIC = auto()


def input_position(name: str) -> int:
    """Which operand of a convolution or matrix product is its input. Transposed ones start with the output's shape."""
    return 2 if name in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE") else 0


@dataclass(eq=False)
class Product:
    """A convolution or matrix product: the operands of `op`, and the torch functions that compute it."""

    op: InitVar[Op]
    layer: LayerKind
    # Takes the input, the arranged weights and the bias, and gives a fresh tensor with its channels last.
    compute: Compute
    _: KW_ONLY
    # From the file's layout of the weights to torch's.
    arrange: Unary = identity
    # The axis of the stored weights that runs along the output's channels.
    channel_axis: int = 0
    # Like `compute`, but exact on whole numbers. A library may convolve through Winograd or FFT, which round.
    compute_exactly: Compute | None = None
    # For a transposed convolution, the window slides over the output.
    window: Window | None = None

    def __post_init__(self, op: Op) -> None:
        position = input_position(op.node.op)
        self.x = op[position]
        self.weights = op[1]
        self.bias = None if op.node.op == "BATCH_MATMUL" else op.optional(3 if position else 2)

    def matrix(self, weights: torch.Tensor) -> torch.Tensor:
        """The stored weights, with a row for each channel of the output."""
        return weights.movedim(self.channel_axis, 0).flatten(1)
