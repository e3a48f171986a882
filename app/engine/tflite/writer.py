"""From a `TfliteModel` to the bytes of a `.tflite` file."""

import struct
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as bindings

from litesplit.engine.tflite.archives import append_zip
from litesplit.engine.tflite.dtypes import Array, DType
from litesplit.engine.tflite.graph import Graph, Node, Signature, SparseLevel, Sparsity, Tensor, TfliteModel
from litesplit.engine.tflite.origins import metadata_by_position
from litesplit.engine.tflite.schema import (
    FILE_IDENTIFIER,
    OPERATOR_CODES,
    TABLES_BY_NAME,
    TENSOR_TYPES,
    UNKNOWN_OPERATOR,
    OptionsTable,
    options_table,
)
from litesplit.errors import InvalidModel

_DATA_ALIGNMENT = 16
# XNNPACK reads a little past the end of its weights.
_TRAILING_BYTES = 64
# A flatbuffer holds under 2 GiB, so from this size on the constants follow it.
MAX_INLINE_BYTES = 2_000_000_000


def write_model(model: TfliteModel) -> bytes:
    """The model as a file, with its metadata and its appended zip.

    Reading a file and writing it again changes how it is stored. Buffers and operator codes are numbered anew and
    unused ones dropped, constants lie after the flatbuffer only if they are too large for it, and an absent string,
    vector or table may become an empty one, or the reverse. Lost are fields and option tables newer than LiteRT's
    bindings, bytes of names that are not UTF-8, and all but the last of the metadata entries, or of a signature's
    tensors, that share a name.
    """
    content = _Writer().write(model)
    return append_zip(content, model.appended_zip) if model.appended_zip else content


class _TrailingBuffer:
    """A stand-in for the bindings' `BufferT`, whose data is added after the tables and so is copied only once."""

    def __init__(self, data: memoryview | None) -> None:
        self.data = data
        # Whether the data is a vector of the flatbuffer. If not, the buffer holds its offset in the file.
        self.is_inline = True
        # Where the pointer or the offset is stored, counted from the end of the tables.
        self.field = 0

    def Pack(self, builder: Any) -> Any:
        bindings.BufferStart(builder)
        if self.data is not None and self.is_inline:
            builder.PrependUint32Slot(0, 1, 0)
            self.field = builder.Offset()
        elif self.data is not None:
            bindings.BufferAddOffset(builder, 1)
            self.field = builder.Offset()
            bindings.BufferAddSize(builder, len(self.data))
        return bindings.BufferEnd(builder)


