"""Recognising attention: a product, perhaps scaled and masked, then a softmax and another product."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch.nn import functional

from litesplit.engine.options import Precision
from litesplit.engine.runtime.ops.context import Value
from litesplit.engine.runtime.passes.fusion.lowered_node import LoweredNode, Rule, is_scalar
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.schema import RESHAPING

# Acts as minus infinity in a softmax, and does not overflow half precision when a score is added.
_MASKED = torch.finfo(torch.float16).min / 2


@dataclass(frozen=True, slots=True)
class Scores:
    """A fact: the value is the product of queries and keys, perhaps scaled, masked and normalised."""

    queries: Value
    keys: Value
    # Whether the keys are stored with their depth last.
    keys_by_row: bool
    # The shape in which the mask was added.
    shape: Shape
    scale: float = 1
    mask: Value | None = None
    is_normalized: bool = False


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # The fused kernels write heads next to each other, which is what the model asks for next.
    return attended.transpose(1, 2).contiguous()


# An operator of our own so that it can have a batching rule, which torch's fused kernels partly lack.
_attend_operator = torch.library.custom_op("litesplit::attend", _attend, mutates_args=())


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Attention with the heads after the positions. Only the plain function has a derivative."""
    needs_gradients = any(x is not None and x.requires_grad for x in (q, k, v, mask))
    attended: torch.Tensor = (_attend if needs_gradients else _attend_operator)(q, k, v, mask, scale)
    return attended


@_attend_operator.register_fake
def _attend_fake(q: torch.Tensor, _k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@_attend_operator.register_vmap
def _attend_batching_rule(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[torch.Tensor, int]:
    *tensors, scale = args
    rows: list[Any] = [
        x if x is None else x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=False)
    ]
    batch = (info.batch_size, rows[0].shape[1])
    q, k, v, mask = (x if x is None else x.expand(*batch, *x.shape[2:]).flatten(0, 1) for x in rows)
    assert q is not None and k is not None and v is not None
    return attend(q, k, v, mask, scale).unflatten(0, batch), 0


def _product(lowered: LoweredNode) -> Value | None:
    x, y = lowered[0], lowered[1]
    options = lowered.op.options
    if options["adj_x"] or x.shape[:-2] != y.shape[:-2] or 0 in x.shape + y.shape or lowered.op[1].spec.is_constant:
        return None
    if any(operand and operand.dtype is not lowered.op.output.dtype for operand in lowered.operands):
        return None
    scores = x.fact(Scores)
    if scores and scores.is_normalized and lowered.is_sole_reader(0):
        return _attention(lowered, scores)
    if len(x.shape) <= 4 and not x.known:
        queries, keys = (lowered.op[position].value.without_facts() for position in (0, 1))
        lowered.result.add_fact(Scores(queries, keys, keys_by_row=options["adj_y"], shape=lowered.result.shape))
    return None


def _track_scores(lowered: LoweredNode) -> None:
    name = lowered.op.node.op
    side = int(name in ("ADD", "MUL") and not lowered[0].fact(Scores))
    scores, shape = lowered[side].fact(Scores), lowered.result.shape
    if not scores or lowered.op.activation or not lowered.is_sole_reader(side):
        return
    if shape[-2:] != scores.shape[-2:] or prod(shape) != prod(scores.shape) or len(shape) > 4:
        return
    is_plain = not scores.is_normalized and not scores.mask
    if name in RESHAPING:
        lowered.result.add_fact(scores if scores.mask else replace(scores, shape=max(scores.shape, shape, key=len)))
    elif name == "SOFTMAX" and not scores.is_normalized and lowered.op.options["beta"] == 1:
        lowered.result.add_fact(replace(scores, is_normalized=True))
    elif name == "ADD" and is_plain:
        lowered.result.add_fact(replace(scores, mask=lowered[1 - side].without_facts(), shape=shape))
    elif name in ("MUL", "DIV") and is_plain and is_scalar(lowered[1 - side]) and lowered[1 - side].tensor.item() > 0:
        factor = lowered[1 - side].tensor.item() ** (1 if name == "MUL" else -1)
        lowered.result.add_fact(replace(scores, scale=scores.scale * factor))


def _attention(lowered: LoweredNode, scores: Scores) -> Value:
    op, result = lowered.op, lowered.result.shape
    scale, mask = scores.scale, scores.mask
    heads = (1, 1, *scores.shape[:-2])[-2:]
    keys_by_row, values_by_row = scores.keys_by_row, not op.options["adj_y"]
    # Fused kernels differ from LiteRT on a row that is wholly masked.
    is_unfused = mask is not None and op.precision is Precision.EXACT
    if mask and op.precision is Precision.FP16:
        mask = op.apply(lambda mask: mask.clamp(_MASKED, -_MASKED).half(), mask)

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        parts = q, k if keys_by_row else k.mT, v if values_by_row else v.mT
        q, k, v = (x.reshape(*heads, *x.shape[-2:]) for x in parts)
        if mask is not None:
            if is_unfused:
                return (torch.add(mask, q @ k.mT, alpha=scale).softmax(-1) @ v).reshape(result)
            mask = mask.reshape((1, 1, 1, 1, *mask.shape)[-4:]).expand(-1, -1, q.shape[2], k.shape[2])
        return attend(q, k, v, mask, scale).transpose(1, 2).reshape(result)

    return op.apply(attention, scores.queries, scores.keys, op[1], mask)


RULES: dict[str, Rule] = {
    "BATCH_MATMUL": _product,
    **dict.fromkeys((*RESHAPING, "MUL", "DIV", "ADD", "SOFTMAX"), _track_scores),
}
