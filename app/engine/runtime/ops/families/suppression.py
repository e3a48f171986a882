"""NON_MAX_SUPPRESSION_V4 and V5, hard and soft, and the picking of boxes that the detection post-process shares.

No count is read on the host, so every sample takes all rounds. A box that is out has the score -inf, and the rounds
that pick one are masked afterwards.

LiteRT takes its boxes from a priority queue, whose order among equal scores follows from every push and pop, and so
from a step for each box. A sample in which that order decides is flagged, and LiteRT picks its boxes.
"""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Kernel, Op, Refused, Value, require
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.quantization import is_quantized
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph
from litesplit.errors import ExecutionFault

# Each round is about a dozen launches, which are traced and captured one by one.
MAX_ROUNDS = 1000


def require_few_rounds(count: int, what: str) -> None:
    require(count <= MAX_ROUNDS, f"{what} is {count:,}, and torch takes at most {MAX_ROUNDS:,}")


def box_table(lows: Tensor, highs: Tensor) -> Tensor:
    """A column for each box, with its least y and x, its greatest y and x, and its area."""
    sides = highs - lows
    return torch.cat([lows, highs, sides[:1] * sides[1:]])


def columns(table: Tensor, indices: Tensor) -> Tensor:
    """Those columns of a matrix. Under `vmap`, `gather` is one launch where indexing is two."""
    return table.gather(1, indices.expand(len(table), -1))


def overlaps(table: Tensor, pick: Tensor) -> Tensor:
    """The IoU of every box with the one at `pick`, rounded as in LiteRT. That of two boxes without area is NaN."""
    box = columns(table, pick)
    # Corners that are clamped into the picked box span the intersection, which then needs no floor of zero.
    lows, highs = table[:4].unflatten(0, (2, 2)).clamp(box[:2], box[2:4])
    height, width = highs - lows
    shared: Tensor = height * width
    return shared / (table[4] + box[4] - shared)


def zero_padded(x: Tensor, *sizes: int) -> Tensor:
    """`x` with zeros at the ends of its first axes, up to those sizes."""
    missing = [size - length for size, length in zip(sizes, x.shape, strict=False)]
    missing += [0] * (x.dim() - len(missing))
    return pad(x, [amount for count in reversed(missing) for amount in (0, count)]) if any(missing) else x


SUPPRESSIONS = frozenset({"NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"})
# Their sums take many values, whatever they read.
_LAYERS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"})


class QueueDecides(ExecutionFault, Refused):
    """A sample's boxes follow from the steps of LiteRT's priority queue, so LiteRT must run the node for it."""


@lowers(*SUPPRESSIONS, on={DType.FLOAT32}, half=Half.WIDENS)
def non_max_suppression(op: Op) -> list[Value]:
    size = _output_size(op)
    has_sigma = len(op.inputs) == 6
    rounds = min(size, op[1].shape[0])
    if has_sigma:
        op.guard(lambda sigma: sigma < 0, op[5], message="sigma is negative")
    if rounds:
        indices, scores = _picked(op, rounds, is_soft=has_sigma and not (op[5].known and op[5].item() == 0))
    else:
        indices, scores = op.constant([], DType.INT64), op.constant([], DType.FLOAT32)

    def in_slots(indices: Tensor, scores: Tensor, threshold: Tensor) -> list[Tensor]:
        is_found = scores > threshold
        lists = [indices.int() * is_found, *([torch.where(is_found, scores, 0)] if has_sigma else [])]
        return [*(zero_padded(x, size) for x in lists), is_found.sum(dtype=torch.int32)]

    return op.apply_many(in_slots, indices, scores, op[4])


