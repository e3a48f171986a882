"""Outputs that `CompiledModel` never writes, whichever nodes the accelerator takes."""

from collections.abc import Iterator

from litesplit.engine.partition.verdicts import WrongOutput
from litesplit.engine.tflite.graph import Graph


def wrong_outputs(graph: Graph) -> Iterator[WrongOutput]:
    """The known faults among the outputs of a graph that an app runs."""
    for index in dict.fromkeys(graph.outputs):
        if index in graph.inputs:
            yield WrongOutput(index, "it is an input too (output_is_input)")
        elif graph.outputs.count(index) > 1:
            yield WrongOutput(index, "it is listed twice (output_listed_twice)")
