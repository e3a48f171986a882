import struct
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as bindings

from litesplit.engine.litert.description import describe
from litesplit.engine.results.encoding import to_plain
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.constants import decode, encode
from litesplit.engine.tflite.dtypes import OPAQUE, DType
from litesplit.engine.tflite.graph import Blocks, Signature, SparseLevel, Sparsity, Tensor, TfliteModel
from litesplit.engine.tflite.reader import read_model
from litesplit.engine.tflite.schema import OPERATOR_CODES, TENSOR_TYPES, options_table
from litesplit.errors import InvalidModel
from tests.engine.harness import T, assert_matches_litert
from tests.graphs import counting_loop, one_node, packed, scaler


def edited(content, edit):
    """Through LiteRT's own bindings, which write what our writer never would."""
    model = bindings.ModelT.InitFromPackedBuf(content)
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_types_stand_in_the_schemas_order():
    assert [getattr(bindings.TensorType, dtype.name) for dtype in TENSOR_TYPES] == list(range(len(TENSOR_TYPES)))
    assert len(TENSOR_TYPES) == sum(name.isupper() for name in vars(bindings.TensorType))


def test_every_options_table_with_fields_belongs_to_an_operator():
    found = {table.binding for table in map(options_table, OPERATOR_CODES) if table}
    tables = {binding for name, binding in vars(bindings).items() if name.endswith("OptionsT") and vars(binding())}
    assert tables <= found


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype not in OPAQUE])
def test_constants_of_every_type_come_back(dtype):
    values, net = T(dtype, (3, 5)).draw(np.random.default_rng(0)), GraphBuilder()
    content = packed(net.graph(net.constant(values, dtype)))
    (tensor,) = read_model(content).graphs[0].tensors
    np.testing.assert_array_equal(decode(tensor), values, strict=True)
    assert tensor.data.obj is content


def test_packed_values_start_in_the_low_bits():
    assert decode(Tensor("", DType.INT4, (3,), data=memoryview(b"\xf7\x08"))).tolist() == [7, -1, -8]
    assert decode(Tensor("", DType.INT2, (4,), data=memoryview(b"\xe4"))).tolist() == [0, 1, -2, -1]


def test_string_constants_come_back():
    net = GraphBuilder()
    (tensor,) = read_model(packed(net.graph(net.constant([b"ab", b"", b"\xff"], "string")))).graphs[0].tensors
    assert decode(tensor).tolist() == [b"ab", b"", b"\xff"]


def test_buffers_after_the_flatbuffer_may_be_misaligned():
    def move_out(model):
        model.buffers[1] = bindings.BufferT(offset=4097, size=4)

    content = edited(scaler(), move_out).ljust(4097, b"\0") + struct.pack("<f", 7)
    assert decode(read_model(content).graphs[0].tensors[1]) == 7


def sparse_model(**changes):
    """A 4x4 matrix in blocks of 2x2, of which three are stored."""
    rows = SparseLevel(0, np.array([0, 1, 3]), np.array([1, 0, 1]))
    levels = SparseLevel(2), replace(rows, **changes), SparseLevel(2), SparseLevel(2)
    net, data = GraphBuilder(), encode(np.arange(1, 13), DType.FLOAT32)
    weights = net.tensor((4, 4), data=data, sparsity=Sparsity((0, 1, 2, 3), (0, 1), levels))
    return packed(net.graph(net.op("ADD", net.input((4, 4), name="x"), net.op("DENSIFY", weights))))


def test_sparse_constants_are_made_dense_as_litert_does(device):
    assert_matches_litert(sparse_model(), [{"x": np.zeros((4, 4), np.float32)}], device, tolerance=0)


@pytest.mark.parametrize(
    "changes", [{"indices": np.array([1, 0, 2])}, {"segments": np.array([0, 1, 4])}, {"segments": np.array([0, 3])}]
)
def test_a_sparse_index_out_of_range_is_refused(changes):
    with pytest.raises(InvalidModel, match="sparse index"):
        read_model(sparse_model(**changes))


def test_blockwise_weights_use_the_scale_of_each_block(device):
    rng, net = np.random.default_rng(0), GraphBuilder()
    codes, scales = rng.integers(-8, 8, (3, 64)), rng.uniform(0.01, 0.1, (3, 2)).astype(np.float16)
    weights = net.constant(codes, "int4", blocks=Blocks(net.constant(scales, "float16"), -1, 32))
    content = packed(net.graph(net.op("FULLY_CONNECTED", net.input((1, 64), name="x"), weights, name="y")))
    x = rng.uniform(-1, 1, (1, 64)).astype(np.float32)
    (row,) = assert_matches_litert(content, [{"x": x}], device, tolerance=0.02)
    np.testing.assert_allclose(list(row.sample().values())[-1], x @ (codes * scales.repeat(32, 1)).T, atol=1e-5)


