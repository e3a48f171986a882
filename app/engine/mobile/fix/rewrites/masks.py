"""Boolean tensors as floats of 0 and 1, where a delegate takes an operator only on floats."""

from litesplit.engine.mobile.fix.editing.site import Site, require
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.tflite.dtypes import DType

_MOVING = ("TILE", "GATHER", "PAD", "PADV2", "SLICE", "STRIDED_SLICE", "TRANSPOSE", "RESHAPE", "CONCATENATION")
_ON_FLOATS = {"LOGICAL_AND": "MUL", "LOGICAL_OR": "MAXIMUM", "REDUCE_ANY": "REDUCE_MAX", "REDUCE_ALL": "REDUCE_MIN"}


def _as_float(site: Site, mask: int) -> int:
    if site.as_constant(mask):
        return site.constant(site.array(mask))
    source = site.source(mask, "CAST")
    # Only this module casts floats that are known to be 0 or 1.
    if source is not None and source in site.draft.masks:
        return source
    return site.cast(mask, DType.FLOAT32)


def _as_mask(site: Site, x: int) -> int:
    site.draft.masks.add(x)
    return site.cast(x, DType.BOOL)


@rewrites(*_MOVING)
def move_mask_as_floats(site: Site) -> int:
    """The mask is moved as floats of 0 and 1."""
    require(site.dtype(site[0]) is DType.BOOL)
    inputs = (_as_float(site, x) if site.dtype(x) is DType.BOOL else x for x in site.node.present_inputs)
    return _as_mask(site, site.again(*inputs, dtype=DType.FLOAT32))


@rewrites(*_ON_FLOATS, "LOGICAL_NOT", cost=Cost.MANY_NODES)
def logic_in_floats(site: Site) -> int:
    """Logic is arithmetic on floats of 0 and 1."""
    x = _as_float(site, site[0])
    op = site.node.op
    if op == "LOGICAL_NOT":
        return _as_mask(site, site.apply("ADD", site.apply("NEG", x), 1.0))
    if op.startswith("LOGICAL"):
        return _as_mask(site, site.apply(_ON_FLOATS[op], x, _as_float(site, site[1])))
    return _as_mask(site, site.emit(_ON_FLOATS[op], x, site[1], shape=site.shape(site.result), **site.options))


@rewrites("CAST")
def cast_through_float(site: Site) -> int:
    """A mask is cast to or from int32 by way of float32, which keeps zero apart from any other value."""
    require({site.dtype(site[0]), site.dtype(site.result)} == {DType.BOOL, DType.INT32})
    return site.cast(site.cast(site[0], DType.FLOAT32), site.dtype(site.result))


@rewrites("SELECT", cost=Cost.RESHAPES)
def select_with_broadcasting(site: Site) -> int:
    """SELECT_V2 takes the same operands at any rank, once a condition for whole rows has an axis for each."""
    rank = site.rank(site.result)
    condition = site.reshape(site[0], site.shape(site[0]) + (1,) * (rank - site.rank(site[0])))
    return site.apply("SELECT_V2", condition, site[1], site[2])
