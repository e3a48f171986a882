"""The operators that the mobile GPU delegate knows: the highest version of each, and its conditions."""

from litesplit.engine.partition.delegates import conditions
from litesplit.engine.partition.delegates.conditions import COMPARISONS, at_least, counts, option_is
from litesplit.engine.partition.delegates.rule_table import ANY, REAL, RuleTable, row, types

_READS_BOOL = REAL | types("bool", "")
_WRITES_BOOL = REAL | types("", "bool")
_READS_INT32 = REAL | types("int32", "")

_default_weights = option_is("weights_format", 0)

_BUILTIN = {
    **dict.fromkeys(("ABS", "COS", "ELU", "EXP", "FLOOR", "GELU", "LOG", "LOGISTIC"), row(2, conditions.unary)),
    **dict.fromkeys(("NEG", "RSQRT", "SIGN", "SIN", "SQRT", "SQUARE", "TANH"), row(2, conditions.unary)),
    **dict.fromkeys(("LEAKY_RELU", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"), row(2)),
    **dict.fromkeys(
        ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE"), row(2, conditions.binary)
    ),
    **dict.fromkeys(COMPARISONS, row(2, conditions.compare, types=_WRITES_BOOL)),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), row(ANY, conditions.reduce)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), row(2, conditions.one_runtime_input, conditions.pool)),
    "ADD": row(2, counts(inputs=2), conditions.broadcast),
    "ADD_N": row(2, counts(inputs=2)),
    "BATCH_MATMUL": row(ANY, counts(inputs=2, outputs=1)),
    "CAST": row(ANY, conditions.cast, types=REAL | types("bool int32")),
    "CONCATENATION": row(2),
    "CONV_2D": row(6, conditions.convolution),
    "CUMSUM": row(1, counts(inputs=2, outputs=1), conditions.keeps_float, conditions.constant_axes),
    "DENSIFY": row(1, counts(runtime_inputs=0, outputs=1)),
    "DEPTH_TO_SPACE": row(ANY, conditions.one_runtime_input, conditions.block_size),
    "DEPTHWISE_CONV_2D": row(6, conditions.convolution, conditions.depthwise),
    "DEQUANTIZE": row(
        3, counts(inputs=1, outputs=1), conditions.not_int16, without_quant_ops=conditions.needs_quant_ops
    ),
    "DIV": row(2, conditions.binary, conditions.supported_activation),
    "FULLY_CONNECTED": row(
        9, counts(inputs=at_least(1), runtime_inputs=(0, 1, 2)), _default_weights, conditions.dense_layer
    ),
    "GATHER": row(1, conditions.binary, conditions.index_vector, types=_READS_INT32),
    "HARD_SWISH": row(ANY, conditions.one_runtime_input),
    "LOGICAL_AND": row(2, conditions.binary, types=_READS_BOOL | _WRITES_BOOL),
    "LSTM": row(4, conditions.lstm),
    "MIRROR_PAD": row(2, conditions.reflects, conditions.pad),
    "MUL": row(3, counts(inputs=2), conditions.broadcast, conditions.supported_activation),
    "ONE_HOT": row(1, counts(inputs=4, outputs=1), conditions.one_hot, types=_READS_INT32),
    "PACK": row(ANY),
    "PAD": row(2, conditions.pad),
    "PADV2": row(2, conditions.pad),
    "PRELU": row(1),
    "QUANTIZE": row(2, conditions.one_runtime_input, without_quant_ops=conditions.needs_quant_ops),
    "RESHAPE": row(1, conditions.one_runtime_input),
    "RESIZE_BILINEAR": row(3, conditions.one_runtime_input, conditions.one_resize_mode),
    "RESIZE_NEAREST_NEIGHBOR": row(3, conditions.one_runtime_input),
    "SELECT": row(1, counts(inputs=3, outputs=1), conditions.select, types=_READS_BOOL),
    "SELECT_V2": row(1, counts(inputs=3, outputs=1), conditions.select, types=_READS_BOOL),
    "SLICE": row(2, counts(inputs=at_least(3)), conditions.rank_3_or_4),
    "SOFTMAX": row(2, option_is("beta", 1)),
    "SPACE_TO_DEPTH": row(2, conditions.one_runtime_input, conditions.block_size),
    "SPLIT": row(ANY, needs_opencl=True),
    "SPLIT_V": row(ANY, needs_opencl=True),
    "STRIDED_SLICE": row(4, conditions.no_rank_changing_masks, counts(inputs=at_least(4)), conditions.rank_3_or_4),
    "SUB": row(2, conditions.binary, conditions.supported_activation),
    "TILE": row(ANY, conditions.one_runtime_input),
    "TRANSPOSE": row(4, conditions.one_runtime_input),
    "TRANSPOSE_CONV": row(3, conditions.conv, conditions.strides),
    "UNPACK": row(ANY),
}

_CUSTOM = {
    "Convolution2DTransposeBias": row(ANY, counts(inputs=at_least(2)), conditions.custom_strides),
    "MaxPoolingWithArgmax2D": row(2, conditions.pooling_with_indices),
    "MaxUnpooling2D": row(ANY, conditions.unpooling),
    "Resampler": row(ANY, counts(runtime_inputs=2, outputs=1), conditions.resampler),
}

# The early delegate had these rows, and no custom operators.
_CLASSIC_OPS = (
    *("ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "CONV_2D"),
    *("COS", "DEPTHWISE_CONV_2D", "DEQUANTIZE", "DIV", "ELU", "EXP"),
    *("FULLY_CONNECTED", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "LSTM"),
    *("MAX_POOL_2D", "MAXIMUM", "MEAN", "MINIMUM", "MIRROR_PAD", "MUL"),
    *("NEG", "PAD", "POW", "PRELU", "QUANTIZE", "REDUCE_MAX"),
    *("REDUCE_MIN", "REDUCE_PROD", "RELU", "RELU6", "RESHAPE", "RESIZE_BILINEAR"),
    *("RESIZE_NEAREST_NEIGHBOR", "RSQRT", "SIN", "SLICE", "SOFTMAX", "SPACE_TO_DEPTH"),
    *("SQRT", "SQUARE", "SQUARED_DIFFERENCE", "STRIDED_SLICE", "SUB", "SUM"),
    *("TANH", "TRANSPOSE", "TRANSPOSE_CONV"),
)

LITERT_GPU_RULES = RuleTable(_BUILTIN, _CUSTOM)
GPU_CLASSIC_RULES = RuleTable({op: _BUILTIN[op] for op in _CLASSIC_OPS})
