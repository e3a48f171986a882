"""What each node costs: its multiply-accumulates, and the bytes that it reads and writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.grouping import Partition
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import ABSENT, Node, TfliteModel

# Replies must stay within JSON's 64-bit integers, whatever shapes a file declares.
_MAX_COUNT = 1 << 44


class _Shapes:
    """A node's input shapes by position, and the size of its first output. A missing operand has no elements."""

    def __init__(self, node: Node, shapes: Sequence[Shape]) -> None:
        self.node = node
        self._shapes = shapes
        self.result = prod(self._at(node.outputs, 0))

    def _at(self, indices: Sequence[int], position: int) -> Shape:
        return self._shapes[indices[position]] if position < len(indices) and indices[position] != ABSENT else (0,)

    def __getitem__(self, position: int) -> Shape:
        return self._at(self.node.inputs, position)


def _transposed(image: int, weights: int) -> Callable[[_Shapes], int]:
    return lambda s: prod(s[image][:-1]) * prod(s[weights])


def _recurrent(*weights: int) -> Callable[[_Shapes], int]:
    return lambda s: prod(s[0][:-1]) * sum(prod(s[position]) for position in weights)


def _matmul(s: _Shapes) -> int:
    return s.result * prod(s[0][-2:-1] if s.node.options["adj_x"] else s[0][-1:])


_LSTM_WEIGHTS = (*range(1, 9), 16)
_MACS: dict[str, Callable[[_Shapes], int]] = {
    "CONV_2D": lambda s: s.result * prod(s[1][1:]),
    "DEPTHWISE_CONV_2D": lambda s: s.result * prod(s[1][:-1]),
    "CONV_3D": lambda s: s.result * prod(s[1][:-1]),
    "FULLY_CONNECTED": lambda s: s.result * prod(s[1][-1:]),
    "BATCH_MATMUL": _matmul,
    "TRANSPOSE_CONV": _transposed(2, 1),
    "CONV_3D_TRANSPOSE": _transposed(2, 1),
    "Convolution2DTransposeBias": _transposed(0, 1),
    "SVDF": _recurrent(1, 2),
    "RNN": _recurrent(1, 2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2),
    "BIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2, 5, 6),
    "LSTM": lambda s: _recurrent(*((2,) if s.node.options["kernel_type"] else _LSTM_WEIGHTS))(s),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(*_LSTM_WEIGHTS),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(*_LSTM_WEIGHTS, *range(18, 26), 33),
}


@dataclass(frozen=True, slots=True)
class GraphCost:
    macs: Sequence[int]
    bytes: Sequence[int]
    # Each node's work: its multiply-accumulates, or its bytes if the whole model has no multiply-accumulates.
    work: Sequence[int]
    # The bytes that each tensor costs on every run if it crosses between devices: 0 for weights.
    transfer_bytes: Sequence[int]

    def boundary_bytes(self, partition: Partition) -> int:
        return sum(self.transfer_bytes[tensor] for tensor in partition.inputs + partition.outputs)


def total(values: Sequence[int], nodes: Iterable[int]) -> int:
    return sum(values[node] for node in nodes)


def model_cost(model: TfliteModel, check: DelegateCheck) -> list[GraphCost]:
    costs = [_graph_cost(model, index, check) for index in range(len(model.graphs))]
    return costs if any(any(cost.macs) for cost in costs) else [replace(cost, work=cost.bytes) for cost in costs]


def _graph_cost(model: TfliteModel, index: int, check: DelegateCheck) -> GraphCost:
    graph = model.graphs[index]
    shapes = [check.shapes.get((index, i), tensor.shape) for i, tensor in enumerate(graph.tensors)]
    sizes = [clamped((prod(shape) * t.dtype.bits + 7) // 8) for t, shape in zip(graph.tensors, shapes, strict=True)]
    transfer_bytes = [0 if tensor.data is not None else size for tensor, size in zip(graph.tensors, sizes, strict=True)]
    folded = constant_nodes(graph)
    macs, moved = [0] * len(graph.nodes), [0] * len(graph.nodes)
    for position, node in enumerate(graph.nodes):
        if position in folded:
            for tensor in set(node.outputs) - {ABSENT}:
                transfer_bytes[tensor] = 0
            continue
        if node.op in _MACS and node.is_custom != node.op.isupper():
            macs[position] = clamped(_MACS[node.op](_Shapes(node, shapes)))
        moved[position] = clamped(sum(sizes[tensor] for tensor in node.inputs + node.outputs if tensor != ABSENT))
    return GraphCost(macs=macs, bytes=moved, work=macs, transfer_bytes=transfer_bytes)


def clamped(count: int) -> int:
    return count if 0 <= count < _MAX_COUNT else _MAX_COUNT * (count > 0)
