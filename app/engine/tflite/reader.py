"""From a `.tflite` file to a `TfliteModel`, with every index, offset and size checked."""

import struct
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as bindings

from litesplit.config import DEFAULT_LIMITS, Limits
from litesplit.engine.tflite.archives import is_model, is_zip, not_a_model
from litesplit.engine.tflite.constants import check_constant
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.flatbuffer import BYTE, INT, UINT, ULONG, Buffer, Table
from litesplit.engine.tflite.graph import (
    ABSENT,
    Blocks,
    ExternalBuffer,
    Graph,
    Node,
    Quantization,
    Signature,
    SparseLevel,
    Sparsity,
    Tensor,
    TfliteModel,
    ValueRange,
    VariantType,
)
from litesplit.engine.tflite.memory_estimate import check_limits
from litesplit.engine.tflite.schema import (
    OPERATOR_NAMES,
    TABLES_BY_TAG,
    TENSOR_TYPES,
    UNKNOWN_OPERATOR,
    OptionsTable,
    options_table,
)
from litesplit.errors import InvalidModel, TooLarge

_SPARSE_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}
_NO_BYTES = memoryview(b"")
# NumPy's limit on an array's rank.
MAX_AXES = 64
# For reading a file again, once it has been held to the user's own limits.
NO_LIMITS = Limits(max_nodes=sys.maxsize, max_call_depth=sys.maxsize, max_model_memory_bytes=sys.maxsize)


def read_model(data: bytes, limits: Limits = DEFAULT_LIMITS) -> TfliteModel:
    if not is_model(data):
        raise not_a_model(data)
    model = _Reader(data, limits).model()
    check_limits(model, limits)
    return model


def names_external_buffers(data: bytes) -> bool:
    """Whether the bytes are a model that keeps weights in other files. It reads only the root table."""
    return is_model(data) and Buffer(data).table(0).count(9) > 0


def has_dynamic_range_layer(data: bytes, operators: Container[str]) -> bool:
    """Whether one of these operators computes floats with integer weights. It reads only their nodes and operands."""
    root = Buffer(data).table(0)
    codes = {index for index, table in enumerate(root.tables(1)) if _operator_code(table)[0] in operators}
    for graph in root.tables(2) if codes else ():
        for node in graph.tables(3):
            if node.number(0, UINT) in codes:
                operands = (graph.entry(0, index) for index in (*node.ints(1)[1:2], *node.ints(2)))
                types = [_dtype(tensor.number(1, BYTE)) for tensor in operands if tensor]
                if types in ([DType.INT8, DType.FLOAT32], [DType.INT4, DType.FLOAT32]):
                    return True
    return False


def _check_indices(indices: Iterable[int], count: int, owner: str, kind: str, lowest: int = 0) -> None:
    for index in indices:
        if not lowest <= index < count:
            raise InvalidModel(f"{owner} names {kind} {index}, but there are only {count}: export the model again.")


def _check_count(kind: str, count: int, per_node: int, limits: Limits) -> None:
    if count > per_node * limits.max_nodes:
        times = f"{per_node} times " if per_node > 1 else ""
        raise TooLarge(f"The model has {count:,} {kind}, past {times}{limits.named('max_nodes')}: raise the limit.")


