"""Faults of nodes that work along an axis.

The accelerator stores a tensor's first axis as the batch, and its last in groups of four values.
"""

from litesplit.engine.partition.delegates.drift.wrong_answers.fault import DelegatedGraph, fault
from litesplit.engine.tflite.graph import Node

# A longer axis is wrong in the same way, but all its values are seldom negative.
_FEW_CLASSES = 8


def _channels(graph: DelegatedGraph, node: Node) -> int:
    """The length of the first input's last axis, or 0 where that is the batch."""
    shape = graph.shape(node.inputs[0])
    return shape[-1] if len(shape) > 1 else 0


def _works_on_last_axis(graph: DelegatedGraph, node: Node) -> bool:
    source, axes = node.inputs[:2]
    return graph.is_constant(axes) and not {-1, len(graph.shape(source)) - 1}.isdisjoint(graph.values(axes).flat)


@fault("PAD PADV2 MIRROR_PAD", "Reshape to rank 4 with a leading axis of 1, pad there, and reshape back.")
def pad_of_rank_3(graph: DelegatedGraph, node: Node) -> str | None:
    source, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if len(source) == 3 and result[0] > 1:
        return f"it pads {source} to {result}, of rank 3 with a first axis longer than 1"
    return None


@fault("PAD PADV2", "Transpose the batch to another axis, pad there, and transpose back.")
def pad_of_batch(graph: DelegatedGraph, node: Node) -> str | None:
    source, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    return f"it pads a batch of 1 to {result[0]}" if len(source) == 4 and source[0] == 1 < result[0] else None


@fault("SOFTMAX", "Reshape to [1, length], and reshape the result back.")
def softmax_of_rank_1(graph: DelegatedGraph, node: Node) -> str | None:
    shape = graph.shape(node.inputs[0])
    return f"each value of {shape} is normalised by itself" if len(shape) == 1 and shape[0] > 1 else None


@fault("CUMSUM", "Reshape to rank 4 with leading axes of 1, and count the axis from the front.")
def cumsum_axis(graph: DelegatedGraph, node: Node) -> str | None:
    shape = graph.shape(node.inputs[0])
    if not graph.is_constant(node.inputs[1]) or graph.tensors[node.inputs[1]].size != 1:
        return None
    axis = int(graph.values(node.inputs[1]).item())
    is_misread = (axis, len(shape)) != (-2, 2) if axis < 0 else axis == 0 and len(shape) < 4
    if is_misread and -len(shape) <= axis < len(shape) and shape[axis] > 1:
        return f"it takes axis {axis} of {shape} for another one"
    return None


@fault("CUMSUM", "Subtract the input for an exclusive sum. For a reverse one, subtract that from the SUM.")
def cumsum_options(_: DelegatedGraph, node: Node) -> str | None:
    ignored = " and ".join(name for name in ("exclusive", "reverse") if node.options[name])
    return f"it ignores the option {ignored}" if ignored else None


@fault("REVERSE_V2", "Add a last axis of 1, and reshape the result back.")
def reverse_of_last_axis(graph: DelegatedGraph, node: Node) -> str | None:
    channels = _channels(graph, node)
    if channels > 4 and channels % 4 and _works_on_last_axis(graph, node):
        return f"it reverses a last axis of {channels}, which is over 4 and no multiple of it"
    return None


@fault("ARG_MAX", "Add a last axis of 1, and reshape the result back.")
def arg_max_of_last_axis(graph: DelegatedGraph, node: Node) -> str | None:
    channels = _channels(graph, node)
    is_filled = channels % 4 and channels < _FEW_CLASSES and _works_on_last_axis(graph, node)
    if is_filled and node.inputs[0] not in graph.non_negative:
        return f"its axis of {channels} is filled up to a multiple of 4, and the filling can win over negative values"
    return None


@fault("TOPK_V2", "Pad the last axis to a multiple of 4, with a value below all others.")
def top_k_of_last_axis(graph: DelegatedGraph, node: Node) -> str | None:
    channels = _channels(graph, node)
    return f"it never sees the last {channels % 4} of its {channels} values" if channels % 4 else None


@fault("ONE_HOT", "Flatten the indices, and reshape the result.")
def one_hot_of_rank_3(graph: DelegatedGraph, node: Node) -> str | None:
    shape = graph.shape(node.inputs[0])
    return (
        f"its indices {shape} have rank 3 and a middle axis longer than 1" if len(shape) == 3 and shape[1] > 1 else None
    )


@fault("GATHER", "Merge the batch into the gathered axis, and add each row's offset to its indices.")
def gather_with_batch(graph: DelegatedGraph, node: Node) -> str | None:
    if node.options["batch_dims"] and graph.shape(node.inputs[0])[:1] != [1]:
        return "it ignores the option batch_dims"
    return None


@fault("CONCATENATION", "Replace it with a RESHAPE.")
def concatenation_of_one(graph: DelegatedGraph, node: Node) -> str | None:
    source = node.inputs[0]
    # The accelerator drops the node where it can hand the result to the node before.
    is_dropped = graph.writer(source) and graph.only_reader(source)
    if len(node.inputs) == 1 and graph.shape(source)[:1] == [1] and not is_dropped:
        return "it has one input, so WebGPU rejects its shader, and LiteRT only logs that"
    return None
