"""Asking LiteRT whether it would apply a GPU delegate to the model, and which shapes it computes."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from litesplit.engine.litert.description import is_allocated, static_problems, unresolved
from litesplit.engine.litert.interpreter import LITERT_ERRORS, explain, open_without_delegates, prepared_shape
from litesplit.engine.partition.delegates.drift.build_failures import has_placeholder_kernel
from litesplit.engine.partition.verdicts import Blocker, DelegateCheck
from litesplit.engine.tflite.builder import GraphEditor, make_node
from litesplit.engine.tflite.custom_operators import GENERATIVE, MEDIAPIPE, npu_node, npu_remedy
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel
from litesplit.engine.tflite.origins import numbered
from litesplit.engine.tflite.writer import model_bytes

_FIX_SHAPES = "Export the model again with fixed input shapes, or resize its inputs before you add the delegate."
_SIZE_CHECK = re.compile(r"dim|size|shape|height|width|num_\w*elements", re.IGNORECASE)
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


def check_delegate(model: TfliteModel) -> DelegateCheck:
    """What keeps LiteRT from applying a GPU delegate to the model, and the shapes that differ from the stored ones."""
    model = numbered(model)
    every = range(len(model.graphs))
    if compiled := npu_node(model):
        index, node, hardware, compiler = compiled
        message = f"The model is compiled for {hardware}, and nothing else runs {node}, so the delegate is never asked."
        blocker = Blocker("no_cpu_kernel", message, npu_remedy(compiler), subgraph=index, node=node.origin)
        return DelegateCheck(blockers=(blocker,))
    if problem := next(static_problems(model, every), None):
        # Each of these ends in its own remedy, and fixed shapes would help none.
        remedy = problem.rpartition(": ")[2]
        return unprepared(problem, remedy[:1].upper() + remedy[1:])
    if missing := tuple(_no_cpu_kernel(index, node) for index, node in unresolved(model, every)):
        has_placeholders = any(has_placeholder_kernel(node) for graph in model.graphs for node in graph.nodes)
        stood_in = check_delegate(_with_placeholders(model)) if has_placeholders else None
        return DelegateCheck(blockers=missing, with_placeholders=stood_in)
    delegate = _StaticOnlyDelegate()
    delegable = [index for index, graph in enumerate(model.graphs) if not graph.is_for_validation]
    try:
        interpreter = open_without_delegates(model_bytes(model))
        interpreter.allocate_tensors()
    except LITERT_ERRORS as error:
        return unprepared(_why_unprepared(error, model.graphs[0]))
    shapes = dict(_recomputed_shapes(interpreter, model, 0))
    refused = len(model.graphs)
    if not delegate.is_applied_by(interpreter):
        refused = delegable[min(delegate.prepare_calls, len(delegable) - 1)] if delegable else 0
    # Only applying a delegate prepares the other subgraphs.
    for index in (index for index in delegable if 0 < index < refused):
        shapes.update(_recomputed_shapes(interpreter, model, index))
    return DelegateCheck(shapes, (_dynamic_tensor(model, refused, interpreter),) if refused in every else ())


def _why_unprepared(error: Exception, graph: Graph) -> str:
    """LiteRT's own words, unless they are an assertion that failed because a 1 stands in for an input's open size."""
    failure = explain(error, graph.nodes)
    inputs = (graph.tensors[index] for index in graph.inputs)
    # A batch of 1 is as good as any other.
    dynamic = next((tensor for tensor in inputs if -1 in tensor.declared_shape[1:]), None)
    if not dynamic or not _SIZE_CHECK.search(failure):
        return f"LiteRT cannot prepare the model as it is stored, at {failure}."
    return (
        f"Input {dynamic.name!r} has the open shape {list(dynamic.declared_shape)}. Until it is resized LiteRT takes "
        f"it for {list(dynamic.shape)}, which does not fit {failure.partition(': ')[0]}."
    )


def _with_placeholders(model: TfliteModel) -> TfliteModel:
    """The model with a node that does nothing for each placeholder kernel, whose outputs keep their stored shapes."""
    graphs = []
    for graph in model.graphs:
        net = GraphEditor(graph)
        for position, node in enumerate(graph.nodes):
            if has_placeholder_kernel(node):
                net.nodes[position] = make_node("RANK", [net.constant(0)], [net.tensor((), "int32")], origin=position)
                for index in set(node.outputs) - {ABSENT}:
                    net.tensors[index] = replace(net.tensors[index], is_variable=True)
        graphs.append(net.graph())
    return replace(model, graphs=tuple(graphs))


def unprepared(message: str, remedy: str = _FIX_SHAPES) -> DelegateCheck:
    """The result for a model that LiteRT cannot prepare, for the reason in `message`."""
    return DelegateCheck(blockers=(Blocker("prepare_fails", f"{message} So the delegate is never asked.", remedy),))


def _recomputed_shapes(interpreter: Any, model: TfliteModel, subgraph: int) -> Iterator[tuple[tuple[int, int], Shape]]:
    graph = model.graphs[subgraph]
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs if tensor != ABSENT):
        if (shape := prepared_shape(interpreter, subgraph, tensor)) != graph.tensors[tensor].shape:
            yield (subgraph, tensor), shape


def _no_cpu_kernel(subgraph: int, node: Node) -> Blocker:
    if node.op in MEDIAPIPE:
        remedy = "Run the model through MediaPipe, which registers this kernel, or register it in your own resolver."
    elif node.op in GENERATIVE:
        remedy = "Register LiteRT's generative operators in the app's resolver, with GenAIOpsRegisterer."
    elif node.op.startswith("Flex"):
        remedy = (
            "Convert with TFLITE_BUILTINS only, and rewrite the TensorFlow operators that the converter then lists."
        )
    else:
        remedy = "Register a CPU kernel for it in the app's resolver, or rebuild it from built-in operators."
    message = f"LiteRT has no CPU kernel for {node}, so preparing fails and the delegate is never asked."
    return Blocker(code="no_cpu_kernel", message=message, remedy=remedy, subgraph=subgraph, node=node.origin)


def _dynamic_tensor(model: TfliteModel, index: int, interpreter: Any) -> Blocker:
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
        return Blocker("dynamic_tensor", message, "Export the model with fixed shapes.", subgraph=index)
    node, tensor = found
    before = graph.nodes[max(node.origin - 1, 0)]
    if before.op == "RESHAPE" and _is_dynamic_reshape(model, graph, before):
        node, tensor = before, before.outputs[0]
    message = (
        f"Tensor {tensor} ({graph.tensors[tensor].name!r}), which {node} writes, has a size that is known only at "
        f"run time, {refusal}."
    )
    remedy = _dynamic_remedy(graph, node, tensor)
    return Blocker("dynamic_tensor", message, remedy, subgraph=index, node=node.origin, tensor=tensor)


def _is_dynamic_reshape(model: TfliteModel, graph: Graph, reshape: Node) -> bool:
    """Whether a RESHAPE's output is dynamic.

    Unlike other operators, RESHAPE stops the preparation and still gets memory. So the node and its shape arithmetic
    are extracted and tried by themselves.
    """
    needed = set(reshape.inputs[1:])
    nodes = [reshape]
    for node in reversed(graph.nodes[: reshape.origin]):
        if not needed.isdisjoint(node.outputs):
            nodes.insert(0, node)
            needed.update(() if node.op in ("SHAPE", "RANK") else node.inputs)
    written = {ABSENT, *(tensor for node in nodes for tensor in node.outputs)}
    inputs = {t for node in nodes for t in node.inputs if t not in written and not graph.tensors[t].is_constant}
    piece = replace(graph, nodes=tuple(nodes), inputs=tuple(inputs), outputs=reshape.outputs)
    try:
        interpreter = open_without_delegates(model_bytes(extract(model, piece)[0]))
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
