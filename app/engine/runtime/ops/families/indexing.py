"""Operators that read or write at indices given by a tensor."""

from math import prod

import numpy as np
import torch

from litesplit.engine.runtime.kernels.vectors import MAX_COORDINATES, AnyOutside, Gather
from litesplit.engine.runtime.ops.context import KernelOption, MetNan, Op, Operand, Value, require
from litesplit.engine.runtime.ops.families.shapes import sizes_from
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.guards import axis_of, guarded_indices, start_of, take
from litesplit.engine.runtime.ops.routines.quantization import along_axis, is_quantized, packed_nibbles
from litesplit.engine.runtime.ops.torch_dtypes import BOOL, BYTES, FLOAT, REAL, UNSIGNED
from litesplit.engine.tensors.quantization import block_tables
from litesplit.engine.tflite.dtypes import DType, Shape


@lowers("GATHER")
def gather(op: Op) -> Value:
    shape, index_shape = op[0].shape, op[1].shape
    axis, batch_dims = axis_of(op, op.options["axis"], len(shape)), op.options["batch_dims"]
    batch_dims += len(index_shape) * (batch_dims < 0)
    indices = guarded_indices(op, op[1], shape[axis])
    if not batch_dims:
        return op.apply(lambda x, indices: take(x, axis, indices), op[0], indices)
    op.check(
        batch_dims <= axis and shape[:batch_dims] == index_shape[:batch_dims],
        f"{list(index_shape)} is no batch of indices",
    )
    batch, outer, inner = prod(shape[:batch_dims]), prod(shape[batch_dims:axis]), prod(shape[axis + 1 :])
    picks, result = prod(index_shape[batch_dims:]), (*shape[:axis], *index_shape[batch_dims:], *shape[axis + 1 :])

    def per_batch(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        expanded = indices.reshape(batch, 1, picks, 1).expand(batch, outer, picks, inner)
        return x.reshape(batch, outer, shape[axis], inner).gather(2, expanded).reshape(result)

    return op.apply(per_batch, op[0], indices)


def _offsets(op: Op, indices: Operand | Value, shape: Shape, check: KernelOption | None = None) -> Value:
    """Row-major positions in `shape` for the coordinates along the last axis of `indices`, which are guarded."""
    strides = op.constant([prod(shape[axis + 1 :]) for axis in range(len(shape))], DType.INT64)
    safe = guarded_indices(op, indices, shape, offer=check)
    return op.apply(lambda safe, strides: (safe * strides).sum(-1), safe, strides)


@lowers("GATHER_ND")
def gather_nd(op: Op) -> Value:
    shape, depth = op[0].shape, op[1].shape[-1]
    op.check(depth <= len(shape), f"{depth} coordinates are too many for {list(shape)}")
    rows = (prod(shape[:depth]), *shape[depth:])
    sizes = shape[:depth]
    count = prod(op[1].shape[:-1])
    has_kernels = op[0].dtype in BYTES and op[1].dtype is DType.INT32 and count <= MAX_COORDINATES
    check = KernelOption(AnyOutside(positions=1, channels=1, count=count, sizes=sizes), [op[1]])
    offsets = _offsets(op, op[1], sizes, check if has_kernels else None)
    result = op.apply(lambda x, offsets: take(x.reshape(rows), 0, offsets), op[0], offsets)
    spec = Gather(
        positions=count,
        channels=prod(shape[depth:]),
        sizes=sizes,
        codes_stride=0 if op[0].known else prod(shape),
        coordinates_stride=0 if op[1].known else count * depth,
    )
    return op.offer(result, lambda: KernelOption(spec, [op[0], op[1]]) if has_kernels else None)


@lowers("EMBEDDING_LOOKUP", by=1)
def embedding_lookup(op: Op) -> Value:
    """Rows of a table. A quantised table stays so on the device, and only the rows looked up become floats."""
    table, torch_dtype = op[1], op.torch_dtype
    indices = guarded_indices(op, op[0], table.shape[0])
    rows = _looked_up(op, table, indices)
    if op.output.dtype not in FLOAT or not is_quantized(table.spec):
        return rows

    def scale_table(_: torch.Tensor) -> torch.Tensor:
        if table.spec.blocks:
            return torch.from_numpy(block_tables(table.spec, op.graph)[0])
        return torch.from_numpy(np.broadcast_to(along_axis(table.spec, 2)[0], (table.shape[0], 1)).copy())

    def real(rows: torch.Tensor, scales: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        codes = torch.unflatten(rows.to(torch.int8).flatten(1), 1, (scales.shape[1], -1))
        return (codes * take(scales, 0, indices)[..., None]).reshape(rows.shape).to(torch_dtype)

    require(table.spec.is_constant, "the quantised table is computed at run time")
    return op.apply(real, rows, op.prepare(scale_table, table), indices)


def _looked_up(op: Op, table: Operand, indices: Value) -> Value:
    if table.dtype is not DType.INT4 or len(table.shape) != 2 or table.shape[1] % 2:
        return op.apply(lambda x, indices: take(x, 0, indices), table, indices)

    def unpacked(pairs: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows = take(pairs, 0, indices)
        return torch.stack([rows << 4, rows], -1).flatten(-2) >> 4

    return op.apply(unpacked, op.prepare(packed_nibbles, table), indices)


@lowers("ONE_HOT", by=2)
def one_hot(op: Op) -> Value:
    rank, depth = len(op[0].shape), op[1].item()
    axis = axis_of(op, op.options["axis"], rank + 1)
    op.check(depth >= 0, f"the depth is {depth}")
    classes = op.constant(np.arange(depth).reshape(depth, *[1] * (rank - axis)))

    def encode(indices: torch.Tensor, classes: torch.Tensor, on: torch.Tensor, off: torch.Tensor) -> torch.Tensor:
        return torch.where(indices.unsqueeze(axis) == classes, on.reshape(()), off.reshape(()))

    return op.apply(encode, op[0], classes, op[2], op[3])


@lowers("REVERSE_SEQUENCE")
def reverse_sequence(op: Op) -> Value:
    shape = op[0].shape
    along, across = (axis_of(op, op.options[name], len(shape)) for name in ("seq_dim", "batch_dim"))
    lengths = guarded_indices(op, op[1], shape[along] + 1, "a sequence length")
    times = op.constant(np.arange(shape[along]).reshape(-1, *[1] * (len(shape) - 1 - along)))
    per_sequence = (-1, *[1] * (len(shape) - 1 - across))

    def reverse(x: torch.Tensor, lengths: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        lengths = lengths.reshape(per_sequence)
        return x.gather(along, torch.where(times < lengths, lengths - 1 - times, times).expand(shape))

    return op.apply(reverse, op[0], lengths, times)


@lowers("DYNAMIC_UPDATE_SLICE")
def update_slice(op: Op) -> Value:
    """The input with a slice overwritten. A start that is out of range is clamped, so it fails no request."""
    shape, patch = op[0].shape, op[1].shape
    op.check(len(shape) == len(patch) and all(map(int.__le__, patch, shape)), f"{list(patch)} exceeds {list(shape)}")
    partial_axes = [axis for axis, (size, part) in enumerate(zip(shape, patch, strict=True)) if size != part]

    def update(x: torch.Tensor, values: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        def place(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
            if not axes:
                return values
            axis = axes[0]
            span = starts[axis].long().clamp(0, shape[axis] - patch[axis]) + torch.arange(patch[axis], device=x.device)
            block = place(x.index_select(axis, span) if axes[1:] else x, axes[1:])
            return x.scatter(axis, span.reshape(-1, *[1] * (len(shape) - 1 - axis)).expand(block.shape), block)

        return place(x, partial_axes)

    return op.apply(update, op[0], op[1], op[2])


def _scatter_rows(rows: torch.Tensor, places: torch.Tensor, count: int, how: str, start: float = 0) -> torch.Tensor:
    """`count` rows, with each of `rows` reduced by `how` into the one that `places` names."""
    initial = rows.new_full((count, rows.shape[1]), start)
    expanded = places.reshape(-1, 1).expand(rows.shape)
    return initial.scatter_add(0, expanded, rows) if how == "sum" else initial.scatter_reduce(0, expanded, rows, how)


@lowers("SCATTER_ND", on=REAL | BOOL, by=1, half=Half.WIDENS)
def scatter_nd(op: Op) -> Value:
    shape, depth = sizes_from(op, 2), op[0].shape[-1]
    rows, count = (prod(op[0].shape[:-1]), prod(shape[depth:])), prod(shape[:depth])
    places = _offsets(op, op[0], shape[:depth])
    return op.apply(
        lambda x, places: _scatter_rows(x.reshape(rows), places, count, "sum").reshape(shape), op[1], places
    )


@lowers("SPARSE_TO_DENSE", on=REAL, by=2)
def sparse_to_dense(op: Op) -> Value:
    shape, count = sizes_from(op, 1), (*op[0].shape, 1)[0]
    places = _offsets(op, op.apply(lambda indices: indices.reshape(count, len(shape)), op[0]), shape)

    # Of several values for one place the last wins, which a plain scatter does not promise.
    def fill(places: torch.Tensor, values: torch.Tensor, default: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        winners = _scatter_rows(order + 0 * places[:, None], places, prod(shape), "amax").reshape(shape)
        return take(torch.cat([default.reshape(1), values.expand(count)]), 0, winners)

    return op.apply(fill, places, op[2], op[3], op.constant(np.arange(1, count + 1)[:, None]))


_SEGMENT_REDUCTIONS = {"SUM": "sum", "PROD": "prod", "MAX": "amax", "MIN": "amin"}


@lowers(*(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_REDUCTIONS), on=REAL, half=Half.WIDENS)
def unsorted_segments(op: Op) -> Value:
    how = _SEGMENT_REDUCTIONS[op.node.op.rpartition("_")[2]]
    count = op[2].item()
    torch_dtype = op.torch_dtype
    if how in ("amax", "amin"):
        op.leave_nan_to_litert(op[0])
    start = {"sum": 0, "prod": 1}.get(how, start_of(torch_dtype, largest=how == "amax"))
    op.check(count >= 0, f"the number of segments is {count}")
    op.guard(lambda ids: ids >= count, op[1], message=f"a segment is outside 0 to {count - 1}")
    rest = op[0].shape[len(op[1].shape) :]
    rows = (prod(op[1].shape), prod(rest))

    # A negative id drops its row, so those go to a spare segment in front.
    def combine(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        places = ids.long().clamp(-1, count - 1) + 1
        return _scatter_rows(x.reshape(rows), places, count + 1, how, start)[1:].reshape(count, *rest)

    return op.apply(combine, op[0], op[1])


@lowers("SEGMENT_SUM", on=REAL, half=Half.WIDENS)
def segment_sum(op: Op) -> Value:
    ids = op[1].ints()
    length, *rest = op[0].shape
    op.check(len(ids) == length and sorted(ids) == ids and min(ids, default=0) >= 0, "the segment ids are not sorted")
    count, rows = max(ids, default=-1) + 1, (length, prod(rest))
    return op.apply(
        lambda x, ids: _scatter_rows(x.reshape(rows), ids.long(), count, "sum").reshape(count, *rest), *op.inputs
    )


@lowers("EMBEDDING_LOOKUP_SPARSE", on=FLOAT, by=4, half=Half.WIDENS)
def sparse_embedding_lookup(op: Op) -> Value:
    bags = sizes_from(op, 2)[:-1]
    combiner = op.options["combiner"]
    places = _offsets(op, op.apply(lambda indices: indices[:, :-1], op[1]), bags)

    def combine(table: torch.Tensor, ids: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        weights = weights[:, None]
        sums = _scatter_rows(take(table, 0, ids).flatten(1) * weights, places, prod(bags), "sum")
        if combiner:
            used = _scatter_rows(torch.ones_like(weights), places, prod(bags), "sum") > 0
            total = _scatter_rows(weights**combiner, places, prod(bags), "sum") ** (1 / combiner)
            sums = torch.where(used, sums / total, sums)
        return sums.reshape(*bags, *table.shape[1:])

    return op.apply(combine, op[4], guarded_indices(op, op[0], op[4].shape[0]), places, op[3])


@lowers("WHERE", on=REAL | BOOL | UNSIGNED)
def where(op: Op) -> list[Value]:
    return op.on_host(torch.nonzero)


@lowers("UNIQUE", on=REAL)
def unique(op: Op) -> list[Value]:
    require(len(op.outputs) == 2, f"it has {len(op.outputs)} outputs")
    index_type = torch.int64 if op.outputs[1].dtype is DType.INT64 else torch.int32

    def in_order_of_appearance(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if x.is_floating_point() and x.isnan().any():
            raise MetNan(f"a NaN reached {op.node}")
        values, ranks = x.unique(return_inverse=True)
        order = _scatter_rows(torch.arange(len(x), device=x.device)[:, None], ranks, len(values), "amin", len(x))
        order = order.flatten().argsort()
        return values[order], order.argsort()[ranks].to(index_type)

    return op.on_host(in_order_of_appearance)
