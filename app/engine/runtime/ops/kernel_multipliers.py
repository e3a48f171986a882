"""The multipliers with which our own kernels turn int32 sums into a layer's codes."""

from dataclasses import replace

import numpy as np

from litesplit.engine.runtime.kernels.spec import Requantization
from litesplit.engine.runtime.ops import fixed_point
from litesplit.engine.runtime.ops.context import Op, Value
from litesplit.engine.runtime.ops.offers import MAX_LEFT_SHIFT
from litesplit.engine.runtime.ops.quantization import zero_point_of
from litesplit.engine.runtime.ops.requantization import output_range
from litesplit.engine.tflite.dtypes import Array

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
