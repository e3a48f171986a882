"""Operators that call subgraphs. A call is inlined if its control flow is known, and run from the host if not."""

from collections.abc import Callable, Sequence

import torch

from litesplit.engine.runtime.ops.context import NeedsHost, NeedsValue, Op, Value
from litesplit.engine.runtime.ops.registry import lowers

Call = Callable[[int, Sequence[torch.Tensor]], Sequence[torch.Tensor]]
_MAX_UNROLLED_ITERATIONS = 2048


def _inlined(op: Op, subgraph: int, first: int) -> list[Value]:
    """The results of inlining the subgraph on the node's inputs from position `first` on."""
    try:
        return op.recorder.inline(subgraph, [operand.value for operand in op.inputs[first:]])
    except (NeedsValue, NeedsHost):
        raise NeedsHost(lambda call, *tensors: call(subgraph, tensors[first:])) from None


@lowers("STABLEHLO_COMPOSITE", by=None)
def composite(op: Op) -> list[Value]:
    return _inlined(op, op.options["decomposition_subgraph_index"], 0)


@lowers("IF", by=None)
def branch(op: Op) -> list[Value]:
    return _inlined(op, op.options["then_subgraph_index" if op[0].item() else "else_subgraph_index"], 1)


@lowers("WHILE", by=None)
def loop(op: Op) -> list[Value]:
    condition, body = op.options["cond_subgraph_index"], op.options["body_subgraph_index"]

    def host_loop(call: Call, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        carried: Sequence[torch.Tensor] = tensors
        while call(condition, carried)[0].item():
            carried = call(body, carried)
        return carried

    values = [operand.value for operand in op.inputs]
    try:
        for _ in range(_MAX_UNROLLED_ITERATIONS):
            continues = op.recorder.inline(condition, values)[0]
            if not continues.known or not op.recorder.can_unroll():
                break
            if not continues.tensor.item():
                return values
            values = op.recorder.inline(body, values)
    except (NeedsValue, NeedsHost):
        pass
    raise NeedsHost(host_loop)
