"""Running a piece of a model on LiteRT's own CPU kernels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from litesplit.engine.dtypes import Array, DType, Shape
from litesplit.engine.graph import Graph, Model, Node
from litesplit.engine.partition.constants import RANDOM_OPS
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.interpreter import LITERT_ERRORS, invoke, open_interpreter, open_without_delegates, resize
from litesplit.engine.tflite.writer import write_model
from litesplit.errors import ExecutionFault

REGISTERED_CUSTOM_OPS = ("TFLite_Detection_PostProcess", "Mfcc", "AudioSpectrogram", "NumericVerify")
_QUANTIZED = (DType.INT8, DType.UINT8, DType.INT16)


def model_bytes(model: Model) -> bytes:
    return model.source or write_model(model)


def is_integer_op(node: Node, graph: Graph) -> bool:
    return any(t.dtype in _QUANTIZED and t.quantization and not t.is_constant for t in graph.operands(node))


def has_reference_kernel(node: Node, graph: Graph) -> bool:
    if node.is_custom:
        return node.op in REGISTERED_CUSTOM_OPS
    return not any(tensor.blocks for tensor in graph.operands(node)) and _is_registered(node.op, node.version)


@cache
def _is_registered(op: str, version: int) -> bool:
    """Whether the reference kernels have this operator and version. They lack a few, and the newest of some."""
    single_node = Graph((), (Node(0, op, (), (), has_options=False, version=version),), (), ())
    try:
        open_interpreter(write_model(Model((single_node,))), reference=True)
    except LITERT_ERRORS as error:
        return "find op" not in str(error)
    return True


def explain(error: Exception, nodes: Sequence[Node]) -> str:
    """LiteRT's message, naming the node as the file does."""
    text = " ".join(str(error).split())
    numbers = [int(number) for number in re.findall(r"Node number (\d+)", text)]
    detail = re.sub(r"Node number \d+ \(.*?\) failed to \w+\.?|\S+\.(?:cc|h):\d+ ", "", text).strip(" .")
    where = str(nodes[numbers[-1]]) if numbers and numbers[-1] < len(nodes) else "the model"
    return f"{where}: {detail[:400] or 'LiteRT gives no reason'}"


class LiteRtFunction:
    """A graph as a function of arrays. Variables are arguments and results like any other tensor."""

    def __init__(self, model: Model, piece: Graph, reference: bool = False, threads: int = 1) -> None:
        self.piece, self.reference, self.threads = piece, reference, threads
        main = model.graphs[0]
        is_whole = (piece.tensors, piece.nodes) == (main.tensors, main.nodes) and len(model.entry_points) == 1
        # The memory of any tensor that the file does not name as an output is used again as the model runs.
        if model.source and is_whole and all(t in main.outputs or main.tensors[t].is_variable for t in piece.outputs):
            self.content, self.inputs, self.outputs = model.source, piece.inputs, piece.outputs
        else:
            small, _ = extract(model, replace(piece, outputs=tuple(dict.fromkeys(piece.outputs))))
            new_index = dict(zip(dict.fromkeys(piece.outputs), small.graphs[0].outputs, strict=True))
            self.content, self.inputs = write_model(small), small.graphs[0].inputs
            self.outputs = tuple(new_index[tensor] for tensor in piece.outputs)
        inner = [node for index in model.reachable(piece.nodes) for node in model.graphs[index].nodes]
        # A random operator's generator advances with every run, but each request must start from the initial state.
        self.is_reusable = not any(node.op in RANDOM_OPS for node in (*piece.nodes, *inner))
        self.interpreter: Any = None
        self.shapes: list[Shape] | None = None

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            shapes = [array.shape for array in arrays]
            if self.interpreter is None or not self.is_reusable:
                self.interpreter, self.shapes = open_interpreter(self.content, self.reference, self.threads), None
            if shapes != self.shapes:
                resize(self.interpreter, self.inputs, arrays)
                self.shapes = shapes
            return invoke(self.interpreter, self.inputs, arrays, self.outputs)
        except LITERT_ERRORS as error:
            # A failed kernel can leave the interpreter half prepared.
            self.interpreter = None
            raise ExecutionFault(f"The inputs do not fit {self._explain_failure(error, arrays)}.") from error

    def _explain_failure(self, error: Exception, arrays: Sequence[Array]) -> str:
        """Describe the failure. XNNPACK's errors name no node, so those are reproduced without it."""
        if "xnnpack" in str(error).lower() and not any(node.is_custom for node in self.piece.nodes):
            try:
                resize(open_without_delegates(self.content), self.inputs, arrays)
            except LITERT_ERRORS as plain:
                error = plain
        return explain(error, self.piece.nodes)
