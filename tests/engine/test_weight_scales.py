"""Dynamic-range convolutions whose weights have one scale, against the same layers with float weights."""

import numpy as np
import pytest

import litesplit
from litesplit.engine.litert.interpreter import invoke, open_interpreter
from litesplit.engine.litert.workarounds import with_channel_scales
from litesplit.engine.tensors.measuring import relative_error
from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.graph import TfliteModel
from litesplit.engine.tflite.writer import write_model
from tests.graphs import packed

SCALE, CHANNELS = 0.02, 64
X = np.random.default_rng(0).standard_normal((1, 6, 6, CHANNELS), np.float32)
# The operator, the filter's shape, its type and the axis that the file names.
LAYERS = {
    "depthwise": ("DEPTHWISE_CONV_2D", (1, 3, 3, CHANNELS), "int8", 0),
    "depthwise, on the channels' axis": ("DEPTHWISE_CONV_2D", (1, 3, 3, CHANNELS), "int8", 3),
    "depthwise, with a multiplier": ("DEPTHWISE_CONV_2D", (1, 3, 3, 2 * CHANNELS), "int8", 0),
    "grouped": ("CONV_2D", (CHANNELS, 3, 3, 8), "int8", 0),
    "grouped int4": ("CONV_2D", (CHANNELS, 3, 3, 8), "int4", 0),
    "transposed, on another axis": ("TRANSPOSE_CONV", (CHANNELS, 3, 3, CHANNELS), "int8", 1),
}


def weights_of(net, shape, dtype, axis, is_float):
    codes = np.random.default_rng(1).integers(-7, 8, shape)
    return net.constant(SCALE * codes) if is_float else net.constant(codes, dtype, quantization=affine(SCALE, 0, axis))


def convolved(net, op, x, weights):
    shape = net.tensors[weights].shape
    is_depthwise = op == "DEPTHWISE_CONV_2D"
    y = net.tensor((1, 6, 6, shape[3 if is_depthwise else 0]))
    operands = [net.constant(net.tensors[y].shape, "int32"), weights, x] if op == "TRANSPOSE_CONV" else [x, weights]
    options = {"depth_multiplier": shape[3] // CHANNELS} if is_depthwise else {}
    bias = net.constant(np.ones(net.tensors[y].shape[3]))
    net.node(op, [*operands, bias], [y], stride_w=1, stride_h=1, **options)
    return y


def layer(op, shape, dtype, axis, is_float=False):
    net = GraphBuilder()
    return packed(net.graph(convolved(net, op, net.input(X.shape), weights_of(net, shape, dtype, axis, is_float))))


def weights_that_two_layers_read(is_float=False):
    net = GraphBuilder()
    x, weights = net.input(X.shape), weights_of(net, *LAYERS["depthwise"][1:], is_float)
    return packed(net.graph(*(convolved(net, op, x, weights) for op in ("DEPTHWISE_CONV_2D", "CONV_2D"))))


def computed_weights(is_float=False):
    net = GraphBuilder()
    x, stored = net.input(X.shape), weights_of(net, *LAYERS["depthwise"][1:], is_float)
    weights = net.op("TRANSPOSE", stored, net.constant([0, 2, 1, 3], "int32"))
    return packed(net.graph(convolved(net, "DEPTHWISE_CONV_2D", x, weights)))


def in_a_called_subgraph(is_float=False):
    main, body = GraphBuilder(), GraphBuilder()
    x, weights = body.input(X.shape), weights_of(body, *LAYERS["depthwise"][1:], is_float)
    called = body.graph(convolved(body, "DEPTHWISE_CONV_2D", x, weights))
    x, y = main.input(X.shape), main.tensor(X.shape)
    main.node("IF", [main.constant([True], "bool"), x], [y], then_subgraph_index=1, else_subgraph_index=1)
    return write_model(TfliteModel((main.graph(y), called)))


MODELS = {name: lambda is_float=False, row=row: layer(*row, is_float) for name, row in LAYERS.items()} | {
    build.__name__: build for build in (weights_that_two_layers_read, computed_weights, in_a_called_subgraph)
}
each_model = pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)


def answers(interpreter):
    interpreter.allocate_tensors()
    return invoke(interpreter, [0], [X], [output["index"] for output in interpreter.get_output_details()])


def assert_right(outputs, build):
    """LiteRT rounds the layer's input to 8 bits."""
    for got, wanted in zip(outputs, answers(open_interpreter(build(is_float=True))), strict=True):
        assert relative_error(got, wanted) < 0.02


@each_model
@pytest.mark.parametrize("kernels", [{}, {"xnnpack": False}, {"reference": True}], ids=str)
def test_each_of_literts_kernel_sets_is_right(build, kernels):
    assert_right(answers(open_interpreter(build(), **kernels)), build)


@each_model
@pytest.mark.parametrize("target", ["cpu", "auto", "torch"])
def test_each_target_is_right(build, target):
    model = litesplit.load(build(), target, device="cpu", strict=True)
    assert_right(model.run(X).values(), build)
    assert not any(part.note for part in model.last_run)


@pytest.mark.parametrize("argument", ["model_path", "model_content"])
def test_the_interpreter_is_right(tmp_path, argument):
    (path := tmp_path / "m.tflite").write_bytes(content := MODELS["depthwise"]())
    given = {argument: str(path) if argument == "model_path" else content}
    assert_right(answers(litesplit.Interpreter(**given, device="cpu")), MODELS["depthwise"])


def test_torch_agrees_with_the_reference():
    comparison = litesplit.load(MODELS["depthwise"](), "torch", device="cpu").compare(X, tolerance=0.02)
    assert comparison.agrees
    assert [part.backend for part in comparison.partitions] == ["torch"]


@pytest.mark.parametrize(
    "content",
    [
        layer("CONV_2D", (8, 3, 3, CHANNELS), "int8", 0),
        layer("TRANSPOSE_CONV", (8, 3, 3, CHANNELS), "int8", 0),
        layer(*LAYERS["depthwise"], is_float=True),
        with_channel_scales(layer(*LAYERS["depthwise"])),
    ],
    ids=["plain", "transposed", "float", "a scale for each channel"],
)
def test_a_file_that_litert_gets_right_is_left_as_it_is(content):
    assert with_channel_scales(content) is content
