"""The operators that ML Drift knows: the highest version of each, the types that it takes, and its conditions."""

from dataclasses import replace

from litesplit.engine.partition.delegates import conditions as shared
from litesplit.engine.partition.delegates.conditions import Condition, all_of, at_least, counts, option_is, runtime
from litesplit.engine.partition.delegates.drift import conditions
from litesplit.engine.partition.delegates.drift.conditions import reads, stored_integers, writes
from litesplit.engine.partition.delegates.rule_table import ANY, REAL, OperatorRule, RuleTable, Types, row, types
from litesplit.engine.tflite.dtypes import DType

FLOAT = REAL | types("bool int4 int2", "")
BFLOAT = FLOAT | types("bfloat16")
SIGNED = FLOAT | types("int16 int32")
NUMERIC = BFLOAT | SIGNED
EVERY = NUMERIC | types("bool uint16 uint32")
INDEXED = FLOAT | types("int32", "")
COUNTING = FLOAT | types("int32")
COMPARED = FLOAT | types("int16 int32 uint16 uint32", "bool")
LOGICAL = types("bool int8 int16 int32")


def _row(max_version: int, allowed: Types, *checks: Condition) -> OperatorRule:
    return row(max_version, *checks, writes, types=allowed)


def _quantizing(max_version: int, *checks: Condition) -> OperatorRule:
    return replace(_row(max_version, FLOAT, *checks), without_quant_ops=lambda _: "needs allow_quant_ops")


def _unary(allowed: Types, max_version: int = 2) -> OperatorRule:
    return _row(max_version, allowed, shared.unary, reads(0))


def _binary(allowed: Types, max_version: int = 2, *checks: Condition) -> OperatorRule:
    return _row(max_version, allowed, conditions.elementwise, *checks)


def _reduction(allowed: Types) -> OperatorRule:
    return _row(ANY, allowed, shared.reduce, reads(0), conditions.axes_within_rank)


_source = all_of(shared.one_runtime_input, reads(0))
_first_input = runtime(0, "first input")
_starts = stored_integers(1, "starts")
_activation = shared.supported_activation
_convolution = all_of(shared.convolution, reads(0))
_pad = all_of(counts(outputs=1), reads(0), conditions.pad_source, conditions.pad_operands)
_norm = _row(ANY, FLOAT, reads(0), conditions.channel_scales)

