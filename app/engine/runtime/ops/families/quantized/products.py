"""Integer convolutions and matrix products.

CUDA has no integer kernels for these. Floats hold every partial sum exactly while it stays within their mantissa, and
the weights tell at load time how large a sum can get.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Op, Operand, Value, require
from litesplit.engine.runtime.ops.families.products import PRODUCTS
from litesplit.engine.runtime.ops.offers.integers import integer_layer
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.layers import Compute, LayerKind, Product, Unary, input_position
from litesplit.engine.runtime.ops.routines.quantization import round_half_away, scale_of, zero_point_of
from litesplit.engine.runtime.ops.routines.requantization import minus_zero_point, output_range, to_codes
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, NARROW, bounds
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.schema import TENSOR_TYPES

_MAX_EXACT_FLOAT32 = 2**24
# Lower, so that rounding to whole numbers removes a convolution library's error.
_MAX_EXACT_DEPTHWISE = 2**21
_MAX_DIGITS = 3
_INT32_CODE = TENSOR_TYPES.index(DType.INT32)


def _max_magnitude(operand: Operand) -> int:
    """How far a code of this tensor can be from its zero point."""
    zero = zero_point_of(operand.spec)
    return max(abs(code - zero) for code in bounds(operand.dtype))


def _max_row_norm(op: Op, product: Product, centre: Unary) -> float:
    """A bound on every partial sum, in whatever order it is taken, for inputs from -1 to 1."""
    weights, matrix = product.weights, product.matrix
    if not weights.known:
        return _max_magnitude(weights) * prod(weights.shape) / max(weights.shape[product.channel_axis], 1)

    def row_norm(codes: Tensor) -> Tensor:
        rows = matrix(centre(codes))
        return torch.cat([rows.abs().sum(1), rows.new_zeros(1)]).max()

    return float(op.prepare(row_norm, weights).tensor)


def _accumulate(op: Op, product: Product, centres_weights: bool) -> tuple[Value, float]:
    """The sums with their bias, as whole numbers, and a bound on them."""
    centre = minus_zero_point(product.weights, torch.int32) if centres_weights else Tensor.int
    arrange, compute, compute_exactly = product.arrange, product.compute, product.compute_exactly
    row_norm = _max_row_norm(op, product, centre)
    largest = _max_magnitude(product.x) * row_norm
    if product.bias:
        largest += float(abs(product.bias.array().astype(np.float64)).max(initial=0)) if product.bias.known else 2**31
    limit = _MAX_EXACT_DEPTHWISE if product.layer is LayerKind.DEPTHWISE else _MAX_EXACT_FLOAT32
    digit_bits = int(limit // max(row_norm, 1)).bit_length() - 1
    in_floats = compute_exactly and digit_bits * _MAX_DIGITS >= _max_magnitude(product.x).bit_length()
    dtype = torch.float32 if in_floats else torch.float64
    weights = op.prepare(lambda codes: arrange(centre(codes).to(dtype)), product.weights, key=dtype)
    if compute_exactly and in_floats and largest > limit:
        return op.apply(_by_digits(product.x, compute_exactly, digit_bits), product.x, weights, product.bias), largest
    bias = product.bias and op.prepare(lambda codes: codes.to(dtype).reshape(-1), product.bias, key=dtype)
    centre_input = minus_zero_point(product.x, dtype)

    def sums(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        if compute_exactly:
            return compute_exactly(centre_input(x), weights, bias)
        # In float64, whatever a transform rounds away is far less than a half.
        return compute(centre_input(x), weights, bias).round()

    return op.apply(sums, product.x, weights, bias), largest


def _by_digits(operand: Operand, compute_exactly: Compute, bits: int) -> Compute:
    """Exact sums from one float32 product for each group of `bits` input bits.

    This avoids float64, which most cards run at 1/64 of the speed.
    """
    centre = minus_zero_point(operand, torch.int32)
    *lower, top = range(0, _max_magnitude(operand).bit_length(), bits)

    def sums(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        centred = centre(x)
        total = compute_exactly((centred >> top).float(), weights, None).long()
        for shift in reversed(lower):
            digit = (centred >> shift) & (1 << bits) - 1
            total = torch.add(compute_exactly(digit.float(), weights, None).long(), total, alpha=1 << bits)
        return total if bias is None else total + bias.reshape(-1)

    return sums


def _scales(op: Op, product: Product) -> Array:
    """For each channel, the factor from the sums to the output's scale."""
    quantization = product.weights.spec.quantization
    assert quantization
    return scale_of(product.x.spec) * quantization.scale.astype(np.float64) / scale_of(op.output)


