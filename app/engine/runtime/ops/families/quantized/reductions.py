"""Integer sums, means, products and normalisations."""

from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.runtime.kernels.vectors import MAX_SOFTMAX_CLASSES, MAX_SUMMED, Reduce, Softmax
from litesplit.engine.runtime.ops.context import KernelOption, Op, Value, require
from litesplit.engine.runtime.ops.families.reductions import Reduction
from litesplit.engine.runtime.ops.offers.integers import MAX_LEFT_SHIFT
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines import fixed_point
from litesplit.engine.runtime.ops.routines.guards import take, widened_for_min_max
from litesplit.engine.runtime.ops.routines.quantization import are_bytes, scale_of, zero_point_of
from litesplit.engine.runtime.ops.routines.requantization import minus_zero_point, output_range, rescaler, to_codes
from litesplit.engine.runtime.ops.torch_dtypes import BYTES, NARROW, bounds
from litesplit.engine.tflite.dtypes import Array, DType

# Integer bits of a softmax's scaled differences, and of the sum of their exponentials.
_DIFFERENCE_BITS, _SUM_BITS = 5, 12


@lowers("MEAN", "SUM", on=NARROW, quantized=True)
def mean_or_sum(op: Op) -> Value:
    finish, zero = to_codes(op), zero_point_of(op[0].spec)
    multiplier, shift = fixed_point.scalar_multiplier(scale_of(op[0].spec) / scale_of(op.output))
    reduction = Reduction.of(op)
    if op.node.op == "MEAN" and reduction.count:
        extra = min(reduction.count.bit_length() - 1, 32, 31 + shift)
        multiplier, shift = (multiplier << extra) // reduction.count, shift - extra

    def reduce(x: Tensor) -> Tensor:
        sums = reduction.by(torch.sum, x).long() - zero * reduction.count
        return finish(fixed_point.multiply(sums, multiplier, shift))

    def describe() -> KernelOption | None:
        shape = op[0].shape
        are_adjacent = reduction.axes and prod(shape[reduction.axes[0] : reduction.axes[-1] + 1]) == reduction.count
        fits = reduction.count <= MAX_SUMMED and multiplier >= 0 and shift <= MAX_LEFT_SHIFT
        if not (are_adjacent and fits and are_bytes(op[0].spec, op.output)):
            return None
        outer, inner = prod(shape[: reduction.axes[0]]), prod(shape[reduction.axes[-1] + 1 :])
        spec = Reduce(
            positions=outer,
            channels=inner,
            count=reduction.count,
            offset=-zero * reduction.count,
            multiplier=(multiplier, shift),
            zero=zero_point_of(op.output),
            limits=output_range(op),
        )
        return KernelOption(spec, [op[0]])

    return op.offer(op.apply(reduce, op[0]), describe)


@lowers("REDUCE_PROD", on=NARROW, quantized=True)
def product(op: Op) -> Value:
    """REDUCE_PROD. Each factor is scaled as it is multiplied in, so the order matters."""
    centre, finish = minus_zero_point(op[0]), to_codes(op)
    scales = scale_of(op[0].spec), scale_of(op.output)
    reduction = Reduction.of(op)
    op.check(reduction.count, "a product of no quantised values has no scale")
    each = fixed_point.quantize_multiplier(scales[0] / scales[1] ** (1 / reduction.count))
    multiplier, count = map(int, fixed_point.narrow_multiplier(*each))

    def scaled(x: Tensor) -> Tensor:
        return fixed_point.wrap((x * multiplier + (1 << count - 1)) >> count)

    def reduce(x: Tensor) -> Tensor:
        result, *factors = reduction.rows(centre(x)).unbind(-1)
        for factor in factors:
            result = scaled(result * factor)
        return finish(scaled(result))

    return op.apply(reduce, op[0])


@lowers("L2_NORMALIZATION", on=BYTES, quantized=True)
def l2_normalize(op: Op) -> Value:
    centre = minus_zero_point(op[0])
    torch_dtype, (lowest, highest) = op.torch_dtype, bounds(op.output.dtype)

    def normalize(x: Tensor) -> Tensor:
        values = centre(x)
        multiplier, shift = fixed_point.inverse_sqrt(values.square().sum(-1, keepdim=True))
        if lowest:
            return fixed_point.multiply(values, multiplier, shift + 7).clamp(lowest, highest).to(torch_dtype)
        return (fixed_point.multiply(values << 7, multiplier, shift) + 128).clamp(lowest, highest).to(torch_dtype)

    return op.apply(normalize, op[0])


def _differences(op: Op, beta: float) -> tuple[int, int, int]:
    """The multiplier and shift that scale a distance below the row's maximum, and the furthest distance that counts."""
    real = min(beta * scale_of(op[0].spec) * 2 ** (31 - _DIFFERENCE_BITS), 2.0**31 - 1)
    require(real > 1, f"beta {beta} is too small for the input's scale")
    multiplier, shift = fixed_point.scalar_multiplier(real)
    return multiplier, shift, ((1 << _DIFFERENCE_BITS) - 1 << 31 - _DIFFERENCE_BITS) >> shift


