"""Which tensors can hold no negative value, whatever the model's inputs are."""

import numpy as np

from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor

# The fused activations RELU and RELU6.
RECTIFIERS = (1, 3)
_NEVER_NEGATIVE = frozenset(
    [
        "ABS",
        "EXP",
        "LOGISTIC",
        "RELU",
        "RELU6",
        "RELU_0_TO_1",
        "RSQRT",
        "SOFTMAX",
        "SQRT",
        "SQUARE",
        "SQUARED_DIFFERENCE",
    ]
)
_FOLLOWS_FIRST_INPUT = frozenset(
    [
        "AVERAGE_POOL_2D",
        "CAST",
        "DEPTH_TO_SPACE",
        "DEQUANTIZE",
        "EXPAND_DIMS",
        "GATHER",
        "GELU",
        "HARD_SWISH",
        "LEAKY_RELU",
        "LOCAL_RESPONSE_NORMALIZATION",
        "MAX_POOL_2D",
        "MEAN",
        "MIRROR_PAD",
        "PAD",
        "POW",
        "QUANTIZE",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "RESHAPE",
        "RESIZE_BILINEAR",
        "RESIZE_NEAREST_NEIGHBOR",
        "SLICE",
        "SPACE_TO_DEPTH",
        "SPLIT_V",
        "SQUEEZE",
        "STRIDED_SLICE",
        "SUM",
        "TANH",
        "TILE",
        "TRANSPOSE",
        "UNPACK",
    ]
)
_FOLLOWS_ALL_INPUTS = frozenset(["ADD", "CONCATENATION", "DIV", "MINIMUM", "MUL", "PACK"])


def non_negative_tensors(graph: Graph) -> set[int]:
    found = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype is DType.BOOL}

    def holds(index: int) -> bool:
        return index in found or (index != ABSENT and _is_non_negative_constant(graph.tensors[index]))

    for node in graph.nodes:
        if (
            node.op in _NEVER_NEGATIVE
            or node.options.get("fused_activation_function") in RECTIFIERS
            or (node.op == "MUL" and len(set(node.inputs)) == 1)
            or (node.op == "MAXIMUM" and any(map(holds, node.inputs)))
            or (node.op == "SPLIT" and any(map(holds, node.inputs[1:])))
            or (node.op in _FOLLOWS_FIRST_INPUT and any(map(holds, node.inputs[:1])))
            or (node.op in _FOLLOWS_ALL_INPUTS and all(map(holds, node.inputs)))
        ):
            found.update(node.outputs)
    return found


def _is_non_negative_constant(tensor: Tensor) -> bool:
    is_float = tensor.dtype in (DType.FLOAT32, DType.FLOAT16)
    return tensor.is_constant and is_float and not tensor.sparsity and bool(np.all(decode(tensor) >= 0))