class _Writer:
    def __init__(self) -> None:
        self.buffers = [_TrailingBuffer(None)]
        self.buffer_indices: dict[int, int] = {}
        self.codes: dict[tuple[str, int, bool], int] = {}

    def write(self, model: TfliteModel) -> bytes:
        root = bindings.ModelT(version=model.schema_version, description=model.description)
        root.subgraphs = [self.graph(graph) for graph in model.graphs]
        constants = [buffer for buffer in self.buffers if buffer.data]
        fit_inside = sum(len(buffer.data or b"") for buffer in constants) <= MAX_INLINE_BYTES
        for buffer in constants:
            buffer.is_inline = fit_inside
        metadata = metadata_by_position(model)
        root.metadata = [bindings.MetadataT(name, self.buffer(data)) for name, data in metadata.items()]
        root.metadataBuffer = [self.buffer(data) for data in model.unnamed_metadata] or None
        root.externalBufferGroups = list(map(bindings.ExternalBufferGroupT, model.external_buffer_groups)) or None
        root.externalBuffers = [bindings.ExternalBufferT(**asdict(entry)) for entry in model.external_buffers] or None
        root.signatureDefs = [_signature(signature) for signature in model.signatures]
        root.operatorCodes = [_operator_code(*code) for code in self.codes]
        root.buffers = self.buffers
        builder = flatbuffers.Builder(1024 + 256 * sum(len(graph.tensors) + len(graph.nodes) for graph in model.graphs))
        builder.Finish(root.Pack(builder), FILE_IDENTIFIER)
        return _with_data(memoryview(builder.Bytes)[builder.head :], self.buffers)

    def buffer(self, data: memoryview | None) -> int:
        if data is None:
            return 0
        if id(data) not in self.buffer_indices:
            self.buffer_indices[id(data)] = len(self.buffers)
            self.buffers.append(_TrailingBuffer(data))
        return self.buffer_indices[id(data)]

    def graph(self, graph: Graph) -> Any:
        return bindings.SubGraphT(
            tensors=[self.tensor(tensor) for tensor in graph.tensors],
            operators=[self.node(node) for node in graph.nodes],
            inputs=graph.inputs,
            outputs=graph.outputs,
            name=graph.name,
            debugMetadataIndex=graph.debug_metadata_index,
        )

    def tensor(self, tensor: Tensor) -> Any:
        variants = [
            bindings.VariantSubTypeT(v.shape, _type_code(v.dtype, tensor), v.has_rank) for v in tensor.variant_types
        ]
        return bindings.TensorT(
            name=tensor.name,
            type=_type_code(tensor.dtype, tensor),
            shape=tensor.shape,
            shapeSignature=tensor.shape_signature,
            buffer=self.buffer(tensor.data),
            quantization=_quantization(tensor),
            sparsity=_sparsity(tensor.sparsity) if tensor.sparsity else None,
            isVariable=tensor.is_variable,
            hasRank=tensor.has_rank,
            variantTensors=variants or None,
            externalBuffer=tensor.external_buffer,
        )

    def node(self, node: Node) -> Any:
        operator = bindings.OperatorT(
            opcodeIndex=self.codes.setdefault((node.op, node.version, node.is_custom), len(self.codes)),
            inputs=node.inputs,
            outputs=node.outputs,
            intermediates=node.intermediates or None,
            customOptions=np.frombuffer(node.custom_options, np.uint8) if node.custom_options else None,
            customOptionsFormat=node.custom_options_format,
            mutatingVariableInputs=node.mutating_variable_inputs or None,
            debugMetadataIndex=node.debug_metadata_index,
        )
        for name, values in node.unused_options:
            _set_options(operator, TABLES_BY_NAME[name], values)
        kind = options_table(node.op) if node.has_options and not node.is_custom else None
        if kind:
            _set_options(operator, kind, node.options)
        return operator


def _with_data(tables: memoryview, buffers: list[_TrailingBuffer]) -> bytes:
    """The tables with the buffers' data after them, each aligned and after its length, and pointed to."""
    parts: list[memoryview | bytes] = [tables]
    end = len(tables)
    # A pointer reaches only 2 GB, so inline data comes first.
    for buffer in sorted(buffers, key=lambda buffer: not buffer.is_inline):
        if buffer.data is not None:
            start = end + 4 + -(end + 4) % _DATA_ALIGNMENT
            field = len(tables) - buffer.field
            if buffer.is_inline:
                struct.pack_into("<I", tables, field, start - 4 - field)
            else:
                struct.pack_into("<Q", tables, field, start)
            parts += bytes(start - 4 - end), struct.pack("<I", len(buffer.data) * buffer.is_inline), buffer.data
            end = start + len(buffer.data)
    return b"".join([*parts, bytes(_TRAILING_BYTES)])


def _set_options(operator: Any, kind: OptionsTable, values: Mapping[str, Any]) -> None:
    options = kind.binding(**{kind.attributes[name]: value for name, value in values.items()})
    if kind.in_second_union:
        operator.builtinOptions2Type, operator.builtinOptions2 = kind.tag, options
    else:
        operator.builtinOptionsType, operator.builtinOptions = kind.tag, options


