"""A graph while rewrites copy it, and the node being rewritten, with the methods that add nodes in its place."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.mobile.fix.editing.pruning import without_dead_nodes
from litesplit.engine.mobile.fix.editing.versions import lowest_version
from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.tflite.builder import GraphBuilder, make_node
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import Array, DType, Shape
from litesplit.engine.tflite.extract import rewire
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor, TfliteModel
from litesplit.engine.tflite.schema import RESHAPING, TENSOR_TYPES

# How many nodes in a row are followed back to constants.
_MAX_FOLD_DEPTH = 200


class Draft(GraphBuilder):
    """The copy of a subgraph. Tensors are only ever added, so an index means the same in it as in the original."""

    def __init__(
        self, model: TfliteModel, subgraph: int, *, unsettled: set[int], masks: set[int], evaluator: Evaluator
    ) -> None:
        """`unsettled` tensors have shapes that only a run tells, and `masks` are floats that hold only 0 and 1."""
        super().__init__((graph := model.graphs[subgraph]).tensors)
        self.model = model
        self.original = graph
        self.evaluator = evaluator
        self.unsettled = unsettled
        self.masks = masks
        named = (t for each in model.signatures if each.subgraph == subgraph for t in each.outputs.values())
        self.outputs = {*graph.outputs, *named}
        self.writers: dict[int, Node] = {}
        # Tensors that no node writes any more, with those that hold their values.
        self.substitutes: dict[int, int] = {}
        self.readers = graph.readers()

    def rewired(self, node: Node) -> Node:
        return rewire(node, self.substitutes)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.writers.update((tensor, node) for tensor in node.outputs if tensor != ABSENT)

    def truncate(self, nodes: int, tensors: int) -> None:
        """Remove the latest nodes and tensors, so that these many of each remain."""
        for tensor in (tensor for node in self.nodes[nodes:] for tensor in node.outputs):
            self.writers.pop(tensor, None)
        for marked in self.masks, self.unsettled:
            marked.difference_update(range(tensors, len(self.tensors)))
        del self.nodes[nodes:], self.tensors[tensors:]

    def finished(self) -> Graph:
        graph = replace(self.original, tensors=tuple(self.tensors), nodes=tuple(self.nodes))
        return without_dead_nodes(graph, self.outputs)


class Declined(Exception):
    """The rewrite does not apply to this node."""


def require(holds: object) -> None:
    if not holds:
        raise Declined


def same_quantization(first: Tensor, second: Tensor) -> bool:
    a, b = first.quantization, second.quantization
    if not a or not b:
        return a is b
    return np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point)


class Site:
    """The node that a rewrite replaces. Tensors are indices, and a method declines what only a run could tell."""

    def __init__(self, draft: Draft, node: Node) -> None:
        self.draft = draft
        self.node = node
        self.options = node.options
        # Outputs of the node, with the tensors that later nodes read in their place.
        self.for_readers: dict[int, int] = {}
        self._values: dict[int, Tensor | None] = {}

    def __getitem__(self, position: int) -> int:
        require(position < len(self.node.inputs) and self.node.inputs[position] != ABSENT)
        return self.node.inputs[position]

    @property
    def result(self) -> int:
        require(self.node.outputs)
        return self.node.outputs[0]

    def tensor(self, x: int) -> Tensor:
        return self.draft.tensors[x]

    def shape(self, x: int) -> Shape:
        require(x not in self.draft.unsettled)
        return self.tensor(x).shape

    def rank(self, x: int) -> int:
        return len(self.shape(x))

    def dtype(self, x: int) -> DType:
        return self.tensor(x).dtype

    def is_float(self, *tensors: int) -> bool:
        return all(self.dtype(x) is DType.FLOAT32 for x in tensors)

    def axis(self, x: int, axis: int) -> int:
        """The axis of `x`, counted from the front."""
        require(-self.rank(x) <= axis < self.rank(x))
        return axis % self.rank(x)

    def source(self, x: int, *ops: str) -> int | None:
        """The first input of the node that writes `x`, if that is one of these operators."""
        writer = self.draft.writers.get(x)
        first = writer.inputs[0] if writer and writer.op in ops and writer.inputs else ABSENT
        return None if first == ABSENT else first

    def stored(self, x: int) -> int | None:
        """The constant that holds `x` in the file, which is smaller if a DEQUANTIZE widens it."""
        source = self.source(x, "DEQUANTIZE")
        return next((t for t in (x, source) if t is not None and self.tensor(t).is_constant), None)

    def scalar(self, x: int) -> float | None:
        """The value of `x`, if it is one stored float."""
        is_one = self.is_float(x) and self.stored(x) is not None and self.tensor(x).size == 1
        return float(self.array(x).item()) if is_one else None

    def unreshaped(self, x: int) -> int:
        """The tensor that `x` is, in whatever shape it was computed."""
        while (source := self.source(x, *RESHAPING)) is not None:
            x = source
        return x

    def is_stored_scalar(self, x: int) -> bool:
        return not self.shape(x) and self.stored(x) is not None

    def as_constant(self, x: int, depth: int = 0) -> Tensor | None:
        """`x` with its data, if it is a constant or is computed from constants alone."""
        tensor, writer = self.tensor(x), self.draft.writers.get(x)
        if x in self.draft.original.inputs or tensor.is_variable:
            return None
        if tensor.is_constant or not writer:
            return tensor if tensor.is_constant or not tensor.size else None
        if x not in self._values:
            results = self.evaluate(writer, depth + 1) if depth < _MAX_FOLD_DEPTH else None
            self._values[x] = results[writer.outputs.index(x)] if results else None
        return self._values[x]

    def evaluate(self, node: Node, depth: int = 0) -> Sequence[Tensor] | None:
        inputs: list[Tensor | None] = []
        for x in node.inputs:
            inputs.append(None if x == ABSENT else self.as_constant(x, depth))
            if x != ABSENT and not inputs[-1]:
                return None
        outputs = [self.tensor(x) for x in node.outputs]
        return None if ABSENT in node.outputs else self.draft.evaluator(node, inputs, outputs)

    def array(self, x: int) -> Array:
        if not (constant := self.as_constant(x)):
            raise Declined
        return decode(constant) if constant.is_constant else np.zeros(constant.shape, constant.dtype.numpy)

    def ints(self, x: int) -> list[int]:
        require(self.dtype(x).numpy.kind in "iu")
        values: list[int] = self.array(x).ravel().tolist()
        return values

    def constant(self, values: Any, dtype: DType = DType.FLOAT32, **fields: Any) -> int:
        return self.draft.constant(values, dtype, **fields)

    def integers(self, values: Any) -> int:
        require(np.array_equal(values, np.asarray(values, np.int64).astype(np.int32)))
        return self.constant(values, DType.INT32)

    def emit(self, op: str, *inputs: int, shape: Sequence[int], like: int | DType | None = None, **options: Any) -> int:
        """Add a node with one output, whose type and quantisation are those of `like`, or else of the first input."""
        model = Tensor("", like, ()) if isinstance(like, DType) else self.tensor(inputs[0] if like is None else like)
        output = self.draft.tensor(shape, model.dtype, quantization=model.quantization)
        node = make_node(op, inputs, [output], origin=self.node.origin, **options)
        self.draft.append(replace(node, version=lowest_version(node, self.draft.tensors) or 1))
        return output

    def again(
        self, *inputs: int, shape: Sequence[int] | None = None, dtype: DType | None = None, **options: Any
    ) -> int:
        """The node itself on other inputs, and with these options changed."""
        require(len(self.node.outputs) == 1)
        like = self.tensor(self.result)
        shape = self.shape(self.result) if shape is None else shape
        output = self.draft.tensor(shape, dtype or like.dtype, quantization=like.quantization)
        has_options = self.node.has_options or bool(options)
        node = replace(self.node, inputs=inputs, outputs=(output,), options={**self.options, **options})
        version = min(node.version, lowest_version(node, self.draft.tensors) or node.version)
        self.draft.append(replace(node, has_options=has_options, version=version))
        return output

    def apply(self, op: str, *operands: int | float, **options: Any) -> int:
        """An elementwise operator. A float stands for itself, and operands are brought to one rank."""
        tensors = [self.constant(x) if isinstance(x, float) else x for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, tensors))
        like = DType.BOOL if op in COMPARISONS else tensors[-1 if op == "SELECT_V2" else 0]
        return self.emit(op, *(self.with_rank(x, len(shape)) for x in tensors), shape=shape, like=like, **options)

    def with_rank(self, x: int, rank: int) -> int:
        """`x` with leading axes of 1. A constant scalar broadcasts as it is."""
        return x if self.is_stored_scalar(x) else self.reshape(x, (1,) * (rank - self.rank(x)) + self.shape(x))

    def reshape(self, x: int, shape: Sequence[int]) -> int:
        """`x` in that shape. A constant is stored anew in its own type, and a RESHAPE of a RESHAPE is one."""
        shape = tuple(shape)
        require(prod(shape) == prod(self.shape(x)))
        while self.shape(x) != shape and (source := self.source(x, *RESHAPING)) is not None:
            if source in self.draft.unsettled or not same_quantization(self.tensor(source), self.tensor(x)):
                break
            x = source
        if self.shape(x) == shape:
            return x
        stored = self.stored(x)
        tensor = self.tensor(x if stored is None else stored)
        require(not (tensor.sparsity or tensor.blocks or tensor.has_channel_scales))
        if stored is None:
            return self.emit("RESHAPE", x, self.integers(shape), shape=shape, has_options=False)
        reshaped = self.draft.add(
            replace(tensor, name=f"t{len(self.draft.tensors)}", shape=shape, shape_signature=None)
        )
        return reshaped if stored == x else self.emit("DEQUANTIZE", reshaped, shape=shape, like=x)

    def copy(self, x: int) -> int:
        """A tensor of its own with the values of `x`. The schema has no identity operator."""
        require(self.stored(x) is None)
        return self.emit("RESHAPE", x, self.integers(self.shape(x)), shape=self.shape(x), has_options=False)

    def transpose(self, x: int, order: Sequence[int]) -> int:
        shape = self.shape(x)
        result = [shape[axis] for axis in order]
        if (moved := [axis for axis in order if shape[axis] != 1]) == sorted(moved):
            return self.reshape(x, result)
        return self.emit("TRANSPOSE", x, self.integers(order), shape=result)

    def slice(self, x: int, axis: int, start: int, stop: int) -> int:
        shape = self.shape(x)
        if (start, stop) == (0, shape[axis]):
            return x
        starts, sizes = resized((0,) * len(shape), axis, start), resized(shape, axis, stop - start)
        return self.emit("SLICE", x, self.integers(starts), self.integers(sizes), shape=sizes)

    def concatenate(self, parts: Sequence[int], axis: int) -> int:
        parts = [part for part in parts if self.shape(part)[axis]]
        require(parts)
        shape = resized(self.shape(parts[0]), axis, sum(self.shape(part)[axis] for part in parts))
        return self.emit("CONCATENATION", *parts, shape=shape, axis=axis) if len(parts) > 1 else parts[0]

    def tile(self, x: int, shape: Sequence[int]) -> int:
        """`x` repeated until it has that shape."""
        x = self.reshape(x, (1,) * (len(shape) - self.rank(x)) + self.shape(x))
        require(0 not in self.shape(x))
        repeats = [wanted // size for wanted, size in zip(shape, self.shape(x), strict=True)]
        return self.emit("TILE", x, self.integers(repeats), shape=shape) if prod(repeats) != 1 else x

    def cast(self, x: int, dtype: DType) -> int:
        if self.dtype(x) is dtype:
            return x
        codes = {"in_data_type": TENSOR_TYPES.index(self.dtype(x)), "out_data_type": TENSOR_TYPES.index(dtype)}
        return self.emit("CAST", x, shape=self.shape(x), like=dtype, **codes)

    def reduce(self, op: str, x: int, *axes: int) -> int:
        """A reduction that keeps its axes."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape(x))]
        return self.emit(op, x, self.integers(axes), shape=shape, keep_dims=True)

    def around(self, x: int, axis: int) -> tuple[int, int]:
        """`x` at rank 4 and a batch of 1, with the axes before and after `axis` merged, and the new axis."""
        shape = self.shape(x)
        before, after = prod(shape[:axis]), prod(shape[axis + 1 :])
        if after == 1:
            return self.reshape(x, (1, 1, before, shape[axis])), 3
        return self.reshape(x, (1, before, shape[axis], after)), 2


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
