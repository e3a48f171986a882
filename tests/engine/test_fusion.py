"""Each pattern gives LiteRT's answer in fewer kernels, and what only resembles one gives LiteRT's answer too."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.counting import kernels_of
from litesplit.engine.options import Precision
from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.engine.harness import Engine, assert_matches_litert, assert_same, oracle_for, run_on_meta
from tests.graphs import packed

VALID = 1


class Net(GraphBuilder):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __call__(self, op, *operands, **options):
        return self.op(op, *(x if type(x) is int else self.constant(x) for x in operands), **options)

    def weights(self, *shape):
        return self.rng.uniform(0.2, 1, shape) * self.rng.choice([-1, 1], shape)

    def ints(self, values):
        return self.constant(values, "int32")

    def mean(self, x, axis=-1, keep_dims=True):
        return self("MEAN", x, self.ints([axis]), keep_dims=keep_dims)

    def conv(self, x, stride=1, op="CONV_2D", **options):
        weights = self.weights(4 if op == "CONV_2D" else 1, 3, 3, 4)
        return self(op, x, weights, self.weights(4), stride_h=stride, stride_w=stride, **options)

    def samples(self):
        def draw(tensor):
            return self.rng.uniform(*((-2, 2) if tensor.dtype == "float32" else (-128, 127)), tensor.shape).astype(
                tensor.dtype
            )

        return [{self.tensors[index].name: draw(self.tensors[index]) for index in self.inputs} for _ in range(3)]


def torch_layer_norm(net, x):
    mean = net.mean(x, keep_dims=False)

    def column(rows):
        return net("RESHAPE", rows, net.ints([1, 4, 4, 1]))

    inverse = net("RSQRT", net("ADD", net.mean(net("SQUARED_DIFFERENCE", x, column(mean)), keep_dims=False), 1e-5))
    normalized = net("ADD", net("MUL", x, column(inverse)), column(net("SUB", 0.0, net("MUL", inverse, mean))))
    return net("ADD", net("MUL", normalized, net.weights(4)), net.weights(4))


def keras_layer_norm(net, x, axis=-1):
    mean = net.mean(x, axis)
    variance = net("SUB", net.mean(net("SQUARE", x), axis), net("SQUARE", mean), fused_activation_function=1)
    gain = net("MUL", net("RSQRT", net("ADD", variance, 1e-3)), net.weights(4))
    return net("ADD", net("MUL", x, gain), net("SUB", net.weights(4), net("MUL", mean, gain)))


def textbook_layer_norm(net, x, keep_dims=True):
    centred = net("SUB", x, net.mean(x, keep_dims=keep_dims))
    return net("DIV", centred, net("SQRT", net("ADD", net.mean(net("POW", centred, 2.0)), 1e-5)))


def rms_norm(net, x, count=4.0):
    squares = net("SUM", net("MUL", x, x), net.ints([3]), keep_dims=True)
    return net("MUL", net("MUL", x, net("RSQRT", net("ADD", net("DIV", squares, count), 1e-6))), net.weights(4))


def gelu(net, x, cubic=0.044715):
    inner = net("MUL", net("ADD", x, net("MUL", net("POW", x, 3.0), cubic)), np.sqrt(2 / np.pi))
    return net("MUL", net("MUL", x, 0.5), net("ADD", net("TANH", inner), 1.0))


def attention(net, x, mask=None, beta=1.0):
    scores = net("DIV", net("BATCH_MATMUL", x, net.input((1, 4, 6, 4)), adj_y=True), 2.0)
    scores = scores if mask is None else net("ADD", scores, net.input(mask))
    weights = net("RESHAPE", net("SOFTMAX", scores, beta=beta), net.ints([4, 4, 6]))
    return net("BATCH_MATMUL", weights, net.input((4, 6, 8)))


def padded(net, x, amounts=((0, 0), (1, 1), (2, 2), (0, 0)), filler=None):
    return net("PAD", x, net.ints(amounts)) if filler is None else net("PADV2", x, net.ints(amounts), filler)


def pooled(net, x):
    return net("MAX_POOL_2D", x, padding=VALID, stride_h=2, stride_w=2, filter_height=3, filter_width=5)


def batch_norm(net, x):
    shifted = net("SUB", net("MUL", net.weights(4), x), net.weights(1, 4))
    return net("DIV", shifted, 3.0, fused_activation_function=3)


def transposed(net, x, *orders):
    for order in orders:
        x = net("TRANSPOSE", x, net.ints(order))
    return x


FUSED = {
    "torch layer norm": (torch_layer_norm, ["native_layer_norm"]),
    "keras layer norm": (keras_layer_norm, ["native_layer_norm"]),
    "textbook layer norm": (textbook_layer_norm, ["native_layer_norm"]),
    "two layer norms": (lambda net, x: torch_layer_norm(net, keras_layer_norm(net, x)), ["native_layer_norm"] * 2),
    "rms norm": (rms_norm, ["rms_norm"]),
    "gelu": (gelu, ["gelu"]),
    "silu": (lambda net, x: net("MUL", net("LOGISTIC", x), x), ["silu"]),
    "attention": (attention, ["attend"]),
    "masked attention": (lambda net, x: attention(net, x, (1, 1, 1, 6)), ["attend"]),
    "padded convolution": (lambda net, x: net.conv(padded(net, x), 2, padding=VALID), ["convolution"]),
    "padded maximum": (lambda net, x: pooled(net, padded(net, x, filler=-np.inf)), ["max_pool2d_with_indices"]),
    "convolution, batch norm": (
        lambda net, x: batch_norm(net, net.conv(padded(net, x), padding=VALID)),
        ["convolution", "hardtanh_"],
    ),
    "depthwise, batch norm": (
        lambda net, x: batch_norm(net, net.conv(x, op="DEPTHWISE_CONV_2D")),
        ["convolution", "hardtanh_"],
    ),
    "dense, bias": (lambda net, x: net("ADD", net("FULLY_CONNECTED", x, net.weights(4, 4)), net.weights(4)), ["addmm"]),
    "transposes": (lambda net, x: net("NEG", transposed(net, x, [0, 2, 3, 1], [1, 0, 2, 3], [1, 3, 0, 2])), ["neg"]),
}
LOOK_ALIKES = {
    "norm over another axis": lambda net, x: keras_layer_norm(net, x, axis=2),
    "a mean that broadcasts along another axis": lambda net, x: textbook_layer_norm(net, x, keep_dims=False),
    "a sum of squares over another count": lambda net, x: rms_norm(net, x, 3.0),
    "another cubic": lambda net, x: gelu(net, x, 0.05),
    "a softmax with a temperature": lambda net, x: attention(net, x, beta=2.0),
    "a mask that widens the batch": lambda net, x: net(
        "SOFTMAX", net("ADD", net("BATCH_MATMUL", x, x), net.input((2, 1, 4, 4))), beta=1.0
    ),
    "padding of ones": lambda net, x: net.conv(padded(net, x, filler=1.0), padding=VALID),
    "padding on one side": lambda net, x: net.conv(padded(net, x, [(0, 0), (2, 0), (0, 1), (0, 0)]), 2, padding=VALID),
    "padding of the batch": lambda net, x: net.conv(padded(net, x, [(1, 0), (1, 1), (1, 1), (0, 0)]), padding=VALID),
    "zeros under a maximum": lambda net, x: pooled(net, padded(net, net("SUB", x, 5.0))),
    "a scale after an activation": lambda net, x: batch_norm(net, net.conv(x, fused_activation_function=1)),
    "a scale along another axis": lambda net, x: net("MUL", net.conv(x), net.weights(4, 1)),
    "a constant less a layer": lambda net, x: net("SUB", net.weights(4), net.conv(x)),
    "transposes that do not cancel": lambda net, x: transposed(net, x, [0, 2, 3, 1], [0, 2, 3, 1]),
}


def built(pattern):
    net = Net()
    return packed(net.graph(pattern(net, net.input((1, 4, 4, 4))))), net.samples()


@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_becomes_its_kernel(name):
    pattern, kernels = FUSED[name]
    content, samples = built(pattern)
    assert kernels_of(run_on_meta(content, samples[0], Precision.FAST), "meta").names == kernels


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(Precision.EXACT, 1e-4), (Precision.FAST, 1e-2), (Precision.FP16, 3e-2)]
)
@pytest.mark.parametrize("name", [*FUSED, *LOOK_ALIKES])
def test_the_answer_is_literts(name, precision, tolerance, device):
    content, samples = built(FUSED[name][0] if name in FUSED else LOOK_ALIKES[name])
    for rows in samples[:1], samples:
        assert_matches_litert(content, rows, device, tolerance=tolerance, precision=precision, steps=4)


def test_a_wholly_masked_row_is_as_in_litert(device):
    content, (sample, *_) = built(FUSED["masked attention"][0])
    masked = {
        name: np.full_like(x, np.finfo(np.float32).min) if x.shape == (1, 1, 1, 6) else x for name, x in sample.items()
    }
    assert_matches_litert(content, [masked], device)


@pytest.mark.parametrize("amounts", [((1, 1), (1, 1)), ((2, 0), (0, 0))])
def test_integer_padding_is_folded_bit_for_bit(amounts, device):
    net = Net()
    x = padded(net, net.input((1, 5, 5, 4), "int8", quantization=affine(0.1, -37)), [(0, 0), *amounts, (0, 0)])
    weights = net.constant(net.weights(4, 3, 3, 4) * 100, "int8", quantization=affine(0.01))
    bias = net.constant([1, 2, 3, 4], "int32", quantization=affine(0.001))
    y = net("CONV_2D", x, weights, bias, stride_h=1, stride_w=1, padding=VALID, quantization=affine(0.7, 5))
    assert_matches_litert(packed(net.graph(y)), net.samples(), device)


def test_a_layer_with_two_readers_is_computed_once():
    content, samples = built(lambda net, x: net("MAXIMUM", y := net.conv(x), net("MUL", y, 0.1)))
    assert kernels_of(run_on_meta(content, samples[0]), "meta").names.count("convolution") == 1


def test_folded_weights_are_shared_among_shapes():
    net = Net()
    engine = Engine(packed(net.graph(batch_norm(net, net.conv(net.input((1, -1, -1, 4), name="x"))))))
    counts = set()
    for size in range(1, 6):
        engine.on_torch(engine.rows([{"x": np.ones((1, size, 3, 4), np.float32)}])[0])
        counts.add(len(engine.loaded.weights.cache))
    assert len(counts) == 1


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_patterns_that_share_their_intermediates_give_literts_answer(seed):
    rng, net = np.random.default_rng(seed), Net()
    x = net.input((1, 4, 4, 4))
    for pattern in rng.choice([torch_layer_norm, keras_layer_norm, rms_norm, gelu, batch_norm, Net.conv], 3):
        x = pattern(net, x)
    also = rng.choice([node.outputs[0] for node in net.nodes[:-1]], 2, replace=False).tolist()
    content, (sample, *_) = packed(net.graph(x, *also)), net.samples()
    engine = Engine(content)
    assert_same(engine.on_torch(engine.rows([sample])[0]), oracle_for(content)(sample), 5e-3)


def test_quantised_layers_pass_real_numbers_to_each_other_in_half_precision():
    net, levels = Net(), affine(0.05, 3)
    x = net.input((1, 8), "int8", name="x", quantization=levels)
    for _ in range(5):
        x = net("ADD", x, x, quantization=levels)
    content, sample = packed(net.graph(x)), {"x": np.int8([[-128, -2, 2, 3, 4, 6, 7, 127]])}
    engine = Engine(content, precision=Precision.FP16)
    assert_same(engine.on_torch(engine.rows([sample])[0]), oracle_for(content)(sample))
    assert kernels_of(run_on_meta(content, sample, Precision.FP16), "meta").names.count("_to_copy") <= 5
