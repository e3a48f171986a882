"""Float operators, spelt out in others that the delegate takes."""

from functools import partial, reduce

from litesplit.engine.mobile.fix.editing.site import Site, require
from litesplit.engine.mobile.fix.rewrites.rank import BROADCASTING
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites

_RANGES = {"RELU_0_TO_1": (0.0, 1.0), "RELU_N1_TO_1": (-1.0, 1.0)}


def _float(site: Site) -> int:
    require(site.is_float(site[0]))
    return site[0]


@rewrites(*_RANGES)
def clamp_as_extremes(site: Site) -> int:
    """A clamp is a MAXIMUM and a MINIMUM."""
    lowest, highest = _RANGES[site.node.op]
    return site.apply("MINIMUM", site.apply("MAXIMUM", _float(site), lowest), highest)


@rewrites("L2_NORMALIZATION")
def spell_out_l2_normalization(site: Site) -> int:
    """The tensor is divided by its norm, which is at least 1e-6 as in LiteRT."""
    x = _float(site)
    norm = site.apply("SQRT", site.reduce("SUM", site.apply("SQUARE", x), site.axis(x, -1)))
    return site.apply("DIV", x, site.apply("MAXIMUM", norm, 1e-6))


@rewrites("LOG_SOFTMAX")
def spell_out_log_softmax(site: Site) -> int:
    """The maximum and the logarithm of the summed exponentials are subtracted."""
    axis = site.axis(_float(site), -1)
    shifted = site.apply("SUB", site[0], site.reduce("REDUCE_MAX", site[0], axis))
    return site.apply("SUB", shifted, site.apply("LOG", site.reduce("SUM", site.apply("EXP", shifted), axis)))


@rewrites("SOFTMAX")
def softmax_without_beta(site: Site) -> int:
    """The input is multiplied by beta beforehand."""
    require(site.options["beta"] != 1)
    return site.again(site.apply("MUL", _float(site), float(site.options["beta"])), beta=1.0)


@rewrites("ADD_N")
def sum_in_pairs(site: Site) -> int:
    """The terms are added two at a time."""
    _float(site)
    return reduce(partial(site.apply, "ADD"), site.node.present_inputs)


@rewrites("CEIL")
def ceil_as_floor(site: Site) -> int:
    """Rounding up is rounding the negative down."""
    return site.apply("NEG", site.apply("FLOOR", site.apply("NEG", _float(site))))


@rewrites("ARG_MIN")
def arg_min_as_arg_max(site: Site) -> int:
    """The least value is where the negative is greatest."""
    options = {"shape": site.shape(site.result), "like": site.result, "output_type": site.options["output_type"]}
    return site.emit("ARG_MAX", site.apply("NEG", _float(site)), site[1], **options)


@rewrites("PRELU", cost=Cost.MANY_NODES)
def spell_out_prelu(site: Site) -> int:
    """The positive part is added to the negative part times the slopes."""
    negative = site.apply("MUL", site.apply("MINIMUM", _float(site), 0.0), site[1])
    return site.apply("ADD", site.apply("RELU", site[0]), negative)


@rewrites("L2_POOL_2D")
def spell_out_l2_pool(site: Site) -> int:
    """It is the root of the average of the squares."""
    require(not site.options["fused_activation_function"])
    squares = site.apply("SQUARE", _float(site))
    return site.apply("SQRT", site.emit("AVERAGE_POOL_2D", squares, shape=site.shape(site.result), **site.options))


@rewrites(*BROADCASTING)
def copy_repeated_operand(site: Site) -> int:
    """A tensor that is both operands is copied for one of them."""
    require(len(site.node.inputs) == 2 and site[0] == site[1])
    return site.again(site[0], site.copy(site[0]))