BUILTIN = {
    **dict.fromkeys(("COS", "NEG", "SIGN", "SIN"), _unary(NUMERIC)),
    **dict.fromkeys(("CEIL", "EXP", "FLOOR", "LOG", "LOGISTIC", "ROUND", "RSQRT", "SQRT", "TANH"), _unary(BFLOAT)),
    **dict.fromkeys(("ELU", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1", "SQUARE"), _unary(FLOAT)),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), _binary(COMPARED)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), _reduction(SIGNED)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _row(2, FLOAT, _source, shared.pool)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), _row(1, EVERY, counts(inputs=3, outputs=1), conditions.select)),
    "ABS": _unary(NUMERIC, 5),
    "ADD": _binary(NUMERIC, 6, _activation),
    "ADD_N": _binary(FLOAT, 6),
    "ARG_MAX": _row(ANY, Types(INDEXED.inputs, frozenset({DType.INT32})), conditions.arg_max, reads(0)),
    "ATAN2": _binary(NUMERIC),
    "BATCH_MATMUL": _row(ANY, FLOAT, counts(inputs=2, outputs=1), reads(0), conditions.batch_matmul),
    "BITCAST": _row(ANY, EVERY, _source),
    "BITWISE_XOR": _binary(LOGICAL, 2, counts(runtime_inputs=0)),
    "CAST": _row(ANY, EVERY, shared.unary, reads(0)),
    "CONCATENATION": _row(6, EVERY, reads(), _activation),
    "CONV_2D": _row(6, BFLOAT, _convolution, _first_input, conditions.conv_weights),
    "CUMSUM": _row(1, FLOAT, counts(inputs=2, outputs=1), shared.keeps_float, shared.constant_axes),
    "DEPTH_TO_SPACE": _row(ANY, FLOAT, _source, shared.block_size),
    "DEPTHWISE_CONV_2D": _row(6, FLOAT, _convolution, shared.depthwise, conditions.filter_weights),
    "DEQUANTIZE": _quantizing(6, counts(inputs=1, outputs=1), shared.not_int16, conditions.dequantize),
    "DIV": _binary(NUMERIC, 2, _activation),
    "DYNAMIC_UPDATE_SLICE": _row(ANY, EVERY, counts(inputs=3), reads(), conditions.update_slice),
    "EMBEDDING_LOOKUP": _row(ANY, INDEXED, counts(inputs=2, outputs=1), conditions.embedding_table),
    "FLOOR_DIV": _binary(SIGNED, 3),
    "FLOOR_MOD": _binary(SIGNED),
    "FULLY_CONNECTED": _row(
        15,
        FLOAT,
        counts(inputs=at_least(2), runtime_inputs=(0, 1, 2), outputs=1),
        option_is("weights_format", 0),
        shared.dense_layer,
        reads(0),
        conditions.dense_weights,
        _activation,
    ),
    "GATHER": _row(ANY, EVERY, shared.binary, shared.index_vector, reads(0), conditions.same_type),
    "GELU": _unary(FLOAT, 3),
    "GREATER": _binary(COMPARED, 3),
    "HARD_SWISH": _row(ANY, FLOAT, _source),
    "LOGICAL_AND": _binary(LOGICAL),
    "LOGICAL_NOT": _unary(LOGICAL),
    "LOGICAL_OR": _binary(LOGICAL),
    "LSTM": _row(4, FLOAT, conditions.lstm),
    "MAXIMUM": _binary(NUMERIC, 4),
    "MEAN": _reduction(FLOAT),
    "MINIMUM": _binary(NUMERIC, 4),
    "MIRROR_PAD": _row(5, FLOAT, shared.reflects, _pad),
    "MUL": _binary(NUMERIC, 8, _activation),
    "ONE_HOT": _row(1, INDEXED, counts(inputs=at_least(4), outputs=1), shared.one_hot_axis),
    "PACK": _row(ANY, EVERY, reads()),
    "PAD": _row(5, EVERY, _pad),
    "PADV2": _row(5, EVERY, _pad),
    "POW": _binary(BFLOAT),
    "PRELU": _row(1, FLOAT, reads(0), conditions.prelu_slopes),
    "QUANTIZE": _quantizing(4, _source, conditions.quantized_result),
    "REDUCE_ALL": _reduction(types("bool")),
    "REDUCE_ANY": _reduction(types("bool")),
    "RESHAPE": _row(1, EVERY, _source),
    "RESIZE_BILINEAR": _row(3, FLOAT, _source, shared.one_resize_mode),
    "RESIZE_NEAREST_NEIGHBOR": _row(3, FLOAT, _source),
    "REVERSE_V2": _reduction(EVERY),
    "RIGHT_SHIFT": _binary(SIGNED),
    "SLICE": _row(8, EVERY, _first_input, reads(0), conditions.has_axes, _starts, stored_integers(2, "sizes")),
    "SOFTMAX": _row(4, FLOAT, shared.unary, reads(0), option_is("beta", 1)),
    "SPACE_TO_DEPTH": _row(2, FLOAT, shared.unary, reads(0), shared.block_size),
    "SPLIT": _row(ANY, FLOAT, reads(1), conditions.split_source),
    "SPLIT_V": _row(ANY, FLOAT, counts(runtime_inputs=1, constant_inputs=2), reads(0)),
    "SQUARED_DIFFERENCE": _binary(FLOAT),
    "STRIDED_SLICE": _row(
        2,
        EVERY,
        shared.no_rank_changing_masks,
        _starts,
        stored_integers(2, "ends"),
        stored_integers(3, "strides"),
        conditions.forward_ranges,
    ),
    "SUB": _binary(NUMERIC, 2, _activation),
    "TILE": _row(ANY, SIGNED, _source),
    "TOPK_V2": _row(1, FLOAT | types("", "int32"), counts(runtime_inputs=1, outputs=2), _first_input),
    "TRANSPOSE": _row(9, EVERY, _source, stored_integers(1, "axes"), conditions.permutation),
    "TRANSPOSE_CONV": _row(
        3,
        FLOAT,
        shared.conv,
        shared.strides,
        reads(2),
        runtime(2, "input"),
        conditions.constant_bias(3),
        conditions.filter_weights,
        conditions.hybrid_transposed_weights,
    ),
    "UNPACK": _row(ANY, FLOAT, reads(0)),
}

CUSTOM = {
    "Convolution2DTransposeBias": _row(
        ANY,
        FLOAT,
        shared.custom_strides,
        reads(0),
        _first_input,
        conditions.stored_with_rank(1, "weights", 4),
        conditions.constant_bias(2),
    ),
    "MaxPoolingWithArgmax2D": _row(2, FLOAT, shared.pooling_with_indices),
    "MaxUnpooling2D": _row(ANY, FLOAT, shared.unpooling),
    "Resampler": _row(ANY, FLOAT, counts(runtime_inputs=2, outputs=1), shared.resampler),
    "custom_call.GroupNorm": _norm,
    "custom_call.LayerNorm": _norm,
    "custom_call.PixelShuffle": _row(ANY, FLOAT, reads(0)),
    "custom_call.RmsNorm": _norm,
}

COMPOSITE = {
    "custom_call.rotary_positional_embedding": _row(ANY, FLOAT, conditions.rotary),
    "odml.cache_update": _row(ANY, COUNTING, conditions.cache_update),
    "odml.group_norm": _row(ANY, FLOAT, conditions.group_norm),
    "odml.rms_norm": _row(ANY, FLOAT, reads(0), conditions.channel_scales),
    "odml.rope": _row(ANY, COUNTING, conditions.rotary),
    "odml.runtime_bmm": _row(ANY, COUNTING, conditions.runtime_product),
    "odml.scaled_dot_product_attention": _row(ANY, FLOAT, conditions.attention),
    "odml.sdpa_transposed": _row(ANY, COUNTING, conditions.transposed_attention),
    "odml.swiglu": _row(ANY, COUNTING, counts(inputs=(1, 2), outputs=1)),
}

ML_DRIFT_RULES = RuleTable(
    builtin=BUILTIN,
    custom=CUSTOM,
    composite=COMPOSITE,
    noun="accelerator",
    # For `allow_quant_ops=false`, though `CompiledModel` itself always allows them.
    quantized_types=frozenset({DType.INT8, DType.UINT8, DType.INT4, DType.INT2}),
    checks_prepared=False,
)
