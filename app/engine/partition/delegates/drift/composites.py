"""The composites that ML Drift runs as one kernel, by name."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flatbuffers import flexbuffers

from litesplit.engine.partition.delegates.conditions import (
    FLOATS,
    Condition,
    NodeView,
    all_of,
    as_image,
    counts,
    described,
    need,
)
from litesplit.engine.partition.delegates.drift.conditions import reads, stored_vector
from litesplit.engine.partition.delegates.rule_table import MAX_RANK
from litesplit.engine.tflite.custom_operators import flexbuffer_options
from litesplit.engine.tflite.dtypes import DType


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


def has_attributes(*names: str) -> Condition:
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
        return has_attributes("epsilon")(view)
    channels = attributes.get("channel_axis", last)
    return need(channels == last, f"its channels on axis {last}", channels) or has_attributes("num_groups", "epsilon")(
        view
    )


def channel_scales(view: NodeView) -> str | None:
    """Holds if a normalisation's scales and biases, where it has them, are constants with a value for each channel."""
    channels = as_image(view.input(0).shape)[3]
    for position, role in zip(range(1, len(view.node.inputs)), ("scales", "biases"), strict=False):
        operand = view.input(position)
        fits = need(operand.size == channels, f"{channels} {role}", described(operand))
        if failure := stored_vector(position, role)(view) or fits:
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
    return need(
        view.output(0).dtype in FLOATS or _is_quantized_here(view),
        "float or freshly quantised updates",
        described(view.input(0)),
    )


def _is_quantized_here(view: NodeView) -> bool:
    writers = (view.uses.writers[index] for index in view.node.inputs[:2])
    return (view.input(0).dtype in FLOATS and view.output(0).quantization is not None) or all(
        nodes and nodes[0].op == "QUANTIZE" for nodes in writers
    )


def rotary(view: NodeView) -> str | None:
    count = len(view.node.inputs)
    if failure := counts(inputs=(2, 3))(view) or counts(outputs=count - 1)(view):
        return failure
    (batch, _, length, _), positions = as_image(view.input(0).shape), view.input(count - 1).shape
    fits = as_image(positions)[0] in (1, batch) and as_image(positions)[3 if len(positions) == 2 else 2] == length
    return need(fits, f"positions of the shape [{batch}, {length}]", list(positions))


def _runtime_product(view: NodeView) -> str | None:
    left, right, parameters = (view.input(position).shape for position in range(3))
    return need(
        as_image(left)[3] == as_image(right)[3], "one last dimension", f"{list(left)} and {list(right)}"
    ) or need(as_image(parameters) == (1, 1, 1, 7), "parameters of the shape [1, 1, 1, 7]", list(parameters))


cache_update = all_of(
    counts(runtime_inputs=(3, 7), outputs=2),
    reads(0, 1, 2),
    _float_cache,
    has_attributes("kv_cache_batch_size", "cache_size", "head_size"),
)
runtime_product = all_of(
    counts(runtime_inputs=3), reads(0, 1, 2), _runtime_product, has_attributes("is_global", "is_src")
)