def setter(path, value):
    def edit(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = model[int(owner)] if owner.isdigit() else getattr(model, owner)
        setattr(model, name, value)

    return edit


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("subgraphs", [], "no subgraph"),
        ("subgraphs.0.inputs", [9], "tensor 9"),
        ("subgraphs.0.outputs", [-1], "tensor -1"),
        ("subgraphs.0.operators.0.inputs", [0, -2], "tensor -2"),
        ("subgraphs.0.operators.0.intermediates", [3], "tensor 3"),
        ("subgraphs.0.operators.0.opcodeIndex", 1, "operator code 1"),
        ("subgraphs.0.operators.0.inputs", [0, 2], "cycle"),
        ("subgraphs.0.operators.0.largeCustomOptionsOffset", 2**40, "damaged or cut short"),
        ("subgraphs.0.tensors.1.buffer", 7, "buffer 7"),
        ("subgraphs.0.tensors.1.shape", [2], "4 bytes, but float32.2. needs 8"),
        ("subgraphs.0.tensors.1.shape", [-1], r"shape \[-1\]"),
        ("subgraphs.0.tensors.1.type", bindings.TensorType.STRING, "strings"),
        ("buffers", [bindings.BufferT(), bindings.BufferT(offset=64, size=2**40)], "damaged or cut short"),
        ("metadata", [bindings.MetadataT("m", 5)], "buffer 5"),
        ("signatureDefs", [bindings.SignatureDefT(subgraphIndex=1)], "subgraph 1"),
        ("signatureDefs", [bindings.SignatureDefT([bindings.TensorMapT("x", 8)])], "tensor 8"),
    ],
)
def test_what_points_out_of_range_is_refused(path, value, cause):
    with pytest.raises(InvalidModel, match=cause):
        read_model(edited(scaler(), setter(path, value)))


def test_a_call_of_a_missing_subgraph_is_refused():
    with pytest.raises(InvalidModel, match="subgraph 3"):
        read_model(edited(counting_loop(), setter("subgraphs.0.operators.0.builtinOptions.bodySubgraphIndex", 3)))


def test_every_cut_short_file_is_refused():
    content = edited(counting_loop(), lambda _: None)
    for length in range(len(content) - 8):
        with pytest.raises(InvalidModel):
            read_model(content[:length])


def test_buffer_0_is_never_a_constant():
    model = read_model(edited(scaler(), setter("buffers.0.data", [1, 2, 3, 4])))
    assert not model.graphs[0].tensors[0].is_constant


def test_the_operators_code_is_the_larger_field():
    assert read_model(edited(scaler(), setter("operatorCodes.0.builtinCode", 0))).graphs[0].nodes[0].op == "MUL"


def test_options_of_the_wrong_kind_are_zero():
    wrong = setter("subgraphs.0.operators.0.builtinOptionsType", bindings.BuiltinOptions.LeakyReluOptions)
    assert read_model(edited(one_node("SOFTMAX", beta=1.0), wrong)).graphs[0].nodes[0].options == {"beta": 0}


def test_empty_and_repeated_names_become_positions():
    net = GraphBuilder()
    inputs = [net.input((1,), name=name) for name in ("a", "", "b", "b")]
    (signature,) = read_model(packed(net.graph(net.op("ADD_N", *inputs, name="")))).entry_points
    assert (list(signature.inputs), list(signature.outputs)) == (["a", "input_1", "input_2", "input_3"], ["output_0"])


def test_a_description_corrects_stale_shapes_and_marks_dynamic_ones():
    net = GraphBuilder()
    x = net.input((-1, 3), "int8", quantization=affine(0.5, 1))
    signature = Signature("main", 0, {"x": x}, {"y": net.op("RELU", x, shape=())})
    (described,) = to_plain(describe(read_model(packed(net.graph(1), signatures=(signature,)))).signatures)
    quantization = {"scale": [0.5], "zero_point": [1], "axis": 0}
    assert described["outputs"] == [{"name": "y", "dtype": "int8", "shape": [-1, 3], "quantization": quantization}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (one_node("FlexErf"), "Flex"),
        (one_node("edgetpu-custom-op"), "Edge TPU"),
        (one_node("Mystery"), "Mystery"),
        (one_node("LOGICAL_NOT"), "node 0 (LOGICAL_NOT)"),
        (edited(scaler(), setter("subgraphs.0.inputs", [])), "nothing writes it"),
        (edited(scaler(), setter("subgraphs.0.tensors.0.type", 99)), "type"),
        (edited(scaler(), setter("subgraphs.0.tensors.1.externalBuffer", 1)), "another file"),
        (edited(scaler(), setter("operatorCodes.0.builtinCode", 9999)), "BUILTIN_9999"),
        (
            edited(counting_loop(), setter("subgraphs.0.operators.0.builtinOptions.bodySubgraphIndex", 0)),
            "calls itself",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_run_is_read_and_explained(content, cause):
    described = describe(read_model(content))
    assert not described.runnable
    assert cause in described.problem


def test_a_bias_with_its_filters_axis_is_mended():
    net = GraphBuilder()
    bias = net.constant([1, 2], "int32", quantization=affine([0.1, 0.2], axis=3))
    weights = net.constant([[[[1, 2]]]], "int8", quantization=affine([0.1, 0.2], axis=3))
    x = net.input((1, 1, 1, 2), "int8", quantization=affine(1))
    y = net.op("DEPTHWISE_CONV_2D", x, weights, bias, stride_h=1, stride_w=1, depth_multiplier=1)
    assert describe(read_model(packed(net.graph(y)))).runnable


def test_nodes_out_of_order_are_run_in_order():
    net = GraphBuilder()
    graph = net.graph(net.op("NEG", net.op("EXP", net.input((2,)))))
    assert describe(TfliteModel((replace(graph, nodes=graph.nodes[::-1]),))).runnable
