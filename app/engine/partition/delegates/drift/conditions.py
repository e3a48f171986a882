"""ML Drift's conditions on operators and composites, beyond those that it shares with the older delegate."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flatbuffers import flexbuffers

from litesplit.engine.partition.delegates.conditions import (
    FLOATS,
    MISSING,
    Condition,
    NodeView,
    all_of,
    as_image,
    counts,
    described,
    mask_type,
    need,
    operand,
    option_is,
    runtime,
    unclipped,
)
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.constants import decode
from litesplit.engine.tflite.custom_operators import flexbuffer_options
from litesplit.engine.tflite.dtypes import DType, Shape
from litesplit.engine.tflite.graph import Tensor
from litesplit.engine.tflite.schema import Activation, LstmKernel

_BYTES = (DType.INT8, DType.UINT8)
_WEIGHT_TYPES = (DType.INT8, DType.INT4, DType.INT2)
_READ_AS_FLOAT = (*FLOATS, DType.INT4, *_BYTES, DType.INT32)
_FOLDED = (*FLOATS, DType.INT32, DType.BOOL)
_FOLDED_TYPES = "float, int32, bool or quantised to 8 bits"
_READ_AS_INT32 = (DType.INT32, DType.UINT32, DType.FLOAT32)


def _is_vector(shape: Shape) -> bool:
    """Whether all values lie along the last axis."""
    return bool(shape) and set(shape[:-1]) <= {1}


def _one_scale(tensor: Tensor, role: str) -> str | None:
    if tensor.dtype not in _BYTES or not tensor.quantization or not tensor.has_channel_scales:
        return None
    return need(False, f"one scale for {role}", f"{len(tensor.quantization.scale)} for {described(tensor)}")


def reads(*positions: int) -> Condition:
    """These inputs, or all if none is named, are held as GPU tensors: each exists, with at most one scale."""

    def check(view: NodeView) -> str | None:
        for position in positions or range(len(view.node.inputs)):
            if (tensor := view.input(position)) is MISSING:
                return need(False, f"an input {position}", "none")
            if failure := _one_scale(tensor, f"input {position}"):
                return failure
        return None

    return check


def writes(view: NodeView) -> str | None:
    failures = (_one_scale(view.output(position), "its output") for position in range(len(view.node.outputs)))
    return next(filter(None, failures), None)


def stored(
    position: int, role: str, form: str, fits: Callable[[Shape], bool], types: tuple[DType, ...] = _READ_AS_FLOAT
) -> Condition:
    """An input whose values are copied into the GPU's graph, so that they must be known beforehand."""

    def check(view: NodeView) -> str | None:
        tensor = view.input(position)
        known = tensor.is_constant or (tensor is not MISSING and view.node.inputs[position] in view.uses.prepared)
        return (
            need(known, f"constant {role}", described(tensor))
            or need(tensor.sparsity is None, f"dense {role}", f"sparse {tensor.dtype}{list(tensor.shape)}")
            or need(tensor.dtype in types, f"{types[0]} {role}", described(tensor))
            or need(fits(tensor.shape), f"{role} {form}", described(tensor))
        )

    return check


def stored_with_rank(position: int, role: str, *ranks: int) -> Condition:
    return stored(position, role, f"of rank {' or '.join(map(str, ranks))}", lambda shape: len(shape) in ranks)


def stored_integers(position: int, role: str) -> Condition:
    return stored(position, role, "along one axis", _is_vector, _READ_AS_INT32)


def _is_one_value(shape: Shape) -> bool:
    return set(shape) <= {1}


def stored_values(tensor: Tensor) -> list[int] | None:
    """A constant's values as int32, or None for a tensor that is computed."""
    return decode(tensor).ravel().tolist() if tensor.is_constant and tensor.dtype is DType.INT32 else None


def axes_within_rank(view: NodeView) -> str | None:
    rank, axes = len(view.input(0).shape), stored_values(view.input(1)) or []
    return need(all(-rank <= axis < rank for axis in axes), f"axes within rank {rank}", axes)


def _can_be_folded(constant: Tensor) -> bool:
    return constant.dtype in _FOLDED or (constant.dtype in _BYTES and constant.quantization is not None)


def elementwise(view: NodeView) -> str | None:
    """The operands of an operator that combines two tensors value by value."""
    if failure := counts(inputs=2, outputs=1)(view):
        return failure
    first, second = view.input(0), view.input(1)
    found = f"{described(first)} and {described(second)}"
    if first.is_constant and second.is_constant:
        alike = first.dtype is second.dtype and len(first.shape) == len(second.shape)
        return need(alike, "two constants to have one type and rank", found) or need(
            _can_be_folded(first), f"two constants to be {_FOLDED_TYPES}", found
        )
    if first.is_constant or second.is_constant:
        return _constant_operand(first if first.is_constant else second)
    if view.node.inputs[0] == view.node.inputs[1] and view.node.op not in ("ADD", "ADD_N", "MUL"):
        return need(False, "two different tensors", f"tensor {view.node.inputs[0]} twice")
    lone_scalar = bool(first.shape) != bool(second.shape)
    return reads(0, 1)(view) or need(not lone_scalar, "a runtime scalar to have rank 1 or more", found)


