"""The conditions that rows of the mobile delegate's table are made of.

Each gives None where it holds, and otherwise the rest of a sentence that begins with the operator's name.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import ABSENT, Graph, Node, Tensor
from litesplit.engine.tflite.schema import Activation, LstmKernel, MirrorMode

_FROM_SHAPES = ("SHAPE", "RANK")
_FROM_KNOWN_INPUTS = (
    *("BROADCAST_ARGS", "CONCATENATION", "GATHER", "MUL", "RANGE"),
    *("REDUCE_PROD", "RESHAPE", "STRIDED_SLICE", "TILE"),
)
FLOATS = (DType.FLOAT32, DType.FLOAT16)
# A GPU holds the last axis in groups of this many values.
CHANNEL_GROUP = 4
COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
MISSING = Tensor("", DType.UNKNOWN, ())


class TensorUses:
    """The readers and writers of each tensor. A node is listed once for each operand that names the tensor."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers: defaultdict[int, list[Node]] = defaultdict(list)
        self.writers: defaultdict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in node.inputs:
                self.readers[tensor].append(node)
            for tensor in node.outputs:
                self.writers[tensor].append(node)

    @cached_property
    def prepared(self) -> set[int]:
        """The tensors that LiteRT's CPU kernels compute while they are prepared, before any delegate is asked."""
        computed: set[int] = set()
        for node in self.graph.nodes:
            known = (index in computed or self.graph.tensors[index].is_constant for index in node.present_inputs)
            if node.op in _FROM_SHAPES or (node.op in _FROM_KNOWN_INPUTS and all(known)):
                computed.update(node.outputs)
        return computed

    def tensor(self, indices: Sequence[int], position: int) -> Tensor:
        present = position < len(indices) and indices[position] != ABSENT
        return self.graph.tensors[indices[position]] if present else MISSING


class NodeView:
    """A node with its tensors and operand counts. A missing operand reads as `MISSING`."""

    def __init__(self, node: Node, uses: TensorUses) -> None:
        self.node = node
        self.uses = uses
        self.options = node.options
        present = [uses.graph.tensors[index] for index in node.inputs if index != ABSENT]
        constant = sum(tensor.data is not None for tensor in present)
        self.counts = {
            "inputs": len(node.inputs),
            "outputs": len(node.outputs),
            "runtime_inputs": len(present) - constant,
            "constant_inputs": constant,
        }

    def input(self, position: int) -> Tensor:
        return self.uses.tensor(self.node.inputs, position)

    def output(self, position: int) -> Tensor:
        return self.uses.tensor(self.node.outputs, position)


Condition = Callable[[NodeView], str | None]


def need(holds: object, wanted: str, found: object) -> str | None:
    """None if `holds`, or else the reason for refusing."""
    return None if holds else f"needs {wanted}, but has {found}"


def as_image(shape: Shape) -> Shape:
    """The batch, height, width and channels under which a delegate holds a tensor."""
    return (*(shape[:1] or (1,)), *[1] * (4 - max(len(shape), 1)), *shape[1:4])


def described(tensor: Tensor) -> str:
    if tensor is MISSING:
        return "none"
    return f"a {'constant' if tensor.is_constant else 'runtime'} {tensor.dtype}{list(tensor.shape)}"


def all_of(*conditions: Condition) -> Condition:
    def check(view: NodeView) -> str | None:
        for condition in conditions:
            if failure := condition(view):
                return failure
        return None

    return check


def at_least(count: int) -> range:
    return range(count, 1 << 32)


def counts(**allowed: int | tuple[int, ...] | range) -> Condition:
    """A condition on how many inputs, outputs, runtime inputs or constant inputs a node has."""
    ranges = {name: (value,) if isinstance(value, int) else value for name, value in allowed.items()}

    def check(view: NodeView) -> str | None:
        for name, values in ranges.items():
            if view.counts[name] not in values:
                wanted = f"at least {values[0]}" if isinstance(values, range) else " or ".join(map(str, values))
                noun = name.replace("_", " ").removesuffix("s" if wanted in ("1", "at least 1") else "")
                return need(False, f"{wanted} {noun}", view.counts[name])
        return None

    return check


def operand(position: int, wanted: str, fits: Callable[[Tensor], object]) -> Condition:
    """A condition on one input, which the reason describes."""
    return lambda view: need(fits(view.input(position)), wanted, described(view.input(position)))


def runtime(position: int, role: str) -> Condition:
    return operand(position, f"a runtime {role}", lambda tensor: not tensor.is_constant)


def positive(*names: str) -> Condition:
    def check(view: NodeView) -> str | None:
        values = [view.options[name] for name in names]
        return None if min(values) > 0 else need(False, f"{' and '.join(names)} above 0", values)

    return check


def option_is(name: str, wanted: int) -> Condition:
    return lambda view: need(view.options[name] == wanted, f"{name} = {wanted}", view.options[name])


def supported_activation(view: NodeView) -> str | None:
    return _not_sign_bit(view.options["fused_activation_function"])


