"""The lowest version that a node needs, for the operators whose versions follow from few facts.

The numbers are those of LiteRT's `tools/versioning/op_version.cc`.
"""

from collections.abc import Sequence

from litesplit.engine.partition.delegates.conditions import COMPARISONS
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import ABSENT, Node, Tensor

_FIRST_TYPES = (DType.FLOAT32, DType.INT32, DType.UINT8)
# These gained int8 in version 2, and need version 1 for the types above.
_INT8_IN_2 = frozenset(
    {
        *("ADD", "SUB", "MAXIMUM", "MINIMUM", "CONCATENATION", "PAD", "PADV2", "MIRROR_PAD", "SLICE", "STRIDED_SLICE"),
        *("TRANSPOSE", "GATHER", "SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "SELECT", "SOFTMAX", "TANH"),
        *("LOGISTIC", "RELU6", "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", *COMPARISONS),
    }
)
_FLOAT_IN_1 = frozenset({"MUL", "DIV", "RELU", "RSQRT", "ABS", "EXP", "LOG", "SQRT", "GELU", "SQUARED_DIFFERENCE"})
_BY_TYPE = {
    ("DEQUANTIZE", DType.FLOAT16): 3,
    ("DEQUANTIZE", DType.INT8): 2,
    ("DEQUANTIZE", DType.UINT8): 1,
    ("CONCATENATION", DType.BOOL): 1,
    ("GATHER", DType.BOOL): 3,
    ("MUL", DType.INT32): 1,
    ("SLICE", DType.BOOL): 1,
    ("STRIDED_SLICE", DType.BOOL): 3,
    ("TILE", DType.INT8): 3,
    ("TRANSPOSE", DType.BOOL): 3,
}
_LATER_OPTIONS = ("batch_dims", "ellipsis_mask", "new_axis_mask", "offset", "asymmetric_quantize_inputs")


def lowest_version(node: Node, tensors: Sequence[Tensor]) -> int | None:
    """The lowest version of its operator that the node needs, or None where that is not known."""
    operands = [tensors[index] for index in (*node.inputs, *node.outputs) if index != ABSENT]
    if len(operands) < 2 or any(len(t.shape) > 4 for t in operands) or any(map(node.options.get, _LATER_OPTIONS)):
        return None
    dtype = operands[node.op in ("SELECT", "TRANSPOSE_CONV")].dtype
    is_float = all(tensor.dtype in (DType.FLOAT32, DType.INT32) for tensor in operands)
    if node.op == "TRANSPOSE_CONV" and not node.options["fused_activation_function"]:
        return 3 if is_float or operands[-1].dtype is DType.INT8 else None
    if node.op == "FULLY_CONNECTED" and is_float:
        return 6 if len(node.inputs) == 2 else 5 if node.options["keep_num_dims"] else 1
    if any(tensor.has_channel_scales for tensor in operands):
        return None
    if node.op in _INT8_IN_2 and (dtype is DType.INT8 or dtype in _FIRST_TYPES):
        return 1 + (dtype is DType.INT8)
    return 1 if node.op in _FLOAT_IN_1 and dtype is DType.FLOAT32 else _BY_TYPE.get((node.op, dtype))
