"""Faults of convolutions, fully connected layers and embeddings."""

from math import prod

from litesplit.engine.partition.delegates.drift.wrong_answers.fault import DelegatedGraph, fault
from litesplit.engine.tflite.dtypes import DType
from litesplit.engine.tflite.graph import Node
from litesplit.engine.tflite.schema import Padding


@fault("", "Store the weights dense.")
def sparse_float16_weights(graph: DelegatedGraph, node: Node) -> str | None:
    for widening in map(graph.cpu_writer, node.inputs):
        if widening and widening.op == "DEQUANTIZE" and graph.dtype(widening.inputs[0]) is DType.FLOAT16:
            unpacking = graph.cpu_writer(widening.inputs[0])
            if unpacking and unpacking.op == "DENSIFY":
                return f"it reads sparse float16 weights, which {unpacking} unpacks on the CPU"
    return None


@fault("FULLY_CONNECTED", "Reshape the input to [rows, depth] first.")
def dense_layer_flattens(graph: DelegatedGraph, node: Node) -> str | None:
    source, depth = graph.shape(node.inputs[0]), graph.shape(node.inputs[1])[-1]
    if depth != (source[-1] if len(source) > 1 else 1):
        return f"it has to reshape its input {source} into rows of {depth}"
    return None


@fault("FULLY_CONNECTED", "Set keep_num_dims, and reshape the result.")
def quantized_dense_layer_merges_rows(graph: DelegatedGraph, node: Node) -> str | None:
    source, result, weights = graph.shape(node.inputs[0]), graph.shape(node.outputs[0]), node.inputs[1]
    is_narrow = graph.is_constant(weights) and graph.dtype(weights) in (DType.INT8, DType.INT4, DType.INT2)
    if is_narrow and len(result) < len(source) and prod(source[1:-1]) > 1 and source[-1] == graph.shape(weights)[-1]:
        return f"it has {graph.dtype(weights)} weights, and merges the leading axes of {source} to give {result}"
    return None


@fault("FULLY_CONNECTED", "Add the bias, and then apply the activation, in a node of its own.")
def bias_with_runtime_weights(graph: DelegatedGraph, node: Node) -> str | None:
    if graph.is_runtime(node.inputs[1]) and any(
        graph.is_constant(i) and graph.values(i).any() for i in node.inputs[2:]
    ):
        return "its weights are not a constant, so its constant bias is dropped"
    return None


@fault("CONV_2D", "Split it into one convolution for each group.")
def groups_with_runtime_weights(graph: DelegatedGraph, node: Node) -> str | None:
    source, weights = node.inputs[:2]
    if graph.is_runtime(weights) and graph.shape(source)[-1:] != graph.shape(weights)[-1:]:
        return "its weights are not a constant, so its groups are ignored"
    return None


@fault("CONV_2D", "Take the stride in a 1x1 MAX_POOL_2D before it, and split groups into convolutions of their own.")
def quantized_pointwise_convolution(graph: DelegatedGraph, node: Node) -> str | None:
    weights = node.inputs[1]
    if not graph.is_constant(weights) or graph.dtype(weights) not in (DType.INT8, DType.INT4):
        return None
    source, result, window = graph.shape(node.inputs[0]), graph.shape(node.outputs[0]), graph.shape(weights)
    if window[1:3] != [1, 1] or (source[:3] == result[:3] and source[3:] == window[3:]):
        return None
    ignored = "groups are" if source[:3] == result[:3] else "stride is"
    return f"its 1x1 {graph.dtype(weights)} weights make it a fully connected layer, so its {ignored} ignored"


@fault("DEPTHWISE_CONV_2D", "Write it as a CONV_2D whose other weights are zero.")
def pointwise_depth_multiplier(graph: DelegatedGraph, node: Node) -> str | None:
    channels, weights = graph.shape(node.inputs[0])[-1], graph.shape(node.inputs[1])
    if weights[1:3] == [1, 1] and 1 < channels < weights[-1]:
        return f"its 1x1 weights, with a depth multiplier of {weights[-1] // channels}, are read in the wrong order"
    return None


@fault("TRANSPOSE_CONV", "Apply the activation in a node of its own.")
def transposed_convolution_activation(_: DelegatedGraph, node: Node) -> str | None:
    return "its fused activation is dropped" if node.options["fused_activation_function"] in (1, 2, 3) else None


@fault("TRANSPOSE_CONV", "Use VALID padding, and SLICE the result.")
def transposed_convolution_padding(graph: DelegatedGraph, node: Node) -> str | None:
    if node.options["padding"] != Padding.SAME:
        return None
    sides = (graph.shape(index)[1:3] for index in (node.inputs[2], node.inputs[1], node.outputs[0]))
    strides = node.options["stride_h"], node.options["stride_w"]
    for side, stride, source, window, result in zip(("height", "width"), strides, *sides, strict=False):
        # The accelerator puts the input's length in the formula that needs the result's.
        wanted, used = (max(window - 1 - (length - 1) % stride, 0) // 2 for length in (result, source))
        if used != wanted:
            return f"for SAME padding it crops {used} from the start of the {side}, where the CPU crops {wanted}"
    return None


@fault("EMBEDDING_LOOKUP", "Repeat the scale for each row.")
def table_with_one_scale(graph: DelegatedGraph, node: Node) -> str | None:
    table = graph.tensors[node.inputs[1]]
    rows = prod(table.shape[:1])
    if table.is_constant and table.quantization and len(table.quantization.scale) == 1 < rows:
        return f"its {table.dtype} table has one scale for {rows} rows, and only the first row gets it"
    return None
