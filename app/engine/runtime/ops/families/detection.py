"""The detection post-process: decoding boxes against their anchors, and picking the best that do not overlap.

Among equal scores, the fast suppression picks the first anchor, and the regular one the first class and then the first
anchor, as LiteRT does on one thread. Slots without a detection are zero.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from litesplit.engine.runtime.kernels.vectors import Suppress
from litesplit.engine.runtime.ops.context import KernelOption, Op, Operand, Refused, Value, require
from litesplit.engine.runtime.ops.families.suppression import (
    box_table,
    columns,
    overlaps,
    require_few_rounds,
    zero_padded,
)
from litesplit.engine.runtime.ops.registry import Half, lowers
from litesplit.engine.runtime.ops.routines.partial_sort import partial_sort, wrong_turns
from litesplit.engine.runtime.ops.routines.quantization import dequantized, scale_of, zero_point_of
from litesplit.engine.tflite.custom_operators import DETECTION, DetectionOptions, detection_options
from litesplit.engine.tflite.dtypes import DType

_TYPES = frozenset({DType.FLOAT32, DType.UINT8})
_MAX_CLASSES_PER_DETECTION = 100
# An anchor's index is held in a float32.
_MAX_ANCHORS = 1 << 24
# LiteRT dequantises scores in runs of this many, and rounds the rest differently.
_VECTOR = 8


@dataclass(frozen=True, slots=True)
class _Scores:
    """The scores as `keys * scale + offset`, where the keys are in the same order: codes if possible, or floats."""

    # By anchor and class, without the background.
    keys: Value
    scale: float = 1
    offset: float = 0

    def real(self, keys: Tensor) -> Tensor:
        scaled = keys.float() if self.scale == 1 else keys.float() * self.scale
        return scaled + self.offset if self.offset else scaled


# Operands are widened here, since `Half.WIDENS` would take codes beside floats for weights.
@lowers(DETECTION, on=_TYPES, half=Half.NEVER)
@lowers(DETECTION, on={DType.UINT8}, quantized=True, half=Half.NEVER)
def post_process(op: Op) -> list[Value]:
    options = _checked_options(op)
    _check_operands(op, options)
    if op[0].shape[1]:
        found = (_regular if options.is_regular else _fast)(op, options, _decoded(op, options), _scores(op, options))
    else:
        found = [op.constant(np.zeros(shape), DType.FLOAT32) for shape in ((0, 1, 4), (0, 1), (0, 1), (0,))]
    results = op.apply_many(partial(_in_slots, options), *found)
    return [result if result.known else replace(result, needs_float32=True) for result in results]


def _checked_options(op: Op) -> DetectionOptions:
    if not (options := detection_options(op.node)):
        raise Refused("its options are not a FlexBuffer map")
    counts = {
        "max_detections": options.max_detections,
        "max_classes_per_detection": options.classes_per_detection,
        "num_classes": options.classes,
        "detections_per_class": options.detections_per_class if options.is_regular else 1,
    }
    for name, count in counts.items():
        require(count > 0, f"{name} is {count}")
    require(0 < options.iou_threshold <= 1, f"nms_iou_threshold is {options.iou_threshold:g}")
    require(options.score_threshold != -inf, "nms_score_threshold is -inf")
    require_few_rounds(options.max_detections, "max_detections")
    require(
        options.classes_per_detection <= _MAX_CLASSES_PER_DETECTION,
        f"max_classes_per_detection is {options.classes_per_detection:,}, "
        f"and torch takes at most {_MAX_CLASSES_PER_DETECTION}",
    )
    if options.classes_per_detection > 1 and not options.is_regular:
        require_few_rounds(options.classes, "with several classes for each detection, num_classes")
    return options


def _check_operands(op: Op, options: DetectionOptions) -> None:
    require(len(op.inputs) == 3 and len(op.outputs) == 4, "it does not have 3 inputs and 4 outputs")
    encodings, scores, anchors = op.inputs
    require(scores.dtype in _TYPES, f"its scores are {scores.dtype}")
    require(anchors.dtype is encodings.dtype, f"its anchors are {anchors.dtype}, and its boxes {encodings.dtype}")
    for operand in op.inputs:
        require(operand.dtype is DType.FLOAT32 or 0 < scale_of(operand.spec) < inf, "a scale is not above 0")
    op.check(
        len(encodings.shape) == 3 and encodings.shape[0] == 1 and encodings.shape[2] >= 4,
        f"its boxes are {list(encodings.shape)}, where [1, anchors, 4 or more] is needed",
    )
    count = encodings.shape[1]
    require(count <= _MAX_ANCHORS, f"it has {count:,} anchors, and torch takes at most {_MAX_ANCHORS:,}")
    op.check(
        scores.shape in [(1, count, options.classes + background) for background in (0, 1)],
        f"its scores are {list(scores.shape)}, for {count} boxes and {options.classes} classes",
    )
    op.check(
        len(anchors.shape) == 2 and prod(anchors.shape) >= 4 * count,
        f"its anchors are {list(anchors.shape)}, for {count} boxes",
    )


def _decoded(op: Op, options: DetectionOptions) -> Value:
    """The `box_table` of all anchors, computed in doubles and rounded where LiteRT rounds."""
    count = op[0].shape[1]
    encodings, anchors = (dequantized(op, x) if x.dtype is DType.UINT8 else x.value for x in (op[0], op[2]))

    def by_coordinate(anchors: Tensor) -> list[Tensor]:
        centres, sizes = anchors.flatten()[: 4 * count].reshape(count, 2, 2).permute(1, 2, 0).double().contiguous()
        return [centres, sizes, sizes * 0.5]

    # The scales are a tensor because CUDA divides by a plain number through its reciprocal.
    def decode(encodings: Tensor, scales: Tensor, centres: Tensor, sizes: Tensor, halves: Tensor) -> Tensor:
        steps = encodings[0, :, :4].T / scales
        middle = (steps[:2] * sizes + centres).float()
        reach = (steps[2:].exp() * halves).float()
        return box_table(middle - reach, middle + reach)

    centres, sizes, halves = op.apply_many(by_coordinate, anchors)
    scales = op.constant(np.reshape(options.scales, (4, 1)), DType.FLOAT64)
    table = op.apply(decode, encodings, scales, centres, sizes, halves)
    if not sizes.known or (sizes.tensor < 0).any():
        op.guard(lambda table: table[:2] > table[2:4], table, message="a box has a negative height or width")
    return table


def _scores(op: Op, options: DetectionOptions) -> _Scores:
    def without_background(scores: Operand | Value) -> Value:
        return op.apply(lambda x: x[0, :, -options.classes :], scores)

    if op[1].dtype is DType.FLOAT32:
        return _Scores(without_background(op[1]))
    codes, zero_point = torch.arange(256), zero_point_of(op[1].spec)
    scale = scale_of(op[1].spec)
    by_code = _Scores(without_background(op[1]), scale, float(torch.tensor(-zero_point * scale)))
    in_runs, in_rest = by_code.real(codes), (codes - zero_point).float() * scale
    split = prod(op[1].shape) // _VECTOR * _VECTOR
    if (in_runs.diff() > 0).all() and (split == prod(op[1].shape) or in_runs.equal(in_rest)):
        return by_code

    # Equal codes can then stand for different scores, or different codes for the same.
    def real(codes: Tensor) -> Tensor:
        flat = codes.flatten()
        return torch.cat([by_code.real(flat[:split]), (flat[split:].float() - zero_point) * scale]).view_as(codes)

    return _Scores(without_background(op.apply(real, op[1])))


def _fast(op: Op, options: DetectionOptions, table: Value, scores: _Scores) -> list[Value]:
    """One suppression, by each anchor's best score. Returns the arguments of `_in_slots`."""
    rounds, iou_threshold = min(options.max_detections, table.shape[1]), options.iou_threshold
    best = op.apply(lambda keys: keys.detach().amax(1).float(), scores.keys)
    op.leave_nan_to_litert(Operand(op[1].spec, best))
    if op[1].dtype is DType.FLOAT32:
        best = op.apply(_nan_as_out, best)

    def suppress(live: Tensor, table: Tensor, out: Tensor) -> Tensor:
        """As one tensor, like our own kernel: each round's score, each round's anchor, and the scores that are left."""
        picked = [live.max(0, keepdim=True)]
        for _ in range(rounds - 1):
            live = _without(live, table.detach(), picked[-1].indices, iou_threshold, out)
            picked.append(live.max(0, keepdim=True))
        return torch.cat(
            [*(pick.values for pick in picked), torch.cat([pick.indices for pick in picked]).float(), live]
        )

    def describe(picks: Tensor, table: Tensor, keys: Tensor, turns: Tensor) -> list[Tensor]:
        best, anchors = picks[:rounds], picks[rounds : 2 * rounds].long()
        rows = columns(keys.T, anchors).T.float()
        largest, classes = partial_sort(rows, turns) if len(turns) > 1 else rows.max(1, keepdim=True)
        boxes = columns(table[:4], anchors).T[:, None].expand(-1, len(turns), -1)
        return [boxes, classes, scores.real(largest), scores.real(best)]

    picks = op.apply(suppress, best, table, op.constant(-inf, DType.FLOAT32))
    spec = Suppress(
        positions=picks.shape[0], channels=1, boxes=table.shape[1], rounds=rounds, iou_threshold=iou_threshold
    )
    op.offer(picks, lambda: None if best.known or table.known else KernelOption(spec, [best, table]))
    turns = op.constant(wrong_turns(min(options.classes_per_detection, options.classes)))
    return op.apply_many(describe, picks, table, scores.keys, turns)


