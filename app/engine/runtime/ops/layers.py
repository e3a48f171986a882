"""The description of a convolution or a matrix product, which its float form, integer form and kernels all read."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch

from litesplit.engine.runtime.ops.common import Unary, Window
from litesplit.engine.runtime.ops.context import Operand

Compute = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class LayerKind(Enum):
    # Each row of the input times one matrix: FULLY_CONNECTED, a convolution of 1 x 1, or such a BATCH_MATMUL.
    DENSE = auto()
    CONVOLUTION = auto()
    DEPTHWISE = auto()
    TRANSPOSED = auto()
    MATMUL = auto()
    VOLUMETRIC = auto()


@dataclass(frozen=True, slots=True)
class Product:
    """A convolution or matrix product: its operands, and the torch functions that compute it."""

    layer: LayerKind
    x: Operand
    weights: Operand
    bias: Operand | None
    # From the file's layout of the weights to torch's.
    arrange: Unary
    # Takes the input, the arranged weights and the bias, and gives a fresh tensor with its channels last.
    compute: Compute
    # The axis of the stored weights that runs along the output's channels.
    channel_axis: int
    # Like `compute`, but exact on whole numbers. A library may convolve through Winograd or FFT, which round.
    compute_exactly: Compute | None = None
    # For a transposed convolution, the window slides over the output.
    window: Window | None = None

    def matrix(self, weights: torch.Tensor) -> torch.Tensor:
        """The stored weights, with a row for each channel of the output."""
        return weights.movedim(self.channel_axis, 0).flatten(1)