def _constant_operand(tensor: Tensor) -> str | None:
    as_float = tensor.dtype in FLOATS or (tensor.quantization and tensor.dtype in (*_BYTES, DType.INT4))
    readable = tensor.size != 1 or as_float or tensor.dtype is DType.INT32
    return need(tensor.sparsity is None, "a dense constant", f"sparse {tensor.dtype}{list(tensor.shape)}") or need(
        readable, "a single constant value to be float, int32 or quantised to 8 bits", described(tensor)
    )


arg_max = all_of(
    counts(runtime_inputs=1, constant_inputs=1, outputs=1),
    stored(1, "axis", "of one value", _is_one_value, _READ_AS_INT32),
    axes_within_rank,
)
has_axes = operand(0, "an input of rank 1 or more", lambda source: source.shape)
pad_source = operand(0, f"a constant input to be {_FOLDED_TYPES}", lambda x: not x.is_constant or _can_be_folded(x))


def batch_matmul(view: NodeView) -> str | None:
    left, right = view.input(0), view.input(1)
    second = stored_with_rank(1, "weights", 2, 3, 4) if right.is_constant else reads(1)
    is_dense_layer = right.is_constant and len(right.shape) == 2
    batches = {(1, 1, *tensor.shape)[-4:-2] for tensor in (left, right)}
    found = f"{list(left.shape)} and {list(right.shape)}"
    return all_of(runtime(0, "first input"), second)(view) or need(
        is_dense_layer or len(batches) == 1, "equal batch dimensions, or constant weights of rank 2", found
    )


def _quantized_matrix(weights: Tensor) -> str | None:
    is_matrix = len(weights.shape) == 2 or (len(weights.shape) == 4 and weights.shape[1:3] == (1, 1))
    return need(weights.dtype in _WEIGHT_TYPES, "quantised weights in int8, int4 or int2", described(weights)) or need(
        is_matrix, "quantised weights of rank 2", described(weights)
    )


def conv_weights(view: NodeView) -> str | None:
    return reads(1)(view) if view.counts["runtime_inputs"] == 2 else None


def filter_weights(view: NodeView) -> str | None:
    return reads(1)(view) if view.counts["runtime_inputs"] == 2 else stored_with_rank(1, "weights", 4)(view)


def hybrid_transposed_weights(view: NodeView) -> str | None:
    """Holds unless hybrid weights are computed: the CPU gives them a scale for each channel, and they may have one."""
    weights = view.input(1)
    is_hybrid = view.input(2).dtype is DType.FLOAT32 and weights.dtype is DType.INT8
    holds = weights.is_constant or not is_hybrid or weights.shape[:1] == (1,)
    return need(holds, "int8 weights to be constant where its input is float", described(weights))


def dense_weights(view: NodeView) -> str | None:
    weights = view.input(1)
    if weights.blocks:
        return None
    return _quantized_matrix(weights) if weights.quantization else reads(1)(view)


def embedding_table(view: NodeView) -> str | None:
    indices, table = view.input(0), view.input(1)
    quantized = table.dtype in _WEIGHT_TYPES and (table.quantization or table.blocks)
    plain = table.dtype is DType.FLOAT32 and table.is_constant
    return (
        need(quantized or plain, "a constant float32 table or a signed quantised one", described(table))
        or (_quantized_matrix(table) if quantized else None)
        or need(len(indices.shape) == 1, "indices of rank 1", described(indices))
    )


def dequantize(view: NodeView) -> str | None:
    source = view.input(0)
    if source.is_constant:
        return stored_with_rank(0, "values", 2, 3, 4)(view)
    if source.quantization is None:
        return need(False, "a constant or quantised input", described(source))
    return need(len(source.quantization.scale) == 1, "one scale for its input", len(source.quantization.scale))


def quantized_result(view: NodeView) -> str | None:
    return need(view.output(0).quantization, "a scale for its output", described(view.output(0)))


def update_slice(view: NodeView) -> str | None:
    source, update, starts = view.input(0), view.input(1), view.input(2)
    if source.dtype is not update.dtype:
        return need(False, "an input and an update of one type", f"{described(source)} and {described(update)}")
    holds = not starts.is_constant and starts.dtype is DType.INT32 and len(starts.shape) == 1
    return need(holds, "runtime int32 start indices of rank 1", described(starts)) or has_axes(view)