def _exponentials(op: Op, multiplier: int, shift: int, radius: int) -> Value:
    def table() -> Tensor:
        distances = torch.arange(256)
        scaled = fixed_point.multiply(-distances.clamp(max=radius), multiplier, shift)
        return torch.where(distances <= radius, fixed_point.exp_of_negative(scaled, _DIFFERENCE_BITS), 0)

    return op.prepare(table)


def _below_maximum(x: Tensor) -> Tensor:
    wide = widened_for_min_max(x)
    return wide.amax(-1, keepdim=True).long() - wide


def _total(exponentials: Tensor) -> Tensor:
    return fixed_point.shift_right(exponentials, _SUM_BITS).sum(-1, keepdim=True)


@lowers("SOFTMAX", on=BYTES, quantized=True)
def softmax_8(op: Op) -> Value:
    require(op.output.dtype in NARROW, f"no lowering gives {op.output.dtype}")
    torch_dtype, bits, (lowest, highest) = op.torch_dtype, op.output.dtype.bits, bounds(op.output.dtype)

    def softmax(x: Tensor, table: Tensor) -> Tensor:
        exponentials = take(table, 0, _below_maximum(x))
        inverse, excess = fixed_point.reciprocal(_total(exponentials), _SUM_BITS)
        probabilities = fixed_point.shift_right(fixed_point.high_mul(exponentials, inverse), excess + 31 - bits)
        return (probabilities + lowest).clamp(lowest, highest).to(torch_dtype)

    table = _exponentials(op, *_differences(op, op.options["beta"]))
    *others, classes = op[0].shape or (1,)
    offer = KernelOption(Softmax(prod(others), classes, bits, limits=(lowest, highest)), [op[0], table])
    return op.offer(op.apply(softmax, op[0], table), lambda: offer if classes <= MAX_SOFTMAX_CLASSES else None)


@lowers("LOG_SOFTMAX", on=BYTES, quantized=True)
def log_softmax(op: Op) -> Value:
    torch_dtype = op.torch_dtype
    lowest, highest = bounds(op.output.dtype)
    multiplier, shift, radius = _differences(op, 1)
    unscale = rescaler((1 << 31 - shift) / multiplier)

    def logarithms(x: Tensor, table: Tensor) -> Tensor:
        distances = _below_maximum(x)
        log_sum = fixed_point.logarithm(_total(take(table, 0, distances)), _SUM_BITS, _DIFFERENCE_BITS)
        is_within_radius = -distances > unscale(log_sum - (1 << 31)).clamp(min=-radius - 1)
        values = fixed_point.shift_right(fixed_point.multiply(-distances, multiplier, shift) - log_sum, 22)
        return torch.where(is_within_radius, values + highest, lowest).clamp(lowest, highest).to(torch_dtype)

    return op.apply(logarithms, op[0], _exponentials(op, multiplier, shift, radius))


def _interpolated_table(function: Callable[[Array], Array], start: float, stop: float) -> Tensor:
    """The function's value for every int16, as LiteRT computes it.

    It interpolates between 513 samples, each biased to halve its segment's error.
    """

    def rounded(x: Array) -> Array:
        return np.asarray(np.trunc(x + np.copysign(0.5, x)))

    step, gain = (stop - start) / 512, 65536 / (2 / 65535 * 65535)
    points = start + np.arange(513) * step
    exact = function(points) * gain
    samples = rounded(exact)
    errors = rounded((exact[1:] + samples[:-1]) / 2) - rounded(function(points[:-1] + step / 2) * gain)
    samples[:-1] -= rounded(errors / 2)
    knots = samples.clip(-32768, 32767).astype(np.int64)
    return torch.from_numpy(knots[:-1, None] + (np.diff(knots)[:, None] * np.arange(128) + 64 >> 7)).flatten()


@lowers("SOFTMAX", on={DType.INT16}, quantized=True)
def softmax_16(op: Op) -> Value:
    rescale = rescaler(scale_of(op[0].spec) * op.options["beta"] / (10 / 65535))

    def softmax(x: Tensor, exp: Tensor, inverse: Tensor) -> Tensor:
        exponentials = take(exp, 0, (rescale(-_below_maximum(x)) + 65535).clamp(0, 65535))
        total = exponentials.sum(-1, keepdim=True)
        length = fixed_point.bit_length(total)
        mantissa = ((total << 31 - length) + (1 << 13)) >> 14
        products = exponentials * take(inverse, 0, (mantissa - 65536).clamp(0, 65535))
        return fixed_point.shift_right(products, length - 1).clamp(0, 32767).short()

    exp = op.prepare(lambda: _interpolated_table(np.exp, -10, 0))
    inverse = op.prepare(lambda: _interpolated_table(lambda x: 1 / (1 + x), 0, 1))
    return op.apply(softmax, op[0], exp, inverse)