def _not_sign_bit(activation: int) -> str | None:
    return need(activation != Activation.SIGN_BIT, "another fused activation", "SIGN_BIT")


def binary(view: NodeView) -> str | None:
    runtime, constant = view.counts["runtime_inputs"], view.counts["constant_inputs"]
    holds = (runtime, constant) in ((2, 0), (1, 1))
    found = f"{runtime} runtime and {constant} constant"
    return _one_output(view) or need(holds, "two inputs of which at most one is constant", found)


def broadcast(view: NodeView) -> str | None:
    short, long = sorted((view.input(0).shape, view.input(1).shape), key=len)
    if len(short) == len(long) or len(short) <= 1:
        return None
    if len(long) == 4 and (short == (long[0], long[3]) or (long[0] == 1 and (len(short) == 3 or short == (1, 1)))):
        return None
    return f"cannot broadcast {list(short)} against {list(long)} on the GPU"


def compare(view: NodeView) -> str | None:
    """Holds if a comparison's only reader is a CAST or SELECT that gives floats."""
    result = view.node.outputs[0] if view.node.outputs else ABSENT
    readers, writers = view.uses.readers[result], view.uses.writers[result]
    if result == ABSENT or len(readers) != 1 or len(writers) != 1:
        return need(False, "a result with one writer and one reader", f"{len(writers)} and {len(readers)}")
    reader, result_type = readers[0], view.uses.tensor(readers[0].outputs, 0).dtype
    holds = reader.op in ("CAST", "SELECT", "SELECT_V2") and result_type in FLOATS
    return need(holds, "a CAST or SELECT to float as its reader", f"{reader}, which gives {result_type}")


def reflects(view: NodeView) -> str | None:
    if not view.node.has_options:
        return need(False, "the mode REFLECT", "no options")
    return need(view.options["mode"] == MirrorMode.REFLECT, "the mode REFLECT", "SYMMETRIC")


def block_size(view: NodeView) -> str | None:
    return need(view.options["block_size"] >= 2, "a block size of at least 2", view.options["block_size"])


def needs_quant_ops(view: NodeView) -> str:
    source = view.input(0)
    kind = "a constant" if source.is_constant else "not a constant"
    return f"needs allow_quant_ops, because its {source.dtype} input is {kind}"


def one_resize_mode(view: NodeView) -> str | None:
    both = view.options["align_corners"] and view.options["half_pixel_centers"]
    return need(not both, "at most one of align_corners and half_pixel_centers", "both")


def keeps_float(view: NodeView) -> str | None:
    source, result = view.input(0).dtype, view.output(0).dtype
    return need(source in FLOATS and result is source, "one float type in and out", f"{source} and {result}")


def dense_layer(view: NodeView) -> str | None:
    source, result = len(view.input(0).shape), len(view.output(0).shape)
    keeps_rank = not view.options["keep_num_dims"] or source == result
    wanted = "equal ranks in and out with keep_num_dims"
    return runtime(0, "first input")(view) or need(keeps_rank, wanted, f"{source} and {result}")


def cast(view: NodeView) -> str | None:
    source, result = view.input(0).dtype, view.output(0).dtype
    if source is DType.BOOL and result in FLOATS:
        uses = view.uses
        mask = view.node.inputs[0]
        found = len(uses.writers[mask]), len(uses.readers[mask]), len(uses.readers[view.node.outputs[0]])
        if found != (1, 1, 1):
            wanted = "one writer and one reader of its bool input, and one reader of its result"
            return need(False, wanted, f"{found[0]}, {found[1]} and {found[2]}")
        return None if uses.writers[mask][0].op in COMPARISONS else one_runtime_input(view)
    numeric = (DType.FLOAT32, DType.INT32)
    if (source in FLOATS and result is DType.BOOL) or (source in numeric and result in numeric):
        return one_runtime_input(view)
    return f"cannot convert {source} to {result} on the GPU"


def depthwise(view: NodeView) -> str | None:
    source, weights, result = view.input(0).shape, view.input(1).shape, view.output(0).shape
    if not len(source) == len(weights) == len(result) == 4:
        return need(False, "input, filter and output of rank 4", f"{list(source)}, {list(weights)} and {list(result)}")
    channels = result[3]
    multiplier = view.options["depth_multiplier"]
    bias = view.input(2)
    return (
        need(source[0] == result[0], "one batch size in and out", f"{source[0]} and {result[0]}")
        or need(weights[3] == channels, f"a filter of {channels} channels", weights[3])
        or need(source[3] * multiplier == channels, f"a depth_multiplier of {channels}/{source[3]}", multiplier)
        or need(len(view.node.inputs) <= 2 or bias.size == channels, f"a bias of {channels} values", described(bias))
    )


