"""The shapes that a graph's tensors take for given input shapes, found with nothing allocated.

LiteRT prepares each node by itself, and its kernels fold the small tensors that shapes are computed from. A shape that
depends on a request's values cannot be known, and is taken from the node's first input or from the file.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from litesplit.engine.litert.evaluation import Evaluator
from litesplit.engine.litert.interpreter import LITERT_ERRORS, open_interpreter, prepared_shape
from litesplit.engine.litert.kernel_sets import has_reference_kernel
from litesplit.engine.litert.shapes import shape_operands
from litesplit.engine.tflite.builder import make_node
from litesplit.engine.tflite.constants import encode
from litesplit.engine.tflite.dtypes import Shape
from litesplit.engine.tflite.extract import without_unused_tensors
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor, TfliteModel
from litesplit.engine.tflite.writer import write_model

# No larger tensor holds a shape.
_MAX_FOLDED_ELEMENTS = 64
# These prepare alike whether their weights are constants or inputs, so large ones need not be copied.
_LAYERS = {"BATCH_MATMUL", "CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "GATHER", "TRANSPOSE_CONV"}
_MAX_COPIED_BYTES = 1 << 20
# LiteRT allocates only after it has prepared every node, and it cannot prepare an operator of this name.
_STOP = "StopBeforeAllocating"


def with_run_shapes(
    model: TfliteModel, subgraph: int, shapes: Mapping[int, Shape], progress: Callable[[], None] = lambda: None
) -> list[Graph]:
    """The subgraph for inputs of these shapes, and then the subgraphs that it calls, as they are called."""
    tensors = model.graphs[subgraph].tensors
    inference = _ShapeInference(model, progress)
    inference.shaped(subgraph, {index: _with_shape(tensors[index], shape) for index, shape in shapes.items()})
    return inference.graphs[::-1]


def _with_shape(tensor: Tensor, shape: Shape) -> Tensor:
    return replace(tensor, shape=shape, shape_signature=None, data=None, has_rank=True)


class _ShapeInference:
    def __init__(self, model: TfliteModel, progress: Callable[[], None]) -> None:
        self.model = model
        self._progress = progress
        self.graphs: list[Graph] = []
        self._evaluate = Evaluator()
        self._called: dict[tuple[int, tuple[Shape, ...]], Sequence[Tensor]] = {}

    def shaped(self, subgraph: int, inputs: Mapping[int, Tensor]) -> Graph:
        stored = self.model.graphs[subgraph]
        tensors = [inputs.get(index, tensor) for index, tensor in enumerate(stored.tensors)]
        for node in stored.nodes:
            self._progress()
            if ABSENT not in node.outputs:
                for index, tensor in zip(node.outputs, self._outputs(node, stored, tensors), strict=True):
                    tensors[index] = tensor
        self.graphs.append(replace(stored, tensors=tuple(tensors)))
        return self.graphs[-1]

    def _outputs(self, node: Node, stored: Graph, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs, declared = [tensors[i] for i in node.present_inputs], [tensors[i] for i in node.outputs]
        if node.op in ("SHAPE", "RANK") and inputs and len(declared) == 1:
            value = np.array(inputs[0].shape if node.op == "SHAPE" else len(inputs[0].shape), np.int64)
            return [replace(_with_shape(declared[0], value.shape), data=encode(value, declared[0].dtype))]
        shapes = self._call(node, inputs) if node.subgraphs else _prepared_shapes(node, stored, tensors)
        if shapes is None or len(shapes) != len(declared):
            return [_with_shape(tensor, _guessed_shape(tensor, inputs)) for tensor in declared]
        outputs = [_with_shape(tensor, shape) for tensor, shape in zip(declared, shapes, strict=True)]
        if all(t.is_constant for t in inputs) and all(t.size <= _MAX_FOLDED_ELEMENTS for t in (*inputs, *outputs)):
            return self._evaluate(node, [None if i == ABSENT else tensors[i] for i in node.inputs], outputs) or outputs
        return outputs

    def _call(self, node: Node, inputs: Sequence[Tensor]) -> list[Shape] | None:
        """The largest results of the node's subgraphs. A loop is taken for one turn."""
        arguments = inputs[node.op == "IF" :]
        results = [self._results(subgraph, arguments) for subgraph in node.subgraphs]
        fitting = [each for each in results if len(each) == len(node.outputs)]
        return [max(column, key=lambda tensor: tensor.size).shape for column in zip(*fitting, strict=True)] or None

    def _results(self, subgraph: int, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        key = (subgraph, tuple(tensor.shape for tensor in arguments))
        callee = self.model.graphs[subgraph]
        if key not in self._called and len(arguments) == len(callee.inputs):
            # What a subgraph that calls itself finds.
            self._called[key] = ()
            given = zip(callee.inputs, arguments, strict=True)
            graph = self.shaped(subgraph, {index: _with_shape(callee.tensors[index], x.shape) for index, x in given})
            self._called[key] = [graph.tensors[index] for index in graph.outputs]
        return self._called.get(key, ())


def _guessed_shape(tensor: Tensor, inputs: Sequence[Tensor]) -> Shape:
    """The tensor's stored shape, with each dynamic dimension as long as the first input's, if their ranks match."""
    if not inputs or len(inputs[0].shape) != len(tensor.shape):
        return tensor.shape
    return tuple(given if own == -1 else own for own, given in zip(tensor.declared_shape, inputs[0].shape, strict=True))


def _prepared_shapes(node: Node, stored: Graph, tensors: Sequence[Tensor]) -> list[Shape] | None:
    """The shapes that LiteRT gives the node's outputs, or None if it cannot tell them."""
    sizing = shape_operands(node)
    if node.is_custom or not all(tensors[index].is_constant for index in sizing):
        return None
    nodes = node, make_node(_STOP, node.outputs, ())
    graph, place = without_unused_tensors(Graph(tensors=tuple(tensors), nodes=nodes, inputs=(), outputs=node.outputs))
    # A kernel whose inputs are all constants computes its result, however large, as it is prepared.
    folds = all(tensors[index].is_constant for index in node.present_inputs)
    own = list(graph.tensors)
    for index in set(node.present_inputs) - set(sizing):
        tensor = tensors[index]
        is_heavy = node.op in _LAYERS and tensor.nbytes > _MAX_COPIED_BYTES and not tensor.blocks
        if tensor.is_constant and not tensor.sparsity and (folds or is_heavy):
            own[place[index]] = _with_shape(tensor, tensor.shape)
    content = write_model(TfliteModel((replace(graph, tensors=tuple(own)),)))
    try:
        interpreter = open_interpreter(content, has_reference_kernel(node, stored), xnnpack=False)
        interpreter.allocate_tensors()
    except LITERT_ERRORS as error:
        if _STOP in str(error):
            return [prepared_shape(interpreter, 0, index) for index in graph.outputs]
    return None
