"""Masks and epsilons that fp16 cannot hold, as bounds that it can."""

from math import log

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require
from litesplit.engine.mobile.fix.rewrites.norms import scalar_operand
from litesplit.engine.mobile.fix.rewrites.registry import rewrites
from litesplit.engine.mobile.ranges.hazards import FP16_LOST, SOFTMAXES
from litesplit.engine.mobile.ranges.measuring import FP16_MIN, NEAR_FP16_MAX

# The sum of two masks still fits.
_MASK = 30_000.0


@rewrites("MUL", "ADD", "SUB", "SELECT", "SELECT_V2", "PADV2", for_fp16=True)
def clamp_mask_constant(site: Site) -> int:
    """A mask's constant is 30,000, where fp16 would make it infinite, and 0 times that NaN."""
    stored = {x: site.array(x) for x in site.node.present_inputs if site.is_float(x) and site.stored(x) is not None}
    huge = {x: values for x, values in stored.items() if (np.abs(values) > NEAR_FP16_MAX).any()}
    require(huge)
    clamped = {x: site.constant(values.clip(-_MASK, _MASK)) for x, values in huge.items()}
    return site.again(*(clamped.get(x, x) for x in site.node.inputs))


@rewrites(*SOFTMAXES, only_if_wrong=True, for_fp16=True)
def floor_masked_scores(site: Site) -> int:
    """Masked scores are raised to one finite floor, since a row that starts with infinities comes out as NaN."""
    require(site.is_float(site[0]) and site.source(site[0], "MAXIMUM") is None)
    return site.again(site.apply("MAXIMUM", site[0], -_MASK / 2))


def _epsilon(site: Site, x: int) -> float:
    """The number, too small for fp16, that keeps `x` from 0."""
    node = site.draft.writers.get(site.unreshaped(x))
    if not node or node.op not in ("ADD", "MAXIMUM") or not (operands := scalar_operand(site, node)):
        raise Declined
    require(0 < operands[1] < FP16_LOST)
    return operands[1]


@rewrites("LOG", for_fp16=True)
def floor_logarithm(site: Site) -> int:
    """A logarithm is kept at or above that of its epsilon, which fp16 rounds to 0."""
    return site.apply("MAXIMUM", site.again(site[0]), log(_epsilon(site, site[0])))


@rewrites("DIV", "RSQRT", for_fp16=True)
def floor_divisor(site: Site) -> int:
    """A divisor whose epsilon fp16 rounds to 0 is kept at or above 0.00006, the least normal number there."""
    if site.node.op == "RSQRT":
        return site.apply("MINIMUM", site.again(site[0]), min(_epsilon(site, site[0]) ** -0.5, 1 / FP16_MIN))
    squares = site.source(site.unreshaped(site[1]), "SQRT")
    _epsilon(site, site[1] if squares is None else squares)
    return site.again(site[0], site.apply("MAXIMUM", site[1], FP16_MIN))
