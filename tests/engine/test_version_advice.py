import numpy as np
import pytest

from litesplit.engine.partition.delegates.versions import version_remedy
from litesplit.engine.tflite.builder import affine
from litesplit.engine.tflite.reader import read_model
from tests.engine.test_advice import explained
from tests.graphs import GraphBuilder, one_node, packed


def remedy(net, *outputs):
    (item,) = (item for item in explained(packed(net.graph(*outputs)))["advice"] if item["cause"] == "version")
    return item["remedy"]


def test_the_node_that_raises_a_shared_version_is_named_and_not_the_refused_one():
    net = GraphBuilder()
    floats, counts = net.input((1, 2)), net.input((2,), "int64")
    content = packed(net.graph(net.op("ADD", floats, floats, version=4), net.op("ADD", counts, counts, version=4)))
    assert "int64 data, in node 1:" in version_remedy(read_model(content), "ADD")
    (item,) = explained(content)["advice"]
    assert (item["cause"], [node["index"] for node in item["nodes"]]) == ("type", [1])
    assert "frees 1 node more (ADD)" in item["message"]


def test_a_transposed_convolution_is_told_how_to_keep_its_activation_apart():
    net = GraphBuilder()
    operands = net.constant([1, 4, 4, 1], "int32"), net.constant(np.ones((1, 2, 2, 1))), net.input((1, 2, 2, 1))
    options = {"shape": (1, 4, 4, 1), "dtype": "float32", "stride_h": 2, "stride_w": 2, "version": 4}
    outputs = [net.op("TRANSPOSE_CONV", *operands, fused_activation_function=fused, **options) for fused in (0, 1)]
    advised = remedy(net, *outputs)
    assert "fused activation, in node 1:" in advised and "abs(x)" in advised


def test_a_dense_layer_is_given_the_converters_switch():
    net = GraphBuilder()
    weights = net.constant(np.ones((2, 2)), "int8", quantization=affine([1, 2]))
    assert "disable_per_channel" in remedy(net, net.op("FULLY_CONNECTED", net.input((1, 2)), weights, version=12))


@pytest.mark.parametrize("op", ["TANH", "FULLY_CONNECTED", "GATHER"])
def test_a_version_that_no_node_needs_blames_none(op):
    assert "None of them" in version_remedy(read_model(one_node(op, version=20)), op)
