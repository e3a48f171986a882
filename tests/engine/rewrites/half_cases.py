"""Generators of models that are right in float32 and wrong in fp16, for inputs `x` from -1 to 1."""

from dataclasses import replace

import numpy as np

from litesplit.engine.tflite.builder import GraphBuilder, affine
from tests.graphs import packed


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


class Net(GraphBuilder):
    """A builder that works out shapes, and takes a number for a constant."""

    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def shape(self, x):
        return self.tensors[x].shape

    def __call__(self, op, *operands, **options):
        tensors = [x if isinstance(x, int) else self.constant(x) for x in operands]
        shape = np.broadcast_shapes(*map(self.shape, tensors))
        dtype = "bool" if op == "GREATER" else "float32"
        return self.op(op, *tensors, shape=shape, dtype=dtype, **options)

    def reshape(self, x, shape):
        return self.op("RESHAPE", x, self.constant(shape, "int32"), shape=shape)

    def reduce(self, op, x, *axes):
        """With its axes kept, in either way that converters write it."""
        kept = [1 if axis in axes else size for axis, size in enumerate(self.shape(x))]
        if self.rng.random() < 0.5:
            return self.op(op, x, self.constant(axes, "int32"), shape=kept, keep_dims=True)
        dropped = [size for axis, size in enumerate(self.shape(x)) if axis not in axes]
        return self.reshape(self.op(op, x, self.constant(axes, "int32"), shape=dropped), kept)

    def square(self, x):
        return self(*pick(self.rng, ("MUL", x, x), ("SQUARE", x), ("POW", x, 2.0)))

    def dense(self, x, width, gain=1.0, stored="float32"):
        *rows, depth = self.shape(x)
        weights = self.rng.normal(0, gain / depth**0.5, (width, depth))
        if stored == "int8":
            scales = np.abs(weights).max(1) / 127
            weights = self.constant(np.rint(weights / scales[:, None]), stored, quantization=affine(scales))
        elif stored == "float16":
            weights = self.op("DEQUANTIZE", self.constant(weights, stored), dtype="float32")
        else:
            weights = self.constant(weights)
        bias = self.constant(self.rng.normal(0, gain / 10, width))
        return self.op("FULLY_CONNECTED", x, weights, bias, shape=(*rows, width), keep_num_dims=True)

    def rows(self):
        return self.input((1, pick(self.rng, 4, 6, 9), pick(self.rng, 16, 24, 64)), name="x")

    def padded_rows(self):
        """Rows of which the last is all zeros."""
        x = self.rows()
        return self("MUL", x, (np.arange(self.shape(x)[1]) > 0)[None, ::-1, None] * 1.0)

    def over_root(self, x, variance):
        spelling = pick(self.rng, "RSQRT", "SQRT", "POW")
        if spelling == "SQRT":
            return self("DIV", x, self("SQRT", variance))
        return self("MUL", x, self("RSQRT", variance) if spelling == "RSQRT" else self("POW", variance, -0.5))

    def packed(self, y, name="y"):
        self.tensors[y] = replace(self.tensors[y], name=name)
        return packed(self.graph(y))


def rms_norm(net, x, epsilon):
    return net.over_root(x, net("ADD", net.reduce("MEAN", net.square(x), 2), epsilon))


def summed_rms_norm(net, x, epsilon):
    mean = net("DIV", net.reduce("SUM", net.square(x), 2), float(net.shape(x)[2]))
    return net.over_root(x, net("ADD", mean, epsilon))


def layer_norm(net, x, epsilon, axes=(2,)):
    centred = net("SUB", x, net.reduce("MEAN", x, *axes))
    return net.over_root(centred, net("ADD", net.reduce("MEAN", net.square(centred), *axes), epsilon))


def folded_layer_norm(net, x, epsilon):
    """As Keras and litert-torch write it: `x * gain + (bias - mean * gain)`."""
    mean = net.reduce("MEAN", x, 2)
    gain = net("RSQRT", net("ADD", net.reduce("MEAN", net("SQUARED_DIFFERENCE", x, mean), 2), epsilon))
    bias = 0.0
    if net.rng.random() < 0.5:
        gain, bias = net("MUL", gain, net.rng.uniform(0.5, 2, net.shape(x)[2])), net.rng.normal(size=net.shape(x)[2])
    return net("ADD", net("MUL", x, gain), net("SUB", bias, net("MUL", mean, gain)))


