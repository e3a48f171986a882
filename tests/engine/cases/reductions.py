from ai_edge_litert.interpreter import OpResolverType

from tests.engine.harness import c64, case, const, f32, fed, flags, i8, i16, i32, i64, u8

NUMERIC = ["SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"]
AXES = [([1], False), ([0, -1], True), ([2, 2, -1], False), ([], False), ([0, 1, 2], False)]

CASES = [
    *(
        case(op, make(2, 3, 4).between(-3, 3), const(axes), keep_dims=keep)
        for op in NUMERIC
        for make in (f32, i32)
        for axes, keep in AXES
    ),
    *(case(op, f32(0, 2), const([0])) for op in NUMERIC),
    case("SUM", f32(), const(0)),
    case("SUM", i64(2, 3), fed([1]), host=True),
    *(case(op, flags(4, 2), const([1])) for op in ("REDUCE_ANY", "REDUCE_ALL")),
    case("REDUCE_MAX", i8(4, 3).q(0.1, 3), const([1])),
    *(
        case(op, make(3, 8).between(0, 2), const([axis]), out=index(), output_type=code)
        for op in ("ARG_MAX", "ARG_MIN")
        for make, axis, index, code in ((f32, -1, i32, 2), (u8, 1, i64, 4), (flags, 0, i32, 2))
    ),
    case("TOPK_V2", f32(2, 7), const(3), out=[f32(), i32()]),
    case("TOPK_V2", i8(2, 20).between(0, 3), const(12), out=[i8(), i16()]),
    case("TOPK_V2", f32(4), fed(5), out=[f32(), i32()], fault="k is 5", host=True),
    *(
        case("CUMSUM", make(3, 4), const(axis), exclusive=exclusive, reverse=reverse)
        for make, axis in ((f32, -1), (i32, 0))
        for exclusive in (False, True)
        for reverse in (False, True)
    ),
    *(
        case(
            "REDUCE_WINDOW", f32(6, 7), f32(), *(const(v, "int64") for v in ([2, 3], [2, 1], [1, 2])), reduce_function=f
        )
        for f in range(1, 5)
    ),
    *(case("SOFTMAX", f32(2, 3, 5).between(-30, 30), beta=beta) for beta in (1.0, 0.25)),
    case("LOG_SOFTMAX", f32(2, 5)),
    case("L2_NORMALIZATION", f32(2, 5)),
    case("L2_NORMALIZATION", fed([0, 0], "float32")),
    # The reference kernel's window ends one channel short.
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        f32(1, 2, 2, 7),
        radius=2,
        bias=1.5,
        alpha=0.3,
        beta=0.75,
        kernels=OpResolverType.AUTO,
    ),
    *(case("RFFT2D", f32(2, 3, 6), const(lengths), out=c64()) for lengths in ([4, 8], [2, 4], [1, 8])),
]