class _Reader:
    def __init__(self, data: bytes, limits: Limits) -> None:
        self.file = Buffer(data)
        self.root = self.file.table(0)
        _check_count("buffers", self.root.count(4), 4, limits)
        _check_count("metadata buffers", self.root.count(5), 4, limits)
        _check_count("external buffers", self.root.count(8) + self.root.count(9), 4, limits)
        _check_count("subgraphs", self.root.count(2), 1, limits)
        self.subgraphs = list(self.root.tables(2))
        _check_count("nodes", sum(table.count(3) for table in self.subgraphs), 1, limits)
        _check_count("tensors", sum(table.count(0) for table in self.subgraphs), 4, limits)
        self.buffers = [self.buffer(table) for table in self.root.tables(4)]
        self.codes = [_operator_code(table) for table in self.root.tables(1)]
        self.options_cache: dict[tuple[str, tuple[int, ...], bytes], Mapping[str, Any]] = {}

    def model(self) -> TfliteModel:
        if not self.subgraphs:
            raise InvalidModel("The model has no subgraph 0 to start from: export it again.")
        graphs = tuple(self.graph(table, index) for index, table in enumerate(self.subgraphs))
        signatures = tuple(_signature(table, graphs) for table in self.root.tables(7))
        metadata = {}
        for entry in self.root.tables(6):
            name, buffer = entry.text(0), entry.number(1, UINT)
            _check_indices([buffer], len(self.buffers), f"Metadata {name!r}", "buffer")
            metadata[name] = self.buffers[buffer] or _NO_BYTES
        model = TfliteModel(
            graphs,
            signatures,
            metadata,
            description=self.root.text(3),
            schema_version=self.root.number(0, UINT),
            appended_zip=self.file.data if is_zip(self.file.data) else None,
            unnamed_metadata=tuple(map(self.unnamed_metadata, self.root.ints(5))),
            external_buffer_groups=tuple(table.text(0) for table in self.root.tables(8)),
            external_buffers=tuple(map(_external_buffer, self.root.tables(9))),
        )
        object.__setattr__(model, "source", self.file.data)
        return model

    def unnamed_metadata(self, buffer: int) -> memoryview:
        """The buffer's bytes, or none if the index is out of range: LiteRT never reads it, and runs such a file."""
        return (self.buffers[buffer] if 0 <= buffer < len(self.buffers) else None) or _NO_BYTES

    def buffer(self, table: Table) -> memoryview | None:
        inline, offset = table.raw(0), table.number(1, ULONG)
        return self.file.span(offset, table.number(2, ULONG)) if inline is None and offset > 1 else inline

    def graph(self, table: Table, index: int) -> Graph:
        where = f"of subgraph {index}"
        tensors = tuple(self.tensor(entry, f"Tensor {i} {where}") for i, entry in enumerate(table.tables(0)))
        nodes = tuple(self.node(entry, i, f"Node {i} {where}", len(tensors)) for i, entry in enumerate(table.tables(3)))
        graph = Graph(
            tensors=tensors,
            nodes=nodes,
            inputs=table.ints(1),
            outputs=table.ints(2),
            name=table.text(4),
            debug_metadata_index=table.number(5, INT, ABSENT),
            origin_count=len(nodes),
        )
        _check_indices(graph.inputs + graph.outputs, len(tensors), f"Subgraph {index}", "tensor")
        for i, tensor in enumerate(tensors):
            if tensor.blocks:
                _check_indices([tensor.blocks.scales], len(tensors), f"Tensor {i} {where}", "tensor")
                _check_indices([tensor.blocks.zero_points], len(tensors), f"Tensor {i} {where}", "tensor", ABSENT)
        _check_acyclic(graph, index)
        return graph

    def tensor(self, table: Table, label: str) -> Tensor:
        if (rank := table.count(0)) > MAX_AXES:
            raise TooLarge(f"{label} has {rank:,} axes, past the limit of {MAX_AXES}: export the model again.")
        shape = table.ints(0)
        buffer = table.number(2, UINT)
        if buffer:
            _check_indices([buffer], len(self.buffers), label, "buffer")
        data = self.buffers[buffer] if buffer else None
        quantization, sparsity = table.table(4), table.table(6)
        tensor = Tensor(
            name=table.text(3),
            dtype=_dtype(table.number(1, BYTE)),
            shape=shape,
            shape_signature=table.ints(7) or None,
            data=data,
            sparsity=_sparsity(sparsity) if sparsity else None,
            is_variable=bool(table.number(5, BYTE)),
            has_rank=bool(table.number(8, BYTE)),
            variant_types=tuple(map(_variant_type, table.tables(9))),
            external_buffer=table.number(10, UINT),
            **(_quantization_fields(quantization) if quantization and not quantization.is_empty else {}),
        )
        if data is not None:
            if min(shape, default=0) < 0:
                raise InvalidModel(f"{label} is a constant with the shape {list(shape)}: export the model again.")
            if tensor.sparsity or tensor.dtype is DType.STRING:
                self.file.count_decoded(len(data))
            check_constant(tensor, label)
        return tensor

    def node(self, table: Table, index: int, label: str, tensor_count: int) -> Node:
        code = table.number(0, UINT)
        _check_indices([code], len(self.codes), label, "operator code")
        op, version, is_custom = self.codes[code]
        own = None if is_custom else options_table(op)
        stored = self.stored_options(table, label)
        options = stored.pop(own.name, None) if own else None
        far_offset = table.number(9, ULONG)
        custom = self.file.span(far_offset, table.number(10, ULONG)) if far_offset > 1 else table.raw(5) or b""
        self.file.count_decoded(len(custom))
        inputs, outputs, intermediates = table.ints(1), table.ints(2), table.ints(8)
        mutating = table.raw(7) or b""
        self.file.count_decoded(8 * len(mutating))
        node = Node(
            origin=index,
            op=op,
            inputs=inputs,
            outputs=outputs,
            options=options if options is not None else own.zeros if own else {},
            has_options=options is not None,
            version=version,
            is_custom=is_custom,
            custom_options=bytes(custom),
            intermediates=intermediates,
            unused_options=tuple(stored.items()),
            custom_options_format=table.number(6, BYTE),
            mutating_variable_inputs=tuple(map(bool, mutating)),
            debug_metadata_index=table.number(13, INT, ABSENT),
        )
        _check_indices(inputs + outputs + intermediates, tensor_count, label, "tensor", ABSENT)
        _check_indices(node.subgraphs, len(self.subgraphs), label, "subgraph")
        return node

    def stored_options(self, node: Table, label: str) -> dict[str, Mapping[str, Any]]:
        """What the node's two option unions hold, by the name of each table."""
        stored = {}
        for in_second_union, tag_slot in (False, 3), (True, 11):
            kind = TABLES_BY_TAG.get((in_second_union, node.number(tag_slot, BYTE) % 256))
            if kind and (table := node.table(tag_slot + 1)):
                stored[kind.name] = self.options(kind, table, label)
        return stored

    def options(self, kind: OptionsTable, table: Table, label: str) -> Mapping[str, Any]:
        pointers = [slot for slot, default in enumerate(kind.defaults.values()) if default is None]
        for slot in pointers:
            self.file.count_decoded(len(table.raw(slot) or b""))
        if pointers:
            return self.unpack(kind, table, label)
        # The bindings are slow, and most nodes repeat the options of an earlier one.
        key = (kind.name, table.layout, self.file.data[table.position + 4 : table.position + table.layout[1]])
        if key not in self.options_cache:
            self.options_cache[key] = self.unpack(kind, table, label)
        return self.options_cache[key]

    def unpack(self, kind: OptionsTable, table: Table, label: str) -> Mapping[str, Any]:
        try:
            unpacked = kind.binding.InitFromBuf(self.file.data, table.position)
        except (struct.error, ValueError, TypeError) as error:
            raise InvalidModel(f"{label} has options that lie outside the file: export the model again.") from error
        values = {name: getattr(unpacked, attribute) for name, attribute in kind.attributes.items()}
        return {
            name: tuple(value.tolist()) if isinstance(value, np.ndarray) else value for name, value in values.items()
        }


