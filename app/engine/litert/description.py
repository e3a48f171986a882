"""Asking LiteRT whether a model can run, and what its signatures really are."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from litesplit.engine.litert.interpreter import (
    LITERT_ERRORS,
    as_main_graph,
    explain,
    is_from_xnnpack,
    open_interpreter,
    prepared_shape,
)
from litesplit.engine.litert.kernel_sets import needs_xnnpack
from litesplit.engine.litert.normalize import normalize
from litesplit.engine.results.runs import Description, QuantizationInfo, SignatureInfo, TensorInfo
from litesplit.engine.tflite.custom_operators import IN_BUILTIN_KERNELS, OWN_KV_CACHE, RUNNABLE, npu_node
from litesplit.engine.tflite.dtypes import OPAQUE, DType, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Quantization, Signature, Tensor, TfliteModel
from litesplit.engine.tflite.schema import OPERATOR_CODES

# Dynamic dimensions are stored as 1, where many models fail. One of these lengths suits nearly every other.
_TRIAL_LENGTHS = (1, 32, 64, 224, 256, 3)
_MANY_NODES = 2000


def describe(model: TfliteModel, prepare: bool = True) -> Description:
    """The model's signatures, and what keeps each from running. Only `prepare` runs native code on it."""
    model = normalize(model)
    signatures = []
    for signature in model.entry_points:
        used = sorted({signature.subgraph, *model.reachable(model.graphs[signature.subgraph].nodes)})
        problem = next(static_problems(model, used), None)
        shapes: dict[int, Shape] = {}
        if prepare and not problem:
            missing = next((node for _, node in unresolved(model, used) if node.op not in RUNNABLE), None)
            shapes, problem = ({}, _no_kernel_message(missing)) if missing else _prepare(model, signature)
        signatures.append(_signature(model, signature, shapes, problem))
    is_runnable = not all(signature.problem for signature in signatures)
    problem = None if is_runnable else signatures[0].problem
    return Description(runnable=is_runnable, problem=problem, signatures=tuple(signatures), stateful=is_stateful(model))


