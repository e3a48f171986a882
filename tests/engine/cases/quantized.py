import numpy as np

from tests.engine.cases.elementwise import COMPARISONS
from tests.engine.cases.layers import CONVENTIONS, SAME, VALID, pool, sliding
from tests.engine.harness import case, const, f32, fed, flags, i4, i8, i16, i32, i64, u8

# A type, a zero point, and how much finer its scales are than an 8-bit type's.
KINDS = [(i8, -3, 1), (u8, 131, 1), (i16, 0, 1 / 256)]
BYTE_KINDS = KINDS[:2]
EVERY_INT8 = np.arange(-128, 128)
CHANNEL_SCALES = [0.0021, 0.0173, 0.00019]


def every(make):
    info = np.iinfo(make().dtype)
    return fed(np.arange(info.min, info.max + 1), make().dtype)


def layer(op, kind, x, weights, axis=0, result=0.31, bias_type=None, **options):
    """With weights per channel where the type allows it."""
    make, zero, fine = kind
    source, channels = 0.0437 * fine, weights[axis]
    scales = np.resize(CHANNEL_SCALES, 1 if make is u8 or options.pop("per_tensor", False) else channels)
    filters = (
        u8(*weights).q(scales, 120) if make is u8 else i8(*weights).between(-127, 127).q(scales, axis=axis)
    ).const
    bias = (bias_type or (i64 if make is i16 else i32))(channels).between(-9000, 9000).q(source * scales).const
    operands = [make(*x).q(source, zero), filters, bias]
    if op == "TRANSPOSE_CONV":
        operands = [const(options.pop("size")), filters, operands[0], bias]
    return case(op, *operands, out=make().q(result * fine, zero), **options)


def table(op, make, zero, fine, result=None, **options):
    source = every(make).q(0.047 * fine, zero)
    if op in ("RSQRT", "SQRT", "LOG"):
        source = fed(np.arange(zero + 1, np.iinfo(make().dtype).max + 1), make().dtype).q(0.047 * fine, zero)
    return case(op, source, out=make().q(*(result or (0.031 * fine, zero))), **options)


def lowest(make):
    return 0 if make is i16 else int(np.iinfo(make().dtype).min)


