"""From a `Model` to the bytes of a `.tflite` file."""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as bindings

from litesplit.engine.graph import Graph, Model, Node, Signature, SparseLevel, Sparsity, Tensor
from litesplit.engine.tflite.schema import FILE_IDENTIFIER, OPERATOR_CODES, TENSOR_TYPES, options_table

_SCHEMA_VERSION = 3
_DATA_ALIGNMENT = 16
# XNNPACK reads a little past the end of its weights.
_TRAILING_BYTES = 64


def write_model(model: Model) -> bytes:
    return _Writer().write(model)


class _Data:
    """A buffer table that packs aligned and in one copy, which the binding's does not."""

    def __init__(self, data: memoryview | None) -> None:
        self.data = data

    def Pack(self, builder: Any) -> Any:
        if self.data is None:
            return bindings.BufferT().Pack(builder)
        size = len(self.data)
        builder.StartVector(1, size, _DATA_ALIGNMENT)
        builder.head -= size
        memoryview(builder.Bytes)[builder.head : builder.head + size] = self.data
        vector = builder.EndVector()
        bindings.BufferStart(builder)
        bindings.BufferAddData(builder, vector)
        return bindings.BufferEnd(builder)


class _Writer:
    def __init__(self) -> None:
        self.buffers = [_Data(None)]
        self.buffer_indices: dict[int, int] = {}
        self.codes: dict[tuple[str, int, bool], int] = {}

    def write(self, model: Model) -> bytes:
        root = bindings.ModelT(version=_SCHEMA_VERSION, description="litesplit")
        root.subgraphs = [self.graph(graph) for graph in model.graphs]
        root.metadata = [bindings.MetadataT(name, self.buffer(data)) for name, data in model.metadata.items()]
        root.signatureDefs = [_signature(signature) for signature in model.signatures]
        root.operatorCodes = [_operator_code(*code) for code in self.codes]
        root.buffers = self.buffers
        weights = sum(len(buffer.data or b"") for buffer in self.buffers)
        tables = 1024 + 512 * sum(len(graph.tensors) + len(graph.nodes) for graph in model.graphs)
        builder = flatbuffers.Builder(min(weights + weights // 16 + tables, flatbuffers.Builder.MAX_BUFFER_SIZE))
        builder.Pad(_TRAILING_BYTES)
        builder.Finish(root.Pack(builder), FILE_IDENTIFIER)
        return bytes(memoryview(builder.Bytes)[builder.head :])

    def buffer(self, data: memoryview | None) -> int:
        if data is None:
            return 0
        if id(data) not in self.buffer_indices:
            self.buffer_indices[id(data)] = len(self.buffers)
            self.buffers.append(_Data(data))
        return self.buffer_indices[id(data)]

    def graph(self, graph: Graph) -> Any:
        return bindings.SubGraphT(
            tensors=[self.tensor(tensor) for tensor in graph.tensors],
            operators=[self.node(node) for node in graph.nodes],
            inputs=graph.inputs,
            outputs=graph.outputs,
            name=graph.name,
        )

    def tensor(self, tensor: Tensor) -> Any:
        return bindings.TensorT(
            name=tensor.name,
            type=TENSOR_TYPES.index(tensor.dtype),
            shape=tensor.shape,
            shapeSignature=tensor.shape_signature,
            buffer=self.buffer(tensor.data),
            quantization=_quantization(tensor),
            sparsity=_sparsity(tensor.sparsity) if tensor.sparsity else None,
            isVariable=tensor.is_variable,
            hasRank=True,
        )

    def node(self, node: Node) -> Any:
        operator = bindings.OperatorT(
            opcodeIndex=self.codes.setdefault((node.op, node.version, node.is_custom), len(self.codes)),
            inputs=node.inputs,
            outputs=node.outputs,
            intermediates=node.intermediates or None,
            customOptions=np.frombuffer(node.custom_options, np.uint8) if node.custom_options else None,
        )
        kind = options_table(node.op) if node.has_options and not node.is_custom else None
        if kind:
            options = kind.binding(**{kind.attributes[name]: value for name, value in node.options.items()})
            if kind.in_second_union:
                operator.builtinOptions2Type, operator.builtinOptions2 = kind.tag, options
            else:
                operator.builtinOptionsType, operator.builtinOptions = kind.tag, options
        return operator


def _operator_code(op: str, version: int, is_custom: bool) -> Any:
    code = OPERATOR_CODES["CUSTOM" if is_custom else op]
    return bindings.OperatorCodeT(
        deprecatedBuiltinCode=min(code, OPERATOR_CODES["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        builtinCode=code,
        customCode=op if is_custom else None,
        version=version,
    )


def _quantization(tensor: Tensor) -> Any:
    affine, blocks = tensor.quantization, tensor.blocks
    if not affine and not blocks:
        return None
    table = bindings.QuantizationParametersT()
    if affine:
        table.scale, table.zeroPoint, table.quantizedDimension = affine.scale, affine.zero_point, affine.axis
    if blocks:
        table.quantizedDimension = blocks.axis
        common = blocks.scales, blocks.zero_points, blocks.size
        if blocks.axes is None:
            table.detailsType = bindings.QuantizationDetails.BlockwiseQuantization
            table.details = bindings.BlockwiseQuantizationT(*common, blocks.shape)
        else:
            table.detailsType = bindings.QuantizationDetails.MultiAxisQuantization
            table.details = bindings.MultiAxisQuantizationT(*common, blocks.axes)
    return table


def _sparsity(sparsity: Sparsity) -> Any:
    def metadata(level: SparseLevel) -> Any:
        if level.segments is None or level.indices is None:
            return bindings.DimensionMetadataT(denseSize=level.size)
        return bindings.DimensionMetadataT(
            format=bindings.DimensionType.SPARSE_CSR,
            denseSize=level.size,
            arraySegmentsType=bindings.SparseIndexVector.Int32Vector,
            arraySegments=bindings.Int32VectorT(level.segments.astype(np.int32)),
            arrayIndicesType=bindings.SparseIndexVector.Int32Vector,
            arrayIndices=bindings.Int32VectorT(level.indices.astype(np.int32)),
        )

    levels = [metadata(level) for level in sparsity.levels]
    return bindings.SparsityParametersT(sparsity.traversal_order, sparsity.block_map, levels)


def _signature(signature: Signature) -> Any:
    def entries(tensors: Mapping[str, int]) -> list[Any]:
        return [bindings.TensorMapT(name, index) for name, index in tensors.items()]

    return bindings.SignatureDefT(
        entries(signature.inputs), entries(signature.outputs), signature.key, signature.subgraph
    )
