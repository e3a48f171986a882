"""The form of the accelerator's known faults: conditions on a claimed node, in the graph as the accelerator sees it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from litesplit.engine.partition.constants import fp16_weight_nodes
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor
from litesplit.engine.tflite.schema import Activation

RECTIFIERS = (Activation.RELU, Activation.RELU6)
_NEVER_NEGATIVE = {
    *("ABS", "EXP", "RSQRT", "SQRT", "SQUARE", "SQUARED_DIFFERENCE"),
    *("LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1", "SOFTMAX"),
}
_FOLLOWS_FIRST_INPUT = {
    *("CAST", "DEQUANTIZE", "QUANTIZE", "GELU", "HARD_SWISH", "LEAKY_RELU", "POW", "TANH"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"),
    *("GATHER", "SLICE", "SPLIT_V", "STRIDED_SLICE", "UNPACK"),
    *("MIRROR_PAD", "PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TILE"),
}
_FOLLOWS_ALL_INPUTS = {"ADD", "CONCATENATION", "DIV", "MINIMUM", "MUL", "PACK"}


class DelegatedGraph:
    """A graph's claimed nodes. Tensors are indices. Float16 weights are constants, and their DEQUANTIZE is no node."""

    def __init__(self, graph: Graph, claimed: Iterable[int]) -> None:
        unpacking = fp16_weight_nodes(graph)
        self.graph = graph
        self.tensors = graph.tensors
        self.nodes = {position: graph.nodes[position] for position in sorted(claimed) if position not in unpacking}
        self._stored = {node.outputs[0]: node.inputs[0] for node in unpacking.values()}
        self._claimed = set(self.nodes.values())
        self._writers = {index: node for node in graph.nodes for index in node.outputs}
        self._readers: dict[int, list[Node]] = defaultdict(list)
        # What the model gives out, and what the CPU reads.
        self.outputs = set(graph.outputs)
        for node in graph.nodes:
            if node not in self._claimed:
                self.outputs.update(node.inputs)
                continue
            for index in dict.fromkeys(node.inputs):
                self._readers[index].append(node)

    @cached_property
    def non_negative(self) -> set[int]:
        """The tensors that can hold no negative value, whatever the model's inputs are."""
        found = {index for index, tensor in enumerate(self.tensors) if tensor.dtype is DType.BOOL}

        def holds(index: int) -> bool:
            return index in found or (index != ABSENT and _is_non_negative_constant(self.tensors[index]))

        for node in self.graph.nodes:
            if (
                node.op in _NEVER_NEGATIVE
                or node.options.get("fused_activation_function") in RECTIFIERS
                or (node.op == "MUL" and len(set(node.inputs)) == 1)
                or (node.op == "MAXIMUM" and any(map(holds, node.inputs)))
                or (node.op == "SPLIT" and any(map(holds, node.inputs[1:])))
                or (node.op in _FOLLOWS_FIRST_INPUT and any(map(holds, node.inputs[:1])))
                or (node.op in _FOLLOWS_ALL_INPUTS and all(map(holds, node.inputs)))
            ):
                found.update(node.outputs)
        return found

    def shape(self, index: int) -> list[int]:
        return list(self.tensors[index].shape)

    def dtype(self, index: int) -> DType:
        """The type in which the accelerator reads the tensor."""
        return self.tensors[self._stored.get(index, index)].dtype

    def is_quantized(self, index: int) -> bool:
        return bool(self.tensors[index].quantization or self.tensors[index].blocks)

    def is_constant(self, index: int) -> bool:
        return index != ABSENT and (index in self._stored or self.tensors[index].is_constant)

    def is_runtime(self, index: int) -> bool:
        return index != ABSENT and not self.is_constant(index)

    def values(self, index: int) -> Array:
        return decode(self.tensors[self._stored.get(index, index)])

    def writer(self, index: int) -> Node | None:
        """The claimed node that writes the tensor."""
        node = self._writers.get(index)
        return node if node in self._claimed else None

    def cpu_writer(self, index: int) -> Node | None:
        """The node that writes the tensor, if it is not claimed."""
        node = self._writers.get(index)
        return None if node in self._claimed else node

    def readers(self, index: int) -> list[Node]:
        """The claimed nodes that read the tensor."""
        return self._readers.get(index, [])

    def only_reader(self, index: int) -> Node | None:
        readers = self.readers(index)
        return readers[0] if len(readers) == 1 else None


def _is_non_negative_constant(tensor: Tensor) -> bool:
    is_float = tensor.dtype in (DType.FLOAT32, DType.FLOAT16)
    return tensor.is_constant and is_float and not tensor.sparsity and bool(np.all(decode(tensor) >= 0))


# Yields, in words, each way in which a claimed node meets the condition. The first is reported.
Condition = Callable[[DelegatedGraph, Node], Iterator[str]]


@dataclass(frozen=True, slots=True)
class Fault:
    slug: str
    # Empty for every operator.
    ops: frozenset[str]
    condition: Condition
    remedy: str


def fault(ops: str, remedy: str) -> Callable[[Condition], Fault]:
    """Make a fault of a condition, whose name becomes the slug. Slugs are public, so the name must not change."""
    return lambda check: Fault(slug=check.__name__, ops=frozenset(ops.split()), condition=check, remedy=remedy)