def _type_code(dtype: DType, tensor: Tensor) -> int:
    if dtype is DType.UNKNOWN:
        raise InvalidModel(f"Tensor {tensor.name!r} has a type that this LiteRT does not know: upgrade ai-edge-litert.")
    return TENSOR_TYPES.index(dtype)


def _operator_code(op: str, version: int, is_custom: bool) -> Any:
    name = "CUSTOM" if is_custom else op
    code = int(name.removeprefix(UNKNOWN_OPERATOR)) if name.startswith(UNKNOWN_OPERATOR) else OPERATOR_CODES[name]
    return bindings.OperatorCodeT(
        deprecatedBuiltinCode=min(code, OPERATOR_CODES["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        builtinCode=code,
        customCode=op if is_custom else None,
        version=version,
    )


def _quantization(tensor: Tensor) -> Any:
    affine, blocks = tensor.quantization or tensor.unscaled_quantization, tensor.blocks
    if not affine and not blocks and not tensor.value_range and tensor.custom_quantization is None:
        return None
    table = bindings.QuantizationParametersT()
    if affine:
        table.scale, table.zeroPoint = _vector(affine.scale, "<f4"), _vector(affine.zero_point, "<i8")
        table.quantizedDimension = affine.axis
    if tensor.value_range:
        table.min, table.max = _vector(tensor.value_range.min, "<f4"), _vector(tensor.value_range.max, "<f4")
    if tensor.custom_quantization is not None:
        table.detailsType = bindings.QuantizationDetails.CustomQuantization
        table.details = bindings.CustomQuantizationT(np.frombuffer(tensor.custom_quantization, np.uint8))
    if blocks:
        table.quantizedDimension = blocks.axis
        common = {"scales": blocks.scales, "zeroPoints": blocks.zero_points, "blockSize": blocks.size}
        if blocks.axes is None:
            table.detailsType = bindings.QuantizationDetails.BlockwiseQuantization
            table.details = bindings.BlockwiseQuantizationT(**common, blockShape=blocks.shape)
        else:
            table.detailsType = bindings.QuantizationDetails.MultiAxisQuantization
            table.details = bindings.MultiAxisQuantizationT(**common, quantizedDimensions=blocks.axes)
    return table


def _vector(values: Array, dtype: str) -> Array | None:
    """The values in the field's type, which the bindings do not convert to, or None if there are none."""
    return np.asarray(values, dtype) if len(values) else None


def _index_vector(values: Array) -> tuple[int, Any]:
    """The tag and the table of a sparse index, in the width that it was stored in."""
    if values.dtype == np.uint8:
        return bindings.SparseIndexVector.Uint8Vector, bindings.Uint8VectorT(values)
    if values.dtype == np.uint16:
        return bindings.SparseIndexVector.Uint16Vector, bindings.Uint16VectorT(values)
    return bindings.SparseIndexVector.Int32Vector, bindings.Int32VectorT(values.astype(np.int32))


def _sparsity(sparsity: Sparsity) -> Any:
    def metadata(level: SparseLevel) -> Any:
        if level.segments is None or level.indices is None:
            return bindings.DimensionMetadataT(denseSize=level.size)
        table = bindings.DimensionMetadataT(format=bindings.DimensionType.SPARSE_CSR, denseSize=level.size)
        table.arraySegmentsType, table.arraySegments = _index_vector(level.segments)
        table.arrayIndicesType, table.arrayIndices = _index_vector(level.indices)
        return table

    levels = [metadata(level) for level in sparsity.levels]
    return bindings.SparsityParametersT(sparsity.traversal_order, sparsity.block_map, levels)


def _signature(signature: Signature) -> Any:
    sides = signature.inputs, signature.outputs
    inputs, outputs = ([bindings.TensorMapT(name, index) for name, index in side.items()] for side in sides)
    return bindings.SignatureDefT(inputs, outputs, signatureKey=signature.key, subgraphIndex=signature.subgraph)


def model_bytes(model: TfliteModel) -> bytes:
    return model.source or write_model(model)
