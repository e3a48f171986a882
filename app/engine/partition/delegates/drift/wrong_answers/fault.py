"""A known fault of the accelerator: a condition on a claimed node, in the graph as the accelerator sees it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from litesplit.engine.partition.constants import fp16_weight_nodes
from litesplit.engine.partition.delegates.drift.wrong_answers.signs import non_negative_tensors
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Node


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
        return non_negative_tensors(self.graph)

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


# Says in words how a claimed node meets the condition, or gives None.
Condition = Callable[[DelegatedGraph, Node], str | None]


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