def _operator_code(table: Table) -> tuple[str, int, bool]:
    code = max(table.number(0, BYTE), table.number(3, INT))
    is_custom = code == bindings.BuiltinOperator.CUSTOM
    name = table.text(1) if is_custom else OPERATOR_NAMES.get(code, f"{UNKNOWN_OPERATOR}{code}")
    return name, table.number(2, INT, 1), is_custom


def _dtype(code: int) -> DType:
    return TENSOR_TYPES[code] if 0 <= code < len(TENSOR_TYPES) else DType.UNKNOWN


def _variant_type(table: Table) -> VariantType:
    return VariantType(_dtype(table.number(1, BYTE)), table.ints(0), bool(table.number(2, BYTE)))


def _external_buffer(table: Table) -> ExternalBuffer:
    identifier, group = table.number(0, UINT), table.number(1, UINT)
    return ExternalBuffer(
        id=identifier, group=group, offset=table.number(2, ULONG), length=table.number(3, ULONG), packing=table.text(4)
    )


def _quantization_fields(table: Table) -> dict[str, Any]:
    """The fields of `Tensor` that come from its quantisation table."""
    fields: dict[str, Any] = {"blocks": _blocks(table)}
    affine = Quantization(table.array(2, "<f4"), table.array(3, "<i8"), table.number(6, INT))
    if len(affine.scale):
        fields["quantization"] = affine
    elif len(affine.zero_point) or (affine.axis and not fields["blocks"]):
        table.buffer.count_decoded(affine.zero_point.nbytes)
        fields["unscaled_quantization"] = affine
    if count := table.count(0) + table.count(1):
        table.buffer.count_decoded(4 * count)
        fields["value_range"] = ValueRange(table.array(0, "<f4"), table.array(1, "<f4"))
    if table.number(4, BYTE) == bindings.QuantizationDetails.CustomQuantization and (details := table.table(5)):
        custom = fields["custom_quantization"] = details.raw(0) or _NO_BYTES
        table.buffer.count_decoded(len(custom))
    return fields


