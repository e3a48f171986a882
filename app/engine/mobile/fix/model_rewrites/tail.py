"""Moving the nodes at a model's end that no delegate takes into a file of their own."""

from collections.abc import Collection
from dataclasses import replace

from litesplit.engine.mobile.fix.editing.pruning import without_dead_nodes
from litesplit.engine.partition.constants import constant_nodes
from litesplit.engine.partition.cost import model_cost
from litesplit.engine.partition.verdicts import DelegateCheck
from litesplit.engine.tflite.extract import extract
from litesplit.engine.tflite.graph import ABSENT, NO_ORIGIN, Graph, NodeIndex, Signature, TfliteModel


def cut_tail(model: TfliteModel, obstacles: Collection[NodeIndex]) -> tuple[TfliteModel, TfliteModel, list[int]] | None:
    """The model without its tail, the tail, and the origins of its nodes. None if it has none.

    The tail is those obstacles in the only signature's graph that lead to no convolution or matrix
    product, with all that follows them. Its inputs are the first file's outputs and inputs, under the same names.
    """
    if len(model.entry_points) > 1 or (signature := model.entry_points[0]).subgraph:
        return None
    graph = model.graphs[0]
    in_tail = _tail(graph, obstacles, [bool(macs) for macs in model_cost(model, DelegateCheck())[0].macs])
    constant = constant_nodes(graph)
    if not in_tail or not set(range(len(graph.nodes))) - in_tail - constant:
        return None
    outputs = [*signature.outputs.values()]
    nodes = tuple(node for position, node in enumerate(graph.nodes) if position in in_tail | constant)
    tail = without_dead_nodes(replace(graph, nodes=nodes), outputs)
    written = {ABSENT, *(x for node in tail.nodes for x in node.outputs)}
    read = [*(x for node in tail.nodes for x in node.inputs), *outputs]
    crossing = list(dict.fromkeys(x for x in read if x not in written and not graph.tensors[x].is_constant))
    known = {index: name for name, index in (*signature.outputs.items(), *signature.inputs.items())}
    names = {x: known.get(x, f"to_tail_{position}") for position, x in enumerate(crossing)}
    tensors = tuple(
        replace(t, name=names[i]) if i in names and i not in known else t for i, t in enumerate(graph.tensors)
    )
    given = {name: x for x, name in names.items() if x not in graph.inputs}
    if not given:
        return None
    rest = tuple(node for position, node in enumerate(graph.nodes) if position not in in_tail)
    head = replace(graph, tensors=tensors, nodes=rest, outputs=tuple(given.values()))
    second, place = extract(model, replace(tail, tensors=tensors, inputs=tuple(crossing), outputs=tuple(outputs)))
    ends = {name: place[x] for x, name in names.items()}, {name: place[x] for name, x in signature.outputs.items()}
    first = replace(
        model,
        graphs=(without_dead_nodes(head, head.outputs), *model.graphs[1:]),
        signatures=tuple(replace(each, outputs=given) for each in model.signatures),
    )
    origins = sorted({graph.nodes[position].origin for position in in_tail} - {NO_ORIGIN})
    return first, replace(second, signatures=(Signature(signature.key, 0, *ends),)), origins


def _tail(graph: Graph, obstacles: Collection[NodeIndex], is_heavy: list[bool]) -> set[int]:
    feeds_heavy: set[int] = set()
    leads_to_heavy = set()
    for position, node in reversed(list(enumerate(graph.nodes))):
        if is_heavy[position] or not node.outputs or not feeds_heavy.isdisjoint(node.outputs):
            leads_to_heavy.add(position)
            feeds_heavy.update(node.present_inputs)
    found = set()
    written = set[int]()
    for position, node in enumerate(graph.nodes):
        if ((0, position) in obstacles and position not in leads_to_heavy) or not written.isdisjoint(
            node.present_inputs
        ):
            found.add(position)
            written.update(node.outputs)
    return found
