"""Small models for our own kernels. Each says how many launches it takes, and how many nodes those compute."""

from dataclasses import dataclass, field, replace

import numpy as np

from litesplit.engine.options import Precision
from litesplit.engine.tflite.builder import affine
from litesplit.engine.tflite.graph import Blocks
from tests.engine.cases import CASES
from tests.engine.cases.detection import CODES, FLOATS, post_process
from tests.engine.cases.layers import CONVENTIONS, SAME, VALID, pool, sliding
from tests.engine.cases.quantized import BYTE_KINDS, layer
from tests.engine.harness import case, const, f32, fed, i8, i32, i64, u8
from tests.engine.test_fusion import Net
from tests.graphs import packed

INT8, UINT8 = BYTE_KINDS
BYTES = "int8", "uint8"
HALVES = np.arange(-130.5, 131, dtype=np.float32)
AFTER_RELU = (i8, -128, 1), (u8, 0, 1)


@dataclass(frozen=True, eq=False)
class KernelCase:
    name: str
    content: bytes
    samples: list = field(repr=False)
    launches: int = 1
    fused_nodes: int = 1
    precision: Precision = Precision.EXACT
    # Dynamic-range kernels round their inputs, so LiteRT is asked about a float model with the same weights.
    float_twin: bytes | None = None

    def __str__(self):
        return self.name


def of_one_node(row):
    return KernelCase(str(row), row.content, [row.sample(seed) for seed in range(3)])


WITH_KERNELS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "SUB", "MUL", "DIV"),
    *("SQUARED_DIFFERENCE", "PRELU", "QUANTIZE", "DEQUANTIZE", "MEAN", "SUM", "SOFTMAX", "MAX_POOL_2D"),
    *("AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RELU", "RELU6", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "TANH", "RSQRT"),
}


def has_kernel(row):
    """Of the operators' own table: those on 8-bit codes with one scale for each tensor that is not a constant."""
    computed = [spec for spec in (*row.inputs, *row.outputs) if spec and not spec.constant]
    types = {spec.dtype for spec in computed} - ({"float32"} if "QUANTIZE" in row.op else set())
    affines = [spec.fields.get("quantization") for spec in computed if spec.dtype in BYTES]
    is_plain = types and types <= {*BYTES} and all(each and len(each.scale) == 1 for each in affines)
    return row.op in WITH_KERNELS and is_plain and not (row.refused or row.fault or row.host)


def with_multiplier(op, kind, real, spread, **options):
    """The sums of one channel lie around each of 0, 1/real and -1/real, where `spread` lets them."""
    make, zero, _ = kind
    shape = (1, 2, 2, 6) if op == "DEPTHWISE_CONV_2D" else (6, 2, 2, 6) if op == "CONV_2D" else (6, 6)
    weights = make(*shape).between(zero - spread, zero + spread).q(1, zero) if make is u8 else None
    biases = np.clip(np.array([0, 1, -1, 40, -40, 0.5]) / real, -(2**31) + 2**24, 2**31 - 2**24).astype(int)
    x = make(1, 5, 7, 6).between(zero - spread, zero + spread).q(1, zero)
    filters = (weights or i8(*shape).between(-spread, spread).q(1)).const
    return case(op, x, filters, const(biases).q(1), out=make().q(1 / real, zero), **options)


def matmul(make, left, right, **options):
    return case("BATCH_MATMUL", make(*left).q(0.1, 3), right.q(0.02, 9), out=make().q(2.9, 11), **options)