def one_pass_layer_norm(net, x, epsilon):
    """As Flax writes it."""
    mean = net.reduce("MEAN", x, 2)
    variance = net("MAXIMUM", net("SUB", net.reduce("MEAN", net.square(x), 2), net.square(mean)), 0.0)
    return net.over_root(net("SUB", x, mean), net("ADD", variance, epsilon))


def group_norm(net, x, epsilon):
    _, rows, depth = net.shape(x)
    return net.reshape(layer_norm(net, net.reshape(x, (1, rows, 4, depth // 4)), epsilon, (1, 3)), net.shape(x))


def l2_norm(net, x, epsilon):
    squares = net.reduce("SUM", net.square(x if net.rng.random() < 0.5 else net("ABS", x)), 2)
    if net.rng.random() < 0.5:
        return net("DIV", x, net("MAXIMUM", net("SQRT", squares), epsilon))
    return net.over_root(x, net("MAXIMUM", squares, epsilon))


NORMS = rms_norm, summed_rms_norm, layer_norm, folded_layer_norm, one_pass_layer_norm, group_norm, l2_norm


def overflowing_norm(rng, norm=None):
    net = Net(rng)
    x = net.dense(net.rows(), 32, gain=pick(rng, 600, 3000), stored=pick(rng, "float32", "float16", "int8"))
    return net.packed((norm or pick(rng, *NORMS))(net, x, pick(rng, 1e-3, 1e-5, 1e-6, 1e-12)))


def overflowing_folded_norm(rng):
    return overflowing_norm(rng, folded_layer_norm)


def norm_of_zeros(rng):
    net = Net(rng)
    norm = pick(rng, rms_norm, summed_rms_norm, layer_norm, folded_layer_norm, one_pass_layer_norm)
    return net.packed(norm(net, net.padded_rows(), 1e-12))


def residual_stream(rng):
    """Blocks that each add far more than fp16 holds."""
    net, norm = Net(rng), pick(rng, rms_norm, layer_norm, folded_layer_norm)
    stored = pick(rng, "float32", "float32", "int8")
    stream = net.dense(net.rows(), 32, gain=pick(rng, 1e3, 3e5) if stored == "float32" else 1e3)
    for _ in range(rng.integers(1, 4)):
        inner = net.dense(norm(net, stream, 1e-6), 48, gain=300, stored=stored)
        if rng.random() < 0.5:
            inner = net("MUL", net("RELU", inner), net.dense(norm(net, stream, 1e-6), 48, gain=300))
        stream = net("ADD", stream, net.dense(inner, 32, gain=300, stored=stored))
    return net.packed(net.dense(norm(net, stream, 1e-6), 8))


def large_sum(rng):
    net = Net(rng)
    x = net("ADD", net.dense(net.input((1, 400, 16), name="x"), 16, gain=2000), 300.0)
    total = net.reduce("SUM", net("RELU", x), 1)
    ending = pick(rng, "constant", "largest", "layer")
    if ending == "largest":
        return net.packed(net("DIV", total, net.reduce("REDUCE_MAX", total, 2)))
    return net.packed(net("MUL", total, 1e-5) if ending == "constant" else net("TANH", net.dense(total, 8, gain=3e-6)))


def large_scores(rng):
    """Attention whose products overflow before they are scaled down."""
    net = Net(rng)
    x = net.rows()
    queries, keys = (net.dense(x, 32, gain=400) for _ in range(2))
    scores = net.op("BATCH_MATMUL", queries, keys, shape=(1, net.shape(x)[1], net.shape(x)[1]), adj_y=True)
    return net.packed(net("SOFTMAX", net("MUL", scores, 5e-6), beta=1.0))


def extreme_constant(rng):
    net = Net(rng)
    x = net.rows()
    if rng.random() < 0.5:
        return net.packed(net("TANH", net("MUL", net("SUB", net("MUL", x, 2e5), 3e4), 1e-5)))
    tiny = net("MUL", net.dense(x, 16, gain=100), 1e-10)
    return net.packed(
        net.op("FULLY_CONNECTED", tiny, net.constant(rng.normal(0, 1e7, (16, 16))), -1, keep_num_dims=True)
    )


def multiplied_mask(rng):
    net = Net(rng)
    x = net.input((1, 6, 64), name="x")
    hidden = net("SIGN", net("RELU", net("NEG", x)))
    huge = pick(rng, -1e9, float(np.finfo(np.float32).min))
    return net.packed(net("SOFTMAX", net("ADD", net.dense(x, 64), net("MUL", hidden, huge)), beta=1.0))


def wholly_masked_row(rng):
    """Causal attention after padding on the left, whose first row sees nothing."""
    net, length = Net(rng), pick(rng, 8, 12)
    x = net.input((1, length, length), name="x")
    seen = net.constant(np.tri(length, k=-1)[None], "bool")
    masked = net.op("SELECT_V2", seen, x, net.constant(np.finfo(np.float32).min), shape=net.shape(x), dtype="float32")
    return net.packed(net("SOFTMAX", masked, beta=1.0))


def sliding_window(rng):
    net, length = Net(rng), pick(rng, 12, 16)
    mask = np.where(np.tri(length) - np.tri(length, k=-pick(rng, 3, 6)), 0, np.finfo(np.float32).min)[None]
    return net.packed(net("SOFTMAX", net("ADD", net.input((1, length, length), name="x"), mask), beta=1.0))


def two_half_masks(rng):
    """A model that was exported with the least value of fp16 as its mask."""
    net, length = Net(rng), pick(rng, 8, 12)
    x = net.input((1, length, length), name="x")
    least = net.op("DEQUANTIZE", net.constant(-65504, "float16"), dtype="float32")
    padding = net("MUL", net("SIGN", net("RELU", net("MUL", net("ADD", x, 2.0), (np.arange(length) < 4) * 1.0))), least)
    window = np.where((np.arange(length) < 4)[None, None], -65504.0, 0)
    return net.packed(net("SOFTMAX", net("ADD", net("ADD", x, padding), window), beta=1.0))


def logarithm_of_silence(rng):
    net = Net(rng)
    power = net("MUL", net("FLOOR", net("MUL", net("ABS", net.padded_rows()), 100.0)), 0.1)
    return net.packed(net("LOG", net(pick(rng, "ADD", "MAXIMUM"), power, pick(rng, 1e-10, 1e-12))))


def mean_of_nothing(rng):
    net = Net(rng)
    x = net.padded_rows()
    count = net(pick(rng, "ADD", "MAXIMUM"), net.reduce("SUM", net("ABS", x), 2), pick(rng, 1e-9, 1e-12))
    return net.packed(net("DIV", x, count) if rng.random() < 0.5 else net("MUL", x, net("RSQRT", count)))


def offset_logits(rng):
    """A last layer with a few huge channels, behind a norm that overflows."""
    net, depth = Net(rng), 512
    hidden = rms_norm(net, net.dense(net.input((1, 32, 16), name="x"), depth, gain=1000), 1e-6)
    offsets, weights = np.zeros(depth), rng.normal(0, 0.06, (2000, depth))
    offsets[large := rng.choice(8, 2, replace=False)] = 150
    weights[:, large] = -0.375
    hidden = net("ADD", net("MUL", hidden, (offsets == 0) * 1.0), offsets)
    stored = net.constant(np.rint(weights * 256), "int8", quantization=affine(np.full(len(weights), 1 / 256)))
    logits = net.op("FULLY_CONNECTED", hidden, stored, -1, shape=(1, 32, len(weights)), keep_num_dims=True)
    return net.packed(logits, "logits")


def selected_float16(rng):
    """Wrong in float32, where no shader reads such a constant."""
    net = Net(rng)
    x = net.rows()
    stored = net.constant(rng.normal(size=pick(rng, (), net.shape(x))), "float16")
    choices = [x, net.op("DEQUANTIZE", stored, dtype="float32")][:: pick(rng, 1, -1)]
    return net.packed(net.op("SELECT_V2", net("GREATER", x, 0.1), *choices, dtype="float32"))


# For each rewrite, the generators of models that need it.
NEEDING = {
    "scale_rows_of_norm": [overflowing_norm, norm_of_zeros],
    "centre_before_scaling": [overflowing_folded_norm],
    "scale_into_range": [residual_stream, large_sum, large_scores, extreme_constant],
    "clamp_mask_constant": [multiplied_mask, two_half_masks],
    "floor_masked_scores": [wholly_masked_row, sliding_window],
    "floor_logarithm": [logarithm_of_silence],
    "floor_divisor": [mean_of_nothing],
    "add_large_channels_last": [offset_logits],
    "widen_float16_operands": [selected_float16],
}
