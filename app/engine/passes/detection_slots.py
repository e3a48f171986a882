"""Clearing the slots that the detection post-process leaves unwritten.

With its fast suppression, LiteRT's kernel writes only as many boxes as it found. The others hold what was in that
memory before, which may be an earlier request's boxes.
"""

from dataclasses import replace

import numpy as np

from litesplit.engine.graph import ABSENT, Graph, Model, Node
from litesplit.engine.tflite.builder import GraphEditor
from litesplit.engine.tflite.custom_operators import DETECTION, flexbuffer_options

_NEVER = np.inf
_MAX_SLOTS = 1 << 24


def with_cleared_slots(model: Model) -> Model:
    """The model with zeros in every slot past a detector's count, or the same object if it has no detector."""
    graphs = tuple(map(_cleared, model.graphs))
    return model if graphs == model.graphs else replace(model, graphs=graphs)


def _cleared(graph: Graph) -> Graph:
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
        for source, result, shape in zip(raw, results, [(1, -1, 1), (1, -1), (1, -1)], strict=True):
            is_written = editor.op(
                "LESS", editor.constant(ranks.reshape(shape)), count, dtype="bool", origin=node.origin
            )
            editor.node("SELECT_V2", [is_written, source, editor.constant(0)], [result], origin=node.origin)
    return editor.graph()


def _detection_of_each_slot(node: Node) -> np.ndarray | None:
    """For each slot, the rank of the detection that fills it. None for any other node, or one that LiteRT rejects."""
    if node.op != DETECTION or len(node.outputs) != 4 or ABSENT in node.outputs:
        return None
    options = flexbuffer_options(node) or {}
    sizes = (options.get(name, 0) for name in ("max_detections", "max_classes_per_detection", "num_classes"))
    detections, per_detection, classes = (int(size) if np.isfinite(size) else 0 for size in sizes)
    if min(detections, per_detection) < 1 or detections * per_detection > _MAX_SLOTS:
        return None
    slots = np.arange(detections * per_detection)
    if options.get("use_regular_nms"):
        return slots
    return np.where(slots % per_detection < classes, slots // per_detection, _NEVER)