ONE_NODE = [
    *filter(has_kernel, CASES),
    # Sizes that pass one tile of every candidate, and end within the next.
    *(
        layer("CONV_2D", kind, x, weights, result=1.3, **how)
        for kind in BYTE_KINDS
        for x, weights, how in (
            ((1, 13, 11, 67), (131, 1, 1, 67), sliding()),
            ((2, 9, 9, 19), (35, 3, 3, 19), sliding(fused_activation_function=1)),
            ((1, 11, 14, 3), (8, 5, 3, 3), sliding((3, 2), (1, 2))),
            ((1, 9, 8, 16), (16, 1, 1, 16), sliding(2)),
            ((1, 6, 7, 51), (57, 2, 3, 17), sliding(1, (2, 1))),
            ((1, 2, 3, 4), (4, 7, 7, 1), sliding()),
        )
    ),
    *(
        layer("DEPTHWISE_CONV_2D", kind, x, weights, 3, 0.2, depth_multiplier=weights[3] // x[3], **how)
        for kind in BYTE_KINDS
        for x, weights, how in (
            ((2, 9, 7, 67), (1, 3, 3, 67), sliding(fused_activation_function=3)),
            ((1, 12, 13, 5), (1, 5, 4, 15), sliding((1, 3), (2, 1), VALID)),
        )
    ),
    *(
        layer("TRANSPOSE_CONV", kind, x, weights, size=size, **sliding(stride, padding=padding))
        for kind in BYTE_KINDS
        for x, weights, size, stride, padding in (
            ((2, 5, 7, 19), (18, 4, 4, 19), [2, 10, 14, 18], 2, SAME),
            ((1, 4, 3, 5), (3, 5, 2, 5), [1, 11, 9, 3], 3, SAME),
            ((1, 4, 3, 5), (3, 1, 3, 5), [1, 8, 5, 3], (2, 1), VALID),
        )
    ),
    # Words of four channels: strips that overlap at the bottom, an even number of taps, one tap, and the most.
    *(
        layer("DEPTHWISE_CONV_2D", kind, x, (1, *window, x[3]), 3, 0.2, depth_multiplier=1, **how)
        for kind in AFTER_RELU
        for x, window, how in (
            ((2, 19, 7, 24), (3, 3), sliding(fused_activation_function=3)),
            ((1, 22, 13, 8), (3, 3), sliding(2)),
            ((1, 11, 9, 36), (2, 3), sliding((1, 2), (3, 1))),
            ((1, 7, 8, 4), (5, 5), sliding(padding=VALID)),
            ((1, 3, 2, 132), (1, 1), sliding()),
        )
    ),
    # Several pixels in a row of the product, a window's rows as runs of bytes, and steps that stay within a tap.
    *(
        layer("CONV_2D", kind, x, weights, result=1.3, **how)
        for kind in AFTER_RELU
        for x, weights, how in (
            ((1, 10, 32, 3), (8, 3, 3, 3), sliding(2, fused_activation_function=1)),
            ((2, 7, 12, 3), (5, 3, 5, 3), sliding()),
            ((1, 9, 16, 1), (8, 4, 3, 1), sliding(1, (1, 2))),
            ((1, 9, 24, 8), (16, 1, 1, 8), sliding(fused_activation_function=3)),
            ((1, 3, 32, 24), (1, 1, 1, 24), sliding()),
            ((1, 12, 13, 128), (144, 3, 3, 128), sliding(fused_activation_function=1)),
        )
    ),
    *(
        case(
            "CONV_2D",
            u8(1, 5, 6, 7).q(0.1, 200),
            u8(9, 3, 3, 7).q(0.01, zero).const,
            i32(9).q(0.001).const,
            out=u8().q(9, 128),
            **sliding(),
        )
        for zero in (0, 255)
    ),
    *(
        case(
            op,
            make(*shape).between(low, low + spread).q(0.1),
            const(axis),
            out=out(),
            output_type=2 if out is i32 else 4,
        )
        for op in ("ARG_MAX", "ARG_MIN")
        for make, low, spread, shape, axis, out in (
            (i8, -128, 3, (2, 700, 17), 1, i32),
            (u8, 0, 255, (5, 1001), 1, i64),
        )
    ),
    # Ties, and the floats on both sides of each.
    case("QUANTIZE", fed(np.nextafter(HALVES, HALVES * np.float32([[0], [1], [2]])), "float32"), out=i8().q(1)),
    case("CONCATENATION", *(i8(1, 9, 7, n).q(0.1) for n in (48, 16)), axis=3),
    case("PACK", *[u8(3, 17).q(0.1)] * 2, axis=2, values_count=2),
    case("CONCATENATION", *(u8(1, n, 91).q(0.1) for n in (47, 23, 1)), axis=1),
    *(layer("FULLY_CONNECTED", kind, (19, 301), (37, 301), result=2.1) for kind in BYTE_KINDS),
    case("FULLY_CONNECTED", u8(19, 41).q(0.1, 7), u8(33, 41).q(0.01, 99), i32(33).q(0.001).const, out=u8().q(2, 128)),
    *(
        matmul(i8, left, right, **options)
        for left, right, options in (
            ((2, 1, 19, 37), i8(3, 37, 35), {}),
            ((2, 37, 19), i8(2, 35, 37), {"adj_x": True, "adj_y": True}),
            ((3, 19, 37), i8(37, 35).const, {}),
            ((3, 19, 37), i8(3, 37, 35).const, {}),
        )
    ),
    # Multipliers that shift left, that are a half exactly, that round up to 1, that shift by 31, and that vanish.
    *(
        with_multiplier(op, kind, real, spread, **options)
        for op, options in (
            ("CONV_2D", sliding()),
            ("DEPTHWISE_CONV_2D", sliding(depth_multiplier=1)),
            ("FULLY_CONNECTED", {}),
        )
        for kind, real, spread in (
            (INT8, 37.3, 1),
            (UINT8, 0.5, 3),
            (INT8, 0.99999994, 2),
            (UINT8, 2**-7, 40),
            (INT8, 1.9 * 2**-26, 120),
            (INT8, 1.9 * 2**-32, 120),
            (UINT8, 2**-40, 120),
        )
    ),
    *(
        case(op, make(7, 1, 5).q(first, zero), make(2, 1, 9, 1).q(second, 7), out=make().q(result, zero))
        for op, first, second, result in (("ADD", 1e-4, 3.0, 2.9), ("SUB", 0.5, 0.5, 1.0), ("MUL", 0.9, 0.7, 0.31))
        for make, zero, _ in BYTE_KINDS
    ),
    *(
        pool(op, make(*shape).q(0.04, zero), window, stride, padding)
        for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for (make, zero, _), shape, window, stride, padding in (
            (INT8, (1, 11, 9, 67), (5, 4), 1, SAME),
            (UINT8, (2, 9, 11, 35), (9, 11), 1, VALID),
            (INT8, (3, 2, 2, 5), (2, 2), 2, VALID),
        )
    ),
    case("MEAN", i8(2, 47, 45, 3).q(0.04, 9), const([1, 2]), out=i8().q(0.001, -4)),
    case("MEAN", u8(3, 37, 5, 7).q(0.04, 9), const([1]), out=u8().q(0.03, 4)),
    *(case("SOFTMAX", i8(3, n).q(0.07, 5), out=i8().q(2**-8, -128), beta=1.0) for n in (1, 1001)),
    *(case("RESIZE_NEAREST_NEIGHBOR", u8(2, 4, 5, 19).q(0.1), const([9, 3]), **how) for how in CONVENTIONS),
    case("RESIZE_BILINEAR", i8(2, 9, 7, 35).q(0.1), const([4, 15]), half_pixel_centers=True),
    *(
        case("CONCATENATION", *(i8(*parts[:axis], n, *parts[axis:]).q(0.1) for n in (3, 1, 17)), axis=axis)
        for axis, parts in enumerate([(5, 7)] * 3)
    ),
    case("CONCATENATION", i8(3, 2).q(0.1), i8(3, 5).q(0.1).const, axis=1),
    *(
        case(op, f32(*x), f32(*weights).const, f32(weights[axis]).const, **how)
        for op, x, weights, axis, how in (
            ("CONV_2D", (2, 9, 7, 37), (67, 1, 1, 37), 0, sliding(fused_activation_function=3)),
            ("DEPTHWISE_CONV_2D", (2, 9, 7, 67), (1, 3, 3, 67), 3, sliding(2, fused_activation_function=2)),
            ("DEPTHWISE_CONV_2D", (1, 9, 8, 3), (1, 5, 5, 6), 3, sliding(1, (2, 1), depth_multiplier=2)),
        )
    ),
]


class QuantizedNet(Net):
    def codes(self, *shape, dtype="int8"):
        return self.input(shape, dtype, quantization=affine(0.05, 3))

    def fixed(self, *shape):
        return self.constant(self.rng.integers(-127, 128, shape), "int8", quantization=affine(0.02))

    def to(self, op, *operands, scale=0.09, dtype="int8", **options):
        return self.op(op, *operands, dtype=dtype, quantization=affine(scale, options.pop("zero", 5)), **options)

    def layer(self, x, size=1, op="CONV_2D", channels=19, **options):
        weights = self.fixed(channels if op == "CONV_2D" else 1, size, size, 19)
        bias = self.constant(self.rng.integers(-999, 999, channels), "int32", quantization=affine(0.001))
        return self.to(
            op, x, weights, bias, scale=0.5, **(sliding(depth_multiplier=1) if op[0] == "D" else sliding()) | options
        )

    def pointwise(self, x, channels=19, depth=19):
        return self("CONV_2D", x, self.weights(channels, 1, 1, depth), self.weights(channels), **sliding())


def of_graph(build, launches, fused_nodes, precision=Precision.EXACT):
    net = QuantizedNet()
    outputs = build(net)
    content = packed(net.graph(*(outputs if isinstance(outputs, tuple) else [outputs])))
    return KernelCase(f"{build.__name__}-{precision}", content, net.samples(), launches, fused_nodes, precision)


IMAGE = 1, 5, 7, 19


def inverted_residual(net):
    x = net.codes(*IMAGE)
    return net.to("SUB", x, net.layer(net.layer(net.layer(x), 3, "DEPTHWISE_CONV_2D")), scale=0.6)


def padded_convolution(net):
    padded = net.op("PAD", net.codes(*IMAGE), net.ints([[0, 0], [2, 0], [1, 3], [0, 0]]))
    return net.to("HARD_SWISH", net.layer(padded, 3, padding=VALID), scale=0.4)


def result_read_twice(net):
    y = net.layer(net.codes(*IMAGE))
    return y, net.to("MUL", y, y, scale=30)


def squeeze_and_excitation(net):
    x = net.codes(*IMAGE)
    pooled = net.to("MEAN", x, net.ints([1, 2]), keep_dims=True, scale=0.02)
    return net.to("MUL", x, net.to("LOGISTIC", net.layer(pooled), scale=2**-8, zero=-128))


def preprocessing(net):
    codes = net.to("QUANTIZE", net.op("CAST", net.input((1, 9, 7, 3), "uint8"), dtype="float32"), scale=1, zero=-128)
    return net.to("MUL", net.to("SUB", codes, net.fixed(1, 1, 1, 3), scale=1.1), net.fixed(), scale=2)


def float_island(net):
    root = net("SQRT", net("ADD", net.op("DEQUANTIZE", net.codes(5, 19), dtype="float32"), 7.0))
    return net.to("QUANTIZE", net("DIV", net.weights(19), root), scale=0.004)


def longer_than_an_epilogue(net):
    x = net.codes(3, 19)
    for _ in range(11):
        x = net.to("ADD", x, net.fixed(19))
    return x


def rescaled_parts(net):
    x = net.codes(1, 4, 4, 3, dtype="uint8")
    doubled = net.op("RESIZE_BILINEAR", x, net.ints([2, 2]))
    pooled = net.to("MAX_POOL_2D", x, dtype="uint8", scale=0.05, zero=3, filter_height=2, filter_width=2, **sliding(2))
    return net.to("CONCATENATION", doubled, pooled, dtype="uint8", scale=0.04, axis=3)


def upsampled_skip(net):
    grown = net.op("RESIZE_BILINEAR", net.codes(1, 3, 4, 19), net.ints([5, 7]), half_pixel_centers=True)
    return net.to("PRELU", net.to("ADD", grown, net.codes(*IMAGE)), net.fixed(19))


def grouped_with_a_residual(net):
    y = net.to("CONV_2D", net.codes(1, 5, 7, 6), net.fixed(9, 3, 3, 2), net.ints(range(9)), scale=0.6, **sliding())
    return net.to("ADD", net.to("ADD", y, net.fixed(9), scale=0.7), net.codes(1, 5, 1, 9), scale=0.7)


def transposed_with_a_residual(net):
    y = net.to(
        "TRANSPOSE_CONV", net.ints([1, 6, 8, 5]), net.fixed(5, 3, 3, 4), net.codes(1, 3, 4, 4), scale=0.6, **sliding(2)
    )
    return net.to("ADD", y, net.codes(1, 6, 8, 5), scale=0.7)


def attention_scores(net):
    scores = net.to("BATCH_MATMUL", net.codes(2, 5, 9), net.codes(2, 7, 9), adj_y=True, scale=0.8)
    weights = net.to("SOFTMAX", net.to("ADD", scores, net.fixed(5, 7), scale=0.8), scale=2**-8, zero=-128, beta=0.1)
    return net.op("DEQUANTIZE", weights, dtype="float32")


def narrow_block(net):
    """Its layers take several pixels at once, and its operands vary by channel, by column and by pixel."""
    x = net.codes(1, 3, 16, 4)

    def pointwise(x, depth, channels):
        return net.to("CONV_2D", x, net.fixed(channels, 1, 1, depth), net.ints(range(channels)), scale=0.3, **sliding())

    y = net.to("MUL", net.to("ADD", pointwise(x, 4, 20), net.fixed(20), scale=0.4), net.codes(16, 1), scale=1.5)
    y = net.to(
        "DEPTHWISE_CONV_2D", y, net.fixed(1, 3, 3, 20), net.ints(range(20)), scale=9, **sliding(depth_multiplier=1)
    )
    return net.to("ADD", pointwise(net.to("SUB", y, net.codes(1, 3, 1, 20), scale=9), 20, 4), x, scale=0.4)


def tables(net):
    """Runs of steps on one code each: one that ends in floats, and one with a constant for each channel."""
    x, y = net.codes(4, 9, 3), net.codes(4, 9, 3, dtype="uint8")
    squared = net.to("MUL", difference := net.to("SUB", x, net.codes(9, 1)), difference, scale=0.7, zero=-128)
    root = net("SQRT", net.op("DEQUANTIZE", squared, dtype="float32"))
    return root, net.to("PRELU", net.to("QUANTIZE", y, dtype="int8"), net.fixed(3))


def views(net):
    """A reshape within an epilogue, and operands that are read where they lie in other tensors."""
    flat = net.op("RESHAPE", net.layer(net.codes(*IMAGE)), net.ints([35, 19]))
    first, second = (net.tensor((35, 19), "int8", quantization=affine(0.05, 3)) for _ in range(2))
    net.node("UNPACK", [net.codes(35, 19, 2)], [first, second], axis=2, num=2)
    turned = net.op("TRANSPOSE", net.codes(19, 35), net.ints([1, 0]))
    return net.to("SUB", net.to("ADD", flat, second, scale=0.6), turned, scale=0.6), net.to(
        "LOGISTIC", first, scale=2**-8, zero=-128
    )


def halves_of_a_split(net):
    """One half is the kernel's input, and the other its operand."""
    first, second = (net.tensor(IMAGE, "int8", quantization=affine(0.05, 3)) for _ in range(2))
    net.node("SPLIT", [net.ints(3), net.codes(1, 5, 7, 38)], [first, second], num_splits=2)
    return net.to("ADD", net.layer(first), second, scale=0.6)


def peaks(net):
    """The offsets that lie where each channel of a heat map has its peak."""
    best = net.op("ARG_MAX", net.codes(35, 6), net.ints(0), dtype="int32", output_type=2)
    row = net.op("FLOOR_DIV", best, net.ints(7))
    places = net.op("PACK", row, net.op("FLOOR_MOD", best, net.ints(7)), axis=1, values_count=2)
    return net.to(
        "ADD", net.op("GATHER_ND", net.codes(5, 7, 19), places), net.op("GATHER_ND", net.fixed(5, 7, 19), places)
    )


def block_that_widens(net):
    x = net.pointwise(net.input(IMAGE))
    y = net("DEPTHWISE_CONV_2D", x, net.weights(1, 3, 3, 19), net.weights(19), **sliding(depth_multiplier=1))
    skip = net("PAD", x, net.ints([[0, 0], [0, 0], [0, 0], [2, 3]]))
    return net("RELU", net("ADD", skip, net.pointwise(y, 24)))


def activations(net):
    x = net.input(IMAGE)
    gated = net.pointwise(x)
    return (
        net("PRELU", net.pointwise(x), net.weights(1, 1, 19)),
        net("RELU6", net("SUB", x, net("HARD_SWISH", net.pointwise(x)))),
        net("MUL", net("LOGISTIC", net("LEAKY_RELU", net.pointwise(x), alpha=0.2)), x),
        net("MUL", gated, net("LOGISTIC", gated)),
    )


def sums_decide_no_code(net):
    return net.to("QUANTIZE", net("RELU_0_TO_1", net.pointwise(net.input(IMAGE))), scale=1000)


GRAPHS = [
    of_graph(inverted_residual, 3, 4),
    of_graph(inverted_residual, 3, 4, Precision.FAST),
    of_graph(padded_convolution, 1, 2),
    of_graph(result_read_twice, 2, 2),
    of_graph(squeeze_and_excitation, 3, 4),
    of_graph(preprocessing, 1, 4),
    of_graph(float_island, 1, 5),
    of_graph(longer_than_an_epilogue, 2, 11),
    of_graph(rescaled_parts, 3, 3),
    of_graph(upsampled_skip, 1, 3),
    of_graph(grouped_with_a_residual, 1, 3),
    of_graph(transposed_with_a_residual, 1, 2),
    of_graph(attention_scores, 2, 4),
    of_graph(narrow_block, 3, 7),
    of_graph(tables, 2, 6),
    of_graph(views, 2, 4),
    of_graph(halves_of_a_split, 1, 2),
    of_graph(peaks, 5, 4),
    *(of_graph(block_that_widens, 3, 6, precision) for precision in Precision),
    *(of_graph(activations, 4, 12, precision) for precision in (Precision.EXACT, Precision.FP16)),
    of_graph(sums_decide_no_code, 2, 3),
]


def weight_only(op, shape, dtype, block=0, zero=0, is_explicit=False, precision=Precision.EXACT, axis=0):
    """With `is_explicit` a DEQUANTIZE gives the layer its weights. Without, the layer reads the codes itself."""
    rng, limit = np.random.default_rng(0), 8 if dtype == "int4" else 128
    codes = rng.integers(-limit, limit, shape) + 128 * (dtype == "uint8")
    scales = rng.uniform(0.5, 1, (shape[0], shape[1] // block) if block else shape[axis]).astype(np.float16) / limit
    spread = np.repeat(scales, block, 1) if block else scales.reshape(-1, *[1] * (len(shape) - 1 - axis))

    def build(weights_of):
        net = Net()
        weights, depth = weights_of(net), shape[0 if op == "BATCH_MATMUL" else -1]
        options = sliding() if "CONV" in op else {}
        bias = [] if op == "BATCH_MATMUL" else [net.weights(shape[axis])]
        y = net(op, net.input((1, 3, 5, depth), name="x"), weights, *bias, **options)
        return packed(net.graph(net("MUL", y, net.weights(shape[axis]), name="y"))), net.samples()

    def quantized(net):
        if block:
            return net.constant(codes, dtype, blocks=Blocks(net.constant(scales, "float16"), -1, block))
        stored = net.constant(codes, dtype, quantization=affine(scales, zero, axis))
        return net.op("DEQUANTIZE", stored, dtype="float32") if is_explicit else stored

    twin, _ = build(lambda net: net.constant((codes - zero) * spread.astype(np.float32)))
    return KernelCase(f"{op}-{dtype}-{block}-{zero}-{precision}", *build(quantized), 1, 2, precision, twin)


WEIGHT_ONLY = [
    weight_only("FULLY_CONNECTED", (35, 67), "int8"),
    weight_only("FULLY_CONNECTED", (35, 67), "int4"),
    weight_only("FULLY_CONNECTED", (35, 96), "int4", block=32),
    weight_only("FULLY_CONNECTED", (35, 96), "int4", block=32, precision=Precision.FP16),
    weight_only("FULLY_CONNECTED", (35, 67), "int8", zero=-7, is_explicit=True),
    weight_only("FULLY_CONNECTED", (35, 67), "uint8", zero=99, is_explicit=True, precision=Precision.FAST),
    weight_only("BATCH_MATMUL", (67, 35), "int8", is_explicit=True, axis=1),
    weight_only("CONV_2D", (35, 1, 1, 67), "int8", precision=Precision.FP16),
    weight_only("DEPTHWISE_CONV_2D", (1, 3, 3, 35), "int8", axis=3),
]
DETECTORS = [
    of_one_node(post_process(*FLOATS)),
    # Tied scores, and more rounds than find a box. Its codes are dequantised in a launch of their own.
    replace(of_one_node(post_process(*CODES, max_detections=30, nms_iou_threshold=0.01)), launches=2),
    # More anchors than a tile holds.
    of_one_node(post_process(f32(1, 2100, 4), u8(1, 2100, 4).q(1 / 256), f32(2100, 4).between(0.1, 0.6).const)),
]
KERNEL_CASES = [*map(of_one_node, ONE_NODE), *GRAPHS, *WEIGHT_ONLY, *DETECTORS]
