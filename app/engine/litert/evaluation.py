"""Computing a node's results from constants, with LiteRT's own kernels."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from litesplit.engine.litert.interpreter import LITERT_ERRORS, invoke, open_interpreter
from litesplit.engine.partition.constants import RANDOM_OPS
from litesplit.engine.tflite.constants import decode, encode
from litesplit.engine.tflite.dtypes import OPAQUE, PACKED
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor, TfliteModel
from litesplit.engine.tflite.writer import write_model


class Evaluator:
    """Folds nodes into constants. It keeps its results, since a search folds the same nodes after each restart."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Sequence[Tensor] | None] = {}

    def __call__(
        self, node: Node, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor] | None:
        """The outputs as constants, or None if the node cannot be folded."""
        key = (node.op, repr(node.options), *inputs, *outputs)
        if key not in self._results:
            self._results[key] = _evaluate(node, inputs, outputs)
        return self._results[key]


def _evaluate(node: Node, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    present = [tensor for tensor in inputs if tensor]
    has_state = node.is_custom or node.subgraphs or node.intermediates or node.op in RANDOM_OPS
    if has_state or not present or any(t.dtype in OPAQUE or t.blocks or t.is_variable for t in (*present, *outputs)):
        return None
    if node.op == "DENSIFY":
        return [replace(outputs[0], data=encode(decode(present[0]), outputs[0].dtype))]
    if any(tensor.dtype in PACKED for tensor in outputs):
        return None
    positions = iter(range(len(present)))
    reads = tuple(next(positions) if tensor else ABSENT for tensor in inputs)
    writes = tuple(range(len(present), len(present) + len(outputs)))
    alone = replace(node, inputs=reads, outputs=writes)
    graph = Graph(tensors=(*present, *outputs), nodes=(alone,), inputs=(), outputs=writes)
    content = write_model(TfliteModel((graph,)))
    # The reference kernels define integers, but lack a few operators.
    for reference in True, False:
        try:
            interpreter = open_interpreter(content, reference, xnnpack=False)
            interpreter.allocate_tensors()
            arrays = invoke(interpreter, (), (), writes)
        except LITERT_ERRORS:
            continue
        return [
            replace(tensor, shape=array.shape, shape_signature=None, data=encode(array, tensor.dtype))
            for tensor, array in zip(outputs, arrays, strict=True)
        ]
    return None