CASES = [
    *(
        layer("CONV_2D", kind, (2, 7, 8, 5), (3, 3, 2, 5), **how)
        for kind in KINDS
        for how in (sliding(2, fused_activation_function=3), sliding(1, (2, 3), VALID), sliding(result=0.00004))
    ),
    layer("CONV_2D", KINDS[0], (1, 5, 5, 4), (6, 3, 3, 2), **sliding()),
    layer("CONV_2D", KINDS[2], (1, 5, 5, 4), (3, 3, 3, 4), bias_type=i32, **sliding(quantized_bias_type=2)),
    # Sums past 2^24, where float32 skips integers.
    case(
        "CONV_2D",
        *(i8(1, 3, 3, 300).between(100, 127).q(0.5, -128), i8(64, 3, 3, 300).between(100, 127).q(0.5).const),
        i32(64).between(-78_000_000, -76_000_000).q(0.25).const,
        out=i8().q(4000),
        cancels=True,
        **sliding(padding=VALID),
    ),
    case(
        "FULLY_CONNECTED",
        *(fed(np.full((1, 2001), 127), "int8").q(1, -128), const(np.full((1, 2001), 127), "int8").q(1)),
        const([-2001 * 255 * 127 + 3]).q(1),
        out=i8().q(1),
        cancels=True,
    ),
    # Every sum is a tie after halving or quartering.
    *(
        case(
            op,
            fed(EVERY_INT8.reshape(1, 16, 16, 1), "int8").q(1),
            const(weights, "int8").q(1),
            const([0]).q(1),
            out=i8().q(scale),
            **how,
        )
        for op, weights, how in (("CONV_2D", [[[[1]]]], sliding()), ("FULLY_CONNECTED", [[1]], {}))
        for scale in (2, 4, 8)
    ),
    case(
        "CONV_2D",
        *(i8(1, 3, 3, 2).q(0.1), const([[[[0, 0]]], [[[5, -9]]]], "int8").q([0, 0.01]), const([0, 7]).q([0, 0.001])),
        out=i8().q(0.01, 4),
        **sliding(),
    ),
    case(
        "CONV_2D",
        i8(1, 4, 4, 4).q(0.1, 2),
        i4(3, 2, 2, 4).q([0.1, 0.2, 0.3]).const,
        i32(3).q([0.01, 0.02, 0.03]).const,
        out=i8().q(0.5),
        **sliding(),
    ),
    *(
        layer(
            "DEPTHWISE_CONV_2D",
            kind,
            (1, 7, 8, channels),
            (1, 3, 3, 6),
            3,
            0.05,
            **sliding(2, depth_multiplier=6 // channels),
        )
        for kind in KINDS
        for channels in (1, 3, 6)
    ),
    *(
        layer("TRANSPOSE_CONV", kind, (1, 3, 4, 5), (3, 3, 2, 5), size=size, **sliding(2, padding=padding))
        for kind in KINDS
        for size, padding in (([1, 6, 8, 3], SAME), ([1, 7, 8, 3], VALID))
    ),
    *(layer("FULLY_CONNECTED", kind, (4, 2, 9), (6, 9), fused_activation_function=1) for kind in KINDS),
    *(
        layer("FULLY_CONNECTED", kind, (4, 9), (6, 9), per_tensor=True, keep_num_dims=True)
        for kind in (KINDS[0], KINDS[2])
    ),
    case("FULLY_CONNECTED", i8(9, 7).q(0.1, 1), i8(2, 7).q([0.001, 0.1]).const, None, out=i8().q(0.3)),
    case("FULLY_CONNECTED", i8(9, 7).q(0.1, 1), i8(2, 7).q(0.01, 5), None, out=i8().q(0.3)),
    case("FULLY_CONNECTED", i16(9, 8).q(0.001), i16(2, 8).q(0.0001).const, i64(2).q(1e-7).const, out=i16().q(0.01)),
    case("BATCH_MATMUL", i8(2, 5, 7).q(0.1, 3), i8(6, 7).q(0.02, -2), out=i8().q(0.7, 1), adj_y=True),
    case("BATCH_MATMUL", i16(2, 7, 5).q(0.001), i16(2, 7, 6).q(0.002), out=i16().q(0.2), adj_x=True),
    case("BATCH_MATMUL", i8(5, 7).q(0.1), i8(7, 6).q(0.02), out=i32()),
    case("BATCH_MATMUL", i16(5, 7).q(0.1), i8(7, 2).q([0.02, 0.03], axis=1).const, refused="answers with zeros"),
    case(
        "ADD",
        *(fed(EVERY_INT8[:, None], "int8").q(0.0080107, 7), fed(EVERY_INT8, "int8").q(0.0062271, -128)),
        out=i8().q(0.0068735, -128),
    ),
    *(
        case(
            op,
            make(40, 9).q(0.0437 * fine, zero),
            make(9).q(0.0291 * fine, zero),
            out=make().q(result * fine, zero),
            fused_activation_function=fused,
        )
        for op, result in (("ADD", 0.053), ("SUB", 0.047), ("MUL", 0.11))
        for make, zero, fine in KINDS
        for fused in (0, 2)
    ),
    *(
        case(op, i16(99).q(2**-15), i16(99).q(2**-12), out=i16().q(2**-12), pot_scale_int16=True)
        for op in ("ADD", "SUB")
    ),
    case("MUL", i16(99).q(2**-15), i16(99).q(2**-15), out=u8().q(2**-7, 128)),
    *(
        case(
            "DIV",
            make(40, 9).q(0.0437 * fine, zero),
            make(9).between(*span).q(0.0291 * fine, zero),
            out=make().q(0.05, zero),
            cancels=True,
        )
        for (make, zero, fine), span in zip(
            [*KINDS, KINDS[0]], ((1, 127), (1, 130), (900, 30000), (-128, -4)), strict=True
        )
    ),
    case("DIV", i8(2).q(0.1), fed([1, 0], "int8").q(0.1), fault="divisor is zero"),
    case("SQUARED_DIFFERENCE", i8(40, 9).q(0.04, 3), i8(9).q(0.03, -9), out=i8().q(0.2, -128)),
    *(
        case("PRELU", make(2, 9, 9).q(0.04, zero), make(9).q(0.005, zero).const, out=make().q(0.03, zero))
        for make, zero, _ in BYTE_KINDS
    ),
    *(
        case(op, make(60, 9).q(0.04, zero), make(9).q(0.02, zero + 5), out=flags())
        for op in COMPARISONS
        for make, zero, _ in BYTE_KINDS
    ),
    *(case(op, i8(5, 4).q(0.1, 3), i8(4).q(0.1, 3)) for op in ("MAXIMUM", "MINIMUM")),
    *(case("QUANTIZE", f32(300).between(-9, 9), out=make().q(0.047 * fine, zero)) for make, zero, fine in KINDS),
    case("QUANTIZE", fed([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 1e6, -1e6], "float32"), out=i8().q(1)),
    case("QUANTIZE", f32(4, 3, 2), out=i8().q([0.1, 0.01, 0.02], [1, 2, 3], axis=1)),
    *(
        case("QUANTIZE", every(a).q(0.047 * fine, zero), out=b().q(0.0313 * other_fine, other_zero))
        for a, zero, fine in KINDS
        for b, other_zero, other_fine in (KINDS[0], KINDS[2] if a is i16 else KINDS[1])
    ),
    case("QUANTIZE", i16(50).q(0.001), out=i32().q(0.00003)),
    case("QUANTIZE", i32(50).between(-9999, 9999).q(0.001), out=i8().q(0.07)),
    *(case("DEQUANTIZE", every(make).q(0.047, zero), out=f32(), tolerance=0) for make, zero, _ in KINDS),
    case("DEQUANTIZE", i8(2, 3, 2).q([0.1, 0.2, 0.3], [1, 2, 3], axis=1), out=f32()),
    case("DEQUANTIZE", i4(3, 3).q([0.1, 0.2, 0.3]).const, out=f32()),
    case("CONCATENATION", u8(99).q(0.1, 3), u8(99).q(0.037, 140), out=u8().q(0.1, 3)),
    case("CONCATENATION", i8(2, 2).q(0.1, 3), i8(2, 1).q(0.1, 3), axis=1),
    *(table(op, *kind) for op in ("RELU", "RELU6") for kind in KINDS),
    *(table(op, *kind) for op in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU") for kind in BYTE_KINDS),
    *(table("LEAKY_RELU", *kind, alpha=0.2) for kind in KINDS),
    *(table(op, *kind) for op in ("ABS", "EXP", "LOG", "RSQRT", "SQRT") for kind in (KINDS[0], KINDS[2])),
    table("ELU", *KINDS[0]),
    table("NEG", *KINDS[0], cancels=True),
    *(table("LOGISTIC", *kind, result=(2**-15 if kind[0] is i16 else 2**-8, lowest(kind[0]))) for kind in KINDS),
    *(table("TANH", *kind, result=(2**-15 if kind[0] is i16 else 2**-7, 128 * (kind[0] is u8))) for kind in KINDS),
    case("RSQRT", fed([5, -9], "int8").q(0.1), fault="negative"),
    *(
        case(op, make(9, 5, 7, 9).q(0.0437, zero), const(axes), out=make().q(result, zero), keep_dims=True)
        for op, result in (("MEAN", 0.0437), ("MEAN", 0.011), ("SUM", 0.3))
        for make, zero, _ in KINDS
        for axes in ([1, 2], [-1])
    ),
    *(
        case("REDUCE_PROD", make(20, 2, 2).q(0.01 * fine, zero), const([1, 2]), out=make().q(0.01 * fine, zero))
        for make, zero, fine in (KINDS[0], KINDS[2])
    ),
    *(
        case("L2_NORMALIZATION", make(40, n).q(0.1, zero), out=make().q(2**-7, 128 * (make is u8)))
        for make, zero, _ in BYTE_KINDS
        for n in (1, 33)
    ),
    case("L2_NORMALIZATION", i8(30, 3).between(-1, 1).q(0.1), out=i8().q(2**-7)),
    *(
        case(
            "SOFTMAX",
            make(30, 17).q(scale * fine, zero),
            out=make().q(2**-15 if make is i16 else 2**-8, lowest(make)),
            beta=beta,
        )
        for make, zero, fine in KINDS
        for scale, beta in ((0.021, 1.0), (0.3, 0.7))
    ),
    case("SOFTMAX", i8(30, 17).q(0.05), out=i16().q(2**-16, -32768), beta=1.0),
    *(
        case("LOG_SOFTMAX", make(30, 17).q(scale, zero), out=make().q(1 / 16, np.iinfo(make().dtype).max))
        for make, zero, _ in BYTE_KINDS
        for scale in (0.021, 0.3)
    ),
    *(
        pool(op, make(2, 7, 8, 3).q(0.04, zero), window, 2, fused_activation_function=fused)
        for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for make, zero, _ in KINDS
        for window, fused in (((3, 3), 0), ((2, 2), 3))
    ),
    pool("AVERAGE_POOL_2D", i16(1, 30, 30, 9).between(30000, 32767).q(0.04), (30, 30), 1, VALID),
    *(
        case("RESIZE_BILINEAR", make(1, 4, 5, 9).q(0.04, zero), const(size), **convention)
        for make, zero, _ in KINDS
        for size in ([7, 9], [8, 10])
        for convention in CONVENTIONS
    ),
]
