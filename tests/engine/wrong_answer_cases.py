"""For each fault of the accelerator: a graph that has it, its nearest neighbour that does not, and the remedy.

A case gives those three as functions that finish one draft, and so share their inputs and weights.
"""

from dataclasses import replace

import numpy as np

from litesplit.engine.tflite.builder import GraphBuilder, affine
from litesplit.engine.tflite.graph import ABSENT, SparseLevel, Sparsity

CASES = {}
AROUND = [[0, 0], [1, 1], [1, 1], [0, 0]]


def case(slug):
    return lambda build: CASES.setdefault(f"{slug}-{build.__name__}", build)


def random(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape)


class Net(GraphBuilder):
    def shape(self, x):
        return self.tensors[x].shape

    def weights(self, *shape):
        return self.constant(random(*shape))

    def narrow(self, *shape):
        return self.constant(random(*shape) * 100, "int8", quantization=affine(0.01))

    def ints(self, values):
        return self.constant(values, "int32")

    def reshape(self, x, *shape):
        return self.op("RESHAPE", x, self.ints(shape), shape=shape)

    def transpose(self, x, *order):
        return self.op("TRANSPOSE", x, self.ints(order), shape=[self.shape(x)[axis] for axis in order])

    def slice(self, x, starts, sizes):
        return self.op("SLICE", x, self.ints(starts), self.ints(sizes), shape=sizes)

    def binary(self, op, a, b, **options):
        return self.op(op, a, b, shape=np.broadcast_shapes(self.shape(a), self.shape(b)), **options)

    def times_one(self, x):
        return self.op("MUL", x, self.constant(1))

    def pad(self, x, amounts, fill=None):
        shape = [length + sum(pair) for length, pair in zip(self.shape(x), amounts, strict=True)]
        fills = [] if fill is None else [self.constant(fill)]
        return self.op("PADV2" if fills else "PAD", x, self.ints(amounts), *fills, shape=shape)

    def pool(self, op, x, size=2, stride=1):
        batch, *sides, channels = self.shape(x)
        shape = batch, *((side - size) // stride + 1 for side in sides), channels
        options = {"stride_h": stride, "stride_w": stride, "filter_height": size, "filter_width": size}
        return self.op(op, x, shape=shape, padding=1, **options)

    def conv(self, x, weights=None, stride=1, op="CONV_2D", **options):
        batch, height, width, channels = self.shape(x)
        weights = self.weights(4, 3, 3, channels) if weights is None else weights
        filters = self.shape(weights)[0 if op == "CONV_2D" else 3]
        shape, bias = (batch, height // stride, width // stride, filters), self.constant(np.zeros(filters))
        return self.op(op, x, weights, bias, shape=shape, stride_h=stride, stride_w=stride, **options)

    def upsample(self, side, result, padding=0, **options):
        shape = 1, result, result, 4
        inputs = self.ints(shape), self.weights(4, 3, 3, 4), self.input((1, side, side, 4))
        options |= {"padding": padding, "stride_h": 2, "stride_w": 2}
        return self.op("TRANSPOSE_CONV", *inputs, shape=shape, dtype="float32", **options)

    def dense(self, x, weights, bias=ABSENT, keep=False):
        (units, depth), size = self.shape(weights), self.tensors[x].size
        shape = (*self.shape(x)[:-1], units) if keep else (size // depth, units)
        return self.op("FULLY_CONNECTED", x, weights, bias, shape=shape, keep_num_dims=keep)

    def reduce(self, op, x):
        return self.op(op, x, self.ints([-1]), shape=(*self.shape(x)[:-1], 1), keep_dims=True)

    def arg_max(self, x, axis):
        shape = np.delete(self.shape(x), axis).tolist()
        return self.op("ARG_MAX", x, self.ints(axis), shape=shape, dtype="int32", output_type=2)

    def top_2(self, x):
        outputs = [self.tensor((self.shape(x)[0], 2), dtype) for dtype in ("float32", "int32")]
        self.node("TOPK_V2", [x, self.ints(2)], outputs)
        return outputs

    def one_hot(self, x):
        values = self.ints(4), self.constant(1), self.constant(0)
        return self.op("ONE_HOT", x, *values, shape=(*self.shape(x), 4), dtype="float32", axis=-1)


@case("constant_of_higher_rank")
def layer_scale(n):
    def remedied():
        return n.reshape(n.op("MUL", n.reshape(n.input((5, 6)), 1, 1, 5, 6), n.weights(1, 1, 6)), 1, 5, 6)

    return *(lambda s=s: n.binary("MUL", n.input(s), n.weights(1, 1, 6)) for s in [(5, 6), (1, 5, 6)]), remedied


@case("constant_of_higher_rank")
def booleans(n):
    def masked(x):
        return n.binary("LOGICAL_AND", x, n.constant(random(1, 4, 1, 3) > 0, "bool"))

    return (
        lambda: masked(n.input((4, 5, 3), "bool")),
        lambda: masked(n.input((1, 4, 5, 3), "bool")),
        lambda: masked(n.reshape(n.input((4, 5, 3), "bool"), 1, 4, 5, 3)),
    )


@case("constant_along_first_axis")
def equal_shapes(n):
    def remedied():
        rows = n.constant(random(5, 6)[None, None])
        return n.reshape(n.op("ADD", n.reshape(n.input((5, 6)), 1, 1, 5, 6), rows), 5, 6)

    return *(lambda s=s: n.op("ADD", n.input((5, 6)), n.weights(*s)) for s in [(5, 6), (1, 6)]), remedied


@case("constant_along_first_axis")
def wider_batch(n):
    def shifted(x):
        return n.binary("ADD", x, n.weights(2, 3, 2, 4))

    return (
        lambda: shifted(n.input((1, 3, 2, 4))),
        lambda: shifted(n.input((2, 3, 2, 4))),
        lambda: shifted(n.op("TILE", n.input((1, 3, 2, 4)), n.ints([2, 1, 1, 1]), shape=(2, 3, 2, 4))),
    )


@case("integer_constant_of_lower_rank")
def offsets(n):
    return [lambda c=c: n.op("ADD", n.input((3, 4), "int32"), n.ints(c)) for c in ([1, 5, 9, 2], 5, [[1, 5, 9, 2]])]


@case("integer_constant_first")
def subtracted(n):
    x, limits = n.input((1, 4), "int32"), n.ints([[9, 7, 8, 6]])
    return (
        lambda: n.op("SUB", limits, x),
        lambda: n.op("SUB", x, limits),
        lambda: n.op("SUB", n.op("ADD", n.op("MUL", x, n.ints(0)), limits), x),
    )


@case("mask_of_lower_rank")
def columns(n):
    def select(mask):
        return n.op("SELECT_V2", mask, n.input((3, 8)), n.constant(9), shape=(3, 8), dtype="float32")

    return (
        lambda: select(n.input((8,), "bool")),
        lambda: select(n.input((3, 8), "bool")),
        lambda: select(n.reshape(n.input((8,), "bool"), 1, 8)),
    )


@case("float16_constant_operand")
def packed(n):
    x, values = n.input((1, 4)), random(1, 4).astype(np.float16)

    def half():
        return n.op("DEQUANTIZE", n.constant(values, "float16"), dtype="float32", version=3)

    return (
        lambda: n.op("PACK", x, half(), shape=(1, 2, 4), axis=1, values_count=2),
        lambda: n.op("CONCATENATION", x, half(), shape=(1, 8), axis=1),
        lambda: n.op("PACK", x, n.constant(values), shape=(1, 2, 4), axis=1, values_count=2),
    )


@case("integer_activation")
def rectified(n):
    a, b = n.input((1, 8), "int32"), n.input((1, 8), "int32")
    return (
        lambda: n.op("SUB", a, b, fused_activation_function=1),
        lambda: n.op("SUB", a, b),
        lambda: n.op("MAXIMUM", n.op("SUB", a, b), n.ints(0)),
    )


@case("quantized_operands_of_two_ranks")
def row_and_matrix(n):
    def fed(*shape):
        return n.op("QUANTIZE", n.input(shape), dtype="int8", quantization=affine(1 / 64))

    return (
        *(lambda s=s: n.binary("ADD", fed(*s), fed(2, 8)) for s in [(8,), (1, 8)]),
        lambda: n.binary("ADD", n.reshape(fed(8), 1, 8), fed(2, 8)),
    )


@case("power_of_negative_base")
def fourth(n):
    x = n.input((1, 8))
    return *(lambda p=p: n.op("POW", x, n.constant(p)) for p in (4, 3)), lambda: n.op("MUL", *[n.op("MUL", x, x)] * 2)


@case("sparse_float16_weights")
def diagonal(n):
    x, values = n.input((1, 4, 4, 4)), random(4).astype(np.float16)
    rows = SparseLevel(4, np.arange(5, dtype=np.int32), np.arange(4, dtype=np.int32))
    sparsity = Sparsity((0, 1, 2, 3), (), (SparseLevel(4), SparseLevel(1), SparseLevel(1), rows))

    def unpacked(dtype):
        stored = n.tensors[n.constant(values, dtype)]
        return n.op("DENSIFY", n.add(replace(stored, name="sparse", shape=(4, 1, 1, 4), sparsity=sparsity)))

    return (
        lambda: n.conv(x, n.op("DEQUANTIZE", unpacked("float16"), dtype="float32", version=3)),
        lambda: n.conv(x, unpacked("float32")),
        lambda: n.conv(x, n.constant(np.diag(values).reshape(4, 1, 1, 4))),
    )


@case("dense_layer_flattens")
def image(n):
    x = n.input((1, 2, 2, 4))
    return (
        lambda: n.dense(x, n.weights(3, 16)),
        lambda: n.dense(x, n.weights(3, 4)),
        lambda: n.dense(n.reshape(x, 1, 16), n.weights(3, 16)),
    )


@case("quantized_dense_layer_merges_rows")
def sequence(n):
    x = n.input((1, 5, 16))
    return (
        lambda: n.dense(x, n.narrow(3, 16)),
        lambda: n.dense(x, n.weights(3, 16)),
        lambda: n.reshape(n.dense(x, n.narrow(3, 16), keep=True), 5, 3),
    )


@case("bias_with_runtime_weights")
def dropped(n):
    x, weights = n.input((2, 8)), n.input((3, 8))
    return (
        lambda: n.dense(x, weights, n.weights(3)),
        lambda: n.dense(x, n.weights(3, 8), n.weights(3)),
        lambda: n.op("ADD", n.dense(x, weights), n.weights(3)),
    )


@case("groups_with_runtime_weights")
def two_groups(n):
    x, weights = n.input((1, 4, 4, 8)), n.input((8, 1, 1, 4))

    def remedied():
        parts = [
            n.conv(n.slice(x, [0, 0, 0, at], [1, 4, 4, 4]), n.slice(weights, [at, 0, 0, 0], [4, 1, 1, 4]))
            for at in (0, 4)
        ]
        return n.op("CONCATENATION", *parts, shape=(1, 4, 4, 8), axis=3)

    return lambda: n.conv(x, weights), lambda: n.conv(x, n.weights(8, 1, 1, 4)), remedied


@case("table_with_one_scale")
def embedding(n):
    def looked_up(scales):
        table = n.constant(random(5, 8) * 100, "int8", quantization=affine(scales))
        return n.op("EMBEDDING_LOOKUP", n.input((6,), "int32"), table, shape=(6, 8), dtype="float32")

    return tuple(lambda s=s: looked_up(s) for s in (0.01, np.linspace(0.01, 0.02, 5), [0.01] * 5))


@case("quantized_pointwise_convolution")
def shortcut(n):
    x = n.input((1, 6, 6, 8))
    return (
        lambda: n.conv(x, n.narrow(8, 1, 1, 8), stride=2),
        lambda: n.conv(x, n.narrow(8, 3, 3, 8), stride=2),
        lambda: n.conv(n.pool("MAX_POOL_2D", x, size=1, stride=2), n.narrow(8, 1, 1, 8)),
    )


@case("pointwise_depth_multiplier")
def doubled(n):
    x, spread = n.input((1, 4, 4, 4)), np.repeat(np.eye(4), 2, axis=0) * random(1, 1, 1, 8).reshape(8, 1)
    return (
        *(lambda k=k: n.conv(x, n.weights(1, k, k, 8), op="DEPTHWISE_CONV_2D", depth_multiplier=2) for k in (1, 2)),
        lambda: n.conv(x, n.constant(spread.reshape(8, 1, 1, 4))),
    )


@case("transposed_convolution_activation")
def relu(n):
    return (
        lambda: n.upsample(4, 8, fused_activation_function=1),
        lambda: n.upsample(4, 8),
        lambda: n.op("RELU", n.upsample(4, 8)),
    )


@case("transposed_convolution_padding")
def odd_side(n):
    return (
        lambda: n.upsample(5, 10),
        lambda: n.upsample(4, 8),
        lambda: n.slice(n.upsample(5, 11, padding=1), [0] * 4, [1, 10, 10, 4]),
    )


@case("pad_of_rank_3")
def rows(n):
    return (
        *(lambda first=first: n.pad(n.input((first, 3, 4)), AROUND[:3]) for first in (2, 1)),
        lambda: n.reshape(n.pad(n.reshape(n.input((2, 3, 4)), 1, 2, 3, 4), [[0, 0], *AROUND[:3]]), 2, 5, 6),
    )


@case("pad_of_batch")
def from_one(n):
    return (
        *(lambda first=first: n.pad(n.input((first, 3, 3, 4)), [[1, 1], *[[0, 0]] * 3]) for first in (1, 2)),
        lambda: n.transpose(
            n.pad(n.transpose(n.input((1, 3, 3, 4)), 1, 0, 2, 3), [[0, 0], [1, 1], [0, 0], [0, 0]]), 1, 0, 2, 3
        ),
    )


@case("softmax_of_rank_1")
def vector(n):
    return (
        *(lambda s=s: n.op("SOFTMAX", n.input(s), beta=1.0) for s in [(8,), (1, 8)]),
        lambda: n.reshape(n.op("SOFTMAX", n.reshape(n.input((8,)), 1, 8), beta=1.0), 8),
    )


@case("softmax_starts_masked")
def sliding_window(n):
    def attention(hidden, fill=-np.inf):
        mask = n.constant(np.where(np.arange(8) < hidden, fill, 0).reshape(1, 1, 8))
        return n.op("SOFTMAX", n.op("ADD", n.input((1, 3, 8)), mask), beta=1.0)

    return lambda: attention(4), lambda: attention(3), lambda: attention(4, -1e4)


@case("cumsum_axis")
def first(n):
    x = n.input((3, 5))
    return (
        *(lambda axis=axis: n.op("CUMSUM", x, n.ints(axis)) for axis in (0, 1)),
        lambda: n.reshape(n.op("CUMSUM", n.reshape(x, 1, 1, 3, 5), n.ints(2)), 3, 5),
    )


@case("cumsum_options")
def backwards(n):
    x = n.input((3, 5))
    return (
        *(lambda reverse=reverse: n.op("CUMSUM", x, n.ints(1), reverse=reverse) for reverse in (True, False)),
        lambda: n.binary("SUB", n.reduce("SUM", x), n.op("SUB", n.op("CUMSUM", x, n.ints(1)), x)),
    )


@case("reverse_of_last_axis")
def five(n):
    return (
        *(lambda last=last: n.op("REVERSE_V2", n.input((3, last)), n.ints([1])) for last in (5, 8)),
        lambda: n.reshape(n.op("REVERSE_V2", n.reshape(n.input((3, 5)), 3, 5, 1), n.ints([1])), 3, 5),
    )


@case("arg_max_of_last_axis")
def two_classes(n):
    return (
        *(lambda last=last: n.arg_max(n.input((40, last)), 1) for last in (2, 4)),
        lambda: n.reshape(n.arg_max(n.reshape(n.input((40, 2)), 40, 2, 1), 1), 40),
    )


@case("top_k_of_last_axis")
def six(n):
    def remedied():
        padded = n.pad(n.reshape(n.input((8, 6)), 1, 8, 6), [[0, 0], [0, 0], [0, 2]], fill=-1e30)
        return n.top_2(n.reshape(padded, 8, 8))

    return *(lambda last=last: n.top_2(n.input((8, last))) for last in (6, 8)), remedied


@case("one_hot_of_rank_3")
def grid(n):
    return (
        *(lambda middle=middle: n.one_hot(n.input((2, middle, 4), "int32")) for middle in (3, 1)),
        lambda: n.reshape(n.one_hot(n.reshape(n.input((2, 3, 4), "int32"), 24)), 2, 3, 4, 4),
    )


@case("gather_with_batch")
def one_from_each_row(n):
    x, picks = n.input((3, 4, 2)), np.array([2, 0, 3])
    return (
        lambda: n.op("GATHER", x, n.ints(picks), shape=(3, 2), axis=1, batch_dims=1),
        lambda: n.op("GATHER", x, n.ints(picks), shape=(3, 3, 2), axis=1),
        lambda: n.op("GATHER", n.reshape(x, 12, 2), n.ints(picks + 4 * np.arange(3)), shape=(3, 2)),
    )


@case("concatenation_of_one")
def alone(n):
    x = n.input((1, 4))
    return *(lambda f=f: n.op("CONCATENATION", f(x), axis=1) for f in (int, n.times_one)), lambda: n.reshape(x, 1, 4)


@case("pad_before_pool")
def mean(n):
    x = n.input((1, 4, 4, 4))
    return (
        lambda: n.pool("AVERAGE_POOL_2D", n.pad(x, AROUND)),
        lambda: n.pool("AVERAGE_POOL_2D", n.pad(x, [*AROUND[:3], [0, 1]])),
        lambda: n.pool("AVERAGE_POOL_2D", n.times_one(n.pad(x, AROUND))),
    )


@case("pad_before_pool")
def maximum(n):
    x = n.input((1, 4, 4, 4))
    return (
        lambda: n.pool("MAX_POOL_2D", n.pad(x, AROUND)),
        lambda: n.pool("MAX_POOL_2D", n.pad(n.op("RELU", x), AROUND)),
        lambda: n.pool("MAX_POOL_2D", n.times_one(n.pad(x, AROUND))),
    )


@case("pad_fill_dropped")
def before_convolution(n):
    x = n.input((1, 4, 4, 4))
    return (
        *(lambda fill=fill: n.conv(n.pad(x, AROUND, fill)) for fill in (1, 0)),
        lambda: n.conv(n.times_one(n.pad(x, AROUND, 1))),
    )


@case("pad_before_broadcast")
def added_to_each_pixel(n):
    padded = n.pad(n.input((1, 3, 4, 8)), [[0, 0], [0, 0], [0, 0], [0, 4]])
    return (
        *(lambda s=s: n.binary("ADD", padded, n.input(s)) for s in [(1, 1, 1, 12), (1, 3, 4, 12)]),
        lambda: n.binary("ADD", n.times_one(padded), n.input((1, 1, 1, 12))),
    )


@case("output_added_then_reduced")
def residual(n):
    a, b = n.input((1, 4, 4, 4)), n.input((1, 4, 4, 4))
    return (
        *(lambda op=op: [y := n.op(op, a, b), n.reduce("SUM", y)] for op in ("ADD", "SUB")),
        lambda: [y := n.op("ADD", a, b), n.reduce("SUM", n.times_one(y))],
    )


def _given_out(n, inner, after, other):
    return (
        lambda: [inner, after(inner)],
        lambda: [inner, other(inner)],
        lambda: [n.times_one(inner), after(inner)],
    )


@case("output_merged_away")
def layer_then_scale(n):
    inner = n.conv(n.input((1, 4, 4, 4)))
    return _given_out(n, inner, lambda x: n.op("MUL", x, n.weights(4)), lambda x: n.op("SUB", x, n.weights(4)))


@case("output_merged_away")
def scale_then_layer(n):
    return _given_out(n, n.op("MUL", n.input((1, 4, 4, 4)), n.weights(4)), n.conv, lambda x: n.pool("MAX_POOL_2D", x))


@case("output_merged_away")
def pad_then_layer(n):
    return _given_out(n, n.pad(n.input((1, 4, 4, 4)), AROUND), n.conv, lambda x: n.op("TANH", x))


@case("output_merged_away")
def resized_to_its_own_size(n):
    def resized(x, side=4):
        return n.op("RESIZE_BILINEAR", x, n.ints([side, side]), shape=(1, side, side, 4))

    return _given_out(n, n.op("TANH", n.input((1, 4, 4, 4))), resized, lambda x: resized(x, 5))


@case("output_merged_away")
def mish(n):
    x = n.input((1, 4, 4, 4))
    gate = n.op("TANH", n.op("LOG", n.op("ADD", n.op("EXP", x), n.constant(1))))
    return _given_out(n, gate, lambda gate: n.op("MUL", x, gate), lambda gate: n.op("ADD", x, gate))


@case("output_merged_away")
def normalization(n):
    x = n.input((1, 2, 3, 8))

    def normalized(mean, root="RSQRT"):
        centred = n.binary("SUB", x, mean)
        variance = n.reduce("MEAN", n.op("MUL", centred, centred))
        return n.binary("MUL", centred, n.op(root, n.op("ADD", variance, n.constant(1e-5))))

    return _given_out(n, n.reduce("MEAN", x), normalized, lambda mean: normalized(mean, "SQRT"))
