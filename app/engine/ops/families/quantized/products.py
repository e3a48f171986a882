"""Integer convolutions and matrix products.

CUDA has no integer kernels for these. Floats hold every partial sum exactly while it stays within their mantissa, and
the weights tell at load time how large a sum can get.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from app.engine.dtypes import Array, DType
from app.engine.ops.carriers import NARROW, bounds
from app.engine.ops.context import Op, Operand, Value, require
from app.engine.ops.families.products import PRODUCTS, Product
from app.engine.ops.quantization import scale_of, zero_point_of
from app.engine.ops.registry import lowers
from app.engine.ops.requantization import centred, output_range, rescale_32, rescale_64, rescale_in_doubles
from app.engine.ops.shared import Unary
from app.engine.precision import Precision
from app.engine.tflite.schema import TENSOR_TYPES

_FLOAT32_WHOLE = 2**24
_INT32_CODE = TENSOR_TYPES.index(DType.INT32)


def span(operand: Operand) -> int:
    """How far a code of this tensor can be from its zero point."""
    zero = zero_point_of(operand.spec)
    return max(abs(code - zero) for code in bounds(operand.dtype))


def _largest_sum(op: Op, product: Product, centre: Unary) -> float:
    """A bound on every partial sum, in whatever order it is taken."""
    weights, bias, axis = product.weights, product.bias, product.channel_axis

    def gain(codes: Tensor) -> Tensor:
        rows = centre(codes).movedim(axis, 0).flatten(1)
        return torch.cat([rows.abs().sum(1), rows.new_zeros(1)]).max()

    if weights.known:
        largest = span(product.x) * float(op.prepare(gain, weights).tensor)
    else:
        largest = span(product.x) * span(weights) * prod(weights.shape) / max(weights.shape[axis], 1)
    if bias:
        largest += float(abs(bias.array().astype(np.float64)).max(initial=0)) if bias.known else 2**31
    return largest


def accumulate(op: Op, product: Product, centres_weights: bool) -> tuple[Value, float]:
    """The sums with their bias, as whole floats, and a bound on them."""
    centre = centred(product.weights, torch.int32) if centres_weights else Tensor.int
    largest, directly = _largest_sum(op, product, centre), product.directly
    dtype = torch.float32 if directly and largest <= _FLOAT32_WHOLE else torch.float64
    arrange, compute, centre_input = product.arrange, product.compute, centred(product.x, dtype)
    weights = op.prepare(lambda codes: arrange(centre(codes).to(dtype)), product.weights)
    bias = product.bias and op.prepare(lambda codes: codes.to(dtype).reshape(-1), product.bias)

    def sums(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        # In float64, whatever a transform rounds away is far less than a half.
        return directly(centre_input(x), weights, bias) if directly else compute(centre_input(x), weights, bias).round()

    return op.apply(sums, product.x, weights, bias), largest


def _scales(op: Op, product: Product) -> Array:
    """From the sums to the output's levels, for each channel."""
    quantization = product.weights.spec.quantization
    assert quantization
    return scale_of(product.x.spec) * quantization.scale.astype(np.float64) / scale_of(op.output)


def _freely(op: Op, product: Product, centres_weights: bool) -> Value:
    """As a float layer, with the scales folded into its weights and the zero point into its bias."""
    centre = centred(product.weights, torch.float32) if centres_weights else Tensor.float
    arrange, compute, centre_input = product.arrange, product.compute, centred(product.x, torch.float32)
    axis, zero, limits, carrier = product.channel_axis, zero_point_of(op.output), output_range(op), op.carrier
    scales = torch.from_numpy(_scales(op, product)).float().expand(product.weights.shape[axis])

    def folded_weights(codes: Tensor) -> Tensor:
        return arrange((centre(codes).movedim(axis, -1) * scales).movedim(-1, axis).contiguous())

    def folded_bias(codes: Tensor | None) -> Tensor:
        return (0 if codes is None else codes.reshape(-1)) * scales + zero

    def layer(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return functional.hardtanh_(compute(centre_input(x), weights, bias), *limits).round_().to(carrier)

    return op.apply(
        layer, product.x, op.prepare(folded_weights, product.weights), op.prepare(folded_bias, product.bias)
    )


def _may_round_freely(op: Op, product: Product) -> bool:
    return op.precision is not Precision.EXACT and all(part.known for part in (product.weights, product.bias) if part)


def _described(op: Op) -> Product:
    describe, by = PRODUCTS[op.node.op]
    require(op[1].spec.quantization, f"its {op[1].dtype} weights have no scale")
    require(op.output.dtype in NARROW, f"no lowering gives {op.output.dtype}")
    require(scale_of(op[by].spec) > 0 and scale_of(op.output) > 0, "a scale is not above 0")
    return describe(op)


@lowers("CONV_2D", "DEPTHWISE_CONV_2D", on=NARROW, quantized=True)
@lowers("TRANSPOSE_CONV", on=NARROW, by=2, quantized=True)
def convolution(op: Op) -> Value:
    product = _described(op)
    centres_weights = product.x.dtype is DType.UINT8
    if _may_round_freely(op, product):
        return _freely(op, product, centres_weights)
    return _in_fixed_point(op, product, *accumulate(op, product, centres_weights))


def _in_fixed_point(op: Op, product: Product, sums: Value, largest: float) -> Value:
    bias = product.bias
    wide_bias = bias.dtype is DType.INT64 if bias else op.options.get("quantized_bias_type") != _INT32_CODE
    if product.x.dtype is DType.INT16 and (wide_bias or op.node.op == "DEPTHWISE_CONV_2D"):
        return rescale_64(op, sums, _scales(op, product))
    return rescale_32(op, sums, _scales(op, product), largest)


@lowers("FULLY_CONNECTED", on=NARROW, quantized=True)
def fully_connected(op: Op) -> Value:
    product = _described(op)
    scales = _scales(op, product)
    if _may_round_freely(op, product):
        return _freely(op, product, centres_weights=len(scales) == 1)
    sums, largest = accumulate(op, product, centres_weights=len(scales) == 1)
    if product.weights.spec.sparsity or product.weights.dtype is DType.INT16:
        return _in_fixed_point(op, product, sums, largest)
    return rescale_in_doubles(op, sums, scales)


@lowers("BATCH_MATMUL", on=NARROW, quantized=True)
def batch_matmul(op: Op) -> Value:
    if op.output.dtype is DType.INT32:
        product = PRODUCTS[op.node.op][0](op)
        return op.apply(lambda x, y: product.compute(x.double(), y.double(), None).long().int(), op[0], op[1])
    require(
        not op[1].spec.quantization or len(op[1].spec.quantization.scale) == 1,
        "its weights have a scale for each channel, for which LiteRT's reference kernel answers with zeros",
    )
    product = _described(op)
    return _in_fixed_point(op, product, *accumulate(op, product, centres_weights=True))
