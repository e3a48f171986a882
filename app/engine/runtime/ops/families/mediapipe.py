"""MediaPipe's custom operators, as XNNPACK computes them. Their options are raw 32-bit words."""

import struct

import numpy as np
import torch

from litesplit.engine.runtime.ops.context import Op, Value, require
from litesplit.engine.runtime.ops.families.products import lowers_product, transposed_convolution, transposed_weights
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.layers import LayerKind, Product, Window
from litesplit.engine.runtime.ops.torch_dtypes import bit_cast
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.schema import Padding

# The runtime's own numbering, which is not the schema's.
_PADDINGS = {1: Padding.SAME, 2: Padding.VALID}


def _options(op: Op, count: int) -> tuple[Padding, list[int], list[int]]:
    """The padding, then the strides and the window, each as height and width."""
    require(len(op.node.custom_options) >= 4 * count, f"its options have {len(op.node.custom_options)} bytes")
    padding, *sizes = struct.unpack_from(f"<{count}i", op.node.custom_options)
    require(padding in _PADDINGS and min(sizes) > 0, f"its options are {[padding, *sizes]}")
    return _PADDINGS[padding], sizes[:2][::-1], sizes[2:][::-1]


@lowers_product("Convolution2DTransposeBias")
def transpose_conv_with_bias(op: Op) -> Product:
    padding, strides, _ = _options(op, 3)
    extent = op[1].shape[1:3]
    declared = op.output.shape[1:3] if len(op.output.shape) == 4 else (0, 0)

    def size(count: int, length: int, stride: int, stated: int) -> int:
        """The output's size along one axis. No operand gives it, so the stored one is used if it fits the input's."""
        if padding is Padding.SAME:
            return stated if -(-stated // stride) == count else count * stride
        return stated if (stated - length) // stride + 1 == count else (count - 1) * stride + length

    sizes = tuple(map(size, op[0].shape[1:3], extent, strides, declared))
    window = Window.over(op, sizes, extent, strides, (1, 1), padding)
    compute = transposed_convolution(op, op[0], window, sizes)
    return Product(op, LayerKind.TRANSPOSED, compute, arrange=transposed_weights, window=window)


def _tiles(op: Op) -> tuple[Padding, int, int]:
    padding, strides, extent = _options(op, 5)
    require(strides == extent, f"the strides {strides} are not the window {extent}")
    return padding, extent[0], extent[1]


@lowers("MaxPoolingWithArgmax2D", on={DType.FLOAT32}, half=Half.NEVER)
def max_pool_with_argmax(op: Op) -> list[Value]:
    """Each window's maximum and its index.

    The index counts down each column of the window in turn, and its int32 bits are stored in a float32 tensor.
    """
    padding, height, width = _tiles(op)
    batch, *sizes, channels = op[0].shape
    window = Window.over(op, sizes, (height, width), (height, width), (1, 1), padding)
    rows, columns = window.positions
    op.leave_nan_to_litert(op[0])
    # XNNPACK fills the padding with the nearest pixel.
    ys, xs = (
        op.constant(np.clip(np.arange(count * length) - before, 0, size - 1))
        for count, length, before, size in zip(window.positions, window.extent, window.before, sizes, strict=True)
    )
    needs_no_padding = sizes == [rows * height, columns * width]

    def pool(x: torch.Tensor, ys: torch.Tensor, xs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x if needs_no_padding else x.index_select(1, ys).index_select(2, xs)
        tiles = x.reshape(batch, rows, height, columns, width, channels).permute(0, 1, 3, 4, 2, 5).flatten(3, 4)
        values, indices = tiles.max(3)
        return values, bit_cast(indices.int(), torch.float32)

    return op.apply_many(pool, op[0], ys, xs)


@lowers("MaxUnpooling2D", on={DType.FLOAT32}, half=Half.NEVER)
def max_unpool(op: Op) -> Value:
    _, height, width = _tiles(op)
    batch, rows, columns, channels = op[0].shape
    places = op.constant(np.arange(height * width).reshape(width, height).T.reshape(height, 1, width, 1), DType.INT32)
    indices = op.apply(lambda bits: bit_cast(bits, torch.int32)[:, :, None, :, None], op[1])

    def unpool(x: torch.Tensor, indices: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        tiles = torch.where(indices == places, x[:, :, None, :, None], 0)
        return tiles.reshape(batch, rows * height, columns * width, channels)

    return op.apply(unpool, op[0], indices, places)
