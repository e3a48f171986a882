"""How far two answers may lie apart and still agree. Under `exact`, integers must be equal whatever stands here."""

from dataclasses import dataclass

from litesplit.engine.options import Precision


@dataclass(frozen=True, slots=True)
class Tolerance:
    # The largest difference over the largest value, where a CUDA graph replays torch's own kernels.
    replayed: float
    # The same for compiled code and our own kernels, which reorder sums and keep more bits between operators.
    recompiled: float
    # The relative error of a plan against LiteRT at the same precision, for `auto` and the benchmarks.
    litert: float
    # The relative error of a tensor against the reference kernels, which differ from XNNPACK by up to 4e-4.
    reference: float


TOLERANCES = {
    Precision.EXACT: Tolerance(replayed=1e-5, recompiled=1e-4, litert=1e-4, reference=1e-3),
    Precision.FAST: Tolerance(replayed=2e-3, recompiled=2e-2, litert=5e-3, reference=1e-2),
    Precision.FP16: Tolerance(replayed=5e-3, recompiled=5e-2, litert=5e-2, reference=1e-2),
}
# The relative error of a quantised model where rounding is free: a code that lands on the next level moves all that
# is computed from it, and LiteRT's dynamic-range kernels round their inputs to 8 bits where torch does not.
QUANTIZED_TOLERANCE = 5e-2
# How far that may widen for a deep integer model, on which LiteRT's own two kernel sets differ by up to 0.5.
INTEGER_SPREAD = 0.75
# Two backends that differ by more than this, and by more than they may, give answers of which one is wrong.
GROSS_ERROR = 0.1
# The share of indices and comparisons that a near tie may then flip.
FLIPPED_SHARE = 0.02
