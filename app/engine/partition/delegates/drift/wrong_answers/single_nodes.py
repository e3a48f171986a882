"""Faults of a node by itself: of elementwise nodes, of layers, and of nodes that work along an axis.

The accelerator stores a tensor's first axis as the batch, whatever its rank, where broadcasting aligns last axes. It
stores the last axis in groups of four values.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from litesplit.engine.partition.delegates.conditions import CHANNEL_GROUP
from litesplit.engine.partition.delegates.drift.wrong_answers.fault import DelegatedGraph, fault
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Node
from litesplit.engine.tflite.schema import Padding

_BINARY = (
    "ADD ADD_N ATAN2 DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR "
    "MAXIMUM MINIMUM MUL NOT_EQUAL POW RIGHT_SHIFT SQUARED_DIFFERENCE SUB"
)
# A longer axis is wrong in the same way, but all its values are seldom negative.
_FEW_CLASSES = 8


def _operands(graph: DelegatedGraph, node: Node, real: bool) -> tuple[int, int] | None:
    """The runtime operand and the constant one, if that holds real numbers or, without `real`, if it does not."""
    if len(node.inputs) != 2:
        return None
    runtime, constant = sorted(node.inputs, key=graph.is_constant)
    if not graph.is_runtime(runtime) or not graph.is_constant(constant):
        return None
    is_real = graph.dtype(constant) in (DType.FLOAT32, DType.FLOAT16) or graph.is_quantized(constant)
    return (runtime, constant) if is_real == real else None


def _has_equal_rows(graph: DelegatedGraph, constant: int) -> bool:
    values = graph.values(constant)
    return bool((values == values[0]).all())


def _is_shifted(shape: list[int], result: list[int]) -> bool:
    """Whether an operand's first axis is longer than 1, and is not the result's first."""
    return 0 < len(shape) < len(result) and shape[0] > 1


@fault(_BINARY, "Reshape both operands to rank 4, with leading axes of 1, and reshape the result back.")
def constant_of_higher_rank(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if pair := _operands(graph, node, real=not node.op.startswith("LOGICAL")):
        runtime, constant = map(graph.shape, pair)
        if _is_shifted(runtime, constant):
            yield f"its constant {constant} has a higher rank than its runtime operand {runtime}"


@fault(
    _BINARY,
    "Reshape both operands to rank 4, with leading axes of 1, and reshape the result back. "
    "If the constant has rank 4 already, tile the runtime operand along the first axis.",
)
def constant_along_first_axis(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if not (pair := _operands(graph, node, real=True)):
        return
    runtime, constant = map(graph.shape, pair)
    if len(constant) < max(len(runtime), 1) or constant[0] == 1 or _is_shifted(runtime, constant):
        return
    # Where the first axes agree, the accelerator reads the wrong rows of the constant only under rank 4.
    if runtime[:1] == constant[:1] and (len(runtime) == 4 or _has_equal_rows(graph, pair[1])):
        return
    yield f"its constant {constant} spans the first axis of the result, beside a runtime operand {runtime}"


@fault(_BINARY, "Store the constant at the result's rank, with leading axes of 1.")
def integer_constant_of_lower_rank(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if pair := _operands(graph, node, real=False):
        runtime, constant = map(graph.shape, pair)
        if _is_shifted(constant, runtime):
            yield f"its {graph.dtype(pair[1])} constant {constant} has a lower rank than its runtime operand {runtime}"


@fault(
    "SUB DIV FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL RIGHT_SHIFT",
    "Make the constant a runtime tensor, by adding it to the other operand times 0.",
)
def integer_constant_first(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    pair = _operands(graph, node, real=False)
    if pair and pair[1] == node.inputs[0] and graph.tensors[pair[1]].size > 1:
        yield f"its first operand is an {graph.dtype(pair[1])} constant of several values, so the operands are swapped"


@fault("SELECT_V2", "Reshape the mask to the result's rank, with leading axes of 1.")
def mask_of_lower_rank(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    mask, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if _is_shifted(mask, result) and result[0] > 1:
        yield f"its mask {mask} has a lower rank than its result {result}"


@fault(f"SELECT SELECT_V2 PACK {_BINARY}", "Store the constant as float32, or fold a node that has only constants.")
def float16_constant_operand(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    halves = [graph.is_constant(index) and graph.dtype(index) is DType.FLOAT16 for index in node.inputs]
    is_read_by_shader = node.op in ("SELECT", "SELECT_V2", "PACK") or all(halves)
    if any(halves) and is_read_by_shader and graph.dtype(node.outputs[0]) is not DType.FLOAT16:
        yield "in float32, WebGPU rejects the shader that reads its float16 constant, and LiteRT only logs that"


@fault("ADD SUB MUL DIV", "Clamp with MAXIMUM and MINIMUM nodes in place of the fused activation.")
def integer_activation(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if graph.dtype(node.outputs[0]) is DType.INT32 and node.options["fused_activation_function"] in (1, 2, 3):
        yield "WebGPU rejects the shader of its fused activation on int32, and LiteRT only logs that"


@fault(_BINARY, "Reshape the operands to one rank.")
def quantized_operands_of_two_ranks(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    shapes = [graph.shape(index) for index in node.inputs if graph.is_runtime(index)]
    if graph.is_quantized(node.outputs[0]) and len(set(map(len, shapes))) > 1:
        yield f"WebGPU rejects its shader for quantised operands {shapes[0]} and {shapes[1]}, and LiteRT only logs that"


@fault("POW", "Write the power with MUL, and with DIV for a negative exponent.")
def power_of_negative_base(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    base, exponent = node.inputs
    if not graph.is_constant(exponent) or graph.is_quantized(exponent) or graph.values(exponent).size != 1:
        return
    power = float(graph.values(exponent).item())
    if power.is_integer() and power not in (2, 3) and base not in graph.non_negative:
        yield f"a negative base to the power {power:g} is NaN"


@fault("", "Store the weights dense.")
def sparse_float16_weights(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    for widening in map(graph.cpu_writer, node.inputs):
        if widening and widening.op == "DEQUANTIZE" and graph.dtype(widening.inputs[0]) is DType.FLOAT16:
            unpacking = graph.cpu_writer(widening.inputs[0])
            if unpacking and unpacking.op == "DENSIFY":
                yield f"it reads sparse float16 weights, which {unpacking} unpacks on the CPU"


@fault("FULLY_CONNECTED", "Reshape the input to [rows, depth] first.")
def dense_layer_flattens(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source, depth = graph.shape(node.inputs[0]), graph.shape(node.inputs[1])[-1]
    if depth != (source[-1] if len(source) > 1 else 1):
        yield f"it has to reshape its input {source} into rows of {depth}"


@fault("FULLY_CONNECTED", "Set keep_num_dims, and reshape the result.")
def quantized_dense_layer_merges_rows(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source, result, weights = graph.shape(node.inputs[0]), graph.shape(node.outputs[0]), node.inputs[1]
    is_narrow = graph.is_constant(weights) and graph.dtype(weights) in (DType.INT8, DType.INT4, DType.INT2)
    if is_narrow and len(result) < len(source) and prod(source[1:-1]) > 1 and source[-1] == graph.shape(weights)[-1]:
        yield f"it has {graph.dtype(weights)} weights, and merges the leading axes of {source} to give {result}"


@fault("FULLY_CONNECTED", "Add the bias, and then apply the activation, in a node of its own.")
def bias_with_runtime_weights(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    biases = (graph.values(index) for index in node.inputs[2:] if graph.is_constant(index))
    if graph.is_runtime(node.inputs[1]) and any(bias.any() for bias in biases):
        yield "its weights are not a constant, so its constant bias is dropped"


@fault("CONV_2D", "Split it into one convolution for each group.")
def groups_with_runtime_weights(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source, weights = node.inputs[:2]
    if graph.is_runtime(weights) and graph.shape(source)[-1:] != graph.shape(weights)[-1:]:
        yield "its weights are not a constant, so its groups are ignored"


@fault("CONV_2D", "Take the stride in a 1x1 MAX_POOL_2D before it, and split groups into convolutions of their own.")
def quantized_pointwise_convolution(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    weights = node.inputs[1]
    if not graph.is_constant(weights) or graph.dtype(weights) not in (DType.INT8, DType.INT4):
        return
    source, result, window = graph.shape(node.inputs[0]), graph.shape(node.outputs[0]), graph.shape(weights)
    if window[1:3] == [1, 1] and (source[:3] != result[:3] or source[3:] != window[3:]):
        ignored = "groups are" if source[:3] == result[:3] else "stride is"
        yield f"its 1x1 {graph.dtype(weights)} weights make it a fully connected layer, so its {ignored} ignored"


@fault("DEPTHWISE_CONV_2D", "Write it as a CONV_2D whose other weights are zero.")
def pointwise_depth_multiplier(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    channels, weights = graph.shape(node.inputs[0])[-1], graph.shape(node.inputs[1])
    if weights[1:3] == [1, 1] and 1 < channels < weights[-1]:
        yield f"its 1x1 weights, with a depth multiplier of {weights[-1] // channels}, are read in the wrong order"


@fault("TRANSPOSE_CONV", "Apply the activation in a node of its own.")
def transposed_convolution_activation(_: DelegatedGraph, node: Node) -> Iterator[str]:
    if node.options["fused_activation_function"] in (1, 2, 3):
        yield "its fused activation is dropped"


@fault("TRANSPOSE_CONV", "Use VALID padding, and SLICE the result.")
def transposed_convolution_padding(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if node.options["padding"] != Padding.SAME:
        return
    sides = (graph.shape(index)[1:3] for index in (node.inputs[2], node.inputs[1], node.outputs[0]))
    strides = node.options["stride_h"], node.options["stride_w"]
    for side, stride, source, window, result in zip(("height", "width"), strides, *sides, strict=False):
        # The accelerator puts the input's length in the formula that needs the result's.
        wanted, used = (max(window - 1 - (length - 1) % stride, 0) // 2 for length in (result, source))
        if used != wanted:
            yield f"for SAME padding it crops {used} from the start of the {side}, where the CPU crops {wanted}"


@fault("EMBEDDING_LOOKUP", "Repeat the scale for each row.")
def table_with_one_scale(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    table = graph.tensors[node.inputs[1]]
    rows = prod(table.shape[:1])
    if table.is_constant and table.quantization and len(table.quantization.scale) == 1 < rows:
        yield f"its {table.dtype} table has one scale for {rows} rows, and only the first row gets it"


def _channels(graph: DelegatedGraph, node: Node) -> int:
    """The length of the first input's last axis, or 0 where that is the batch."""
    shape = graph.shape(node.inputs[0])
    return shape[-1] if len(shape) > 1 else 0


