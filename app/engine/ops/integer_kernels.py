"""Offering our own kernels for 8-bit layers: each one's spec, and its weights and tables in the kernel's layout."""

from dataclasses import replace
from math import prod

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.dtypes import Array, DType, Shape
from litesplit.engine.kernels import products, windows
from litesplit.engine.kernels.epilogue import broadcast_strides, index_terms
from litesplit.engine.kernels.spec import Requantization, Sliding, blocks
from litesplit.engine.ops import fixed_point
from litesplit.engine.ops.common import Window
from litesplit.engine.ops.context import KernelOption, Op, Operand, Value
from litesplit.engine.ops.layers import Layer, Product
from litesplit.engine.ops.offers import MAX_LEFT_SHIFT, are_bytes, sliding
from litesplit.engine.ops.quantization import zero_point_of
from litesplit.engine.ops.requantization import output_range
from litesplit.engine.ops.torch_dtypes import BYTES


def integer_layer(
    op: Op, product: Product, output: Shape, weight_zero: int, scales: Array, in_doubles: bool = False
) -> KernelOption | None:
    """The offer of a kernel for the layer, or None. `scales` convert the sums to the output's scale."""
    x, weights, bias, channels = product.x, product.weights, product.bias, output[-1]
    multiplier, shift = fixed_point.quantize_multiplier(scales)
    has_byte_weights = weights.dtype is DType.INT4 or are_bytes(weights.spec)
    has_int32_bias = not bias or (bias.known and bias.dtype is DType.INT32)
    if not (are_bytes(x.spec) and has_byte_weights and has_int32_bias) or len(output) < 2:
        return None
    if not np.isfinite(scales).all() or scales.min() < 0 or (shift.max() > MAX_LEFT_SHIFT and not in_doubles):
        return None
    if prod(weights.shape) // channels > products.MAX_TERMS:
        return None
    requantization = Requantization(zero_point_of(op.output), *output_range(op), bool(shift.max() > 0), in_doubles)
    table = scales[None] if in_doubles else np.stack([multiplier, shift]).astype(np.int32)
    multipliers = op.constant(np.broadcast_to(table, (len(table), channels)).ravel())
    if product.layer is Layer.MATMUL or (product.layer is Layer.DENSE and not weights.known):
        return _batch_matmul(op, product, output, weight_zero, requantization, multipliers)
    if not weights.known:
        return None
    describe = _depthwise if product.layer is Layer.DEPTHWISE else _convolution
    return describe(op, product, output, weight_zero, requantization, multipliers)


def _biases(op: Op, product: Product, filters: Value, input_zero: int, channels: int) -> Value:
    """The biases with the input's zero point folded in. `filters` has a row for each sum.

    They wrap round in int32, as the kernel's sums do.
    """

    def folded(filters: Tensor, bias: Tensor | None) -> Tensor:
        sums = filters.sum(-1).reshape(-1, channels)
        return ((0 if bias is None else bias.reshape(-1)) - input_zero * sums).flatten().int()

    return op.prepare(folded, filters, product.bias)


def _depthwise(
    op: Op, product: Product, output: Shape, weight_zero: int, requantization: Requantization, multipliers: Value
) -> KernelOption:
    assert product.window
    zero, matrix = zero_point_of(product.x.spec), product.matrix
    filters = op.prepare(lambda codes: matrix(codes).int() - weight_zero, product.weights)
    by_tap = op.prepare(lambda filters: filters.T.contiguous(), filters)
    spec = windows.Depthwise(
        prod(output[:-1]), output[-1], sliding(product.window, product.x.shape), zero, requantization
    )
    return KernelOption(spec, (product.x, by_tap, _biases(op, product, filters, zero, output[-1]), multipliers))


def _offset_to_signed(operand: Operand) -> int:
    return 128 * (operand.dtype is DType.UINT8)


