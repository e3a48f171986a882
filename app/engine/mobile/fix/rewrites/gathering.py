"""Looking values up along one axis, with a vector of int32 indices. An index is never computed in floats."""

from math import prod

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Site, require, resized
from litesplit.engine.mobile.fix.rewrites.integers import narrowed
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.mobile.fix.rewrites.slicing import take
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.dtypes import DType


def _gather(site: Site, x: int, axis: int, indices: int) -> int:
    count = prod(site.shape(indices))
    if site.stored(x) is None:
        x, axis = site.around(x, axis)
    shape = resized(site.shape(x), axis, count)
    return site.emit("GATHER", x, site.reshape(narrowed(site, indices), (count,)), shape=shape, axis=axis)


def _rows(site: Site, x: int, axes: int) -> int:
    """`x` as a matrix, whose rows are numbered by its first `axes` axes."""
    return site.reshape(x, (prod(site.shape(x)[:axes]), prod(site.shape(x)[axes:])))


@rewrites("GATHER", cost=Cost.RESHAPES)
def gather_as_slice(site: Site) -> int:
    """The indices are constant and evenly spaced, so this is a slice."""
    require(not site.options["batch_dims"])
    axis, positions = site.axis(site[0], site.options["axis"]), site.ints(site[1])
    require(positions and 0 <= positions[0] <= positions[-1] < site.shape(site[0])[axis])
    picked = range(positions[0], positions[-1] + 1, max(positions[1] - positions[0], 1) if positions[1:] else 1)
    require(list(picked) == positions)
    return take(site, site[0], [picked if i == axis else range(n) for i, n in enumerate(site.shape(site[0]))])


@rewrites("GATHER", cost=Cost.RESHAPES)
def flat_gather(site: Site) -> int:
    """The indices are flattened to a vector of int32, and the axes around the gathered one are merged."""
    require(not site.options["batch_dims"])
    is_vector = site.rank(site[1]) == 1 and site.dtype(site[1]) is DType.INT32
    require(not is_vector or (site.stored(site[0]) is None and site.rank(site[0]) != MAX_RANK))
    return _gather(site, site[0], site.axis(site[0], site.options["axis"]), site[1])


@rewrites("GATHER")
def gather_across_batches(site: Site) -> int:
    """Each batch's indices are moved on to its rows, so that one GATHER serves all."""
    shape, axis = site.shape(site[0]), site.axis(site[0], site.options["axis"])
    batch_dims = site.options["batch_dims"]
    require(batch_dims and axis == (batch_dims if batch_dims > 0 else batch_dims + site.rank(site[1])))
    indices = _rows(site, narrowed(site, site[1]), axis)
    batches = prod(shape[:axis])
    if batches > 1:
        indices = site.apply("ADD", indices, site.integers(np.arange(batches)[:, None] * shape[axis]))
    return _gather(site, _rows(site, site[0], axis + 1), 0, indices)


@rewrites("GATHER_ND")
def gather_nd_as_gather(site: Site) -> int:
    """The indexed axes are merged, and each tuple of indices becomes one int32 position."""
    *counts, depth = site.shape(site[1])
    sizes = site.shape(site[0])[:depth]
    strides = [prod(sizes[axis + 1 :]) for axis in range(depth)]
    if site.as_constant(site[1]):
        tuples = site.array(site[1]).reshape(-1, depth)
        require(((tuples >= 0) & (tuples < sizes)).all())
        return _gather(site, _rows(site, site[0], depth), 0, site.integers(tuples @ strides))
    indices = site.reshape(narrowed(site, site[1]), (1, 1, prod(counts), depth))
    positions = site.slice(indices, 3, depth - 1, depth)
    for axis in (axis for axis in range(depth - 1) if sizes[axis] > 1):
        offsets = site.apply("MUL", site.slice(indices, 3, axis, axis + 1), site.integers(strides[axis]))
        positions = site.apply("ADD", positions, offsets)
    return _gather(site, _rows(site, site[0], depth), 0, positions)


@rewrites("GATHER")
def gather_as_embedding_lookup(site: Site) -> int:
    """Rows of a stored table are looked up by EMBEDDING_LOOKUP."""
    require(site.stored(site[0]) is not None and site.is_float(site[0]) and not site.options["batch_dims"])
    require(site.axis(site[0], site.options["axis"]) == 0)
    table = _rows(site, site[0], 1)
    count = prod(site.shape(site[1]))
    indices = site.reshape(narrowed(site, site[1]), (count,))
    return site.emit("EMBEDDING_LOOKUP", indices, table, shape=(count, site.shape(table)[1]), like=table)


@rewrites("EMBEDDING_LOOKUP", cost=Cost.RESHAPES)
def flat_embedding_table(site: Site) -> int:
    """Each entry of the table is one row."""
    require(site.rank(site[1]) != 2)
    table = _rows(site, site[1], 1)
    return site.again(site[0], table, shape=(site.shape(site.result)[0], site.shape(table)[1]))


@rewrites("EMBEDDING_LOOKUP")
def embedding_lookup_as_gather(site: Site) -> int:
    """A lookup in a float table is a GATHER."""
    require(site.is_float(site[1]))
    return _gather(site, site[1], 0, site[0])


@rewrites("ONE_HOT")
def one_hot_as_comparison(site: Site) -> int:
    """Each index is compared with every position, as integers."""
    shape = site.shape(site.result)
    axis = site.axis(site.result, site.options["axis"])
    indices = site.reshape(narrowed(site, site[0]), resized(shape, axis, 1))
    positions = site.integers(np.arange(shape[axis]).reshape(resized((1,) * len(shape), axis, shape[axis])))
    return site.apply("SELECT_V2", site.apply("EQUAL", indices, positions), site[2], site[3])