def _regular(op: Op, options: DetectionOptions, table: Value, scores: _Scores) -> list[Value]:
    """A suppression within each class. Returns the arguments of `_in_slots`.

    Each round picks the best box of any class and suppresses in that class alone. That gives the best of all classes'
    own suppressions, in as many rounds as there are detections.
    """
    count, quota = table.shape[1], options.detections_per_class
    rounds = min(options.max_detections, options.classes * min(count, quota))
    are_codes = scores.keys.tensor.dtype is torch.uint8

    def by_class(keys: Tensor) -> Tensor:
        # Half precision holds every code, and -inf.
        copy = keys.T.to(torch.float16 if are_codes else torch.float32, memory_format=torch.contiguous_format)
        return copy if are_codes else _nan_as_out(copy).contiguous()

    def suppress(live: Tensor, table: Tensor, out: Tensor, labels: Tensor) -> list[Tensor]:
        live, out = live.detach(), out.to(live.dtype)
        best, taken = live.amax(1), torch.zeros_like(labels)
        picked = []
        for turn in range(rounds):
            score, label = best.max(0, keepdim=True)
            row = columns(live.T, label)[:, 0]
            anchor = row.argmax(0, keepdim=True)
            picked.append((score, label, anchor))
            if turn == rounds - 1:
                break
            row = _without(row, table.detach(), anchor, options.iou_threshold, out)
            # The first round makes the copy that the others change, and which `vmap` then knows to differ by sample.
            live = (live.index_put_ if turn else live.index_put)((label,), row[None])
            is_label = labels == label
            best = torch.where(is_label, row.amax(), best)
            if quota < rounds:
                taken = taken + is_label
                best = torch.where(taken < quota, best, out)
        return [torch.cat(column) for column in zip(*picked, strict=True)]

    def describe(best: Tensor, classes: Tensor, anchors: Tensor, table: Tensor, keys: Tensor) -> list[Tensor]:
        # Read again, so that gradients reach the scores.
        own = columns(keys.T, anchors).T.gather(1, classes[:, None])
        return [columns(table[:4], anchors).T[:, None], classes[:, None], scores.real(own), scores.real(best)]

    out, labels = op.constant(-inf, DType.FLOAT32), op.constant(np.arange(options.classes))
    picks = op.apply_many(suppress, op.apply(by_class, scores.keys), table, out, labels)
    return op.apply_many(describe, *picks, table, scores.keys)


def _nan_as_out(scores: Tensor) -> Tensor:
    return scores.nan_to_num(-inf, inf, -inf)


def _without(live: Tensor, table: Tensor, pick: Tensor, iou_threshold: float, out: Tensor) -> Tensor:
    """The scores with the picked box out, and all that overlap it too much."""
    return torch.where(overlaps(table, pick) > iou_threshold, out, live).index_put_((pick,), out)


def _in_slots(options: DetectionOptions, boxes: Tensor, classes: Tensor, scores: Tensor, best: Tensor) -> list[Tensor]:
    """The outputs, from boxes, classes and scores by round and rank of class, and from each round's best score."""
    is_found, zero = best >= options.score_threshold, best.new_zeros(())
    slots = options.max_detections * options.classes_per_detection
    layout = (slots, 1) if options.is_regular else (options.max_detections, options.classes_per_detection)
    masked = (
        torch.where(is_found[:, None, None], boxes, zero),
        torch.where(is_found[:, None], classes, zero),
        torch.where(is_found[:, None], scores, zero),
    )
    lists = [zero_padded(x, *layout).reshape(1, slots, *x.shape[2:]) for x in masked]
    return [*lists, is_found.sum(0, keepdim=True, dtype=torch.float32)]
