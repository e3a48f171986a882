"""Offering our own kernels for 8-bit layers: each one's spec, and its weights and tables in the kernel's layout."""

from dataclasses import replace
from math import prod

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.runtime.kernels import products, windows
from litesplit.engine.runtime.kernels.epilogue import broadcast_strides, index_terms
from litesplit.engine.runtime.kernels.spec import Requantization, Sliding
from litesplit.engine.runtime.ops.context import KernelOption, Op, Operand, Value
from litesplit.engine.runtime.ops.offers.convolution_layouts import cheapest_layout
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.layers import LayerKind, Product
from litesplit.engine.runtime.ops.routines.quantization import are_bytes, zero_point_of
from litesplit.engine.runtime.ops.routines.requantization import output_range
from litesplit.engine.runtime.ops.torch_dtypes import BYTES
from litesplit.engine.tflite.dtypes import Array, DType, Shape

# LiteRT shifts an int32 to the left. On a GPU, a longer shift than this is undefined.
MAX_LEFT_SHIFT = 30
# Shifted left by more than this, a zero point could take the sum that it is added to past 63 bits.
_MAX_COUNT_WITH_ZERO = 53


class Multipliers:
    """For each channel of a layer, LiteRT's two roundings as `(sum * fraction + addend) >> count`."""

    def __init__(self, op: Op, scales: Array, largest: Array, in_doubles: bool) -> None:
        """`largest` bounds each channel's sum with its bias."""
        self.op = op
        self.scales = np.broadcast_to(scales, largest.shape)
        self.largest = largest
        self.in_doubles = in_doubles
        self.fractions, self.shifts = fixed_point.quantize_multiplier(self.scales)

    @property
    def are_exact(self) -> bool:
        """False where LiteRT's shift to the left could overflow, which one product in 64 bits would not follow."""
        if not np.isfinite(self.scales).all() or self.scales.min() < 0:
            return False
        overflows = (self.shifts > MAX_LEFT_SHIFT) | (np.ldexp(self.largest, self.shifts) >= 2**31 - 256)
        return self.in_doubles or not (overflows & (self.shifts > 0)).any()

    def table(self, copies: int = 1, biases: Array | None = None) -> tuple[Requantization, Value]:
        """The kernel's tensor, for `copies` of the channels. It takes in the `biases`, if given, where it can."""
        zero = zero_point_of(self.op.output)
        if self.in_doubles:
            return Requantization(zero, in_doubles=True), self.op.constant(np.tile(self.scales, copies))
        fractions, counts = np.tile(self.fractions, copies), np.tile(31 - self.shifts, copies)
        addends = (1 << counts - 1) + (counts > 31) * (1 << 30)
        how = Requantization(zero, keeps_negatives=output_range(self.op)[0] < zero)
        if counts.max() <= _MAX_COUNT_WITH_ZERO:
            addends += zero << counts
            how = replace(how, zero=0)
        # The sum with its bias is then never formed, so it must not wrap round, and its sign must not be needed.
        if biases is not None and not how.keeps_negatives and self.largest.max() < 2**31:
            addends += biases * fractions
            how = replace(how, adds_biases=False)
        return how, self.op.constant(np.concatenate([counts << 32 | fractions, addends]))