def _convolution(
    op: Op, product: Product, output: Shape, weight_zero: int, requantization: Requantization, multipliers: Value
) -> KernelOption | None:
    x, window, matrix, channels = product.x, product.window, product.matrix, output[-1]
    offset, depth = _offset_to_signed(product.weights), prod(product.weights.shape) // channels
    positions, groups, geometry, interleaving = prod(output[:-1]), 1, None, None
    if window and product.layer is Layer.TRANSPOSED:
        geometry, interleaving = _phases(window, x.shape, output)
        positions, groups = x.shape[0] * geometry.out_height * geometry.out_width, prod(window.strides)
        depth = geometry.taps_down * geometry.taps_across * x.shape[-1]
    elif window:
        geometry, groups = sliding(window, x.shape), x.shape[-1] // product.weights.shape[-1]
    if groups > products.MAX_GROUPS:
        return None
    stored_depth = depth + -depth % products.WEIGHT_ALIGNMENT

    def stored(codes: Tensor) -> Tensor:
        rows = _by_phase(codes, interleaving, weight_zero) if interleaving else matrix(codes)
        return pad((rows.short() - offset).char(), (0, stored_depth - depth)).contiguous()

    filters, zero = op.prepare(stored, product.weights), zero_point_of(x.spec)
    biases = _biases(op, product, filters, zero - _offset_to_signed(x), channels)
    spec = products.Convolution(
        positions,
        channels if interleaving else channels // groups,
        depth,
        groups,
        stored_depth,
        geometry,
        interleaving,
        zero,
        weight_zero - offset,
        requantization,
    )
    return KernelOption(spec, (x, filters, biases, multipliers))


def _phases(window: Window, shape: Shape, output: Shape) -> tuple[Sliding, products.Interleaving]:
    """A transposed convolution as plain ones: their window, and how their outputs interleave.

    Output pixels that lie a stride apart share their taps, and form one phase.
    """
    (down, across), (top, left) = window.strides, window.before
    sizes = blocks(output[1] + top, down), blocks(output[2] + left, across)
    taps = blocks(window.extent[0], down), blocks(window.extent[1], across)
    backwards = replace(Sliding(*(*shape[1:], *sizes, *taps)), dilation_down=-1, dilation_across=-1)
    return backwards, products.Interleaving(output[1], output[2], down, across, top, left)


def _by_phase(codes: Tensor, output: products.Interleaving, zero: int) -> Tensor:
    """The weights rearranged from [channel, row, column, depth] to a row for each phase and channel."""
    down, across = output.stride_down, output.stride_across
    whole = pad(codes, (0, 0, 0, -codes.shape[2] % across, 0, -codes.shape[1] % down), value=zero)
    split = whole.reshape(len(codes), whole.shape[1] // down, down, -1, across, codes.shape[3])
    return split.permute(2, 4, 0, 1, 3, 5).reshape(down * across * len(codes), -1)


def _batch_matmul(
    op: Op, product: Product, output: Shape, weight_zero: int, requantization: Requantization, multipliers: Value
) -> KernelOption | None:
    x, y, channels = product.x, product.weights, output[-1]
    if y.dtype not in BYTES or (product.layer is Layer.MATMUL and min(len(x.shape), len(y.shape)) < 2):
        return None
    if product.layer is Layer.MATMUL:
        stack, positions, flips_x = output[:-2], output[-2], op.options["adj_x"]
        x_stack, y_stack, depth = x.shape[:-2], y.shape[:-2], x.shape[-2 if flips_x else -1]
    else:
        stack, positions, flips_x = (), prod(output[:-1]), False
        x_stack, y_stack, depth = (), (), y.shape[-1]

    def matrices(operand: Operand, own: Shape, width: int, by_row: bool, zero: int) -> products.Matrices:
        strides = tuple(stride * width * depth for stride in broadcast_strides(own, len(stack)))
        starts = index_terms(stack, strides, 0 if operand.known else prod(operand.shape))
        return products.Matrices(starts, *((1, depth) if by_row else (width, 1)), zero)

    left = matrices(x, x_stack, positions, not flips_x, zero_point_of(x.spec))
    right = matrices(y, y_stack, channels, product.channel_axis != -1, weight_zero)
    biases = op.constant(np.broadcast_to(product.bias.array().ravel() if product.bias else 0, channels), DType.INT32)
    spec = products.BatchMatmul(positions, channels, depth, prod(stack), left, right, requantization)
    return KernelOption(spec, (x, y, biases, multipliers))
