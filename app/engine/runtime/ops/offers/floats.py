"""Offering our own kernels for elementwise floats, and for float layers where they may beat cuDNN and cuBLAS."""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.options import Precision
from litesplit.engine.runtime.kernels import products, windows
from litesplit.engine.runtime.kernels.epilogue import Real
from litesplit.engine.runtime.ops.context import KernelOption, Op, Operand, Value, value_of
from litesplit.engine.runtime.ops.routines.layers import ACTIVATION_RANGES, LayerKind, Product
from litesplit.engine.runtime.ops.routines.quantization import Codes, packed_nibbles
from litesplit.engine.runtime.ops.torch_dtypes import KERNEL_FLOATS
from litesplit.engine.tflite.dtypes import DType, Shape

# Products for each element that is read or written. Past this a layer is bound by arithmetic, where cuBLAS is better.
_MAX_ARITHMETIC_INTENSITY = 192


def float_layer(op: Op, product: Product, output: Shape, bias: Value | None) -> KernelOption | None:
    """The offer of a kernel for the layer, or None. `bias` is the torch step's: flat, and of the input's type."""
    x, weights, matrix = product.x, product.weights, product.matrix
    dtype = x.value.tensor.dtype
    is_depthwise = product.layer is LayerKind.DEPTHWISE
    if dtype not in KERNEL_FLOATS or not weights.known or not (is_depthwise or product.layer is LayerKind.DENSE):
        return None
    channels = output[-1]
    if bias and not (bias.known and bias.shape == (channels,)):
        return None
    depth, positions = prod(weights.shape) // channels, prod(output[:-1])
    packed = _packed_weights(op, product, channels)
    is_memory_bound = op.node.op == "CONV_2D" and depth * channels <= _MAX_ARITHMETIC_INTENSITY * (depth + channels)
    if not (is_depthwise or is_memory_bound or packed):
        return None
    packing, filters, tables = packed or (None, op.prepare(lambda w: matrix(w.to(dtype)).contiguous(), weights), ())
    biases = bias or op.constant(np.zeros(channels), DType.FLOAT32)
    spec: windows.FloatDepthwise | products.Pointwise
    if is_depthwise:
        assert product.window
        filters = op.prepare(lambda rows: rows.T.contiguous(), filters)
        spec = windows.FloatDepthwise(positions, channels, window=product.window.sliding(x.shape), packing=packing)
    else:
        is_half = dtype is torch.float16
        allows_tf32 = op.precision is not Precision.EXACT and not is_half
        spec = products.Pointwise(
            positions=positions,
            channels=channels,
            depth=depth,
            stored_depth=filters.shape[1],
            packing=packing,
            is_half=is_half,
            allows_tf32=allows_tf32,
        )
    return KernelOption(spec, (x, filters, biases, *tables), activation=activated(op))


def _packed_weights(
    op: Op, product: Product, channels: int
) -> tuple[products.PackedWeights, Value, tuple[Value, ...]] | None:
    """Quantised weights as signed codes with a row for each channel, and their scales and zero points."""
    source = product.weights.value.fact(Codes)
    if not source or source.bits > 8:
        return None
    matrix = product.matrix
    is_depthwise = product.layer is LayerKind.DEPTHWISE
    axis = product.channel_axis % len(source.codes.shape)
    scales, zeros = torch.broadcast_tensors(source.scales, source.zeros)
    if source.block and (is_depthwise or axis or prod(scales.shape[1:-1]) > 1):
        return None
    if not source.block and scales.numel() > 1 and scales.dim() != len(source.codes.shape) - axis:
        return None
    offset = 1 << source.bits - 1 if source.is_unsigned else 0
    bits = 4 if source.bits <= 4 and not is_depthwise else 8

    def stored(codes: Tensor) -> Tensor:
        rows = (matrix(codes).short() - offset).char()
        if is_depthwise:
            return rows
        rows = pad(rows, (0, -rows.shape[1] % (products.WEIGHT_ALIGNMENT * 8 // bits)))
        return (rows if bits == 8 else packed_nibbles(rows)).contiguous()

    def by_channel(table: Tensor) -> Tensor:
        return (table.reshape(channels, -1) if source.block else table.reshape(-1).expand(channels)).contiguous()

    tables = [op.prepare(lambda _: by_channel(scales), source.codes)]
    if has_zeros := bool((zeros != offset).any()):
        tables.append(op.prepare(lambda _: by_channel(zeros - offset), source.codes))
    return products.PackedWeights(bits, source.block, has_zeros), op.prepare(stored, source.codes), tuple(tables)


def activated(op: Op, name: str = "") -> Real:
    """The float operator of that name, followed by the node's fused activation."""
    lowest, highest = ACTIVATION_RANGES.get(op.activation, (None, None))
    return Real(name, lowest, highest)


def offer_real(op: Op, result: Value, function: Real, *operands: Operand | Value) -> Value:
    """Offer a float elementwise function for `result`, if our kernels take its types, and return `result`."""
    dtypes = {value_of(operand).tensor.dtype for operand in (result, *operands)}
    return op.offer(result, lambda: KernelOption(function, operands) if dtypes <= KERNEL_FLOATS else None)
