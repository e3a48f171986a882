"""What makes `CompiledModel` refuse a model before ML Drift is asked about any node."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from litesplit.engine.partition.delegates.drift.table import CUSTOM
from litesplit.engine.partition.verdicts import Blocker, DelegateCheck
from litesplit.engine.tflite.graph import Graph, Node, TfliteModel
from litesplit.engine.tflite.schema import OPERATOR_CODES

_NEWEST_OPERATOR = OPERATOR_CODES["STABLEHLO_COMPOSITE"]
_MAX_LOADED_RANK = 8
_MERGE_AXES = "Merge neighbouring axes in the model's source, and convert it again."
_UNROLL = "Export recurrent layers unrolled, and pass their state as inputs and outputs."
_NO_LISTS = "Unroll the loop that fills it, or export with fixed shapes so that the converter removes the list."


def has_placeholder_kernel(node: Node) -> bool:
    """Whether `CompiledModel` registers a kernel for this custom node that only lets the model be prepared."""
    return node.is_custom and node.version == 1 and (node.op in CUSTOM or node.op == "moe")


def check_compiled_model(model: TfliteModel, check: DelegateCheck) -> DelegateCheck:
    """The interpreter's check, as it holds for `CompiledModel`, which has a loader and custom operators of its own."""
    check = check.with_placeholders or check
    faults = (blocker for index, graph in enumerate(model.graphs) for blocker in _unloadable(graph, index))
    return replace(check, blockers=(*islice(faults, 1), *check.blockers))


def _unloadable(graph: Graph, subgraph: int) -> Iterator[Blocker]:
    def blocker(code: str, fault: str, remedy: str, node: int | None, tensor: int | None = None) -> Blocker:
        # The whole file is refused, so the blocker belongs to the first subgraph wherever the fault lies.
        message = f"CompiledModel refuses the file, because {f'in subgraph {subgraph} ' if subgraph else ''}{fault}."
        return (
            Blocker(code, message, remedy)
            if subgraph
            else Blocker(code=code, message=message, remedy=remedy, subgraph=0, node=node, tensor=tensor)
        )

    for index, tensor in enumerate(graph.tensors):
        if tensor.is_variable or tensor.variant_types:
            reader = next((position for position, node in enumerate(graph.nodes) if index in node.inputs), None)
            use = "" if reader is None else f", which node {reader} ({graph.nodes[reader].op}) reads,"
            subject = f"tensor {index} ({tensor.name!r}){use}"
            if tensor.is_variable:
                yield blocker("variable_tensor", f"{subject} is a variable", _UNROLL, reader, index)
            else:
                yield blocker("unloadable", f"{subject} is a tensor list", _NO_LISTS, reader, index)
        elif (rank := len(tensor.shape)) > _MAX_LOADED_RANK:
            fault = f"tensor {index} ({tensor.name!r}) has rank {rank}, and it loads none above {_MAX_LOADED_RANK}"
            yield blocker("unloadable", fault, _MERGE_AXES, None, index)
    for position, node in enumerate(graph.nodes):
        subject = f"node {position} ({node.op})"
        if node.intermediates:
            yield blocker("unloadable", f"{subject} has intermediate tensors", _UNROLL, position)
        elif node.mutating_variable_inputs:
            yield blocker("unloadable", f"{subject} marks inputs as mutating variables", _UNROLL, position)
        elif not node.is_custom and OPERATOR_CODES.get(node.op, 0) > _NEWEST_OPERATOR:
            yield blocker("unloadable", f"{subject} is too new an operator", "Write it with older operators.", position)
