"""Operators that join, slice, pad and reorder tensors, mostly at positions that are known before the data comes."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch.nn.functional import pad

from litesplit.engine.runtime.kernels.epilogue import ChannelPadding
from litesplit.engine.runtime.kernels.vectors import MAX_PARTS, Concatenate
from litesplit.engine.runtime.ops.context import Arg, Kernel, KernelOption, Op, Operand, Value, require
from litesplit.engine.runtime.ops.registry import lowers
from litesplit.engine.runtime.ops.routines.guards import axis_of
from litesplit.engine.runtime.ops.routines.layers import flat_pairs
from litesplit.engine.runtime.ops.routines.quantization import is_quantized, zero_point_of
from litesplit.engine.runtime.ops.torch_dtypes import BYTES
from litesplit.engine.tflite.schema import MirrorMode


def concatenated(op: Op, parts: Sequence[Operand | Value]) -> Value:
    require(not op.activation, "LiteRT takes no fused activation here")
    axis = axis_of(op, op.options["axis"], max(len(parts[0].shape), 1))
    return _joined(op, torch.cat if parts[0].shape else torch.stack, parts, axis)


def _joined(op: Op, join: Kernel, parts: Sequence[Operand | Value], axis: int) -> Value:
    result = op.apply(lambda *tensors: join(tensors, axis), *parts)
    if op.output.dtype in BYTES and len(parts) <= MAX_PARTS:
        runs, lengths = prod(result.shape[:axis]), [prod(part.shape[axis:]) for part in parts]
        op.offer(result, lambda: KernelOption(Concatenate.of(runs, lengths, [not p.known for p in parts]), parts))
    return result


@lowers("CONCATENATION")
def concatenate(op: Op) -> Value:
    return concatenated(op, op.inputs)


@lowers("PACK")
def pack(op: Op) -> Value:
    return _joined(op, torch.stack, op.inputs, axis_of(op, op.options["axis"], len(op[0].shape) + 1))


@lowers("UNPACK")
def unpack(op: Op) -> list[Value]:
    axis = axis_of(op, op.options["axis"], len(op[0].shape))
    op.check(op[0].shape[axis] == len(op.outputs), f"axis {axis} of {list(op[0].shape)} is not {len(op.outputs)}")
    return op.apply_many(lambda x: x.unbind(axis), op[0])


def _split(op: Op, x: Operand, axis: int, sizes: list[int]) -> list[Value]:
    op.check(sum(sizes) == x.shape[axis] and min(sizes) >= 0, f"{x.shape[axis]} does not split into {sizes}")
    return op.apply_many(lambda x: x.split(sizes, axis), x)


@lowers("SPLIT", by=1)
def split(op: Op) -> list[Value]:
    x, count = op[1], len(op.outputs)
    axis = axis_of(op, op[0].item(), len(x.shape))
    return _split(op, x, axis, [x.shape[axis] // count] * count)


@lowers("SPLIT_V")
def split_by_sizes(op: Op) -> list[Value]:
    x, sizes = op[0], op[1].ints()
    axis = axis_of(op, op[2].item(), len(x.shape))
    return _split(op, x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


@lowers("TRANSPOSE")
def transpose(op: Op) -> Value:
    order = [axis_of(op, axis, len(op[0].shape)) for axis in op[1].ints()]
    return op.apply(lambda x: x.permute(order), op[0])


@lowers("REVERSE_V2")
def reverse(op: Op) -> Value:
    axes = [axis_of(op, axis, len(op[0].shape)) for axis in op[1].ints()]
    return op.apply(lambda x: x.flip(axes), op[0])


@lowers("TILE")
def tile(op: Op) -> Value:
    counts = op[1].ints()
    op.check(len(counts) == len(op[0].shape), f"{counts} is no count for each axis of {list(op[0].shape)}")
    return op.apply(lambda x: x.repeat(counts), op[0]) if counts else op[0].value


@lowers("SLICE")
def plain_slice(op: Op) -> Value:
    x, begin, sizes = op[0], op[1], op[2].ints()
    op.check(len(sizes) == len(x.shape), f"{sizes} is no size for each axis of {list(x.shape)}")
    if not begin.known and -1 not in sizes:
        return _dynamic_slice(op, sizes)
    spans = [(a, n if size == -1 else a + size) for a, size, n in zip(begin.ints(), sizes, x.shape, strict=True)]
    op.check(all(0 <= a <= b <= n for (a, b), n in zip(spans, x.shape, strict=True)), f"{spans} leaves {list(x.shape)}")
    index = tuple(slice(*span) for span in spans)
    return op.apply(lambda x: x[index], x)


def _dynamic_slice(op: Op, sizes: list[int]) -> Value:
    """A slice of fixed sizes whose start is computed at run time."""
    from_shape = op[0].shape
    max_starts = [n - size for n, size in zip(from_shape, sizes, strict=True)]
    op.check(min(max_starts + sizes, default=0) >= 0, f"a slice of {sizes} does not fit {list(from_shape)}")
    starts = op.apply(
        lambda begin, last: torch.minimum(begin.long().clamp(min=0), last), op[1], op.constant(max_starts)
    )
    op.guard(torch.ne, starts, op[1], message=f"a slice of {sizes} leaves the shape {list(from_shape)}")

    def cut(x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(sizes):
            if max_starts[axis]:
                x = x.index_select(axis, starts[axis] + torch.arange(size, device=x.device))
        return x

    return op.apply(cut, op[0], starts)


@lowers("STRIDED_SLICE")
def strided_slice(op: Op) -> Value:
    shape = op[0].shape
    begins, ends, strides = (op[position].ints() for position in (1, 2, 3))

    def is_masked(mask: str, position: int) -> bool:
        return bool(op.options[f"{mask}_mask"] >> position & 1)

    sliced_axes = sum(not is_masked("ellipsis", i) and not is_masked("new_axis", i) for i in range(len(begins)))
    op.check(sliced_axes <= len(shape), f"{sliced_axes} ranges are too many for {list(shape)}")
    picks: list[range] = []
    result: list[int] = []
    for i, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if is_masked("ellipsis", i):
            skipped = shape[len(picks) : len(picks) + len(shape) - sliced_axes]
            picks += map(range, skipped)
            result += skipped
        elif is_masked("new_axis", i):
            result.append(1)
        else:
            op.check(stride != 0, "a stride is 0")
            axis = range(shape[len(picks)])
            rest = axis[None if is_masked("begin", i) else begin :: stride]
            if is_masked("shrink_axis", i):
                op.check(rest, f"index {begin} is outside an axis of {len(axis)}")
                picks.append(range(rest[0], rest[0] + 1))
                continue
            end = rest.start + end if op.options["offset"] else end
            picks.append(axis[None if is_masked("begin", i) else begin : None if is_masked("end", i) else end : stride])
            result.append(len(picks[-1]))
    result += shape[len(picks) :]

    backwards = [axis for axis, pick in enumerate(picks) if pick.step < 0 and len(pick) > 1]
    index = tuple(slice(min(p[0], p[-1]), max(p[0], p[-1]) + 1, abs(p.step)) if p else slice(0) for p in picks)
    return op.apply(lambda x: (x[index].flip(backwards) if backwards else x[index]).reshape(result), op[0])


def _paddings(op: Op, position: int, rank: int) -> list[tuple[int, int]]:
    amounts = op[position].ints()
    op.check(len(amounts) == 2 * rank and min(amounts, default=0) >= 0, f"{amounts} is no padding for {rank} axes")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def zero_code(op: Op) -> int:
    """The stored value that stands for 0 in the output."""
    return zero_point_of(op.output) if is_quantized(op.output) else 0


@lowers("PAD", "PADV2")
def constant_pad(op: Op) -> Value:
    x, fill_value = op[0], op.optional(2)
    amounts = flat_pairs(_paddings(op, 1, len(x.shape)))
    # torch takes the fill value as a double, which holds neither a runtime value nor every int64.
    if fill_value is None or (fill_value.known and fill_value.dtype.bits < 64 and fill_value.dtype.numpy.kind in "iuf"):
        value = fill_value.item() if fill_value else zero_code(op)
        padded = op.apply(lambda x: pad(x, amounts, value=value), x)
        if x.shape and not any(amounts[2:]):
            op.offer(padded, lambda: KernelOption(ChannelPadding(amounts[0], x.shape[-1], value), [x]))
        return padded
    inside = op.apply(lambda ones: pad(ones, amounts), op.constant(np.ones(x.shape, bool)))
    return op.apply(lambda x, inside, fill: _filled(inside, pad(x, amounts), fill), x, inside, fill_value)


def _filled(kept: torch.Tensor, x: torch.Tensor, fill_value: torch.Tensor) -> torch.Tensor:
    return torch.where(kept, x, fill_value.reshape(()))


def _gathered(op: Op, x: Arg, indices: dict[int, np.ndarray]) -> Value:
    def gather(x: torch.Tensor, *index_tensors: torch.Tensor) -> torch.Tensor:
        for axis, index in zip(indices, index_tensors, strict=True):
            x = x.index_select(axis, index)
        return x

    return op.apply(gather, x, *map(op.constant, indices.values()))


@lowers("MIRROR_PAD")
def mirror_pad(op: Op) -> Value:
    shape = op[0].shape
    reflects = op.options["mode"] == MirrorMode.REFLECT and op.node.has_options
    indices = {}
    for axis, amounts in enumerate(_paddings(op, 1, len(shape))):
        if any(amounts):
            op.check(max(amounts) <= shape[axis] - reflects, f"{list(amounts)} mirrors more than {shape[axis]} values")
            indices[axis] = np.pad(np.arange(shape[axis]), amounts, "reflect" if reflects else "symmetric")
    return _gathered(op, op[0], indices)


@lowers("DILATE")
def dilate(op: Op) -> Value:
    rates = op[1].ints()
    op.check(min(rates, default=1) > 0, f"the dilations {rates} are not all above 0")
    places = [np.arange(max((size - 1) * rate + 1, 0)) for size, rate in zip(op[0].shape, rates, strict=True)]
    kept = np.ones([len(place) for place in places], bool)
    for place, rate in zip(np.ix_(*places), rates, strict=True):
        kept &= place % rate == 0
    spread = _gathered(op, op[0], {axis: places[axis] // rate for axis, rate in enumerate(rates)})
    return op.apply(_filled, op.constant(kept), spread, op[2])


@lowers("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def between_depth_and_space(op: Op) -> Value:
    b = op.options["block_size"]
    require(b > 0, f"the block size is {b}")
    n, h, w, c = op[0].shape
    if op.node.op == "DEPTH_TO_SPACE":
        inner, outer = (n, h, w, b, b, c // b // b), (n, h * b, w * b, c // b // b)
    else:
        inner, outer = (n, h // b, b, w // b, b, c), (n, h // b, w // b, b * b * c)
    return op.apply(lambda x: x.reshape(inner).transpose(2, 3).reshape(outer), op[0])


def _blocks(op: Op) -> list[int]:
    blocks = op[1].ints()
    op.check(len(blocks) == len(op[0].shape) - 2 and min(blocks) > 0, f"{blocks} is no block for {list(op[0].shape)}")
    return blocks


@lowers("SPACE_TO_BATCH_ND")
def space_to_batch(op: Op) -> Value:
    blocks = _blocks(op)
    batch, *sizes, channels = op[0].shape
    fill_value = zero_code(op)
    paddings = _paddings(op, 2, len(blocks))
    padded = [size + sum(pair) for size, pair in zip(sizes, paddings, strict=True)]
    op.check(not any(np.mod(padded, blocks)), f"the padded sizes {padded} are no multiples of {blocks}")
    counts = [size // block for size, block in zip(padded, blocks, strict=True)]
    tiled = (batch, *(n for pair in zip(counts, blocks, strict=True) for n in pair), channels)
    order = (*range(2, len(tiled), 2), 0, *range(1, len(tiled), 2))
    amounts, result = flat_pairs([*paddings, (0, 0)]), (batch * prod(blocks), *counts, channels)
    return op.apply(lambda x: pad(x, amounts, value=fill_value).reshape(tiled).permute(order).reshape(result), op[0])


@lowers("BATCH_TO_SPACE_ND")
def batch_to_space(op: Op) -> Value:
    blocks = _blocks(op)
    stacked, *counts, channels = op[0].shape
    batch, rank = stacked // prod(blocks), len(blocks)
    sizes = [count * block for count, block in zip(counts, blocks, strict=True)]
    order = (rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), 2 * rank + 1)
    crops = (slice(a, size - b) for (a, b), size in zip(_paddings(op, 2, rank), sizes, strict=True))
    tiled, whole = (*blocks, batch, *counts, channels), (batch, *sizes, channels)
    index = slice(None), *crops
    return op.apply(lambda x: x.reshape(tiled).permute(order).reshape(whole)[index], op[0])


@lowers("MATRIX_DIAG")
def matrix_diagonal(op: Op) -> Value:
    eye = op.constant(np.eye(op[0].shape[-1], dtype=bool))
    return op.apply(lambda x, eye: torch.where(eye, x[..., None], x.new_zeros(())), op[0], eye)


@lowers("MATRIX_SET_DIAG")
def set_matrix_diagonal(op: Op) -> Value:
    rows, columns = op[0].shape[-2:]
    missing, eye = (0, rows - op[1].shape[-1]), op.constant(np.eye(rows, columns, dtype=bool))
    return op.apply(lambda x, diagonal, eye: torch.where(eye, pad(diagonal, missing)[..., None], x), op[0], op[1], eye)