def _output_size(op: Op) -> int:
    """The value of `max_output_size`, once the node has been checked."""
    counts = len(op.inputs), len(op.outputs)
    require(counts in ((5, 2), (6, 3)), "it has {} inputs and {} outputs".format(*counts))
    for position, index in enumerate(op.node.inputs):
        dtype = op.graph.tensors[index].dtype
        require(dtype is (DType.INT32 if position == 2 else DType.FLOAT32), f"input {position} is {dtype}")
    require(
        not _is_from_codes(op.graph, op.node.inputs[1]),
        "its scores come from quantised values, which often tie, and only LiteRT's queue gives LiteRT's order of ties",
    )
    if op[2].spec.is_constant:
        require_few_rounds(int(decode(op[2].spec).max(initial=0)), "max_output_size")
    boxes, scores, *settings = (operand.shape for operand in op.inputs)
    op.check(len(scores) == 1 and boxes == (*scores, 4), f"its boxes are {list(boxes)}, and its scores {list(scores)}")
    op.check(not any(settings), "a size, threshold or sigma is not a scalar")
    size: int = op[2].item()
    op.check(size >= 0, f"max_output_size is {size}")
    require_few_rounds(size, "max_output_size")
    return size


def _is_from_codes(graph: Graph, index: int) -> bool:
    """Whether the tensor is computed from a quantised one that is not constant, with no float layer in between."""
    sources = {index}
    for node in reversed(graph.nodes):
        if node.op not in _LAYERS and not sources.isdisjoint(node.outputs):
            sources.update(node.present_inputs)
    return any(is_quantized(graph.tensors[source]) and not graph.tensors[source].is_constant for source in sources)


def _picked(op: Op, rounds: int, is_soft: bool) -> list[Value]:
    """Each round's box and its score then. As in LiteRT, a box stays in unless it overlaps itself enough."""
    iou_threshold, threshold = op[3], op[4]

    def upright(boxes: Tensor) -> Tensor:
        table = box_table(*boxes.detach().T.unflatten(0, (2, 2)).aminmax(dim=0))
        # A box without area shares none, so any other area for it gives LiteRT's IoU of 0.
        return torch.cat([table[:4], table[4:] + (table[4:] == 0)])

    def suppress(live: Tensor, table: Tensor, limit: Tensor, out: Tensor, rate: Tensor | None) -> list[Tensor]:
        picked = [live.max(0, keepdim=True)]
        for _ in range(rounds - 1):
            iou = overlaps(table, picked[-1].indices)
            live = torch.where(iou >= limit, out, live if rate is None else live * (rate * iou * iou).exp())
            picked.append(live.max(0, keepdim=True))
        return [torch.cat(column) for column in zip(*picked, strict=True)]

    out = op.constant(-inf, DType.FLOAT32)
    table = op.apply(upright, op[0])
    live = op.apply(lambda scores, threshold, out: torch.where(scores > threshold, scores, out), op[1], threshold, out)
    rate = op.apply(lambda sigma: torch.where(sigma > 0, -0.5 / sigma, 0), op[5]) if is_soft else None
    scores, indices = op.apply_many(suppress, live, table, iou_threshold, out, rate)
    # A box that stays in is picked again, but LiteRT makes no more picks than it had boxes above the threshold.
    is_made = op.apply(lambda turns, live, out: turns < (live > out).sum(), op.constant(range(rounds)), live, out)
    scores = op.apply(torch.where, is_made, scores, out)

    _leave_to_queue(op, "an infinity or a NaN", lambda table: ~table[4].isfinite(), table)
    if rate:
        # A decay raises a negative score, and LiteRT applies it only when that box next comes to the top.
        _leave_to_queue(op, "a score that is not above 0", _is_unsteady, scores, threshold.value, rate)
    if op.precision is Precision.EXACT:
        _leave_to_queue(op, "tied scores", _is_tied, live, indices, scores, threshold.value)
    return [indices, scores]


def _is_unsteady(scores: Tensor, threshold: Tensor, rate: Tensor) -> Tensor:
    return scores.isnan() | ((scores <= 0) & (scores > threshold) & (rate < 0))


def _is_tied(live: Tensor, indices: Tensor, scores: Tensor, threshold: Tensor) -> Tensor:
    """For each round, whether it found a box whose first score another box has too."""
    ordered, first = live.sort().values, live.gather(0, indices)
    equals = torch.searchsorted(ordered, first, right=True) - torch.searchsorted(ordered, first)
    return (equals > 1) & (scores > threshold)


def _leave_to_queue(op: Op, cause: str, applies: Kernel, *args: Value) -> None:
    flag = op.apply(lambda *tensors: applies(*tensors).any(), *args)
    op.recorder.guard(flag, QueueDecides(f"{cause} reached {op.node}"))
