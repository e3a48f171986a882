"""Building a graph by hand: for passes, examples, benchmarks and tests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litesplit.engine.tflite.constants import encode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import NO_ORIGIN, Graph, Node, Quantization, Tensor
from litesplit.engine.tflite.schema import OPERATOR_CODES, options_table


def affine(scale: Any, zero_point: Any = 0, axis: int = 0) -> Quantization:
    scales = np.atleast_1d(np.asarray(scale, np.float32))
    return Quantization(scales, np.broadcast_to(np.asarray(zero_point, np.int64), scales.shape).copy(), axis)


def make_node(op: str, inputs: Sequence[int], outputs: Sequence[int], **options: Any) -> Node:
    """A node with the schema's defaults. Keywords name its options, or other fields of `Node`."""
    fields = {name: options.pop(name) for name in Node.__slots__ if name in options}
    table = options_table(op)
    defaults = table.defaults if table else {}
    if table and (unknown := options.keys() - defaults.keys()):
        raise TypeError(f"{op} has no option {sorted(unknown)}")
    fields.setdefault("is_custom", op not in OPERATOR_CODES)
    fields.setdefault("origin", NO_ORIGIN)
    return Node(op=op, inputs=tuple(inputs), outputs=tuple(outputs), options=defaults | options, **fields)


class GraphBuilder:
    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self.nodes: list[Node] = []
        self.inputs: list[int] = []

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def tensor(self, shape: Sequence[int] = (), dtype: str = "float32", name: str | None = None, **fields: Any) -> int:
        """Add a tensor and return its index. A -1 in `shape` is stored as 1, with -1 in the shape signature."""
        if -1 in shape:
            fields["shape_signature"] = tuple(shape)
        name = f"t{len(self.tensors)}" if name is None else name
        return self.add(Tensor(name, DType(dtype), tuple(1 if size == -1 else size for size in shape), **fields))

    def input(self, shape: Sequence[int], dtype: str = "float32", name: str | None = None, **fields: Any) -> int:
        self.inputs.append(self.tensor(shape, dtype, name, **fields))
        return self.inputs[-1]

    def constant(self, values: Any, dtype: str = "float32", **fields: Any) -> int:
        array = np.asarray(values, DType(dtype).numpy)
        return self.tensor(array.shape, dtype, data=encode(array, DType(dtype)), **fields)

    def node(self, op: str, inputs: Sequence[int], outputs: Sequence[int], **options: Any) -> None:
        self.nodes.append(make_node(op, inputs, outputs, **options))

    def op(self, op: str, *inputs: int, shape: Sequence[int] | None = None, dtype: str = "", **options: Any) -> int:
        """Add a node with one output and return that tensor, which has the first input's type and shape by default."""
        first = self.tensors[inputs[0]]
        quantization = options.pop("quantization", None if dtype else first.quantization)
        shape = first.declared_shape if shape is None else shape
        output = self.tensor(shape, dtype or first.dtype, options.pop("name", None), quantization=quantization)
        self.node(op, inputs, [output], **options)
        return output

    def graph(self, *outputs: int, name: str = "") -> Graph:
        """The graph so far. If no node came from another graph, each one's origin is its position."""
        graph = Graph(
            tensors=tuple(self.tensors), nodes=tuple(self.nodes), inputs=tuple(self.inputs), outputs=outputs, name=name
        )
        return graph.numbered() if all(node.origin == NO_ORIGIN for node in self.nodes) else graph


class GraphEditor(GraphBuilder):
    """A builder that starts from a graph. New nodes go to the end of `nodes`, a list that may be changed freely."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.tensors)
        self.original = graph
        self.nodes, self.inputs, self.outputs = list(graph.nodes), list(graph.inputs), list(graph.outputs)

    def graph(self, *outputs: int, name: str = "") -> Graph:
        """The edited graph, with `self.outputs` and the original's name unless others are given."""
        return replace(
            self.original,
            tensors=tuple(self.tensors),
            nodes=tuple(self.nodes),
            inputs=tuple(self.inputs),
            outputs=outputs or tuple(self.outputs),
            name=name or self.original.name,
        )