def integer_layer(
    op: Op, product: Product, output: Shape, weight_zero: int, scales: Array, in_doubles: bool = False
) -> KernelOption | None:
    """The offer of a kernel for the layer, or None. `scales` convert the sums to the output's scale."""
    x, weights, bias = product.x, product.weights, product.bias
    has_byte_weights = weights.dtype is DType.INT4 or are_bytes(weights.spec)
    has_int32_bias = not bias or (bias.known and bias.dtype is DType.INT32)
    if not (are_bytes(x.spec) and has_byte_weights and has_int32_bias) or len(output) < 2:
        return None
    channels = output[-1]
    if prod(weights.shape) // channels > products.MAX_TERMS:
        return None
    if product.layer is LayerKind.MATMUL or (product.layer is LayerKind.DENSE and not weights.known):
        describe = _batch_matmul
        weight_sums = np.array(255 * prod(weights.shape) // channels)
    elif weights.known:
        describe = _depthwise if product.layer is LayerKind.DEPTHWISE else _convolution
        weight_sums = op.prepare(lambda w: product.matrix(w.short() - weight_zero).abs().sum(1), weights).tensor.numpy()
    else:
        return None
    largest = 255.0 * weight_sums + abs(_biases(product, channels))
    multipliers = Multipliers(op, scales, largest=largest, in_doubles=in_doubles)
    return describe(op, product, output, weight_zero, multipliers) if multipliers.are_exact else None


def _biases(product: Product, channels: int) -> Array:
    """The layer's biases in int64. A cast to int32 wraps them round, as the kernels' sums do."""
    return np.broadcast_to(product.bias.array().ravel() if product.bias else 0, channels).astype(np.int64)


def _depthwise(op: Op, product: Product, output: Shape, weight_zero: int, multipliers: Multipliers) -> KernelOption:
    """Padding reads as the input's zero point, which the biases then take out of every sum."""
    assert product.window
    zero = zero_point_of(product.x.spec)
    window = product.window.sliding(product.x.shape)
    channels = output[-1]
    by_tap = op.prepare(lambda codes: (product.matrix(codes).int() - weight_zero).T.contiguous(), product.weights)
    biases = op.constant((_biases(product, channels) - zero * by_tap.tensor.sum(0).numpy()).astype(np.int32))
    is_packed = channels == window.channels and channels % 4 == 0 and window.taps <= windows.MAX_PACKED_TAPS
    requantization, table = multipliers.table()
    spec = (windows.PackedDepthwise if is_packed else windows.Depthwise)(
        positions=prod(output[:-1]),
        channels=channels,
        window=window,
        input_zero=zero,
        requantization=requantization,
        limits=output_range(op),
    )
    return KernelOption(spec, (product.x, op.prepare(_in_pairs, by_tap) if is_packed else by_tap, biases, table))


def _in_pairs(by_tap: Tensor) -> Tensor:
    """Each two taps of a channel as the halves of an int32. A last one is alone, in the half that its channel reads."""
    paired = pad(by_tap, (0, 0, 0, len(by_tap) % 2)).reshape(-1, 2, by_tap.shape[1])
    if len(by_tap) % 2:
        paired[-1, :, 1::2] = paired[-1, :, 1::2].flip(0)
    return paired[:, 0] & 0xFFFF | paired[:, 1] << 16


def _offset_to_signed(operand: Operand) -> int:
    return 128 * (operand.dtype is DType.UINT8)


def _convolution(
    op: Op, product: Product, output: Shape, weight_zero: int, multipliers: Multipliers
) -> KernelOption | None:
    layout = cheapest_layout(product, output)
    spec = layout.spec
    if spec.groups > products.MAX_GROUPS or spec.depth > products.MAX_TERMS:
        return None
    signed_zero = weight_zero - _offset_to_signed(product.weights)
    taps = spec.window.taps if spec.window else 1

    def stored(codes: Tensor) -> Tensor:
        centered = pad(layout.matrix(product, codes.short() - weight_zero), (0, spec.stored_depth - spec.depth))
        return (centered + signed_zero).char().contiguous()

    def by_tap(filters: Tensor) -> Tensor:
        return (filters[:, : spec.depth].short() - signed_zero).reshape(len(filters), taps, -1).sum(2)

    filters = op.prepare(stored, product.weights, key=(layout.spread, spec.stored_depth))
    tap_sums = op.prepare(by_tap, filters, key=taps).tensor.numpy()
    copies = len(tap_sums) // output[-1]
    zero = zero_point_of(product.x.spec)
    # Padding reads as 0, so the input's zero point is taken out only for the taps that lie inside the image.
    inside, kinds = _border_kinds(spec.window) if spec.window and zero else (np.ones((1, taps)), np.zeros(0))
    common = np.tile(_biases(product, output[-1]), copies) + _offset_to_signed(product.x) * tap_sums.sum(1)
    biases = common - zero * (inside @ tap_sums.T).astype(np.int64)
    has_borders = len(biases) > 1
    requantization, table = multipliers.table(copies, None if has_borders else biases[0])
    spec = replace(
        spec, weight_zero=signed_zero, requantization=requantization, has_borders=has_borders, limits=output_range(op)
    )
    tensors = product.x, filters, op.constant(biases.astype(np.int32)), table
    return KernelOption(spec, (*tensors, op.constant(kinds, DType.INT32)) if has_borders else tensors)


def _border_kinds(window: Sliding) -> tuple[Array, Array]:
    """For each kind of pixel, 1 for each tap that lies inside the image. Also the two terms of a pixel's kind.

    Those are a term for each row of the output, and then one for each column.
    """
    tops = np.arange(window.out_height) * window.stride_down - window.top
    lefts = np.arange(window.out_width) * window.stride_across - window.left
    down, rows = _distinct(np.add.outer(tops, np.arange(window.taps_down) * window.dilation_down), window.height)
    across, columns = _distinct(
        np.add.outer(lefts, np.arange(window.taps_across) * window.dilation_across), window.width
    )
    return np.kron(down, across).astype(np.float64), np.concatenate([rows * len(across), columns])


def _distinct(places: Array, size: int) -> tuple[Array, Array]:
    """The distinct rows of whether places lie inside `size`, and which of those each row of `places` has."""
    patterns, which = np.unique((places >= 0) & (places < size), return_inverse=True, axis=0)
    return patterns, which.ravel()


def _batch_matmul(
    op: Op, product: Product, output: Shape, weight_zero: int, multipliers: Multipliers
) -> KernelOption | None:
    x, y = product.x, product.weights
    if y.dtype not in BYTES or (product.layer is LayerKind.MATMUL and min(len(x.shape), len(y.shape)) < 2):
        return None
    is_stacked = product.layer is LayerKind.MATMUL
    flips_x = is_stacked and op.options["adj_x"]
    stack = output[:-2] if is_stacked else ()
    positions, channels = prod(output[len(stack) : -1]), output[-1]
    depth = x.shape[-2 if flips_x else -1] if is_stacked else y.shape[-1]

    def matrices(operand: Operand, width: int, by_row: bool, zero: int) -> products.Matrices:
        own = operand.shape[:-2] if is_stacked else ()
        strides = tuple(stride * width * depth for stride in broadcast_strides(own, len(stack)))
        starts = index_terms(stack, strides, 0 if operand.known else prod(operand.shape))
        return products.Matrices(starts, along=1 if by_row else width, across=depth if by_row else 1, zero=zero)

    left = matrices(x, positions, not flips_x, zero_point_of(x.spec))
    right = matrices(y, channels, product.channel_axis != -1, weight_zero)
    requantization, table = multipliers.table()
    spec = products.BatchMatmul(
        positions=positions,
        channels=channels,
        depth=depth,
        matrices=prod(stack),
        left=left,
        right=right,
        requantization=requantization,
        limits=output_range(op),
    )
    return KernelOption(spec, (x, y, op.constant(_biases(product, channels), DType.INT32), table))
