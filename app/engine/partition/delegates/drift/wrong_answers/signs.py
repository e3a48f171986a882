"""Which tensors can hold no negative value, whatever the model's inputs are."""

import numpy as np

from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Graph, Tensor
from litesplit.engine.tflite.schema import Activation

RECTIFIERS = (Activation.RELU, Activation.RELU6)
_NEVER_NEGATIVE = {
    *("ABS", "EXP", "RSQRT", "SQRT", "SQUARE", "SQUARED_DIFFERENCE"),
    *("LOGISTIC", "RELU", "RELU6", "RELU_0_TO_1", "SOFTMAX"),
}
_FOLLOWS_FIRST_INPUT = {
    *("CAST", "DEQUANTIZE", "QUANTIZE", "GELU", "HARD_SWISH", "LEAKY_RELU", "POW", "TANH"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"),
    *("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"),
    *("GATHER", "SLICE", "SPLIT_V", "STRIDED_SLICE", "UNPACK"),
    *("MIRROR_PAD", "PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TILE"),
}
_FOLLOWS_ALL_INPUTS = {"ADD", "CONCATENATION", "DIV", "MINIMUM", "MUL", "PACK"}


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