def same_type(view: NodeView) -> str | None:
    source, result = view.input(0).dtype, view.output(0).dtype
    return need(source is result, "one type in and out", f"{source} and {result}")


def prelu_slopes(view: NodeView) -> str | None:
    source, slopes = view.input(0).shape, view.input(1).shape
    _, *image = as_image(source)
    fits = slopes[-1] == image[-1] if _is_vector(slopes) else list(slopes) in (image, [1, *image])
    wanted = f"for each of {image[-1]} channels, or of the shape {image}"
    return stored(1, "slopes", wanted, lambda _: fits)(view)


def pad_operands(view: NodeView) -> str | None:
    amounts = stored(1, "paddings", "for 3 or 4 axes", lambda shape: shape in ((3, 2), (4, 2)), _READ_AS_INT32)
    has_value = view.node.op == "PADV2" and len(view.node.inputs) == 3
    return amounts(view) or (stored(2, "fill", "of one value", _is_one_value)(view) if has_value else None)


def select(view: NodeView) -> str | None:
    shape = view.output(0).shape
    for branch in view.input(1), view.input(2):
        if branch.shape not in ((), (0,), (1,), shape):
            return need(False, f"branches that are scalars or {list(shape)}", list(branch.shape))
    return mask_type(view)


def split_source(view: NodeView) -> str | None:
    return runtime(1, "input")(view) if view.options["num_splits"] == 1 else None


def constant_bias(position: int) -> Condition:
    return operand(position, "a constant bias", lambda bias: bias is MISSING or bias.is_constant)


def forward_ranges(view: NodeView) -> str | None:
    """Holds if a STRIDED_SLICE steps forwards, and its bounds give its output's shape without being clamped."""
    source, result = view.input(0).shape, view.output(0).shape
    begin, end, strides = (stored_values(view.input(position)) for position in (1, 2, 3))
    if view.input(1).size != len(source):
        return need(False, f"bounds for all {len(source)} axes", described(view.input(1)))
    if strides is not None and min(strides, default=1) <= 0:
        return need(False, "strides above 0", strides)
    if begin is None or end is None or strides is None:
        return None
    for axis, (length, start, stop, step, wanted) in enumerate(zip(source, begin, end, strides, result, strict=False)):
        first = 0 if view.options["begin_mask"] >> axis & 1 else start + length * (start < 0)
        last = length if view.options["end_mask"] >> axis & 1 else stop + length * (stop < 0)
        if int((last - first - 1) / step) + 1 != wanted:
            return need(False, f"bounds within the {length} values of axis {axis}", f"{start}:{stop}")
    return None


def permutation(view: NodeView) -> str | None:
    return need(view.input(1).size >= 2, "an input of rank 2 or more", described(view.input(0)))


def _two_constants(view: NodeView) -> str | None:
    # The CPU kernel makes a constant state a runtime tensor, but not a float16 one behind a DEQUANTIZE.
    halves = [state for state in (view.input(1), view.input(4)) if state.dtype is not view.output(0).dtype]
    count = sum(tensor.is_constant for tensor in (view.input(0), view.input(2), view.input(3), *halves))
    return need(count == 2, "two constant inputs, such as its weights and its bias", count)


_basic_cell = all_of(
    counts(inputs=5, outputs=4),
    option_is("fused_activation_function", Activation.TANH),
    unclipped,
    stored_with_rank(2, "weights", 2),
    _two_constants,
)


def lstm(view: NodeView) -> str | None:
    # The full kernel keeps its state in variable tensors, for which the whole file is refused.
    return _basic_cell(view) if view.options["kernel_type"] == LstmKernel.BASIC else counts(inputs=(20, 24))(view)


def _attributes(view: NodeView) -> Mapping[str, Any]:
    """The attributes that are numbers or flags."""
    return flexbuffer_options(replace(view.node, custom_options=_stored_attributes(view))) or {}


def _stored_attributes(view: NodeView) -> bytes:
    return bytes(view.options["composite_attributes"] or ())


def _reduction_axes(view: NodeView) -> list[int] | None:
    """The axes that a normalisation names, or None. Those past any rank that is taken are not read."""
    try:
        axes = flexbuffers.GetRoot(_stored_attributes(view)).AsMap["_TENSOR_V1_reduction_axes"].AsMap["TENSOR_DATA"]
        values = axes.AsVector if axes.IsVector else []
        return [values[position].AsInt for position in range(min(len(values), MAX_RANK + 1))]
    except (ValueError, LookupError, TypeError, struct.error):
        return None


