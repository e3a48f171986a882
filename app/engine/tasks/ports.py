"""A signature's inputs and outputs, with what the metadata and the graph say of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.graph import Node, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.metadata import Metadata, TensorMetadata

# These hand on their first input's values.
_PASSING = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "QUANTIZE", "DEQUANTIZE", "CAST"})


@dataclass(frozen=True, slots=True)
class Port:
    name: str
    tensor: Tensor
    metadata: TensorMetadata
    # The node that computes an output's values, and which of its results they are.
    producer: Node | None = None
    slot: int = 0

    @property
    def shape(self) -> Shape:
        return self.tensor.declared_shape

    @property
    def op(self) -> str:
        return self.producer.op if self.producer else ""

    @property
    def is_numeric(self) -> bool:
        return self.tensor.dtype.numpy.kind in "biuf"

    @property
    def vector_length(self) -> int:
        """The length of its only axis, apart from a batch axis and those of length 1. It is 0 for any other shape."""
        sizes = [size for axis, size in enumerate(self.shape) if size != 1 and (axis or size != -1)] or [1]
        return max(sizes[0], 0) if len(sizes) == 1 and self.shape and self.is_numeric else 0


@dataclass(frozen=True, slots=True)
class Ports:
    # Both are in the graph's order, which is the metadata's.
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    metadata: Metadata


def ports_of(model: TfliteModel, signature: Signature, metadata: Metadata) -> Ports:
    graph = model.graphs[signature.subgraph]
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    order = {index: position for position, index in enumerate((*graph.inputs, *graph.outputs))}

    def port(name: str, index: int) -> Port:
        source, seen = index, set()
        while (node := producers.get(source)) and node.op in _PASSING and node.inputs and source not in seen:
            seen.add(source)
            source = node.inputs[0]
        slot = node.outputs.index(source) if node else 0
        return Port(name, graph.tensors[index], metadata.of(signature.subgraph, index), node, slot)

    inputs, outputs = (
        [port(name, index) for name, index in sorted(side.items(), key=lambda item: order.get(item[1], 0))]
        for side in (signature.inputs, signature.outputs)
    )
    return Ports(inputs, outputs, metadata if signature.subgraph == 0 else Metadata())
