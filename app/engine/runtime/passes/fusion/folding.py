"""Folding padding into windows, scales and biases into weights, and transposes into each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch

from litesplit.engine.runtime.ops.context import Op, Operand, Value
from litesplit.engine.runtime.ops.families.movement import zero_code
from litesplit.engine.runtime.ops.lowering import lower
from litesplit.engine.runtime.ops.routines.quantization import Codes, is_quantized
from litesplit.engine.runtime.passes.fusion.lowered_node import LoweredNode, Rule, is_per_channel
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph, Node
from litesplit.engine.tflite.schema import Padding

# The axis of each operator's weights that runs along the output's channels.
_CHANNEL_AXIS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}


@dataclass(frozen=True, slots=True)
class Padded:
    """A fact: the value is `x` with its two spatial axes padded."""

    x: Value
    spatial: tuple[tuple[int, int], ...]
    # The real number that it is padded with.
    fill_value: float


@dataclass(frozen=True, slots=True)
class Layer:
    """A fact: the value is the result of this convolution or dense layer, with no activation."""

    node: Node
    graph: Graph
    options: Mapping[str, Any]
    x: Operand
    weights: Operand
    bias: Operand | None
    # The tensor that holds its result.
    tensor: int


@dataclass(frozen=True, slots=True)
class Permuted:
    """A fact: the value is `x` with its axes in this order."""

    x: Value
    order: list[int]


def _note_padding(lowered: LoweredNode) -> None:
    op, fill_value = lowered.op, lowered.op.optional(2)
    amounts = op[1].ints()
    if len(amounts) != 8 or any(amounts[:2] + amounts[6:]):
        return
    if fill_value is None or (fill_value.known and op.output.dtype in (DType.FLOAT32, DType.INT8, DType.UINT8)):
        real = (lowered[2].tensor.item() - zero_code(op)) if fill_value else 0
        spatial = (amounts[2], amounts[3]), (amounts[4], amounts[5])
        lowered.result.add_fact(Padded(lowered[0].without_facts(), spatial, real))


def absorb_padding(op: Op) -> None:
    """Merge a preceding PAD into a window operator that is about to be lowered.

    The fill value must be that of the operator's own padding: zero, or minus infinity for a maximum.
    """
    neutral = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "MAX_POOL_2D": -inf}.get(op.node.op)
    if neutral is None or op.options["padding"] != Padding.VALID or not (x := op.optional(0)):
        return
    padded = x.value.fact(Padded)
    is_real = x.dtype is DType.FLOAT32 or is_quantized(x.spec)
    if padded and padded.fill_value == neutral and is_real and 0 not in padded.x.shape:
        op.operands[0] = Operand(x.spec, padded.x)
        op.options = {**op.options, "padding": padded.spatial}


def _note_layer(lowered: LoweredNode) -> None:
    op = lowered.op
    x, weights, bias = (*lowered.operands, None)[:3]
    assert x and weights
    has_constant_weights = all(part.value.is_static and part.dtype is DType.FLOAT32 for part in (weights, bias) if part)
    if has_constant_weights and not op.activation:
        x = Operand(x.spec, x.value.without_facts())
        tensor = op.node.outputs[0]
        layer = Layer(node=op.node, graph=op.graph, options=op.options, x=x, weights=weights, bias=bias, tensor=tensor)
        lowered.result.add_fact(layer)


def _fold_into_layer(lowered: LoweredNode) -> Value | None:
    """The preceding layer lowered again with this node's constant folded into its weights and bias, or None."""
    op, name = lowered.op, lowered.op.node.op
    side = int(lowered[0].known and name in ("ADD", "MUL"))
    layer = lowered[side].fact(Layer)
    if not layer or (layer.graph, layer.tensor) != (op.graph, op.node.inputs[side]) or not lowered.is_sole_reader(side):
        return None
    constant = lowered[1 - side]
    shape = lowered.result.shape
    if shape != lowered[side].shape or not constant.is_static or not is_per_channel(constant, shape):
        return None
    if name == "DIV" and not constant.tensor.all():
        return None
    if name in ("MUL", "DIV") and op.recorder.has_kernels and Codes in layer.weights.value.facts:
        # Scaled weights would no longer be their codes, and so could not stay packed.
        return None
    combine: Callable[..., torch.Tensor] = getattr(torch, name.lower())
    weights, bias = layer.weights, layer.bias
    axis = _CHANNEL_AXIS[layer.node.op]

    def folded_bias(old: torch.Tensor | None, constant: torch.Tensor) -> torch.Tensor:
        return combine(torch.zeros(shape[-1]) if old is None else old.reshape(-1), constant.reshape(-1))

    def folded_weights(old: torch.Tensor, constant: torch.Tensor) -> torch.Tensor:
        return combine(old.movedim(axis, -1), constant.reshape(-1)).movedim(-1, axis).contiguous()

    if name in ("MUL", "DIV"):
        weights = Operand(weights.spec, op.prepare(folded_weights, weights, constant))
    bias = Operand(replace(weights.spec, shape=shape[-1:]), op.prepare(folded_bias, bias, constant))
    folded = Op(
        layer.node, op.graph, operands=[replace(part) for part in (layer.x, weights, bias)], recorder=op.recorder
    )
    folded.options = {**layer.options, "fused_activation_function": op.activation}
    (result,) = lower(folded)
    if op.activation:
        return result
    return result.add_fact(replace(layer, weights=weights, bias=bias, tensor=op.node.outputs[0]))


def _merge_transposes(lowered: LoweredNode) -> Value | None:
    x, order = lowered[0], [axis % len(lowered[0].shape) for axis in lowered.op[1].ints()]
    if not (earlier := x.fact(Permuted)):
        lowered.result.add_fact(Permuted(x.without_facts(), order))
        return None
    merged = [earlier.order[axis] for axis in order]
    if merged == sorted(merged):
        return earlier.x
    permuted = replace(lowered.op.apply(lambda x: x.permute(merged), earlier.x), needs_float32=x.needs_float32)
    return permuted.add_fact(Permuted(earlier.x, merged))


ANY_TYPE_RULES: dict[str, Rule] = {"PAD": _note_padding, "PADV2": _note_padding, "TRANSPOSE": _merge_transposes}
RULES: dict[str, Rule] = {
    **dict.fromkeys(_CHANNEL_AXIS, _note_layer),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), _fold_into_layer),
}
