"""What a model's author can do about each cause."""

from litesplit.engine.partition.delegates.versions import version_remedy
from litesplit.engine.partition.verdicts import Cause, Refusal
from litesplit.engine.tflite.custom_operators import npu_compiler, npu_remedy
from litesplit.engine.tflite.graph import TfliteModel

_POSTPROCESS_IN_APP = "Cut it off the end of the model and do it in the app, so that the rest stays in one partition."
_PREPROCESS_IN_APP = "Cut it off the front of the model and do it in the app, or move it ahead of all other work."
_FIXED_SHAPES = "Export with fixed input shapes, so that the converter folds it away."
_MASKS = "Keep masks as floats, and combine them with MUL, MAXIMUM and SUB."

_FOR_OPERATOR = {
    **dict.fromkeys(("SHAPE", "RANK", "RANGE", "FILL", "ZEROS_LIKE", "BROADCAST_ARGS"), _FIXED_SHAPES),
    **dict.fromkeys(
        ("ARG_MAX", "ARG_MIN", "TOPK_V2", "WHERE", "UNIQUE", "TFLite_Detection_PostProcess"), _POSTPROCESS_IN_APP
    ),
    **dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), _POSTPROCESS_IN_APP),
    **dict.fromkeys(
        ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
        "Compute the spectrum in the app, or as a FULLY_CONNECTED with the DFT's matrix.",
    ),
    **dict.fromkeys(("LOGICAL_NOT", "LOGICAL_OR", "REDUCE_ANY", "REDUCE_ALL"), _MASKS),
    **dict.fromkeys(("SQUEEZE", "EXPAND_DIMS"), "Write it as a RESHAPE to a constant shape."),
    **dict.fromkeys(
        ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
        "Export with fixed sizes, so that the pair becomes one dilated CONV_2D.",
    ),
    **dict.fromkeys(
        ("CONV_3D", "CONV_3D_TRANSPOSE"),
        "Fold the depth into the batch or the channels, and convolve in two dimensions.",
    ),
    **dict.fromkeys(("WHILE", "IF"), "Unroll the loop, or compute both branches and SELECT between them."),
    **dict.fromkeys(
        ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"), "Pass the state as inputs and outputs."
    ),
    **dict.fromkeys(
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"), "Export it unrolled, as FULLY_CONNECTED and elementwise operators."
    ),
    "BROADCAST_TO": "Let the operator that reads it broadcast, or write it as a TILE.",
    "EMBEDDING_LOOKUP": _PREPROCESS_IN_APP,
    "GATHER_ND": "Flatten the indexed axes and use GATHER with int32 indices of rank 1, or SLICE for constant ones.",
    "L2_NORMALIZATION": "Write it as MUL, SUM, RSQRT and MUL.",
    "LOG_SOFTMAX": "Write it as SOFTMAX and LOG.",
    "STABLEHLO_COMPOSITE": "Export without composites, so that the delegate sees the operators inside.",
}

_FOR_OPERANDS = {
    **dict.fromkeys(("ADD", "MUL"), "RESHAPE the smaller operand to the rank of the larger."),
    **dict.fromkeys(
        ("PAD", "PADV2", "SLICE"), "Give it a tensor of rank 3 or 4, and constants for its other operands."
    ),
    **dict.fromkeys(
        ("RESHAPE", "TILE", "TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        "Export with fixed shapes, so that its second operand is a constant.",
    ),
    "BATCH_MATMUL": "TILE the operands to equal batch dimensions, or RESHAPE the batch into the rows.",
    "DEQUANTIZE": "Store a constant of rank 1 as floats, and give a runtime tensor one scale.",
    "DYNAMIC_UPDATE_SLICE": "Pass the start as an int32 input or, if it is fixed, use SLICE and CONCATENATION.",
    "EMBEDDING_LOOKUP": "Store the table as a constant of rank 2, in float32 or int8, with no DEQUANTIZE before it.",
    "CAST": "Feed the model the type that the CAST gives, or cast through float32.",
    "GATHER": "Flatten the indices to int32 of rank 1, and RESHAPE the result.",
    "MIRROR_PAD": "Pad a tensor of rank 3 or 4 in the mode REFLECT.",
    "SELECT_V2": "TILE each branch that is not a scalar to the shape of the result.",
    "SOFTMAX": "Multiply by beta beforehand, and set it to 1.",
    "STRIDED_SLICE": "Slice a tensor of rank 3 or 4 by ranges, as x[:, 0:1] and not x[:, 0], and RESHAPE afterwards.",
}

_FOR_TYPE = {
    "int32": (
        "For arithmetic on shapes, export with fixed shapes. Leave arithmetic on indices to the app, since a GPU's "
        "floats round them. Compute anything else in float32."
    ),
    "int64": "Use float32, or int32 for the indices of GATHER and ONE_HOT, and cast in the app.",
    "int16": "Quantise activations to 8 bits, or keep them in float.",
    "bool": _MASKS,
    "complex64": "Keep real and imaginary parts in float tensors of their own.",
    "float64": "Compute in float32.",
}

_FOR_CAUSE = {
    Cause.RANK: "Keep every tensor at rank 4 or less: merge two neighbouring axes, or drop a batch axis of 1.",
    Cause.CONSTANT: "It computes from constants alone, so fold it: store its result as a constant.",
    Cause.QUANT_SETTING: "Set allow_quant_ops, which on a phone is the delegate's flag ENABLE_QUANT.",
    Cause.NO_OPENCL: "Write it as one SLICE for each part, which OpenGL devices take too.",
}


def remedy_for(refusal: Refusal, model: TfliteModel) -> str | None:
    if refusal.cause is Cause.VERSION:
        return version_remedy(model, refusal.subject)
    if refusal.cause is Cause.OPERATOR and (compiled := npu_compiler(refusal.subject)):
        return npu_remedy(compiled[1])
    by_subject = {Cause.OPERATOR: _FOR_OPERATOR, Cause.OPERANDS: _FOR_OPERANDS, Cause.TYPE: _FOR_TYPE}
    return by_subject.get(refusal.cause, {}).get(refusal.subject) or _FOR_CAUSE.get(refusal.cause)