def _blocks(table: Table) -> Blocks | None:
    kind, details = table.number(4, BYTE), table.table(5)
    multi_axis = kind == bindings.QuantizationDetails.MultiAxisQuantization
    if details is None or not (multi_axis or kind == bindings.QuantizationDetails.BlockwiseQuantization):
        return None
    scales, zero_points, size = (details.number(slot, INT) for slot in range(3))
    blocks = Blocks(scales, zero_points, size, axis=table.number(6, INT))
    return replace(blocks, axes=details.ints(3)) if multi_axis else replace(blocks, shape=details.ints(3) or None)


def _sparsity(table: Table) -> Sparsity:
    def index_vector(level: Table, tag_slot: int) -> Array:
        vector, dtype = level.table(tag_slot + 1), _SPARSE_INDEX_TYPES.get(level.number(tag_slot, BYTE))
        return vector.array(0, dtype) if vector and dtype else np.zeros(0, np.int32)

    levels = tuple(
        SparseLevel(level.number(1, INT), index_vector(level, 2), index_vector(level, 4))
        if level.number(0, BYTE) == bindings.DimensionType.SPARSE_CSR
        else SparseLevel(level.number(1, INT))
        for level in table.tables(2)
    )
    return Sparsity(table.ints(0), table.ints(1), levels)


def _signature(table: Table, graphs: tuple[Graph, ...]) -> Signature:
    key, subgraph = table.text(2), table.number(4, UINT)
    _check_indices([subgraph], len(graphs), f"Signature {key!r}", "subgraph")
    inputs, outputs = ({entry.text(0): entry.number(1, UINT) for entry in table.tables(slot)} for slot in (0, 1))
    _check_indices([*inputs.values(), *outputs.values()], len(graphs[subgraph].tensors), f"Signature {key!r}", "tensor")
    return Signature(key=key, subgraph=subgraph, inputs=inputs, outputs=outputs)


def _check_acyclic(graph: Graph, index: int) -> None:
    nodes = list(enumerate(graph.nodes))
    first_writer = {tensor: i for i, node in reversed(nodes) for tensor in node.outputs if tensor != ABSENT}
    if all(first_writer.get(tensor, -1) < i for i, node in nodes for tensor in node.inputs):
        return
    needs = {i: [first_writer[t] for t in node.inputs if t in first_writer] for i, node in nodes}
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = sorted(set(error.args[1]))[:8]
        raise InvalidModel(f"Nodes {cycle} of subgraph {index} form a cycle: export the model again.") from error
