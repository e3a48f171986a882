"""Operator fusion while tracing.

Each node is lowered by itself first. Rules then record facts about its result, and where these complete a pattern, add
one step that computes it from the pattern's inputs. A stage drops the steps whose results nothing reads.
"""

from collections import Counter
from dataclasses import replace
from functools import cache

from litesplit.engine.runtime.ops.context import Op, Value
from litesplit.engine.runtime.ops.lowering import lower
from litesplit.engine.runtime.passes.fusion import attention, folding, formulas
from litesplit.engine.runtime.passes.fusion.lowered_node import LoweredNode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Graph

_FLOAT_RULES = folding.RULES, attention.RULES, formulas.RULES
_OPS_WITH_RULES = set().union(folding.ANY_TYPE_RULES, *_FLOAT_RULES)


class Fuser:
    def __init__(self) -> None:
        self._reads = cache(_count_reads)

    def lower(self, op: Op) -> list[Value]:
        folding.absorb_padding(op)
        if op.node.op not in _OPS_WITH_RULES:
            return lower(op)
        operands = [operand and replace(operand) for operand in op.operands]
        (result,) = lower(op)
        if result.known or any(operand and operand.value.slot == result.slot for operand in operands):
            return [result]
        lowered = LoweredNode(op=op, operands=operands, result=result, reads=self._reads(op.graph))
        is_float = op.output.dtype is DType.FLOAT32 and operands[0] and operands[0].dtype is DType.FLOAT32
        for rules in folding.ANY_TYPE_RULES, *(_FLOAT_RULES if is_float else ()):
            if (rule := rules.get(op.node.op)) and (fused := rule(lowered)):
                return [fused]
        return [result]


def _count_reads(graph: Graph) -> Counter[int]:
    read = (tensor for node in graph.nodes if node.op != "SHAPE" for tensor in node.inputs)
    return Counter((*read, *graph.outputs))