def _has_attributes(*names: str) -> Condition:
    def check(view: NodeView) -> str | None:
        present = _attributes(view)
        missing = [name for name in names if name not in present]
        return need(not missing, f"the attribute {' and '.join(missing)}", sorted(present) or "none")

    return check


def group_norm(view: NodeView) -> str | None:
    """Holds if the operands and axes fit. The composite stands for layer normalisation too, as its attributes tell."""
    attributes = _attributes(view)
    shape = view.input(0).shape
    for position in range(1, min(len(view.node.inputs), 3)):
        if (operand := view.input(position)).shape != shape[-1:] or not shape:
            return need(False, f"a scale and a bias of the shape {list(shape[-1:])}", described(operand))
    last = len(shape) - 1
    axes = _reduction_axes(view)
    by_groups = attributes["sub_type"] == 0 if "sub_type" in attributes else axes is not None
    if axes is not None:
        of_groups, of_layers = list(range(1, len(shape))), [last]
        wanted = [of_groups if by_groups else of_layers] if "sub_type" in attributes else [of_layers, of_groups]
        if axes not in wanted:
            return need(False, f"the reduction axes {' or '.join(dict.fromkeys(map(str, wanted)))}", axes)
    if not by_groups:
        return _has_attributes("epsilon")(view)
    channels = attributes.get("channel_axis", last)
    misplaced = need(channels == last, f"its channels on axis {last}", channels)
    return misplaced or _has_attributes("num_groups", "epsilon")(view)


def channel_scales(view: NodeView) -> str | None:
    """Holds if a normalisation's scales and biases, where it has them, are constants with a value for each channel."""
    channels = as_image(view.input(0).shape)[3]
    for position, role in zip(range(1, len(view.node.inputs)), ("scales", "biases"), strict=False):
        operand = view.input(position)
        fits = need(operand.size == channels, f"{channels} {role}", described(operand))
        if failure := stored(position, role, "along one axis", _is_vector)(view) or fits:
            return failure
    return None


def attention(view: NodeView) -> str | None:
    query, key, value, mask = (view.input(position).shape for position in range(4))
    fitting_mask = len(view.node.inputs) < 4 or as_image(mask)[3] == as_image(key)[1]
    return (
        counts(inputs=(3, 4))(view)
        or need(as_image(key) == as_image(value), "keys and values of one shape", f"{list(key)} and {list(value)}")
        or need(as_image(query)[3] == as_image(key)[3], "one head size", f"{list(query)} and {list(key)}")
        or need(fitting_mask, f"a mask over {as_image(key)[1]} keys", list(mask))
    )


def transposed_attention(view: NodeView) -> str | None:
    query, result = view.input(0), view.output(0)
    holds = query.dtype in (*FLOATS, DType.INT8) and result.dtype in FLOATS
    found = f"{query.dtype} and {result.dtype}"
    key, value = view.input(1).dtype, view.input(2).dtype
    return (
        counts(runtime_inputs=(3, 4, 5))(view)
        or need(holds, "a float or int8 query and a float result", found)
        or need(key is value, "keys and values of one type", f"{key} and {value}")
    )


def _float_cache(view: NodeView) -> str | None:
    updates, cache = view.input(0), view.output(0)
    writers = (view.uses.writers[index] for index in view.node.inputs[:2])
    follows_quantize = all(nodes and nodes[0].op == "QUANTIZE" for nodes in writers)
    holds = cache.dtype in FLOATS or (updates.dtype in FLOATS and cache.quantization) or follows_quantize
    return need(holds, "float or freshly quantised updates", described(updates))


def rotary(view: NodeView) -> str | None:
    count = len(view.node.inputs)
    if failure := counts(inputs=(2, 3))(view) or counts(outputs=count - 1)(view):
        return failure
    (batch, _, length, _), positions = as_image(view.input(0).shape), view.input(count - 1).shape
    fits = as_image(positions)[0] in (1, batch) and as_image(positions)[3 if len(positions) == 2 else 2] == length
    return need(fits, f"positions of the shape [{batch}, {length}]", list(positions))


def _runtime_product(view: NodeView) -> str | None:
    left, right, parameters = (view.input(position).shape for position in range(3))
    unequal = need(as_image(left)[3] == as_image(right)[3], "one last dimension", f"{list(left)} and {list(right)}")
    return unequal or need(
        as_image(parameters) == (1, 1, 1, 7), "parameters of the shape [1, 1, 1, 7]", list(parameters)
    )


cache_update = all_of(
    counts(runtime_inputs=(3, 7), outputs=2),
    reads(0, 1, 2),
    _float_cache,
    _has_attributes("kv_cache_batch_size", "cache_size", "head_size"),
)
runtime_product = all_of(
    counts(runtime_inputs=3), reads(0, 1, 2), _runtime_product, _has_attributes("is_global", "is_src")
)
