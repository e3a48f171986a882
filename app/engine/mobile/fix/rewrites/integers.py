"""Computing in int32 what a converter left in int64, which no GPU delegate holds."""

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Declined, Site, require, resized
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.schema import TENSOR_TYPES

_FIT_INT32 = (DType.INT32, DType.INT16, DType.INT8, DType.UINT8, DType.BOOL)
_ON_INT64 = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "CONCATENATION", "PACK", "TILE"),
    *("BROADCAST_TO", "GATHER", "GATHER_ND", "PAD", "PADV2", "MIRROR_PAD", "SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM"),
    *("ADD", "SUB", "MUL", "FLOOR_DIV", "FLOOR_MOD", "NEG", "SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN", *COMPARISONS),
    *("ARG_MAX", "ARG_MIN", "CAST", "DYNAMIC_UPDATE_SLICE", "ONE_HOT"),
)


def narrowed(site: Site, x: int) -> int:
    """An integer tensor as int32. An int64 one must be a constant, or have been widened from a narrower type."""
    if site.dtype(x) is DType.INT32:
        return x
    if site.as_constant(x):
        return site.integers(site.array(x))
    source = site.source(x, "CAST") if site.dtype(x) is DType.INT64 else x
    if source is None or site.dtype(source) not in _FIT_INT32:
        raise Declined
    return site.cast(source, DType.INT32)


@rewrites(*_ON_INT64, cost=Cost.RESHAPES)
def narrow_to_int32(site: Site) -> int:
    """int64 constants, and values that were widened from int32, are computed with as int32."""
    gives_int64 = site.dtype(site.result) is DType.INT64
    inputs = tuple(narrowed(site, x) if site.dtype(x) is DType.INT64 else x for x in site.node.present_inputs)
    require(inputs != site.node.inputs or (gives_int64 and site.node.op.startswith("ARG_")))
    if site.node.op == "CAST":
        return site.cast(inputs[0], site.dtype(site.result))
    if not gives_int64:
        return site.again(*inputs)
    options = {"output_type": TENSOR_TYPES.index(DType.INT32)} if "output_type" in site.options else {}
    return site.cast(site.again(*inputs, dtype=DType.INT32, **options), DType.INT64)  # type: ignore[arg-type]


@rewrites("ARG_MAX", "ARG_MIN", cost=Cost.MANY_NODES)
def position_of_extreme_integer(site: Site) -> int:
    """It is the lowest position at which the value equals the extreme, all in int32."""
    require(site.dtype(site[0]) in (DType.INT32, DType.INT64))
    x, axis = site.around(narrowed(site, site[0]), site.axis(site[0], site.ints(site[1])[0]))
    length = site.shape(x)[axis]
    is_extreme = site.apply("EQUAL", x, site.reduce(site.node.op.replace("ARG", "REDUCE"), x, axis))
    from_end = site.integers(np.arange(-length, 0).reshape(resized((1,) * 4, axis, length)))
    first = site.reduce("REDUCE_MIN", site.apply("MUL", site.cast(is_extreme, DType.INT32), from_end), axis)
    return site.cast(site.apply("ADD", first, site.integers(length)), site.dtype(site.result))


@rewrites("CUMSUM", cost=Cost.MANY_NODES)
def running_sum_by_doubling(site: Site) -> int:
    """The tensor is added to itself shifted by 1, 2, 4 and so on, which keeps integers exact."""
    require(site.dtype(site[0]) in (DType.INT32, DType.FLOAT32))
    x, axis = site.around(site[0], site.axis(site[0], site.ints(site[1])[0]))
    shape = site.shape(x)
    backwards = site.options["reverse"]

    def shifted(x: int, by: int) -> int:
        kept = site.slice(x, axis, by * backwards, shape[axis] - by * (not backwards))
        amounts = [[by * (not backwards), by * backwards] if each == axis else [0, 0] for each in range(len(shape))]
        return site.emit("PAD", kept, site.integers(amounts), shape=shape)

    require(shape[axis] > 1)
    x = shifted(x, 1) if site.options["exclusive"] else x
    for power in range((shape[axis] - 1).bit_length()):
        x = site.apply("ADD", x, shifted(x, 1 << power))
    return x
