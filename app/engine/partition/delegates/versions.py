"""Why a file's operator has a version past the delegate's, and how to lower it.

The converter stores one version for all of a file's nodes of an operator: the highest that any of them needs. So the
node to change is often not the one that is refused. The causes follow LiteRT's `tools/versioning/op_version.cc`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node, NodeIndex, Tensor, TfliteModel

_NAMED_NODES = 3


class _Feature(NamedTuple):
    """Something about a node that raises its operator's version."""

    name: str
    remedy: str
    # Takes the node, and its inputs and outputs.
    is_in: Callable[[Node, list[Tensor]], object]


def _option(option: str, name: str, remedy: str) -> _Feature:
    return _Feature(name, remedy, lambda node, _: node.options.get(option))


def _type(dtype: DType, remedy: str) -> _Feature:
    """A type among the node's data: its first input and its output, since other operands may be indices or biases."""
    return _Feature(
        f"{dtype} data", remedy, lambda _, tensors: any(t.dtype is dtype for t in tensors[:1] + tensors[-1:])
    )


def _rank(highest: int) -> _Feature:
    return _Feature(
        f"a tensor of rank {highest + 1} or more",
        "keep those tensors at rank 4 or less, by merging neighbouring axes",
        lambda _, tensors: any(len(tensor.shape) > highest for tensor in tensors),
    )


def _has_channel_scales(_: Node, tensors: list[Tensor]) -> bool:
    return any(tensor.has_channel_scales for tensor in tensors)


_IN_FLOAT = "compute those in float32"
_INT16 = _type(DType.INT16, "quantise activations to 8 bits, or keep them in float")
_INT64 = _type(DType.INT64, "compute those in int32, or export with fixed shapes if they are shape arithmetic")
_BOOL = _type(DType.BOOL, "keep those masks as floats")
_STRING = _type(DType.STRING, "handle strings in the app")
_UINT32, _FLOAT16 = _type(DType.UINT32, _IN_FLOAT), _type(DType.FLOAT16, _IN_FLOAT)
_NARROW = _Feature(
    "values of fewer than 8 bits",
    "quantise to 8 bits",
    lambda _, tensors: any(tensor.dtype in (DType.INT4, DType.UINT4, DType.INT2) for tensor in tensors),
)
_PER_CHANNEL = _Feature(
    "a scale for each channel", "quantise those with one scale for each tensor", _has_channel_scales
)
_SLICE_BY_RANGES = "give every axis a range, with no ... or None, and RESHAPE afterwards"

# For each operator, what raises it past the version in the delegate's table.
_FEATURES: dict[str, tuple[_Feature, ...]] = {
    **dict.fromkeys(
        ("AVERAGE_POOL_2D", "MAX_POOL_2D", "GREATER_EQUAL", "LESS", "LOGISTIC", "LSTM", "MIRROR_PAD", "RELU"), (_INT16,)
    ),
    **dict.fromkeys(("RELU6", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RSQRT", "SOFTMAX", "TANH"), (_INT16,)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), (_INT16, _NARROW)),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), (_INT16, _STRING)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), (_INT16, _rank(4))),
    **dict.fromkeys(("PAD", "PADV2"), (_INT16, _BOOL, _rank(4))),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), (_NARROW, _PER_CHANNEL)),
    "ABS": (_INT16, _type(DType.INT32, _IN_FLOAT)),
    "ADD": (_INT16, _INT64, _FLOAT16),
    "CONCATENATION": (_INT16, _UINT32, _NARROW),
    "FLOOR_DIV": (_INT16, _type(DType.INT8, _IN_FLOAT)),
    "FULLY_CONNECTED": (
        _INT16,
        _NARROW,
        _Feature(
            "float inputs and int8 weights with a scale for each channel",
            "set the converter's _experimental_disable_per_channel_quantization_for_dense_layers to True, or store "
            "the weights as float16",
            lambda node, tensors: _has_channel_scales(node, tensors) and tensors[0].dtype is DType.FLOAT32,
        ),
    ),
    "GATHER": (
        _INT16,
        _BOOL,
        _NARROW,
        _type(DType.INT8, "leave those nodes and their tables unquantised"),
        _option("batch_dims", "batch_dims", "flatten the batch into the indices"),
        _Feature("int16 indices", "use int32", lambda _, tensors: any(t.dtype is DType.INT16 for t in tensors[1:-1])),
    ),
    "MUL": (_INT16, _INT64, _UINT32, _FLOAT16, _type(DType.COMPLEX64, "keep real and imaginary parts apart")),
    "SELECT": (_rank(4),),
    "SLICE": (_INT16, _STRING, _UINT32, _NARROW, _rank(4)),
    "STRIDED_SLICE": (
        _STRING,
        _UINT32,
        _option("ellipsis_mask", "an ellipsis", _SLICE_BY_RANGES),
        _option("new_axis_mask", "a new axis", _SLICE_BY_RANGES),
        _option("offset", "an end that counts from the start", "slice with constant bounds"),
    ),
    "SUB": (_INT16, _INT64, _rank(4)),
    "TRANSPOSE": (_INT16, _NARROW, _type(DType.BFLOAT16, _IN_FLOAT), _rank(5)),
    "TRANSPOSE_CONV": (
        _INT16,
        _option(
            "fused_activation_function",
            "a fused activation",
            "the converter fuses any ReLU that follows, even as a layer of its own, so write that one as "
            "(x + abs(x)) * 0.5, which is equal and stays apart",
        ),
    ),
}


def _nodes_with(feature: _Feature, model: TfliteModel, op: str) -> Iterator[NodeIndex]:
    for index, graph in enumerate(model.graphs):
        for position, node in enumerate(graph.nodes):
            if node.op == op and feature.is_in(node, graph.operands(node)):
                yield index, position


def version_raisers(model: TfliteModel, op: str) -> list[tuple[NodeIndex, str]]:
    """The nodes that are known to raise the operator's version, each with what does so."""
    return [(index, feature.name) for feature in _FEATURES.get(op, ()) for index in _nodes_with(feature, model, op)]


def node_label(index: NodeIndex) -> str:
    return f"{index[1]} of subgraph {index[0]}" if index[0] else str(index[1])


def version_remedy(model: TfliteModel, op: str) -> str:
    """What to change so that the converter gives `op` a lower version, with the nodes that raise it."""
    changes = []
    for feature in _FEATURES.get(op, ()):
        if nodes := list(map(node_label, _nodes_with(feature, model, op))):
            more = f" and {len(nodes) - _NAMED_NODES} more" if len(nodes) > _NAMED_NODES else ""
            where = f"node{'s' * (len(nodes) > 1)} {', '.join(nodes[:_NAMED_NODES])}{more}"
            changes.append(f"It is raised by {feature.name}, in {where}: {feature.remedy}.")
    unknown = (
        "None of them has a type, rank or option that is known to raise it: convert the model again or, if its "
        "outputs stay the same, lower the version in the file's operator codes."
    )
    return " ".join(
        [f"All {op} nodes of a file share the highest version that one of them needs.", *(changes or [unknown])]
    )
