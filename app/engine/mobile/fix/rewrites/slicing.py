"""Cutting and joining with SLICE and CONCATENATION, which every delegate takes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from litesplit.engine.mobile.fix.editing.site import Site, require, resized
from litesplit.engine.mobile.fix.rewrites.rank import at_rank_4
from litesplit.engine.mobile.fix.rewrites.registry import Cost, rewrites
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.schema import MirrorMode


def take(site: Site, x: int, ranges: Sequence[range]) -> int:
    """The slice of `x` that has these ranges of its axes, at rank 4."""
    shape = site.shape(x)
    require(len(ranges) == len(shape) and all(ranges))
    if len(shape) <= MAX_RANK and all(each.step > 0 or len(each) == 1 for each in ranges):
        return _forward(site, site.reshape(x, at_rank_4(shape)), [range(1)] * (MAX_RANK - len(shape)) + list(ranges))
    for axis, picked in enumerate(ranges):
        if picked != range(shape[axis]):
            x, place = site.around(site.reshape(x, shape), axis)
            if picked.step > 0 or len(picked) == 1:
                x = _forward(site, x, [picked if i == place else range(n) for i, n in enumerate(site.shape(x))])
            else:
                size = resized(site.shape(x), place, len(picked))
                x = site.emit("GATHER", x, site.integers(picked), shape=size, axis=place)
            shape = resized(shape, axis, len(picked))
    return x


def _forward(site: Site, x: int, ranges: Sequence[range]) -> int:
    starts, sizes = [each[0] for each in ranges], tuple(map(len, ranges))
    if sizes == site.shape(x):
        return x
    if all(each.step == 1 or len(each) == 1 for each in ranges):
        return site.emit("SLICE", x, site.integers(starts), site.integers(sizes), shape=sizes)
    ends, steps = [each[-1] + 1 for each in ranges], [each.step if len(each) > 1 else 1 for each in ranges]
    return site.emit("STRIDED_SLICE", x, *map(site.integers, (starts, ends, steps)), shape=sizes)


def _strided_ranges(site: Site) -> list[range]:
    """What a STRIDED_SLICE takes of each axis of its input."""
    shape = site.shape(site[0])
    options = site.options
    ranges = list[range]()
    bounds = list(zip(site.ints(site[1]), site.ints(site[2]), site.ints(site[3]), strict=True))
    require(not options["offset"])

    def is_set(mask: str, position: int) -> bool:
        return bool(options[f"{mask}_mask"] >> position & 1)

    for position, (begin, end, step) in enumerate(bounds):
        if is_set("ellipsis", position):
            after = sum(not is_set("new_axis", later) for later in range(position + 1, len(bounds)))
            ranges += map(range, shape[len(ranges) : len(shape) - after])
        elif not is_set("new_axis", position):
            require(step and len(ranges) < len(shape))
            first, last = (
                None if is_set(mask, position) else value for mask, value in (("begin", begin), ("end", end))
            )
            axis = range(shape[len(ranges)])
            ranges.append(axis[first:][:1] if is_set("shrink_axis", position) else axis[first:last:step])
    return [*ranges, *map(range, shape[len(ranges) :])]


@rewrites("STRIDED_SLICE", cost=Cost.RESHAPES)
def plain_strided_slice(site: Site) -> int:
    """The slice is taken at rank 4, with every bound spelt out and no axis added or dropped."""
    return take(site, site[0], _strided_ranges(site))


@rewrites("SLICE", cost=Cost.RESHAPES)
def slice_at_rank_4(site: Site) -> int:
    """The slice is taken at rank 4, one axis at a time if the tensor has more."""
    require(site.rank(site[0]) != MAX_RANK)
    starts = zip(site.ints(site[1]), site.shape(site.result), strict=True)
    return take(site, site[0], [range(start, start + size) for start, size in starts])


@rewrites("REVERSE_V2")
def reverse_as_gather(site: Site) -> int:
    """The axes are reversed by gathering constant positions."""
    axes = {site.axis(site[0], axis) for axis in site.ints(site[1])}
    return take(site, site[0], [range(n)[:: -1 if axis in axes else 1] for axis, n in enumerate(site.shape(site[0]))])


@rewrites("SPLIT", "SPLIT_V", "UNPACK")
def split_as_slices(site: Site) -> list[int]:
    """Each part is a SLICE."""
    x = site[site.node.op == "SPLIT"]
    is_unpack = site.node.op == "UNPACK"
    axis = site.axis(x, site.options["axis"] if is_unpack else site.ints(site[0 if site.node.op == "SPLIT" else 2])[0])
    sizes = [1 if is_unpack else site.shape(part)[axis] for part in site.node.outputs]
    require(all(sizes))
    x, place = site.around(x, axis)
    return [site.slice(x, place, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@rewrites("PACK")
def pack_as_concatenation(site: Site) -> int:
    """The parts are given the new axis, and joined along it."""
    axis = site.axis(site.result, site.options["axis"])
    part = resized(site.shape(site.result), axis, 1)
    parts = [site.around(site.reshape(x, part), axis) for x in site.node.present_inputs]
    return site.concatenate([x for x, _ in parts], parts[0][1])


@rewrites("BROADCAST_TO")
def broadcast_as_tile(site: Site) -> int:
    """Broadcasting is repeating, which TILE does."""
    return site.tile(site[0], site.shape(site.result))


@rewrites("TILE", cost=Cost.MANY_NODES)
def tile_as_concatenation(site: Site) -> int:
    """The tensor is joined to itself, doubling each time."""
    x = site[0]
    for axis, size in enumerate(site.shape(site.result)):
        while (length := site.shape(x)[axis]) < size:
            x = site.concatenate([x, site.slice(x, axis, 0, min(length, size - length))], axis)
    return x


@rewrites("MIRROR_PAD", cost=Cost.MANY_NODES)
def mirror_pad_as_gather(site: Site) -> int:
    """Each padded axis is gathered at constant positions."""
    x, shape = site[0], site.shape(site[0])
    for axis, amounts in enumerate(site.array(site[1]).reshape(-1, 2).tolist()):
        if any(amounts):
            is_symmetric = site.options["mode"] == MirrorMode.SYMMETRIC
            positions = np.pad(np.arange(shape[axis]), amounts, "symmetric" if is_symmetric else "reflect")
            x, place = site.around(site.reshape(x, shape), axis)
            size, shape = (resized(each, i, len(positions)) for each, i in ((site.shape(x), place), (shape, axis)))
            x = site.emit("GATHER", x, site.integers(positions), shape=size, axis=place)
    return x


@rewrites("DYNAMIC_UPDATE_SLICE")
def update_as_concatenation(site: Site) -> int:
    """The place is a constant, so the update is joined to the slices around it."""
    whole, sizes = site.shape(site[0]), site.shape(site[1])
    starts = [min(max(start, 0), n - size) for start, n, size in zip(site.ints(site[2]), whole, sizes, strict=True)]

    def updated(x: int, axis: int) -> int:
        if axis == len(whole):
            return site[1]
        start, stop = starts[axis], starts[axis] + sizes[axis]
        before = [site.slice(x, axis, 0, start)] if start else []
        middle = updated(site.slice(x, axis, start, stop), axis + 1)
        after = [site.slice(x, axis, stop, whole[axis])] if stop < whole[axis] else []
        return site.concatenate([*before, middle, *after], axis)

    return updated(site[0], 0)


@rewrites("SPACE_TO_BATCH_ND")
def space_to_batch_as_transpose(site: Site) -> int:
    """The tensor is padded, and its blocks are moved by a TRANSPOSE."""
    x, blocks, amounts = site[0], site.ints(site[1]), site.array(site[2]).reshape(-1, 2).tolist()
    batch, *sizes, channels = site.shape(x)
    require(len(sizes) == len(blocks))
    padded = [size + sum(pair) for size, pair in zip(sizes, amounts, strict=True)]
    if padded != sizes:
        x = site.emit("PAD", x, site.integers([[0, 0], *amounts, [0, 0]]), shape=(batch, *padded, channels))
    parted = [n for size, block in zip(padded, blocks, strict=True) for n in (size // block, block)]
    last = len(parted) + 1
    return site.transpose(
        site.reshape(x, (batch, *parted, channels)), [*range(2, last, 2), 0, *range(1, last, 2), last]
    )


@rewrites("BATCH_TO_SPACE_ND")
def batch_to_space_as_transpose(site: Site) -> int:
    """The blocks are moved by a TRANSPOSE, and the tensor is cropped."""
    blocks, crops = site.ints(site[1]), site.array(site[2]).reshape(-1, 2).tolist()
    _, *sizes, channels = site.shape(site[0])
    batch = site.shape(site.result)[0]
    count = len(blocks)
    require(len(sizes) == count)
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1]
    x = site.transpose(site.reshape(site[0], (*blocks, batch, *sizes, channels)), order)
    full = [size * block for size, block in zip(sizes, blocks, strict=True)]
    kept = [range(before, size - after) for size, (before, after) in zip(full, crops, strict=True)]
    return take(site, site.reshape(x, (batch, *full, channels)), [range(batch), *kept, range(channels)])
