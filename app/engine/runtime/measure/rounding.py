"""The places where a model turns computed floats into integers, and running LiteRT on from given floats there.

Two right kernels may differ in a float's last bit. Next to a rounding boundary that changes an integer, and with it
all that follows. So the integers after such a place can be held to equality only from the same floats.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from litesplit.engine.options import Precision
from litesplit.engine.runtime.backends.batch_row import Row
from litesplit.engine.runtime.backends.loaded_model import LoadedModel
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.dtypes import Array
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Signature


def _writes_integers(graph: Graph, node: Node) -> bool:
    return any(graph.tensors[index].dtype.numpy.kind in "iub" for index in node.outputs if index != ABSENT)


def rounded_floats(graph: Graph, computed: Collection[int]) -> list[int]:
    """The floats among the `computed` tensors from which a node makes integers."""
    read = (index for node in graph.nodes if _writes_integers(graph, node) for index in node.inputs)
    return sorted({index for index in read if index in computed and graph.tensors[index].dtype.numpy.kind == "f"})


def computed_from(graph: Graph, sources: Iterable[int]) -> set[int]:
    """These tensors, and all that depend on them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.present_inputs):
            reached.update(node.outputs)
    return reached


def run_from_floats(
    reference: LoadedModel, signature: Signature, row: Row, floats: Mapping[int, Array]
) -> dict[int, Array]:
    """LiteRT's outputs where the nodes that make integers read these floats. It still computes its own beside them."""
    graphs = list(reference.file.graphs)
    graph = graphs[signature.subgraph]
    editor = GraphEditor(graph)
    given = {index: editor.input(values.shape, graph.tensors[index].dtype) for index, values in floats.items()}
    editor.nodes = [
        replace(node, inputs=tuple(given.get(index, index) for index in node.inputs))
        if _writes_integers(graph, node)
        else node
        for node in graph.nodes
    ]
    graphs[signature.subgraph] = editor.graph()
    model = replace(reference.file, graphs=tuple(graphs))
    inputs = {str(index): index for index in (*signature.inputs.values(), *given.values())}
    edited = LoadedModel(model, reference.device, reference.threads, floats_on_reference=True)
    values = row.values | {given[index]: array for index, array in floats.items()}
    return edited.assemble(replace(signature, inputs=inputs), (), Precision.EXACT).run_one(Row(values)).values
