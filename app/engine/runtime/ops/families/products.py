"""Convolutions and matrix products.

Each operator is described once, as a `Product`, and the float and the quantised forms both compute through it.
"""

from collections.abc import Callable
from math import prod

import torch
from torch.nn import functional

from litesplit.engine.runtime.ops.context import Op, Operand, Value, require
from litesplit.engine.runtime.ops.offers.floats import float_layer
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.layers import (
    Compute,
    LayerKind,
    Product,
    Window,
    activation,
    channels_first,
    channels_last,
    flat_pairs,
    identity,
    input_position,
    strides_and_dilations,
)
from litesplit.engine.runtime.ops.routines.linear import linear
from litesplit.engine.runtime.ops.torch_dtypes import FLOAT
from litesplit.engine.tflite.dtypes import Shape

Describe = Callable[[Op], Product]
PRODUCTS: dict[str, Describe] = {}


def lowers_product(name: str) -> Callable[[Describe], Describe]:
    """Register the decorated function as the description of an operator, and its float lowering with it."""

    def register(describe: Describe) -> Describe:
        PRODUCTS[name] = describe
        lowers(name, on=FLOAT, by=input_position(name), half=Half.ALWAYS)(lambda op: in_floats(op, describe(op)))
        return describe

    return register


def in_floats(op: Op, product: Product) -> Value:
    compute, activate = product.compute, activation(op)
    dtype, arrange = product.x.value.tensor.dtype, product.arrange
    weights = op.prepare(lambda w: arrange(w.to(dtype)), product.weights)
    bias = op.prepare(lambda b: b.to(dtype).reshape(-1), product.bias) if product.bias else None
    kernel = compute if activate is identity else lambda x, w, b: activate(compute(x, w, b))
    result = op.apply(kernel, product.x, weights, bias)
    return op.offer(result, lambda: float_layer(op, product, result.shape, bias))


def _convolution(window: Window, outputs: int, groups: int) -> Compute:
    if 0 in window.positions:
        return lambda x, *_: x.new_zeros(len(x), *window.positions, outputs)
    convolve = functional.conv2d if len(window.extent) == 2 else functional.conv3d
    pad, padding = (identity, window.before) if window.is_symmetric else (window.padded, 0)
    arguments = window.strides, padding, window.dilations, groups
    return lambda x, w, b: channels_last(convolve(channels_first(pad(x)), w, b, *arguments))