def static_problems(model: TfliteModel, subgraphs: Sequence[int]) -> Iterator[str]:
    # This comes first, since such a file's scratch tensors look like a fault.
    if (compiled := npu_node(model)) and compiled[0] in subgraphs:
        _, node, hardware, compiler = compiled
        yield f"The model is compiled for {hardware}, in {node}: use the .tflite that went into {compiler}."
    for index in subgraphs:
        graph = model.graphs[index]
        if graph.nodes and index in model.reachable(graph.nodes):
            yield f"Subgraph {index} calls itself, which LiteRT cannot prepare: export the model without recursion."
        given = {ABSENT, *graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
        unwritten = {*graph.outputs, *(tensor for node in graph.nodes for tensor in _needed_inputs(node))} - given
        for position, tensor in enumerate(graph.tensors):
            where = f"Tensor {position} ({tensor.name!r}) of subgraph {index}"
            if tensor.is_external:
                yield (
                    f"{where} keeps its data in {_file_of(model, tensor)}, which was not found: "
                    "put that file beside the model, and upload the two as one zip if you use a server."
                )
            elif tensor.dtype is DType.UNKNOWN:
                yield f"{where} has a type that this LiteRT does not know: upgrade ai-edge-litert."
            elif min(tensor.shape, default=0) < 0:
                yield f"{where} is stored with the shape {list(tensor.shape)}: export the model again."
            elif position in unwritten and tensor.size and not tensor.is_constant and not tensor.is_variable:
                yield f"{where} is read, but nothing writes it: export the model again."
        for node in graph.nodes:
            if not node.is_custom and node.op not in OPERATOR_CODES:
                yield f"This LiteRT does not know {node} of subgraph {index}: upgrade ai-edge-litert."


def _file_of(model: TfliteModel, tensor: Tensor) -> str:
    groups = model.external_buffer_groups
    named = (each.group for each in model.external_buffers if each.id == tensor.external_buffer)
    return next((f"the file {groups[group][-120:]!r}" for group in named if group < len(groups)), "another file")


def _needed_inputs(node: Node) -> tuple[int, ...]:
    """Old converters give RESHAPE a shape input with no data, and put the shape in its options."""
    return node.inputs[:1] if node.op == "RESHAPE" and node.options["new_shape"] else node.inputs


def unresolved(model: TfliteModel, subgraphs: Sequence[int]) -> list[tuple[int, Node]]:
    """The first node of each custom operator that LiteRT's built-in kernels lack, with its subgraph."""
    first: dict[str, tuple[int, Node]] = {}
    for index in subgraphs:
        for node in model.graphs[index].nodes:
            if node.is_custom and node.op not in IN_BUILTIN_KERNELS:
                first.setdefault(node.op, (index, node))
    return list(first.values())


def _no_kernel_message(node: Node) -> str:
    if node.op.startswith("Flex"):
        return f"The model needs TensorFlow's Flex kernels for {node}: convert it with built-in operators only."
    return f"LiteRT has no kernel for the custom operator of {node}: convert the model with built-in operators only."


def _prepare(model: TfliteModel, signature: Signature) -> tuple[dict[int, Shape], str | None]:
    """The shapes of the signature's outputs, or else why LiteRT cannot prepare it."""
    graph = model.graphs[signature.subgraph]
    dynamic = [index for index in graph.inputs if -1 in graph.tensors[index].declared_shape]
    # No rank can be guessed, so only a request shows whether such a signature runs.
    if model.unranked_inputs(signature):
        return {}, None
    piece = replace(graph, outputs=(*graph.outputs, *signature.outputs.values()))
    content, new_index = as_main_graph(model, signature.subgraph, piece)
    only_xnnpack = needs_xnnpack(model, graph)
    found: list[dict[int, Shape]] = []
    failures: list[str] = []
    for length in _TRIAL_LENGTHS if dynamic else (1,):
        shapes = {new_index[index]: _trial_shape(graph.tensors[index], length) for index in dynamic}
        try:
            interpreter = _allocated(content, shapes, only_xnnpack, sum(len(g.nodes) for g in model.graphs))
        except LITERT_ERRORS as error:
            failures.append(explain(error, graph.nodes))
            continue
        outputs = signature.outputs.values()
        prepared = (index for index in outputs if is_allocated(interpreter, graph.tensors[index], 0, new_index[index]))
        found.append({index: prepared_shape(interpreter, 0, new_index[index]) for index in prepared})
        if len(found) == 2:
            break
    # A failure that varies with the lengths is not reported, since other lengths may work.
    if not found:
        return {}, f"LiteRT rejects {failures[0]}." if len(set(failures)) == 1 else None
    return {i: _mark_dynamic(shape, found[-1].get(i, shape), graph.tensors[i]) for i, shape in found[0].items()}, None


def _allocated(content: bytes, shapes: dict[int, list[int]], only_xnnpack: bool, nodes: int) -> Any:
    """A prepared interpreter. As in a run, LiteRT's own kernels take what XNNPACK refuses."""

    def allocate(xnnpack: bool) -> Any:
        interpreter = open_interpreter(content, xnnpack=xnnpack)
        for index, shape in shapes.items():
            interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
        return interpreter

    # XNNPACK scans all tensors in each partition, which is slow for a large model.
    if nodes > _MANY_NODES and not only_xnnpack:
        # Some operands suit only XNNPACK, so the usual way has the last word on a failure.
        with suppress(*LITERT_ERRORS):
            return allocate(xnnpack=False)
    try:
        return allocate(xnnpack=True)
    except LITERT_ERRORS as error:
        if only_xnnpack or not is_from_xnnpack(error):
            raise
        return allocate(xnnpack=False)


def _trial_shape(tensor: Tensor, length: int) -> list[int]:
    """The shape with `length` for each dynamic axis. A batch axis stays small, since its length seldom matters."""
    return [(length if axis else min(length, 2)) if n == -1 else n for axis, n in enumerate(tensor.declared_shape)]


def _mark_dynamic(first: Shape, second: Shape, tensor: Tensor) -> Shape:
    if len(first) != len(second):
        return tensor.declared_shape
    declared = tensor.declared_shape if len(tensor.shape) == len(first) else first
    return tuple(a if a == b and stated != -1 else -1 for a, b, stated in zip(first, second, declared, strict=True))


def is_allocated(interpreter: Any, tensor: Tensor, subgraph: int, index: int) -> bool:
    """Whether the tensor has memory. One whose size preparing could not settle has none, nor have those after it."""
    # Reading one of these before it is written would crash.
    if tensor.dtype in OPAQUE:
        return tensor.dtype is DType.RESOURCE
    try:
        interpreter.get_tensor(index, subgraph)
    except ValueError as error:
        return "null" not in str(error)
    return True


def _signature(
    model: TfliteModel, signature: Signature, prepared: dict[int, Shape], problem: str | None
) -> SignatureInfo:
    tensors = model.graphs[signature.subgraph].tensors
    unranked = model.unranked_inputs(signature)

    def info(name: str, index: int, any_rank: bool | None = None) -> TensorInfo:
        tensor = tensors[index]
        return TensorInfo(
            name=name,
            dtype=tensor.dtype.value,
            shape=prepared.get(index, tensor.declared_shape),
            quantization=_quantization_info(tensor.quantization) if tensor.quantization else None,
            any_rank=any_rank,
        )

    inputs = tuple(info(name, index, any_rank=name in unranked or None) for name, index in signature.inputs.items())
    outputs = tuple(info(name, index) for name, index in signature.outputs.items())
    return SignatureInfo(signature.key, signature.subgraph, inputs=inputs, outputs=outputs, problem=problem)


def _quantization_info(affine: Quantization) -> QuantizationInfo:
    return QuantizationInfo(tuple(affine.scale.tolist()), tuple(affine.zero_point.tolist()), affine.axis)


def is_stateful(model: TfliteModel) -> bool:
    """Whether a run can change the model's state. Variables that only an initialiser writes are just weights."""
    entries = model.entry_subgraphs
    called = model.reachable(node for entry in entries for node in model.graphs[entry].nodes if node.op != "CALL_ONCE")
    return any(
        variable_tensors(graph) or any(n.op == "ASSIGN_VARIABLE" or hides_state(n, graph) for n in graph.nodes)
        for graph in (model.graphs[index] for index in {*entries, *called})
    )


def hides_state(node: Node, graph: Graph) -> bool:
    """Whether the node keeps state that is in no tensor, as a hash table does unless it is filled with constants."""
    if node.op == "HASHTABLE_IMPORT":
        return not all(graph.tensors[tensor].is_constant for tensor in node.present_inputs[1:])
    return node.op == OWN_KV_CACHE


def variable_tensors(graph: Graph) -> list[int]:
    return [index for index, tensor in enumerate(graph.tensors) if tensor.is_variable and index not in graph.inputs]
