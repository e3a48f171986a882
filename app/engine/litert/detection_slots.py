"""Clearing the slots that the detection post-process leaves unwritten.

With its fast suppression, LiteRT's kernel writes only as many boxes as it found. The others hold what was in that
memory before, which may be an earlier request's boxes. Only what LiteRT runs needs this.
"""

from dataclasses import replace

import numpy as np

from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.custom_operators import DETECTION, detection_options
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, TfliteModel

_NEVER = np.inf
_MAX_SLOTS = 1 << 24


def with_cleared_slots(model: TfliteModel) -> TfliteModel:
    """The model with zeros in every slot past a detector's count, or the same object if it has no detector."""
    return model.with_graphs(map(cleared, model.graphs))


def cleared(graph: Graph) -> Graph:
    """`with_cleared_slots` for one graph, whose tensors keep their indices."""
    if all(node.op != DETECTION for node in graph.nodes):
        return graph
    editor = GraphEditor(graph)
    editor.nodes = []
    for node in graph.nodes:
        if (ranks := _detection_of_each_slot(node)) is None:
            editor.nodes.append(node)
            continue
        *results, count = node.outputs
        # Every tensor is made float32 by the kernel, whatever the file declares.
        raw = [editor.tensor(graph.tensors[result].shape) for result in results]
        editor.nodes.append(replace(node, outputs=(*raw, count)))
        for source, result, is_boxes in zip(raw, results, (True, False, False), strict=True):
            shape = (1, len(ranks), 4) if is_boxes else (1, len(ranks))
            # SELECT_V2 of single elements keeps its output's stored shape, which may be stale.
            editor.tensors[result] = replace(graph.tensors[result], shape=shape, shape_signature=None)
            rank = editor.constant(ranks[None, :, None] if is_boxes else ranks[None])
            is_written = editor.op("LESS", rank, count, dtype="bool", origin=node.origin)
            editor.node("SELECT_V2", [is_written, source, editor.constant(0)], [result], origin=node.origin)
    return editor.graph()


def _detection_of_each_slot(node: Node) -> np.ndarray | None:
    """For each slot, the rank of the detection that fills it. None for any other node, or one that LiteRT rejects."""
    if node.op != DETECTION or len(node.outputs) != 4 or ABSENT in node.outputs:
        return None
    if not (options := detection_options(node)):
        return None
    detections, per_detection = options.max_detections, options.classes_per_detection
    if min(detections, per_detection) < 1 or detections * per_detection > _MAX_SLOTS:
        return None
    slots = np.arange(detections * per_detection)
    if options.is_regular:
        return slots
    return np.where(slots % per_detection < options.classes, slots // per_detection, _NEVER)