@lowers_product("CONV_2D")
def conv_2d(op: Op) -> Product:
    strides = strides_and_dilations(op, "hw")
    (outputs, *extent, depth), channels = op[1].shape, op[0].shape[-1]
    op.check(depth and channels % depth == 0, f"{channels} channels do not fit a filter for {depth}")
    window = Window.over(op, op[0].shape[1:-1], extent, *strides, op.options["padding"])
    if channels == depth and {*extent, *window.strides} == {1} and not any(window.before + window.after):
        # A matrix product adds its bias in the same kernel, and needs no plan from a convolution library.
        return Product(op, LayerKind.DENSE, linear, arrange=_as_matrix, compute_exactly=linear)
    compute = _convolution(window, outputs, channels // depth)
    exact = _im2col(window) if channels == depth and 0 not in window.positions else None
    return Product(op, LayerKind.CONVOLUTION, compute, arrange=channels_first, compute_exactly=exact, window=window)


def _as_matrix(weights: torch.Tensor) -> torch.Tensor:
    return weights.flatten(1)


def _im2col(window: Window) -> Compute:
    """The convolution as a matrix product with the input's patches (im2col)."""

    def compute(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        x = window.padded(x) if any(window.before + window.after) else x
        for axis, (length, stride, dilation) in enumerate(
            zip(window.extent, window.strides, window.dilations, strict=True), 1
        ):
            x = x.unfold(axis, (length - 1) * dilation + 1, stride)[..., ::dilation]
        return linear(x.movedim(3, -1).flatten(3), channels_last(w).flatten(1), b)

    return compute


@lowers_product("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(op: Op) -> Product:
    strides = strides_and_dilations(op, "hw")
    window = Window.over(op, op[0].shape[1:-1], op[1].shape[1:3], *strides, op.options["padding"])
    compute = _convolution(window, op[1].shape[3], op[0].shape[-1])

    def compute_exactly(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        """The convolution, rounded to whole numbers.

        A transform saves little on sums this short, and any that cuDNN picks errs by far less than a half.
        """
        return compute(x, w, b).round()

    exact = compute_exactly if op[0].shape[-1] > 1 else None
    return Product(
        op,
        LayerKind.DEPTHWISE,
        compute,
        arrange=transposed_weights,
        channel_axis=3,
        compute_exactly=exact,
        window=window,
    )


@lowers_product("CONV_3D")
def conv_3d(op: Op) -> Product:
    strides = strides_and_dilations(op, "dhw")
    window = Window.over(op, op[0].shape[1:-1], op[1].shape[:3], *strides, op.options["padding"])
    compute = _convolution(window, op[1].shape[4], 1)
    return Product(op, LayerKind.VOLUMETRIC, compute, arrange=_output_channels_first, channel_axis=4)


def _output_channels_first(weights: torch.Tensor) -> torch.Tensor:
    return channels_first(weights.movedim(-1, 0).contiguous())


def transposed_convolution(op: Op, x: Operand, window: Window, sizes: Shape) -> Compute:
    """The gradient of the convolution that slides `window` over `sizes`."""
    op.check(window.positions == x.shape[1:-1], f"an input of {list(x.shape)} cannot give the sizes {list(sizes)}")
    axes = zip(sizes, window.positions, window.extent, window.strides, window.dilations, window.before, strict=True)
    missing = [
        size - ((n - 1) * stride + (k - 1) * dilation + 1 - 2 * before) for size, n, k, stride, dilation, before in axes
    ]
    convolve = functional.conv_transpose2d if len(sizes) == 2 else functional.conv_transpose3d
    arguments = window.strides, window.before, [max(count, 0) for count in missing], 1, window.dilations
    crop = flat_pairs([*((0, min(count, 0)) for count in missing), (0, 0)])

    def compute(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        y = channels_last(convolve(channels_first(x), w, b, *arguments))
        return functional.pad(y, crop) if any(crop) else y

    return compute


def transposed_weights(weights: torch.Tensor) -> torch.Tensor:
    return channels_first(weights.transpose(0, 3).contiguous())


@lowers_product("TRANSPOSE_CONV")
def transpose_conv(op: Op) -> Product:
    strides = strides_and_dilations(op, "hw")
    sizes = tuple(op[0].ints()[1:-1])
    window = Window.over(op, sizes, op[1].shape[1:3], *strides, op.options["padding"])
    compute = transposed_convolution(op, op[2], window, sizes)
    return Product(op, LayerKind.TRANSPOSED, compute, arrange=transposed_weights, window=window)


@lowers_product("CONV_3D_TRANSPOSE")
def conv_3d_transpose(op: Op) -> Product:
    strides = strides_and_dilations(op, "dhw")
    sizes = tuple(op[0].ints()[1:-1])
    window = Window.over(op, sizes, op[1].shape[:3], *strides, op.options["padding"])
    compute = transposed_convolution(op, op[2], window, sizes)
    return Product(op, LayerKind.VOLUMETRIC, compute, arrange=_output_channels_first, channel_axis=3)


@lowers_product("FULLY_CONNECTED")
def fully_connected(op: Op) -> Product:
    require(not op.options["weights_format"], "the weights are shuffled for ARM processors")
    require(not op.options["quant_spec"], "it carries a quantisation scheme of its own")
    shape, depth = op[0].shape, op[1].shape[-1]
    op.check(depth and prod(shape) % depth == 0, f"{list(shape)} is no whole number of rows of {depth}")
    rows = shape if op.options["keep_num_dims"] else (prod(shape) // depth, depth)
    compute: Compute = linear if rows == shape else lambda x, w, b: linear(x.reshape(rows), w, b)
    return Product(op, LayerKind.DENSE, compute, compute_exactly=compute)


@lowers_product("BATCH_MATMUL")
def batch_matmul(op: Op) -> Product:
    flips_x, flips_y = op.options["adj_x"], op.options["adj_y"]

    def compute(x: torch.Tensor, y: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
        return (x.mT if flips_x else x) @ (y.mT if flips_y else y)

    layer = LayerKind.DENSE if op[1].known and len(op[1].shape) == 2 and not flips_x else LayerKind.MATMUL
    return Product(op, layer, compute, channel_axis=-2 if flips_y else -1, compute_exactly=compute)