def _works_on_last_axis(graph: DelegatedGraph, node: Node) -> bool:
    source, axes = node.inputs[:2]
    return graph.is_constant(axes) and not {-1, len(graph.shape(source)) - 1}.isdisjoint(graph.values(axes).flat)


@fault("PAD PADV2 MIRROR_PAD", "Reshape to rank 4 with a leading axis of 1, pad there, and reshape back.")
def pad_of_rank_3(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if len(source) == 3 and result[0] > 1:
        yield f"it pads {source} to {result}, of rank 3 with a first axis longer than 1"


@fault("PAD PADV2", "Transpose the batch to another axis, pad there, and transpose back.")
def pad_of_batch(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source, result = graph.shape(node.inputs[0]), graph.shape(node.outputs[0])
    if len(source) == 4 and source[0] == 1 < result[0]:
        yield f"it pads a batch of 1 to {result[0]}"


@fault("SOFTMAX", "Reshape to [1, length], and reshape the result back.")
def softmax_of_rank_1(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    shape = graph.shape(node.inputs[0])
    if len(shape) == 1 and shape[0] > 1:
        yield f"each value of {shape} is normalised by itself"


def _stored_mask(graph: DelegatedGraph, index: int) -> Array | None:
    """The values of a float constant, or of a SELECT_V2 among constants, as converters write a fixed mask."""
    if graph.dtype(index) is not DType.FLOAT32:
        return None
    if graph.is_constant(index):
        return graph.values(index)
    node = graph.writer(index) or graph.cpu_writer(index)
    if not node or node.op != "SELECT_V2" or len(node.inputs) != 3 or not all(map(graph.is_constant, node.inputs)):
        return None
    condition, *choices = map(graph.values, node.inputs)
    return np.where(condition, *choices) if all(each.size == 1 for each in choices) else None


@fault("SOFTMAX", "Mask with -10,000, or put a MAXIMUM with that before it.")
def softmax_starts_masked(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    adding = graph.writer(node.inputs[0])
    for index in adding.present_inputs if adding and adding.op == "ADD" else ():
        mask = _stored_mask(graph, index)
        if mask is not None and mask.ndim and mask.size and np.isneginf(mask[..., :CHANNEL_GROUP]).all(-1).any():
            yield "a row of its mask starts with four values of minus infinity, which makes the row NaN"


@fault("CUMSUM", "Reshape to rank 4 with leading axes of 1, and count the axis from the front.")
def cumsum_axis(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    shape = graph.shape(node.inputs[0])
    if not graph.is_constant(node.inputs[1]) or graph.tensors[node.inputs[1]].size != 1:
        return
    axis = int(graph.values(node.inputs[1]).item())
    is_misread = (axis, len(shape)) != (-2, 2) if axis < 0 else axis == 0 and len(shape) < 4
    if is_misread and -len(shape) <= axis < len(shape) and shape[axis] > 1:
        yield f"it takes axis {axis} of {shape} for another one"


@fault("CUMSUM", "Subtract the input for an exclusive sum. For a reverse one, subtract that from the SUM.")
def cumsum_options(_: DelegatedGraph, node: Node) -> Iterator[str]:
    ignored = " and ".join(name for name in ("exclusive", "reverse") if node.options[name])
    if ignored:
        yield f"it ignores the option {ignored}"


@fault("REVERSE_V2", "Add a last axis of 1, and reshape the result back.")
def reverse_of_last_axis(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    channels = _channels(graph, node)
    if channels > 4 and channels % 4 and _works_on_last_axis(graph, node):
        yield f"it reverses a last axis of {channels}, which is over 4 and no multiple of it"


@fault("ARG_MAX", "Add a last axis of 1, and reshape the result back.")
def arg_max_of_last_axis(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    channels = _channels(graph, node)
    is_filled = channels % 4 and channels < _FEW_CLASSES and _works_on_last_axis(graph, node)
    if is_filled and node.inputs[0] not in graph.non_negative:
        yield f"its axis of {channels} is filled up to a multiple of 4, and the filling can win over negative values"


@fault("TOPK_V2", "Pad the last axis to a multiple of 4, with a value below all others.")
def top_k_of_last_axis(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    channels = _channels(graph, node)
    if channels % 4:
        yield f"it never sees the last {channels % 4} of its {channels} values"


@fault("ONE_HOT", "Flatten the indices, and reshape the result.")
def one_hot_of_rank_3(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    shape = graph.shape(node.inputs[0])
    if len(shape) == 3 and shape[1] > 1:
        yield f"its indices {shape} have rank 3 and a middle axis longer than 1"


@fault("GATHER", "Merge the batch into the gathered axis, and add each row's offset to its indices.")
def gather_with_batch(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    if node.options["batch_dims"] and graph.shape(node.inputs[0])[:1] != [1]:
        yield "it ignores the option batch_dims"


@fault("CONCATENATION", "Replace it with a RESHAPE.")
def concatenation_of_one(graph: DelegatedGraph, node: Node) -> Iterator[str]:
    source = node.inputs[0]
    # The accelerator drops the node where it can hand the result to the node before.
    is_dropped = graph.writer(source) and graph.only_reader(source)
    if len(node.inputs) == 1 and graph.shape(source)[:1] == [1] and not is_dropped:
        yield "it has one input, so WebGPU rejects its shader, and LiteRT only logs that"
