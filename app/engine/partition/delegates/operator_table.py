"""The operators that the mobile GPU delegate knows: the highest version of each, and its conditions."""

from dataclasses import dataclass
from typing import Any

from litesplit.engine.dtypes import DType
from litesplit.engine.partition.delegates.conditions import (
    Condition,
    act,
    all_of,
    at_least,
    binary,
    block_size,
    broadcast,
    cast,
    compare,
    constant_axes,
    conv,
    counts,
    custom_act,
    custom_strides,
    custom_window,
    dense_layer,
    depthwise,
    dilations,
    index_vector,
    keeps_float,
    lstm,
    not_int16,
    one_convention,
    one_hot,
    option_is,
    pad,
    plain_slice,
    rank_3_or_4,
    reduce,
    reflects,
    resampler,
    select,
    single,
    strides,
    unary,
    window,
)

ANY = 1 << 31
BOOL, INT32 = frozenset({DType.BOOL}), frozenset({DType.INT32})


@dataclass(frozen=True, slots=True)
class Row:
    max_version: int
    condition: Condition
    # Types that the gate admits for this operator's inputs and outputs, beyond the usual ones.
    takes: frozenset[DType] = frozenset()
    gives: frozenset[DType] = frozenset()
    # The row counts only with `allow_quant_ops`.
    quant: bool = False
    # The row counts only on a device with OpenCL.
    opencl: bool = False
    # The early delegate had this row too.
    classic: bool = False


def row(max_version: int, *conditions: Condition, **fields: Any) -> Row:
    return Row(max_version, all_of(*conditions), **fields)


default_weights = option_is("weights_format", 0)

ROWS = {
    "ABS": row(2, unary, classic=True),
    "ADD": row(2, counts(inputs=2), broadcast, classic=True),
    "ADD_N": row(2, counts(inputs=2)),
    "AVERAGE_POOL_2D": row(2, single, window, strides, act, classic=True),
    "BATCH_MATMUL": row(ANY, counts(inputs=2, outputs=1), classic=True),
    "CAST": row(ANY, cast, takes=BOOL | INT32, gives=BOOL | INT32),
    "CONCATENATION": row(2, classic=True),
    "CONV_2D": row(6, conv, strides, dilations, act, classic=True),
    "COS": row(2, unary, classic=True),
    "CUMSUM": row(1, counts(inputs=2, outputs=1), keeps_float, constant_axes),
    "DENSIFY": row(1, counts(runtime_inputs=0, outputs=1)),
    "DEPTH_TO_SPACE": row(ANY, single, block_size),
    "DEPTHWISE_CONV_2D": row(6, conv, strides, dilations, act, depthwise, classic=True),
    "DEQUANTIZE": row(3, counts(inputs=1, outputs=1), not_int16, quant=True, classic=True),
    "DIV": row(2, binary, act, classic=True),
    "ELU": row(2, unary, classic=True),
    "EQUAL": row(2, compare, gives=BOOL),
    "EXP": row(2, unary, classic=True),
    "FLOOR": row(2, unary),
    "FLOOR_DIV": row(2, binary),
    "FLOOR_MOD": row(2, binary),
    "FULLY_CONNECTED": row(
        9, counts(inputs=at_least(1), runtime_inputs=(0, 1, 2)), default_weights, dense_layer, classic=True
    ),
    "GATHER": row(1, binary, index_vector, takes=INT32),
    "GELU": row(2, unary),
    "GREATER": row(2, compare, gives=BOOL),
    "GREATER_EQUAL": row(2, compare, gives=BOOL),
    "HARD_SWISH": row(ANY, single, classic=True),
    "LEAKY_RELU": row(2, classic=True),
    "LESS": row(2, compare, gives=BOOL),
    "LESS_EQUAL": row(2, compare, gives=BOOL),
    "LOG": row(2, unary, classic=True),
    "LOGICAL_AND": row(2, binary, takes=BOOL, gives=BOOL),
    "LOGISTIC": row(2, unary, classic=True),
    "LSTM": row(4, lstm, classic=True),
    "MAX_POOL_2D": row(2, single, window, strides, act, classic=True),
    "MAXIMUM": row(2, binary, classic=True),
    "MEAN": row(ANY, reduce, classic=True),
    "MINIMUM": row(2, binary, classic=True),
    "MIRROR_PAD": row(2, reflects, pad, classic=True),
    "MUL": row(3, counts(inputs=2), broadcast, act, classic=True),
    "NEG": row(2, unary, classic=True),
    "NOT_EQUAL": row(2, compare, gives=BOOL),
    "ONE_HOT": row(1, counts(inputs=4, outputs=1), one_hot, takes=INT32),
    "PACK": row(ANY),
    "PAD": row(2, pad, classic=True),
    "PADV2": row(2, pad),
    "POW": row(2, binary, classic=True),
    "PRELU": row(1, classic=True),
    "QUANTIZE": row(2, single, quant=True, classic=True),
    "REDUCE_MAX": row(ANY, reduce, classic=True),
    "REDUCE_MIN": row(ANY, reduce, classic=True),
    "REDUCE_PROD": row(ANY, reduce, classic=True),
    "RELU": row(2, classic=True),
    "RELU6": row(2, classic=True),
    "RELU_0_TO_1": row(2),
    "RELU_N1_TO_1": row(2),
    "RESHAPE": row(1, single, classic=True),
    "RESIZE_BILINEAR": row(3, single, one_convention, classic=True),
    "RESIZE_NEAREST_NEIGHBOR": row(3, single, classic=True),
    "RSQRT": row(2, unary, classic=True),
    "SELECT": row(1, counts(inputs=3, outputs=1), select, takes=BOOL),
    "SELECT_V2": row(1, counts(inputs=3, outputs=1), select, takes=BOOL),
    "SIGN": row(2, unary),
    "SIN": row(2, unary, classic=True),
    "SLICE": row(2, counts(inputs=at_least(3)), rank_3_or_4, classic=True),
    "SOFTMAX": row(2, option_is("beta", 1), classic=True),
    "SPACE_TO_DEPTH": row(2, single, block_size, classic=True),
    "SPLIT": row(ANY, opencl=True),
    "SPLIT_V": row(ANY, opencl=True),
    "SQRT": row(2, unary, classic=True),
    "SQUARE": row(2, unary, classic=True),
    "SQUARED_DIFFERENCE": row(2, binary, classic=True),
    "STRIDED_SLICE": row(4, plain_slice, counts(inputs=at_least(4)), rank_3_or_4, classic=True),
    "SUB": row(2, binary, act, classic=True),
    "SUM": row(ANY, reduce, classic=True),
    "TANH": row(2, unary, classic=True),
    "TILE": row(ANY, single),
    "TRANSPOSE": row(4, single, classic=True),
    "TRANSPOSE_CONV": row(3, conv, strides, classic=True),
    "UNPACK": row(ANY),
}

CUSTOM_ROWS = {
    "Convolution2DTransposeBias": row(ANY, counts(inputs=at_least(2)), custom_strides),
    "MaxPoolingWithArgmax2D": row(2, counts(runtime_inputs=1, outputs=2), custom_strides, custom_window, custom_act),
    "MaxUnpooling2D": row(ANY, counts(runtime_inputs=2, outputs=1), custom_strides, custom_window),
    "Resampler": row(ANY, counts(runtime_inputs=2, outputs=1), resampler),
}
