"""Asking LiteRT whether it would apply a GPU delegate to the model, and which shapes it computes."""

import ctypes
from collections.abc import Iterator
from typing import Any

from litesplit.engine.analysis.description import MEDIAPIPE_OPS, is_allocated, static_problems, unresolved
from litesplit.engine.backends.litert.function import explain, model_bytes
from litesplit.engine.dtypes import DType, Shape
from litesplit.engine.graph import ABSENT, Graph, Model, Node
from litesplit.engine.partition.delegate_check import Blocker, DelegateCheck
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.interpreter import LITERT_ERRORS, open_without_delegates, prepared_shape
from litesplit.engine.tflite.origins import numbered

_Prepare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class _TfLiteDelegate(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("prepare", _Prepare),
        ("buffer_callbacks", ctypes.c_void_p * 3),
        ("flags", ctypes.c_int64),
        ("opaque_builder", ctypes.c_void_p),
    )


class _StaticOnlyDelegate:
    """A delegate that claims no nodes.

    Like the GPU delegate it does not support dynamic tensors, so LiteRT applies either both or neither.
    """

    def __init__(self) -> None:
        self.prepare_calls = 0
        self._native = _TfLiteDelegate(prepare=_Prepare(self._on_prepare))

    def _on_prepare(self, _context: int, _delegate: int) -> int:
        self.prepare_calls += 1
        return 0

    def is_applied_by(self, interpreter: Any) -> bool:
        # The interpreter keeps a pointer to its delegate.
        interpreter._delegates.append(self)
        try:
            interpreter._interpreter.ModifyGraphWithDelegate(ctypes.addressof(self._native))
        except LITERT_ERRORS:
            return False
        return True


def check_delegate(model: Model) -> DelegateCheck:
    """What keeps LiteRT from applying a GPU delegate to the model, and the shapes that differ from the stored ones."""
    model = numbered(model)
    if problem := next(static_problems(model), None):
        return unprepared(problem)
    if missing := tuple(_no_cpu_kernel(index, node) for index, node in unresolved(model)):
        return DelegateCheck(blockers=missing)
    delegate = _StaticOnlyDelegate()
    delegable = [index for index, graph in enumerate(model.graphs) if not graph.name.startswith("VALIDATION:")]
    try:
        interpreter = open_without_delegates(model_bytes(model))
        interpreter.allocate_tensors()
    except LITERT_ERRORS as error:
        return unprepared(
            f"LiteRT cannot prepare the model as it is stored, at {explain(error, model.graphs[0].nodes)}."
        )
    shapes = dict(_recomputed_shapes(interpreter, model.graphs[0]))
    if delegate.is_applied_by(interpreter):
        return DelegateCheck(shapes)
    refused = delegable[min(delegate.prepare_calls, len(delegable) - 1)] if delegable else 0
    return DelegateCheck(shapes, (_dynamic_tensor(model, refused, interpreter),))


def unprepared(message: str) -> DelegateCheck:
    """The result for a model that LiteRT cannot prepare, for the reason in `message`."""
    remedy = "Export the model again with fixed input shapes, or resize its inputs before you add the delegate."
    return DelegateCheck(blockers=(Blocker("prepare_fails", f"{message} So the delegate is never asked.", remedy),))


def _recomputed_shapes(interpreter: Any, graph: Graph) -> Iterator[tuple[tuple[int, int], Shape]]:
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs if tensor != ABSENT):
        if (shape := prepared_shape(interpreter, 0, tensor)) != graph.tensors[tensor].shape:
            yield (0, tensor), shape


def _no_cpu_kernel(subgraph: int, node: Node) -> Blocker:
    if node.op in MEDIAPIPE_OPS:
        remedy = "Run the model through MediaPipe, which registers this kernel, or register it in your own resolver."
    elif node.op.startswith("Flex"):
        remedy = (
            "Convert with TFLITE_BUILTINS only, and rewrite the TensorFlow operators that the converter then lists."
        )
    else:
        remedy = "Register a CPU kernel for it in the app's resolver, or rebuild it from built-in operators."
    message = f"LiteRT has no CPU kernel for {node}, so preparing fails and the delegate is never asked."
    return Blocker("no_cpu_kernel", message, remedy, subgraph, node.origin)


def _dynamic_tensor(model: Model, index: int, interpreter: Any) -> Blocker:
    """The blocker that names a subgraph's first dynamic tensor.

    LiteRT stops preparing at that tensor, so it is the first without memory.
    """
    graph = model.graphs[index]
    written = [(node, tensor) for node in graph.nodes for tensor in node.outputs if tensor != ABSENT]
    unallocated = (
        (node, tensor)
        for node, tensor in written
        if not is_allocated(interpreter, graph.tensors[tensor], index, tensor)
    )
    refusal = "so the phone refuses the delegate" + (f" from subgraph {index} on" if index else "")
    found = next(unallocated, written[-1] if written else None)
    if found is None:
        message = f"An output of subgraph {index} has a size that is known only at run time, {refusal}."
        return Blocker("dynamic_tensor", message, "Export the model with fixed shapes.", index)
    node, tensor = found
    before = graph.nodes[max(node.origin - 1, 0)]
    if before.op == "RESHAPE" and _is_dynamic_reshape(model, graph, before):
        node, tensor = before, before.outputs[0]
    message = (
        f"Tensor {tensor} ({graph.tensors[tensor].name!r}), which {node} writes, has a size that is known only at "
        f"run time, {refusal}."
    )
    return Blocker("dynamic_tensor", message, _dynamic_remedy(graph, node, tensor), index, node.origin, tensor)


def _is_dynamic_reshape(model: Model, graph: Graph, reshape: Node) -> bool:
    """Whether a RESHAPE's output is dynamic.

    Unlike other operators, RESHAPE stops the preparation and still gets memory. So the node and its shape arithmetic
    are extracted and tried by themselves.
    """
    needed, nodes = set(reshape.inputs[1:]), [reshape]
    for node in reversed(graph.nodes[: reshape.origin]):
        if not needed.isdisjoint(node.outputs):
            nodes.insert(0, node)
            needed.update(() if node.op in ("SHAPE", "RANK") else node.inputs)
    written = {ABSENT, *(tensor for node in nodes for tensor in node.outputs)}
    inputs = {t for node in nodes for t in node.inputs if t not in written and not graph.tensors[t].is_constant}
    arithmetic, _ = extract(model, Graph(graph.tensors, tuple(nodes), tuple(inputs), reshape.outputs))
    try:
        interpreter = open_without_delegates(model_bytes(arithmetic))
        interpreter.allocate_tensors()
    except LITERT_ERRORS:
        return False
    return not _StaticOnlyDelegate().is_applied_by(interpreter)


def _dynamic_remedy(graph: Graph, node: Node, tensor: int) -> str:
    if graph.tensors[tensor].dtype is DType.STRING:
        return "Handle strings in the app, and give the model numbers."
    if node.op in ("WHILE", "IF"):
        return "Unroll the loop or use the fused LSTM, or keep every tensor that it carries at one shape."
    if node.op == "READ_VARIABLE":
        return "Give the variable a fixed shape of rank 1 or more, or pass the state as an input and an output."
    if node.op in ("WHERE", "UNIQUE") or node.op.startswith("NON_MAX"):
        return f"The size of {node.op}'s result depends on the data: move it to the app, or use a mask of fixed size."
    if any(-1 in graph.tensors[index].declared_shape for index in graph.inputs):
        return "Export with a fixed batch and fixed input sizes, so that the converter folds the shape arithmetic."
    return f"Make the operand that decides the size of {node.op}'s result a constant."