def lstm(view: NodeView) -> str | None:
    activation, kernel = view.options["fused_activation_function"], view.options["kernel_type"]
    if activation != Activation.TANH:
        return need(False, "the activation TANH (4)", activation)
    if kernel == LstmKernel.FULL:
        return counts(inputs=(20, 24), outputs=1)(view)
    scratch = view.output(3).shape
    basic = all_of(
        option_is("kernel_type", LstmKernel.BASIC), counts(runtime_inputs=3, constant_inputs=2, outputs=4), unclipped
    )
    return basic(view) or need(not scratch or scratch[-1] % 4 == 0, "gates in a multiple of 4", list(scratch))


def one_hot_axis(view: NodeView) -> str | None:
    axis = view.options["axis"]
    # A delegate compares the axis with the last dimension's length, not with its position.
    return need(axis == -1 or (axis,) == view.input(0).shape[-1:], "the axis -1", axis)


def one_hot(view: NodeView) -> str | None:
    indices = view.input(0)
    shape = indices.shape
    leading = shape[1:-1] if len(shape) >= 4 else shape[:-1]
    values = view.input(2), view.input(3)
    scalars = all(value.is_constant and value.dtype is DType.FLOAT32 and _is_scalar(value) for value in values)
    return (
        need(indices.dtype is DType.INT32, "int32 indices", described(indices))
        or one_hot_axis(view)
        or need(set(leading) <= {1}, "indices whose leading dimensions are 1", list(shape))
        or need(scalars, "constant float32 scalars as on and off values", " and ".join(map(described, values)))
    )


def select(view: NodeView) -> str | None:
    mask, shape = view.input(0).shape, view.output(0).shape
    fits = len(mask) <= len(shape) and all(a in (1, b) for a, b in zip(mask[::-1], shape[::-1], strict=False))
    failure = mask_type(view) or need(fits, f"a condition that broadcasts to {list(shape)}", list(mask))
    for branch in view.input(1), view.input(2):
        fits_result = branch.shape == shape or _is_scalar(branch)
        failure = failure or need(fits_result, f"branches that are scalars or {list(shape)}", list(branch.shape))
        is_readable = len(branch.shape) != 2 or branch.is_constant
        failure = failure or need(is_readable, "constants at rank 2", described(branch))
    return failure


def _is_scalar(tensor: Tensor) -> bool:
    return not tensor.shape or (len(tensor.shape) == 1 and tensor.shape[0] <= 1)


def resampler(view: NodeView) -> str | None:
    source, warp = view.input(0).shape, view.input(1).shape
    holds = len(source) == len(warp) == 4 and source[0] == warp[0] and warp[3] >= 2
    return need(holds, "an image and a warp of rank 4 and one batch size", f"{list(source)} and {list(warp)}")


def _custom_words(view: NodeView) -> list[int]:
    return list(struct.unpack("<6i", view.node.custom_options[:24].ljust(24, b"\0")))


def custom_strides(view: NodeView) -> str | None:
    pair = _custom_words(view)[1:3]
    return need(view.node.custom_options, "custom options", "none") or need(min(pair) > 0, "strides above 0", pair)


def _custom_window(view: NodeView) -> str | None:
    pair = _custom_words(view)[3:5]
    return need(min(pair) > 0, "a window above 0", pair)


def _custom_activation(view: NodeView) -> str | None:
    return _not_sign_bit(_custom_words(view)[5])


_one_output = counts(outputs=1)
unary = counts(runtime_inputs=1, constant_inputs=0, outputs=1)
one_runtime_input = counts(runtime_inputs=1, outputs=1)
constant_axes = operand(1, "a constant int32 axis", lambda axes: axes.is_constant and axes.dtype is DType.INT32)
index_vector = operand(1, "int32 indices of rank 1", lambda x: x.dtype is DType.INT32 and len(x.shape) == 1)
rank_3_or_4 = operand(0, "an input of rank 3 or 4", lambda source: len(source.shape) in (3, 4))
not_int16 = operand(0, "an 8-bit or float16 input", lambda source: source.dtype is not DType.INT16)
mask_type = operand(0, "a bool or float condition", lambda mask: mask.dtype in (DType.BOOL, *FLOATS))
unclipped = all_of(option_is("cell_clip", 0), option_is("proj_clip", 0))
reduce = all_of(constant_axes, counts(runtime_inputs=1, constant_inputs=1, outputs=1))
conv = counts(runtime_inputs=(1, 2), outputs=1, inputs=at_least(2))
pad = all_of(one_runtime_input, operand(1, "paddings for 3 or 4 axes", lambda x: x.shape in ((3, 2), (4, 2))))
strides = positive("stride_h", "stride_w")
_dilations = positive("dilation_h_factor", "dilation_w_factor")
pool = all_of(positive("filter_height", "filter_width"), strides, supported_activation)
no_rank_changing_masks = all_of(*(option_is(f"{kind}_mask", 0) for kind in ("ellipsis", "new_axis", "shrink_axis")))
convolution = all_of(conv, strides, _dilations, supported_activation)
pooling_with_indices = all_of(counts(runtime_inputs=1, outputs=2), custom_strides, _custom_window, _custom_activation)
unpooling = all_of(counts(runtime_inputs=2, outputs=1), custom_strides, _custom_window)