def _in_floats(op: Op, product: Product, centres_weights: bool) -> Value:
    """The layer computed in floats, with the scales folded into its weights and the zero point into its bias."""
    centre = minus_zero_point(product.weights, torch.float32) if centres_weights else Tensor.float
    centre_input = minus_zero_point(product.x, torch.float32)
    arrange, compute, axis = product.arrange, product.compute, product.channel_axis
    zero, limits, torch_dtype = zero_point_of(op.output), output_range(op), op.torch_dtype
    scales = torch.from_numpy(_scales(op, product)).float().expand(product.weights.shape[axis])

    def folded_weights(codes: Tensor) -> Tensor:
        return arrange((centre(codes).movedim(axis, -1) * scales).movedim(-1, axis).contiguous())

    def folded_bias(codes: Tensor | None) -> Tensor:
        return (0 if codes is None else codes.reshape(-1)) * scales + zero

    def layer(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return functional.hardtanh_(compute(centre_input(x), weights, bias), *limits).round_().to(torch_dtype)

    weights, bias = op.prepare(folded_weights, product.weights), op.prepare(folded_bias, product.bias)
    return op.apply(layer, product.x, weights, bias)


def _may_use_floats(op: Op, product: Product) -> bool:
    """Whether to compute the layer in floats, which is not bit-exact.

    Our own kernels are preferred where they apply, as they are both faster and exact.
    """
    if op.precision is Precision.EXACT or (op.recorder.has_kernels and product.x.dtype in BYTES):
        return False
    return all(part.known for part in (product.weights, product.bias) if part)


def _checked_product(op: Op) -> Product:
    require(op[1].spec.quantization, f"its {op[1].dtype} weights have no scale")
    require(op.output.dtype in NARROW, f"no lowering gives {op.output.dtype}")
    require(scale_of(op[input_position(op.node.op)].spec) > 0 and scale_of(op.output) > 0, "a scale is not above 0")
    return PRODUCTS[op.node.op](op)


@lowers("CONV_2D", "DEPTHWISE_CONV_2D", on=NARROW, quantized=True)
@lowers("TRANSPOSE_CONV", on=NARROW, by=2, quantized=True)
def convolution(op: Op) -> Value:
    product = _checked_product(op)
    centres_weights = product.x.dtype is DType.UINT8
    if _may_use_floats(op, product):
        return _in_floats(op, product, centres_weights)
    return _in_fixed_point(op, product, centres_weights)


def _offer_kernel(op: Op, product: Product, result: Value, centres_weights: bool, in_doubles: bool = False) -> Value:
    zero = zero_point_of(product.weights.spec) * centres_weights
    return op.offer(result, lambda: integer_layer(op, product, result.shape, zero, _scales(op, product), in_doubles))


def _in_fixed_point(op: Op, product: Product, centres_weights: bool) -> Value:
    sums, largest = _accumulate(op, product, centres_weights)
    bias = product.bias
    wide_bias = bias.dtype is DType.INT64 if bias else op.options.get("quantized_bias_type") != _INT32_CODE
    if product.x.dtype is DType.INT16 and (wide_bias or op.node.op == "DEPTHWISE_CONV_2D"):
        return _rescale_64(op, sums, _scales(op, product))
    return _offer_kernel(op, product, _rescale_32(op, sums, _scales(op, product), largest), centres_weights)


@lowers("FULLY_CONNECTED", on=NARROW, quantized=True)
def fully_connected(op: Op) -> Value:
    product = _checked_product(op)
    scales = _scales(op, product)
    centres_weights = len(scales) == 1
    if _may_use_floats(op, product):
        return _in_floats(op, product, centres_weights)
    if product.weights.spec.sparsity or product.weights.dtype is DType.INT16:
        return _in_fixed_point(op, product, centres_weights)
    sums, largest = _accumulate(op, product, centres_weights)
    result = _rescale_in_doubles(op, sums, scales)
    return _offer_kernel(op, product, result, centres_weights, in_doubles=True) if largest < 2**31 else result


@lowers("BATCH_MATMUL", on=NARROW, quantized=True)
def batch_matmul(op: Op) -> Value:
    if op.output.dtype is DType.INT32:
        product = PRODUCTS[op.node.op](op)
        return op.apply(lambda x, y: product.compute(x.double(), y.double(), None).long().int(), op[0], op[1])
    require(
        not op[1].spec.quantization or len(op[1].spec.quantization.scale) == 1,
        "its weights have a scale for each channel, for which LiteRT's reference kernel answers with zeros",
    )
    return _in_fixed_point(op, _checked_product(op), centres_weights=True)


def _rescale_32(op: Op, sums: Value, real: Array, largest: float) -> Value:
    """The output's codes for whole-numbered `sums`, none beyond `largest`, times `real`.

    As in LiteRT, that is a rounding high multiply and then a rounding shift.
    """
    finish = to_codes(op)
    multiplier, shift = fixed_point.quantize_multiplier(real)
    if shift.max() > 0 or largest >= 2**31:
        wrapped = op.apply(lambda x: fixed_point.wrap(x.long()), sums)
        factors = op.constant(multiplier), op.constant(shift)
        return op.apply(lambda *args: finish(fixed_point.multiply(*args)), wrapped, *factors)
    return _rescale_in_one_shift(op, sums, multiplier, -shift)


def _rescale_in_one_shift(op: Op, sums: Value, multiplier: Array, right: Array) -> Value:
    """`_rescale_32` with its two roundings merged into one shift, which is possible as both are floors.

    The second rounds ties away from zero, which takes 1 from a negative high product. Where a negative sum has a high
    product of 0, taking 1 changes nothing, and neither does it where the output's range ends at its zero point.
    """
    (lowest, highest), zero, torch_dtype = output_range(op), zero_point_of(op.output), op.torch_dtype
    # The zero point is added to the rounding nudge, if that leaves the sum within 63 bits.
    folded_zero = zero if abs(zero) << 31 + int(right.max()) < 1 << 60 else 0
    nudge = (1 << 30) + np.where(right > 0, 1 << 30 + right, 0) + (folded_zero << 31 + right)
    negative_nudge = None if lowest >= zero else op.constant(nudge - np.where(right > 0, 1 << 31, 0))

    def merged(sums: Tensor, multiplier: Tensor, nudge: Tensor, negative_nudge: Tensor | None, count: Tensor) -> Tensor:
        start = nudge if negative_nudge is None else torch.where(sums < 0, negative_nudge, nudge)
        scaled = torch.addcmul(start, sums.long(), multiplier) >> count
        return (scaled if folded_zero == zero else scaled + zero).clamp(lowest, highest).to(torch_dtype)

    return op.apply(merged, sums, op.constant(multiplier), op.constant(nudge), negative_nudge, op.constant(31 + right))


def _rescale_64(op: Op, sums: Value, real: Array) -> Value:
    """The output's codes for 64-bit `sums` times `real`, with a 15-bit multiplier and one rounding."""
    finish = to_codes(op)
    multiplier, count = fixed_point.narrow_multiplier(*fixed_point.quantize_multiplier(real))

    def rescale(sums: Tensor, multiplier: Tensor, half: Tensor, count: Tensor) -> Tensor:
        return finish(fixed_point.wrap((sums.long() * multiplier + half) >> count))

    return op.apply(rescale, sums, *map(op.constant, (multiplier, 1 << np.maximum(count - 1, 0), count)))


def _rescale_in_doubles(op: Op, sums: Value, real: Array) -> Value:
    """The output's codes for `sums` times `real` in float64, as the reference FULLY_CONNECTED computes them."""
    finish = to_codes(op)
    return op.apply(lambda sums, real: finish(round_half_away(sums.double() * real)), sums, op.constant(real))
