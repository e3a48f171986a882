"""The stored forms of a constant: plain, packed below a byte, sparse, or strings."""

from itertools import pairwise
from math import prod

import numpy as np

from litesplit.engine.tflite.dtypes import PACKED, Array, DType
from litesplit.engine.tflite.graph import Sparsity, Tensor
from litesplit.errors import InvalidModel


def check_constant(tensor: Tensor, label: str) -> None:
    """Raise `InvalidModel` for a constant that `decode` would read past the end of."""
    assert tensor.data is not None
    if tensor.dtype is DType.STRING:
        _string_offsets(tensor.data, tensor.size, label)
        return
    count = _stored_count(tensor.sparsity, tensor.shape, label) if tensor.sparsity else tensor.size
    needed = (count * tensor.dtype.bits + 7) // 8
    if len(tensor.data) < needed:
        raise InvalidModel(
            f"{label} is a constant of {len(tensor.data)} bytes, but {tensor.dtype}{list(tensor.shape)} needs "
            f"{needed}: export the model again."
        )


def decode(tensor: Tensor) -> Array:
    """The constant as a dense array, which is a view of the file wherever it can be."""
    assert tensor.data is not None
    if tensor.dtype is DType.STRING:
        offsets = _string_offsets(tensor.data, tensor.size, tensor.name)
        return np.array([bytes(tensor.data[a:b]) for a, b in pairwise(offsets)], object).reshape(tensor.shape)
    if tensor.sparsity is None:
        return _unpack_elements(tensor.data, tensor.dtype, tensor.size).reshape(tensor.shape)
    coordinates = _coordinates(tensor.sparsity, tensor.shape)
    dense = np.zeros(tensor.shape, tensor.dtype.numpy)
    dense[coordinates] = _unpack_elements(tensor.data, tensor.dtype, len(coordinates[0]))
    return dense


def encode(values: Array, dtype: DType) -> memoryview:
    flat = np.ascontiguousarray(values, dtype.numpy).reshape(-1)
    if dtype is DType.STRING:
        offsets = 4 * (len(flat) + 2) + np.cumsum([0, *map(len, flat)])
        return memoryview(np.array([len(flat), *offsets], "<i4").tobytes() + b"".join(flat))
    if dtype in PACKED:
        bits = np.unpackbits(flat.view(np.uint8)[:, None], axis=1, count=dtype.bits, bitorder="little")
        flat = np.packbits(bits, bitorder="little")
    return flat.view(np.uint8).data


def _unpack_elements(data: memoryview, dtype: DType, count: int) -> Array:
    if dtype not in PACKED:
        return np.require(np.frombuffer(data, dtype.numpy, count), requirements="A")
    # Moving each field to the top of its byte and back extends its sign.
    to_top = np.arange(8 - dtype.bits, -1, -dtype.bits, dtype=np.uint8)
    fields: Array = (np.frombuffer(data, np.uint8)[:, None] << to_top).view(dtype.numpy) >> (8 - dtype.bits)
    return fields.reshape(-1)[:count]


def _string_offsets(data: memoryview, count: int, label: str) -> list[int]:
    if count == 0:
        return []
    if len(data) >= 4 * (count + 2):
        header: list[int] = np.frombuffer(data, "<i4", count + 2).tolist()
        stored, *offsets = header
        if stored >= count and all(a <= b for a, b in pairwise([0, *offsets, len(data)])):
            return offsets
    raise InvalidModel(f"{label} does not hold the {count} strings that its shape needs: export the model again.")


def _level_extents(sparsity: Sparsity, shape: tuple[int, ...]) -> list[int]:
    """The length of each level's axis, where a blocked axis counts blocks."""
    level_of = {axis: level for level, axis in enumerate(sparsity.traversal_order)}
    blocks = [sparsity.levels[level_of[len(shape) + block]].size for block in range(len(sparsity.block_map))]
    extents = [*shape, *blocks]
    for axis, size in zip(sparsity.block_map, blocks, strict=True):
        extents[axis] //= max(size, 1)
    return [extents[axis] for axis in sparsity.traversal_order]


def _stored_count(sparsity: Sparsity, shape: tuple[int, ...], label: str) -> int:
    """How many values a sparse tensor stores. Raises `InvalidModel` if its index is out of range."""
    damaged = InvalidModel(f"{label} has a sparse index that does not fit its shape {list(shape)}: export it again.")
    axes = len(shape) + len(sparsity.block_map)
    if (
        not shape
        or len(sparsity.levels) != axes
        or sorted(sparsity.traversal_order) != list(range(axes))
        or len(set(sparsity.block_map) & set(range(len(shape)))) != len(sparsity.block_map)
    ):
        raise damaged
    count = 1
    for level, extent in zip(sparsity.levels, _level_extents(sparsity, shape), strict=True):
        if level.segments is None or level.indices is None:
            if not 0 <= level.size <= extent:
                raise damaged
            count *= level.size
            continue
        segments = level.segments[: count + 1].astype(np.int64)
        if len(segments) <= count or segments[0] or (np.diff(segments) < 0).any() or segments[-1] > len(level.indices):
            raise damaged
        count = int(segments[-1])
        if count and not 0 <= level.indices[:count].min() <= level.indices[:count].max() < extent:
            raise damaged
    return count if prod(shape) else 0


def _coordinates(sparsity: Sparsity, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Where each stored value goes: one index array for each axis of the dense tensor."""
    columns: list[Array] = []
    count = 1
    for level in sparsity.levels:
        if level.segments is None or level.indices is None:
            children, column = np.full(count, level.size), np.tile(np.arange(level.size), count)
        else:
            children = np.diff(level.segments[: count + 1].astype(np.int64))
            column = level.indices[: children.sum()].astype(np.int64)
        columns = [*(np.repeat(parent, children) for parent in columns), column]
        count = len(column)
    by_axis = dict(zip(sparsity.traversal_order, zip(columns, sparsity.levels, strict=True), strict=True))
    coordinates = [by_axis[axis][0] for axis in range(len(shape))]
    for block, axis in enumerate(sparsity.block_map):
        within, level = by_axis[len(shape) + block]
        coordinates[axis] = coordinates[axis] * level.size + within
    return tuple(coordinates)
